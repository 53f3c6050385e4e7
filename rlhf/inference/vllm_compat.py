"""The code that touches vLLM's internals. tests/test_compat.py names any that an upgrade has removed.

Its parts are: what vLLM can run, its life beside a trainer, its running requests, and its weights.
"""

import gc
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple, TypeVar
from unittest.mock import patch

import numpy
import torch
from torch import Tensor

from rlhf.distributed import groups
from rlhf.distributed.ranks import Ranks
from rlhf.distributed.rng import preserved_rng
from rlhf.inference.vllm_cpu_compat import VllmModule, private_shared_memory, repack
from rlhf.models.checksum import checksum
from rlhf.models.layers import base_model
from rlhf.models.weights import NamedTensors
from rlhf.types import Model
from rlhf.utils.torch_compat import request_amx

if TYPE_CHECKING:
    from vllm import LLM
    from vllm.logprobs import FlatLogprobs
    from vllm.v1.worker.gpu_worker import Worker

T = TypeVar("T")
# On CPU vLLM packs a matrix for its kernel, and only a product can read it back. We read every 16th input column.
COLUMN_STRIDE = 16


# What vLLM can run


def import_vllm() -> ModuleType:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the engine lives in the trainer's process
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    if groups.device().type == "cpu":
        os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0")  # the V2 runner's kernels need Triton
        request_amx()  # vLLM's bfloat16 attention uses them without asking
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    # A seeded request never takes FlashInfer's sampler, but vLLM's warm-up would compile it, which needs nvcc.
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
    import vllm

    return vllm


def built_for_device() -> str:
    from vllm.platforms import current_platform

    return current_platform.device_type


def has_v2_runner() -> bool:
    """Whether vLLM will take its V2 model runner, as it does on a GPU. Only that one can record experts."""
    return import_vllm().envs.VLLM_USE_V2_MODEL_RUNNER is not False


def has_runtime_lora(model: Model) -> bool:
    from vllm.model_executor.models import ModelRegistry, supports_lora

    registered = ModelRegistry.models.get(architecture(model))
    return registered is not None and supports_lora(registered.load_model_cls())


def with_slots_on_the_head(model: Model) -> AbstractContextManager[object]:
    """An engine that starts in the block takes adapters on the output head, which classes such as Qwen2's omit."""
    from vllm.model_executor.models import ModelRegistry

    cls = ModelRegistry.models[architecture(model)].load_model_cls()
    return patch.object(cls, "embedding_modules", {"lm_head": "output_embeddings"})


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
    """Starts vLLM. If the start fails, whatever was built by then is shut down."""
    vllm = import_vllm()
    from vllm.v1.engine.core_client import InprocClient
    from vllm.v1.executor.abstract import Executor

    shared_memory = private_shared_memory(ranks) if groups.device().type == "cpu" else nullcontext()
    untouched = _transformers_classes_untouched()
    _load_sinks_in_place()
    _record_experts_on_every_rank()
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


def _record_experts_on_every_rank() -> None:
    """vLLM keeps the routers' choices on a replica's first rank alone, but under torchrun every rank asks for them."""
    from vllm.distributed.aux_output_connector import worker

    worker.get_tp_group = lambda: SimpleNamespace(is_first_rank=True)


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


# Its running requests


def has_work_in_flight(llm: "LLM") -> bool:
    """Tells whether vLLM still has a batch to finish.

    On a GPU vLLM schedules a token ahead, so a batch may be in flight even after the last request has ended.
    """
    core = llm.llm_engine.engine_core.engine_core
    return bool(core.scheduler.has_requests() or core.batch_queue)


def return_sampling_masks(llm: "LLM", is_wanted: bool) -> None:
    """Turns the sampler's masks on or off. The mask of a request that truncates nothing is the whole vocabulary."""
    llm.collective_rpc(lambda worker: setattr(worker.model_runner.sampler, "return_sampling_mask", is_wanted))


class Sampled(NamedTuple):
    """The tokens of one request, with what vLLM has recorded of them."""

    ids: list[int]
    logprobs: "FlatLogprobs | None"  # for each token its own, and then those of any likeliest tokens
    experts: numpy.ndarray | None  # (the prompt's and the response's tokens but the last, layers, experts for each)
    masks: Sequence[Sequence[int]]  # for each token, the ids that it was drawn from


