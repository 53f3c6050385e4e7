"""Coefficients that change over a run."""

import math


def lr_factor(schedule: str, update: int, updates: int, warmup: int) -> float:
    """For `update` counted from 0. A decay would reach 0 just after the last update, so that none is wasted."""
    if update < warmup:
        return (update + 1) / warmup
    progress = (update - warmup) / max(updates - warmup, 1)
    return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule]


def adapted_kl_coef(kl_coef: float, kl: float, target: float, samples: int, horizon: int) -> float:
    """The proportional controller of Ziegler et al. 2019. A batch over the horizon counts as the horizon."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return kl_coef * (1 + error * min(samples / horizon, 1))
