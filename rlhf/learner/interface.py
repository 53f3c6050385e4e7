"""What a model in training offers."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from rlhf.types import PolicyWeights, Sample, Trajectory, trajectories_of

Role = Literal["policy", "critic"]
Target = Role | Literal["value_head"]  # what an update changes. A value head is a part of the policy's learner.


class Outputs(NamedTuple):
    """Each has the shape (actions,), trajectory after trajectory. A part that the network lacks is all zeros."""

    logprobs: Tensor  # of each action, at the sampling temperature
    entropy: Tensor
    raw_logprobs: Tensor  # at temperature 1
    values: Tensor
    teacher_kl: Tensor  # from the policy to a teacher, over the whole vocabulary
    rerouted: Tensor  # the share of the routers that would not have chosen the sampler's experts

    @staticmethod
    def joined(parts: "Sequence[Outputs]") -> "Outputs":
        if not parts:
            return Outputs(*torch.empty(len(Outputs._fields), 0))
        return Outputs(*(torch.cat(field) for field in zip(*parts, strict=True)))

    def split(self, owners: Sequence[Trajectory | Sample]) -> "list[Outputs]":
        """The outputs of each trajectory or sample, in host memory."""
        lengths = [owner.action_count for owner in owners]
        return [Outputs(*fields) for fields in zip(*(field.cpu().split(lengths) for field in self), strict=True)]


# Takes a micro-batch's slice of the trajectories, and its outputs. Returns its share of the loss over all ranks.
Loss = Callable[[slice, Outputs], Tensor]


class Update(NamedTuple):
    """What one step of the optimizer did."""

    role: Target
    grad_norm: float  # before clipping. If it is not finite, the update was skipped.
    lr: float


class Scorer(Protocol):
    """A model that can be run without gradients. All training ranks call `score` together."""

    def score(self, trajectories: Sequence[Trajectory], temperature: float) -> list[Outputs]:
        """The outputs for each trajectory, in host memory."""


def score_samples(scorer: Scorer, samples: Sequence[Sample], temperature: float) -> list[Outputs]:
    """The outputs for each sample, over all of its trajectories. All training ranks call this together."""
    return Outputs.joined(scorer.score(trajectories_of(samples), temperature)).split(samples)


class Learner(Scorer, Protocol):
    """A model with its optimizer. All training ranks call each method together, each with its own trajectories."""

    def forward_backward(self, trajectories: Sequence[Trajectory], loss: Loss) -> Outputs:
        """Adds up the gradient of `loss`, a micro-batch at a time. Returns the outputs, detached and on the device."""

    def step(self, update: int) -> Update:
        """Applies the gradient. `update` counts from 0 over the whole run, and sets the learning rate."""

    def step_value_head(self, update: int) -> Update:
        """Like `step`, but leaves the model under the value head as it is."""

    def check_finite(self, step: int) -> None:
        """Raises if the updates of `step` have left a weight that is not finite."""

    def weights(self, version: int | None) -> PolicyWeights:
        """The model as it is now, for an engine to load."""
