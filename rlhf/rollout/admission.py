"""Turning a draw into the groups that are to start, and dealing them to the replicas."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rlhf.rollout.schedule import GroupProgress, RolloutSchedule, SavedRollouts, Ticket
from rlhf.rollout.task import Task, draw_seed
from rlhf.types import Prompt


class Assignment(NamedTuple):
    """A group for a replica to sample."""

    ticket: Ticket
    prompt: Prompt
    seed: int  # of its draw
    progress: GroupProgress  # empty, unless it comes from a checkpoint


class Admissions:
    """Keeps the schedule full. Only the first training rank uses it."""

    def __init__(self, task: Task, replica_count: int, saved: SavedRollouts) -> None:
        config = task.config
        self.schedule = RolloutSchedule(config.rollout.prompts, config.rollout.max_staleness, config.train.steps, saved)
        self._task, self._replica_count = task, replica_count
        # The checkpoint's groups, until the first draw starts them again.
        self.resumed: Mapping[Ticket, GroupProgress] = {each: saved.progress.get(each, {}) for each in saved.versions}

    def replica_of(self, ticket: Ticket) -> int:
        """The groups are dealt in turn, so that a resumed run deals them alike."""
        return (ticket.step * self._task.config.rollout.prompts + ticket.slot) % self._replica_count

    def admit(self, step: int, refill: int, slots: Sequence[int]) -> list[list[Assignment]]:
        """For each replica, the groups to start for this draw. The engines must hold the weights that `step` trains."""
        tickets = []
        for source_step in [step] if refill else self.schedule.steps_to_admit(step):
            indices = self._task.prompt_indices(source_step, refill, len(slots))
            tickets += [Ticket(source_step, refill, slot, index) for slot, index in zip(slots, indices, strict=True)]
        self.schedule.admit(tickets, version=step - 1)

        resumed, self.resumed = self.resumed, {}
        self.schedule.restart_staleness(
            [ticket for ticket, progress in resumed.items() if not progress], version=step - 1
        )
        by_replica: list[list[Assignment]] = [[] for _ in range(self._replica_count)]
        for ticket in [*resumed, *tickets]:
            prompt, seed = self._task.train[ticket.prompt], draw_seed(self._task.config, ticket.step, ticket.refill)
            by_replica[self.replica_of(ticket)].append(Assignment(ticket, prompt, seed, resumed.get(ticket, {})))
        return by_replica
