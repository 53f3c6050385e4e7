"""The user's callbacks, which may end the run, generate, or change the weights."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rlhf.distributed.deepspeed_compat import own_shard
from rlhf.distributed.stop import raise_on_all_ranks
from rlhf.errors import UserError
from rlhf.models.checksum import checksum
from rlhf.sandbox.loading import where
from rlhf.train.run import TrainingRun
from rlhf.types import Metrics, Model
from rlhf.utils.console import user_prints


class Outcome(NamedTuple):
    ends_run: bool = False
    edited_weights: bool = False
    logged: Mapping[str, float] = {}  # by this rank


class Callbacks:
    def __init__(self, callbacks: Sequence[object]) -> None:
        if odd := [
            callback
            for callback in callbacks
            if not (hasattr(callback, "on_step") or hasattr(callback, "on_evaluation"))
        ]:
            raise UserError(f"A callback needs a method on_step or on_evaluation, and {odd[0]!r:.60} has neither.")
        self._callbacks = list(callbacks)
        self._logged: Metrics | None = None  # set while they are being called

    @property
    def are_running(self) -> bool:
        return self._logged is not None

    def log(self, metrics: Mapping[str, float]) -> None:
        if self._logged is None:
            raise UserError("trainer.log is for a callback's on_step or on_evaluation.")
        self._logged |= {str(name): float(value) for name, value in metrics.items()}

    def call_on_all_ranks(self, trainer: object, run: TrainingRun, event: str, metrics: Metrics) -> Outcome:
        """Calls each callback's method `event`, which is handed `trainer`. Every rank gets the same outcome."""
        methods = [getattr(callback, event) for callback in self._callbacks if hasattr(callback, event)]
        if not methods:
            return Outcome()
        model, ranks = run.models.policy.model, run.ranks
        before = _checksums(model)
        with raise_on_all_ranks(ranks), user_prints():
            self._logged = logged = dict[str, float]()
            try:
                answers = [method(trainer, {"step": run.step, **metrics}) for method in methods]
            except Exception as error:
                raise UserError(f"A callback's {event} raised {where(error)}") from error
            finally:
                self._logged = None
            if taken := [name for name in logged if name in ("step", "eval/reward", "eval/loss", *metrics)]:
                raise UserError(
                    f"A callback logs '{taken[0]}', which is one of the run's own metrics. Choose another name."
                )
        return Outcome(ranks.all_reduce_any(any(answers)), ranks.all_reduce_any(_checksums(model) != before), logged)


def _checksums(model: Model) -> list[int]:
    """An edit through `.data` leaves no other trace."""
    shards = map(own_shard, (*model.parameters(), *model.buffers()))
    return [checksum(shard) for shard in shards if shard.numel()]
