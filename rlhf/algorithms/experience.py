"""Samples with their advantages. This is the one place where advantages are made."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, compress, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf.algorithms import advantages, losses
from rlhf.algorithms.advantages import GroupAdvantage
from rlhf.algorithms.user_functions import UserAdvantage
from rlhf.config.schema import Config
from rlhf.distributed.ranks import Ranks
from rlhf.distributed.stop import raise_on_all_ranks
from rlhf.types import Group, Metrics, Prompt, Sample


class OldPolicy(NamedTuple):
    """The trainer's view of some actions before the step's first update. Each tensor has the shape (actions,)."""

    logprobs: Tensor
    sampler_log_ratio: Tensor  # the trainer's log-probabilities less the engine's, which sampled the actions

    @property
    def sampler_logprobs(self) -> Tensor:
        return self.logprobs - self.sampler_log_ratio


class ModelScores(NamedTuple):
    """What the models say of one sample before the step's first update. Each tensor has the shape (actions,)."""

    old: OldPolicy | None = None  # None in a step of one update, whose own forward pass gives it
    reference_logprobs: Tensor | None = None  # None without a KL term
    values: Tensor | None = None  # None without a critic
    teacher_logprobs: Tensor | None = None  # None unless the user's function asks for them
    entropy: Tensor | None = None  # of the old policy


