"""What a training method offers to the loop."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from rlhf.learner.outputs import Outputs
from rlhf.rollout.records import Record
from rlhf.types import Batch, Metrics, Target, Trajectory


class Minibatch(Protocol):
    """A minibatch: this rank's share of one update. It is frozen, and an algorithm adds whatever its loss needs."""

    @property
    def role(self) -> Target:
        """What it updates."""

    @property
    def update(self) -> int:
        """Counted from 0 over the whole run."""

    @property
    def trajectories(self) -> Sequence[Trajectory]: ...


M = TypeVar("M", bound=Minibatch)


class StepReport(NamedTuple):
    metrics: Metrics  # the same on every rank
    records: dict[int, Record]  # of this rank's samples or examples, by their places in the step


class Algorithm(Protocol[M]):
    """A training method, which turns a batch into minibatches and gives their loss.

    All training ranks call each method together, but for `loss`, which must not communicate.
    """

    def prepare(self, batch: Batch) -> Sequence[M]:
        """Works out all that the loss needs, before any weight moves. Returns the step's updates, in order."""

    def loss(self, minibatch: M, rows: slice, outputs: Outputs) -> Tensor:
        """The share of `minibatch.trajectories[rows]` in the loss of the whole minibatch, over all ranks."""

    def check_before_update(self, minibatch: M, outputs: Outputs) -> None:
        """Raises if the gradient must not be applied."""

    def finish_step(self) -> StepReport: ...

    def state(self) -> dict[str, float]:
        """What a checkpoint must hold for `load_state`."""

    def load_state(self, state: dict[str, float]) -> None: ...
