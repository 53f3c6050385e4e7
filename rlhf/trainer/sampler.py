"""The scored groups of a step, and of an evaluation."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

from rlhf.algo.advantages import is_flat
from rlhf.config.schema import Config
from rlhf.data.prompts import prompts_for_step
from rlhf.dist import groups
from rlhf.dist.rng import preserved_rng
from rlhf.dist.stop import Stop, agreed
from rlhf.dist.threads import all_threads
from rlhf.errors import SyncError
from rlhf.hybrid.switch import Switch
from rlhf.rollout.collect import Recipe, collect
from rlhf.rollout.records import gather_records, summarize_for_all_ranks
from rlhf.seeds import derive_seed
from rlhf.track.clock import Clock
from rlhf.trainer.inputs import Inputs, trainer_state
from rlhf.types import Group, Metrics, Prompt, Sampling


class Sampler:
    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        sampling: Sampling,
        switch: Switch,
        guard: Callable[[], AbstractContextManager[Any]],
        stop: Stop,
    ) -> None:
        self._config, self._inputs, self._switch, self._guard, self._stop = config, inputs, switch, guard, stop
        self._recipe = Recipe(config.rollout.samples, sampling, True, inputs.episodes)
        temperature = sampling.temperature if config.eval.temperature is None else config.eval.temperature
        max_tokens = config.eval.max_tokens or sampling.max_tokens
        self.eval_sampling = replace(sampling, temperature=temperature, max_tokens=max_tokens)

    def for_step(self, step: int, version: int | None, clock: Clock) -> tuple[list[Group], Metrics]:
        """With `algo.refills`, a flat group gives its slot to a new prompt. The metrics are of the unfiltered draw."""
        config, count = self._config, self._config.rollout.samples
        order_seed = config.seed if config.data.shuffle else None
        prompts = dict(enumerate(prompts_for_step(self._inputs.train, step, config.rollout.prompts, order_seed)))
        if not config.algo.refills:
            return self._draw(prompts, step, 0, version, clock), {}
        with self._one_guard_for_all_draws(clock):
            batch, refilled = self._draw(prompts, step, 0, version, clock), 0
            first_draw = summarize_for_all_ranks(gather_records(batch))
            for attempt in range(1, config.algo.refills + 1):
                own = [g.samples[0].index // count for g in batch if is_flat([s.reward for s in g.samples])]
                if not (flat := groups.combine(own, lambda by_rank: sorted(chain(*by_rank)))):
                    break
                kept = [group for group in batch if group.samples[0].index // count not in flat]
                fresh = dict(zip(flat, self._other_prompts(len(flat), "refill", step, attempt), strict=True))
                batch, refilled = kept + self._draw(fresh, step, attempt, version, clock), refilled + len(flat)
        rewards = {key: value for key, value in first_draw.items() if key.startswith("reward/")}
        return batch, rewards | {"rollout/refilled": refilled}

    @contextmanager
    def _one_guard_for_all_draws(self, clock: Clock) -> Iterator[None]:
        """A draw's own guard is then a nested one, which costs nothing.

        Rewards run inside, and find what they find outside: collectives over the world, and their own random state.
        """
        guard = ExitStack()
        try:
            with agreed(), clock.phase("switch"), preserved_rng():
                guard.enter_context(self._guard())
                guard.enter_context(groups.bind(None))
            yield
        finally:
            with clock.phase("switch"), preserved_rng():
                guard.close()

    def _draw(
        self, prompts: Mapping[int, Prompt], step: int, attempt: int, version: int | None, clock: Clock
    ) -> list[Group]:
        seed = derive_seed(self._config.seed, step, *[attempt] * bool(attempt))
        spare = self._other_prompts(self._config.rollout.extra_prompts, "spare", step, attempt)
        with agreed(), self._inputs.rewards.scoring_ahead(seed) as start_scoring:
            with clock.phase("switch"), preserved_rng(), self._guard(), clock.phase("generate"):
                batch = collect(self._switch, prompts, self._recipe, seed, spare, on_group=start_scoring)
            if any(sample.trajectory.version != version for group in batch for sample in group.samples):
                raise SyncError(f"The samples of step {step} came from stale weights: the predictor was left enabled.")
            with clock.phase("reward"):
                self._score(batch, step - 1, seed)
        return batch

    def _other_prompts(self, count: int, *purpose: int | str) -> list[Prompt]:
        """Drawn at random, so that the order of the data stays a function of the step alone."""
        return random.Random(derive_seed(self._config.seed, *purpose)).choices(self._inputs.train, k=count)

    def held_out(self, step: int) -> dict[str, list[Group]]:
        """With the same seeds each time, so that a change in the answers is a change in the model."""
        seed = derive_seed(self._config.seed, "eval")
        recipe = Recipe(self._config.eval.samples, self.eval_sampling, False, self._inputs.episodes)
        with preserved_rng():  # how often a run is evaluated must not change its training
            with agreed(), self._guard():
                batches = {
                    name: collect(self._switch, dict(enumerate(rows)), recipe, seed)
                    for name, rows in self._inputs.eval.items()
                }
            with agreed():
                for batch in batches.values():
                    self._score(batch, step, seed)
        return batches

    def _score(self, batch: Sequence[Group], steps_done: int, seed: int) -> None:
        with self._stop.at_once(), all_threads():
            self._inputs.rewards.score(batch, trainer_state(self._config, steps_done, len(self._inputs.train)), seed)
