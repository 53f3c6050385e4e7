"""A model's decoder layers, and changing how they run for the length of a block. Afterwards the model is as it was."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import peft
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from rlhf.types import Model

Context = Callable[[], AbstractContextManager[object]]


def base_model(model: Model) -> PreTrainedModel:
    """The transformers model inside a PEFT model. Its layers keep their adapters."""
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def language_model(model: Model) -> nn.Module:
    """The part that reads tokens, which is all of a model that has no vision tower."""
    inner = base_model(model)
    return inner if inner.config.get_text_config() is inner.config else inner.get_decoder()


def layers_in(module: nn.Module) -> list[nn.Module]:
    return [submodule for submodule in module.modules() if isinstance(submodule, GradientCheckpointingLayer)]


def decoder_layers(model: Model) -> list[nn.Module]:
    return layers_in(language_model(model))


@contextmanager
def forwards_replaced(
    layers: Sequence[nn.Module], replacement: Callable[[nn.Module], Callable[..., object]]
) -> Iterator[None]:
    with ExitStack() as undo:
        for layer in layers:
            attributes = vars(layer)
            if "forward" in attributes:
                undo.callback(attributes.update, forward=attributes["forward"])
            else:
                undo.callback(attributes.pop, "forward")
            attributes["forward"] = replacement(layer)
        yield


def each_within(contexts: Mapping[nn.Module, Context]) -> AbstractContextManager[None]:
    """Each of these layers runs inside its context, also when the backward pass computes it again."""

    def within(context: Context, forward: Callable[..., object], *args: object, **kwargs: object) -> object:
        with context():
            return forward(*args, **kwargs)

    return forwards_replaced(list(contexts), lambda layer: partial(within, contexts[layer], layer.forward))
