"""Advantage estimators."""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor


def is_flat(rewards: Sequence[float | None]) -> bool:
    return len({reward for reward in rewards if reward is not None}) < 2


def group_advantages(rewards: Sequence[float | None], eps: float = 1e-6) -> list[float]:
    """GRPO: (reward - mean) / (sample std + eps). An unscored sample gets 0 and stays out of the baseline."""
    if is_flat(rewards):
        return [0.0] * len(rewards)
    scored = [reward for reward in rewards if reward is not None]
    mean, std = statistics.fmean(scored), statistics.stdev(scored)
    return [0.0 if reward is None else (reward - mean) / (std + eps) for reward in rewards]


def token_rewards(score: float, kl: Tensor, kl_coef: float) -> Tensor:
    """PPO: a KL penalty on every action, and the score on the last."""
    rewards = -kl_coef * kl
    rewards[-1] += score
    return rewards


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Advantages and returns of one trajectory's actions. Nothing follows the last action, even a cut one."""
    next_values = torch.cat([values[1:], values.new_zeros(1)])
    deltas = (rewards + gamma * next_values - values).tolist()
    for t in reversed(range(len(deltas) - 1)):
        deltas[t] += gamma * lam * deltas[t + 1]
    advantages = values.new_tensor(deltas)
    return advantages, advantages + values


def whitening(advantages: Tensor, eps: float = 1e-8) -> tuple[float, float]:
    """The shift and scale that give `advantages` mean 0 and variance 1."""
    variance, mean = torch.var_mean(advantages.double(), correction=0)
    return mean.item(), (variance + eps).sqrt().item()


def explained_variance(errors: Tensor, returns: Tensor) -> float:
    return (1 - errors.var(correction=0) / returns.var(correction=0)).item()
