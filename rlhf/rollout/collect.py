"""Sampling a group of responses for each prompt. Episodes advance independently, a token of the engine at a time."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

from rlhf.dist import groups
from rlhf.dist.balance import balanced_ranks
from rlhf.errors import UserError
from rlhf.hybrid.switch import Switch
from rlhf.rollout.episodes import Episode, Episodes, single_turn
from rlhf.seeds import derive_seed
from rlhf.types import Group, Prompt, Request, Sample, Sampling

_IDLE_SECONDS = 0.05
Key = tuple[int, int]  # a group's place among those that were started, and the sample's number


@dataclass(frozen=True)
class Recipe:
    samples: int
    sampling: Sampling
    logprobs: bool
    episodes: Episodes | None


def collect(
    switch: Switch,
    prompts: Mapping[int, Prompt],
    recipe: Recipe,
    seed: int,
    spare: Sequence[Prompt] = (),
    on_group: Callable[[Group], None] = lambda _: None,
) -> list[Group]:
    """This rank's share of the groups, one for each slot of `prompts`.

    Seeds follow the slots, so the samples are the same on any ranks. `spare` prompts are started too, and the first
    groups to finish on a replica take its slots. `on_group` may be given a group as it ends, while others generate.
    """
    size = switch.config.tensor_parallel
    costs = [len(p.ids) + recipe.samples * recipe.sampling.max_tokens for p in prompts.values()]
    homes = dict(zip(prompts, balanced_ranks(costs, groups.world_size()), strict=True))
    slots = [slot for slot, home in homes.items() if home // size == groups.rank() // size]
    extra = [(-1 - n, prompt) for n, prompt in enumerate(spare)][groups.rank() // size :: groups.world_size() // size]
    started = [(slot, prompts[slot]) for slot in slots] + extra
    start = recipe.episodes or partial(single_turn, switch.tokenizer)
    episodes = {
        (place, n): start(prompt, Request(prompt.ids, recipe.sampling, derive_seed(seed, slot, n), recipe.logprobs))
        for place, (slot, prompt) in enumerate(started)
        for n in range(recipe.samples)
    }

    def group_for(slot: int, place: int, samples: list[Sample]) -> Group:
        for number, sample in enumerate(samples):
            sample.index = slot * recipe.samples + number
            sample.trajectory = replace(sample.trajectory, version=switch.version)
        return Group(started[place][1], samples)

    def on_finished(place: int, samples: list[Sample]) -> None:
        if not extra and homes[slots[place]] == groups.rank():  # with spare prompts, slots are known only at the end
            on_group(group_for(slots[place], place, samples))

    rollout = _Rollout(episodes, recipe.samples, len(slots), on_finished)
    with groups.bind(switch.replica):
        finished = sorted(_run(switch, rollout, is_timed=recipe.episodes is not None).items())
    return [
        group_for(slot, place, samples)
        for slot, (place, samples) in zip(slots, finished, strict=True)
        if homes[slot] == groups.rank()
    ]


class _Rollout:
    def __init__(
        self,
        episodes: Mapping[Key, Episode],
        samples: int,
        wanted: int,
        on_finished: Callable[[int, list[Sample]], None],
    ) -> None:
        self._on_finished = on_finished
        self._episodes, self._samples, self._wanted = episodes, samples, wanted
        self._ready: list[tuple[Any, Any]] = [(key, None) for key in episodes]
        self._waiting: dict[Future[Any], Key] = {}
        self._partial: dict[int, dict[int, Sample]] = {}
        self.finished: dict[int, list[Sample]] = {}

    def next_requests(
        self, generated: Sequence[tuple[Hashable, Any]], is_idle: bool
    ) -> list[tuple[Key, Request]] | None:
        """None once enough groups are whole."""
        if self._waiting:
            done = wait(self._waiting, _IDLE_SECONDS if is_idle and not generated else 0, FIRST_COMPLETED).done
            self._ready += [(self._waiting.pop(future), future.result()) for future in done]
        ready: list[tuple[Any, Any]] = sorted([*self._ready, *generated], key=itemgetter(0))
        self._ready, requests = [], []
        for key, outcome in ready:
            try:
                asked = self._episodes[key].send(outcome)
            except StopIteration as end:
                self._finish(key[0], key[1], end.value)
                continue
            if isinstance(asked, Future):
                self._waiting[asked] = key
            else:
                requests.append((key, asked))
        return requests if len(self.finished) < self._wanted else None

    def _finish(self, place: int, number: int, sample: Sample) -> None:
        group = self._partial.setdefault(place, {})
        group[number] = sample
        if len(group) == self._samples and len(self.finished) < self._wanted:
            self.finished[place] = [group[n] for n in range(self._samples)]
            self._on_finished(place, self.finished[place])

    def cancel(self) -> None:
        for future in self._waiting:
            future.cancel()


def _run(switch: Switch, rollout: _Rollout, is_timed: bool) -> dict[int, list[Sample]]:
    """A replica's ranks must submit alike. Where that hangs on an environment's timing, the first tells the others."""
    engine, leads, running = switch.open_engine(), not is_timed or groups.bound_rank() == 0, 0
    generated: Sequence[tuple[Hashable, Any]] = []
    try:
        while True:
            switch.between_tokens()
            orders: Any = None
            try:
                orders = rollout.next_requests(generated, is_idle=not running) if leads else None
            except UserError as error:
                orders = error
            orders = groups.of_first_rank(orders) if is_timed else orders
            if isinstance(orders, UserError):
                raise orders
            if orders is None:
                return groups.of_first_rank(rollout.finished) if is_timed else rollout.finished
            for key, request in orders:
                switch.check_length(request)
                engine.submit(key, request)
            running += len(orders)
            generated = engine.advance() if running else []
            running -= len(generated)
    finally:
        rollout.cancel()
        engine.abort()
