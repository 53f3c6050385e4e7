"""The source whose ranks both train and generate. It samples through `infer_guard`, as a user's own loop would."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import chain

from rlhf.config.schema import Config
from rlhf.data.prompts import prompts_for_step
from rlhf.dist.public import public_collectives_span
from rlhf.dist.ranks import Ranks
from rlhf.dist.rng import preserved_rng
from rlhf.dist.stop import StopRequest, raise_on_all_ranks
from rlhf.dist.threads import all_threads
from rlhf.errors import SyncError
from rlhf.hybrid.guard import infer_guard
from rlhf.hybrid.state import HasTrainingState
from rlhf.rewards.combined import Rewards
from rlhf.rewards.trl_state import trainer_state
from rlhf.rollout.collect import RolloutSettings, collect_across_ranks
from rlhf.rollout.episodes import Episodes
from rlhf.rollout.records import broadcast_summary, gather_records
from rlhf.seeds import derive_seed
from rlhf.track.clock import Clock
from rlhf.types import Batch, Group, PolicyWeights, Prompt, Sampling, is_flat


@dataclass(frozen=True)
class Task:
    """What the policy is asked, and how its answers are scored."""

    train: Sequence[Prompt]
    held_out: Mapping[str, Sequence[Prompt]]  # a single set has the empty name
    rewards: Rewards
    episodes: Episodes | None


def eval_sampling(config: Config, sampling: Sampling) -> Sampling:
    temperature = sampling.temperature if config.eval.temperature is None else config.eval.temperature
    return replace(sampling, temperature=temperature, max_tokens=config.eval.max_tokens or sampling.max_tokens)


class ColocatedSource:
    def __init__(
        self, trainer: HasTrainingState, config: Config, task: Task, sampling: Sampling, stop: StopRequest, ranks: Ranks
    ) -> None:
        self._trainer, self._config, self._task, self._stop, self._ranks = trainer, config, task, stop, ranks
        self._settings = RolloutSettings(config.rollout.samples, sampling, True, task.episodes, stop)
        self._published_version: int | None = None

    def publish(self, weights: PolicyWeights) -> None:
        """The next guard sends them. Their version is kept, to prove that every token was sampled from them."""
        self._published_version = weights.version

    def next_batch(self, step: int, clock: Clock) -> Batch:
        config = self._config
        order_seed = config.seed if config.data.shuffle else None
        prompts = dict(enumerate(prompts_for_step(self._task.train, step, config.rollout.prompts, order_seed)))
        if not config.algo.refills:
            return self._draw_across_ranks(prompts, step, 0, clock)
        with self._one_guard_for_all_draws(clock):
            return self._refill_across_ranks(self._draw_across_ranks(prompts, step, 0, clock), clock)

    def held_out(self, steps_done: int) -> dict[str, list[Group]]:
        """With the same seeds each time, so that a change in the answers is a change in the model."""
        config, ranks, seed = self._config, self._ranks, derive_seed(self._config.seed, "eval")
        sampling = eval_sampling(config, self._settings.sampling)
        settings = replace(self._settings, samples=config.eval.samples, sampling=sampling, logprobs=False)
        with preserved_rng():  # how often a run is evaluated must not change its training
            with raise_on_all_ranks(ranks), infer_guard(self._trainer) as predictor:
                sampled = {
                    name: collect_across_ranks(predictor, ranks, dict(enumerate(prompts)), settings, seed)
                    for name, prompts in self._task.held_out.items()
                }
            with raise_on_all_ranks(ranks):
                scored = {name: self._score(groups, steps_done, seed) for name, groups in sampled.items()}
        return scored

    def _draw_across_ranks(self, prompts: Mapping[int, Prompt], step: int, refill: int, clock: Clock) -> Batch:
        """Samples and scores one group for each slot. `refill` is 0 for the step's first draw."""
        config = self._config
        seed = derive_seed(config.seed, step, refill) if refill else derive_seed(config.seed, step)
        spare = self._random_prompts(config.rollout.extra_prompts, "spare", step, refill)
        with raise_on_all_ranks(self._ranks), self._task.rewards.scoring_ahead(seed) as start_scoring:
            with (
                clock.phase("switch"),
                preserved_rng(),
                infer_guard(self._trainer) as predictor,
                clock.phase("generate"),
            ):
                groups = collect_across_ranks(
                    predictor, self._ranks, prompts, self._settings, seed, spare, on_group=start_scoring
                )
                max_logprob_gap = predictor.engine.max_logprob_gap
            self._check_versions(groups, step)
            with clock.phase("reward"):
                groups = self._score(groups, step - 1, seed)
        return Batch(step, groups, max_logprob_gap)

    def _refill_across_ranks(self, batch: Batch, clock: Clock) -> Batch:
        """DAPO's dynamic sampling: a flat group gives its slot to a new prompt."""
        first_draw = broadcast_summary(gather_records(batch.groups, self._ranks), self._ranks)
        groups, refilled = batch.groups, 0
        for refill in range(1, self._config.algo.refills + 1):
            own = [self._slot(group) for group in groups if is_flat([sample.reward for sample in group.samples])]
            flat_slots = self._ranks.all_reduce_objects(own, lambda by_rank: sorted(chain(*by_rank)))
            if not flat_slots:
                break
            new_prompts = self._random_prompts(len(flat_slots), "refill", batch.step, refill)
            drawn = self._draw_across_ranks(dict(zip(flat_slots, new_prompts, strict=True)), batch.step, refill, clock)
            groups = [group for group in groups if self._slot(group) not in flat_slots] + drawn.groups
            refilled += len(flat_slots)
        # The rewards that are logged are the first draw's, since leaving out flat groups biases them.
        rewards = {name: value for name, value in first_draw.items() if name.startswith("reward/")}
        return replace(batch, groups=groups, metrics=rewards | {"rollout/refilled": refilled})

    @contextmanager
    def _one_guard_for_all_draws(self, clock: Clock) -> Iterator[None]:
        """A draw's own guard is then a nested one, which costs nothing.

        Rewards run inside, and find what they find outside: collectives over the world, and their own random state.
        """
        guard = ExitStack()
        try:
            with raise_on_all_ranks(self._ranks), clock.phase("switch"), preserved_rng():
                guard.enter_context(infer_guard(self._trainer))
                guard.enter_context(public_collectives_span(self._ranks))
            yield
        finally:
            with clock.phase("switch"), preserved_rng():
                guard.close()

    def _check_versions(self, groups: Sequence[Group], step: int) -> None:
        versions = {version for group in groups for sample in group.samples for version in sample.trajectory.versions}
        if versions - {self._published_version}:
            raise SyncError(
                f"The samples of step {step} came from stale weights, since a predictor was left enabled. "
                "Call its disable(), or generate inside infer_guard."
            )

    def _score(self, groups: Sequence[Group], steps_done: int, seed: int) -> list[Group]:
        state = trainer_state(self._config, steps_done, len(self._task.train))
        with self._stop.interruptible(), all_threads():
            return self._task.rewards.score(groups, state, seed)

    def _slot(self, group: Group) -> int:
        return group.samples[0].index // self._config.rollout.samples

    def _random_prompts(self, count: int, *purpose: int | str) -> list[Prompt]:
        """Drawn at random, so that the order of the data stays a function of the step alone."""
        return random.Random(derive_seed(self._config.seed, *purpose)).choices(self._task.train, k=count)
