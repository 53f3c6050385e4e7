"""The source for rollout.dedicated_ranks: other ranks generate while these train. See `generating_rank.py`."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from rlhf.console import say
from rlhf.dist.balance import balanced_ranks
from rlhf.dist.ranks import Ranks
from rlhf.dist.rng import preserved_rng
from rlhf.learner.interface import Scorer
from rlhf.models.weights import lora_layers
from rlhf.rollout import messages, sync_probe
from rlhf.rollout.admission import Admissions
from rlhf.rollout.records import mean
from rlhf.rollout.refills import draw_with_refills_across_ranks
from rlhf.rollout.replicas import Replicas
from rlhf.rollout.schedule import SavedRollouts, Ticket
from rlhf.rollout.staleness import with_staleness_across_ranks
from rlhf.rollout.task import Task, draw_seed, eval_seed
from rlhf.rollout.weight_stream import check_shapes, merged_tensors, send_weights_across_ranks, tensors_as_held
from rlhf.track.clock import Clock
from rlhf.types import Batch, Group, PolicyWeights, Tokenizer


class _Sync(NamedTuple):
    version: int
    trainer_logprobs: list[float]  # on the probe


class DedicatedSource:
    """The first rank keeps the schedule. Rewards are computed here, by the rank that a group is delivered to."""

    def __init__(
        self,
        task: Task,
        replicas: Replicas,
        policy: Scorer,
        weights: PolicyWeights,
        tokenizer: Tokenizer,
        ranks: Ranks,
        saved: SavedRollouts,
    ) -> None:
        """Waits for the engines to start. Only the first rank needs the groups in `saved`."""
        self._task, self._config, self._replicas, self._policy, self._ranks = task, task.config, replicas, policy, ranks
        self._admissions = Admissions(task, replicas.count, saved)
        self._schedule_at_last_step = saved
        self._tokens: dict[Ticket, int] = {}  # of each group that is done
        self._requests = [0] * replicas.count  # in each engine

        ready = ranks.broadcast_object(replicas.replies_across_ranks(messages.Ready))
        self._max_length, self._engine_shapes = ready[0].max_length, ready[0].shapes
        if self._engine_shapes is not None and lora_layers(weights.model):
            say("LoRA reaches the generating ranks merged into the weights, since under ZeRO-3 they keep no base.")
        self._probe = self._fixed_probe = sync_probe.fixed_probe(weights.model, tokenizer, self._max_length)
        self._published = weights
        self._sent: PolicyWeights | None = None
        self._unchecked: _Sync | None = None  # until the engines have scored the probe
        self._max_logprob_gap = self._probe_gap = self._engines_waited = 0.0

    def publish(self, weights: PolicyWeights) -> None:
        """They are sent with the next batch or evaluation, at the moment that costs the engines least."""
        self._replicas.order_all(messages.InStep(has_begun=False))
        self._published = weights
        self._schedule_at_last_step = replace(self._admissions.schedule.saved(), logprob_gap=self._probe_gap)

    def next_batch(self, step: int, clock: Clock) -> Batch:
        config, ranks = self._config, self._ranks
        self._replicas.order_all(messages.InStep(has_begun=True))
        batch = draw_with_refills_across_ranks(partial(self._draw_across_ranks, step, clock), self._task, ranks)
        self._probe = sync_probe.choose_across_ranks(batch.groups, self._fixed_probe, self._max_length, ranks)
        waited, self._engines_waited = self._engines_waited, 0.0
        metrics = batch.metrics | {"sync/logprob_gap": self._probe_gap, "time/engines_wait": waited}
        return with_staleness_across_ranks(replace(batch, metrics=metrics), config.rollout.max_staleness, ranks)

    def held_out(self, steps_done: int) -> dict[str, list[Group]]:
        task, seed = self._task, eval_seed(self._config)
        self._sync_across_ranks()
        self._replicas.order_all(messages.Evaluate({name: list(prompts) for name, prompts in task.held_out.items()}))
        self._check_sync_across_ranks()
        sampled = self._receive_across_ranks()
        with preserved_rng():  # how often a run is evaluated must not change it
            return {
                name: task.with_rewards_across_ranks(groups, steps_done, seed, self._ranks)
                for name, groups in sampled.items()
            }

    def state(self) -> SavedRollouts | None:
        """A group that an abandoned step has taken has no progress here, and is sampled again after a resume."""
        if not self._config.rollout.max_staleness:
            return None
        self._replicas.order_all(messages.SendProgress())
        progress = dict(self._admissions.resumed)
        for reply in self._replicas.replies_across_ranks(messages.ProgressReply, even_if_stopped=True):
            progress |= reply.groups
        # A replica answers in order, so each that has not failed has scored the last probe by now.
        self._compare_across_ranks(self._replicas.read(messages.Loaded))
        return replace(self._schedule_at_last_step, progress=progress)

    def close(self) -> None:
        """The generating ranks drop their groups when the run ends."""

    def _draw_across_ranks(self, step: int, clock: Clock, slots: list[int], refill: int) -> Batch:
        groups = None
        if refill == 0:
            with clock.phase("switch"):
                self._check_sync_across_ranks()
            # A sync makes the engines prefill every running request again. So it is delayed until this step's groups
            # are done, or until the engines run low and need new prompts, which can start only after a sync.
            with clock.phase("wait"):
                groups = self._groups_across_ranks(step, slots, unless_short_of_work=True)
            with clock.phase("switch"):
                self._sync_across_ranks()
        if self._ranks.rank == 0:
            for replica, assignments in enumerate(self._admissions.admit(step, refill, slots)):
                self._replicas.order(replica, messages.Start(assignments))
        if groups is None:
            with clock.phase("switch"):
                self._check_sync_across_ranks()
            with clock.phase("wait"):
                groups = self._groups_across_ranks(step, slots) or []
        with clock.phase("reward"):
            seed = draw_seed(self._config, step, refill)
            groups = self._task.with_rewards_across_ranks(groups, step - 1, seed, self._ranks)
        return Batch(step, groups, self._max_logprob_gap)

    def _groups_across_ranks(
        self, step: int, slots: list[int], unless_short_of_work: bool = False
    ) -> list[Group] | None:
        """Waits for the schedule to fill the slots, and returns this rank's groups. None if the wait was given up."""
        schedule, rollout = self._admissions.schedule, self._config.rollout
        chosen: list[Ticket] | None = None

        def is_over() -> bool:
            nonlocal chosen
            for status in self._replicas.read(messages.Status):
                schedule.mark_done(status.done)
                self._tokens |= status.done
                self._requests[status.replica] = status.requests
            chosen = schedule.choose(step, len(slots))
            is_short_of_work = sum(self._requests) <= rollout.prompts * rollout.samples / 2
            return chosen is not None or (unless_short_of_work and is_short_of_work)

        self._replicas.wait_across_ranks(is_over if self._ranks.rank == 0 else lambda: True)
        if not self._ranks.all_reduce_any(chosen is not None):
            return None
        if chosen:
            schedule.remove(chosen)
            self._order_delivery(chosen, slots)
        return self._receive_across_ranks()[""]

    def _order_delivery(self, tickets: list[Ticket], slots: list[int]) -> None:
        destinations = balanced_ranks([self._tokens.pop(ticket) for ticket in tickets], self._ranks.size)
        addresses = dict(zip(tickets, zip(slots, destinations, strict=True), strict=True))
        for replica in range(self._replicas.count):
            own = {ticket: to for ticket, to in addresses.items() if self._admissions.replica_of(ticket) == replica}
            self._replicas.order(replica, messages.Deliver(own))

    def _receive_across_ranks(self) -> dict[str, list[Group]]:
        deliveries = self._replicas.replies_across_ranks(messages.Delivery, on_every_rank=True)
        received = {
            name: [group for each in deliveries for group in each.groups[name]] for name in deliveries[0].groups
        }
        return {name: sorted(groups, key=lambda group: group.samples[0].index) for name, groups in received.items()}

    def _sync_across_ranks(self) -> None:
        """Sends the published weights, which each engine verifies as it loads them. Both sides score the probe."""
        self._check_sync_across_ranks()
        weights, sent = self._published, self._sent
        assert weights.version is not None
        was_edited = sent is None or sent.edits != weights.edits  # the user's code may change frozen weights too
        is_new = was_edited or (sent is not None and sent.version != weights.version)
        if not is_new:
            tensors = []
        elif self._engine_shapes is None:
            tensors = tensors_as_held(weights.model, frozen_too=was_edited)
        else:
            tensors = merged_tensors(weights.model)
            check_shapes(tensors, self._engine_shapes)
        # First, since a stop may end this pass, and the engines must not then be left with unchecked weights.
        expected = sync_probe.trainer_logprobs_across_ranks(self._policy, self._probe, self._config.rollout.temperature)
        dtypes = {tensor.name: tensor.parts[0].dtype for tensor in tensors}
        self._replicas.order_all(messages.Load(weights.version, weights.edits, dtypes, self._probe))
        send_weights_across_ranks(tensors, self._replicas.link)
        self._sent, self._unchecked = weights, _Sync(weights.version, expected)

    def _check_sync_across_ranks(self) -> None:
        """Training does not wait for the engines to load. But nothing that they then sample is used before this."""
        if self._unchecked:
            self._compare_across_ranks(self._replicas.replies_across_ranks(messages.Loaded))

    def _compare_across_ranks(self, replies: list[messages.Loaded]) -> None:
        sync, self._unchecked = self._unchecked, None
        replies, sync = self._ranks.broadcast_object((replies, sync))  # so that all ranks reach one verdict
        if not (replies and sync):
            return
        for reply in replies:
            self._admissions.schedule.restart_staleness(reply.without_tokens, sync.version)
        self._max_logprob_gap = replies[0].max_logprob_gap
        self._engines_waited += mean(reply.waited_seconds for reply in replies)
        of_replicas = {reply.replica: reply.probe_logprobs for reply in replies}
        self._probe_gap = sync_probe.checked_gap(
            of_replicas, sync.trainer_logprobs, self._max_logprob_gap, sync.version
        )
