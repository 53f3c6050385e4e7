"""An algorithm of your own: advantages by rank, and a smooth gate in place of PPO's clip.

rlhf grpo configs/grpo_addition.yaml algo.advantage=examples/new_algorithm.py:by_rank \\
    algo.loss=examples/new_algorithm.py:gated
"""

import torch
from torch import Tensor


def by_rank(rewards: Tensor) -> Tensor:
    """From one group's rewards: the share of the group that each sample beats, less the share that beats it."""
    return torch.sign(rewards[:, None] - rewards[None, :]).mean(1)


def gated(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor) -> Tensor:
    """From one sample's actions: a loss for each. The gradient fades as the ratio leaves 1."""
    return -4 * torch.sigmoid((logprobs - old_logprobs).exp() - 1) * advantages
