"""What the training step asks of whatever supplies its batches."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from rlhf.rollout.scheduler import SavedRollouts
from rlhf.tracking.clock import Clock
from rlhf.types import Batch, Group, PolicyWeights, Prompt


class BatchLoader(Protocol):
    """Supplies each step's groups. All training ranks call each method together, and each gets its own share."""

    def publish(self, weights: PolicyWeights) -> None:
        """Hands over the weights to sample from, until the next are published."""

    def next_batch(self, step: int, clock: Clock) -> Batch:
        """Returns the scored groups or the examples of a step, counted from 1. `clock` is told where the time goes."""

    def state(self) -> SavedRollouts | None:
        """Returns, on the first rank, the rollouts that were in flight when the last weights were published."""

    def close(self) -> None:
        """Abandons the rollouts in flight. This does not communicate."""


class RolloutWorker(BatchLoader, Protocol):
    """Supplies batches by sampling from the policy.

    A step has one *round* of sampling and scoring, and one more for each round of dynamic sampling (algo.refills).
    """

    def held_out(self, sets: Mapping[str, Sequence[Prompt]], steps_done: int) -> dict[str, list[Group]]:
        """Returns the scored groups of each named set, all sampled from the published weights."""
