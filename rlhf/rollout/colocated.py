"""The source whose ranks both train and generate. It samples through `infer_guard`, as a user's own loop would."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

from rlhf.dist.public import public_collectives_span
from rlhf.dist.ranks import Ranks
from rlhf.dist.rng import preserved_rng
from rlhf.dist.stop import raise_on_all_ranks
from rlhf.hybrid.guard import infer_guard
from rlhf.hybrid.state import HasTrainingState
from rlhf.rollout.collect import RolloutSettings, collect_across_ranks, collect_held_out_across_ranks
from rlhf.rollout.refills import draw_with_refills_across_ranks
from rlhf.rollout.schedule import SavedRollouts
from rlhf.rollout.staleness import with_staleness_across_ranks
from rlhf.rollout.task import Task, draw_seed, eval_seed
from rlhf.seeds import derive_seed, seed_generators
from rlhf.track.clock import Clock
from rlhf.types import Batch, Group, PolicyWeights, Sampling


class ColocatedSource:
    """Each step samples its own prompts to their end, from the current weights."""

    def __init__(self, trainer: HasTrainingState, task: Task, sampling: Sampling, ranks: Ranks) -> None:
        self._trainer, self._config, self._task, self._ranks = trainer, task.config, task, ranks
        self._settings = RolloutSettings(task.config.rollout.samples, sampling, True, task.episodes, task.stop)

    def publish(self, weights: PolicyWeights) -> None:
        """The next guard takes them from the trainer. Each token's version then proves where it came from."""

    def next_batch(self, step: int, clock: Clock) -> Batch:
        config, draw = self._config, partial(self._draw_across_ranks, step, clock)
        with self._one_guard_for_all_draws(clock) if config.algo.refills else nullcontext():
            batch = draw_with_refills_across_ranks(draw, self._task, self._ranks)
        return with_staleness_across_ranks(batch, config.rollout.max_staleness, self._ranks)

    def held_out(self, steps_done: int) -> dict[str, list[Group]]:
        config, task, ranks = self._config, self._task, self._ranks
        with preserved_rng():  # how often a run is evaluated must not change its training
            with raise_on_all_ranks(ranks), infer_guard(self._trainer) as predictor:
                sampled = collect_held_out_across_ranks(predictor, ranks, task.held_out, self._settings, config)
            return {
                name: task.with_rewards_across_ranks(groups, steps_done, eval_seed(config), ranks)
                for name, groups in sampled.items()
            }

    def state(self) -> SavedRollouts | None:
        return None

    def close(self) -> None:
        """Nothing outlives a step."""

    def _draw_across_ranks(self, step: int, clock: Clock, slots: list[int], refill: int) -> Batch:
        """Samples and scores one group for each slot. `refill` is 0 for the step's first draw."""
        task, seed = self._task, draw_seed(self._config, step, refill)
        indices = task.prompt_indices_across_ranks(step, refill, len(slots), self._ranks)
        prompts = {slot: task.train[index] for slot, index in zip(slots, indices, strict=True)}
        spare_indices = task.random_indices(self._config.rollout.extra_prompts, "spare", step, refill)
        spare = [task.train[index] for index in spare_indices]
        with task.rewards.scoring_ahead(seed) as start_scoring:
            with (
                clock.phase("generate"),  # for the wait for slower ranks
                raise_on_all_ranks(self._ranks),
                clock.phase("switch"),
                preserved_rng(),
                infer_guard(self._trainer) as predictor,
                clock.phase("generate"),
            ):
                self._seed_environments(seed)
                groups = collect_across_ranks(
                    predictor, self._ranks, prompts, self._settings, seed, spare, on_group=start_scoring
                )
                max_logprob_gap = predictor.engine.max_logprob_gap
            with clock.phase("reward"):
                groups = task.with_rewards_across_ranks(groups, step - 1, seed, self._ranks)
        return Batch(step, groups, max_logprob_gap)

    def _seed_environments(self, draw_seed: int) -> None:
        """The random state is put back after each draw, so an environment in this process would repeat its tasks."""
        if self._task.episodes:
            seed_generators(derive_seed(draw_seed, "environments", self._ranks.rank))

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
