"""Importing DeepSpeed into our process group."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlhf.dist import groups


@contextmanager
def started_deepspeed() -> Iterator[Any]:
    import deepspeed

    # On CPU it would spend 40 s and a C++ compiler on an all-reduce that only its own launcher turns on.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    with groups.launcher_environment():
        deepspeed.init_distributed()
        yield deepspeed
