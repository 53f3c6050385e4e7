"""The loop of a rank that only generates: obey rank 0's orders, and between them sample a token at a time."""

import time
from dataclasses import replace

from rlhf.config.schema import Config
from rlhf.distributed.channel import Channel
from rlhf.distributed.ranks import Ranks
from rlhf.distributed.stop import Stopped
from rlhf.distributed.threads import all_threads
from rlhf.errors import SyncError, UserError, first_few
from rlhf.inference.owner import EngineOwner
from rlhf.models.weights import lora_layers
from rlhf.rollout import messages, sync_probe
from rlhf.rollout.in_flight import InFlight, sample_held_out_across_ranks
from rlhf.rollout.sampling import RolloutSettings, eval_seed
from rlhf.rollout.weight_stream import IncomingWeights
from rlhf.types import Model, PolicyWeights

_IDLE_SECONDS = 0.05
_ENDS_THE_RUN = (UserError, SyncError, Stopped)


class GeneratingLoop:
    """The ranks of a replica run this in lockstep. Replicas meet each other only in the broadcast of the weights."""

    def __init__(
        self,
        config: Config,
        model: Model,
        owner: EngineOwner,
        settings: RolloutSettings,
        ranks: Ranks,
        channel: Channel,
    ) -> None:
        """`ranks` are all the generating ranks."""
        self._config, self._model, self._owner, self._settings = config, model, owner, settings
        self._ranks, self._channel, self._replica = ranks, channel, owner.replica
        self._replica_number = ranks.rank // owner.replica.size
        self._in_flight = InFlight(owner, settings, ranks.rank)
        # An adapter is merged into, or probed on, a model that is held here. And the hf engine runs on that model.
        self.keeps_weights = bool(lora_layers(model)) or not owner.engine.copies_weights
        self._has_failed = False
        self._reported_requests = 0
        self._is_in_step, self._waited_seconds = False, 0.0

    def serve(self) -> messages.End:
        try:
            while True:
                for order in self._orders_across_replica():
                    if isinstance(order, messages.End):
                        return order
                    self._obey(order)
                if not self._has_failed:
                    self._generate()
        finally:
            self._in_flight.driver.cancel()

    def _orders_across_replica(self) -> list[object]:
        has_work = self._in_flight.has_unfinished_groups and not self._has_failed
        started = time.perf_counter()
        orders = self._channel.receive(0 if has_work else _IDLE_SECONDS) if self._replica.rank == 0 else []
        if self._is_in_step and not has_work:
            self._waited_seconds += time.perf_counter() - started
        return self._replica.all_reduce_first(orders) or []

    def _obey(self, order: object) -> None:
        in_flight = self._in_flight
        try:
            match order:
                case messages.Load():
                    with all_threads():  # an adapter is probed and merged on the host
                        self._load(order)
                case messages.StartGroups(assignments):
                    in_flight.start(assignments)
                case messages.Release(group_ids):
                    in_flight.release(group_ids)
                case messages.Evaluate() if not self._has_failed:
                    self._evaluate(order)
                case messages.InStep(has_begun):
                    self._is_in_step = has_begun
                case messages.SendProgress():
                    if self._owner.is_running:
                        in_flight.pause()
                    self._tell(messages.ProgressReply(in_flight.progress()))
        except _ENDS_THE_RUN as error:
            self._fail(error)

    def _generate(self) -> None:
        in_flight, driver = self._in_flight, self._in_flight.driver
        try:
            self._settings.stop.check_across_ranks(self._replica)
            in_flight.step_engine()
            done = dict(in_flight.ended_groups_across_replica())
        except _ENDS_THE_RUN as error:
            self._fail(error)
            return
        training_ranks = len(self._channel.roles.training)
        for group_id, group in done.items():
            rank = group_id.dealt_to(training_ranks, self._config.rollout.prompts)
            self._tell(messages.EndedGroup(group_id, group), rank)
        if done or driver.request_count != self._reported_requests:
            self._reported_requests = driver.request_count
            self._tell(messages.Status(self._replica_number, list(done), driver.request_count))
        if driver.is_idle:
            driver.wait_for_an_environment()

    def _load(self, order: messages.Load) -> None:
        incoming = IncomingWeights(self._model, order.tensors, self._channel, self.keeps_weights)
        weights = PolicyWeights(self._model, order.version, order.edits)
        try:
            if self._has_failed:
                return
            self._in_flight.pause()
            if order.tensors and not self.keeps_weights:
                self._owner.load(replace(weights, overrides=incoming))
        finally:
            damaged = incoming.receive_the_rest()
        if damaged := self._replica.all_reduce_first(damaged) or []:
            raise SyncError(f"The checksum of {first_few(damaged)} changed between the trainer and a generating rank.")
        if order.tensors and self.keeps_weights:
            self._owner.load(weights)

        engine, without_tokens = self._owner.engine, self._in_flight.without_tokens()
        logprobs = sync_probe.engine_logprobs(engine, order.probe)
        waited, self._waited_seconds = self._waited_seconds, 0.0
        self._tell(messages.Loaded(self._replica_number, logprobs, engine.max_logprob_gap, without_tokens, waited))

    def _evaluate(self, order: messages.Evaluate) -> None:
        """The groups in flight wait meanwhile."""
        self._in_flight.pause()
        settings, seed = self._settings.for_evaluation(self._config), eval_seed(self._config)
        sampled = {}
        for name, prompts in order.sets.items():
            own = sample_held_out_across_ranks(self._owner, prompts, settings, seed, self._ranks)
            sampled[name] = [group for of_rank in self._replica.gather(own) for group in of_rank]
        training = self._channel.roles.training
        for rank in training:
            dealt = {
                name: [group for group in groups if group.samples[0].index // settings.samples % len(training) == rank]
                for name, groups in sampled.items()
            }
            self._tell(messages.HeldOutGroups(dealt), rank)

    def _fail(self, error: BaseException) -> None:
        self._has_failed = True
        self._tell(messages.Failed(error))

    def _tell(self, message: object, training_rank: int = 0) -> None:
        if self._replica.rank == 0:
            self._channel.send(training_rank, message)
