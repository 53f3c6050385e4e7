"""What a `Trainer` is on a rank that only generates."""

from collections.abc import Iterator
from contextlib import contextmanager

from rlhf.config.schema import Config, EngineConfig
from rlhf.console import noise_to, speaking
from rlhf.dist import groups
from rlhf.dist.link import Link
from rlhf.dist.ranks import Ranks
from rlhf.dist.rng import preserved_rng
from rlhf.dist.stop import StopRequest
from rlhf.dist.threads import one_thread_on_gpu
from rlhf.engines.owner import EngineOwner
from rlhf.episodes.runner import Episodes
from rlhf.episodes.user_code import UserCode
from rlhf.errors import UserError
from rlhf.models.load import resolve_dtype, to_device
from rlhf.plan.estimate import generating_ranks_keep_base
from rlhf.rollout import messages
from rlhf.rollout.collect import RolloutSettings
from rlhf.rollout.generating_rank import GeneratingLoop
from rlhf.rollout.task import training_sampling
from rlhf.rollout.weight_stream import merged_tensors, shapes_of
from rlhf.run.models import load_policy, load_policy_shapes
from rlhf.run.objects import Objects
from rlhf.special_tokens import stop_ids
from rlhf.track.folder import RunFolder
from rlhf.types import Metrics, Model, Processor


class GeneratingSide:
    """It reads no data and writes only its log. The training ranks tell it what it needs."""

    def __init__(
        self, config: Config, objects: Objects, code: UserCode | None, stop: StopRequest, ranks: Ranks, link: Link
    ) -> None:
        self._link, self._stop = link, stop
        replica = groups.split_into_replicas(ranks, config.rollout.tensor_parallel)
        setup = replica.broadcast_object(self._first_order() if replica.rank == 0 else None)
        if isinstance(setup, messages.End):
            self._end(setup)
        assert isinstance(setup, messages.Setup)
        self.output, self.step = setup.output, setup.steps_done
        self._log = RunFolder(setup.output).log

        with self._telling_of_mistakes(replica), noise_to(self._log), preserved_rng(), speaking(ranks.rank == 0):
            self.tokenizer = objects.load_tokenizer(config)
            processor = objects.load_processor(config) if setup.plan.images else None
            engine_config = EngineConfig(**config.rollout.model_dump(include=set(EngineConfig.model_fields)))
            self._owner = EngineOwner(engine_config, self.tokenizer)
            self._owner.plan = setup.plan
            model = self._start_engine_on_all_ranks(config, objects, processor, ranks)
            sampling = training_sampling(config, stop_ids(model, self.tokenizer))
            wanted, limit = setup.wants_environments, setup.prompt_limit
            self._episodes = Episodes(config, code, self.tokenizer, wanted, limit, setup.plan.length) if code else None
            if replica.rank > 0:  # a replica's first rank runs its episodes
                self._close_episodes()
        settings = RolloutSettings(config.rollout.samples, sampling, True, self._episodes, stop)
        self._rank = GeneratingLoop(config, model, self._owner, settings, ranks, link)
        if replica.rank == 0:
            shapes = None if self._rank.keeps_weights else shapes_of(merged_tensors(model))
            link.send(0, messages.Ready(self._owner.engine.max_length, shapes))

    def _start_engine_on_all_ranks(
        self, config: Config, objects: Objects, processor: Processor | None, ranks: Ranks
    ) -> Model:
        """Returns this rank's model of the policy, which has weights only where they are needed."""
        dtype, layout = resolve_dtype(config.model.dtype), self._owner.plan.layout
        assert layout
        if generating_ranks_keep_base(config, layout) or objects.model is not None:
            model = load_policy(config, objects, dtype, processor)  # in host memory
        else:
            model = load_policy_shapes(config, dtype, processor)
        if self._owner.start_on_all_ranks(model, ranks).copies_weights:
            return model
        if model.device.type == "meta":
            model = load_policy(config, objects, dtype, processor, device=groups.device())
        return to_device(model)

    def serve(self) -> Metrics:
        """Returns or raises as `fit` does on the training ranks."""
        try:
            with noise_to(self._log), self._stop.listening(), one_thread_on_gpu():
                end = self._rank.serve()
        finally:
            self._close_episodes()
        self.step = end.steps_done
        return self._end(end)

    def close(self) -> None:
        self._close_episodes()
        self._owner.close()
        self._link.close()

    def _close_episodes(self) -> None:
        if self._episodes:
            self._episodes.close()

    def _first_order(self) -> object:
        orders = self._link.receive(self._link.timeout_seconds)
        if not orders:
            raise UserError(
                f"The training ranks did not start within {self._link.timeout_seconds:g} s (cluster.timeout)."
            )
        return orders[-1]  # if there are two, the second ends the run

    def _end(self, end: messages.End) -> Metrics:
        self._link.close()
        if isinstance(end.outcome, BaseException):
            raise end.outcome
        return end.outcome or {}

    @contextmanager
    def _telling_of_mistakes(self, replica: Ranks) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            if replica.rank == 0:
                self._link.send(0, messages.Failed(error))
            self._link.close()
            raise
