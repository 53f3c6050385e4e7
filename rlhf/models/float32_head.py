"""Logits in float32 from a 16-bit model."""

from functools import partial

import torch
from torch import Tensor, nn

from rlhf.errors import UserError
from rlhf.types import Model


def float32_product(left: Tensor, right: Tensor) -> Tensor:
    """The product of two matrices, without rounding the result to their precision."""
    needs_gradient = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)
    if not left.is_cpu and left.dtype != torch.float32 and not needs_gradient:  # mm with out_dtype has no derivative
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


def float32_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    logits = float32_product(hidden.reshape(-1, hidden.shape[-1]), weight.T).view(*hidden.shape[:-1], -1)
    return logits if bias is None else logits + bias


def use_float32_head(model: Model) -> None:
    """Makes the head give float32 logits. Its weights keep their dtype.

    The training pass and the engines ask `has_float32_head`, and do the same.
    """
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        raise UserError(
            f"model.float32_head needs a plain linear head, but this model's is a {type(head).__name__}. "
            "Leave the head out of the adapter, or set model.float32_head=false."
        )
    head.forward = partial(_forward, head)  # type: ignore[method-assign]


def has_float32_head(model: Model) -> bool:
    forward = getattr(model.get_output_embeddings(), "forward", None)
    return isinstance(forward, partial) and forward.func is _forward


def _forward(head: nn.Linear, hidden: Tensor) -> Tensor:
    return float32_logits(hidden, head.weight, head.bias)
