"""One replica's groups in flight, which outlive an update."""

from collections.abc import Iterable
from dataclasses import replace

from rlhf.rollout.admission import Assignment
from rlhf.rollout.collect import RolloutSettings, group_in_slot
from rlhf.rollout.driver import EngineHost, EpisodeDriver
from rlhf.rollout.schedule import GroupProgress, Ticket
from rlhf.seeds import derive_seed
from rlhf.types import Group, Prompt, Sample, Trajectory, trajectories_of


class InFlight:
    """All the ranks of the replica make the same calls, and hold the same groups."""

    def __init__(self, host: EngineHost, settings: RolloutSettings, replica_number: int) -> None:
        self._host, self._settings, self._replica_number = host, settings, replica_number
        self.driver = EpisodeDriver(host, settings.episodes)
        self._prompts: dict[Ticket, Prompt] = {}
        self._ended: dict[Ticket, dict[int, Sample]] = {}
        self._unfinished: set[Ticket] = set()  # until `step_episodes_across_replica` has reported them
        self._have_tokens: set[Ticket] = set()

    @property
    def has_unfinished_groups(self) -> bool:
        return bool(self._unfinished)

    def start(self, assignments: Iterable[Assignment]) -> None:
        for ticket, prompt, draw_seed, progress in assignments:
            self._prompts[ticket], self._ended[ticket] = prompt, {}
            self._unfinished.add(ticket)
            if progress:
                self._have_tokens.add(ticket)
            for number in range(self._settings.samples):
                so_far = _with_images(progress.get(number), prompt)
                if isinstance(so_far, Sample):
                    self._ended[ticket][number] = so_far
                    continue
                seed = derive_seed(draw_seed, ticket.slot, number)
                request = self._settings.request(prompt, seed, priority=ticket.step)
                self.driver.start((*ticket, number), prompt, request, so_far)

    def step_episodes_across_replica(self) -> dict[Ticket, int]:
        """Returns the groups that have become whole, each with the number of tokens that training on it takes."""
        for (*fields, number), sample in self.driver.step_episodes_across_replica().items():
            self._ended[Ticket(*fields)][number] = sample
        whole = [ticket for ticket in self._unfinished if len(self._ended[ticket]) == self._settings.samples]
        self._unfinished.difference_update(whole)
        return {ticket: self._tokens_of(ticket) for ticket in sorted(whole)}

    def step_engine(self) -> None:
        self._have_tokens.update(Ticket(*key[:-1]) for key in self.driver.step_engine())

    def pause(self) -> None:
        self._have_tokens.update(Ticket(*key[:-1]) for key in self.driver.pause())

    def without_tokens(self) -> list[Ticket]:
        """The engine must be paused."""
        return sorted(self._unfinished - self._have_tokens)

    def take(self, ticket: Ticket, slot: int) -> Group:
        """Removes a whole group, and gives it a slot in the step that trains on it."""
        ended = self._ended.pop(ticket)
        self._have_tokens.discard(ticket)
        samples = [ended[number] for number in sorted(ended)]
        return group_in_slot(self._prompts.pop(ticket), samples, slot, self._replica_number)

    def progress(self) -> dict[Ticket, GroupProgress]:
        """The engine must be paused.

        An environment cannot be saved. So an episode that is under way is left out, as is one whose environment the
        rewards are still to read.
        """
        progress: dict[Ticket, dict[int, Sample | Trajectory]] = {
            ticket: {number: sample for number, sample in own.items() if sample.environment is None}
            for ticket, own in self._ended.items()
        }
        if self._settings.episodes is None:
            for ((*fields, number), _), trajectory in self.driver.paused_tokens.items():
                progress[Ticket(*fields)][number] = trajectory
        return {**progress}

    def _tokens_of(self, ticket: Ticket) -> int:
        responses = (len(each.response_ids) for each in trajectories_of(self._ended[ticket].values()))
        return len(self._prompts[ticket].ids) + sum(responses)


def _with_images(saved: Sample | Trajectory | None, prompt: Prompt) -> Sample | Trajectory | None:
    """A checkpoint does not hold them, since their files may move."""
    if isinstance(saved, Sample):
        return replace(saved, trajectory=replace(saved.trajectory, images=prompt.images))
    return replace(saved, images=prompt.images) if saved else None
