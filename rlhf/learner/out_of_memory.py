"""Running out of memory in a pass: all ranks leave it at the same collective, and try again with less."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from rlhf.distributed.deepspeed_compat import before_each_collective
from rlhf.distributed.ranks import Ranks


class PassOutOfMemory(torch.OutOfMemoryError):
    """Some rank ran out of memory in a pass. Every rank raises this."""


@contextmanager
def failing_together(ranks: Ranks) -> Iterator[None]:
    """Raises `PassOutOfMemory` on all ranks if any of them runs out of memory in the block.

    ZeRO communicates in the middle of a pass, where a rank would wait for ever for one that has left. So before each of
    ZeRO's collectives, and at the block's end, the ranks ask each other over the host whether any has run out.
    """

    def ask_the_others() -> None:
        if ranks.all_reduce_any(False):
            raise PassOutOfMemory

    try:
        with before_each_collective(ask_the_others) if ranks.size > 1 else nullcontext():
            yield
    except PassOutOfMemory:
        raise
    except RuntimeError as error:
        is_on_cpu = "can't allocate memory" in str(error)  # torch has no class for this one
        if not (isinstance(error, torch.OutOfMemoryError) or is_on_cpu):
            raise
        ranks.all_reduce_any(True)  # the answer to the others' next question
        raise PassOutOfMemory from error
    ask_the_others()
