"""Running a model's decoder layers compiled, or recomputed, for the length of one pass.

Outside the pass the model is as it was, for the hf engine and for the user.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rlhf.errors import UserError
from rlhf.torch_compat import compiling_for_any_size

_MOST_VARIANTS = 32  # of one function: each network's, with and without gradients, and with its adapter off


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


@contextmanager
def recomputing(model: nn.Module) -> Iterator[None]:
    """transformers' own switch works only in train mode, which would turn dropout on too."""
    if not decoder_layers(model):
        raise UserError("This model has no layers that can be recomputed. Set train.gradient_checkpointing=false.")
    # ZeRO-3 empties a weight after its use, which the check of shapes would take for a change.
    options: dict[str, Any] = {"use_reentrant": False, "determinism_check": "none"}
    with _forwards_replaced(model, lambda layer: partial(checkpoint, layer.forward, **options)):
        yield


@contextmanager
def compiled(model: nn.Module) -> Iterator[None]:
    """The layers share their class's code, so it is compiled once whatever the depth.

    That fuses the norms, rotary embeddings, activations and residual sums of any architecture. Attention stays out.
    """
    with _forwards_replaced(model, lambda layer: MethodType(compiled_function(type(layer).forward), layer)):
        yield


def any_length_compiles_once() -> AbstractContextManager[None]:
    return compiling_for_any_size(_MOST_VARIANTS)


@cache
def compiled_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


@contextmanager
def _forwards_replaced(model: nn.Module, replacement: Callable[[nn.Module], Callable[..., Any]]) -> Iterator[None]:
    with ExitStack() as undo:
        for layer in decoder_layers(model):
            attributes = vars(layer)
            if "forward" in attributes:
                undo.callback(attributes.update, forward=attributes["forward"])
            else:
                undo.callback(attributes.pop, "forward")
            attributes["forward"] = replacement(layer)
        yield
