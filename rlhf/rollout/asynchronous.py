"""The colocated source for rollout.max_staleness above 0: unfinished samples pause for an update, and then go on.

Every decision follows from counts of tokens, and the engine starts each step empty. So without an environment, a
resumed run ends on the same bits as an unbroken one.
"""

from dataclasses import replace
from itertools import chain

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

_TOKENS_BETWEEN_MEETINGS = 8  # with several ranks, which then ask together whether enough groups are done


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
        self._replica_size = predictor.replica.size
        self._replica_number = ranks.rank // self._replica_size
        self._admissions = Admissions(task, ranks.size // self._replica_size, saved)
        self._in_flight = InFlight(predictor, self._settings, self._replica_number)
        self._probe: list[Trajectory] = []
        self._probe_logprobs: list[float] = []  # by this rank's engine
        self._schedule_at_last_step = saved
        self._progress_at_last_step: dict[Ticket, GroupProgress] = {}

    def publish(self, weights: PolicyWeights) -> None:
        """A step has ended. A run that is stopped during the next one saves the rollouts as they are now."""
        self._schedule_at_last_step = self._admissions.schedule.saved()
        self._progress_at_last_step = {**self._admissions.resumed, **self._in_flight.progress()}

    def next_batch(self, step: int, clock: Clock) -> Batch:
        batch = super().next_batch(step, clock)
        with clock.phase("switch"):  # only now is the policy sure to be back on the device
            temperature = self._config.rollout.temperature
            of_trainer = sync_probe.trainer_logprobs_across_ranks(self._policy, self._probe, temperature)
            of_replicas = self._ranks.all_gather(self._probe_logprobs)[:: self._replica_size]
            of_trainer = self._ranks.broadcast_object(of_trainer)  # so that all ranks reach one verdict
            gap = sync_probe.checked_gap(of_replicas, of_trainer, batch.max_logprob_gap, version=step - 1)
        return replace(batch, metrics=batch.metrics | {"sync/logprob_gap": gap})

    def state(self) -> SavedRollouts | None:
        own = self._progress_at_last_step if self._predictor.replica.rank == 0 else {}
        progress = dict(chain.from_iterable(of_rank.items() for of_rank in self._ranks.gather(own)))
        return replace(self._schedule_at_last_step, progress=progress)

    def close(self) -> None:
        self._in_flight.driver.cancel()

    def _draw_across_ranks(self, step: int, clock: Clock, slots: list[int], refill: int) -> Batch:
        with raise_on_all_ranks(self._ranks):
            with clock.phase("switch"), preserved_rng(), infer_guard(self._trainer) as predictor:
                if predictor.replica.size != self._replica_size:
                    raise UserError("A callback changed tensor_parallel, which rollouts in flight cannot follow.")
                with clock.phase("generate"):
                    self._admit_across_ranks(step, refill, slots)
                    chosen = self._generate_across_ranks(step, len(slots), clock)
                groups = self._take(dict(zip(slots, chosen, strict=True)))
                engine = predictor.engine
                if refill == 0:  # the step's draws share one sync
                    own = sync_probe.probe_from(groups, engine.max_length)
                    self._probe = self._ranks.all_reduce_first(own) or [sync_probe.probe_text([0], [1])]
                    self._probe_logprobs = sync_probe.engine_logprobs(engine, self._probe)
            with clock.phase("reward"):
                groups = self._task.score(groups, step - 1, draw_seed(self._config, step, refill))
        return Batch(step, groups, engine.max_logprob_gap)

    def _admit_across_ranks(self, step: int, refill: int, slots: list[int]) -> None:
        without_tokens = self._ranks.gather(self._in_flight.without_tokens())
        by_rank = []
        if self._ranks.rank == 0:
            self._admissions.schedule.renew(chain(*without_tokens), version=step - 1)
            by_replica = self._admissions.admit(step, refill, slots)
            by_rank = [by_replica[rank // self._replica_size] for rank in range(self._ranks.size)]
        self._in_flight.start(self._ranks.scatter(by_rank))

    def _generate_across_ranks(self, step: int, count: int, clock: Clock) -> list[Ticket]:
        """All replicas generate until the schedule can choose `count` groups. The rest are left paused."""
        ranks, in_flight, schedule = self._ranks, self._in_flight, self._admissions.schedule
        engine = self._predictor.engine

        def decide(reports: list[tuple[list[Ticket], bool]]) -> tuple[list[Ticket] | None, bool]:
            done = [ticket for tickets, _ in reports for ticket in tickets]
            schedule.mark_done(done)
            chosen = schedule.choose(step, count) if done or not tokens else None
            if chosen:
                schedule.remove(chosen)
            return chosen, all(is_idle for _, is_idle in reports)

        clock.add("wait", 0.0)
        tokens = 0  # at first none, since enough groups may be done already
        try:
            while True:
                self._task.stop.check_across_ranks(ranks)
                with raise_on_all_ranks(ranks):
                    done = list(in_flight.step_episodes_across_replica())
                    for _ in range(tokens):
                        in_flight.step_engine()
                        done += in_flight.step_episodes_across_replica()
                chosen, all_are_idle = ranks.all_reduce_objects((done, in_flight.driver.is_idle), decide)
                if chosen:
                    in_flight.pause()
                    return chosen
                if all_are_idle:
                    with clock.phase("wait"):
                        in_flight.driver.wait_for_an_environment()
                tokens = 1 if ranks.size == 1 else _TOKENS_BETWEEN_MEETINGS
        finally:
            engine.abort()

    def _take(self, by_slot: dict[int, Ticket]) -> list[Group]:
        """This rank's share of its replica's chosen groups."""
        replica_of, replica = self._admissions.replica_of, self._predictor.replica
        own = {slot: ticket for slot, ticket in by_slot.items() if replica_of(ticket) == self._replica_number}
        groups = [self._in_flight.take(ticket, slot) for slot, ticket in own.items()]
        return groups[replica.rank :: replica.size]
