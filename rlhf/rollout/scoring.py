"""GroupScorer: where samples are scored. Every rollout worker hands it each group as the group ends."""

import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import NoReturn

from rlhf.config.schema import Config
from rlhf.distributed.ranks import Ranks
from rlhf.distributed.stop import StopRequest, raise_on_all_ranks
from rlhf.distributed.threads import all_threads
from rlhf.errors import UserError
from rlhf.rewards.combined import Rewards
from rlhf.rewards.conventions import RewardBatch
from rlhf.rewards.reward import PendingScores
from rlhf.rewards.scores import Score
from rlhf.rewards.trl_state import trainer_state
from rlhf.rollout.sampling import round_seed
from rlhf.rollout.scheduler import GroupId
from rlhf.types import Group


class GroupScorer:
    """Holds this rank's groups from their end until a step takes them, and has the rewards work on them meanwhile.

    A reward that can run in the background starts in `submit`, and so overlaps generation and training. One that needs
    the whole batch, or the trainer's own thread, runs in `take_across_ranks`. The clock never decides which groups a
    step takes, or what they earn, so a resumed run scores its groups in flight again, with the same result.
    """

    def __init__(self, config: Config, rewards: Rewards, prompt_count: int, stop: StopRequest, ranks: Ranks) -> None:
        self._config, self._rewards, self._prompt_count = config, rewards, prompt_count
        self._stop, self._ranks = stop, ranks
        self._groups: dict[GroupId, Group] = {}
        self._unstarted: dict[str, list[GroupId]] = defaultdict(list)  # by the reward's name
        self._started: dict[str, dict[GroupId, PendingScores]] = defaultdict(dict)
        self._lock = threading.Lock()  # with dedicated ranks, groups arrive in another thread
        self._is_closed = False

    @property
    def gains_from_working_ahead(self) -> bool:
        """Whether groups should end a step before they are trained on, so that their rewards run during training.

        That leaves a long response one step less to finish in. Under dynamic sampling, a step's size is not known.
        """
        staleness = self._config.rollout.max_staleness
        if not staleness or self._config.algo.refills:
            return False
        slowness = {reward.is_slow for reward, _ in self._rewards.terms.values() if reward.samples_per_start}
        return "yes" in slowness or ("perhaps" in slowness and staleness > 1)

    def __contains__(self, group_id: GroupId) -> bool:
        return group_id in self._groups

    def submit(self, group_id: GroupId, group: Group) -> None:
        """Takes a group that has ended, and starts each reward that now has enough samples to work on."""
        with self._lock:
            if self._is_closed:
                return
            self._groups[group_id] = group
            for name, (reward, _) in self._rewards.terms.items():
                if reward.samples_per_start and self._rewards.applies(name, group):
                    self._unstarted[name].append(group_id)
                    if len(self._unstarted[name]) * len(group.samples) >= reward.samples_per_start:
                        self._start(name)

    def peek(self, group_ids: Sequence[GroupId]) -> list[Group]:
        """Returns those of the groups that this rank holds, without their rewards."""
        return [self._groups[group_id] for group_id in group_ids if group_id in self._groups]

    def take_across_ranks(self, group_indices: Mapping[GroupId, int], step: int, round_number: int) -> list[Group]:
        """Waits for the rewards of those groups that this rank holds, and returns each at its index in the step."""
        with self._lock:
            own = [group_id for group_id in group_indices if group_id in self._groups]
            started: dict[str, PendingScores] = {}
            for name, (reward, _) in self._rewards.terms.items():
                if reward.samples_per_start:
                    self._start(name)
                    of_term = self._started[name]
                    started[name] = partial(_joined, [of_term.pop(group_id) for group_id in own if group_id in of_term])
            groups = [self._groups.pop(group_id).at_index(group_indices[group_id]) for group_id in own]
        return self.score_across_ranks(groups, step - 1, round_seed(self._config, step, round_number), started)

    def score_across_ranks(
        self, groups: Sequence[Group], steps_done: int, seed: int, started: Mapping[str, PendingScores] | None = None
    ) -> list[Group]:
        """Returns the groups with their rewards. A sharded model goes first, since no rank may leave its passes."""
        started = {**(started or {}), **self._rewards.run_sharded_models_across_ranks(groups, seed)}
        with raise_on_all_ranks(self._ranks), self._stop.interruptible(), all_threads():
            scored = self._rewards.score(groups, self._trainer_state(steps_done), seed, started)
        return scored

    def drop_all(self) -> None:
        """Forgets the groups that no step will take."""
        self._groups.clear()
        self._unstarted.clear()
        self._started.clear()

    def close(self) -> None:
        """Cancels the rewards that are still at work."""
        with self._lock:
            self._is_closed = True
            self._rewards.close()

    def _start(self, name: str) -> None:
        """Starts a reward on the groups that wait for it, with the seed and the step of their own origin."""
        group_ids = self._unstarted.pop(name, [])
        if not group_ids:
            return
        step, round_number = group_ids[0].step, group_ids[0].round
        groups = [self._groups[group_id] for group_id in group_ids]
        batch = RewardBatch.of(groups, self._trainer_state(step - 1), round_seed(self._config, step, round_number))
        pending: PendingScores
        try:
            pending = cache(self._rewards.terms[name][0].start(batch)) if batch.samples else list
        except UserError as error:  # it is raised when a step takes the groups, which all ranks do together
            pending = partial(_raise, error)
        first = 0
        for group_id, group in zip(group_ids, groups, strict=True):
            count = len(RewardBatch.of([group]).samples)
            self._started[name][group_id] = partial(_part_of, pending, slice(first, first + count))
            first += count

    def _trainer_state(self, steps_done: int) -> object:
        return trainer_state(self._config, steps_done, self._prompt_count)


def _joined(parts: Sequence[PendingScores]) -> list[Score]:
    return [score for wait in parts for score in wait()]


def _part_of(pending: PendingScores, span: slice) -> list[Score]:
    return pending()[span]


def _raise(error: UserError) -> NoReturn:
    raise error
