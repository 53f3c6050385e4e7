"""Supervised fine-tuning: the mean negative log-likelihood of the trained tokens."""

import torch
from torch import Tensor

from rlhf.algorithms.supervised import Examples, Supervised
from rlhf.learner.outputs import Outputs
from rlhf.types import Group


class Sft(Supervised):
    def weight_of(self, group: Group) -> int:
        return group.samples[0].action_count

    def loss(self, minibatch: Examples, rows: slice, outputs: Outputs) -> Tensor:
        logprobs, trajectories = outputs.logprobs, minibatch.trajectories[rows]
        if any(trajectory.loss_weights for trajectory in trajectories):
            weights = [
                weight
                for trajectory in trajectories
                for weight in trajectory.loss_weights or [1.0] * trajectory.action_count
            ]
            logprobs = logprobs * logprobs.new_tensor(weights)
        return -logprobs.sum() / minibatch.total

    def figures(self, examples: Examples, outputs: Outputs) -> dict[str, Tensor]:
        of_examples = outputs.split([group.samples[0] for group in examples.groups])
        return {
            "loss": torch.stack([-example.logprobs.mean() for example in of_examples]),
            "entropy": torch.stack([example.entropy.mean() for example in of_examples]),
        }
