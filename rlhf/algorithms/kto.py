"""KTO (Ethayarajh et al. 2024), which learns from single replies that are labelled desirable or not."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rlhf.algorithms.supervised import Examples, Supervised
from rlhf.config.schema import AlgoConfig
from rlhf.distributed.ranks import Ranks
from rlhf.learner.outputs import LogprobModel, Outputs, forward_samples
from rlhf.learner.packing import sent_to
from rlhf.types import Group, Trajectory, samples_of


def kto(log_ratios: Tensor, is_desirable: Tensor, kl: float, algo: AlgoConfig) -> Tensor:
    """The paper's equation 8, in which `kl` is the reference point."""
    margins = algo.beta * (log_ratios - kl)
    desirable, undesirable = algo.kto_weights
    return torch.where(is_desirable, desirable * (1 - margins.sigmoid()), undesirable * (1 - (-margins).sigmoid()))


class Kto(Supervised):
    def __init__(
        self, algo: AlgoConfig, policy: LogprobModel, reference: LogprobModel, max_length: int, ranks: Ranks
    ) -> None:
        """`max_length` is the most tokens that an example may have."""
        super().__init__(ranks)
        self._algo, self._policy, self._reference, self._max_length = algo, policy, reference, max_length

    def scored_across_ranks(self, examples: Examples) -> Examples:
        samples = samples_of(examples.groups)
        outputs = forward_samples(self._reference, samples, 1.0)
        logprobs = {sample.index: own.logprobs for sample, own in zip(samples, outputs, strict=True)}
        return replace(examples, reference_logprobs=logprobs, kl=self._kl_across_ranks(examples))

    def _kl_across_ranks(self, examples: Examples) -> float:
        """Estimates the KL to the reference, as the paper does, on each prompt with the reply of the row before it."""
        own = {sample.index: sample.trajectory for sample in samples_of(examples.groups)}
        ranks = self._ranks
        count = int(ranks.all_reduce_sums({"rows": len(own)})["rows"])
        if count < 2:
            return 0.0
        outgoing: list[dict[int, Trajectory]] = [{} for _ in range(ranks.size)]
        for index, trajectory in own.items():  # each row goes to the rank that scores its prompt, and to the next row's
            outgoing[index % ranks.size][index] = outgoing[(index + 1) % count % ranks.size][index] = trajectory
        rows = {index: row for of_rank in ranks.all_to_all(outgoing) for index, row in of_rank.items()}
        mismatched = []
        for index in range(ranks.rank, count, ranks.size):
            reply, room = rows[(index - 1) % count], self._max_length - len(rows[index].prompt_ids)
            ids, mask = reply.response_ids[:room], reply.action_mask[:room]
            mismatched.append(replace(rows[index], response_ids=ids, action_mask=mask))
        policy, reference = (
            Outputs.joined(model.forward(mismatched, 1.0)) for model in (self._policy, self._reference)
        )
        total = self._ranks.all_reduce_sums({"kl": (policy.logprobs - reference.logprobs).sum().item()})["kl"]
        return max(total / count, 0.0)

    def loss(self, minibatch: Examples, rows: slice, outputs: Outputs) -> Tensor:
        return self._figures(minibatch, minibatch.groups_in(rows), outputs)["loss"].sum() / minibatch.total

    def figures(self, examples: Examples, outputs: Outputs) -> dict[str, Tensor]:
        return self._figures(examples, examples.groups, outputs)

    def _figures(self, examples: Examples, groups: Sequence[Group], outputs: Outputs) -> dict[str, Tensor]:
        samples, device = samples_of(groups), outputs.logprobs.device
        reference = sent_to(device, torch.cat([examples.reference_logprobs[sample.index] for sample in samples]))
        of_replies = (outputs.logprobs - reference).split([sample.action_count for sample in samples])
        log_ratios = torch.stack([own.sum() for own in of_replies])
        is_desirable = sent_to(device, torch.tensor([group.prompt.columns["label"] for group in groups]))
        return {
            "loss": kto(log_ratios, is_desirable, examples.kl, self._algo),
            "accuracy": torch.where(is_desirable, log_ratios > examples.kl, log_ratios < examples.kl).float(),
            "kl": torch.full_like(log_ratios, examples.kl),
        }