def tokens_so_far(llm: "LLM") -> Iterator[tuple[str, Sampled, int]]:
    """Yields, for each running request that has sampled: its id, its tokens, and the number of cached tokens that it
    found.

    vLLM gives no output for an aborted request, and streaming every token out would slow each step.
    """
    for state in llm.llm_engine.output_processor.request_states.values():
        if ids := list(state.detokenizer.output_token_ids):
            logprobs = state.logprobs_processor.logprobs
            experts = numpy.concatenate(state.routed_experts_chunks) if state.routed_experts_chunks else None
            masks = [mask for chunk in state.sampling_mask_chunks for mask in chunk.to_nested_list()]
            sampled = Sampled(ids, logprobs, experts, masks)
            yield state.external_req_id, sampled, state.num_cached_tokens


# Its weights


@dataclass
class Receipt:
    """What vLLM's model saw of a reload."""

    received: list[str] = field(default_factory=list)  # checkpoint names
    unfilled: list[str] = field(default_factory=list)  # vLLM's parameters that nothing was loaded into
    # Of a quantized engine: each parameter's checksum as it went into the quantizer, and those whose result was lost.
    before_quantizing: dict[str, int] = field(default_factory=dict)
    not_kept: list[str] = field(default_factory=list)


def model_of(llm: "LLM") -> VllmModule:
    return llm.apply_model(lambda model: model)[0]


def renamer(model: VllmModule) -> Callable[[str], str | None]:
    """Returns a function from a checkpoint's name for a tensor to vLLM's, or to None if vLLM has no use for it."""
    mapper = getattr(model, "hf_to_vllm_mapper", None)
    # vLLM builds no tower for a kind of input that it will not be given.
    missing = tuple(
        f"{name}." for name, submodule in model.named_modules() if type(submodule).__name__ == "StageMissingLayer"
    )

    def renamed(name: str) -> str | None:
        mapped = next(iter(mapper.apply_list([name])), None) if mapper else name
        return None if mapped is None or mapped.startswith(missing) else mapped

    return renamed


def _is_not_about_rotary_tables(record: logging.LogRecord) -> bool:
    """vLLM warns that it "failed to load" these tables, which it computes itself and no checkpoint holds."""
    return "RotaryEmbedding: Failed to load" not in record.getMessage()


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
    logger = logging.getLogger("vllm.model_executor.model_loader.reload.layerwise")
    logger.addFilter(_is_not_about_rotary_tables)
    try:
        with _watching_quantizers(model, receipt) if is_quantized else nullcontext():
            llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
    finally:
        del model.load_weights
    if groups.device().type == "cpu":
        repack(model)
    return receipt


@contextmanager
def _watching_quantizers(model: VllmModule, receipt: Receipt) -> Iterator[None]:
    """Notes what each layer's quantizer is given in a reload, and checks that the layer then holds what came out."""
    paths = {layer: plain_name(f"{path}.") for path, layer in model.named_modules()}
    results: dict[VllmModule, dict[str, int]] = {}

    def checksums(layer: VllmModule) -> dict[str, int]:
        return {paths[layer] + name: checksum(tensor) for name, tensor in layer.named_parameters(recurse=False)}

    def watched(quantize: Callable[[VllmModule], None], layer: VllmModule) -> None:
        receipt.before_quantizing |= checksums(layer)
        quantize(layer)
        results[layer] = checksums(layer)

    # Such a method keeps its layer on the meta device until it has the weights to quantize.
    methods = {
        layer.quant_method for layer in paths if getattr(getattr(layer, "quant_method", 0), "uses_meta_device", 0)
    }
    with ExitStack() as undo:
        for method in methods:
            watcher = partial(watched, method.process_weights_after_loading)
            undo.enter_context(patch.object(method, "process_weights_after_loading", watcher))
        yield
    for layer, result in results.items():
        held = checksums(layer)
        receipt.not_kept += [name for name in result if held.get(name) != result[name]]


