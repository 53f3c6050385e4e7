"""Direct preference optimization (Rafailov et al. 2023), and IPO (Azar et al. 2023)."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from rlhf.algorithms.supervised import Examples, Supervised
from rlhf.config.schema import AlgoConfig
from rlhf.distributed.ranks import Ranks
from rlhf.learner.outputs import LogprobModel, Outputs
from rlhf.learner.packing import sent_to
from rlhf.types import Group


class Dpo(Supervised):
    def __init__(self, algo: AlgoConfig, reference: LogprobModel, ranks: Ranks) -> None:
        super().__init__(ranks)
        self._beta, self._is_ipo, self._reference = algo.beta, algo.loss == "ipo", reference

    def scored_across_ranks(self, examples: Examples) -> Examples:
        samples = [sample for pair in examples.groups for sample in pair.samples]
        # In the policy's own micro-batches, so that the two round alike and the first loss is exactly log 2.
        outputs = Outputs.joined(self._reference.forward(examples.trajectories, 1.0)).split(samples)
        logprobs = {sample.index: own.logprobs.sum().item() for sample, own in zip(samples, outputs, strict=True)}
        return replace(examples, reference_logprobs=logprobs)

    def loss(self, minibatch: Examples, rows: slice, outputs: Outputs) -> Tensor:
        return self._figures(minibatch, minibatch.groups_in(rows), outputs)["loss"].sum() / minibatch.total

    def figures(self, examples: Examples, outputs: Outputs) -> dict[str, Tensor]:
        return self._figures(examples, examples.groups, outputs)

    def _figures(self, examples: Examples, pairs: Sequence[Group], outputs: Outputs) -> dict[str, Tensor]:
        samples, device = [sample for pair in pairs for sample in pair.samples], outputs.logprobs.device
        lengths = [sample.action_count for sample in samples]
        logprobs = torch.stack([own.sum() for own in outputs.logprobs.split(lengths)])
        reference = sent_to(device, torch.tensor([examples.reference_logprobs[sample.index] for sample in samples]))
        log_ratios = logprobs - reference
        chosen, rejected = self._beta * log_ratios.view(-1, 2).T  # the implicit rewards
        if self._is_ipo:  # over each reply's mean, as the paper's authors and TRL have it
            means = (log_ratios / sent_to(device, torch.tensor(lengths))).view(-1, 2)
            loss = (means[:, 0] - means[:, 1] - 1 / (2 * self._beta)) ** 2
        else:
            loss = -logsigmoid(chosen - rejected)
        return {
            "loss": loss,
            "accuracy": (chosen > rejected).float(),
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
