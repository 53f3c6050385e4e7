"""DedicatedWorker: the rollout worker for rollout.dedicated_ranks, in which other ranks generate while these train.

`generating_loop.py` is what those ranks run.
"""

import contextvars
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from rlhf.distributed.ranks import Ranks
from rlhf.distributed.rng import preserved_rng
from rlhf.distributed.stop import raise_on_all_ranks
from rlhf.learner.outputs import LogprobModel
from rlhf.models.weights import lora_layers
from rlhf.rollout import messages, sync_probe
from rlhf.rollout.dynamic_sampling import sample_rounds_across_ranks
from rlhf.rollout.prompt_sampler import PromptSampler
from rlhf.rollout.records import mean
from rlhf.rollout.replicas import Replicas
from rlhf.rollout.sampling import eval_seed
from rlhf.rollout.scheduler import GroupId, SavedRollouts, Scheduler
from rlhf.rollout.scoring import GroupScorer
from rlhf.rollout.staleness import with_staleness_across_ranks
from rlhf.rollout.weight_stream import check_shapes, merged_tensors, send_weights_across_ranks, tensors_as_held
from rlhf.tracking.clock import Clock
from rlhf.types import Batch, Group, PolicyWeights, Prompt, Tokenizer
from rlhf.utils.console import log


class _Sync(NamedTuple):
    version: int
    trainer_logprobs: list[float]  # on the probe


