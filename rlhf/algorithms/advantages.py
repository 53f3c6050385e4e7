"""Advantage estimators."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from rlhf.errors import UserError
from rlhf.types import has_zero_variance

# From the rewards of one prompt's samples, of which None is unscored, to their advantages.
GroupAdvantage = Callable[[Sequence[float | None]], list[float]]


def over_scored(rewards: Sequence[float | None], estimate: Callable[[list[float]], list[float]]) -> list[float]:
    """A zero-variance group gives exactly 0. An unscored sample gets 0 and stays out of the baseline."""
    if has_zero_variance(rewards):
        return [0.0] * len(rewards)
    values = iter(estimate([reward for reward in rewards if reward is not None]))
    return [0.0 if reward is None else next(values) for reward in rewards]


def _centered(rewards: list[float], scale: float = 1.0) -> list[float]:
    mean = statistics.fmean(rewards)
    return [(reward - mean) * scale for reward in rewards]


def group_advantages(rewards: Sequence[float | None], eps: float = 1e-6) -> list[float]:
    """GRPO: (reward - mean) / (sample std + eps)."""
    return over_scored(rewards, lambda scored: _centered(scored, 1 / (statistics.stdev(scored) + eps)))


def centered(rewards: Sequence[float | None]) -> list[float]:
    """Dr. GRPO: reward - mean."""
    return over_scored(rewards, _centered)


def leave_one_out(rewards: Sequence[float | None]) -> list[float]:
    """RLOO: reward - the mean of the others."""
    return over_scored(rewards, lambda scored: _centered(scored, len(scored) / (len(scored) - 1)))


def maxrl(rewards: Sequence[float | None], eps: float = 1e-6) -> list[float]:
    """MaxRL (Tajwar et al. 2026): (reward - mean) / (mean + eps), so that a rare success counts for more."""
    if negative := [reward for reward in rewards if reward is not None and reward < 0]:
        raise UserError(
            f"algo.advantage=maxrl divides by a group's rate of success, so no reward may be negative, and one is "
            f"{negative[0]:g}. Give rewards from 0, with no penalty in them."
        )
    return over_scored(rewards, lambda scored: _centered(scored, 1 / (statistics.fmean(scored) + eps)))


def gdpo(by_name: Mapping[str, Sequence[float | None]], weights: Mapping[str, float]) -> list[float]:
    """GDPO (Liu et al. 2026): the weighted sum of each reward's own GRPO advantage. The step then normalizes these."""
    terms = [[weights.get(name, 1.0) * value for value in group_advantages(own)] for name, own in by_name.items()]
    return [sum(of_sample) for of_sample in zip(*terms, strict=True)]


def rewards_by_name(of_samples: Sequence[Mapping[str, float | None]]) -> dict[str, list[float | None]]:
    names = dict.fromkeys(name for rewards in of_samples for name in rewards)
    return {name: [rewards.get(name) for rewards in of_samples] for name in names}


OF_GROUPS: dict[str, GroupAdvantage] = {
    "group": group_advantages,
    "centered": centered,
    "leave_one_out": leave_one_out,
    "maxrl": maxrl,
    "gdpo": group_advantages,  # of each reward
    "none": lambda rewards: [0.0] * len(rewards),  # where a teacher alone is learnt from
}


def by_stage(
    totals: Sequence[float | None], placed: Sequence[Tensor], ends: Sequence[Sequence[int]], estimate: GroupAdvantage
) -> list[Tensor]:
    """The advantages of a group whose rewards come in parts: (actions,) for each sample.

    A sample's stages end at the actions in `ends`, and `placed` has its reward at each action. In each stage, the
    group is compared by what each sample has still to earn, so that an action gets no credit for an earlier reward.
    """
    to_earn, advantages = list(totals), [torch.empty_like(rewards) for rewards in placed]
    for stage in range(max(map(len, ends)) + 1):
        for number, advantage in enumerate(estimate(to_earn)):
            if stage <= len(ends[number]):  # what follows its last stage keeps this advantage
                advantages[number][ends[number][stage - 1] + 1 if stage else 0 :] = advantage
            if stage < len(ends[number]) and (remaining := to_earn[number]) is not None:
                # Rounding must not make a zero-variance group look as if it differed.
                to_earn[number] = round(remaining - placed[number][ends[number][stage]].item(), 9)
    return [advantage.float() for advantage in advantages]


def overlong(tokens: int, max_tokens: int, share: float) -> float:
    """DAPO: from 0 where the last `share` of the limit begins, to -1 at the limit."""
    return min((max_tokens - tokens) / (share * max_tokens) - 1, 0.0)


def token_rewards(score: float, kl: Tensor, kl_coef: float) -> Tensor:
    """PPO: a KL penalty on every action, and the score on the last."""
    rewards = -kl_coef * kl
    rewards[-1] += score
    return rewards


def gae(
    rewards: Tensor, values: Tensor, gamma: float, lam: float, traces: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Generalized advantage estimation (Schulman et al. 2016): the advantages and returns of one trajectory.

    All are of shape (actions,). Nothing follows the last action, even in a response that was cut off.
    `traces` are V-trace's truncated importance weights (Espeholt et al. 2018), for actions that an older policy took.
    An action's own weight is left out of its advantage, since the policy's loss applies it.
    """
    traces = torch.ones_like(values) if traces is None else traces
    next_values = torch.cat([values[1:], values.new_zeros(1)])
    deltas = (rewards + gamma * next_values - values).tolist()
    backwards, later = [], 0.0
    for delta, trace in zip(reversed(deltas), reversed(traces.tolist()), strict=True):
        advantage = delta + gamma * lam * later
        backwards.append(advantage)
        later = trace * advantage
    advantages = values.new_tensor(backwards[::-1])
    return advantages, traces * advantages + values


def whitened(advantages: Tensor, mean: float, variance: float, eps: float = 1e-8) -> Tensor:
    """`mean` and `variance` are those of the whole step's advantages."""
    return (advantages - mean) / math.sqrt(variance + eps)


def adapted_kl_coef(kl_coef: float, kl: float, target: float, samples: int, horizon: int) -> float:
    """The proportional controller of Ziegler et al. 2019. A batch over the horizon counts as the horizon."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return kl_coef * (1 + error * min(samples / horizon, 1))
