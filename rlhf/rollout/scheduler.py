"""The scheduler: which groups are in flight, and which of them a step trains on. This is bookkeeping alone, by counts.

With P prompts a step and a staleness of at most K, the prompts of K + 1 steps are in flight. A step takes the P oldest
groups that are done, but only once every group that it leaves behind can still be trained within the bound.
A synchronous run is the case K = 0, in which a step leaves nothing behind.

A schedule that works ahead also waits until the next step's groups are done, so that their rewards run during training.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rlhf.distributed.balance import balanced_ranks
from rlhf.rollout.prompt_sampler import PromptSampler
from rlhf.rollout.sampling import round_seed, sample_seeds
from rlhf.types import Prompt, Sample, Trajectory


class GroupId(NamedTuple):
    """Names a group by where a synchronous run would sample it, from which its seeds follow."""

    step: int
    round: int  # 0 for a prompt in the data's order, and else the round of dynamic sampling that chose it
    group_index: int  # its place among that step's groups. The extra prompts come after rollout.prompts.
    prompt_index: int  # in the training set

    def dealt_to(self, receivers: int, groups_per_step: int) -> int:
        """Deals the groups out in turn, so that a resumed run deals them alike."""
        return (self.step * groups_per_step + self.group_index) % receivers


# By a sample's number in its group: the sample if it has ended, and else its tokens so far. It may be missing.
GroupProgress = Mapping[int, Sample | Trajectory]


@dataclass(frozen=True)
class SavedRollouts:
    """What a checkpoint holds of the groups in flight. It does not depend on the layout."""

    admitted_steps: int
    versions: Mapping[GroupId, int]  # for every group in flight: none of its tokens is of an earlier version
    progress: Mapping[GroupId, GroupProgress]
    logprob_gap: float = 0.0  # at the latest sync, which a step that needs no sync reports


class Assignment(NamedTuple):
    """A group for a replica of the engine to sample."""

    group_id: GroupId
    prompt: Prompt
    seeds: list[int]  # one for each sample
    progress: GroupProgress  # empty, unless the group comes from a checkpoint


class RolloutSchedule:
    """The groups in flight, and the bound on their staleness."""

    def __init__(
        self, prompts: int, max_staleness: int, last_step: int, saved: SavedRollouts, works_ahead: bool = False
    ) -> None:
        """`prompts` is the number of groups that a step trains on."""
        self._prompts, self._max_staleness, self._last_step = prompts, max_staleness, last_step
        self._admitted_steps = saved.admitted_steps
        self._versions = dict(saved.versions)  # no token of the group is of an earlier version than this
        self._done: set[GroupId] = set()
        self._works_ahead = works_ahead
        self._chosen: list[GroupId] | None = None  # this step's groups, while it waits for the next step's

    def steps_to_admit(self, step: int) -> range:
        """The steps whose prompts may start once the engines hold the weights that `step` trains."""
        return range(self._admitted_steps + 1, min(step + self._max_staleness, self._last_step) + 1)

    def admit(self, group_ids: Iterable[GroupId], version: int) -> None:
        for group_id in group_ids:
            self._versions[group_id] = version
            self._admitted_steps = max(self._admitted_steps, group_id.step)

    def restart_staleness(self, group_ids: Iterable[GroupId], version: int) -> None:
        """Counts the staleness of groups that have no token yet from `version`, which the engines now hold."""
        self._versions.update(dict.fromkeys(group_ids, version))

    def mark_done(self, group_ids: Iterable[GroupId]) -> None:
        self._done.update(group_ids)

    def choose(self, step: int, count: int) -> list[GroupId] | None:
        """The `count` groups that complete `step`, in the data's order, or None if the step has to wait."""
        if not self._works_ahead:
            return self._choice(step, count)
        self._chosen = self._chosen or self._choice(step, count)  # the first to be ready have been scored for longest
        has_next_step = len(self._versions) >= 2 * count
        if self._chosen and has_next_step and not self._choice(step + 1, count, taken=set(self._chosen)):
            return None
        return self._chosen

    def _choice(self, step: int, count: int, taken: Collection[GroupId] = ()) -> list[GroupId] | None:
        """The oldest groups that are done and not `taken`, if all that they leave behind can be trained in time."""
        if len(self._done) < count + len(taken):  # this is asked between two tokens, so the usual answer must be quick
            return None
        left = [group_id for group_id in self._versions if group_id not in taken]
        oldest_first = sorted(left, key=lambda group_id: (self._versions[group_id], group_id))
        chosen = set([group_id for group_id in oldest_first if group_id in self._done][:count])
        if not self._max_staleness:  # any group that is left is an extra one, which `remove` drops
            return sorted(chosen)
        left_behind = [group_id for group_id in oldest_first if group_id not in chosen]
        for place, group_id in enumerate(left_behind):
            earliest_step = step + 1 + place // self._prompts
            if earliest_step - 1 - self._versions[group_id] > self._max_staleness:
                return None
        return sorted(chosen)

    def remove(self, group_ids: Sequence[GroupId]) -> None:
        self._chosen = None
        for group_id in group_ids if self._max_staleness else list(self._versions):
            del self._versions[group_id]
            self._done.discard(group_id)

    def saved(self) -> SavedRollouts:
        """Returns the schedule for a checkpoint, without the groups' progress, which the replicas hold."""
        return SavedRollouts(self._admitted_steps, dict(self._versions), {})


