"""Running a model's layers compiled, or recomputed, for the length of one pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from types import MethodType
from typing import TypeVar

import torch
from peft.tuners.lora import ParamWrapper
from torch import nn
from torch.utils.checkpoint import checkpoint

from rlhf.distributed.threads import one_thread_on_gpu
from rlhf.errors import UserError
from rlhf.learner.expert_parallel import is_split
from rlhf.models.experts import expert_weights, has_experts
from rlhf.models.layers import base_model, decoder_layers, each_within, forwards_replaced, layers_in
from rlhf.types import Model
from rlhf.utils.torch_compat import compiler_settings

T = TypeVar("T")
# A function is compiled for each model and kind of layer, with and without gradients, and with the adapter off.
_MAX_COMPILED_VARIANTS = 64


def recomputed(function: Callable[..., T]) -> Callable[..., T]:
    """The function keeps no activations, and runs again in the backward pass."""
    # ZeRO-3 empties a weight after its use, which torch's check of shapes would take for a change.
    return partial(checkpoint, function, use_reentrant=False, determinism_check="none")


def recomputing(model: Model) -> AbstractContextManager[None]:
    """Gradient checkpointing. transformers' switch for it works only in train mode, which turns dropout on too."""
    if not layers_in(model):
        raise UserError("This model has no layers that can be recomputed. Set train.gradient_checkpointing=false.")
    return forwards_replaced(layers_in(model), lambda layer: recomputed(layer.forward))


def compilable_layers(model: Model) -> list[nn.Module]:
    """The decoder layers, or none if the model runs its experts one by one, in shapes that would never settle."""
    return [] if has_experts(model) and not expert_weights(model) else decoder_layers(model)


@contextmanager
def compiled(model: Model) -> Iterator[None]:
    """Runs each decoder layer compiled. The layers share their class's code, so it is compiled once whatever the depth.

    This fuses the norms, rotary embeddings, activations and residual sums of any architecture, and what lies around the
    experts' grouped matrix products. Attention and recurrences keep their own kernels.
    """

    def through(wrap: Callable[..., Callable[..., object]], module: nn.Module) -> Callable[..., object]:
        return MethodType(wrap(type(module).forward), module)

    layers, dtype, uncompiled = decoder_layers(model), base_model(model).dtype, partial(through, _uncompiled_function)
    left_out = {layer: partial(forwards_replaced, _untraceable_experts(layer, dtype), uncompiled) for layer in layers}
    with forwards_replaced(layers, partial(through, compiled_function)), each_within(left_out):
        yield


def _untraceable_experts(layer: nn.Module, dtype: torch.dtype) -> list[nn.Module]:
    """torch.compile has grouped products in bfloat16 alone, and cannot follow how peft adds an adapter to experts."""
    experts = [module for name, module in layer.named_modules() if name.rpartition(".")[2] == "experts"]
    experts = [module for module in experts if not is_split(module)]  # which are left out already
    return [module for module in experts if dtype != torch.bfloat16 or isinstance(module, ParamWrapper)]


@contextmanager
def any_length_compiles_once() -> Iterator[None]:
    """The setting in which every pass runs, from the first trial on, so that compiled code is found again.

    torch.compile compiles anew for another number of threads. A GPU's backward pass would run in a thread of its own,
    which has another number and lacks our settings, so it is kept in this one.
    """
    with (
        compiler_settings(_MAX_COMPILED_VARIANTS),
        one_thread_on_gpu(),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


@cache
def compiled_function(function: Callable[..., T]) -> Callable[..., T]:
    return torch.compile(function, dynamic=True)


@cache
def _uncompiled_function(function: Callable[..., T]) -> Callable[..., T]:
    return torch.compiler.disable(function)