def load_adapter(llm: "LLM", adapter_id: int, rank: int, weights: NamedTensors) -> None:
    """Puts an adapter in a slot, in place of any with its id, from device to device. vLLM's own way takes files."""
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.peft_helper import PEFTHelper

    (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
    manager = runner.lora_manager._adapter_manager
    mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
    adapter = LoRAModel.from_lora_tensors(
        adapter_id,
        {f"base_model.model.{name}": tensor.clone() for name, tensor in weights},  # vLLM keeps what it is given
        PEFTHelper(r=rank, lora_alpha=rank, target_modules=[]),  # a scale of 1, since the real one is folded into B
        device=runner.device,
        dtype=runner.lora_config.lora_dtype,
        weights_mapper=mapper and mapper.get_rename_mapper(),
    )
    manager.remove_adapter(adapter_id)
    manager.add_adapter(adapter)
    manager.activate_adapter(adapter_id)
    adapter.loras.clear()  # the slot has them now, and is only ever filled by this function
    manager._last_mapping = None  # or the kernels' tables, which a sleep discards, might not be written again


def _expert_by_expert(tensors: NamedTensors) -> NamedTensors:
    """Splits stacked experts for a reload.

    In a reload, vLLM's gpt-oss takes experts only one at a time and under its own names. It drops a whole stack.
    """
    own_names = {"gate_up_proj": "w13_weight", "down_proj": "w2_weight"}
    own_names |= {"gate_up_proj_bias": "w13_bias", "down_proj_bias": "w2_bias"}
    for name, tensor in tensors:
        module, _, last = name.rpartition(".")
        if module.endswith(".experts"):
            yield from ((f"{module}.{number}.{own_names[last]}", one) for number, one in enumerate(tensor))
        else:
            yield name, tensor


def visible_checksum(tensor: Tensor, inputs_first: bool) -> int:
    """The checksum of the part of a sent tensor that the engine's fingerprint is sure to cover."""
    if tensor.ndim != 2:
        return checksum(tensor)
    matrix = tensor.T if inputs_first else tensor
    return checksum(matrix[:, ::COLUMN_STRIDE].abs())  # reading by a product loses the sign of a zero


def weights_fingerprint(model: VllmModule, dtype: torch.dtype, known: Mapping[str, int] = {}) -> dict[str, int]:
    """A checksum of each parameter that vLLM holds on this rank. Those that are `known` are not computed."""
    fingerprint = dict(known)
    for path, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(recurse=False):
            packed = name == "weight" and hasattr(module, "cpu_linear")
            if (own_name := plain_name(f"{path}.{name}")) not in known:
                fingerprint[own_name] = checksum(_read_packed(module, dtype) if packed else parameter)
    return fingerprint


def adapter_fingerprint(model: VllmModule, slot: int = 0) -> dict[str, int]:
    """A checksum of each matrix in one of vLLM's adapter slots, under the name of its unfused layer."""
    return {name: checksum(matrix) for name, matrix in _adapter_matrices(model, slot)}


def slot_of(llm: "LLM", adapter_id: int) -> int:
    return model_of(llm).lora_manager.lora_index_to_id.index(adapter_id)


def plain_name(name: str) -> str:
    """A parameter's name as it would be without LoRA wrappers."""
    return name.replace(".base_layer.", ".").removeprefix(".")


def _adapter_matrices(model: VllmModule, slot: int) -> Iterator[tuple[str, Tensor]]:
    for path, module in model.named_modules():
        if type(module).__name__ == "LogitsProcessorWithLoRA":  # it applies the head's adapter
            yield "lm_head.lora_A.weight", module.lora_a_stacked[slot]
            yield "lm_head.lora_B.weight", module.lora_b_stacked[slot]
        elif isinstance(getattr(module, "lora_a_stacked", None), tuple):
            parent, _, fused = path.rpartition(".")
            parts = model.packed_modules_mapping.get(fused, [fused])
            for side, stacked in (("A", module.lora_a_stacked), ("B", module.lora_b_stacked)):
                own = [matrix[slot] for matrix in stacked]
                matrices = own if len(parts) > 1 else [torch.cat([matrix.flatten() for matrix in own])]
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