@dataclass(frozen=True)
class Experience:
    """One sample, ready to train on."""

    sample: Sample
    scores: ModelScores
    advantages: Tensor  # (actions,)
    returns: Tensor | None = None  # (actions,): the critic's targets
    is_skipped: bool = False  # it has no gradient, so it is not run. It still counts in the loss's denominator.
    prompt: Prompt | None = None

    def part(self, actions: slice) -> "Experience":
        """Returns the experience of some of the actions. A micro-batch may hold only some of an episode's forks."""

        def cut(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor[actions]

        old, *others = self.scores
        old = None if old is None else OldPolicy(*(field[actions] for field in old))
        scores = ModelScores(old, *map(cut, others))
        return replace(self, scores=scores, advantages=self.advantages[actions], returns=cut(self.returns))


def known_of(prompt: Prompt, sample: Sample, scores: ModelScores) -> dict[str, Any]:
    """All that the user's functions may ask of a sample, by the names of their arguments."""
    ids = [token for own in sample.trajectories for token in compress(own.response_ids, own.action_mask)]
    return {
        "old_logprobs": scores.old and scores.old.logprobs,
        "sampler_logprobs": torch.tensor([logprob for own in sample.trajectories for logprob in own.logprobs]),
        "reference_logprobs": scores.reference_logprobs,
        "teacher_logprobs": scores.teacher_logprobs,
        "entropy": scores.entropy,
        "token_ids": torch.tensor(ids, dtype=torch.long),
        "text": sample.text,
        "reward": sample.reward,
        "rewards_by_name": dict(sample.rewards),
        "row": {**prompt.columns, "prompt": prompt.content},
    }


def action_spans(sample: Sample) -> list[slice]:
    """Returns where each trajectory's actions lie among the sample's."""
    ends = accumulate((trajectory.action_count for trajectory in sample.trajectories), initial=0)
    return [slice(start, end) for start, end in pairwise(ends)]


def _placed_rewards(sample: Sample) -> Tensor:
    """The reward at each action, in float64, without what is earned at the end."""
    rewards = [0.0] * sample.action_count
    for action, reward in sample.placed_rewards if sample.reward is not None else ():
        rewards[action] += reward
    return torch.tensor(rewards, dtype=torch.float64)


def _are_all_equal_across_ranks(items: Sequence[object], ranks: Ranks) -> bool:
    """Whether there are several items, all equal. A lone sample has only the critic to be compared with."""
    first = ranks.all_reduce_first(items[:1]) or [None]
    sums = ranks.all_reduce_sums({"items": len(items), "others": sum(item != first[0] for item in items)})
    return sums["items"] > 1 and not sums["others"]


@dataclass(frozen=True)
class AdvantageEstimator:
    config: Config
    group_advantage: GroupAdvantage | None  # None where each token has its own, as in PPO and REINFORCE++
    reward_weights: Mapping[str, float]  # by the rewards' names
    ranks: Ranks

    def estimate_across_ranks(
        self, groups: Sequence[Group], scores: Mapping[int, ModelScores], kl_coef: float, step: int
    ) -> tuple[list[list[Experience]], Metrics]:
        """`scores` is by the samples' indices, and may be empty where the rewards alone give the advantages."""
        if self.group_advantage is None:
            by_token = [
                [self._by_token(sample, scores[sample.index], kl_coef, step) for sample in group.samples]
                for group in groups
            ]
            return self._whiten_across_ranks(by_token)
        with raise_on_all_ranks(self.ranks):  # the user's own function may fail on one rank's rewards
            by_group = [self._by_group(group, self.group_advantage, scores, kl_coef) for group in groups]
        return self._normalize_across_ranks(by_group) if self.config.algo.advantage == "gdpo" else by_group, {}

    def _by_group(
        self, group: Group, group_advantage: GroupAdvantage, scores: Mapping[int, ModelScores], kl_coef: float
    ) -> list[Experience]:
        """GRPO and its kin: a response's reward against the others of its prompt, the same for each of its tokens."""
        own_scores = [scores.get(sample.index, ModelScores()) for sample in group.samples]
        rewards: list[float | None] = []
        for sample, own in zip(group.samples, own_scores, strict=True):
            reward = self._shaped_reward(sample)
            rewards.append(None if reward is None else reward - kl_coef * self._kl(sample, own).sum().item())
        values: Sequence[float | Tensor]
        if self.config.algo.advantage == "gdpo":
            values = advantages.gdpo(self._rewards_by_name(group.samples, rewards), self.reward_weights)
        elif isinstance(group_advantage, UserAdvantage) and group_advantage.asks != ["rewards"]:
            known = [known_of(group.prompt, *pair) for pair in zip(group.samples, own_scores, strict=True)]
            values = group_advantage(rewards, known)
        elif any(sample.placed_rewards for sample in group.samples):
            placed = [_placed_rewards(sample) for sample in group.samples]
            ends = [sorted({action for action, _ in sample.placed_rewards}) for sample in group.samples]
            values = advantages.by_stage(rewards, placed, ends, group_advantage)
        else:
            values = group_advantage(rewards)
        return [
            Experience(sample, own, torch.zeros(sample.action_count) + torch.as_tensor(advantage))
            for sample, own, advantage in zip(group.samples, own_scores, values, strict=True)
        ]

    def _rewards_by_name(
        self, samples: Sequence[Sample], shaped: Sequence[float | None]
    ) -> dict[str, list[float | None]]:
        """Each reward of a group, for GDPO. The penalties for length and for the KL count as one more."""
        by_name = advantages.rewards_by_name([{} if sample.reward is None else sample.rewards for sample in samples])
        for name, values in by_name.items():  # a sample that failed and has a reward is under reward.on_error=lowest
            worst = min if self.reward_weights.get(name, 1.0) >= 0 else max
            lowest = worst((value for value in values if value is not None), default=None)
            for number, sample in enumerate(samples):
                if sample.failed and sample.reward is not None:
                    values[number] = lowest
        pairs = zip(samples, shaped, strict=True)
        return by_name | {"": [None if total is None else round(total - (own.reward or 0), 9) for own, total in pairs]}

    def _normalize_across_ranks(self, groups: list[list[Experience]]) -> list[list[Experience]]:
        """GDPO's last step, over the step's samples. Each group's mean is 0 already."""
        scored = [own.advantages[:1] for group in groups for own in group if own.sample.reward is not None]
        count = self.ranks.all_reduce_sums({"count": sum(map(len, scored))})["count"]
        _, variance = self.ranks.all_reduce_mean_and_variance(scored)
        spread = math.sqrt(variance * count / (count - 1)) + 1e-6 if count > 1 else 1.0
        return [[replace(own, advantages=own.advantages / spread) for own in group] for group in groups]

    def _by_token(self, sample: Sample, scores: ModelScores, kl_coef: float, step: int) -> Experience:
        """PPO: GAE over the tokens' rewards. With no critic it gives the discounted returns, as in REINFORCE++.

        Each trajectory of an episode ends in the episode's reward.
        """
        algo = self.config.algo
        kl, reward = self._kl(sample, scores), self._shaped_reward(sample) or 0.0
        values, lam = (torch.zeros_like(kl), 1.0) if scores.values is None else (scores.values, algo.lam)
        traces = torch.ones_like(values)
        if scores.values is not None and scores.old is not None and any(ages := sample.staleness(step)):
            # The critic is to learn this policy's values, not an older one's.
            weights = losses.importance_weights(scores.old.sampler_log_ratio, cap=1.0)
            traces = torch.where(torch.tensor(ages) > 0, weights, 1.0)
        estimates, returns = torch.empty_like(values), torch.empty_like(values)
        placed = _placed_rewards(sample).float()
        for own in action_spans(sample):
            rewards = advantages.token_rewards(reward - placed[own].sum().item(), kl[own], kl_coef) + placed[own]
            estimates[own], returns[own] = advantages.gae(rewards, values[own], algo.gamma, lam, traces[own])
        return Experience(sample, scores, estimates, returns)

    def _whiten_across_ranks(self, groups: list[list[Experience]]) -> tuple[list[list[Experience]], Metrics]:
        """An unscored sample stays out of the mean and the variance, and gets advantage 0.

        So does every sample if all earned the same, since whitening would blow the critic's errors up into a signal.
        """
        scored = [experience for group in groups for experience in group if experience.sample.reward is not None]
        mean, variance = self.ranks.all_reduce_mean_and_variance([experience.advantages for experience in scored])
        has_zero_variance = _are_all_equal_across_ranks(list(map(self._earnings, scored)), self.ranks)

        def whitened(experience: Experience) -> Experience:
            if experience.sample.reward is None or has_zero_variance:
                return replace(experience, advantages=torch.zeros_like(experience.advantages))
            return replace(experience, advantages=advantages.whitened(experience.advantages, mean, variance))

        metrics = {}
        if self.config.algo.advantage == "gae":  # before whitening, an advantage is the critic's error on a return
            returns = [experience.returns for experience in scored if experience.returns is not None]
            _, returns_variance = self.ranks.all_reduce_mean_and_variance(returns)
            metrics["value/explained_variance"] = 1 - variance / returns_variance if returns_variance else math.nan
        return [[whitened(experience) for experience in group] for group in groups], metrics

    def _earnings(self, experience: Experience) -> tuple[object, ...]:
        """What a scored sample has earned, in a form that is equal for two samples if neither did better."""
        sample = experience.sample
        reward, kl = self._shaped_reward(sample), self._kl(sample, experience.scores).sum().item()
        placed = [(stage, part) for stage, (_, part) in enumerate(sorted(sample.placed_rewards)) if part]
        delay = sample.action_count if reward and self.config.algo.gamma < 1 else 0  # a later reward is worth less
        return reward, kl, placed, delay

    def _shaped_reward(self, sample: Sample) -> float | None:
        """Returns the reward with DAPO's penalty for a response that nears the length limit."""
        algo = self.config.algo
        if sample.reward is None or not algo.overlong_share:
            return sample.reward
        length, limit = sample.counted_tokens or len(sample.trajectory.response_ids), self.config.rollout.max_tokens
        return sample.reward + algo.overlong_penalty * advantages.overlong(length, limit, algo.overlong_share)

    def _kl(self, sample: Sample, scores: ModelScores) -> Tensor:
        """The KL to the reference at each action, where it is a part of the reward, and else zeros."""
        algo = self.config.algo
        if algo.kl_in != "reward" or scores.old is None or scores.reference_logprobs is None:
            return torch.zeros(sample.action_count)
        return losses.KL_ESTIMATORS[algo.kl_estimator](scores.old.logprobs, scores.reference_logprobs)
