"""The table of optimizers, and the settings of one update.

A new optimizer is an entry in `OPTIMIZERS`, and its name in `train.optimizer` in config/schema.py. The learner, the
checkpoints and the memory planner all read the table. ZeRO hands an optimizer flat slices of the weights, so it must be
elementwise, as Adam, SGD and Lion are. It keeps the two parameter groups that it is given: the model, and a value head.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch


class OptimizerKind(NamedTuple):
    build: Callable[[list[dict[str, Any]]], torch.optim.Optimizer]  # from torch's parameter groups
    state_names: tuple[str, ...]  # of the float32 tensors that it keeps for each weight, which a checkpoint saves

    @property
    def state_bytes(self) -> int:
        """The size of the optimizer's state for one weight."""
        return 4 * len(self.state_names)


OPTIMIZERS = {
    "adamw": OptimizerKind(partial(torch.optim.AdamW, fused=True), ("exp_avg", "exp_avg_sq")),
}


@dataclass(frozen=True)
class OptimizerSettings:
    """The settings of one optimizer step. They may differ from step to step, which is how a schedule is applied."""

    lr: float
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0  # with 0, the gradient is not clipped
    value_head_lr: float | None = None  # the default is `lr`