class DedicatedWorker:
    """A `RolloutWorker` whose first rank keeps the schedule. Each group comes to a training rank as it ends."""

    def __init__(
        self,
        prompts: PromptSampler,
        scorer: GroupScorer,
        replicas: Replicas,
        policy: LogprobModel,
        weights: PolicyWeights,
        tokenizer: Tokenizer,
        saved: SavedRollouts,
        ranks: Ranks,
    ) -> None:
        """Waits for the engines to start. Only the first rank needs the groups in `saved`."""
        self._config, self._prompts, self._scorer = prompts.config, prompts, scorer
        self._replicas, self._policy, self._ranks = replicas, policy, ranks
        self._scheduler = Scheduler(prompts, replicas.count, saved)
        self._schedule_at_last_step = saved
        self._requests = [0] * replicas.count  # in each engine

        ready = ranks.broadcast_object(replicas.replies_across_ranks(messages.Ready))
        self._max_length, self._engine_shapes = ready[0].max_length, ready[0].shapes
        if self._engine_shapes is not None and lora_layers(weights.model):
            log("LoRA reaches the generating ranks merged into the weights, since under ZeRO-3 they keep no base.")
        self._probe = self._fixed_probe = sync_probe.fixed_probe(weights.model, tokenizer, self._max_length)
        self._published = weights
        self._sent: PolicyWeights | None = None
        self._unchecked: _Sync | None = None  # until the engines have scored the probe
        self._max_logprob_gap = self._probe_gap = self._engines_waited = 0.0

    def publish(self, weights: PolicyWeights) -> None:
        """Takes the weights. They go with the next batch or evaluation, at the moment that costs the engines least."""
        self._replicas.order_all(messages.InStep(has_begun=False))
        self._published = weights
        self._schedule_at_last_step = replace(self._scheduler.schedule.saved(), logprob_gap=self._probe_gap)

    def next_batch(self, step: int, clock: Clock) -> Batch:
        config, ranks = self._config, self._ranks
        # Groups arrive in the channel's thread, during training too. In this context, their warnings reach the user.
        self._replicas.channel.on_arrival = partial(_submit_if_a_group, self._scorer, contextvars.copy_context())
        self._replicas.order_all(messages.InStep(has_begun=True))
        batch = sample_rounds_across_ranks(partial(self._round_across_ranks, step, clock), self._prompts, ranks)
        self._probe = sync_probe.choose_across_ranks(batch.groups, self._fixed_probe, self._max_length, ranks)
        waited, self._engines_waited = self._engines_waited, 0.0
        metrics = batch.metrics | {"sync/logprob_gap": self._probe_gap, "time/engines_wait": waited}
        return with_staleness_across_ranks(replace(batch, metrics=metrics), config.rollout.max_staleness, ranks)

    def held_out(self, sets: Mapping[str, Sequence[Prompt]], steps_done: int) -> dict[str, list[Group]]:
        seed = eval_seed(self._config)
        self._sync_across_ranks()
        self._replicas.order_all(messages.Evaluate({name: list(prompts) for name, prompts in sets.items()}))
        self._check_sync_across_ranks()
        sampled = self._receive_held_out_across_ranks()
        with preserved_rng():  # how often a run is evaluated must not change it
            return {name: self._scorer.score_across_ranks(groups, steps_done, seed) for name, groups in sampled.items()}

    def state(self) -> SavedRollouts | None:
        """A group that an abandoned step has taken has no progress here, and is sampled again after a resume."""
        if not self._config.rollout.max_staleness:
            return None
        self._replicas.order_all(messages.SendProgress())
        progress = dict(self._scheduler.resumed)
        for reply in self._replicas.replies_across_ranks(messages.ProgressReply, even_if_stopped=True):
            progress |= reply.groups
        # A replica answers in order, so each that has not failed has scored the last probe by now.
        self._compare_across_ranks(self._replicas.read(messages.Loaded))
        return replace(self._schedule_at_last_step, progress=progress)

    def close(self) -> None:
        self._scorer.close()  # the generating ranks drop their groups when the run ends

    def _round_across_ranks(self, step: int, clock: Clock, group_indices: list[int], round_number: int) -> Batch:
        """Samples and scores a group for each of these indices in the step."""
        chosen = None
        if round_number == 0:
            with clock.phase("switch"):
                self._check_sync_across_ranks()
            # A sync makes the engines prefill every running request again. So it is delayed until this step's groups
            # are done, or until the engines run low and need new prompts, which can start only after a sync.
            with clock.phase("wait"):
                chosen = self._choose_across_ranks(step, len(group_indices), unless_short_of_work=True)
            with clock.phase("switch"):
                self._sync_across_ranks()
        with raise_on_all_ranks(self._ranks):  # the user's chooser may fail
            if self._ranks.rank == 0:
                for replica, dealt in enumerate(self._scheduler.admit(step, round_number, group_indices)):
                    self._replicas.order(replica, messages.StartGroups(self._scheduler.assignments(dealt)))
        if not chosen:
            with clock.phase("switch"):
                self._check_sync_across_ranks()
            with clock.phase("wait"):
                chosen = self._choose_across_ranks(step, len(group_indices))
        with clock.phase("reward"):
            groups = self._scorer.take_across_ranks(dict(zip(chosen, group_indices, strict=True)), step, round_number)
        return Batch(step, groups, self._max_logprob_gap)

    def _choose_across_ranks(self, step: int, count: int, unless_short_of_work: bool = False) -> list[GroupId]:
        """Waits until the scheduler can choose `count` groups, and they have arrived. Returns none if it gives up."""
        schedule, rollout, ranks = self._scheduler.schedule, self._config.rollout, self._ranks
        chosen: list[GroupId] = []

        def is_over() -> bool:
            for status in self._replicas.read(messages.Status):
                schedule.mark_done(status.done)
                self._requests[status.replica] = status.requests
            chosen[:] = schedule.choose(step, count) or []
            is_short_of_work = sum(self._requests) <= rollout.prompts * rollout.samples / 2
            return bool(chosen) or (unless_short_of_work and is_short_of_work)

        self._replicas.wait_across_ranks(is_over if ranks.rank == 0 else lambda: True)
        if chosen:
            schedule.remove(chosen)
            self._replicas.order_all(messages.Release(chosen))
        chosen = ranks.broadcast_object(chosen)
        own = [group_id for group_id in chosen if group_id.dealt_to(ranks.size, rollout.prompts) == ranks.rank]
        self._replicas.wait_across_ranks(lambda: all(group_id in self._scorer for group_id in own))
        self._replicas.read(messages.EndedGroup)  # the scorer has them already
        return chosen

    def _receive_held_out_across_ranks(self) -> dict[str, list[Group]]:
        deliveries = self._replicas.replies_across_ranks(messages.HeldOutGroups, on_every_rank=True)
        received = {
            name: [group for delivery in deliveries for group in delivery.groups[name]] for name in deliveries[0].groups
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
        send_weights_across_ranks(tensors, self._replicas.channel)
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
            self._scheduler.schedule.restart_staleness(reply.without_tokens, sync.version)
        self._max_logprob_gap = replies[0].max_logprob_gap
        self._engines_waited += mean(reply.waited_seconds for reply in replies)
        of_replicas = {reply.replica: reply.probe_logprobs for reply in replies}
        self._probe_gap = sync_probe.checked_mismatch(
            of_replicas, sync.trainer_logprobs, self._max_logprob_gap, sync.version
        )


def _submit_if_a_group(scorer: GroupScorer, context: contextvars.Context, message: object) -> None:
    if isinstance(message, messages.EndedGroup):
        context.copy().run(scorer.submit, message.group_id, message.group)
