"""What vLLM needs help with on CPU."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from rlhf.dist import groups
from rlhf.infer.draw import draw


@contextmanager
def own_shared_memory() -> Iterator[None]:
    """Tensor-parallel ranks meet in files that vLLM names alike for every run, and that a killed run leaves behind."""
    from vllm.distributed.device_communicators.cpu_communicator import _CPUSHMDistributed as Shared

    usual, name = Shared.make_group_name, groups.of_first_rank(f"rlhf-{secrets.token_hex(6)}")
    Shared.make_group_name = staticmethod(lambda group: f"/{name}-{group.unique_name}-{group.ranks[0]}")
    try:
        yield
    finally:
        Shared.make_group_name = staticmethod(usual)
        for path in Path("/dev/shm").glob(f"{name}-*-{groups.rank()}_*"):  # they last as long as they are mapped
            path.unlink(missing_ok=True)


def tune(llm: Any) -> None:
    model = llm.apply_model(lambda model: model)[0]
    llm.collective_rpc(lambda worker: use_own_sampler(worker.model_runner))
    use_one_adapter_products(model)
    if llm.llm_engine.model_config.enforce_eager:
        use_fused_norms(model)


def use_own_sampler(runner: Any) -> None:
    """vLLM's makes a random number for every logit, and fails on a seeded request whose prompt is cut into chunks."""
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

    sampler, record = runner.sampler.topk_topp_sampler, runner._bookkeeping_sync

    def sample(logits: Tensor, generators: dict[int, torch.Generator], k: Any, p: Any) -> tuple[Tensor, Tensor | None]:
        logits, is_mid_prompt = apply_top_k_top_p(logits, k, p), runner.discard_request_mask.np
        own = [None if is_mid_prompt[row] else generators.get(row) for row in range(len(logits))]
        gives_logprobs = sampler.logprobs_mode == "processed_logprobs"
        return draw(logits.softmax(-1), own), logits.log_softmax(-1) if gives_logprobs else None

    def record_without_rewinding(*args: Any) -> Any:
        generators, runner.input_batch.generators = runner.input_batch.generators, {}
        try:
            return record(*args)
        finally:
            runner.input_batch.generators = generators

    sampler.forward, runner._bookkeeping_sync = sample, record_without_rewinding


def use_fused_norms(model: Any) -> None:
    """Uncompiled, vLLM runs them op by op, though it has a kernel."""
    from vllm.model_executor.layers.layernorm import RMSNorm

    for module in model.modules():
        if type(module) is RMSNorm and not module.variance_size_override and module.hidden_size % 32 == 0:
            module.forward = partial(_norm, module, module.forward)


def _norm(module: Any, usual: Any, hidden: Tensor, residual: Tensor | None = None) -> Any:
    if residual is None or not (hidden.is_contiguous() and residual.is_contiguous()):
        return usual(hidden, residual)
    torch.ops._C.fused_add_rms_norm(hidden, residual, module.weight.data, module.variance_epsilon)
    return hidden, residual


def repack_experts(model: Any) -> None:
    """vLLM puts the experts in its kernel's layout at the start, but not after a reload."""
    for layer in model.modules():
        if hasattr(layer, "w13_weight"):
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)


def use_one_adapter_products(model: Any) -> None:
    """vLLM's own code copies the adapter's matrices for every token, in case each has another."""
    for wrapper in {module.punica_wrapper for module in model.modules() if hasattr(module, "punica_wrapper")}:
        wrapper.add_lora_linear = partial(_add_adapter, wrapper)
        wrapper.add_lora_logits = lambda *_, **__: None  # an adapter on the head is merged, and never comes this way


def _add_adapter(
    wrapper: Any, y: Tensor, x: Tensor, a: Sequence[Tensor], b: Sequence[Tensor], scale: float, widths: Sequence[int]
) -> None:
    if wrapper.token_lora_indices[0] >= 0:  # all of our requests use the one slot, or none does
        for part, down, up in zip(y.split(list(widths), dim=-1), a, b, strict=True):
            part.addmm_(linear(x, down[0, 0]), up[0, 0].T, alpha=scale)
