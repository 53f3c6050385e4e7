"""vLLM, in the trainer's process."""

import copy
import gc
import itertools
import json
import math
import shutil
import tempfile
import traceback
import weakref
from collections.abc import Hashable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from rlhf.config.schema import EngineConfig
from rlhf.dist import groups
from rlhf.dist.ranks import Ranks
from rlhf.engines import probe, vllm_compat
from rlhf.engines.interface import Finished, Offload, ScoreRequest
from rlhf.engines.vllm_sync import WeightSync
from rlhf.errors import BrokenWeights, SyncError, UserError
from rlhf.models.finite import NOT_FINITE_OUTPUT, check_files
from rlhf.models.lora import base_model, brings_embeddings
from rlhf.models.weights import NamedTensors, adapter_weights
from rlhf.seeds import digest
from rlhf.types import Finish, Model, ModelFiles, PolicyWeights, Request, Sampling, Tokenizer, Trajectory

if TYPE_CHECKING:
    from vllm import CompletionOutput, SamplingParams
    from vllm.lora.request import LoRARequest

_ADAPTER_ID = 1


class _Held(NamedTuple):
    version: int
    edits: int


class VllmEngine:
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
        tempered_logprobs: bool,
        make_room: Offload,
        ranks: Ranks,
        replica: Ranks,
    ) -> None:
        """All of `ranks` start their engines together, and those of `replica` share this one.

        `make_room` frees the device for the whole engine, which has to wake in order to close.
        """
        self._tokenizer, self._config, self._replica = tokenizer, config, replica
        self._make_room = make_room
        self._vllm = vllm_compat.import_vllm()
        self._folder = tempfile.TemporaryDirectory(prefix="rlhf-engine-")
        self._tempered_logprobs = tempered_logprobs
        self.sleeps: bool = arguments.get("enable_sleep_mode", False)
        self.adapter: LoRARequest | None = None
        self._requests: dict[str, tuple[Hashable, Request]] = {}
        self._ids = itertools.count()
        self._cache_is_empty = True
        self._first_in_cache: str | None = None
        self._asleep: set[str] = set()
        self.is_closed = False
        self.holds_weights = False
        self._held: _Held | None = None  # None unless the weights that it holds have a version
        self._until_sleep = ExitStack()
        self._has_probed_adapter = False
        self._reads_own_files = "model" in arguments
        self._plain_base: str | None = None  # the saved model that it holds with no adapter merged in
        self.max_logprob_gap = 0.0
        self.tensor_parallel: int = arguments["tensor_parallel_size"]
        self.adapter_rank: int = arguments.get("max_lora_rank", 0)
        self._start(model, arguments, ranks)
        try:
            model_config = self.llm.llm_engine.model_config
            self.max_length: int | None = model_config.max_model_len
            self.dtype: torch.dtype = model_config.dtype
            self.is_quantized = model_config.quantization is not None
            self._has_quantized_cache = str(arguments.get("kv_cache_dtype", "auto")).startswith("fp8")
            if groups.device().type == "cpu":
                vllm_compat.tune_for_cpu(self.llm)
            self.submit(None, Request([0], Sampling(max_tokens=2), seed=0))  # some models start, and then cannot run
            while not self.advance():
                pass
            self.abort()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # their variables hold the weights and the cache
            self.close()
            raise
        self.sleep()

    @classmethod
    def close_conflicting(cls, tensor_parallel: int, has_experts: bool = False) -> None:
        """Close the engines that a new one cannot live beside. Their predictors rebuild them on next use."""
        for other in list(cls._open):
            if other.sleeps or other.tensor_parallel != tensor_parallel or has_experts:  # which need other groups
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
        if "model" not in arguments:  # the live model may have no folder, or differ from the one that it came from
            config, folder = copy.deepcopy(base_model(model).config), Path(self._folder.name, "model")
            config.architectures = [vllm_compat.architecture(model)]
            config.save_pretrained(folder)
            config.save_pretrained(self._folder.name)  # transformers reads it to choose the tokenizer's class
            arguments = {"model": str(_lasting_folder(folder))} | arguments
        self._tokenizer.save_pretrained(self._folder.name)
        mode = "processed_logprobs" if self._tempered_logprobs else "raw_logprobs"
        arguments = {"tokenizer": self._folder.name, "logprobs_mode": mode} | arguments
        self.llm = vllm_compat.start_llm_on_all_ranks(arguments, ranks)
        self._shut_down = weakref.finalize(self, vllm_compat.shut_down, self.llm)
        self._shut_down.atexit = False
        self._open.add(self)

    @cached_property
    def sync(self) -> WeightSync:
        """Made on first use, since it reads the weights, which must be awake."""
        return WeightSync(self, self._replica)

    def load(self, weights: PolicyWeights, offload_model: Offload = nullcontext) -> None:
        is_coarse = self.is_quantized or self._has_quantized_cache
        self.max_logprob_gap = probe.gap_limit(self._config, weights.model, self.dtype, is_coarse)
        held, self._held = self._held, None
        if weights.files:
            self._load_saved(weights.model, weights.files)
        elif weights.stand_ins is not None:
            self.sync.push(weights.model, stand_ins=weights.stand_ins)
        elif weights.version is not None and held is not None and held.edits == weights.edits:
            self._load_next_version(weights.model, offload_model, is_new=weights.version != held.version)
        else:
            if not self._has_probed_adapter:
                self._probe_adapter(weights.model, offload_model)
            self._load_and_probe(weights.model, offload_model, self.max_logprob_gap)
        if weights.version is not None:
            self._held = _Held(weights.version, weights.edits)

    def _load_next_version(self, model: Model, offload_model: Offload, is_new: bool) -> None:
        """Only the optimizer has touched the model. The training step measures the gap, so no probe is needed."""
        self._wake_weights()
        if is_new or not self.holds_weights:
            self.sync.push(model, base_is_current=True)
        else:
            self.reset_prefix_cache()  # what it holds would change the rounding, and a resumed run lacks it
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
        answer = torch.tensor(self.score([ScoreRequest(ids)])[0])
        self.reset_prefix_cache()
        probe.check_probe(answer, expected, limit)
        return answer

    def _probe_adapter(self, model: Model, offload_model: Offload) -> None:
        """A new adapter is zero, and would pass the probe without being applied. So a random one is tried first."""
        self._has_probed_adapter = True
        with probe.random_adapter(model) as has_adapter:
            if not has_adapter:
                return
            try:
                answer = self._load_and_probe(model, offload_model, limit=math.inf)
            except BaseException:
                with self._make_room():  # a half-loaded engine cannot sleep, and it wakes wholly as it closes
                    self.close()
                raise
            finally:
                self.sleep()  # which brings the model back, so that its own adapter can be restored
            ids = probe.probe_ids(model, self._tokenizer, self.max_length)
            with_test_adapter = probe.model_logprobs(model, ids)
        probe.check_adapter(answer, with_test_adapter, probe.model_logprobs(model, ids), self.max_logprob_gap)

    def _load_saved(self, model: Model, files: ModelFiles) -> None:
        """A batch job's model stays in host memory, so it cannot run for a probe."""
        if self._reads_own_files:
            self._check_own_files(files.path)
            return
        changes_base = brings_embeddings(model)
        held_base, self._plain_base = self._plain_base, None
        self.sync.push(model, base_is_current=held_base == files.path and not changes_base)
        if self.adapter is not None:
            self._plain_base = None if changes_base else files.path
            self._check_adapter_has_effect(model, files)

    def _check_own_files(self, path: str) -> None:
        try:
            check_files("model.path", path)
        except UserError as error:
            raise BrokenWeights(*error.args) from None
        can_score_two_tokens = self.max_length is None or self.max_length > 2
        if can_score_two_tokens and math.isnan(self.score([ScoreRequest([0, 1])])[0][0]):
            raise BrokenWeights(f"model.path: '{path}': {NOT_FINITE_OUTPUT}")

    def _check_adapter_has_effect(self, model: Model, files: ModelFiles) -> None:
        is_trained = any(weight.parts[0].any() for weight in adapter_weights(model) if ".lora_B." in weight.name)
        texts = [ScoreRequest(list(range(min(16, (self.max_length or 16) - 1))))]
        if is_trained and self.score(texts) == self.score(texts, with_adapter=False):
            raise SyncError(f"vLLM did not apply the adapter '{files.adapter}': it answers as the base model does.")

    def _wake_weights(self) -> None:
        if "weights" in self._asleep:
            self._wake("weights")
            if not self.holds_weights:  # fresh pages may still hold the last version, and would pass for it
                self.llm.collective_rpc("reset_weights")

    def _wake_cache(self) -> None:
        # A half-awake engine would accept requests and never answer.
        if "kv_cache" in self._asleep and not self._wake("kv_cache"):
            raise RuntimeError("vLLM did not wake fully.")

    def _wake(self, tag: str) -> bool:
        torch.cuda.empty_cache()
        with vllm_compat.quick_garbage_collection():
            awake = self.llm.wake_up(tags=[tag])
        self._asleep.remove(tag)
        return awake

    def sleep(self) -> None:
        with self._until_sleep:  # the engine sleeps before the model's weights come back
            if self.is_closed or not self.sleeps or "weights" in self._asleep:
                return
            keeps_base = bool(self.adapter_rank)
            with vllm_compat.quick_garbage_collection():
                self.llm.sleep(level=1 if keeps_base else 2)
            self.holds_weights &= keeps_base
            self._asleep = {"weights", "kv_cache"}

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        self._open.discard(self)
        self._shut_down()
        del self.llm
        self._folder.cleanup()
        self.free_closed()

    def send_weights(self, weights: NamedTensors) -> vllm_compat.Receipt:
        """This drops the adapter too."""
        receipt = vllm_compat.reload_weights(self.llm, weights, self.is_quantized)
        self.adapter, self.holds_weights = None, True
        return receipt

    def send_adapter(self, weights: NamedTensors) -> None:
        from vllm.lora.request import LoRARequest

        tensors = {f"base_model.model.{name}": tensor.to("cpu", copy=True).contiguous() for name, tensor in weights}
        targets = sorted({name.split(".")[-3] for name in tensors})
        self.llm.llm_engine.remove_lora(_ADAPTER_ID)  # a known id is not read again
        folder = Path(self._folder.name, "adapter")
        folder.mkdir(exist_ok=True)
        (folder / "adapter_model.safetensors").unlink(missing_ok=True)  # the last one may still be mapped
        save_file(tensors, folder / "adapter_model.safetensors")
        settings = {"r": self.adapter_rank, "lora_alpha": self.adapter_rank, "target_modules": targets}  # scale 1
        (folder / "adapter_config.json").write_text(json.dumps(settings))
        self.adapter = LoRARequest("policy", _ADAPTER_ID, str(folder))
        self.llm.llm_engine.add_lora(self.adapter)

    def reset_prefix_cache(self) -> None:
        if not self.llm.reset_prefix_cache():
            raise SyncError("vLLM kept its prefix cache, which was computed with the old weights.")
        self._cache_is_empty = True

    def submit(self, key: Hashable, request: Request) -> None:
        name, prompt = str(next(self._ids)), {"prompt_token_ids": request.prompt_ids, "type": "token"}
        self.llm.llm_engine.add_request(name, prompt, self._sampling_parameters(request), lora_request=self.adapter)
        self._requests[name] = key, request
        if self._cache_is_empty:
            self._cache_is_empty, self._first_in_cache = False, name

    def advance(self) -> Finished:
        with vllm_compat.without_needless_compiling(self.llm):
            outputs = [output for output in self.llm.llm_engine.step() if output.finished]
        finished, version = [], self._held.version if self._held else None
        for output in outputs:
            if output.request_id == self._first_in_cache and output.num_cached_tokens:
                raise SyncError("vLLM answered from a prefix cache that was computed with the old weights.")
            key, request = self._requests.pop(output.request_id)
            finished.append((key, _trajectory(request, output.outputs[0], version)))
        return finished

    def abort(self) -> None:
        if self.is_closed:
            return
        if self._requests:
            self.llm.llm_engine.abort_request(list(self._requests))
            self._requests.clear()
        with vllm_compat.without_needless_compiling(self.llm):
            while vllm_compat.has_work_in_flight(self.llm):
                self.llm.llm_engine.step()

    def score(self, texts: Sequence[ScoreRequest], with_adapter: bool = True) -> list[list[float]]:
        if not texts:
            return []
        parameters = self._vllm.SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        prompts, self._cache_is_empty = [{"prompt_token_ids": text.ids} for text in texts], False
        with vllm_compat.without_needless_compiling(self.llm):
            outputs = self.llm.generate(
                prompts, parameters, lora_request=self.adapter if with_adapter else None, use_tqdm=False
            )
        return [
            [output.prompt_logprobs[place][text.ids[place]].logprob for place in range(text.start, len(text.ids))]
            for text, output in zip(texts, outputs, strict=True)
        ]

    def _sampling_parameters(self, request: Request) -> "SamplingParams":
        sampling = request.sampling
        modes_agree = sampling.is_plain_softmax and sampling.temperature == 1
        if request.logprobs and not modes_agree and sampling.is_plain_softmax != self._tempered_logprobs:
            raise RuntimeError("vLLM was started to report log-probabilities for other sampling settings.")
        return self._vllm.SamplingParams(
            max_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            repetition_penalty=sampling.repetition_penalty,
            seed=request.seed,
            stop=list(sampling.stop),
            ignore_eos=True,  # the request's ids alone end a response
            stop_token_ids=list(sampling.eos_ids),
            detokenize=bool(sampling.stop),
            skip_special_tokens=False,
            logprobs=0 if request.logprobs else None,
            flat_logprobs=True,
            output_kind=self._vllm.sampling_params.RequestOutputKind.FINAL_ONLY,
        )


