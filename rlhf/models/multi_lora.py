"""Several LoRA adapters on one frozen model, each applied to its own tokens of a batch.

peft chooses an adapter for each row of a batch, and a packed batch has only one row.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from rlhf.errors import UserError
from rlhf.models.experts import has_experts
from rlhf.models.layers import decoder_layers, forwards_replaced
from rlhf.types import Adapter, Model

ALPHA = 32  # at every rank, as in Tinker, so that its learning rates carry over
_MLP_NAMES = {"mlp", "feed_forward", "ffn", "block_sparse_moe", "shared_mlp", "fc1", "fc2"}

Runs = Sequence[tuple[Adapter | None, int]]  # the adapter of each run of a batch's tokens or rows, and the run's length


class LoraSettings(NamedTuple):
    rank: int
    attention: bool = True
    mlp: bool = True
    head: bool = True


def head_name(model: Model) -> str:
    return next(name for name, module in model.named_modules() if module is model.get_output_embeddings())


def adapted_layers(model: Model, settings: LoraSettings) -> dict[str, tuple[int, int]]:
    """Returns the inputs and the outputs of each layer that such an adapter changes, by its name."""
    if settings.mlp and has_experts(model):
        raise UserError("This server puts no adapters on a model's experts. Pass train_mlp=False.")
    in_layers = {module for layer in decoder_layers(model) for module in layer.modules()}
    layers = {}
    for name, module in model.named_modules():
        if module in in_layers:
            is_wanted = settings.attention if _MLP_NAMES.isdisjoint(name.split(".")) else settings.mlp
        else:
            is_wanted = settings.head and module is model.get_output_embeddings()
        if is_wanted and isinstance(module, nn.Linear):
            layers[name] = module.in_features, module.out_features
        elif is_wanted and isinstance(module, Conv1D):
            layers[name] = module.nx, module.nf
    if not layers:
        raise UserError("The adapter has no layer to train. Set one of train_attn, train_mlp and train_unembed.")
    return layers


def new_adapter(model: Model, name: str, settings: LoraSettings, seed: int) -> Adapter:
    """An adapter that changes nothing yet. As in peft, A is uniform within 1 / sqrt(inputs), and B is zero."""
    layers, generator = adapted_layers(model, settings), torch.Generator().manual_seed(seed)
    weights = torch.zeros(settings.rank * sum(map(sum, layers.values())))
    for a, _ in Adapter(name, settings.rank, 1.0, layers, weights).matrices().values():
        a.uniform_(-(a.shape[1] ** -0.5), a.shape[1] ** -0.5, generator=generator)
    return Adapter(name, settings.rank, ALPHA / settings.rank, layers, weights.to(model.device))


def merged_runs(runs: Iterable[tuple[Adapter | None, int]]) -> Runs:
    """Joins neighbouring runs that have the same adapter."""
    return [(adapter, sum(length for _, length in same)) for adapter, same in groupby(runs, key=lambda run: run[0])]


class AdapterBatch:
    """The adapters of one batch, in the model's dtype. Their matrices pass gradients on to the adapters' weights."""

    def __init__(self, model: Model, runs: Runs) -> None:
        self._model, self._runs = model, merged_runs(runs)
        self._matrices = {adapter: adapter.matrices(model.dtype) for adapter in {run[0] for run in runs} if adapter}

    def factors(self, adapter: Adapter | None, layer: str, inputs: Tensor) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """Returns `down` and `up`, for which the adapter adds `down @ up.T` to the layer's outputs."""
        if adapter is None or layer not in adapter.layers:
            return None, None
        a, b = self._matrices[adapter][layer]
        return adapter.scale * linear(inputs, a), b

    def applied(self) -> AbstractContextManager[None]:
        """In the block, each run of a layer's inputs goes through that run's adapter."""
        wanted = {layer for adapter in self._matrices for layer in adapter.layers}
        names = {self._model.get_submodule(name): name for name in wanted}
        return forwards_replaced(list(names), lambda layer: partial(self._forward, names[layer], layer.forward))

    def _forward(self, layer: str, base: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        outputs = base(inputs)
        tokens_each = inputs.shape[:-1].numel() // sum(length for _, length in self._runs)
        lengths = [tokens_each * length for _, length in self._runs]
        parts = []
        split = (tensor.flatten(0, -2).split(lengths) for tensor in (inputs, outputs))
        for (adapter, _), own_inputs, own_outputs in zip(self._runs, *split, strict=True):
            down, up = self.factors(adapter, layer, own_inputs)
            parts.append(own_outputs if down is None or up is None else own_outputs.addmm(down, up.T))
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).view_as(outputs)
