"""PPO, GRPO and every other preset: from a step's scored groups to the minibatches that are trained on.

In the order of the PPO paper's algorithm: score the samples under the old policy, estimate the advantages, then
optimize the surrogate for some epochs of minibatches. `ppo_loss.py` has the surrogate.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from rlhf.algorithms.advantages import GroupAdvantage, adapted_kl_coef
from rlhf.algorithms.distillation import Teacher
from rlhf.algorithms.experience import AdvantageEstimator, Experience, ModelScores, OldPolicy
from rlhf.algorithms.interface import StepReport
from rlhf.algorithms.losses import PolicyLoss
from rlhf.algorithms.minibatches import Minibatches
from rlhf.algorithms.mismatch import check_mismatch_across_ranks
from rlhf.algorithms.ppo_loss import PpoLoss, PpoMinibatch, Totals
from rlhf.algorithms.user_functions import OF_THE_MODELS, UserAdvantage, UserLoss
from rlhf.config.schema import Config
from rlhf.distributed.ranks import Ranks
from rlhf.learner.outputs import LogprobModel, Outputs, forward_samples
from rlhf.rollout.records import records_of, summary_across_ranks
from rlhf.types import Batch, Group, Metrics, Prompt, Sample, is_zero_variance_group, samples_of

MIN_MISMATCH_SAMPLES = 4  # each rank runs at least this many samples, even with no advantage, to measure it
# Adam ignores the scale of a detached head's loss. A small one keeps it from setting off the policy's clipping.
DETACHED_VALUE_COEF = 1e-3
_LARGE_REWARD = 1e3  # beyond it, that scale shrinks in proportion, or clipping would leave the policy no gradient


@dataclass
class _Step:
    """What is known of the step in progress, for its report."""

    batch: Batch
    minibatches: Minibatches
    groups: list[tuple[Prompt, list[Experience]]] = field(default_factory=list)  # that this rank trains on
    old: dict[int, OldPolicy] = field(default_factory=dict)  # by the samples' indices
    tokens: float = 0  # the actions of all its updates, over all ranks
    metrics: Metrics = field(default_factory=dict)


class PolicyGradient:
    _step: _Step

    def __init__(
        self,
        config: Config,
        group_advantage: GroupAdvantage | None,
        surrogate: PolicyLoss | UserLoss | None,
        reward_weights: Mapping[str, float],
        engine_applies_temperature: bool,
        policy: LogprobModel,
        critic: LogprobModel | None,
        reference: LogprobModel | None,
        teacher: Teacher | None,
        ranks: Ranks,
    ) -> None:
        """Sets up the algorithm that the config describes.

        With `algo.advantage=gae` and no `critic`, the values come from a head on the policy.
        """
        algo = config.algo
        self._config, self._ranks = config, ranks
        self._policy, self._critic, self._reference = policy, critic, reference
        self._teacher = teacher
        self._estimator = AdvantageEstimator(config, group_advantage, reward_weights, ranks)
        self._loss = PpoLoss(config, surrogate, engine_applies_temperature)
        self._kl_coef = algo.kl_coef

        has_kl_in_reward = bool(algo.kl_coef) and algo.kl_in == "reward"
        self._has_value_head = algo.advantage == "gae" and critic is None
        asks_for_scores = isinstance(group_advantage, UserAdvantage) and bool(
            {*group_advantage.asks} & {*OF_THE_MODELS}
        )
        self._advantages_need_scores = group_advantage is None or has_kl_in_reward or asks_for_scores
        # In a step of one update, whose advantages do not need them, the training pass gives the old log-probabilities.
        self._scores_old_policy = (
            algo.advantage == "gae" or has_kl_in_reward or asks_for_scores or config.train.updates_per_step > 1
        )

    def prepare(self, batch: Batch) -> list[PpoMinibatch]:
        self._step = step = _Step(batch, Minibatches(self._config, batch.step))
        if self._reference:
            step.metrics["kl/coef"] = self._kl_coef
        if self._advantages_need_scores:
            groups = step.minibatches.balance_across_ranks(batch.groups, batch.groups, (), self._ranks)
            scores = self._score_across_ranks(groups)
            step.groups = self._with_advantages(groups, scores)
        else:
            # The advantages come first here, so that a sample which has none is neither scored nor balanced.
            estimated = self._with_advantages(batch.groups, scores={})
            skipped = self._without_gradient([experience for _, group in estimated for experience in group])
            marked = [
                (prompt, [replace(experience, is_skipped=experience.sample.index in skipped) for experience in group])
                for prompt, group in estimated
            ]
            balanced = step.minibatches.balance_across_ranks(marked, batch.groups, skipped, self._ranks)
            step.groups = self._with_scores(balanced)
        if self._teacher and self._config.algo.distill_coef:
            step.groups = self._with_teacher(step.groups, self._teacher)
        minibatches = list(self._minibatches_across_ranks())
        if all(minibatch.role == "critic" for minibatch in minibatches) and batch.step > self._config.critic.warmup:
            self._measure_without_update_across_ranks()
        return minibatches

    def loss(self, minibatch: PpoMinibatch, rows: slice, outputs: Outputs) -> Tensor:
        return self._loss(minibatch, rows, outputs)

    def check_before_update(self, minibatch: PpoMinibatch, outputs: Outputs) -> None:
        if not self._scores_old_policy:  # or else `prepare` has made this check
            samples = [experience.sample for experience in minibatch.experiences]
            self._check_old_policy_across_ranks(samples, outputs.split(samples))

    def finish_step(self) -> StepReport:
        step, config = self._step, self._config
        groups = [Group(prompt, [experience.sample for experience in group]) for prompt, group in step.groups]
        notes = {
            experience.sample.index: self._notes_on(experience) for _, group in step.groups for experience in group
        }
        records = records_of(groups, notes)
        metrics = summary_across_ranks(records.values(), self._ranks) | step.batch.metrics | step.metrics
        if config.rollout.samples > 1:
            metrics["reward/flat_groups"] = _all_reduce_zero_variance_share(groups, self._ranks)
        metrics |= self._loss.all_reduce_metrics(config.train.updates_per_step, step.tokens, self._ranks)

        if config.algo.advantage == "none":
            is_scored = "reward/max" in metrics
            metrics = {key: value for key, value in metrics.items() if is_scored or not key.startswith("reward/")}
            metrics.pop("reward/flat_groups", None)

        algo, kl = config.algo, metrics.get("kl/ref", math.nan)
        if algo.kl_target and math.isfinite(kl):
            samples = config.rollout.prompts * config.rollout.samples
            self._kl_coef = adapted_kl_coef(self._kl_coef, kl, algo.kl_target, samples, algo.kl_horizon)
        return StepReport(metrics, records)

    def state(self) -> dict[str, float]:
        return {"kl_coef": self._kl_coef}

    def load_state(self, state: dict[str, float]) -> None:
        if self._config.algo.kl_target and state.get("kl_coef"):  # a fixed one is the config's, which a fork may change
            self._kl_coef = state["kl_coef"]

    # Scores and advantages

    def _score_across_ranks(self, groups: Sequence[Group]) -> dict[int, ModelScores]:
        """Returns what the old policy, the reference, the critic and the teacher say, by the samples' indices."""
        samples, temperature = samples_of(groups), self._config.rollout.temperature
        nothing: Sequence[Tensor | None] = [None] * len(samples)
        reference_logprobs = values = teacher_logprobs = entropy = nothing
        if self._teacher and "teacher_logprobs" in self._config.asked:
            teacher_logprobs = self._teacher.logprobs_across_ranks(groups, temperature)
        if self._reference:
            reference_logprobs = [
                outputs.logprobs for outputs in forward_samples(self._reference, samples, temperature)
            ]
        if self._scores_old_policy:
            policy_outputs = forward_samples(self._policy, samples, temperature)
            self._check_old_policy_across_ranks(samples, policy_outputs)
            entropy = [outputs.entropy for outputs in policy_outputs]
            if self._has_value_head:
                values = [outputs.values for outputs in policy_outputs]
        if self._critic:
            values = [outputs.values for outputs in forward_samples(self._critic, samples, temperature)]
        return {
            sample.index: ModelScores(self._step.old.get(sample.index), *own)
            for sample, *own in zip(samples, reference_logprobs, values, teacher_logprobs, entropy, strict=True)
        }

    def _check_old_policy_across_ranks(self, samples: Sequence[Sample], policy_outputs: Sequence[Outputs]) -> None:
        step = self._step
        for sample, outputs in zip(samples, policy_outputs, strict=True):
            step.old[sample.index] = self._loss.as_old_policy(sample.trajectories, outputs)
        seen = [(sample, step.old[sample.index]) for sample in samples]
        step.metrics |= check_mismatch_across_ranks(seen, step.batch, self._config, self._ranks)

    def _with_advantages(
        self, groups: Sequence[Group], scores: Mapping[int, ModelScores]
    ) -> list[tuple[Prompt, list[Experience]]]:
        experiences, metrics = self._estimator.estimate_across_ranks(
            groups, scores, self._kl_coef, self._step.batch.step
        )
        self._step.metrics |= metrics
        return [
            (group.prompt, [replace(experience, prompt=group.prompt) for experience in own])
            for group, own in zip(groups, experiences, strict=True)
        ]

    def _with_scores(self, groups: list[tuple[Prompt, list[Experience]]]) -> list[tuple[Prompt, list[Experience]]]:
        scores = self._score_across_ranks(
            [Group(prompt, [own.sample for own in group if not own.is_skipped]) for prompt, group in groups]
        )
        return [
            (
                prompt,
                [
                    replace(experience, scores=scores.get(experience.sample.index, experience.scores))
                    for experience in group
                ],
            )
            for prompt, group in groups
        ]

    def _with_teacher(
        self, groups: list[tuple[Prompt, list[Experience]]], teacher: Teacher
    ) -> list[tuple[Prompt, list[Experience]]]:
        taught = iter(
            teacher.with_states_across_ranks([Group(prompt, [own.sample for own in group]) for prompt, group in groups])
        )
        return [
            (prompt, [replace(experience, sample=next(taught)) for experience in group]) for prompt, group in groups
        ]

    def _without_gradient(self, experiences: Sequence[Experience]) -> set[int]:
        """The indices of the samples that need not run. It is asked on the rank that sampled them."""
        # These terms give every sample a gradient.
        if self._reference or self._teacher or self._config.algo.entropy_coef or not self._loss.needs_an_advantage:
            return set()
        experiences = [experience for experience in experiences if experience.sample.trajectories]
        idle = [
            experience.sample.index
            for experience in experiences
            if experience.sample.index >= MIN_MISMATCH_SAMPLES
            and (self._loss.is_masked(experience.sample) or not experience.advantages.any())
        ]
        kept_for_the_check = max(MIN_MISMATCH_SAMPLES - (len(experiences) - len(idle)), 0)
        return set(idle[kept_for_the_check:])

    def _notes_on(self, experience: Experience) -> dict[str, float]:
        """Returns the advantage, the staleness and the KL, for the sample's record."""
        if not experience.sample.trajectories:
            return {}
        notes = {"advantage": experience.advantages.mean().item()}
        if self._config.rollout.max_staleness:
            notes["staleness"] = max(experience.sample.staleness(self._step.batch.step))
        if experience.scores.reference_logprobs is not None:
            notes["kl"] = (
                (self._step.old[experience.sample.index].logprobs - experience.scores.reference_logprobs).sum().item()
            )
        return notes

    # Minibatches

    def _minibatches_across_ranks(self) -> Iterator[PpoMinibatch]:
        config, step = self._config, self._step
        own = {experience.sample.index: experience for _, group in step.groups for experience in group}
        is_warming_up = step.batch.step <= config.critic.warmup
        value_coef = self._all_reduce_value_coef(own.values()) if self._has_value_head else 0.0
        update = (step.batch.step - 1) * config.train.updates_per_step
        for epoch in range(config.train.epochs):
            for indices in step.minibatches.sample_indices(epoch):
                experiences = [own[index] for index in indices if index in own]
                totals = self._all_reduce_totals([experience.sample for experience in experiences])
                step.tokens += totals.tokens
                trained = [experience for experience in experiences if not experience.is_skipped]
                minibatch = PpoMinibatch(
                    "policy", update, trained, totals, self._kl_coef, needs_whole_samples=self._loss.needs_whole_samples
                )
                # An update without a gradient would still move the weights, by momentum and weight decay.
                trains_policy = not is_warming_up and self._ranks.all_reduce_any(any(map(self._has_signal, trained)))
                trains_critic = config.algo.advantage == "gae" and self._ranks.all_reduce_any(
                    any(
                        experience.sample.reward is not None and experience.sample.trajectories
                        for experience in trained
                    )
                )
                if trains_policy:
                    yield replace(minibatch, value_coef=value_coef)
                elif trains_critic and self._has_value_head:
                    yield replace(minibatch, role="value_head", value_coef=value_coef)
                if trains_critic and self._critic:
                    yield replace(minibatch, role="critic")
                update += 1

    def _has_signal(self, experience: Experience) -> bool:
        """Whether the policy's loss has a gradient on this sample."""
        algo = self._config.algo
        if not experience.sample.trajectories or self._loss.is_masked(experience.sample):
            return False
        is_regularized = (
            algo.entropy_coef or (self._kl_coef and algo.kl_in == "loss") or not self._loss.needs_an_advantage
        )
        return bool(
            algo.distill_coef
            or experience.advantages.any()
            or (is_regularized and experience.sample.reward is not None)
        )

    def _measure_without_update_across_ranks(self) -> None:
        """A step that leaves the policy as it is still checks the engine, and logs the policy's metrics."""
        experiences = [experience for _, group in self._step.groups for experience in group]
        totals = self._all_reduce_totals([experience.sample for experience in experiences])
        minibatch = PpoMinibatch(
            "policy", 0, [experience for experience in experiences if not experience.is_skipped], totals, 0.0
        )
        outputs = Outputs.joined(self._policy.forward(minibatch.trajectories, self._config.rollout.temperature))
        self.check_before_update(minibatch, outputs)
        if minibatch.trajectories:
            self._loss(minibatch, slice(None), outputs)

    def _all_reduce_value_coef(self, experiences: Collection[Experience]) -> float:
        """The weight of the value head's loss."""
        if not self._config.critic.detach:
            return self._config.algo.value_coef
        largest = max((abs(experience.sample.reward or 0) for experience in experiences), default=0)
        return DETACHED_VALUE_COEF / max(self._ranks.all_reduce_max(float(largest)) / _LARGE_REWARD, 1)

    def _all_reduce_totals(self, samples: Sequence[Sample]) -> Totals:
        own = {
            "samples": len(samples),
            "tokens": sum(sample.action_count for sample in samples),
            "unmasked_tokens": sum(sample.action_count for sample in samples if not self._loss.is_masked(sample)),
        }
        return Totals(**self._ranks.all_reduce_sums(own))


def _all_reduce_zero_variance_share(groups: Sequence[Group], ranks: Ranks) -> float:
    """Among the groups that have rewards to compare."""
    compared = [group.samples for group in groups if sum(sample.reward is not None for sample in group.samples) > 1]
    sums = ranks.all_reduce_sums({"zero_variance": sum(map(is_zero_variance_group, compared)), "groups": len(compared)})
    return sums["zero_variance"] / sums["groups"] if sums["groups"] else math.nan
