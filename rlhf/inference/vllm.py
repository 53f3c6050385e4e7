"""vLLM, in the trainer's process."""

import gc
import itertools
import math
import shutil
import tempfile
import traceback
import weakref
from collections.abc import Hashable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from rlhf.config.schema import EngineConfig
from rlhf.distributed import groups
from rlhf.distributed.ranks import Ranks
from rlhf.errors import BrokenWeights, SyncError, UserError
from rlhf.inference import probe, vllm_compat, vllm_cpu_compat
from rlhf.inference.guard_state import GuardState
from rlhf.inference.interface import Finished, Offload, ScoreRequest
from rlhf.inference.shared_weights import SharedWeights
from rlhf.inference.vllm_requests import finished_trajectory, sampling_parameters, scoring_parameters, trajectory_of
from rlhf.inference.vllm_sharing_compat import loading_shared
from rlhf.inference.vllm_slots import AdapterSlots
from rlhf.inference.vllm_sync import WeightSync
from rlhf.models.finite import NOT_FINITE_OUTPUT, check_files
from rlhf.models.layers import base_model
from rlhf.models.lora import brings_embeddings
from rlhf.models.quantize import without_quantization
from rlhf.models.vision import made_up_prompt, processor_of, reads_images, save_processor
from rlhf.models.weights import NamedTensors, adapter_weights
from rlhf.types import Adapter, Images, Model, ModelFiles, PolicyWeights, Request, Sampling, Tokenizer
from rlhf.utils.images import open_image
from rlhf.utils.seeds import digest

if TYPE_CHECKING:
    from vllm import RequestOutput
    from vllm.lora.request import LoRARequest

_ADAPTER_ID = 1


class _LoadedVersion(NamedTuple):
    """Which `PolicyWeights` the engine last loaded."""

    version: int
    edits: int


