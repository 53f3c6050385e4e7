"""The only file that touches vLLM's internals. tests/test_compat.py names any that an upgrade has removed.

Its parts are: what vLLM can run, its life beside a trainer, its weights, and what it needs help with on a CPU.
"""

import gc
import os
import secrets
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import linear

from rlhf.dist import groups
from rlhf.dist.ranks import Ranks
from rlhf.dist.rng import preserved_rng
from rlhf.engines.draw import draw
from rlhf.models.checksum import checksum
from rlhf.models.layers import base_model
from rlhf.models.weights import NamedTensors
from rlhf.torch_compat import request_amx
from rlhf.types import Model

if TYPE_CHECKING:
    from vllm import LLM
    from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner
    from vllm.v1.worker.gpu_worker import Worker

T = TypeVar("T")
VllmModule = Any  # one of vLLM's layers, or its whole model, whose attributes depend on the layer and the device
# On CPU vLLM packs a matrix for its kernel, and only a product can read it back. We read every 16th input column.
COLUMN_STRIDE = 16


# What vLLM can run


def import_vllm() -> ModuleType:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the engine lives in the trainer's process
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    if groups.device().type == "cpu":
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"  # `tune_for_cpu` is written for the V1 runner
        request_amx()  # vLLM's bfloat16 attention uses them without asking
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    import vllm

    return vllm


def built_for_device() -> str:
    from vllm.platforms import current_platform

    return current_platform.device_type


def has_runtime_lora(model: Model) -> bool:
    from vllm.model_executor.models import ModelRegistry, supports_lora

    registered = ModelRegistry.models.get(architecture(model))
    return registered is not None and supports_lora(registered.load_model_cls())


def is_native(name: str) -> bool:
    """Whether vLLM implements this architecture itself, and not by wrapping transformers' class.

    This also registers the loaded class, which vLLM would otherwise spend 10 to 20 s inspecting in another process.
    """
    from vllm.model_executor.models import ModelRegistry

    if name not in ModelRegistry.models:
        return False
    cls = ModelRegistry.models[name].load_model_cls()
    ModelRegistry.register_model(name, cls)
    return not cls.__module__.startswith("vllm.model_executor.models.transformers")


def architecture(model: Model) -> str:
    """The name by which vLLM knows the model's class, or the class that the user's subclass extends."""
    from vllm.model_executor.models import ModelRegistry

    names = [cls.__name__ for cls in type(base_model(model)).__mro__]
    return next((name for name in names if name in ModelRegistry.get_supported_archs()), names[0])


# Its life beside a trainer


def start_llm_on_all_ranks(arguments: dict[str, object], ranks: Ranks) -> "LLM":
    """If the start fails, whatever was built by then is shut down."""
    vllm = import_vllm()
    from vllm.v1.engine.core_client import InprocClient
    from vllm.v1.executor.abstract import Executor

    shared_memory = _private_shared_memory(ranks) if groups.device().type == "cpu" else nullcontext()
    untouched = _transformers_classes_untouched()
    _load_sinks_in_place()
    with _instances_of(Executor) as executors, _instances_of(InprocClient) as clients:
        try:
            with preserved_rng(), _preserved_threads(), groups.launcher_environment(), shared_memory, untouched:
                llm = vllm.LLM(**arguments)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # the frames' variables hold the weights and the cache
            for executor in executors:
                with suppress(Exception):  # a half-built executor lacks some of the parts that it shuts down
                    executor.shutdown()
            raise
        finally:
            for client in clients:
                if hasattr(client, "_finalizer"):
                    client._finalizer.detach()  # the finalizer would destroy the trainer's process group
            gc.unfreeze()  # vLLM exempts everything alive from collection, the user's objects included
    llm.collective_rpc(allow_sleep_on_a_shared_gpu)
    return llm


def _load_sinks_in_place() -> None:
    """A reload swaps each tensor for an empty one until its loader is called, and attention sinks have no loader."""
    from vllm.model_executor.model_loader.reload import meta

    meta.SKIP_TENSORS.add("sinks")
    meta.SKIP_LOAD_TENSORS.add("sinks")


def _transformers_classes_untouched() -> AbstractContextManager[object]:
    """vLLM runs some families on transformers' own class, which it would rewrite in order to compile it."""
    backend = sys.modules.get("vllm.model_executor.models.transformers.base")  # `is_native` has imported it, if needed
    return (
        patch.object(backend.Base, "_decorate_cls_for_torch_compile", lambda *_, **__: None)
        if backend
        else nullcontext()
    )


