"""Running a model's layers compiled, or recomputed, for the length of one pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from types import MethodType
from typing import TypeVar

import torch
from torch.utils.checkpoint import checkpoint

from rlhf.errors import UserError
from rlhf.models.layers import decoder_layers, forwards_replaced, layers_in
from rlhf.torch_compat import compiling_for_any_size
from rlhf.types import Model

T = TypeVar("T")
# A function is compiled for each network, with and without gradients, and with the adapter off.
_MAX_COMPILED_VARIANTS = 32


def recomputed(function: Callable[..., T]) -> Callable[..., T]:
    """The function keeps no activations, and runs again in the backward pass."""
    # ZeRO-3 empties a weight after its use, which torch's check of shapes would take for a change.
    return partial(checkpoint, function, use_reentrant=False, determinism_check="none")


def recomputing(model: Model) -> AbstractContextManager[None]:
    """Gradient checkpointing. transformers' switch for it works only in train mode, which turns dropout on too."""
    if not layers_in(model):
        raise UserError("This model has no layers that can be recomputed. Set train.gradient_checkpointing=false.")
    return forwards_replaced(layers_in(model), lambda layer: recomputed(layer.forward))


def compiled(model: Model) -> AbstractContextManager[None]:
    """Runs each decoder layer compiled. The layers share their class's code, so it is compiled once whatever the depth.

    This fuses the norms, rotary embeddings, activations and residual sums of any architecture, but not attention.
    """
    layers = decoder_layers(model)
    return forwards_replaced(layers, lambda layer: MethodType(compiled_function(type(layer).forward), layer))


def any_length_compiles_once() -> AbstractContextManager[None]:
    return compiling_for_any_size(_MAX_COMPILED_VARIANTS)


@cache
def compiled_function(function: Callable[..., T]) -> Callable[..., T]:
    return torch.compile(function, dynamic=True)