class Scheduler:
    """Keeps the schedule full of prompts, and deals them out. Only the first training rank keeps the schedule."""

    def __init__(self, prompts: PromptSampler, receivers: int, saved: SavedRollouts, works_ahead: bool = False) -> None:
        """`receivers` is the number of ranks or replicas to which groups are dealt."""
        self._prompts, self._config, self._receivers = prompts, prompts.config, receivers
        rollout, steps = self._config.rollout, self._config.train.steps
        self.schedule = RolloutSchedule(rollout.prompts, rollout.max_staleness, steps, saved, works_ahead)
        # The checkpoint's groups, until the first round starts them again.
        self.resumed = {group_id: saved.progress.get(group_id, {}) for group_id in saved.versions}

    def admit(self, step: int, round_number: int, group_indices: Sequence[int]) -> list[dict[GroupId, GroupProgress]]:
        """Returns the groups that each receiver is to start. The engines must sample them from the latest weights."""
        new = []
        for own_step in [step] if round_number else self.schedule.steps_to_admit(step):
            rows = self._prompts.indices(own_step, round_number, len(group_indices))
            new += [GroupId(own_step, round_number, *pair) for pair in zip(group_indices, rows, strict=True)]
        extra_rows = self._prompts.random_indices(self._config.rollout.extra_prompts, "spare", step, round_number)
        new += [GroupId(step, round_number, *pair) for pair in enumerate(extra_rows, self._config.rollout.prompts)]
        self.schedule.admit(new, version=step - 1)

        resumed, self.resumed = self.resumed, {}
        self.schedule.restart_staleness([group_id for group_id in resumed if not resumed[group_id]], version=step - 1)
        group_ids = [*resumed, *new]
        dealt: list[dict[GroupId, GroupProgress]] = [{} for _ in range(self._receivers)]
        for group_id, receiver in zip(group_ids, self._deal(group_ids), strict=True):
            dealt[receiver][group_id] = resumed.get(group_id, {})
        return dealt

    def assignments(self, groups: Mapping[GroupId, GroupProgress]) -> list[Assignment]:
        """Adds the groups' prompts and seeds. Every training rank can, so rank 0 need not send them."""
        return [self._assignment(group_id, progress) for group_id, progress in groups.items()]

    def is_extra(self, group_id: GroupId) -> bool:
        return group_id.group_index >= self._config.rollout.prompts

    def _assignment(self, group_id: GroupId, progress: GroupProgress) -> Assignment:
        rollout, seed_index = self._config.rollout, group_id.group_index
        if self.is_extra(group_id):  # their seeds are numbered -1, -2 and so on, whatever rollout.prompts is
            seed_index = rollout.prompts - 1 - seed_index
        seeds = sample_seeds(round_seed(self._config, group_id.step, group_id.round), seed_index, rollout.samples)
        return Assignment(group_id, self._prompts.train[group_id.prompt_index], seeds, progress)

    def _deal(self, group_ids: Sequence[GroupId]) -> list[int]:
        rollout, prompts = self._config.rollout, self._prompts.train
        if rollout.max_staleness:
            return [group_id.dealt_to(self._receivers, rollout.prompts) for group_id in group_ids]
        # A synchronous step waits for its slowest replica, so the tokens are balanced.
        costs = [
            len(prompts[group_id.prompt_index].ids) + rollout.samples * rollout.max_tokens for group_id in group_ids
        ]
        return balanced_ranks(costs, self._receivers, rounds=list(map(self.is_extra, group_ids)))
