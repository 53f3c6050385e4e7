"""What a forward pass gives for each action, and what a loss is given."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rlhf.types import Sample, Trajectory, trajectories_of


class Outputs(NamedTuple):
    """A model's outputs at each action, trajectory after trajectory. A part that the model lacks is all zeros."""

    logprobs: Tensor  # of each action, at the sampling temperature
    entropy: Tensor
    raw_logprobs: Tensor  # at temperature 1
    values: Tensor  # of the scalar head, which a critic or a reward model has
    teacher_kl: Tensor  # from the policy to a teacher, over the whole vocabulary
    rerouted: Tensor  # the share of the routers that would not have chosen the sampler's experts
    top_logprobs: Tensor  # (actions, k): of the sampler's k likeliest tokens, where k is 0 unless it recorded them

    @staticmethod
    def joined(parts: "Sequence[Outputs]") -> "Outputs":
        if not parts:
            return Outputs(*torch.empty(len(Outputs._fields), 0))
        return Outputs(*(torch.cat(field) for field in zip(*parts, strict=True)))

    def split(self, owners: Sequence[Trajectory | Sample]) -> "list[Outputs]":
        """Returns the outputs of each trajectory or sample, in host memory."""
        lengths = [owner.action_count for owner in owners]
        return [Outputs(*fields) for fields in zip(*(field.cpu().split(lengths) for field in self), strict=True)]


# Takes a micro-batch's slice of the trajectories, and its outputs. Returns its share of the loss over all ranks.
Loss = Callable[[slice, Outputs], Tensor]


class LogprobModel(Protocol):
    """A model that can be run without gradients. All training ranks call `forward` together."""

    def forward(self, trajectories: Sequence[Trajectory], temperature: float) -> list[Outputs]:
        """Returns the outputs for each trajectory, in host memory."""


def forward_samples(model: LogprobModel, samples: Sequence[Sample], temperature: float) -> list[Outputs]:
    """Returns the outputs for each sample, over all of its trajectories. All training ranks call this together."""
    return Outputs.joined(model.forward(trajectories_of(samples), temperature)).split(samples)