def shut_down(llm: "LLM") -> None:
    if llm.llm_engine.is_sleeping():  # wake it, or its allocator would unmap the sleeping pages a second time
        torch.cuda.empty_cache()
        llm.wake_up()
    llm.llm_engine.model_executor.shutdown()


def allow_sleep_on_a_shared_gpu(worker: "Worker") -> None:
    """Once asleep, vLLM asserts that the whole GPU has no less free memory than before.

    That fails whenever another process on the GPU allocates more in that moment than the engine gave back.
    """
    sleep = worker.sleep

    def sleep_without_the_assertion(*args: object, **kwargs: object) -> None:
        try:
            sleep(*args, **kwargs)
        except AssertionError as error:
            if "Memory usage increased after sleeping" not in str(error):
                raise

    worker.sleep = sleep_without_the_assertion


@contextmanager
def quick_garbage_collection() -> Iterator[None]:
    """vLLM collects all garbage at each sleep and wake, which takes seconds beside the trainer's libraries."""
    gc.collect(1)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def _instances_of(cls: type[T]) -> Iterator[list[T]]:
    """Collects the instances that are made in the block, including one whose constructor raises."""
    made: list[T] = []
    construct = cls.__init__

    def recorded(self: T, *args: object, **kwargs: object) -> None:
        made.append(self)
        construct(self, *args, **kwargs)

    try:
        with patch.object(cls, "__init__", recorded):
            yield made
    finally:
        made.clear()


@contextmanager
def _preserved_threads() -> Iterator[None]:
    """vLLM changes torch's thread count, and on CPU replaces the function that sets it."""
    set_num_threads, count = torch.set_num_threads, torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads = set_num_threads
        set_num_threads(count)


def destroy_parallel_groups() -> None:
    from vllm.distributed import destroy_model_parallel

    destroy_model_parallel()


def has_work_in_flight(llm: "LLM") -> bool:
    """On a GPU vLLM schedules a token ahead, so a batch may be in flight even after the last request has ended."""
    core = llm.llm_engine.engine_core.engine_core
    return bool(core.scheduler.has_requests() or core.batch_queue)


def tokens_so_far(llm: "LLM") -> Iterator[tuple[str, list[int], list[float], int]]:
    """For each running request that has sampled: its id, tokens, log-probabilities, and the cached tokens it found.

    vLLM gives no output for an aborted request, and streaming every token out would slow each step.
    """
    for state in llm.llm_engine.output_processor.request_states.values():
        if ids := list(state.detokenizer.output_token_ids):
            logprobs = state.logprobs_processor.logprobs
            yield state.external_req_id, ids, list(logprobs.logprobs) if logprobs else [], state.num_cached_tokens


def without_needless_compiling(llm: "LLM") -> AbstractContextManager[object]:
    """Even an eager vLLM would compile a sampler helper on a CPU, which needs a C++ compiler and about 15 s."""
    is_eager = groups.device().type == "cpu" and llm.llm_engine.model_config.enforce_eager
    return torch.compiler.set_stance("force_eager") if is_eager else nullcontext()


# Its weights


@dataclass
class Receipt:
    """What vLLM's model saw of a reload."""

    received: list[str] = field(default_factory=list)  # checkpoint names
    unfilled: list[str] = field(default_factory=list)  # vLLM's parameters that nothing was loaded into


def model_of(llm: "LLM") -> VllmModule:
    return llm.apply_model(lambda model: model)[0]


def renamer(model: VllmModule) -> Callable[[str], str | None]:
    """From a checkpoint's name for a tensor to vLLM's, or to None if vLLM has no use for the tensor."""
    mapper = getattr(model, "hf_to_vllm_mapper", None)
    # vLLM builds no tower for a kind of input that it will not be given.
    missing = tuple(f"{name}." for name, each in model.named_modules() if type(each).__name__ == "StageMissingLayer")

    def renamed(name: str) -> str | None:
        mapped = next(iter(mapper.apply_list([name])), None) if mapper else name
        return None if mapped is None or mapped.startswith(missing) else mapped

    return renamed


def reload_weights(llm: "LLM", weights: NamedTensors, is_quantized: bool) -> Receipt:
    """vLLM says nothing of a tensor that never comes, so this watches its loader. The reload drops any adapter."""
    model, receipt = model_of(llm), Receipt()
    load = model.load_weights
    # Latent attention works these out from other weights, after each reload.
    parameters = {plain_name(name) for name, _ in model.named_parameters() if not name.endswith(("W_UK_T", "W_UV"))}

    def recorded(tensors: NamedTensors) -> NamedTensors:
        for name, tensor in tensors:
            receipt.received.append(name)
            yield name, tensor

    def load_with_receipt(tensors: NamedTensors) -> set[str] | None:
        reloadable = _expert_by_expert if type(model).__name__ == "GptOssForCausalLM" else iter
        filled = load(reloadable(recorded(tensors)))
        if filled is not None and not is_quantized:
            receipt.unfilled = sorted(parameters - set(map(plain_name, filled)))
        return filled

    model.load_weights = load_with_receipt
    try:
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
    finally:
        del model.load_weights
    if groups.device().type == "cpu":
        _repack_experts(model)
    return receipt


