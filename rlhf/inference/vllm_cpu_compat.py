"""What vLLM needs help with on a CPU. Like vllm_compat.py, this touches vLLM's internals."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.nn.functional import linear, one_hot

from rlhf.distributed import groups
from rlhf.distributed.ranks import Ranks
from rlhf.inference.draw import draw

if TYPE_CHECKING:
    from vllm import LLM
    from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

VllmModule = Any  # one of vLLM's layers, or its whole model, whose attributes depend on the layer and the device


def without_needless_compiling(llm: "LLM") -> AbstractContextManager[object]:
    """Even an eager vLLM would compile a sampler helper on a CPU, which needs a C++ compiler and about 15 s."""
    is_eager = groups.device().type == "cpu" and llm.llm_engine.model_config.enforce_eager
    return torch.compiler.set_stance("force_eager") if is_eager else nullcontext()


def cannot_attend_within_images(llm: "LLM") -> bool:
    """Tells whether vLLM would get a model's images wrong.

    In Gemma an image's tokens see its later tokens. vLLM's attention on a CPU leaves that out, and says nothing.
    """
    return groups.device().type == "cpu" and llm.llm_engine.model_config.is_mm_prefix_lm


@contextmanager
def private_shared_memory(ranks: Ranks) -> Iterator[None]:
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
    (model,) = llm.apply_model(lambda model: model)
    if not llm.llm_engine.vllm_config.use_v2_model_runner:
        llm.collective_rpc(lambda worker: _replace_sampler(worker.model_runner))
        llm.llm_engine.engine_core.engine_core.scheduler.return_sampling_mask = True  # where the sampler gives any
    _use_a_product_for_each_adapter(model)
    _mend_rotary_embeddings(model)
    _mend_convolution()
    if llm.llm_engine.model_config.enforce_eager:
        _use_fused_norms(model)


def _replace_sampler(runner: "GPUModelRunner") -> None:
    """Gives the V1 runner a sampler of ours, which also returns sampling masks as the V2 runner's does.

    vLLM's own makes a random number for every logit, and fails on a seeded request with a chunked prompt.
    """
    from vllm.v1.outputs import SamplingMaskLists
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

    sampler, record, sample_tokens = runner.sampler.topk_topp_sampler, runner._bookkeeping_sync, runner.sample_tokens
    runner.sampler.return_sampling_mask = False
    masks: list[SamplingMaskLists] = []  # of the current step

    def sample(
        logits: Tensor, generators: dict[int, torch.Generator], k: Tensor | None, p: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        logits = apply_top_k_top_p(logits, k, p)
        if runner.sampler.return_sampling_mask:
            rows, ids = logits.isfinite().numpy().nonzero()
            masks.append(SamplingMaskLists(ids.astype(numpy.int32), rows.searchsorted(numpy.arange(len(logits) + 1))))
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

    def sample_tokens_with_masks(*args: object, **kwargs: object) -> "ModelRunnerOutput":
        output = sample_tokens(*args, **kwargs)
        if masks:
            output.sampling_masks = masks.pop()
        return output

    sampler.forward, runner._bookkeeping_sync = sample, record_without_rewinding
    runner.sample_tokens = sample_tokens_with_masks


def _mend_rotary_embeddings(model: VllmModule) -> None:
    """vLLM's kernel gives wrong results for queries that are split into heads, as LFM2's and DeepSeek's are."""
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    def rotate(module: VllmModule, positions: Tensor, query: Tensor, *args: object, **kwargs: object) -> object:
        forward = module.forward_native if query.ndim == 3 else module.forward_cpu
        return forward(positions, query, *args, **kwargs)

    for module in model.modules():
        if isinstance(module, RotaryEmbedding) and module._forward_method == module.forward_cpu:  # not if compiled
            module.forward = partial(rotate, module)


@cache
def _mend_convolution() -> None:
    """On a CPU with bfloat16 instructions, Qwen3.5's kernel refuses the strides of a batch of one token."""
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    original = gdn_attention._causal_conv1d_fwd_cpu

    def convolve(*, x: Tensor, **others: object) -> Tensor:
        return original(x=x.T.flatten().view(x.T.shape).T, **others)

    gdn_attention._causal_conv1d_fwd_cpu = convolve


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


