"""The colocated source for rollout.max_staleness above 0: unfinished samples pause for an update, and then go on.

Every decision follows from counts of tokens, and the engine starts each step empty. So without an environment, a
resumed run ends on the same bits as an unbroken one.
"""

from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from rlhf.dist.ranks import Ranks
from rlhf.dist.rng import preserved_rng
from rlhf.dist.stop import raise_on_all_ranks
from rlhf.errors import UserError
from rlhf.hybrid.guard import infer_guard
from rlhf.hybrid.predictor import Predictor
from rlhf.hybrid.state import HasTrainingState
from rlhf.learner.interface import Scorer
from rlhf.rollout import sync_probe
from rlhf.rollout.admission import Admissions
from rlhf.rollout.colocated import ColocatedSource
from rlhf.rollout.in_flight import InFlight
from rlhf.rollout.schedule import GroupProgress, SavedRollouts, Ticket
from rlhf.rollout.task import Task, draw_seed
from rlhf.track.clock import Clock
from rlhf.types import Batch, Group, PolicyWeights, Sampling, Trajectory

_ENGINE_STEPS_BETWEEN_POLLS = 8  # a poll, of whether enough groups are done, makes all ranks wait for each other


class _Probe(NamedTuple):
    texts: list[Trajectory]
    engine_logprobs: list[float]  # by this rank's engine


