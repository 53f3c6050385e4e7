"""ColocatedWorker: the rollout worker whose ranks both train and generate, in turn.

Each round starts some groups, enters `infer_guard` with the published weights, and generates until the scheduler can
fill the step. Each group is handed to the rewards as it ends. With rollout.max_staleness above 0, unfinished samples
then pause for the update. Every decision follows from counts of tokens, and the engine starts each step empty. So
without an environment, a resumed run ends on the same bits as an unbroken one.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain

from rlhf.config.datasets import judges_itself
from rlhf.distributed.public import public_collectives_span
from rlhf.distributed.ranks import Ranks
from rlhf.distributed.rng import preserved_rng
from rlhf.distributed.stop import raise_on_all_ranks
from rlhf.errors import UserError
from rlhf.inference.guard import infer_guard
from rlhf.inference.predictor import Predictor
from rlhf.inference.training_state import TrainingState
from rlhf.learner.outputs import LogprobModel
from rlhf.rollout.dynamic_sampling import sample_rounds_across_ranks
from rlhf.rollout.in_flight import EndedGroups, InFlight, sample_held_out_across_ranks
from rlhf.rollout.prompt_sampler import PromptSampler
from rlhf.rollout.sampling import RolloutSettings, eval_seed, round_seed
from rlhf.rollout.scheduler import GroupId, GroupProgress, SavedRollouts, Scheduler
from rlhf.rollout.scoring import GroupScorer
from rlhf.rollout.staleness import with_staleness_across_ranks
from rlhf.rollout.sync_probe import ColocatedProbe
from rlhf.tracking.clock import Clock
from rlhf.types import Batch, Group, PolicyWeights, Prompt
from rlhf.utils.seeds import derive_seed, seed_generators

_TOKENS_BETWEEN_POLLS = 8  # a poll, of whether enough groups are done, makes all ranks wait for each other


class ColocatedWorker:
    """A `RolloutWorker` that samples through `infer_guard`, as a user's own loop would."""

    def __init__(
        self,
        prompts: PromptSampler,
        settings: RolloutSettings,
        scorer: GroupScorer,
        training: TrainingState,
        predictor: Predictor,
        policy: LogprobModel,
        saved: SavedRollouts,
        ranks: Ranks,
    ) -> None:
        """`training` has the first weights. Only the first rank needs the groups in `saved`."""
        self._config = config = prompts.config
        self._prompts, self._settings, self._scorer = prompts, settings, scorer
        self._training, self._predictor, self._ranks = training, predictor, ranks
        self._is_asynchronous = config.rollout.max_staleness > 0
        # A policy that judges must be on the device between two rounds.
        self._keeps_the_guard = config.algo.refills > 0 and not judges_itself(config)
        self._scheduler = Scheduler(prompts, ranks.size, saved, scorer.gains_from_working_ahead)
        self._in_flight = InFlight(predictor, settings, ranks.rank)
        self._own: set[GroupId] = set()  # those of the replica's groups that this rank scores
        self._extra_groups = 0  # that the replica need not wait for
        self._max_logprob_gap = 0.0
        last_gap = ranks.broadcast_object(saved.logprob_gap)
        self._probe = ColocatedProbe(predictor, policy, config.rollout.temperature, last_gap, ranks)
        self._schedule_at_last_step = saved
        self._progress_at_last_step: dict[GroupId, GroupProgress] = {}

    def publish(self, weights: PolicyWeights) -> None:
        """Takes the weights that the next guard sends to the engine. A stop saves the rollouts as they are now."""
        self._training = replace(self._training, weights=weights)
        self._schedule_at_last_step = replace(self._scheduler.schedule.saved(), logprob_gap=self._probe.gap)
        self._progress_at_last_step = {**self._scheduler.resumed, **self._in_flight.progress()}

    def next_batch(self, step: int, clock: Clock) -> Batch:
        config, sample_round = self._config, partial(self._round_across_ranks, step, clock)
        with self._one_guard_for_all_rounds(clock) if self._keeps_the_guard else nullcontext():
            batch = sample_rounds_across_ranks(sample_round, self._prompts, self._ranks)
        if self._is_asynchronous:
            for phase in ("generate", "wait"):  # a step may have had neither
                clock.add(phase, 0.0)
            with clock.phase("switch"):  # only now is the policy sure to be back on the device
                self._probe.check_across_ranks(version=step - 1)
            batch = replace(batch, metrics=batch.metrics | {"sync/logprob_gap": self._probe.gap})
        return with_staleness_across_ranks(batch, config.rollout.max_staleness, self._ranks)

    def held_out(self, sets: Mapping[str, Sequence[Prompt]], steps_done: int) -> dict[str, list[Group]]:
        settings, seed, ranks = self._settings.for_evaluation(self._config), eval_seed(self._config), self._ranks
        with preserved_rng():  # how often a run is evaluated must not change its training
            with raise_on_all_ranks(ranks), infer_guard(self._training) as predictor:
                sampled = {
                    name: sample_held_out_across_ranks(predictor, prompts, settings, seed, ranks)
                    for name, prompts in sets.items()
                }
            return {name: self._scorer.score_across_ranks(groups, steps_done, seed) for name, groups in sampled.items()}

    def state(self) -> SavedRollouts | None:
        if not self._is_asynchronous:
            return None
        own = self._progress_at_last_step if self._in_flight.replica.rank == 0 else {}
        progress = dict(chain.from_iterable(of_rank.items() for of_rank in self._ranks.gather(own)))
        return replace(self._schedule_at_last_step, progress=progress)

    def close(self) -> None:
        self._in_flight.driver.cancel()
        self._scorer.close()

    def _round_across_ranks(self, step: int, clock: Clock, group_indices: list[int], round_number: int) -> Batch:
        """Samples and scores a group for each of these indices in the step."""
        with preserved_rng():
            self._seed_environments(round_seed(self._config, step, round_number))
            self._start_groups_across_ranks(step, round_number, group_indices)
            chosen, _ = self._poll_across_ranks(step, len(group_indices), self._in_flight.ended_groups_across_replica())
            if not chosen:  # or else enough groups had ended in earlier steps, and this round needs no engine
                with raise_on_all_ranks(self._ranks), clock.phase("switch"), infer_guard(self._training):
                    with clock.phase("generate"):
                        chosen = self._generate_across_ranks(step, len(group_indices), clock)
                    if self._is_asynchronous:
                        self._probe.ask_engine_across_ranks(self._scorer.peek(chosen))
        self._in_flight.release(chosen)
        self._own.difference_update(chosen)
        with clock.phase("reward"):
            groups = self._scorer.take_across_ranks(dict(zip(chosen, group_indices, strict=True)), step, round_number)
        if not self._is_asynchronous:  # only extra groups can be left
            self._in_flight.driver.cancel()
            self._scorer.drop_all()
            self._own.clear()
        return Batch(step, groups, self._max_logprob_gap)

    def _start_groups_across_ranks(self, step: int, round_number: int, group_indices: list[int]) -> None:
        ranks, size = self._ranks, self._predictor.replica.size
        if not self._is_asynchronous:
            self._in_flight = InFlight(self._predictor, self._settings, ranks.rank)
        elif size != self._in_flight.replica.size:
            raise UserError("A callback changed tensor_parallel, which the rollouts in flight cannot follow.")
        without_tokens = ranks.gather(self._in_flight.without_tokens())
        by_rank = []
        with raise_on_all_ranks(ranks):  # the user's chooser may fail
            if ranks.rank == 0:
                self._scheduler.schedule.restart_staleness(chain(*without_tokens), version=step - 1)
                by_rank = self._scheduler.admit(step, round_number, group_indices)
        own = self._scheduler.assignments(ranks.scatter(by_rank))
        self._own.update(assignment.group_id for assignment in own)
        of_replica = list(chain(*self._in_flight.replica.all_gather(own)))
        self._extra_groups = sum(self._scheduler.is_extra(assignment.group_id) for assignment in of_replica)
        self._in_flight.start(of_replica)

    def _generate_across_ranks(self, step: int, count: int, clock: Clock) -> list[GroupId]:
        """Has all replicas generate until the scheduler can choose `count` groups, and returns its choice."""
        engine, in_flight = self._predictor.engine, self._in_flight
        self._max_logprob_gap = engine.max_logprob_gap
        try:
            while True:
                self._settings.stop.check_across_ranks(self._ranks)
                if self._is_asynchronous:
                    ended = in_flight.advance_across_replica(1 if self._ranks.size == 1 else _TOKENS_BETWEEN_POLLS)
                else:  # nothing can be left for later, so a replica has no reason to poll before it is done
                    ended = in_flight.finish_across_replica(self._extra_groups)
                chosen, all_are_idle = self._poll_across_ranks(step, count, ended)
                if chosen:
                    in_flight.pause()
                    return chosen
                if all_are_idle:
                    with clock.phase("wait"):
                        in_flight.driver.wait_for_an_environment()
        finally:
            engine.abort()

    def _poll_across_ranks(self, step: int, count: int, ended: EndedGroups) -> tuple[list[GroupId] | None, bool]:
        """Submits each group to the scorer as it ends. Returns the scheduler's choice, and whether all are idle."""
        done, schedule = [], self._scheduler.schedule
        with raise_on_all_ranks(self._ranks):
            for group_id, group in ended:
                if group_id in self._own:
                    self._scorer.submit(group_id, group)
                    done.append(group_id)

        def choose(reports: list[tuple[list[GroupId], bool]]) -> tuple[list[GroupId] | None, bool]:
            schedule.mark_done(group_id for of_rank, _ in reports for group_id in of_rank)
            if chosen := schedule.choose(step, count):
                schedule.remove(chosen)
            return chosen, all(is_idle for _, is_idle in reports)

        return self._ranks.all_reduce_objects((done, self._in_flight.driver.is_idle), choose)

    def _seed_environments(self, seed: int) -> None:
        """Seeds the global generators, which are put back after each round, so that environments repeat no task."""
        if self._settings.episodes:
            seed_generators(derive_seed(seed, "environments", self._ranks.rank))

    @contextmanager
    def _one_guard_for_all_rounds(self, clock: Clock) -> Iterator[None]:
        """Holds the guard for a whole step, so that a round's own guard is a nested one, which costs nothing.

        Rewards run inside, and find what they find outside: collectives over the world, and their own random state.
        """
        guard = ExitStack()
        try:
            with raise_on_all_ranks(self._ranks), clock.phase("switch"), preserved_rng():
                guard.enter_context(infer_guard(self._training))
                guard.enter_context(public_collectives_span(self._ranks))
            yield
        finally:
            with clock.phase("switch"), preserved_rng():
                guard.close()
