"""Every algorithm: from a step's scored groups to updated weights."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlhf.algo import losses, schedules
from rlhf.config.schema import Config
from rlhf.console import warn
from rlhf.dist.balance import balanced_ranks
from rlhf.dist.groups import all_sums, combine, exchange, first_of_any, gather, rank, scatter, world_size
from rlhf.dist.stop import agreed
from rlhf.errors import UserError
from rlhf.hybrid.probe import check_gap
from rlhf.models.finite import NOT_FINITE_OUTPUT, first_not_finite
from rlhf.rollout.records import mean
from rlhf.seeds import permutation
from rlhf.train.learner import Learner
from rlhf.train.network import Outputs
from rlhf.train.packing import Pack, sent_to
from rlhf.trainer import targets
from rlhf.trainer.inputs import Inputs
from rlhf.trainer.models import Models
from rlhf.trainer.objective import Objective
from rlhf.types import Group, Metrics, Sample, Sampling

ALWAYS_CHECKED = 4  # of each rank's samples go through the trainer even with nothing to learn, to measure the gap
MAX_SKIPS_IN_A_ROW = 3
# Adam ignores the scale of a detached head's loss. A small one keeps it from setting off the policy's clipping.
DETACHED_VALUE_COEF = 1e-3


class Algorithm:
    def __init__(
        self, config: Config, inputs: Inputs, models: Models, sampling: Sampling, gap_limit: Callable[[], float]
    ) -> None:
        self._config, self._algo, self._models = config, config.algo, models
        self._sampling, self._gap_limit = sampling, gap_limit
        self._objective, self._group_advantage = Objective(config, inputs.loss), inputs.group_advantage
        self._updates_a_step = config.train.epochs * config.train.minibatches
        has_kl_reward = bool(config.algo.kl_coef) and config.algo.kl_in == "reward"
        self._by_rewards_alone = self._group_advantage is not None and not has_kl_reward
        # With one update, and advantages that do not need them, the training pass gives the old log-probabilities.
        self._one_pass = config.algo.advantage != "gae" and not has_kl_reward and self._updates_a_step == 1
        self._value_coef = DETACHED_VALUE_COEF if config.critic.detach else config.algo.value_coef
        self._skips_in_a_row: dict[str, int] = defaultdict(int)
        self.kl_coef = config.algo.kl_coef

    def state(self) -> dict[str, Any]:
        return {"kl_coef": self.kl_coef, "skips_in_a_row": dict(self._skips_in_a_row)}

    def load_state(self, state: dict[str, Any]) -> None:
        if self._algo.kl_target and state["kl_coef"]:  # a fixed one is the config's, which a fork may change
            self.kl_coef = state["kl_coef"]
        self._skips_in_a_row.update(state["skips_in_a_row"])

    def balanced(self, groups: Sequence[Group], step: int) -> list[Group]:
        """Give the groups their advantages, and move them so that the ranks have like numbers of tokens to train on."""
        with agreed():
            if self._by_rewards_alone:
                self._assign_by_group(groups)
        self._choose_checked([sample for group in groups for sample in group.samples])
        minibatch_of = {index: number for number, part in enumerate(self._cut(step, 0)) for index in part}
        own = [(self._tokens(group), minibatch_of[group.samples[0].index]) for group in groups]
        by_rank = gather(own)
        homes = scatter(_destinations(by_rank) if by_rank else [])
        outgoing = [[g for g, home in zip(groups, homes, strict=True) if home == to] for to in range(world_size())]
        return sorted((group for part in exchange(outgoing) for group in part), key=lambda g: g.samples[0].index)

    def _choose_checked(self, samples: Sequence[Sample]) -> None:
        """Before they leave the rank that sampled them."""
        for sample in samples:
            sample.replica = rank() // self._config.rollout.tensor_parallel
            sample.is_checked = sample.index < ALWAYS_CHECKED
        others = [sample for sample in samples if not self._is_needed(sample)]
        for sample in others[: max(ALWAYS_CHECKED - (len(samples) - len(others)), 0)]:
            sample.is_checked = True

    def _assign_by_group(self, groups: Sequence[Group]) -> None:
        assert self._group_advantage
        targets.assign_by_group(groups, self._group_advantage, self._algo, self._sampling.max_tokens, self.kl_coef)

    def _tokens(self, group: Group) -> int:
        responses = sum(len(s.trajectory.response_ids) for s in group.samples if self._is_needed(s))
        return responses and responses + len(group.prompt.ids)

    def learn(self, groups: Sequence[Group], step: int) -> Metrics:
        samples = [sample for group in groups for sample in group.samples]
        metrics = self._prepare(samples, step)
        if self._group_advantage is None:
            metrics |= targets.assign_by_token(samples, self._algo, self._sampling.max_tokens, self.kl_coef)
        elif not self._by_rewards_alone:
            self._assign_by_group(groups)
        if self._config.rollout.samples > 1:
            metrics["reward/flat_groups"] = targets.flat_share(groups)
        metrics |= self._update(samples, step)
        self._check_weights(step)
        return metrics

    def _prepare(self, samples: list[Sample], step: int) -> Metrics:
        """Everything that is measured before the weights move."""
        models, temperature, metrics = self._models, self._sampling.temperature, {}
        if models.reference:
            metrics["kl/coef"] = self.kl_coef
            for sample, logprobs in zip(samples, models.reference_logprobs(samples, temperature), strict=True):
                sample.reference_logprobs = logprobs
        if not self._one_pass:
            needed = list(filter(self._is_needed, samples))
            for sample, outputs in zip(needed, models.policy.score(needed, temperature), strict=True):
                self._remember([sample], outputs)
            metrics |= self._check_sync(samples, step)
        if models.critic:
            for sample, outputs in zip(samples, models.critic.score(samples, temperature), strict=True):
                sample.values = outputs.values
        return metrics

    def _update(self, samples: list[Sample], step: int) -> Metrics:
        policy, critic, temperature = self._models.policy, self._models.critic, self._sampling.temperature
        warming_up = step <= self._config.critic.warmup
        metrics: Metrics = {}
        norms: dict[str, list[float]] = defaultdict(list)
        for update, minibatch in enumerate(self._minibatches(samples, step), start=(step - 1) * self._updates_a_step):
            self._objective.begin(minibatch)
            needed, factor = list(filter(self._is_needed, minibatch)), self._lr_factor(update)
            policy_factor = 0.0 if warming_up else self._lr_factor(update, self._config.critic.warmup)
            if not (warming_up and critic):
                policy.accumulate(needed, temperature, partial(self._policy_objective, warming_up))
                if self._one_pass:
                    _move_to_host(needed)
                    metrics |= self._check_sync(samples, step)
                norms["policy"].append(self._step(policy, "policy", [policy_factor, factor], step))
            if critic:
                critic.accumulate(needed, temperature, self._objective.value)
                norms["value"].append(self._step(critic, "critic", [factor, factor], step))
        metrics["policy/lr"] = self._config.train.lr * policy_factor
        metrics["policy/skipped_updates"] = sum(not math.isfinite(n) for part in norms.values() for n in part)
        metrics |= {f"{name}/grad_norm": mean(part) for name, part in norms.items()}
        return metrics | self._objective.take_metrics()

    def adapt_kl_coef(self, kl: float) -> None:
        algo, rollout = self._algo, self._config.rollout
        if algo.kl_target and math.isfinite(kl):
            samples = rollout.prompts * rollout.samples
            self.kl_coef = schedules.adapted_kl_coef(self.kl_coef, kl, algo.kl_target, samples, algo.kl_horizon)

    def _is_needed(self, sample: Sample) -> bool:
        has_other_terms = not self._by_rewards_alone or self._models.reference or self._algo.entropy_coef
        if has_other_terms or sample.is_checked:
            return True
        return sample.advantages is not None and bool(sample.advantages.any()) and self._objective.counts(sample)

    def _remember(self, samples: Sequence[Sample], before_update: Outputs) -> None:
        """`before_update` has the samples' actions end to end."""
        comparable = before_update.logprobs if self._sampling.is_plain_softmax else before_update.raw_logprobs
        of_engine = torch.tensor([logprob for sample in samples for logprob in sample.trajectory.logprobs])
        mismatch = comparable.detach() - sent_to(comparable.device, of_engine)
        fields = torch.stack([before_update.logprobs.detach(), before_update.values.detach(), mismatch])
        for sample, own in zip(samples, fields.split([sample.actions for sample in samples], dim=1), strict=True):
            sample.old_logprobs, sample.values, sample.mismatch = own

    def _check_sync(self, samples: Sequence[Sample], step: int) -> Metrics:
        mismatch = torch.cat([torch.empty(0), *(sample.mismatch for sample in samples if sample.mismatch is not None)])
        weights = losses.importance_weights(mismatch)
        capped = (weights > (self._algo.importance_cap or math.inf)).sum().item()
        sums = all_sums({"tokens": len(mismatch), "gap": mismatch.abs().sum().item(), "capped": capped})
        gap = sums["gap"] / sums["tokens"]
        self._check_each_replica([sample for sample in samples if sample.mismatch is not None], step)
        return {
            "sync/logprob_gap": gap,
            "sync/importance_max": combine(weights.max().item() if len(weights) else 0.0, max),
            "sync/importance_capped": sums["capped"] / sums["tokens"],
        }

    def _check_each_replica(self, samples: Sequence[Sample], step: int) -> None:
        """One mean over all of them would dilute a stale replica's gap."""
        sums: dict[int, Tensor] = defaultdict(lambda: torch.zeros(2))
        with agreed():
            for sample in samples:
                assert sample.mismatch is not None and sample.old_logprobs is not None
                if sample.old_logprobs.isnan().any():
                    raise UserError(f"Step {step}: {NOT_FINITE_OUTPUT}")
                sums[sample.replica] += torch.tensor([sample.mismatch.abs().sum(), len(sample.mismatch)])
        gap, replica = combine({replica: pair.tolist() for replica, pair in sums.items()}, _largest_gap)
        which = f" on replica {replica}" * (world_size() > self._config.rollout.tensor_parallel)
        check_gap(gap, self._gap_limit(), f"at step {step}{which}, before its update")

    def _check_weights(self, step: int) -> None:
        for role, learner in self._models.learners.items():
            trained = ((name, p) for name, p in learner.network.named_parameters() if p.requires_grad)
            if name := first_of_any(first_not_finite(trained)):
                raise UserError(
                    f"The update of step {step} left the {role}'s weights not finite, in {name}, so they were not "
                    "saved. Lower train.lr or critic.lr."
                )

    def _minibatches(self, samples: Sequence[Sample], step: int) -> Iterator[list[Sample]]:
        own = {sample.index: sample for sample in samples}
        for epoch in range(self._config.train.epochs):
            for part in self._cut(step, epoch):
                yield [own[index] for index in part if index in own]

    def _cut(self, step: int, epoch: int) -> list[list[int]]:
        """By global index, so the same on any ranks. Groups are shuffled whole, to keep their prompts shared."""
        rollout = self._config.rollout
        slots = permutation(rollout.prompts, self._config.seed, "minibatches", step, epoch)
        order = torch.tensor([slot * rollout.samples + n for slot in slots for n in range(rollout.samples)])
        return [part.tolist() for part in order.tensor_split(self._config.train.minibatches)]

    def _policy_objective(self, warming_up: bool, pack: Pack, outputs: Outputs) -> Tensor:
        if pack.samples[0].old_logprobs is None:
            self._remember(pack.samples, outputs)
        total = self._objective.policy(pack, outputs, self.kl_coef) * (not warming_up)
        if self._models.policy.network.value_head is not None:
            total = total + self._value_coef * self._objective.value(pack, outputs)
        return total

    def _lr_factor(self, update: int, idle_steps: int = 0) -> float:
        """A schedule starts when its model does, after `idle_steps`."""
        train, each = self._config.train, self._updates_a_step
        updates = (train.steps - idle_steps) * each
        return schedules.lr_factor(train.schedule, update - idle_steps * each, updates, train.warmup * each)

    def _step(self, learner: Learner, role: str, lr_factors: list[float], step: int) -> float:
        norm = learner.step(lr_factors)
        self._skips_in_a_row[role] = 0 if math.isfinite(norm) else self._skips_in_a_row[role] + 1
        if self._skips_in_a_row[role] >= MAX_SKIPS_IN_A_ROW:
            raise UserError(
                f"The {role}'s loss or gradient was not finite in {MAX_SKIPS_IN_A_ROW} updates in a row, up to step "
                f"{step}. None was applied. Check the size of the rewards, and try a lower learning rate."
            )
        if self._skips_in_a_row[role]:
            warn(f"step {step}: the {role}'s loss or gradient is not finite, so this update was skipped.")
        return norm


