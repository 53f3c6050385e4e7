"""Long contexts: the layers' inputs wait on the host, and the feed-forward layers run on chunks of tokens."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import MethodType

import torch
from torch import Tensor, nn

from rlhf.learner.layers import compiled_function, recomputed
from rlhf.models.layers import decoder_layers, each_within, forwards_replaced, layers_in
from rlhf.types import Model

CHUNK_TOKENS = 4096


def inputs_on_host(model: Model) -> AbstractContextManager[None]:
    """Moves what each layer keeps for the backward pass to the host. A recomputed layer keeps only its input."""
    on_host = partial(torch.autograd.graph.save_on_cpu, pin_memory=torch.cuda.is_available())
    return each_within(dict.fromkeys(layers_in(model), on_host))


def feed_forward_in_chunks(model: Model, is_compiled: bool) -> AbstractContextManager[None]:
    """Recomputes each feed-forward layer by chunks, since its activations are several times the size of its input."""

    def chunked(module: nn.Module) -> Callable[..., object]:
        forward = MethodType(compiled_function(type(module).forward), module) if is_compiled else module.forward
        return partial(_in_chunks, forward)

    layers = decoder_layers(model)
    return each_within({layer: partial(forwards_replaced, _feed_forward_layers(layer), chunked) for layer in layers})


def _feed_forward_layers(layer: nn.Module) -> list[nn.Module]:
    """The dense ones. A mixture of experts stays whole, since its routing is replayed for the whole row."""
    return [
        module for module in layer.modules() if type(module).__name__.endswith("MLP") and not hasattr(module, "experts")
    ]


@torch.compiler.disable  # or the layer would compile again for each number of chunks
def _in_chunks(forward: Callable[..., Tensor], hidden: Tensor, *others: object, **named: object) -> Tensor:
    """`hidden` is (..., tokens, width). A layer that takes more, as BLOOM's takes the residual, runs whole."""
    if others or named or hidden.shape[-2] <= CHUNK_TOKENS:
        return forward(hidden, *others, **named)
    chunks = hidden.split(CHUNK_TOKENS, dim=-2)
    return torch.cat([recomputed(forward)(chunk.contiguous()) for chunk in chunks], dim=-2)
