"""The table of optimizers, and the settings of one update.

A new optimizer is an entry in `OPTIMIZERS`, and its name in `train.optimizer` in config/schema.py. The learner, the
checkpoints and the memory planner all read the table. ZeRO hands an optimizer flat slices of the weights, so one that
is not elementwise, as Muon is not, can run only at stage 0.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from rlhf.errors import UserError
from rlhf.learner.zero import SUB_GROUP_ELEMENTS

ParameterGroups = list[dict[str, Any]]  # torch's
_ADAMS_STATE = ("exp_avg", "exp_avg_sq")


class OptimizerKind(NamedTuple):
    build: Callable[[ParameterGroups], torch.optim.Optimizer]
    state_names: tuple[str, ...]  # of the tensors that it keeps for each weight, which a checkpoint saves in float32
    bytes_each: float = 4  # of each of those, for one weight
    largest_slice: float = math.inf  # the elements in a flat slice of ZeRO's that it can update
    matrix_state_names: tuple[str, ...] = ()  # for the hidden layers' matrices, if it treats those apart

    def state_bytes(self, trained: int, matrices: int = 0) -> float:
        """The size of the state for `trained` weights, of which `matrices` are in the hidden layers' matrices."""
        of_matrices = len(self.matrix_state_names or self.state_names) * matrices
        return self.bytes_each * (of_matrices + len(self.state_names) * (trained - matrices))

    def runs_under(self, zero_stage: int, trained: int, ranks: int) -> bool:
        flat = (0, trained / ranks, trained / ranks, min(trained / ranks, SUB_GROUP_ELEMENTS))[zero_stage]
        return flat <= self.largest_slice


class MuonWithAdamW(torch.optim.Optimizer):
    """torch's Muon for the groups that are marked `are_matrices`, and AdamW for the rest, as one optimizer.

    Muon's updates are scaled to the size of AdamW's (Liu et al. 2025), so one learning rate serves both.
    """

    def __init__(self, groups: ParameterGroups) -> None:
        super().__init__(groups, {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:  # DeepSpeed may have put float32 copies in the parameters' place
            shared = {"params": group["params"], "lr": group["lr"], "weight_decay": group["weight_decay"]}
            optimizer: torch.optim.Optimizer
            if group.get("are_matrices"):
                optimizer = torch.optim.Muon(**shared, adjust_lr_fn="match_rms_adamw")
            else:
                optimizer = torch.optim.AdamW(**shared, betas=group["betas"], eps=group["eps"], fused=True)
            optimizer.state = self.state
            optimizer.step()


def _adamw_8bit(groups: ParameterGroups) -> torch.optim.Optimizer:
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(groups)


OPTIMIZERS = {
    "adamw": OptimizerKind(partial(torch.optim.AdamW, fused=True), _ADAMS_STATE),
    # Each block of 256 has a float32 scale. The kernels count elements in 32 bits.
    "adamw_8bit": OptimizerKind(_adamw_8bit, _ADAMS_STATE, bytes_each=1 + 4 / 256, largest_slice=2**31 - 2**16),
    "muon": OptimizerKind(MuonWithAdamW, _ADAMS_STATE, largest_slice=0, matrix_state_names=("momentum_buffer",)),
}


def check_optimizer(name: str, zero_stage: int = 0, trained: int = 0, ranks: int = 1) -> None:
    if name == "adamw_8bit" and not find_spec("bitsandbytes"):
        raise UserError("train.optimizer=adamw_8bit needs bitsandbytes. Install this package with its qlora extra.")
    if not OPTIMIZERS[name].runs_under(zero_stage, trained, ranks):
        if OPTIMIZERS[name].largest_slice:
            why, stages = "cannot update slices as large as this model has", "0, 3 or auto"
        else:
            why, stages = (
                "needs whole matrices, which are cut into slices",
                "0 or auto, and do not offload the optimizer",
            )
        raise UserError(f"train.optimizer={name} {why} under ZeRO-{zero_stage}. Set train.zero_stage to {stages}.")


@dataclass(frozen=True)
class OptimizerSettings:
    """The settings of one optimizer step. They may differ from step to step, which is how a schedule is applied."""

    lr: float
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0  # with 0, the gradient is not clipped
    value_head_lr: float | None = None  # the default is `lr`
