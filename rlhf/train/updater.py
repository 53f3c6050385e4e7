"""Updater: applies a run's updates to its learners, with the schedule's rates and the checks for non-finite values."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from rlhf.config.schema import Config
from rlhf.distributed.deepspeed_compat import full_numel
from rlhf.distributed.stop import StopRequest
from rlhf.errors import UserError
from rlhf.learner.learner import Learner
from rlhf.learner.optimizers import OptimizerSettings
from rlhf.models.finite import first_not_finite
from rlhf.train.schedule import Schedule
from rlhf.types import Role, Target
from rlhf.utils.console import warn

MAX_SKIPS_IN_A_ROW = 3


class Update(NamedTuple):
    """What one step of an optimizer did."""

    target: Target
    grad_norm: float  # before clipping. If it is not finite, the update was skipped.
    lr: float


class Updater:
    """Turns the config into the `OptimizerSettings` of each update, and stops a run whose numbers are not finite."""

    def __init__(self, config: Config, learners: Mapping[Role, Learner], stop: StopRequest) -> None:
        self._train, self.learners, self._stop = config.train, learners, stop
        self.skips_in_a_row: dict[Role, int] = dict.fromkeys(learners, 0)
        head = learners["policy"].policy_model.value_head
        # Adam moves every weight by about the rate, so a value moves by about the rate times the head's width.
        head_lr = config.critic.lr or 0.0
        if head and not head_lr:
            head_lr = (1 if head.pooled_weight is None else 2) / full_numel(head.weight)
        self._policy_schedule = Schedule(config.train, config.train.lr, idle_steps=config.critic.warmup)
        self._value_head_schedule = Schedule(config.train, head_lr)
        self._critic_schedule = Schedule(config.train, config.critic.lr or config.train.lr)

    def learner_of(self, target: Target) -> Learner:
        return self.learners[_role_of(target)]

    def optim_step(self, target: Target, update: int) -> Update:
        """Applies a learner's gradient. `update` counts from 0 over the whole run, and sets the learning rate."""
        self._stop.mid_update = True
        settings = self._settings(target, update)
        grad_norm = self.learner_of(target).optim_step(settings)
        self._count_skips(_role_of(target), grad_norm, step=update // self._train.updates_per_step + 1)
        return Update(target, grad_norm, settings.lr)

    def check_finite(self, step: int) -> None:
        """Raises if the updates of `step` have left a weight that is not finite."""
        for role, learner in self.learners.items():
            if name := learner.settings.mesh.world.all_reduce_first(first_not_finite(learner.trained_parameters())):
                raise UserError(
                    f"The update of step {step} left the {role}'s weights not finite (in {name}), so they were not "
                    "saved. Lower train.lr or critic.lr."
                )

    def _settings(self, target: Target, update: int) -> OptimizerSettings:
        if target == "critic":
            lr = value_head_lr = self._critic_schedule.lr(update)
        else:  # at a rate of 0, neither momentum nor weight decay moves the model under the value head
            lr = self._policy_schedule.lr(update) if target == "policy" else 0.0
            value_head_lr = self._value_head_schedule.lr(update)
        train = self._train
        return OptimizerSettings(
            lr,
            train.betas,
            train.eps,
            weight_decay=train.weight_decay,
            max_grad_norm=train.max_grad_norm,
            value_head_lr=value_head_lr,
        )

    def _count_skips(self, role: Role, grad_norm: float, step: int) -> None:
        self.skips_in_a_row[role] = 0 if math.isfinite(grad_norm) else self.skips_in_a_row[role] + 1
        if self.skips_in_a_row[role] >= MAX_SKIPS_IN_A_ROW:
            raise UserError(
                f"The {role}'s loss or gradient was not finite in {MAX_SKIPS_IN_A_ROW} updates in a row, up to "
                f"step {step}. None was applied. Check the size of the rewards, and try a lower learning rate."
            )
        if self.skips_in_a_row[role]:
            warn(f"step {step}: the {role}'s loss or gradient is not finite, so this update was skipped.")


def _role_of(target: Target) -> Role:
    return "policy" if target == "value_head" else target