def _expert_by_expert(tensors: NamedTensors) -> NamedTensors:
    """In a reload, vLLM's gpt-oss takes experts only one at a time and under its own names. It drops a whole stack."""
    own_names = {"gate_up_proj": "w13_weight", "down_proj": "w2_weight"}
    own_names |= {"gate_up_proj_bias": "w13_bias", "down_proj_bias": "w2_bias"}
    for name, tensor in tensors:
        module, _, last = name.rpartition(".")
        if module.endswith(".experts"):
            yield from ((f"{module}.{number}.{own_names[last]}", one) for number, one in enumerate(tensor))
        else:
            yield name, tensor


def cannot_attend_within_images(llm: "LLM") -> bool:
    """In Gemma an image's tokens see its later tokens. vLLM's attention on a CPU leaves that out, and says nothing."""
    return groups.device().type == "cpu" and llm.llm_engine.model_config.is_mm_prefix_lm


def visible_checksum(tensor: Tensor, inputs_first: bool) -> int:
    """The checksum of the part of a sent tensor that the engine's fingerprint is sure to cover."""
    if tensor.ndim != 2:
        return checksum(tensor)
    matrix = tensor.T if inputs_first else tensor
    return checksum(matrix[:, ::COLUMN_STRIDE].abs())  # reading by a product loses the sign of a zero


def weights_fingerprint(model: VllmModule, dtype: torch.dtype) -> dict[str, int]:
    """A checksum of each parameter that vLLM holds on this rank."""
    fingerprint = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(recurse=False):
            packed = name == "weight" and hasattr(module, "cpu_linear")
            fingerprint[plain_name(f"{path}.{name}")] = checksum(_read_packed(module, dtype) if packed else parameter)
    return fingerprint


def adapter_fingerprint(model: VllmModule) -> dict[str, int]:
    """A checksum of each matrix in vLLM's one adapter slot, under the name of its unfused layer."""
    return {name: checksum(matrix) for name, matrix in _adapter_matrices(model)}


def plain_name(name: str) -> str:
    """A parameter's name as it would be without LoRA wrappers."""
    return name.replace(".base_layer.", ".").removeprefix(".")


def _adapter_matrices(model: VllmModule) -> Iterator[tuple[str, Tensor]]:
    for path, module in model.named_modules():
        if isinstance(getattr(module, "lora_a_stacked", None), tuple):
            parent, _, fused = path.rpartition(".")
            parts = model.packed_modules_mapping.get(fused, [fused])
            for side, stacked in (("A", module.lora_a_stacked), ("B", module.lora_b_stacked)):
                matrices = stacked if len(parts) > 1 else [torch.cat([matrix.flatten() for matrix in stacked])]
                for part, matrix in zip(parts, matrices, strict=True):
                    yield f"{parent}.{part}.lora_{side}.weight", matrix


def _read_packed(layer: VllmModule, dtype: torch.dtype) -> Tensor:
    """A product with one-hot rows is exact in any precision, and shows what the layer really multiplies by."""
    width = (
        getattr(layer, "input_size_per_partition", None) or getattr(layer, "input_size", None) or layer.embedding_dim
    )
    inputs_are_sharded = width != getattr(layer, "input_size", width)
    columns_before = layer.tp_rank * width if inputs_are_sharded else 0  # those that lower ranks hold
    columns = torch.arange(width)[-columns_before % COLUMN_STRIDE :: COLUMN_STRIDE]
    return layer.cpu_linear(torch.nn.functional.one_hot(columns, width).to(dtype), layer.weight, None)


# What it needs help with on a CPU


@contextmanager
def _private_shared_memory(ranks: Ranks) -> Iterator[None]:
    """Tensor-parallel ranks meet in files that vLLM names alike for every run, and that a killed run leaves behind."""
    from vllm.distributed.device_communicators.cpu_communicator import _CPUSHMDistributed as Shared

    original = Shared.make_group_name
    name = ranks.broadcast_object(f"rlhf-{secrets.token_hex(6)}")
    Shared.make_group_name = staticmethod(lambda group: f"/{name}-{group.unique_name}-{group.ranks[0]}")
    try:
        yield
    finally:
        Shared.make_group_name = staticmethod(original)
        for path in Path("/dev/shm").glob(f"{name}-*-{groups.rank()}_*"):  # the memory lasts while it is mapped
            path.unlink(missing_ok=True)


