"""InFlight: the groups that one replica of the engine is sampling. Every kind of rollout generates through it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from rlhf.distributed.balance import balanced_ranks
from rlhf.distributed.ranks import Ranks
from rlhf.rollout.driver import EngineHost, EpisodeDriver
from rlhf.rollout.sampling import RolloutSettings, sample_seeds
from rlhf.rollout.scheduler import Assignment, GroupId, GroupProgress
from rlhf.types import Group, Prompt, Request, Sample, Trajectory

EndedGroups = Iterator[tuple[GroupId, Group]]


class InFlight:
    """Holds a replica's groups from their start until a step takes them. They may outlive an update.

    All the ranks of the replica make the same calls, and hold the same groups.
    """

    def __init__(self, host: EngineHost, settings: RolloutSettings, rank: int = 0) -> None:
        """`rank` counts among all the ranks that generate."""
        self._host, self._settings = host, settings
        self.replica, self.replica_number = host.replica, rank // host.replica.size
        self.driver = EpisodeDriver(host, settings.episodes)
        self._prompts: dict[GroupId, Prompt] = {}
        self._ended: dict[GroupId, dict[int, Sample]] = {}
        self._unfinished: set[GroupId] = set()  # until `ended_groups_across_replica` has reported them
        self._have_tokens: set[GroupId] = set()

    @property
    def has_unfinished_groups(self) -> bool:
        return bool(self._unfinished)

    def start(self, assignments: Iterable[Assignment]) -> None:
        sampling, logprobs = self._settings.sampling, self._settings.logprobs
        for group_id, prompt, seeds, progress in assignments:
            self._prompts[group_id], self._ended[group_id] = prompt, {}
            self._unfinished.add(group_id)
            if progress:
                self._have_tokens.add(group_id)
            for number, seed in enumerate(seeds):
                so_far = _with_images(progress.get(number), prompt)
                if isinstance(so_far, Sample):
                    self._ended[group_id][number] = so_far
                else:
                    request = Request(prompt.ids, sampling, seed, logprobs, group_id.step, prompt.images)
                    self.driver.start((*group_id, number), prompt, request, so_far)

    def step_engine(self) -> None:
        self._have_tokens.update(GroupId(*key[:-1]) for key in self.driver.step_engine())

    def ended_groups_across_replica(self) -> EndedGroups:
        """Lets the episodes go on, and yields each group whose last sample has ended since the last call."""
        for (*fields, number), sample in self.driver.step_episodes_across_replica().items():
            self._ended[GroupId(*fields)][number] = sample
        whole = [group_id for group_id in self._unfinished if len(self._ended[group_id]) == self._settings.samples]
        self._unfinished.difference_update(whole)
        for group_id in sorted(whole):
            ended = self._ended[group_id]
            samples = [replace(ended[number], replica=self.replica_number) for number in sorted(ended)]
            yield group_id, Group(self._prompts[group_id], samples).at_index(group_id.group_index)

    def advance_across_replica(self, tokens: int) -> EndedGroups:
        """Generates this many tokens of each running sample, and yields the groups as they end."""
        yield from self.ended_groups_across_replica()
        for _ in range(tokens):
            self.step_engine()
            yield from self.ended_groups_across_replica()

    def finish_across_replica(self, extra_groups: int = 0) -> EndedGroups:
        """Yields the groups as they end, until all but `extra_groups` have. Of a tie it takes the lowest ids."""
        wanted = len(self._unfinished) - extra_groups
        while True:
            self._settings.stop.check_across_ranks(self.replica)
            ended = list(self.ended_groups_across_replica())[:wanted]
            yield from ended
            wanted -= len(ended)
            if wanted <= 0:
                return
            if self.driver.is_idle:
                self.driver.wait_for_an_environment()
            else:
                self.step_engine()

    def pause(self) -> None:
        """Empties the engine for an update. The unfinished samples keep their tokens, and go on from them."""
        self._have_tokens.update(GroupId(*key[:-1]) for key in self.driver.pause())

    def without_tokens(self) -> list[GroupId]:
        """Returns the groups of which nothing has been sampled yet. The engine must be paused."""
        return sorted(self._unfinished - self._have_tokens)

    def release(self, group_ids: Iterable[GroupId]) -> None:
        """Forgets those of these groups that it holds, since a step has taken them."""
        for group_id in group_ids:
            self._prompts.pop(group_id, None)
            self._ended.pop(group_id, None)
            self._have_tokens.discard(group_id)

    def progress(self) -> dict[GroupId, GroupProgress]:
        """Returns what a checkpoint holds of each group. The engine must be paused.

        An environment cannot be saved. So an episode that is under way is left out, as is one whose environment the
        rewards are still to read, and one with images.
        """
        progress: dict[GroupId, dict[int, Sample | Trajectory]] = {
            group_id: {number: sample for number, sample in ended.items() if _can_be_saved(sample)}
            for group_id, ended in self._ended.items()
        }
        for ((*fields, number), _), trajectory in self.driver.paused_tokens.items():
            prompt = self._prompts.get(GroupId(*fields))  # an agent may have ended without waiting for its reply
            if prompt and prompt.dataset not in self._settings.episodes:
                progress[GroupId(*fields)][number] = trajectory
        return {**progress}


def sample_groups_across_replica(
    host: EngineHost, prompts: Mapping[int, Prompt], settings: RolloutSettings, seed: int
) -> dict[int, Group]:
    """Samples a whole group for each prompt, outside any schedule. The keys are the groups' indices."""
    in_flight = InFlight(host, settings)
    try:
        in_flight.start(
            Assignment(GroupId(0, 0, index, 0), prompt, sample_seeds(seed, index, settings.samples), {})
            for index, prompt in prompts.items()
        )
        groups = {group_id.group_index: group for group_id, group in in_flight.finish_across_replica()}
    finally:
        in_flight.driver.cancel()
        host.engine.abort()
    return {index: groups[index] for index in prompts}


def sample_held_out_across_ranks(
    host: EngineHost, prompts: Sequence[Prompt], settings: RolloutSettings, seed: int, ranks: Ranks
) -> list[Group]:
    """Shares a held-out set among the replicas, and returns this rank's groups."""
    costs = [len(prompt.ids) + settings.samples * settings.sampling.max_tokens for prompt in prompts]
    owners, size = balanced_ranks(costs, ranks.size), host.replica.size
    of_replica = {index: prompts[index] for index, owner in enumerate(owners) if owner // size == ranks.rank // size}
    groups = sample_groups_across_replica(host, of_replica, settings, seed)
    return [group for index, group in groups.items() if owners[index] == ranks.rank]


def _can_be_saved(sample: Sample) -> bool:
    shows_images = sample.has_episode and any(trajectory.images for trajectory in sample.trajectories)
    return sample.environment is None and not shows_images


def _with_images(saved: Sample | Trajectory | None, prompt: Prompt) -> Sample | Trajectory | None:
    """Gives a resumed sample its prompt's images. A checkpoint does not hold them, since their files may move."""
    if isinstance(saved, Sample):
        return (
            saved if saved.has_episode else replace(saved, trajectory=replace(saved.trajectory, images=prompt.images))
        )
    return replace(saved, images=prompt.images) if saved else None
