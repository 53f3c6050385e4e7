"""vLLM, in the trainer's process."""

import copy
import gc
import itertools
import json
import tempfile
import traceback
import weakref
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import save_file

from rlhf.dist import groups
from rlhf.errors import SyncError
from rlhf.infer import fingerprint, vllm_cpu
from rlhf.infer.engine import Finished, Scored
from rlhf.infer.vllm_options import architecture, import_vllm
from rlhf.infer.vllm_process import lasting_folder, quick_garbage_collection, shut_down, start_llm
from rlhf.models.lora import base_model
from rlhf.models.weights import NamedTensors
from rlhf.types import Finish, Request, Sampling, Trajectory

_ADAPTER_ID = 1


@dataclass
class Receipt:
    """What vLLM's model saw of a reload."""

    received: list[str] = field(default_factory=list)  # checkpoint names
    unfilled: list[str] = field(default_factory=list)  # vLLM's own parameters that nothing was loaded into


class VllmEngine:
    name = "vllm"
    # vLLM keeps its process groups and its sleep allocator in globals, so engines have to know of each other.
    _open: ClassVar[weakref.WeakSet["VllmEngine"]] = weakref.WeakSet()

    def __init__(self, model: Any, tokenizer: Any, arguments: dict[str, Any], tempered_logprobs: bool) -> None:
        self._vllm = import_vllm()
        self._folder = tempfile.TemporaryDirectory(prefix="rlhf-engine-")
        self._tempered_logprobs = tempered_logprobs
        self._sleeps: bool = arguments.get("enable_sleep_mode", False)
        self._adapter: Any = None
        self._requests: dict[str, tuple[Hashable, Request]] = {}
        self._ids = itertools.count()
        self._cache_is_empty = True
        self._first_in_cache: str | None = None
        self._asleep: set[str] = set()
        self.closed = False
        self.holds_weights = False
        self.tensor_parallel: int = arguments["tensor_parallel_size"]
        self.adapter_rank: int = arguments.get("max_lora_rank", 0)
        self._start(model, tokenizer, arguments)
        try:
            model_config = self.llm.llm_engine.model_config
            self.max_length: int | None = model_config.max_model_len
            self.dtype: torch.dtype = model_config.dtype
            self.quantized = model_config.quantization is not None
            self.quantized_cache = str(arguments.get("kv_cache_dtype", "auto")).startswith("fp8")
            if groups.device().type == "cpu":
                vllm_cpu.tune(self.llm)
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
    def make_room(cls, tensor_parallel: int, has_experts: bool = False) -> None:
        """Close the engines that a new one cannot live beside. Their predictors rebuild them on next use."""
        for other in list(cls._open):
            if other._sleeps or other.tensor_parallel != tensor_parallel or has_experts:  # which need other groups
                other.close()
        cls.free_closed()

    @classmethod
    def free_closed(cls) -> None:
        """Give back the memory of engines that were closed or that failed to start."""
        from vllm.distributed import destroy_model_parallel

        gc.collect()
        if not cls._open:
            destroy_model_parallel()
        torch.cuda.empty_cache()

    def _start(self, model: Any, tokenizer: Any, arguments: dict[str, Any]) -> None:
        if "model" not in arguments:  # the live model may have no folder, or differ from the one that it came from
            config, folder = copy.deepcopy(base_model(model).config), Path(self._folder.name, "model")
            config.architectures = [architecture(model)]
            config.save_pretrained(folder)
            config.save_pretrained(self._folder.name)  # transformers reads it to choose the tokenizer's class
            arguments = {"model": str(lasting_folder(folder))} | arguments
        tokenizer.save_pretrained(self._folder.name)
        mode = "processed_logprobs" if self._tempered_logprobs else "raw_logprobs"
        self.llm = start_llm({"tokenizer": self._folder.name, "logprobs_mode": mode} | arguments)
        self._shut_down = weakref.finalize(self, shut_down, self.llm)
        self._shut_down.atexit = False
        self._open.add(self)

    @property
    def model(self) -> Any:
        return self.llm.apply_model(lambda model: model)[0]

    def wake_weights(self) -> None:
        if "weights" in self._asleep:
            self._wake("weights")
            if not self.holds_weights:  # fresh pages may still hold the last version, and would pass for it
                self.llm.collective_rpc("reset_weights")

    def wake_cache(self) -> None:
        # A half-awake engine would accept requests and never answer.
        if "kv_cache" in self._asleep and not self._wake("kv_cache"):
            raise RuntimeError("vLLM did not wake fully.")

    def _wake(self, tag: str) -> bool:
        torch.cuda.empty_cache()
        with quick_garbage_collection():
            awake = self.llm.wake_up(tags=[tag])
        self._asleep.remove(tag)
        return awake

    def sleep(self) -> None:
        if self.closed or not self._sleeps or "weights" in self._asleep:
            return
        keeps_base = bool(self.adapter_rank)
        with quick_garbage_collection():
            self.llm.sleep(level=1 if keeps_base else 2)
        self.holds_weights &= keeps_base
        self._asleep = {"weights", "kv_cache"}

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._open.discard(self)
        self._shut_down()
        del self.llm
        self._folder.cleanup()
        self.free_closed()

    def load_weights(self, weights: NamedTensors) -> Receipt:
        """This drops the adapter too."""
        model, receipt = self.model, Receipt()
        load = model.load_weights
        parameters = {fingerprint.plain_name(name) for name, _ in model.named_parameters()}

        def recorded(tensors: NamedTensors) -> NamedTensors:
            for name, tensor in tensors:
                receipt.received.append(name)
                yield name, tensor

        def load_with_receipt(tensors: NamedTensors) -> set[str] | None:
            filled = load(recorded(tensors))
            if filled is not None and not self.quantized:
                receipt.unfilled = sorted(parameters - set(map(fingerprint.plain_name, filled)))
            return filled

        model.load_weights = load_with_receipt
        try:
            self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        finally:
            del model.load_weights
        if groups.device().type == "cpu":
            vllm_cpu.repack_experts(model)
        self._adapter, self.holds_weights = None, True
        return receipt

    def load_adapter(self, weights: NamedTensors) -> None:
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
        self._adapter = LoRARequest("policy", _ADAPTER_ID, str(folder))
        self.llm.llm_engine.add_lora(self._adapter)

    def reset_prefix_cache(self) -> None:
        if not self.llm.reset_prefix_cache():
            raise SyncError("vLLM kept its prefix cache, which was computed with the old weights.")
        self._cache_is_empty = True

    def submit(self, key: Hashable, request: Request) -> None:
        name, prompt = str(next(self._ids)), {"prompt_token_ids": request.prompt_ids, "type": "token"}
        self.llm.llm_engine.add_request(name, prompt, self._sampling_parameters(request), lora_request=self._adapter)
        self._requests[name] = key, request
        if self._cache_is_empty:
            self._cache_is_empty, self._first_in_cache = False, name

    def advance(self) -> Finished:
        with self._running():
            outputs = [output for output in self.llm.llm_engine.step() if output.finished]
        finished = []
        for output in outputs:
            self._check_cache(output, was_empty=output.request_id == self._first_in_cache)
            key, request = self._requests.pop(output.request_id)
            finished.append((key, _trajectory(request, output.outputs[0])))
        return finished

    def abort(self) -> None:
        if self.closed:
            return
        if self._requests:
            self.llm.llm_engine.abort_request(list(self._requests))
            self._requests.clear()
        # On a GPU vLLM schedules a token ahead, so a batch may be in flight even after the last request has ended.
        core = self.llm.llm_engine.engine_core.engine_core
        with self._running():
            while core.scheduler.has_requests() or core.batch_queue:
                self.llm.llm_engine.step()

    def score(self, texts: Sequence[Scored], with_adapter: bool = True) -> list[list[float]]:
        if not texts:
            return []
        parameters = self._vllm.SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        prompts, self._cache_is_empty = [{"prompt_token_ids": text.ids} for text in texts], False
        with self._running():
            outputs = self.llm.generate(
                prompts, parameters, lora_request=self._adapter if with_adapter else None, use_tqdm=False
            )
        return [
            [output.prompt_logprobs[place][text.ids[place]].logprob for place in range(text.start, len(text.ids))]
            for text, output in zip(texts, outputs, strict=True)
        ]

    @property
    def has_adapter(self) -> bool:
        return self._adapter is not None

    def adapter_has_effect(self) -> bool:
        texts = [Scored(list(range(min(16, (self.max_length or 16) - 1))))]
        return self.score(texts) != self.score(texts, with_adapter=False)

    def _running(self) -> AbstractContextManager[Any]:
        # vLLM would still compile a sampler helper, which needs a C++ compiler and about 15 s.
        is_eager = groups.device().type == "cpu" and self.llm.llm_engine.model_config.enforce_eager
        return torch.compiler.set_stance("force_eager") if is_eager else nullcontext()

    @staticmethod
    def _check_cache(output: Any, was_empty: bool) -> None:
        if was_empty and output.num_cached_tokens:
            raise SyncError("vLLM answered from a prefix cache that was computed with the old weights.")

    def _sampling_parameters(self, request: Request) -> Any:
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


def _trajectory(request: Request, completion: Any) -> Trajectory:
    ids = list(completion.token_ids)
    if completion.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM ended a request with '{completion.finish_reason}'.")
    finish: Finish = "stop" if completion.finish_reason == "stop" else "length"
    if ids[-1] in request.sampling.eos_ids:
        finish = "eos"
    logprobs = list(completion.logprobs.logprobs) if request.logprobs else []
    return Trajectory(request.prompt_ids, ids, [True] * len(ids), logprobs, finish)
