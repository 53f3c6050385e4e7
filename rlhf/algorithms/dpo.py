"""The losses on preference pairs: DPO and those that follow it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from rlhf.algorithms.supervised import Examples, Supervised
from rlhf.algorithms.user_functions import UserPairLoss
from rlhf.config.schema import AlgoConfig
from rlhf.distributed.ranks import Ranks
from rlhf.learner.outputs import LogprobModel, Outputs
from rlhf.learner.packing import sent_to
from rlhf.types import Group, samples_of

_NEARLY_CERTAIN = -1e-7  # a log-probability whose odds are still finite


class Replies(NamedTuple):
    """The chosen or the rejected replies of some pairs. Each tensor has the shape (pairs,)."""

    logprob: Tensor  # summed over the reply's tokens
    log_ratio: Tensor  # to the reference
    tokens: Tensor

    @property
    def mean_logprob(self) -> Tensor:
        return self.logprob / self.tokens


def sigmoid(chosen: Replies, rejected: Replies, algo: AlgoConfig) -> Tensor:
    """DPO (Rafailov et al. 2023)."""
    return -logsigmoid(algo.beta * (chosen.log_ratio - rejected.log_ratio))


def ipo(chosen: Replies, rejected: Replies, algo: AlgoConfig) -> Tensor:
    """IPO (Azar et al. 2023), over each reply's mean, as the paper's authors and TRL have it."""
    return (chosen.log_ratio / chosen.tokens - rejected.log_ratio / rejected.tokens - 1 / (2 * algo.beta)) ** 2


def simpo(chosen: Replies, rejected: Replies, algo: AlgoConfig) -> Tensor:
    """SimPO (Meng et al. 2024)."""
    return -logsigmoid(algo.beta * (chosen.mean_logprob - rejected.mean_logprob) - algo.simpo_margin)


def orpo(chosen: Replies, rejected: Replies, algo: AlgoConfig) -> Tensor:
    """ORPO (Hong et al. 2024): the chosen reply's negative log-likelihood, and a term on the ratio of the odds."""
    log_odds_ratio = _log_odds(chosen.mean_logprob) - _log_odds(rejected.mean_logprob)
    return -chosen.mean_logprob - algo.beta * logsigmoid(log_odds_ratio)


def _log_odds(logprob: Tensor) -> Tensor:
    return logprob - torch.log(-torch.expm1(logprob.clamp(max=_NEARLY_CERTAIN)))


PAIR_LOSSES: dict[str, Callable[[Replies, Replies, AlgoConfig], Tensor]] = {
    "sigmoid": sigmoid,
    "ipo": ipo,
    "simpo": simpo,
    "orpo": orpo,
}


class Dpo(Supervised):
    def __init__(self, algo: AlgoConfig, reference: LogprobModel | None, ranks: Ranks) -> None:
        super().__init__(ranks)
        self._algo, self._reference = algo, reference
        self._loss = PAIR_LOSSES.get(algo.loss) or UserPairLoss(algo.loss)

    def scored_across_ranks(self, examples: Examples) -> Examples:
        if self._reference is None:
            return examples
        samples = samples_of(examples.groups)
        # In the policy's own micro-batches, so that the two round alike and the first loss is exactly log 2.
        outputs = Outputs.joined(self._reference.forward(examples.trajectories, 1.0)).split(samples)
        logprobs = {sample.index: own.logprobs for sample, own in zip(samples, outputs, strict=True)}
        return replace(examples, reference_logprobs=logprobs)

    def loss(self, minibatch: Examples, rows: slice, outputs: Outputs) -> Tensor:
        return self._figures(minibatch, minibatch.groups_in(rows), outputs)["loss"].sum() / minibatch.total

    def figures(self, examples: Examples, outputs: Outputs) -> dict[str, Tensor]:
        return self._figures(examples, examples.groups, outputs)

    def _figures(self, examples: Examples, pairs: Sequence[Group], outputs: Outputs) -> dict[str, Tensor]:
        samples, device = samples_of(pairs), outputs.logprobs.device
        lengths = [sample.action_count for sample in samples]
        reference = torch.zeros_like(outputs.logprobs)
        if self._reference:
            reference = sent_to(device, torch.cat([examples.reference_logprobs[sample.index] for sample in samples]))
        logprobs, of_reference = (
            torch.stack([own.sum() for own in of_actions.split(lengths)])
            for of_actions in (outputs.logprobs, reference)
        )
        replies = Replies(logprobs, logprobs - of_reference, sent_to(device, torch.tensor(lengths)))
        chosen, rejected = (Replies(*(field[side::2] for field in replies)) for side in (0, 1))
        if isinstance(self._loss, UserPairLoss):
            by_name = {
                "{}_logprobs": outputs.logprobs,
                "reference_{}_logprobs": reference,
                "{}_entropy": outputs.entropy,
            }
            loss = self._users_loss(self._loss, pairs, {name: own.split(lengths) for name, own in by_name.items()})
        else:
            loss = self._loss(chosen, rejected, self._algo)
        rewards = self._algo.beta * (
            replies.log_ratio if self._reference else replies.mean_logprob
        )  # the implicit ones
        return {
            "loss": loss,
            "accuracy": (rewards[::2] > rewards[1::2]).float(),
            "chosen_reward": rewards[::2],
            "rejected_reward": rewards[1::2],
        }

    def _users_loss(self, loss: UserPairLoss, pairs: Sequence[Group], by_name: dict[str, Sequence[Tensor]]) -> Tensor:
        """`by_name` has a tensor for each reply, under a name with a place for "chosen" or "rejected"."""
        losses = []
        for number, pair in enumerate(pairs):
            known: dict[str, object] = {"beta": self._algo.beta, "row": pair.prompt.columns.get("row")}
            for name, tensors in by_name.items():
                known[name.format("chosen")], known[name.format("rejected")] = tensors[2 * number : 2 * number + 2]
            losses.append(loss(known))
        return torch.stack(losses)
