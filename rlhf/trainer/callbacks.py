"""The user's callbacks, which may end the run, generate, or change the weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rlhf.console import user_prints
from rlhf.dist import groups
from rlhf.dist.shards import own_shard
from rlhf.dist.stop import agreed
from rlhf.errors import UserError
from rlhf.infer.fingerprint import checksum
from rlhf.types import Metrics
from rlhf.user_code import where


class Outcome(NamedTuple):
    ends_run: bool = False
    edited_weights: bool = False


class Callbacks:
    def __init__(self, callbacks: Sequence[Any]) -> None:
        if odd := [each for each in callbacks if not (hasattr(each, "on_step") or hasattr(each, "on_evaluation"))]:
            raise UserError(f"A callback needs a method on_step or on_evaluation, and {odd[0]!r:.60} has neither.")
        self._callbacks = list(callbacks)

    def tell(self, event: str, trainer: Any, metrics: Metrics) -> Outcome:
        """Every rank calls this, and gets the same outcome."""
        methods = [getattr(callback, event) for callback in self._callbacks if hasattr(callback, event)]
        if not methods:
            return Outcome()
        before = _checksums(trainer.model)
        with agreed(), user_prints():
            try:
                answers = [method(trainer, {"step": trainer.step, **metrics}) for method in methods]
            except Exception as error:
                raise UserError(f"A callback's {event} raised {where(error)}") from error
        return Outcome(groups.any_rank(any(answers)), groups.any_rank(_checksums(trainer.model) != before))


def _checksums(model: Any) -> list[int]:
    """An edit through `.data` leaves no other trace."""
    shards = map(own_shard, (*model.parameters(), *model.buffers()))
    return [checksum(shard) for shard in shards if shard.numel()]
