"""The life cycle of an engine, which training and the batch jobs share."""

from contextlib import nullcontext
from dataclasses import replace

from rlhf.config.schema import EngineConfig
from rlhf.distributed import groups
from rlhf.distributed.ranks import ALONE, Ranks
from rlhf.errors import UserError
from rlhf.inference.interface import Engine, EnginePlan, Offload
from rlhf.inference.select import check_engine_settings, start_engine_on_all_ranks
from rlhf.types import Model, PolicyWeights, Tokenizer


class EngineOwner:
    """Starts an engine, loads it, closes it when a load fails, and starts another when one is next needed.

    vLLM is wholly awake as it starts and as it closes, so `make_room` is entered at both times.
    """

    def __init__(self, config: EngineConfig, tokenizer: Tokenizer, make_room: Offload = nullcontext) -> None:
        self.config, self.plan = config, EnginePlan()
        self.replica = ALONE  # the ranks that share the engine
        self.tokenizer, self._make_room = tokenizer, make_room
        self._engine: Engine | None = None

    @property
    def engine_name(self) -> str | None:
        return self._engine.name if self._engine else None

    @property
    def is_running(self) -> bool:
        return self._engine is not None and not self._engine.is_closed

    @property
    def engine(self) -> Engine:
        if self._engine is None or self._engine.is_closed:
            raise UserError(
                "The generation engine was closed, after a failed weight sync or to make room for another engine. "
                "Enter infer_guard again to start a new one."
            )
        return self._engine

    @property
    def shares_weights(self) -> bool:
        """Whether vLLM reads the trainer's own tensors, or will try to when it starts."""
        if self.is_running:
            return self.engine.shared is not None
        if self.config.share_weights == "auto":
            return self.plan.shares_weights
        return self.config.share_weights and not self.plan.is_batch_job

    def start_on_all_ranks(self, model: Model, ranks: Ranks, offloads_model: bool = False) -> Engine:
        """Does nothing if the engine is running. All of `ranks` choose the same kind of engine."""
        if not self.is_running:
            check_engine_settings(self.config)
            self.replica = groups.split_into_replicas(ranks, self.config.tensor_parallel)
            plan = replace(self.plan, shares_weights=self.shares_weights)
            with self._make_room():
                self._engine = start_engine_on_all_ranks(
                    model, self.tokenizer, self.config, plan, offloads_model, self._make_room, ranks, self.replica
                )
        return self.engine

    def load(self, weights: PolicyWeights, offload_model: Offload = nullcontext) -> None:
        engine = self.engine
        try:
            engine.load(weights, offload_model)
        except BaseException:
            self.close()  # what the engine holds is now unknown, and a reload that was cut short leaves it broken
            raise

    def sleep(self) -> None:
        if self._engine:
            self._engine.sleep()

    def close(self) -> None:
        if self.is_running:
            with self._make_room():
                self.engine.close()
