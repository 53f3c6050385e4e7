"""The loss of PPO (Schulman et al. 2017, equation 9), of which every other preset is a variant."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy
import torch
from torch import Tensor

from rlhf.algorithms import losses
from rlhf.algorithms.experience import Experience, OldPolicy, action_spans, known_of
from rlhf.algorithms.user_functions import UserLoss
from rlhf.config.schema import Config
from rlhf.distributed.ranks import Ranks
from rlhf.learner.outputs import Outputs
from rlhf.learner.packing import sent_to
from rlhf.types import Metrics, Sample, Target, Trajectory


@dataclass(frozen=True)
class Totals:
    """The size of a minibatch over all ranks, so that its loss does not depend on how it is split up."""

    samples: float
    tokens: float
    unmasked_tokens: float


@dataclass(frozen=True)
class PpoMinibatch:
    role: Target
    update: int
    experiences: Sequence[Experience]  # without the samples that are skipped
    totals: Totals
    kl_coef: float
    value_coef: float = 0.0  # of the value head's loss, where the policy has one
    needs_whole_samples: bool = False  # the loss has a ratio over a whole sample, so no micro-batch may split one

    @cached_property
    def trajectories(self) -> list[Trajectory]:
        return [
            replace(trajectory, joins_previous=True) if number and self.needs_whole_samples else trajectory
            for experience in self.experiences
            for number, trajectory in enumerate(experience.sample.trajectories)
        ]

    @cached_property
    def _owners(self) -> list[tuple[int, slice]]:
        """Lists, for each trajectory, its sample's place in `experiences`, and its actions' place in that sample."""
        return [
            (place, span)
            for place, experience in enumerate(self.experiences)
            for span in action_spans(experience.sample)
        ]

    def experience_of(self, rows: slice) -> list[Experience]:
        """Returns the experience of `trajectories[rows]`, with the forks of one sample joined."""
        parts = []
        for place, members in groupby(self._owners[rows], key=lambda owner: owner[0]):
            spans = [span for _, span in members]
            parts.append(self.experiences[place].part(slice(spans[0].start, spans[-1].stop)))
        return parts


class PpoLoss:
    """The loss of one micro-batch. Inside `__call__`, every tensor has the shape (actions,)."""

    def __init__(
        self, config: Config, surrogate: losses.PolicyLoss | UserLoss | None, engine_applies_temperature: bool
    ) -> None:
        self._algo, self._max_tokens = config.algo, config.rollout.max_tokens
        self._has_stale_samples = config.rollout.max_staleness > 0
        self._surrogate, self._engine_applies_temperature = surrogate, engine_applies_temperature
        algo = config.algo
        self._clip = losses.Clip(algo.clip, algo.clip_high or algo.clip, algo.dual_clip, algo.sapo_temperatures)
        self._sums: dict[str, float | Tensor] = defaultdict(float)  # left on the device until the step ends
        self._minibatch: PpoMinibatch | None = None
        self._sums_before_minibatch: dict[str, float | Tensor] = {}

    def __call__(self, minibatch: PpoMinibatch, rows: slice, outputs: Outputs) -> Tensor:
        if minibatch is not self._minibatch:
            self._minibatch, self._sums_before_minibatch = minibatch, dict(self._sums)
        elif not rows.start:  # the learner ran out of memory and has started again, so nothing may count twice
            self._sums = defaultdict(float, self._sums_before_minibatch)
        experiences = minibatch.experience_of(rows)
        if minibatch.role == "critic":
            return self._value_loss(experiences, outputs, minibatch.totals)
        old = self._old_policy(experiences, minibatch.trajectories[rows], outputs)
        loss = self._policy_loss(experiences, minibatch.trajectories[rows], outputs, old, minibatch)
        if minibatch.role == "value_head":  # the policy's loss is only logged
            loss = 0 * loss
        if minibatch.value_coef:
            loss = loss + minibatch.value_coef * self._value_loss(experiences, outputs, minibatch.totals)
        return loss

    @property
    def needs_whole_samples(self) -> bool:
        is_by_token = self._algo.loss in ("clip", "cispo", "sapo", "dppo", "score_centering")
        return self._algo.correction == "sequence" or not is_by_token

    @property
    def needs_an_advantage(self) -> bool:
        """Whether the surrogate has no gradient where the advantage is 0."""
        return not isinstance(self._surrogate, UserLoss) or self._surrogate.needs_an_advantage

    def _policy_loss(
        self,
        experiences: Sequence[Experience],
        trajectories: Sequence[Trajectory],
        new: Outputs,
        old: OldPolicy,
        minibatch: PpoMinibatch,
    ) -> Tensor:
        algo, totals, kl_coef = self._algo, minibatch.totals, minibatch.kl_coef
        lengths = [len(experience.advantages) for experience in experiences]
        advantages = _joined((experience.advantages for experience in experiences), new)

        # Decoupled PPO (Hilton et al. 2022): the clip is around the old policy, and an importance weight corrects for
        # the sampler, which rounds differently and may have had older weights.
        log_ratio = old.sampler_log_ratio
        if algo.correction == "sequence":
            log_ratio = losses.sequence_sums(log_ratio, lengths)
        weights = self._importance_weights(log_ratio)

        # The surrogate. Score centering and DPPO take their ratio to the sampler itself, and so need no such weight.
        is_clipped = torch.zeros_like(advantages)
        if self._surrogate is None:
            recorded = numpy.stack([top[1] for trajectory in trajectories for top in trajectory.top_tokens])
            top = new.top_logprobs, _joined([torch.from_numpy(recorded)], new)
            loss = -advantages * losses.centered_score(
                new.logprobs, old.sampler_logprobs, *top, self._importance_weights
            )
        elif self._surrogate is losses.dppo:
            loss, is_clipped = losses.dppo(new.logprobs, old.sampler_logprobs, advantages, lengths, self._clip)
        elif isinstance(self._surrogate, UserLoss):
            loss = weights * self._users_loss(self._surrogate, experiences, new, old)
        else:
            loss, is_clipped = self._surrogate(new.logprobs, old.logprobs, advantages, lengths, self._clip)
            loss = weights * loss

        # The KL penalty, unless it is in the reward already.
        if kl_coef and algo.kl_in == "loss":
            reference_logprobs = _joined((experience.scores.reference_logprobs for experience in experiences), new)
            kl = losses.KL_ESTIMATORS[algo.kl_estimator](new.logprobs, reference_logprobs)
            if self._has_stale_samples:  # the estimators assume that the policy drew the token
                kl = kl * weights
            loss = loss + kl_coef * kl

        # The reverse KL to a teacher.
        if algo.distill_coef:
            loss = loss + algo.distill_coef * new.teacher_kl
            self._add_up(teacher_kl=new.teacher_kl)

        # The entropy bonus.
        if algo.entropy_coef:
            loss = loss - algo.entropy_coef * new.entropy

        # The mean, as algo.aggregation takes it.
        loss = loss * _for_each_action(
            [self._weight(experience.sample, totals) for experience in experiences], lengths, new
        )
        self._add_up(loss=loss, clipped=is_clipped, entropy=new.entropy, kl_old=losses.k3(old.logprobs, new.logprobs))
        if algo.replay_experts:
            self._add_up(rerouted=new.rerouted)
            self._sums["replayed"] += sum(
                experience.sample.trajectory.experts is not None for experience in experiences
            )
        self._sums["tokens_run"] += len(loss)
        return loss.sum()

    def _importance_weights(self, log_ratio: Tensor) -> Tensor:
        cap, mask = self._algo.importance_cap, self._algo.importance_mask
        return losses.importance_weights(log_ratio, cap, mask) if cap else torch.ones_like(log_ratio)

    def _users_loss(self, loss: UserLoss, experiences: Sequence[Experience], new: Outputs, old: OldPolicy) -> Tensor:
        """Calls the user's function on each sample, with its tensors on the device."""
        lengths, parts = [len(experience.advantages) for experience in experiences], []
        of_this_pass = zip(*(own.split(lengths) for own in (new.logprobs, new.entropy, old.logprobs)), strict=True)
        for experience, (logprobs, entropy, old_logprobs) in zip(experiences, of_this_pass, strict=True):
            assert experience.prompt
            known = known_of(experience.prompt, experience.sample, experience.scores)
            known |= {"advantages": experience.advantages}
            for name in loss.asks:
                if isinstance(known.get(name), Tensor):
                    known[name] = sent_to(logprobs.device, known[name])
            parts.append(loss(known | {"logprobs": logprobs, "entropy": entropy, "old_logprobs": old_logprobs}))
        return torch.cat(parts)

    def _value_loss(self, experiences: Sequence[Experience], new: Outputs, totals: Totals) -> Tensor:
        lengths = [len(experience.advantages) for experience in experiences]
        old_values = _joined((experience.scores.values for experience in experiences), new)
        returns = _joined((experience.returns for experience in experiences), new)
        loss = losses.value_loss(new.values, old_values, returns, self._algo.value_clip)
        weights = [0.0 if experience.sample.reward is None else 1 / totals.tokens for experience in experiences]
        loss = loss * _for_each_action(weights, lengths, new)
        self._add_up(value_loss=loss)
        return loss.sum()

    def is_masked(self, sample: Sample) -> bool:
        return self._algo.mask_truncated and sample.trajectory.finish == "length"

    def _weight(self, sample: Sample, totals: Totals) -> float:
        """Returns the weight of each of the sample's tokens in the mean."""
        if self.is_masked(sample):
            return 0.0
        denominators = {
            "token": totals.unmasked_tokens,
            "sequence": totals.samples * sample.action_count,
            "constant": totals.samples * self._max_tokens,
        }
        return 1 / denominators[self._algo.aggregation]

    def as_old_policy(self, trajectories: Sequence[Trajectory], outputs: Outputs) -> OldPolicy:
        """`outputs` are the policy's on these trajectories, before any update of the step."""
        as_the_engine_has_them = outputs.logprobs if self._engine_applies_temperature else outputs.raw_logprobs
        of_engine = torch.tensor([logprob for trajectory in trajectories for logprob in trajectory.logprobs])
        log_ratio = as_the_engine_has_them.detach() - sent_to(outputs.logprobs.device, of_engine)
        return OldPolicy(outputs.logprobs.detach(), log_ratio)

    def _old_policy(
        self, experiences: Sequence[Experience], trajectories: Sequence[Trajectory], new: Outputs
    ) -> OldPolicy:
        scored = [experience.scores.old for experience in experiences if experience.scores.old is not None]
        if not scored:  # this is the step's only update, so the policy is still the old one
            return self.as_old_policy(trajectories, new)
        logprobs, log_ratios = zip(*scored, strict=True)
        return OldPolicy(_joined(logprobs, new), _joined(log_ratios, new))

    def _add_up(self, **per_action: Tensor) -> None:
        for name, values in per_action.items():
            self._sums[name] = self._sums[name] + values.detach().sum().double()

    def all_reduce_metrics(self, updates: int, tokens: float, ranks: Ranks) -> Metrics:
        """Returns the metrics over the `updates` since the last call, which had `tokens` actions in all, skipped ones
        included.
        """
        sums = ranks.all_reduce_sums({name: float(total) for name, total in self._sums.items()})
        self._sums.clear()
        self._minibatch = None
        metrics = {}
        if "loss" in sums:
            metrics["policy/loss"] = sums["loss"] / updates
            metrics["policy/clip_fraction"] = sums["clipped"] / tokens
            metrics["policy/entropy"] = sums["entropy"] / sums["tokens_run"]
            metrics["kl/old"] = sums["kl_old"] / sums["tokens_run"]
        if "teacher_kl" in sums:
            metrics["kl/teacher"] = sums["teacher_kl"] / sums["tokens_run"]
        if sums.get("replayed"):
            metrics["sync/experts_differ"] = sums["rerouted"] / sums["tokens_run"]
        if "value_loss" in sums:
            metrics["value/loss"] = sums["value_loss"] / updates
        return metrics


def _joined(of_samples: Iterable[Tensor | None], beside: Outputs) -> Tensor:
    """The samples' tensors end to end, on the outputs' device."""
    return sent_to(beside.logprobs.device, torch.cat([tensor for tensor in of_samples if tensor is not None]))


def _for_each_action(of_samples: Sequence[float], lengths: Sequence[int], beside: Outputs) -> Tensor:
    repeated = torch.tensor(of_samples, dtype=torch.float32).repeat_interleave(torch.tensor(lengths))
    return sent_to(beside.logprobs.device, repeated)
