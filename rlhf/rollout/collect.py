"""Sampling a group of responses for each prompt. Episodes advance independently, a token of the engine at a time."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from rlhf.dist.balance import balanced_ranks
from rlhf.dist.ranks import ALONE, Ranks
from rlhf.dist.stop import StopRequest
from rlhf.engines.interface import Finished
from rlhf.engines.requests import check_length
from rlhf.errors import UserError
from rlhf.hybrid.predictor import Predictor
from rlhf.rollout.episodes import Episode, Episodes, single_turn
from rlhf.seeds import derive_seed
from rlhf.types import Group, Prompt, Request, Sample, Sampling

_IDLE_SECONDS = 0.05
EpisodeKey = tuple[int, int]  # the group's number among those that a replica started, and the sample's in its group
Requests = list[tuple[EpisodeKey, Request]]


@dataclass(frozen=True)
class RolloutSettings:
    samples: int  # for each prompt
    sampling: Sampling
    logprobs: bool  # whether the engine reports them
    episodes: Episodes | None  # None for one turn with no environment
    stop: StopRequest


def collect_across_ranks(
    predictor: Predictor,
    ranks: Ranks,
    prompts: Mapping[int, Prompt],
    settings: RolloutSettings,
    seed: int,
    spare: Sequence[Prompt] = (),
    on_group: Callable[[Group], None] = lambda _: None,
) -> list[Group]:
    """This rank's share of the groups. `prompts` is by slot, which is a group's place in the step.

    Seeds follow the slots, so the samples are the same on any ranks. `spare` prompts are started too, and the first
    groups to finish on a replica take its slots. `on_group` may be given a group as it ends, while others generate.
    """
    replica_size = predictor.replica.size
    replica, replica_count = ranks.rank // replica_size, ranks.size // replica_size
    costs = [len(prompt.ids) + settings.samples * settings.sampling.max_tokens for prompt in prompts.values()]
    owner_rank = dict(zip(prompts, balanced_ranks(costs, ranks.size), strict=True))
    slots = [slot for slot, owner in owner_rank.items() if owner // replica_size == replica]
    own_spare = [(-1 - number, prompt) for number, prompt in enumerate(spare)][replica::replica_count]
    started = [(slot, prompts[slot]) for slot in slots] + own_spare

    start_episode = settings.episodes or partial(single_turn, predictor.tokenizer)
    episodes = {}
    for group_number, (slot, prompt) in enumerate(started):
        for number in range(settings.samples):
            request = Request(prompt.ids, settings.sampling, derive_seed(seed, slot, number), settings.logprobs)
            episodes[group_number, number] = start_episode(prompt, request)

    def group_in_slot(slot: int, group_number: int, samples: list[Sample]) -> Group:
        first = slot * settings.samples
        numbered = [replace(sample, index=index, replica=replica) for index, sample in enumerate(samples, first)]
        return Group(started[group_number][1], numbered)

    def on_finished(group_number: int, samples: list[Sample]) -> None:
        if own_spare:  # then which group takes which slot is known only at the end
            return
        if owner_rank[slots[group_number]] == ranks.rank:
            on_group(group_in_slot(slots[group_number], group_number, samples))

    rollout = _Rollout(episodes, settings.samples, len(slots), on_finished)
    finished = _run_across_replica(predictor, rollout, settings)
    return [
        group_in_slot(slot, group_number, finished[group_number])
        for slot, group_number in zip(slots, sorted(finished), strict=True)
        if owner_rank[slot] == ranks.rank
    ]


class _Rollout:
    """The episodes of one replica. Each waits either for the engine or for its environment."""

    def __init__(
        self,
        episodes: Mapping[EpisodeKey, Episode],
        group_size: int,
        groups_wanted: int,
        on_finished: Callable[[int, list[Sample]], None],
    ) -> None:
        self._episodes, self._group_size, self._groups_wanted = episodes, group_size, groups_wanted
        self._on_finished = on_finished
        self._ready: dict[EpisodeKey, object] = dict.fromkeys(episodes)  # with what each episode is to be sent
        self._waiting: dict[Future[object], EpisodeKey] = {}
        self._unfinished: dict[int, dict[int, Sample]] = {}
        self.finished: dict[int, list[Sample]] = {}

    def next_requests(self, generated: Finished, engine_is_idle: bool) -> Requests | None:
        """Advances every episode that can go on. Returns None once enough groups are whole."""
        if self._waiting:
            timeout = _IDLE_SECONDS if engine_is_idle and not generated else 0
            for future in wait(self._waiting, timeout, FIRST_COMPLETED).done:
                self._ready[self._waiting.pop(future)] = future.result()
        ready = self._ready | {cast(EpisodeKey, key): trajectory for key, trajectory in generated}
        self._ready, requests = {}, []
        for key in sorted(ready):
            try:
                awaited = self._episodes[key].send(ready[key])
            except StopIteration as end:
                self._finish(key, end.value)
                continue
            if isinstance(awaited, Future):
                self._waiting[awaited] = key
            else:
                requests.append((key, awaited))
        return requests if len(self.finished) < self._groups_wanted else None

    def _finish(self, key: EpisodeKey, sample: Sample) -> None:
        group_number, number = key
        group = self._unfinished.setdefault(group_number, {})
        group[number] = sample
        if len(group) == self._group_size and len(self.finished) < self._groups_wanted:
            self.finished[group_number] = [group[number] for number in sorted(group)]
            self._on_finished(group_number, self.finished[group_number])

    def cancel(self) -> None:
        for future in self._waiting:
            future.cancel()


def _run_across_replica(predictor: Predictor, rollout: _Rollout, settings: RolloutSettings) -> dict[int, list[Sample]]:
    """The lockstep driver: the ranks of a replica must submit the same requests between the same two tokens."""
    engine, replica = predictor.engine, predictor.replica
    # An environment answers when it will. So only the first rank runs it, and tells the others what to submit.
    followers = replica if settings.episodes else ALONE
    generated: Finished = []
    running = 0
    try:
        while True:
            settings.stop.check_across_ranks(replica)
            requests: Requests | UserError | None = None
            if followers.rank == 0:
                try:
                    requests = rollout.next_requests(generated, engine_is_idle=not running)
                except UserError as error:
                    requests = error
            requests = followers.broadcast_object(requests)
            if isinstance(requests, UserError):
                raise requests
            if requests is None:
                return followers.broadcast_object(rollout.finished)
            for key, request in requests:
                check_length(engine, request)
                engine.submit(key, request)
            running += len(requests)
            generated = engine.advance() if running else []
            running -= len(generated)
    finally:
        rollout.cancel()
        engine.abort()
