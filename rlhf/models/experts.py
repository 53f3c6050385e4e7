"""Mixtures of experts: finding the experts, and recording or forcing the router's choice of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlhf.distributed.deepspeed_compat import full_shape
from rlhf.errors import UserError
from rlhf.models.layers import decoder_layers, each_within
from rlhf.types import Model
from rlhf.utils.transformers_compat import takes_routed_tokens

UNKNOWN = -1  # in place of an expert's number, where the sampler recorded none


def has_experts(model: nn.Module) -> bool:
    return any(name.endswith("experts") for name, _ in model.named_modules())


def expert_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    """The matrices of all experts, which transformers stacks as (experts, rows, columns), by their names."""
    named = module.named_parameters()
    return {name: weight for name, weight in named if "experts." in name and len(full_shape(weight)) == 3}


def stacked_experts(model: nn.Module) -> list[nn.Module]:
    """The modules that each hold a layer's experts, as tensors whose first dimension counts them."""
    return list(filter(takes_routed_tokens, model.modules()))


class Routing:
    """Watches the routers in one forward pass. With `forced`, they take those experts in place of their own choice.

    Every router chooses by a `topk` over the experts, and then weighs the chosen in its family's way. Only the `topk`
    is replaced, so the weights are still the model's, and still have their gradient.
    """

    def __init__(self, forced: Tensor | None = None) -> None:
        """`forced` is (tokens, layers, experts for each token)."""
        self._forced = forced
        self._own_choices: dict[int, Tensor] = {}  # by the layer's number, each (tokens, experts for each token)
        self._layer_count = 0
        self.found_routers = False  # known after the pass

    @contextmanager
    def watching(self, model: Model, must_find_routers: bool = True) -> Iterator[None]:
        layers, contexts = decoder_layers(model), {}
        for number, layer in enumerate(layers):
            if weights := list(expert_weights(layer).values()):
                contexts[layer] = partial(self._watching_layer, number, full_shape(weights[0])[0])
        self._layer_count = len(layers)
        with each_within(contexts):
            yield
        self.found_routers = bool(contexts) and len(self._own_choices) == len(contexts)
        if must_find_routers and not self.found_routers:
            raise UserError(
                "algo.replay_experts needs routers that take the top k of stacked experts, and this model has none. "
                "Remove the key."
            )

    @contextmanager
    def _watching_layer(self, number: int, expert_count: int) -> Iterator[None]:
        forced = None if self._forced is None else self._forced[:, number].to(torch.long, copy=True)
        with _TopK(expert_count, forced) as top_k:
            yield
        if top_k.own_choice is not None:
            self._own_choices[number] = top_k.own_choice

    def chosen(self) -> Tensor:
        """The routers' own choices, as (tokens, layers, experts for each token). A dense layer has UNKNOWN."""
        dense = torch.full_like(next(iter(self._own_choices.values())), UNKNOWN)
        return torch.stack([self._own_choices.get(number, dense) for number in range(self._layer_count)], dim=1)

    def share_rerouted(self) -> Tensor:
        """Returns, for each token, the share of the routers that would have chosen another set of experts than was
        forced.
        """
        assert self._forced is not None
        differs = []
        for number, own in self._own_choices.items():
            forced = self._forced[:, number]
            differs.append((own.sort().values != forced.sort().values).any(-1) & (forced[:, 0] != UNKNOWN))
        return torch.stack(differs).float().mean(0)


class _TopK(TorchFunctionMode):
    """Notes the indices of a `topk` over `expert_count` scores, and puts any `forced` ones in their place.

    It does not know its layer's number, so that one compiled graph serves every layer.
    """

    def __init__(self, expert_count: int, forced: Tensor | None) -> None:
        super().__init__()
        self._expert_count, self._forced = expert_count, forced
        self.own_choice: Tensor | None = None

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Tensor] = (), kwargs: Mapping | None = None
    ) -> object:
        if function not in (torch.topk, Tensor.topk) or args[0].shape[-1] != self._expert_count:
            return function(*args, **(kwargs or {}))
        indices = function(args[0].detach(), *args[1:], **(kwargs or {})).indices
        self.own_choice = indices.flatten(0, -2)
        if self._forced is not None:
            forced = self._forced.view(indices.shape)
            indices = torch.where(forced == UNKNOWN, indices, forced)
        return torch.return_types.topk((args[0].gather(-1, indices), indices))
