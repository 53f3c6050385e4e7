"""What vLLM needs help with on CPU."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import linear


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
