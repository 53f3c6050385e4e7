"""The loss of a pack, as its share of the minibatch's."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from rlhf.algo import losses
from rlhf.config.schema import AlgoConfig, Config
from rlhf.dist.groups import all_sums
from rlhf.errors import UserError
from rlhf.train.network import Outputs
from rlhf.train.packing import Pack
from rlhf.types import Metrics, Sample
from rlhf.user_code import import_named, where


def policy_loss(name: str) -> losses.PolicyLoss:
    if name in losses.POLICY_LOSSES:
        return losses.POLICY_LOSSES[name]
    function = import_named("algo.loss", name, list(losses.POLICY_LOSSES))

    def checked(
        logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: list[int], _: losses.Clip
    ) -> tuple[Tensor, Tensor]:
        parts = []
        for arguments in zip(*(tensor.split(lengths) for tensor in (logprobs, old, advantages)), strict=True):
            try:
                parts.append(function(*arguments))
            except Exception as error:
                raise UserError(f"algo.loss raised {where(error)}") from None
            if (
                not isinstance(parts[-1], Tensor)
                or parts[-1].shape != arguments[0].shape
                or not parts[-1].requires_grad
            ):
                raise UserError("algo.loss must return a tensor with a loss for each token, which depends on logprobs.")
        return torch.cat(parts), torch.zeros_like(logprobs)

    return checked


class Objective:
    """One denominator over all ranks and packs. Samples that are left out to save time still count in it."""

    def __init__(self, config: Config, loss: losses.PolicyLoss) -> None:
        self._algo: AlgoConfig = config.algo
        self._loss, self._max_tokens = loss, config.rollout.max_tokens
        self._clip = losses.Clip(config.algo.clip, config.algo.clip_high or config.algo.clip, config.algo.dual_clip)
        self._sums: dict[str, float | Tensor] = defaultdict(float)  # left on the device until the step ends
        self._totals: dict[str, float] = {}
        self._updates = 0

    def counts(self, sample: Sample) -> bool:
        return not (self._algo.mask_truncated and sample.trajectory.finish == "length")

    def begin(self, minibatch: Sequence[Sample]) -> None:
        tokens = sum(sample.actions for sample in minibatch)
        self._totals = all_sums(
            {
                "samples": len(minibatch),
                "tokens": tokens,
                "counted": sum(s.actions for s in filter(self.counts, minibatch)),
            }
        )
        self._sums["tokens"] += tokens
        self._updates += 1

    def policy(self, pack: Pack, outputs: Outputs, kl_coef: float) -> Tensor:
        algo, old, lengths = self._algo, pack.gather("old_logprobs"), [sample.actions for sample in pack.samples]
        loss, clipped = self._loss(outputs.logprobs, old, pack.gather("advantages"), lengths, self._clip)
        if algo.importance_cap:
            mismatch = pack.gather("mismatch")
            mismatch = losses.sequence_sums(mismatch, lengths) if algo.correction == "sequence" else mismatch
            loss = loss * losses.importance_weights(mismatch, algo.importance_cap)
        if kl_coef and algo.kl_in == "loss":
            estimator = losses.KL_ESTIMATORS[algo.kl_estimator]
            loss = loss + kl_coef * estimator(outputs.logprobs, pack.gather("reference_logprobs"))
        if algo.entropy_coef:
            loss = loss - algo.entropy_coef * outputs.entropy
        loss = loss * pack.spread([self._weight(sample) for sample in pack.samples])
        self._count(loss=loss, clipped=clipped, entropy=outputs.entropy, kl_old=losses.k3(old, outputs.logprobs))
        self._sums["tokens_run"] += len(loss)
        return loss.sum()

    def _weight(self, sample: Sample) -> float:
        samples = self._totals["samples"]
        denominators = {
            "token": self._totals["counted"],
            "sequence": samples * sample.actions,
            "constant": samples * self._max_tokens,
        }
        return 1 / denominators[self._algo.aggregation] if self.counts(sample) else 0.0

    def value(self, pack: Pack, outputs: Outputs) -> Tensor:
        loss = losses.value_loss(outputs.values, pack.gather("values"), pack.gather("returns"), self._algo.value_clip)
        loss = loss * pack.spread([(sample.reward is not None) / self._totals["tokens"] for sample in pack.samples])
        self._count(value_loss=loss)
        return loss.sum()

    def _count(self, **per_token: Tensor) -> None:
        for name, values in per_token.items():
            self._sums[name] = self._sums[name] + values.detach().sum().double()

    def take_metrics(self) -> Metrics:
        """Over the updates since the last call."""
        sums, metrics = all_sums({name: float(total) for name, total in self._sums.items()}), {}
        if "loss" in sums:
            metrics["policy/loss"] = sums["loss"] / self._updates
            metrics["policy/clip_fraction"] = sums["clipped"] / sums["tokens"]
            metrics["policy/entropy"] = sums["entropy"] / sums["tokens_run"]
            metrics["kl/old"] = sums["kl_old"] / sums["tokens_run"]
        if "value_loss" in sums:
            metrics["value/loss"] = sums["value_loss"] / self._updates
        self._sums, self._updates = defaultdict(float), 0
        return metrics