def tune_for_cpu(llm: "LLM") -> None:
    model = model_of(llm)
    llm.collective_rpc(lambda worker: _replace_sampler(worker.model_runner))
    _use_single_adapter_products(model)
    _mend_rotary_embeddings(model)
    if llm.llm_engine.model_config.enforce_eager:
        _use_fused_norms(model)


def _replace_sampler(runner: "GPUModelRunner") -> None:
    """vLLM's sampler makes a random number for every logit, and fails on a seeded request with a chunked prompt."""
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

    sampler, record = runner.sampler.topk_topp_sampler, runner._bookkeeping_sync

    def sample(
        logits: Tensor, generators: dict[int, torch.Generator], k: Tensor | None, p: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        logits = apply_top_k_top_p(logits, k, p)
        # vLLM discards the token of a row that is still reading its prompt, so that row must not use its seed.
        is_mid_prompt = runner.discard_request_mask.np
        row_generators = [None if is_mid_prompt[row] else generators.get(row) for row in range(len(logits))]
        tokens = draw(logits.softmax(-1), row_generators)
        if sampler.logprobs_mode == "processed_logprobs":
            return tokens, logits.log_softmax(-1)
        return tokens, None

    def record_without_rewinding(*args: object) -> object:
        """vLLM would rewind the generators of the rows that it discards, which a CPU's generators cannot do."""
        generators, runner.input_batch.generators = runner.input_batch.generators, {}
        try:
            return record(*args)
        finally:
            runner.input_batch.generators = generators

    sampler.forward, runner._bookkeeping_sync = sample, record_without_rewinding


def _mend_rotary_embeddings(model: VllmModule) -> None:
    """vLLM's kernel gives wrong results for queries that are split into heads, as LFM2's and DeepSeek's are."""
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    def rotate(module: VllmModule, positions: Tensor, query: Tensor, *args: object, **kwargs: object) -> object:
        forward = module.forward_native if query.ndim == 3 else module.forward_cpu
        return forward(positions, query, *args, **kwargs)

    for module in model.modules():
        if isinstance(module, RotaryEmbedding) and module._forward_method == module.forward_cpu:  # not if compiled
            module.forward = partial(rotate, module)


def _use_fused_norms(model: VllmModule) -> None:
    """Uncompiled, vLLM runs RMSNorm one operation at a time, though it has a fused kernel."""
    from vllm.model_executor.layers.layernorm import RMSNorm

    for module in model.modules():
        if type(module) is RMSNorm and not module.variance_size_override and module.hidden_size % 32 == 0:
            module.forward = partial(_fused_norm, module, module.forward)


def _fused_norm(
    module: VllmModule, original: Callable[..., object], hidden: Tensor, residual: Tensor | None = None
) -> object:
    if residual is None or not (hidden.is_contiguous() and residual.is_contiguous()):
        return original(hidden, residual)
    torch.ops._C.fused_add_rms_norm(hidden, residual, module.weight.data, module.variance_epsilon)
    return hidden, residual


def _repack_experts(model: VllmModule) -> None:
    """vLLM puts the experts in its kernel's layout at the start, but not after a reload."""
    for layer in model.modules():
        if hasattr(layer, "w13_weight"):
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)


def _use_single_adapter_products(model: VllmModule) -> None:
    """vLLM copies the adapter's matrices for every token, in case the tokens use different adapters."""
    for wrapper in {module.punica_wrapper for module in model.modules() if hasattr(module, "punica_wrapper")}:
        wrapper.add_lora_linear = partial(_add_adapter, wrapper)
        wrapper.add_lora_logits = lambda *_, **__: None  # an adapter on the head is merged, and never comes this way


def _add_adapter(
    wrapper: "PunicaWrapperCPU",
    output: Tensor,
    inputs: Tensor,
    lora_a: Sequence[Tensor],
    lora_b: Sequence[Tensor],
    scale: float,
    widths: Sequence[int],
) -> None:
    if wrapper.token_lora_indices[0] >= 0:  # all of our requests use the one slot, or none does
        for part, down, up in zip(output.split(list(widths), dim=-1), lora_a, lora_b, strict=True):
            part.addmm_(linear(inputs, down[0, 0]), up[0, 0].T, alpha=scale)
