"""The learning rate over a run."""

import math
from dataclasses import dataclass

from rlhf.config.schema import TrainConfig


@dataclass(frozen=True)
class Schedule:
    train: TrainConfig
    peak_lr: float
    idle_steps: int = 0  # the first steps, in which the rate is 0. The warm-up and the decay start after them.

    def lr(self, update: int) -> float:
        train, per_step = self.train, self.train.updates_per_step
        since_start = update - self.idle_steps * per_step
        if since_start < 0:
            return 0.0
        updates = (train.steps - self.idle_steps) * per_step
        warmup = train.warmup * per_step
        floor = train.min_lr_ratio if since_start >= warmup else 0.0
        return self.peak_lr * (floor + (1 - floor) * lr_factor(train.schedule, since_start, updates, warmup))


def lr_factor(schedule: str, update: int, updates: int, warmup: int) -> float:
    """The share of the peak rate for `update`, which counts from 0.

    A decay would reach 0 just after the last update, so that no update is wasted.
    """
    if update < warmup:
        return (update + 1) / warmup
    progress = (update - warmup) / max(updates - warmup, 1)
    if schedule == "linear":
        return 1 - progress
    if schedule == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 1.0
