"""Running a model's decoder layers compiled, or recomputed, for the length of one pass.

Outside the pass the model is as it was, for the hf engine and for the user.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from types import MethodType
from typing import TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rlhf.errors import UserError
from rlhf.torch_compat import compiling_for_any_size

T = TypeVar("T")
# A function is compiled for each network, with and without gradients, and with the adapter off.
_MAX_COMPILED_VARIANTS = 32


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


@contextmanager
def recomputing(model: nn.Module) -> Iterator[None]:
    """Gradient checkpointing. transformers' switch for it works only in train mode, which turns dropout on too."""
    if not decoder_layers(model):
        raise UserError("This model has no layers that can be recomputed. Set train.gradient_checkpointing=false.")
    # ZeRO-3 empties a weight after its use, which torch's check of shapes would take for a change.
    with _forwards_replaced(
        model, lambda layer: partial(checkpoint, layer.forward, use_reentrant=False, determinism_check="none")
    ):
        yield


@contextmanager
def compiled(model: nn.Module) -> Iterator[None]:
    """Runs each decoder layer compiled. The layers share their class's code, so it is compiled once whatever the depth.

    This fuses the norms, rotary embeddings, activations and residual sums of any architecture, but not attention.
    """
    with _forwards_replaced(model, lambda layer: MethodType(compiled_function(type(layer).forward), layer)):
        yield


def any_length_compiles_once() -> AbstractContextManager[None]:
    return compiling_for_any_size(_MAX_COMPILED_VARIANTS)


@cache
def compiled_function(function: Callable[..., T]) -> Callable[..., T]:
    return torch.compile(function, dynamic=True)


@contextmanager
def _forwards_replaced(model: nn.Module, replacement: Callable[[nn.Module], Callable[..., object]]) -> Iterator[None]:
    with ExitStack() as undo:
        for layer in decoder_layers(model):
            attributes = vars(layer)
            if "forward" in attributes:
                undo.callback(attributes.update, forward=attributes["forward"])
            else:
                undo.callback(attributes.pop, "forward")
            attributes["forward"] = replacement(layer)
        yield
