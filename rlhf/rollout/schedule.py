"""Which groups are in flight, and which of them a step trains on. This is bookkeeping alone, by counts.

With P prompts a step and a staleness of at most K, the prompts of K + 1 steps are in flight. A step takes the P oldest
groups that are done, but only once every group that it leaves behind can still be trained within the bound.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rlhf.types import Sample, Trajectory


class Ticket(NamedTuple):
    """One group. Its first three fields say where a synchronous run would sample it, and give it the same seeds."""

    step: int
    refill: int  # 0 for a prompt in the data's order, and else the round of dynamic sampling that drew it
    slot: int
    prompt: int  # its index in the training set


# By a sample's number in its group: the sample if it has ended, and else its tokens so far. It may be missing.
GroupProgress = Mapping[int, Sample | Trajectory]


@dataclass(frozen=True)
class SavedRollouts:
    """What a checkpoint holds of the groups in flight. It does not depend on the layout."""

    admitted_steps: int
    versions: Mapping[Ticket, int]  # for every group in flight: none of its tokens is of an earlier version
    progress: Mapping[Ticket, GroupProgress]
    logprob_gap: float = 0.0  # at the latest sync, which a step that needs no sync reports


class RolloutSchedule:
    def __init__(self, prompts: int, max_staleness: int, last_step: int, saved: SavedRollouts) -> None:
        """`prompts` is the number of groups that a step trains on."""
        self._prompts, self._max_staleness, self._last_step = prompts, max_staleness, last_step
        self._admitted_steps = saved.admitted_steps
        self._versions = dict(saved.versions)  # no token of the group is of an earlier version than this
        self._done: set[Ticket] = set()

    def steps_to_admit(self, step: int) -> range:
        """The steps whose prompts may start once the engines hold the weights that `step` trains."""
        return range(self._admitted_steps + 1, min(step + self._max_staleness, self._last_step) + 1)

    def admit(self, tickets: Iterable[Ticket], version: int) -> None:
        for ticket in tickets:
            self._versions[ticket] = version
            self._admitted_steps = max(self._admitted_steps, ticket.step)

    def restart_staleness(self, tickets: Iterable[Ticket], version: int) -> None:
        """These groups have no token yet, and the engines now hold `version`, from which their staleness will count."""
        self._versions.update(dict.fromkeys(tickets, version))

    def mark_done(self, tickets: Iterable[Ticket]) -> None:
        self._done.update(tickets)

    def choose(self, step: int, count: int) -> list[Ticket] | None:
        """The `count` groups that complete `step`, in the data's order, or None if the step has to wait."""
        oldest_first = sorted(self._versions, key=lambda ticket: (self._versions[ticket], ticket))
        chosen = set([ticket for ticket in oldest_first if ticket in self._done][:count])
        if len(chosen) < count:
            return None
        left_behind = [ticket for ticket in oldest_first if ticket not in chosen]
        for place, ticket in enumerate(left_behind):
            earliest_step = step + 1 + place // self._prompts
            if earliest_step - 1 - self._versions[ticket] > self._max_staleness:
                return None
        return sorted(chosen)

    def remove(self, tickets: Sequence[Ticket]) -> None:
        for ticket in tickets:
            del self._versions[ticket]
            self._done.remove(ticket)

    def saved(self) -> SavedRollouts:
        """Without the groups' progress, which the replicas hold."""
        return SavedRollouts(self._admitted_steps, dict(self._versions), {})
