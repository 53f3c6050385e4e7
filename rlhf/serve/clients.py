"""What the ranks hold for the clients: a training client's adapter and optimizer, and a sampler's snapshot."""

import itertools
import shutil
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlhf.distributed import groups
from rlhf.errors import UserError, first_line
from rlhf.learner.optimizers import OPTIMIZERS, OptimizerSettings
from rlhf.models.multi_lora import LoraSettings
from rlhf.serve.jobs import Metadata
from rlhf.types import Adapter, Metrics

_ADAMW = OPTIMIZERS["adamw"]
# Far past any weight that training reaches. A larger one could overflow, in a cache that all clients share.
_LARGEST_WEIGHT = 1e4


class TrainingClient:
    """One client's adapter, with its gradient so far and its AdamW. Every rank holds the same."""

    def __init__(self, adapter: Adapter, lora: LoraSettings, metadata: Metadata) -> None:
        self.adapter, self.lora, self.metadata = adapter, lora, metadata
        self.updates = 0
        self._optimizer = _ADAMW.build([{"params": [adapter.weights.requires_grad_()]}])
        self._gradient: Tensor | None = None

    def add_gradient(self, gradient: Tensor) -> None:
        self._gradient = gradient if self._gradient is None else self._gradient.add_(gradient)

    def optim_step(self, settings: OptimizerSettings) -> Metrics:
        """Applies the gradient and clears it. With none, as after a request that failed, nothing changes."""
        weights, gradient, self._gradient = self.adapter.weights, self._gradient, None
        if gradient is None:
            return {"unclipped_grad_l2:mean": 0.0}
        norm = gradient.norm().item()
        if not torch.tensor(norm).isfinite():
            raise UserError("The gradient's norm is not finite, so the update was skipped, and the gradient dropped.")
        if 0 < settings.max_grad_norm < norm:
            gradient *= settings.max_grad_norm / norm
        (group,) = self._optimizer.param_groups
        group.update(lr=settings.lr, betas=settings.betas, eps=settings.eps, weight_decay=settings.weight_decay)
        weights.grad = gradient
        self._optimizer.step()
        weights.grad = None
        self.updates += 1
        return {"unclipped_grad_l2:mean": norm}

    def moments(self) -> dict[str, Tensor]:
        state = self._optimizer.state[self.adapter.weights]
        return {name: state[name] for name in _ADAMW.state_names if name in state}

    def load_moments(self, read: Callable[[str], Tensor], updates: int) -> None:
        self.updates, weights = updates, self.adapter.weights
        if updates:
            step = torch.tensor(float(updates), device=weights.device)
            self._optimizer.state[weights] = {"step": step} | {name: read(name) for name in _ADAMW.state_names}


class Snapshots:
    """The samplers' adapters. An RL loop takes one at every step, so each waits in a file while no request uses it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._numbers = folder, itertools.count()
        self._kept: dict[str, tuple[Adapter, Path] | None] = {}  # without their weights. None is the base model.
        self._in_use: weakref.WeakValueDictionary[str, Adapter] = weakref.WeakValueDictionary()
        self.clear()

    def take(self, sampler: str, adapter: Adapter | None) -> None:
        if adapter is None:
            self._kept[sampler] = None
            return
        if not max(map(abs, adapter.weights.detach().aminmax())) < _LARGEST_WEIGHT:  # NaN fails too
            raise UserError(f"The adapter has diverged: it has a weight over {_LARGEST_WEIGHT:g}. Lower learning_rate.")
        file = self._folder / f"{next(self._numbers)}.safetensors"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            save_file({"weights": adapter.weights.detach()}, file)
        except (OSError, SafetensorError) as error:
            raise UserError(f"The server could not write the snapshot: {first_line(error)}") from None
        self._kept[sampler] = replace(adapter, name=sampler, weights=torch.empty(0)), file

    def adapter_of(self, sampler: str) -> Adapter | None:
        if sampler not in self._kept:
            raise UserError("This sampling client has no weights: it could not be made, or has been freed.")
        if (kept := self._kept[sampler]) is None:
            return None
        adapter = self._in_use.get(sampler) or replace(
            kept[0], weights=load_file(kept[1])["weights"].to(groups.device())
        )
        self._in_use[sampler] = adapter
        return adapter

    def free(self, sampler: str) -> None:
        if kept := self._kept.pop(sampler, None):
            kept[1].unlink(missing_ok=True)

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
