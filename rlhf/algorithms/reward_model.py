"""A reward model, by the Bradley-Terry loss on pairs, with the margin of Llama 2 (Touvron et al. 2023)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from rlhf.algorithms.supervised import Examples, Supervised
from rlhf.learner.outputs import Outputs
from rlhf.learner.packing import sent_to
from rlhf.types import Group


class BradleyTerry(Supervised):
    def loss(self, minibatch: Examples, rows: slice, outputs: Outputs) -> Tensor:
        return _figures(minibatch.groups_in(rows), outputs)["loss"].sum() / minibatch.total

    def figures(self, examples: Examples, outputs: Outputs) -> dict[str, Tensor]:
        return _figures(examples.groups, outputs)


def _figures(pairs: Sequence[Group], outputs: Outputs) -> dict[str, Tensor]:
    """A text's one value is its reward."""
    chosen, rejected = outputs.values.view(-1, 2).T
    margins = sent_to(chosen.device, torch.tensor([pair.prompt.columns["margin"] for pair in pairs]))
    return {
        "loss": -logsigmoid(chosen - rejected - margins),
        "accuracy": (chosen > rejected).float(),
        "chosen_reward": chosen,
        "rejected_reward": rejected,
    }
