"""Giving each sample of a step its advantages, and for PPO its returns."""

from collections.abc import Sequence

import torch

from rlhf.algo import advantages
from rlhf.config.schema import AlgoConfig
from rlhf.dist.groups import all_cat, all_lists
from rlhf.rollout.records import mean
from rlhf.types import Group, Metrics, Sample


def assign_group_advantages(groups: Sequence[Group]) -> None:
    for group in groups:
        values = advantages.group_advantages([sample.reward for sample in group.samples])
        for sample, value in zip(group.samples, values, strict=True):
            sample.advantages = torch.full((sample.actions,), value)


def assign_gae(samples: Sequence[Sample], algo: AlgoConfig, kl_coef: float) -> Metrics:
    """Returns are taken before the advantages are whitened, which is over all ranks."""
    for sample in samples:
        assert sample.old_logprobs is not None and sample.values is not None
        reference = sample.old_logprobs if sample.reference_logprobs is None else sample.reference_logprobs
        rewards = advantages.token_rewards(sample.reward or 0.0, sample.old_logprobs - reference, kl_coef)
        sample.advantages, sample.returns = advantages.gae(rewards, sample.values, algo.gamma, algo.lam)
    scored = [sample for sample in samples if sample.reward is not None]
    errors, returns = all_cat(s.advantages for s in scored), all_cat(s.returns for s in scored)
    shift, scale = advantages.whitening(errors)
    for sample in samples:
        assert sample.advantages is not None
        whitened = (sample.advantages - shift) / scale
        sample.advantages = torch.zeros_like(whitened) if sample.reward is None else whitened
    return {"value/explained_variance": advantages.explained_variance(errors, returns)}


def flat_share(groups: Sequence[Group]) -> float:
    return mean(all_lists([advantages.is_flat([sample.reward for sample in group.samples]) for group in groups]))
