"""Giving each sample of a step its advantages, and for a critic its returns."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlhf.algo import advantages, losses
from rlhf.config.schema import AlgoConfig
from rlhf.dist.groups import all_mean_and_variance, all_sums
from rlhf.errors import UserError
from rlhf.types import Group, Metrics, Sample
from rlhf.user_code import import_named, where

GroupAdvantage = Callable[[Sequence[float | None]], list[float]]


def group_advantage(name: str) -> GroupAdvantage:
    if name in advantages.OF_GROUPS:
        return advantages.OF_GROUPS[name]
    function = import_named("algo.advantage", name, ["gae", "returns", *advantages.OF_GROUPS])

    def checked(scored: list[float]) -> list[float]:
        try:
            values: Any = torch.as_tensor(function(torch.tensor(scored, dtype=torch.float64)))
        except Exception as error:
            raise UserError(f"algo.advantage, on the rewards {scored}, raised {where(error)}") from None
        if values.shape != (len(scored),) or not values.isfinite().all():
            raise UserError(
                f"algo.advantage gave {values.tolist()} for the rewards {scored}, not a finite number for each."
            )
        return values.tolist()

    def of_group(rewards: Sequence[float | None]) -> list[float]:
        scored = [reward for reward in rewards if reward is not None]
        try:
            values = iter(checked(scored) if scored else ())
        except UserError:
            if not advantages.is_flat(rewards):
                raise
            return [0.0] * len(rewards)  # as where it divides by a spread of 0
        return [0.0 if reward is None else next(values) for reward in rewards]

    return of_group


def _score(sample: Sample, algo: AlgoConfig, max_tokens: int) -> float | None:
    if sample.reward is None or not algo.overlong_share:
        return sample.reward
    length = len(sample.trajectory.response_ids)
    return sample.reward + algo.overlong_penalty * advantages.overlong(length, max_tokens, algo.overlong_share)


def _kl(sample: Sample, algo: AlgoConfig) -> Tensor:
    if algo.kl_in != "reward" or sample.reference_logprobs is None:
        return torch.zeros(sample.actions)
    assert sample.old_logprobs is not None
    return losses.KL_ESTIMATORS[algo.kl_estimator](sample.old_logprobs, sample.reference_logprobs)


def assign_by_group(
    groups: Sequence[Group], advantage: GroupAdvantage, algo: AlgoConfig, max_tokens: int, kl_coef: float
) -> None:
    for group in groups:
        scores = [(_score(s, algo, max_tokens), kl_coef * _kl(s, algo).sum().item()) for s in group.samples]
        values = advantage([None if score is None else score - kl for score, kl in scores])
        for sample, value in zip(group.samples, values, strict=True):
            sample.advantages = torch.full((sample.actions,), value)


def assign_by_token(samples: Sequence[Sample], algo: AlgoConfig, max_tokens: int, kl_coef: float) -> Metrics:
    """Returns are taken before the advantages are whitened, which is over all ranks. Observations have no entries."""
    has_critic = algo.advantage == "gae"
    scored_advantages, scored_returns = [], []
    for sample in samples:
        rewards = advantages.token_rewards(_score(sample, algo, max_tokens) or 0.0, _kl(sample, algo), kl_coef)
        values = sample.values if has_critic and sample.values is not None else torch.zeros_like(rewards)
        sample.advantages, sample.returns = advantages.gae(rewards, values, algo.gamma, algo.lam if has_critic else 1)
        if sample.reward is not None:
            scored_advantages.append(sample.advantages)
            scored_returns.append(sample.returns)
    mean, variance = all_mean_and_variance(scored_advantages)
    for sample in samples:
        assert sample.advantages is not None
        whitened = advantages.whitened(sample.advantages, mean, variance)
        sample.advantages = torch.zeros_like(whitened) if sample.reward is None else whitened
    if not has_critic:
        return {}
    _, variance_of_returns = all_mean_and_variance(scored_returns)  # an advantage is the critic's error on a return
    return {"value/explained_variance": 1 - variance / variance_of_returns if variance_of_returns else math.nan}


def flat_share(groups: Sequence[Group]) -> float:
    """Among the groups that have rewards to compare."""
    scored = [[sample.reward for sample in group.samples if sample.reward is not None] for group in groups]
    compared = [rewards for rewards in scored if len(rewards) > 1]
    sums = all_sums({"flat": sum(map(advantages.is_flat, compared)), "groups": len(compared)})
    return sums["flat"] / sums["groups"] if sums["groups"] else math.nan
