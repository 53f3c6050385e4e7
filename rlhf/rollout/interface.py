"""What a source of training data offers to the loop."""

from typing import Protocol

from rlhf.rollout.schedule import SavedRollouts
from rlhf.track.clock import Clock
from rlhf.types import Batch, Group, PolicyWeights


class Source(Protocol):
    """All training ranks call each method together, and each gets its own share.

    A *draw* is one round of sampling and scoring. A step has one, and one more for each round of algo.refills.
    """

    def publish(self, weights: PolicyWeights) -> None:
        """From now on, sample from these weights."""

    def next_batch(self, step: int, clock: Clock) -> Batch:
        """The scored groups or the examples of a step, counted from 1. `clock` is told where the time goes."""

    def state(self) -> SavedRollouts | None:
        """On the first rank, what a checkpoint of the last published step must hold of the rollouts in flight."""

    def close(self) -> None:
        """Abandon the rollouts in flight. This does not communicate."""


class SamplingSource(Source, Protocol):
    def held_out(self, steps_done: int) -> dict[str, list[Group]]:
        """The scored groups of each named set of data.eval, all sampled from the published weights."""
