"""GeneratingRank: the life of a rank that only generates, under rollout.dedicated_ranks."""

from collections.abc import Iterator
from contextlib import contextmanager

from rlhf.config.schema import Config, EngineConfig
from rlhf.data.images import ImageReader
from rlhf.data.special_tokens import stop_ids
from rlhf.distributed import groups
from rlhf.distributed.channel import Channel
from rlhf.distributed.ranks import Ranks
from rlhf.distributed.rng import preserved_rng
from rlhf.distributed.stop import StopRequest
from rlhf.distributed.threads import one_thread_on_gpu
from rlhf.envs.by_set import EpisodesBySet
from rlhf.envs.episodes import Surroundings
from rlhf.envs.spec import EnvSpec
from rlhf.errors import UserError
from rlhf.inference.owner import EngineOwner
from rlhf.models.load import resolve_dtype, to_device
from rlhf.planner.estimate import generating_ranks_keep_base
from rlhf.rollout import messages
from rlhf.rollout.generating_loop import GeneratingLoop
from rlhf.rollout.sampling import RolloutSettings, training_sampling
from rlhf.rollout.weight_stream import merged_tensors, shapes_of
from rlhf.tracking.folder import RunFolder
from rlhf.train.arguments import GivenModel
from rlhf.train.models import load_policy, load_policy_shapes
from rlhf.types import Metrics, Model, Processor
from rlhf.utils.console import noise_to, speaking


class GeneratingRank:
    """Starts an engine, and serves the training ranks. It reads no data, and writes only its log."""

    def __init__(
        self, config: Config, given: GivenModel, code: EnvSpec | None, stop: StopRequest, ranks: Ranks, channel: Channel
    ) -> None:
        self._channel, self.stop = channel, stop
        replica = groups.split_into_replicas(ranks, config.rollout.tensor_parallel)
        setup = replica.broadcast_object(self._first_order() if replica.rank == 0 else None)
        if isinstance(setup, messages.End):
            self._end(setup)
        assert isinstance(setup, messages.Setup)
        self.folder, self.step = RunFolder(setup.output), setup.steps_done
        self.config = config.model_copy(update={"output": str(setup.output)})

        with self._telling_of_mistakes(replica), noise_to(self.folder.log), preserved_rng(), speaking(ranks.rank == 0):
            self.tokenizer = given.load_tokenizer(config)
            processor = given.load_processor(config) if setup.plan.images else None
            engine_config = EngineConfig(**config.rollout.model_dump(include=set(EngineConfig.model_fields)))
            self._owner = EngineOwner(engine_config, self.tokenizer)
            self._owner.plan = setup.plan
            model = self._start_engine_on_all_ranks(config, given, processor, ranks)
            sampling = training_sampling(config, stop_ids(model, self.tokenizer))
            wanted, limit = setup.wants_environments, setup.prompt_limit
            reader = ImageReader(lambda: processor, config.data) if processor else None
            surroundings = Surroundings(self.tokenizer, wanted, limit, setup.plan.length, reader, setup.plan.images)
            self._episodes = EpisodesBySet(config, code, surroundings)
            if replica.rank > 0:  # a replica's first rank runs its episodes
                self._episodes.close()
        settings = RolloutSettings(config.rollout.samples, sampling, True, self._episodes, stop)
        self._rank = GeneratingLoop(config, model, self._owner, settings, ranks, channel)
        if replica.rank == 0:
            shapes = None if self._rank.keeps_weights else shapes_of(merged_tensors(model))
            channel.send(0, messages.Ready(self._owner.engine.max_length, shapes))

    def _start_engine_on_all_ranks(
        self, config: Config, given: GivenModel, processor: Processor | None, ranks: Ranks
    ) -> Model:
        """Returns this rank's model of the policy, which has weights only where they are needed."""
        dtype, memory = resolve_dtype(config.model.dtype), self._owner.plan.memory
        assert memory
        if generating_ranks_keep_base(config, memory) or given.model is not None:
            model = load_policy(config, given, dtype, processor)  # in host memory
        else:
            model = load_policy_shapes(config, dtype, processor)
        if self._owner.start_on_all_ranks(model, ranks).copies_weights:
            return model
        if model.device.type == "meta":
            model = load_policy(config, given, dtype, processor, device=groups.device())
        return to_device(model)

    def serve(self) -> Metrics:
        """Returns or raises as `fit` does on the training ranks."""
        try:
            with noise_to(self.folder.log), self.stop.listening(), one_thread_on_gpu():
                end = self._rank.serve()
        finally:
            self._episodes.close()
        self.step = end.steps_done
        return self._end(end)

    def close(self) -> None:
        self._episodes.close()
        self._owner.close()
        self._channel.close()

    def _first_order(self) -> object:
        orders = self._channel.receive(self._channel.timeout_seconds)
        if not orders:
            raise UserError(
                f"The training ranks did not start within {self._channel.timeout_seconds:g} s (cluster.timeout)."
            )
        return orders[-1]  # if there are two, the second ends the run

    def _end(self, end: messages.End) -> Metrics:
        self._channel.close()
        if isinstance(end.outcome, BaseException):
            raise end.outcome
        return end.outcome or {}

    @contextmanager
    def _telling_of_mistakes(self, replica: Ranks) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            if replica.rank == 0:
                self._channel.send(0, messages.Failed(error))
            self._channel.close()
            raise
