"""PPO and GRPO: from a step's scored groups to updated weights."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from rlhf.algo import losses, schedules
from rlhf.config.schema import Config
from rlhf.console import warn
from rlhf.dist.groups import all_cat, all_gather, all_sums
from rlhf.errors import UserError
from rlhf.hybrid.probe import check_gap
from rlhf.rollout.records import mean
from rlhf.seeds import permutation
from rlhf.train.learner import Learner
from rlhf.train.network import Outputs
from rlhf.train.packing import Pack
from rlhf.trainer import targets
from rlhf.trainer.models import Models
from rlhf.types import Group, Metrics, Sample, Sampling

ALWAYS_CHECKED = 4  # samples that go through the trainer even with nothing to learn, to measure the gap
MAX_SKIPS_IN_A_ROW = 3
# Adam ignores the scale of a detached head's loss. A small one keeps it from setting off the policy's clipping.
DETACHED_VALUE_COEF = 1e-3


class Algorithm:
    def __init__(self, config: Config, models: Models, sampling: Sampling, gap_limit: Callable[[], float]) -> None:
        self._config, self._algo, self._models = config, config.algo, models
        self._sampling, self._gap_limit = sampling, gap_limit
        self._is_ppo = config.algo.name == "ppo"
        self._updates_a_step = config.train.epochs * config.train.minibatches
        # With one update and no critic, the training pass itself gives the old log-probabilities.
        self._one_pass = not self._is_ppo and self._updates_a_step == 1
        self._value_coef = DETACHED_VALUE_COEF if config.critic.detach else config.algo.value_coef
        self._skips_in_a_row: dict[str, int] = defaultdict(int)
        self._sums: dict[str, float] = defaultdict(float)
        self.kl_coef = config.algo.kl_coef

    def learn(self, groups: Sequence[Group], step: int) -> Metrics:
        samples = [sample for group in groups for sample in group.samples]
        metrics = self._prepare(groups, samples, step)
        if self._config.rollout.samples > 1:
            metrics["reward/flat_groups"] = targets.flat_share(groups)
        return metrics | self._update(samples, step)

    def _prepare(self, groups: Sequence[Group], samples: list[Sample], step: int) -> Metrics:
        """Everything that is measured before the weights move."""
        models, temperature, metrics = self._models, self._sampling.temperature, {}
        if models.reference:
            metrics["kl/coef"] = self.kl_coef
            for sample, logprobs in zip(samples, models.reference_logprobs(samples, temperature), strict=True):
                sample.reference_logprobs = logprobs
        if not self._is_ppo:
            targets.assign_group_advantages(groups)
        if not self._one_pass:
            needed = list(filter(self._is_needed, samples))
            for sample, outputs in zip(needed, models.policy.score(needed, temperature), strict=True):
                self._remember(sample, outputs)
            metrics |= self._check_sync(samples, step)
        if models.critic:
            for sample, outputs in zip(samples, models.critic.score(samples, temperature), strict=True):
                sample.values = outputs.values
        if self._is_ppo:
            metrics |= targets.assign_gae(samples, self._algo, self.kl_coef)
        return metrics

    def _update(self, samples: list[Sample], step: int) -> Metrics:
        policy, critic, temperature = self._models.policy, self._models.critic, self._sampling.temperature
        warming_up = step <= self._config.critic.warmup
        metrics: Metrics = {}
        norms: dict[str, list[float]] = defaultdict(list)
        self._sums.clear()
        for update, minibatch in enumerate(self._minibatches(samples, step), start=(step - 1) * self._updates_a_step):
            # One denominator over all ranks and packs. Samples that are left out still count in it.
            own_tokens = sum(sample.actions for sample in minibatch)
            tokens = sum(all_gather(own_tokens))
            self._sums["tokens"] += own_tokens
            needed, factor = list(filter(self._is_needed, minibatch)), self._lr_factor(update)
            if not (warming_up and critic):
                policy.accumulate(needed, temperature, partial(self._policy_objective, tokens, warming_up))
                if self._one_pass:
                    metrics |= self._check_sync(samples, step)
                norms["policy"].append(self._step(policy, "policy", [0.0 if warming_up else factor, factor], step))
            if critic:
                critic.accumulate(needed, temperature, partial(self._value_objective, tokens))
                norms["value"].append(self._step(critic, "critic", [factor, factor], step))
        metrics["policy/lr"] = 0.0 if warming_up else self._config.train.lr * factor
        metrics["policy/skipped_updates"] = sum(not math.isfinite(n) for part in norms.values() for n in part)
        return metrics | {f"{name}/grad_norm": mean(part) for name, part in norms.items()} | self._loss_metrics()

    def adapt_kl_coef(self, kl: float) -> None:
        algo, rollout = self._algo, self._config.rollout
        if algo.kl_target and math.isfinite(kl):
            samples = rollout.prompts * rollout.samples
            self.kl_coef = schedules.adapted_kl_coef(self.kl_coef, kl, algo.kl_target, samples, algo.kl_horizon)

    def _is_needed(self, sample: Sample) -> bool:
        if self._is_ppo or self._models.reference or sample.index < ALWAYS_CHECKED:
            return True
        return sample.advantages is not None and bool(sample.advantages.any())

    def _remember(self, sample: Sample, before_update: Outputs) -> None:
        comparable = before_update.logprobs if self._sampling.is_plain_softmax else before_update.raw_logprobs
        sample.old_logprobs, sample.values = before_update.logprobs, before_update.values
        sample.mismatch = comparable - torch.tensor(sample.trajectory.logprobs)

    def _check_sync(self, samples: Sequence[Sample], step: int) -> Metrics:
        mismatch = all_cat(sample.mismatch for sample in samples)
        gap, weights = mismatch.abs().mean().item(), losses.importance_weights(mismatch)
        check_gap(gap, self._gap_limit(), f"at step {step}, before its update")
        return {
            "sync/logprob_gap": gap,
            "sync/importance_max": weights.max().item(),
            "sync/importance_capped": (weights > (self._algo.importance_cap or math.inf)).float().mean().item(),
        }

    def _minibatches(self, samples: Sequence[Sample], step: int) -> Iterator[list[Sample]]:
        """Cut by global index, so the same on any ranks. Groups are shuffled whole, to keep their prompts shared."""
        rollout, train = self._config.rollout, self._config.train
        own = {sample.index: sample for sample in samples}
        for epoch in range(train.epochs):
            slots = permutation(rollout.prompts, self._config.seed, "minibatches", step, epoch)
            order = torch.tensor([slot * rollout.samples + n for slot in slots for n in range(rollout.samples)])
            for part in order.tensor_split(train.minibatches):
                yield [own[index] for index in part.tolist() if index in own]

    def _policy_objective(self, tokens: int, warming_up: bool, pack: Pack, outputs: Outputs) -> Tensor:
        algo = self._algo
        if pack.samples[0].old_logprobs is None:
            for sample, *parts in zip(pack.samples, *map(pack.split, outputs), strict=True):
                self._remember(sample, Outputs(*parts))
        old = pack.gather("old_logprobs")
        loss, clipped = losses.policy_loss(outputs.logprobs, old, pack.gather("advantages"), algo.clip, algo.dual_clip)
        if algo.importance_cap:
            loss = loss * losses.importance_weights(pack.gather("mismatch"), algo.importance_cap)
        if self._models.reference and not self._is_ppo:
            loss = loss + self.kl_coef * losses.k3(outputs.logprobs, pack.gather("reference_logprobs"))
        self._count(loss=loss, clipped=clipped, entropy=outputs.entropy, kl_old=losses.k3(old, outputs.logprobs))
        self._sums["tokens_run"] += len(loss)
        total = loss.sum() / tokens * (not warming_up)
        if self._models.policy.network.value_head is not None:
            total = total + self._value_coef * self._value_objective(tokens, pack, outputs)
        return total

    def _value_objective(self, tokens: int, pack: Pack, outputs: Outputs) -> Tensor:
        loss = losses.value_loss(outputs.values, pack.gather("values"), pack.gather("returns"), self._algo.value_clip)
        loss = loss * loss.new_tensor([s.reward is not None for s in pack.samples for _ in range(s.actions)])
        self._count(value_loss=loss)
        return loss.sum() / tokens

    def _count(self, **per_token: Tensor) -> None:
        for name, values in per_token.items():
            self._sums[name] += values.detach().sum().item()

    def _loss_metrics(self) -> Metrics:
        sums, metrics = all_sums(self._sums), {}
        if "loss" in sums:
            metrics["policy/loss"] = sums["loss"] / sums["tokens"]
            metrics["policy/clip_fraction"] = sums["clipped"] / sums["tokens"]
            metrics["policy/entropy"] = sums["entropy"] / sums["tokens_run"]
            metrics["kl/old"] = sums["kl_old"] / sums["tokens_run"]
        if "value_loss" in sums:
            metrics["value/loss"] = sums["value_loss"] / sums["tokens"]
        return metrics

    def _lr_factor(self, update: int) -> float:
        train, each = self._config.train, self._updates_a_step
        return schedules.lr_factor(train.schedule, update, train.steps * each, train.warmup * each)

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