def repack(model: VllmModule) -> None:
    """Renews the copies of weights that vLLM makes for its kernels at the start, but not after a reload."""
    for layer in model.modules():
        if hasattr(layer, "w13_weight"):
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)
        if hasattr(layer, "conv_weights") and hasattr(layer.conv1d, "_cpu_unpacked_conv_weight"):  # Mamba's
            layer.conv_weights.copy_(layer.conv1d._cpu_unpacked_conv_weight)


def _use_a_product_for_each_adapter(model: VllmModule) -> None:
    """vLLM would copy an adapter's matrices for every token that uses it."""
    for wrapper in {module.punica_wrapper for module in model.modules() if hasattr(module, "punica_wrapper")}:
        products = _AdapterProducts(wrapper)
        wrapper.update_metadata, wrapper.add_lora_linear = products.update_metadata, products.add_to_layer
        wrapper.add_lora_logits = products.add_to_logits
        wrapper.add_lora_embedding = lambda *_, **__: None  # an adapter on the embeddings is merged into them


class _RowsBySlot(NamedTuple):
    """A batch's rows, laid out so that one batched product serves all of its adapters."""

    slots: slice  # from the first in use to the last
    table: Tensor  # a line of rows for each of those, padded with row 0
    rows: Tensor  # those that have an adapter
    places: Tensor  # of those, in the flattened table
    is_uniform: bool  # whether every row has the same adapter


class _AdapterProducts:
    """Adds each slot's update to the rows of a batch that use the slot."""

    def __init__(self, wrapper: "PunicaWrapperCPU") -> None:
        self._wrapper, self._update_metadata = wrapper, wrapper.update_metadata
        self._token_rows: _RowsBySlot | None = None
        self._logit_rows: _RowsBySlot | None = None

    def update_metadata(self, *args: object, **kwargs: object) -> None:
        """vLLM calls this whenever the slots of a batch's tokens have changed."""
        self._update_metadata(*args, **kwargs)
        self._token_rows = _rows_by_slot(self._wrapper.token_lora_indices)
        self._logit_rows = _rows_by_slot(self._wrapper.sampler_indices)

    def add_to_layer(
        self,
        output: Tensor,
        inputs: Tensor,
        lora_a: Sequence[Tensor],
        lora_b: Sequence[Tensor],
        scale: float,
        widths: Sequence[int],
    ) -> None:
        for part, down, up in zip(output.split(list(widths), dim=-1), lora_a, lora_b, strict=True):
            _add_updates(part, inputs, down, up, scale, self._token_rows)

    def add_to_logits(self, logits: Tensor, hidden: Tensor, down: Tensor, up: Tensor, scale: float) -> None:
        _add_updates(logits[:, : up.shape[2]], hidden, down, up, scale, self._logit_rows)  # vLLM pads the logits


def _rows_by_slot(slots: Tensor) -> _RowsBySlot | None:
    """`slots` has each row's slot, or -1 where it has no adapter. Returns None if no row has one."""
    rows = (slots >= 0).nonzero()[:, 0]
    if not len(rows):
        return None
    used = slice(int(slots[rows].min()), int(slots.max()) + 1)
    line = slots[rows] - used.start
    column = one_hot(line).cumsum(0).gather(1, line[:, None])[:, 0] - 1
    table = rows.new_zeros(used.stop - used.start, int(column.max()) + 1).index_put_((line, column), rows)
    return _RowsBySlot(used, table, rows, line * table.shape[1] + column, len(slots.unique()) == 1)


def _add_updates(
    output: Tensor, inputs: Tensor, down: Tensor, up: Tensor, scale: float, by_slot: _RowsBySlot | None
) -> None:
    if by_slot is None:
        return
    down, up = down[by_slot.slots, 0], up[by_slot.slots, 0]
    if by_slot.is_uniform:  # and so for any number of rows, as when a prompt's tokens are scored
        output.addmm_(linear(inputs, down[0]), up[0].T, alpha=scale)
    else:
        updates = inputs[by_slot.table].bmm(down.mT).bmm(up.mT)
        output.index_add_(0, by_slot.rows, updates.flatten(0, 1)[by_slot.places], alpha=scale)