class VllmEngine:
    """An `Engine` with its own copy of the weights, or on the trainer's. On a GPU it may sleep, to give memory back."""

    name = "vllm"
    copies_weights = True
    # vLLM keeps its process groups and its sleep allocator in globals, so engines have to know of each other.
    _open: ClassVar[weakref.WeakSet["VllmEngine"]] = weakref.WeakSet()

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        config: EngineConfig,
        arguments: dict[str, Any],
        make_room: Offload,
        ranks: Ranks,
        replica: Ranks,
        shared: SharedWeights | None = None,
    ) -> None:
        """Starts the engine. All of `ranks` start theirs together, and those of `replica` share this one.

        `make_room` frees the device for the whole engine, which has to wake in order to close.
        """
        self._tokenizer, self._config, self._replica = tokenizer, config, replica
        self._make_room, self.shared = make_room, shared
        self._folder = tempfile.TemporaryDirectory(prefix="rlhf-engine-")
        self._tempered_logprobs = arguments["logprobs_mode"] == "processed_logprobs"
        self._reads_own_files = "model" in arguments
        self._reads_images = "limit_mm_per_prompt" in arguments
        self.tensor_parallel: int = arguments["tensor_parallel_size"]
        self.is_closed = False

        self.sleeps: bool = arguments.get("enable_sleep_mode", False)
        self._asleep: set[str] = set()  # vLLM's tags for the parts that are asleep: "weights" and "kv_cache"
        self._until_sleep = ExitStack()  # keeps the trainer's model offloaded

        self.holds_weights = shared is not None  # false while the base weights are random, or were discarded by a sleep
        self._loaded_version: _LoadedVersion | None = None  # None unless the loaded weights have a version
        self._unmerged_base_path: str | None = None  # the saved model that is loaded with no adapter merged in
        self.max_logprob_gap = 0.0

        self.adapter: LoRARequest | None = None
        self.adapter_rank: int = arguments.get("max_lora_rank", 0)  # 0 if adapters have to be merged
        self._has_probed_adapter = False

        self._requests: dict[str, tuple[Hashable, Request]] = {}  # those not yet ended, by vLLM's request id
        # Requests whose own adapter has to wait for a slot, the oldest adapter first.
        self._waiting: dict[Adapter, list[tuple[Hashable, Request]]] = {}
        self._request_ids = itertools.count()
        self._cache_is_empty = True
        self._first_request_after_reset: str | None = None  # it must find nothing in the prefix cache

        self._start(model, arguments, ranks)
        try:
            model_config = self.llm.llm_engine.model_config
            self.max_length: int | None = model_config.max_model_len
            self.dtype: torch.dtype = model_config.dtype
            self.is_quantized = model_config.quantization is not None
            self._has_quantized_cache = str(arguments.get("kv_cache_dtype", "auto")).startswith("fp8")
            if self._reads_images and vllm_cpu_compat.cannot_attend_within_images(self.llm):
                raise NotImplementedError("its build for CPUs cannot let an image's tokens attend to each other.")
            if groups.device().type == "cpu":
                vllm_cpu_compat.tune_for_cpu(self.llm)
            self._try_a_request(model)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # the frames' variables hold the weights and the cache
            self.close()
            raise
        self.sleep()

    @classmethod
    def close_conflicting(cls, tensor_parallel: int, has_experts: bool = False) -> None:
        """Close the engines that a new one cannot live beside. Their owners start them again on next use."""
        for other in list(cls._open):
            needs_other_groups = other.tensor_parallel != tensor_parallel or has_experts
            if other.sleeps or needs_other_groups:
                other.close()
        cls.free_closed()

    @classmethod
    def free_closed(cls) -> None:
        """Give back the memory of engines that were closed or that failed to start."""
        gc.collect()
        if not cls._open:
            vllm_compat.destroy_parallel_groups()
        torch.cuda.empty_cache()

    def _start(self, model: Model, arguments: dict[str, Any], ranks: Ranks) -> None:
        if not self._reads_own_files:  # the live model may have no folder, or differ from the folder that it came from
            config, folder = without_quantization(base_model(model).config), Path(self._folder.name, "model")
            config.architectures = [vllm_compat.architecture(model)]
            config.save_pretrained(folder)
            if reads_images(config):  # vLLM builds the processor from the model's folder, even for text alone
                save_processor(model, folder)
                self._tokenizer.save_pretrained(folder)
            config.save_pretrained(self._folder.name)  # transformers reads it to choose the tokenizer's class
            arguments = {"model": str(_stable_config_folder(folder))} | arguments
        self._tokenizer.save_pretrained(self._folder.name)
        arguments = {"tokenizer": self._folder.name} | arguments
        counts_weights = "gpu_memory_utilization" in self._config.vllm  # ours is the cache's share alone
        with loading_shared(self.shared, counts_weights) if self.shared else nullcontext():
            self.llm = vllm_compat.start_llm_on_all_ranks(arguments, ranks)
        self._shut_down = weakref.finalize(self, vllm_compat.shut_down, self.llm)
        self._shut_down.atexit = False
        self._open.add(self)
        if self.shared:
            GuardState.of(model).sharing_engines.add(self)

    def _try_a_request(self, model: Model) -> None:
        """Some models start, and then cannot run, or cannot take the images that their processor makes."""
        request = Request([0], Sampling(max_tokens=2), seed=0)
        if self._reads_images and (processor := processor_of(model)):
            prompt = made_up_prompt(processor)
            if len(prompt.prompt_ids) + 2 <= (self.max_length or math.inf):
                request = replace(request, prompt_ids=prompt.prompt_ids, images=prompt.images)
        try:
            self.submit(None, request)
        except UserError as error:  # it is not the user's mistake, and leaves the hf engine to fall back to
            raise RuntimeError(str(error)) from None
        while not self.advance():
            pass
        self.abort()

    @cached_property
    def sync(self) -> WeightSync:
        """Made on first use, since it starts by reading vLLM's weights, which must be awake."""
        return WeightSync(self, self._replica)

    @cached_property
    def _slots(self) -> AdapterSlots:
        """Only an engine that never sleeps may use these, since a sleep discards what they hold."""
        return AdapterSlots(self.llm, self._replica)

    def load(self, weights: PolicyWeights, offload_model: Offload = nullcontext) -> None:
        """Gives vLLM these weights, and wakes it. `offload_model` is entered before the KV cache takes its memory."""
        has_quantized_part = self.is_quantized or self._has_quantized_cache
        self.max_logprob_gap = probe.mismatch_limit(self._config, weights.model, self.dtype, has_quantized_part)
        previous = self._loaded_version
        self._loaded_version = None  # until this load has succeeded
        if weights.files:  # a batch job
            self._load_saved(weights.model, weights.files)
        elif weights.overrides is not None:  # `Predictor.set_state_dict`
            self.sync.push(weights.model, overrides=weights.overrides)
        elif weights.version is not None and previous is not None and previous.edits == weights.edits:
            # A training step: only the optimizer has changed the weights since the last load.
            self._load_next_version(weights.model, offload_model, is_new=weights.version != previous.version)
        else:  # the first load, or one after the user may have changed anything
            if not self._has_probed_adapter:
                self._probe_adapter(weights.model, offload_model)
            self._load_and_probe(weights.model, offload_model, self.max_logprob_gap)
        if weights.version is not None:
            self._loaded_version = _LoadedVersion(weights.version, weights.edits)

    def _load_next_version(self, model: Model, offload_model: Offload, is_new: bool) -> None:
        """Loads weights that only the optimizer has changed.

        The training step compares log-probabilities, so no probe does.
        """
        self._wake_weights()
        if is_new or not self.holds_weights:
            self.sync.push(model, base_is_current=True)
        else:
            self.reset_prefix_cache()  # cached prefixes change the rounding, and a resumed run would lack them
        self._until_sleep.enter_context(offload_model())
        self._wake_cache()

    def _load_and_probe(self, model: Model, offload_model: Offload, limit: float) -> Tensor:
        """Sends every weight, then has the engine and the model score one text. Returns the engine's scores."""
        self._wake_weights()
        self.sync.push(model)
        ids = probe.probe_ids(model, self._tokenizer, self.max_length)
        expected = probe.model_logprobs(model, ids)
        self._until_sleep.enter_context(offload_model())
        self._wake_cache()
        engine_logprobs = torch.tensor(self.score([ScoreRequest(ids)])[0])
        probe.check_probe(engine_logprobs, expected, limit)
        return engine_logprobs

    def _probe_adapter(self, model: Model, offload_model: Offload) -> None:
        """A new adapter is zero, and would pass the probe without being applied. So a random one is tried first."""
        self._has_probed_adapter = True
        with probe.random_adapter(model) as has_adapter:
            if not has_adapter:
                return
            try:
                engine_logprobs = self._load_and_probe(model, offload_model, limit=math.inf)
            except BaseException:
                with self._make_room():  # a half-loaded engine cannot sleep, and it wakes wholly as it closes
                    self.close()
                raise
            finally:
                self.sleep()  # this brings the model back to the device, where its real adapter is restored
            ids = probe.probe_ids(model, self._tokenizer, self.max_length)
            with_test_adapter = probe.model_logprobs(model, ids)
        with_real_adapter = probe.model_logprobs(model, ids)
        probe.check_adapter(engine_logprobs, with_test_adapter, with_real_adapter, self.max_logprob_gap)

    def _load_saved(self, model: Model, files: ModelFiles) -> None:
        """A batch job's model stays in host memory, so it cannot run for a probe."""
        if self._reads_own_files:
            self._check_own_files(files)
            return
        changes_base = brings_embeddings(model)
        base_is_current = self._unmerged_base_path == files.path and not changes_base
        self._unmerged_base_path = None
        self.sync.push(model, base_is_current=base_is_current)
        if self.adapter is not None:
            self._unmerged_base_path = None if changes_base else files.path
            self._check_adapter_has_effect(model, files)

    def _check_own_files(self, files: ModelFiles) -> None:
        try:
            check_files("model.path", files.path, files.revision)
        except UserError as error:
            raise BrokenWeights(*error.args) from None
        can_score_two_tokens = self.max_length is None or self.max_length > 2
        if can_score_two_tokens and math.isnan(self.score([ScoreRequest([0, 1])])[0][0]):
            raise BrokenWeights(f"model.path: '{files.path}': {NOT_FINITE_OUTPUT}")

    def _check_adapter_has_effect(self, model: Model, files: ModelFiles) -> None:
        is_trained = any(weight.parts[0].any() for weight in adapter_weights(model) if ".lora_B." in weight.name)
        texts = [ScoreRequest(list(range(min(16, (self.max_length or 16) - 1))))]
        if is_trained and self.score(texts) == self.score(texts, with_adapter=False):
            raise SyncError(
                f"vLLM did not apply the adapter '{files.adapter}': its log-probabilities are the base model's. "
                "Set rollout.engine=hf to run this adapter."
            )

    def _wake_weights(self) -> None:
        if "weights" in self._asleep:
            self._wake("weights")
            if not self.shared:  # the new memory may hold the old weights, and hide a failed sync
                self.llm.collective_rpc("reset_weights")

    def _wake_cache(self) -> None:
        if "kv_cache" not in self._asleep:
            return
        is_fully_awake = self._wake("kv_cache")
        if not is_fully_awake:
            raise RuntimeError("vLLM did not wake fully, so it would accept requests and never answer them.")

    def _wake(self, tag: str) -> bool:
        torch.cuda.empty_cache()
        with vllm_compat.quick_garbage_collection():
            is_fully_awake = self.llm.wake_up(tags=[tag])
        self._asleep.remove(tag)
        return is_fully_awake

    def sleep(self) -> None:
        with self._until_sleep:  # the engine sleeps before the model's weights come back
            if self.is_closed or not self.sleeps or "weights" in self._asleep:
                return
            # Level 2 discards the weights, a LoRA base too. The trainer's copy is on the device to fill them again,
            # whereas level 1 would keep another in pinned host memory, at up to twice its size.
            # Shared weights are not vLLM's to discard, and level 1 then keeps only the adapter's slot.
            with vllm_compat.quick_garbage_collection():
                self.llm.sleep(level=1 if self.shared else 2)
            self.holds_weights = self.shared is not None
            self._asleep = {"weights", "kv_cache"}

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        self._open.discard(self)
        self._shut_down()
        del self.llm
        vars(self).pop("_slots", None)
        self.shared = None
        self._folder.cleanup()
        self.free_closed()

    def send_weights(self, weights: NamedTensors) -> vllm_compat.Receipt:
        """Replaces the base weights, which also drops the adapter."""
        receipt = vllm_compat.reload_weights(self.llm, weights, self.is_quantized)
        self.adapter, self.holds_weights = None, True
        return receipt

    def send_adapter(self, weights: NamedTensors) -> None:
        from vllm.lora.request import LoRARequest

        vllm_compat.load_adapter(self.llm, _ADAPTER_ID, self.adapter_rank, weights)
        self.adapter = LoRARequest("policy", _ADAPTER_ID, lora_path="unused, since the adapter is loaded")

    def reset_prefix_cache(self) -> None:
        if not self.llm.reset_prefix_cache():
            raise SyncError("vLLM kept its prefix cache, which was computed with the old weights.")
        if self._reads_images:
            self.llm.llm_engine.reset_encoder_cache()
        self._cache_is_empty = True

    def _prompt(self, ids: list[int], images: Images | None) -> dict[str, object]:
        if images is None:
            return {"prompt_token_ids": ids, "type": "token"}
        given = {
            "prompt_token_ids": images.with_markers(ids),
            "multi_modal_data": {"image": list(map(open_image, images.files))},
            "multi_modal_uuids": {"image": [file.digest for file in images.files]},  # vLLM's caches go by these
        }
        (prompt,) = self.llm.llm_engine.renderer.render_cmpl([given])
        if prompt["prompt_token_ids"] != ids:
            raise UserError(
                f"vLLM makes other tokens of a prompt with images than the model's processor does "
                f"({len(prompt['prompt_token_ids'])} and {len(ids)}). Set rollout.engine=hf."
            )
        return prompt

    def submit(self, key: Hashable, request: Request) -> None:
        if request.adapter:
            self._waiting.setdefault(request.adapter, []).append((key, request))
        else:
            self._add_request(key, request, self.adapter)

    def _admit_waiting(self) -> None:
        """Adapters get their slots in turn, so that a busy one cannot keep another out for ever."""
        for adapter in list(self._waiting):
            in_use = {request.adapter.name for _, request in self._requests.values() if request.adapter}
            if not self._slots.has_room(adapter, in_use):
                return
            lora_request = self._slots.request_for(adapter, in_use)
            for key, request in self._waiting.pop(adapter):
                self._add_request(key, request, lora_request)

    def _add_request(self, key: Hashable, request: Request, lora_request: "LoRARequest | None") -> None:
        request_id = str(next(self._request_ids))
        prompt = self._prompt(request.prompt_ids, request.images)
        self._check_logprobs_mode(request)
        if request.sampling.records_mask or not self._requests:
            vllm_compat.return_sampling_masks(self.llm, request.sampling.records_mask)
        parameters = sampling_parameters(request, self.llm.llm_engine.model_config)
        self.llm.llm_engine.add_request(request_id, prompt, parameters, lora_request=lora_request)
        self._requests[request_id] = key, request
        if self._cache_is_empty:
            self._cache_is_empty = False
            self._first_request_after_reset = request_id

    def advance(self) -> Finished:
        self._admit_waiting()
        with vllm_cpu_compat.without_needless_compiling(self.llm):
            outputs = [output for output in self.llm.llm_engine.step() if output.finished]
        finished = []
        for output in outputs:
            self._check_cache_was_reset(output.request_id, output.num_cached_tokens)
            key, request = self._requests.pop(output.request_id)
            finished.append((key, finished_trajectory(request, output.outputs[0], self._version)))
        return finished

    def pause(self) -> Finished:
        paused = []
        for request_id, sampled, cached_tokens in vllm_compat.tokens_so_far(self.llm):
            self._check_cache_was_reset(request_id, cached_tokens)
            key, request = self._requests[request_id]
            paused.append((key, trajectory_of(request, sampled, "length", self._version)))
        self.abort()
        return paused

    @property
    def _version(self) -> int | None:
        return self._loaded_version.version if self._loaded_version else None

    def _check_cache_was_reset(self, request_id: str, cached_tokens: int | None) -> None:
        if request_id == self._first_request_after_reset and cached_tokens:
            raise SyncError("vLLM answered from a prefix cache that was computed with the old weights.")

    def abort(self) -> None:
        if self.is_closed:
            return
        self._waiting.clear()
        if self._requests:
            self.llm.llm_engine.abort_request(list(self._requests))
            self._requests.clear()
        with vllm_cpu_compat.without_needless_compiling(self.llm):
            while vllm_compat.has_work_in_flight(self.llm):
                self.llm.llm_engine.step()

    def score(self, texts: Sequence[ScoreRequest], with_adapter: bool = True) -> list[list[float]]:
        if not texts:
            return []
        parameters = scoring_parameters(self.llm.llm_engine.model_config)
        adapter, engine = self.adapter if with_adapter else None, self.llm.llm_engine
        request_ids = [str(next(self._request_ids)) for _ in texts]
        for request_id, text in zip(request_ids, texts, strict=True):
            engine.add_request(request_id, self._prompt(text.ids, text.images), parameters, lora_request=adapter)
        finished: dict[str, RequestOutput] = {}
        with vllm_cpu_compat.without_needless_compiling(self.llm):
            while len(finished) < len(texts) or vllm_compat.has_work_in_flight(self.llm):
                finished.update({output.request_id: output for output in engine.step() if output.finished})
        outputs = [finished[request_id] for request_id in request_ids]
        self.reset_prefix_cache()  # scoring never reads it, and what it leaves there would change later rounding
        return [
            [output.prompt_logprobs[place][text.ids[place]].logprob for place in range(text.start, len(text.ids))]
            for text, output in zip(texts, outputs, strict=True)
        ]

    def _check_logprobs_mode(self, request: Request) -> None:
        sampling = request.sampling
        is_plainly_greedy = sampling.temperature == 0 and sampling.repetition_penalty == 1
        modes_agree = is_plainly_greedy or (sampling.is_reproducible and sampling.temperature == 1)
        if request.logprobs and not modes_agree and sampling.is_reproducible != self._tempered_logprobs:
            raise RuntimeError(
                "vLLM cannot report log-probabilities for these sampling settings: whether it reports them before or "
                "after the temperature was fixed when it started."
            )


def _stable_config_folder(config_folder: Path) -> Path:
    """A copy of a model's config under a name that follows from its contents.

    The folder's name is part of the key of vLLM's compile cache, so a temporary one would compile at every start.
    """
    cache = Path(vllm_compat.import_vllm().envs.VLLM_CACHE_ROOT, "rlhf-models")
    stable = cache / digest(file.read_bytes() for file in sorted(config_folder.iterdir()))
    if not stable.exists():
        partial = cache / f".{config_folder.parent.name}.partial"
        with suppress(OSError):  # another rank was quicker, or the cache cannot be written to
            shutil.copytree(config_folder, partial).rename(stable)
        shutil.rmtree(partial, ignore_errors=True)
    return stable if (stable / "config.json").exists() else config_folder