def _trajectory(request: Request, completion: "CompletionOutput", version: int | None) -> Trajectory:
    ids = list(completion.token_ids)
    if completion.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM ended a request with '{completion.finish_reason}'.")
    finish: Finish = "stop" if completion.finish_reason == "stop" else "length"
    if ids[-1] in request.sampling.eos_ids:
        finish = "eos"
    logprobs = list(completion.logprobs.logprobs) if request.logprobs else []
    return Trajectory(request.prompt_ids, ids, [True] * len(ids), logprobs, finish, [version] * len(ids))


def _lasting_folder(config_folder: Path) -> Path:
    """A copy of a model's config under a name that follows from its contents.

    The folder's name is part of the key of vLLM's compile cache, so a temporary one would compile at every start.
    """
    cache = Path(vllm_compat.import_vllm().envs.VLLM_CACHE_ROOT, "rlhf-models")
    lasting = cache / digest(file.read_bytes() for file in sorted(config_folder.iterdir()))
    if not lasting.exists():
        partial = cache / f".{config_folder.parent.name}.partial"
        with suppress(OSError):  # another rank was quicker, or the cache cannot be written to
            shutil.copytree(config_folder, partial).rename(lasting)
        shutil.rmtree(partial, ignore_errors=True)
    return lasting if (lasting / "config.json").exists() else config_folder
