"""Splitting a step's samples into minibatches, and balancing each minibatch's tokens over the ranks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from rlhf.config.schema import Config
from rlhf.distributed.balance import rebalance_across_ranks
from rlhf.distributed.ranks import Ranks
from rlhf.types import Group, trajectories_of
from rlhf.utils.seeds import permutation

T = TypeVar("T")


@dataclass(frozen=True)
class Minibatches:
    """The minibatches of one step, which are the same on any number of ranks."""

    config: Config
    step: int

    def sample_indices(self, epoch: int) -> list[list[int]]:
        """Returns the samples of each minibatch. Groups are shuffled whole, so that their prompts stay shared."""
        rollout = self.config.rollout
        shuffled = permutation(rollout.prompts, self.config.seed, "minibatches", self.step, epoch)
        order = [group * rollout.samples + number for group in shuffled for number in range(rollout.samples)]
        return [part.tolist() for part in torch.tensor(order).tensor_split(self.config.train.minibatches)]

    def balance_across_ranks(
        self, items: Sequence[T], groups: Sequence[Group], skipped: Collection[int], ranks: Ranks
    ) -> list[T]:
        """Moves `items`, one for each group, so that the ranks have like numbers of tokens in each minibatch.

        The samples with the `skipped` indices will not be run, and so cost nothing.
        """
        minibatch_of = {index: number for number, part in enumerate(self.sample_indices(epoch=0)) for index in part}
        first_indices = [group.samples[0].index for group in groups]
        tokens = [_tokens_to_run(group, skipped) for group in groups]
        minibatches = [minibatch_of[index] for index in first_indices]
        own = rebalance_across_ranks(list(zip(first_indices, items, strict=True)), tokens, minibatches, ranks)
        return [item for _, item in sorted(own, key=lambda pair: pair[0])]


def _tokens_to_run(group: Group, skipped: Collection[int]) -> int:
    trajectories = trajectories_of(sample for sample in group.samples if sample.index not in skipped)
    responses = sum(len(trajectory.response_ids) for trajectory in trajectories)
    return len(group.prompt.ids) + responses if responses else 0