def _largest_gap(by_rank: list[dict[int, list[float]]]) -> tuple[float, int]:
    """From each rank's summed gaps and tokens, by replica: the largest mean, and its replica."""
    gaps = []
    for replica in {replica for part in by_rank for replica in part}:
        total, tokens = map(sum, zip(*(part[replica] for part in by_rank if replica in part), strict=True))
        gaps.append((math.inf if math.isnan(total) else total / tokens, replica))
    return max(gaps)


def _move_to_host(samples: Sequence[Sample]) -> None:
    """What the training pass noted on the device. A copy during the pass would have made it wait."""
    for sample in samples:
        assert sample.old_logprobs is not None and sample.values is not None and sample.mismatch is not None
        on_host = torch.stack([sample.old_logprobs, sample.values, sample.mismatch]).cpu()
        sample.old_logprobs, sample.values, sample.mismatch = on_host


def _destinations(by_rank: list[list[tuple[int, int]]]) -> list[list[int]]:
    """From the tokens and the minibatch of each group on each rank: the rank that is to train on it."""
    costs, minibatches = zip(*(pair for part in by_rank for pair in part), strict=True)
    ranks = iter(balanced_ranks(costs, len(by_rank), minibatches))
    return [[next(ranks) for _ in part] for part in by_rank]