class AsyncColocatedSource(ColocatedSource):
    def __init__(
        self,
        trainer: HasTrainingState,
        task: Task,
        sampling: Sampling,
        ranks: Ranks,
        predictor: Predictor,
        policy: Scorer,
        saved: SavedRollouts,
    ) -> None:
        """Only the first rank needs the groups in `saved`."""
        super().__init__(trainer, task, sampling, ranks)
        self._predictor, self._policy = predictor, policy
        self._replica = predictor.replica
        self._replica_number = ranks.rank // self._replica.size
        self._admissions = Admissions(task, ranks.size // self._replica.size, saved)
        self._in_flight = InFlight(predictor, self._settings, self._replica_number)
        self._probe: _Probe | None = None  # from a step's sync until its check
        self._logprob_gap, self._max_logprob_gap = ranks.broadcast_object(saved.logprob_gap), 0.0  # of the latest sync
        self._schedule_at_last_step = saved
        self._progress_at_last_step: dict[Ticket, GroupProgress] = {}

    def publish(self, weights: PolicyWeights) -> None:
        """A step has ended. A run that is stopped during the next one saves the rollouts as they are now."""
        self._schedule_at_last_step = replace(self._admissions.schedule.saved(), logprob_gap=self._logprob_gap)
        self._progress_at_last_step = {**self._admissions.resumed, **self._in_flight.progress()}

    def next_batch(self, step: int, clock: Clock) -> Batch:
        for phase in ("switch", "generate", "wait"):  # a step may have none of them
            clock.add(phase, 0.0)
        batch = super().next_batch(step, clock)
        probe, self._probe = self._probe, None
        if probe:
            with clock.phase("switch"):  # only now is the policy sure to be back on the device
                self._logprob_gap = self._check_probe_across_ranks(probe, version=step - 1)
        return replace(batch, metrics=batch.metrics | {"sync/logprob_gap": self._logprob_gap})

    def state(self) -> SavedRollouts | None:
        own = self._progress_at_last_step if self._replica.rank == 0 else {}
        progress = dict(chain.from_iterable(of_rank.items() for of_rank in self._ranks.gather(own)))
        return replace(self._schedule_at_last_step, progress=progress)

    def close(self) -> None:
        self._in_flight.driver.cancel()

    def _draw_across_ranks(self, step: int, clock: Clock, slots: list[int], refill: int) -> Batch:
        self._admit_across_ranks(step, refill, slots)
        chosen, _ = self._advance_across_ranks(step, len(slots), engine_steps=0)
        with raise_on_all_ranks(self._ranks):
            if chosen:  # enough groups were done already, so this draw needs no sync and no engine
                groups = self._take(slots, chosen)
            else:
                with clock.phase("switch"), preserved_rng(), infer_guard(self._trainer):
                    self._seed_environments(draw_seed(self._config, step, refill))
                    with clock.phase("generate"):
                        groups = self._take(slots, self._generate_across_ranks(step, len(slots), clock))
                    self._probe = self._probe or self._score_probe_across_ranks(groups)  # the draws share one sync
        with clock.phase("reward"):
            seed = draw_seed(self._config, step, refill)
            groups = self._task.with_rewards_across_ranks(groups, step - 1, seed, self._ranks)
        return Batch(step, groups, self._max_logprob_gap)

    def _admit_across_ranks(self, step: int, refill: int, slots: list[int]) -> None:
        without_tokens = self._ranks.gather(self._in_flight.without_tokens())
        by_rank = []
        if self._ranks.rank == 0:
            self._admissions.schedule.restart_staleness(chain(*without_tokens), version=step - 1)
            by_replica = self._admissions.admit(step, refill, slots)
            by_rank = [by_replica[rank // self._replica.size] for rank in range(self._ranks.size)]
        self._in_flight.start(self._ranks.scatter(by_rank))

    def _generate_across_ranks(self, step: int, count: int, clock: Clock) -> list[Ticket]:
        """All replicas generate until the schedule can choose `count` groups. The rest are left paused."""
        engine = self._predictor.engine
        if self._predictor.replica.size != self._replica.size:
            raise UserError("A callback changed tensor_parallel, which the rollouts in flight cannot follow.")
        engine_steps = 1 if self._ranks.size == 1 else _ENGINE_STEPS_BETWEEN_POLLS
        try:
            while True:
                self._task.stop.check_across_ranks(self._ranks)
                chosen, all_are_idle = self._advance_across_ranks(step, count, engine_steps)
                if chosen:
                    self._in_flight.pause()
                    return chosen
                if all_are_idle:
                    with clock.phase("wait"):
                        self._in_flight.driver.wait_for_an_environment()
        finally:
            engine.abort()

    def _advance_across_ranks(self, step: int, count: int, engine_steps: int) -> tuple[list[Ticket] | None, bool]:
        """Returns the groups that the schedule then chooses, if it can, and whether every replica is idle."""
        in_flight, schedule = self._in_flight, self._admissions.schedule
        with raise_on_all_ranks(self._ranks):
            done = list(in_flight.step_episodes_across_replica())
            for _ in range(engine_steps):
                in_flight.step_engine()
                done += in_flight.step_episodes_across_replica()

        def decide(reports: list[tuple[list[Ticket], bool]]) -> tuple[list[Ticket] | None, bool]:
            newly_done = [ticket for tickets, _ in reports for ticket in tickets]
            schedule.mark_done(newly_done)
            chosen = schedule.choose(step, count) if newly_done or not engine_steps else None
            schedule.remove(chosen or [])
            return chosen, all(is_idle for _, is_idle in reports)

        return self._ranks.all_reduce_objects((done, in_flight.driver.is_idle), decide)

    def _take(self, slots: list[int], chosen: list[Ticket]) -> list[Group]:
        """This rank's share of its replica's chosen groups."""
        groups = [
            self._in_flight.take(ticket, slot)
            for slot, ticket in zip(slots, chosen, strict=True)
            if self._admissions.replica_of(ticket) == self._replica_number
        ]
        return groups[self._replica.rank :: self._replica.size]

    def _score_probe_across_ranks(self, groups: list[Group]) -> _Probe:
        engine, model, tokenizer = self._predictor.engine, self._predictor.model, self._predictor.tokenizer
        self._max_logprob_gap = engine.max_logprob_gap
        fixed = sync_probe.fixed_probe(model, tokenizer, engine.max_length)
        texts = sync_probe.choose_across_ranks(groups, fixed, engine.max_length, self._ranks)
        return _Probe(texts, sync_probe.engine_logprobs(engine, texts))

    def _check_probe_across_ranks(self, probe: _Probe, version: int) -> float:
        own = sync_probe.trainer_logprobs_across_ranks(self._policy, probe.texts, self._config.rollout.temperature)
        trainer_logprobs = self._ranks.broadcast_object(own)  # so that all ranks reach one verdict
        of_replicas = dict(enumerate(self._ranks.all_gather(probe.engine_logprobs)[:: self._replica.size]))
        return sync_probe.checked_gap(of_replicas, trainer_logprobs, self._max_logprob_gap, version)
