"""How many host threads a rank uses."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rlhf.distributed import groups

_set_aside: list[int] = []  # the counts that `one_thread_on_gpu` will put back


@contextmanager
def one_thread_on_gpu() -> Iterator[None]:
    """A GPU rank's host work is too small to share out, and idle OpenMP threads spin on cores that other ranks need."""
    if groups.device().type != "cuda":
        yield
        return
    _set_aside.append(torch.get_num_threads())
    try:
        with _threads(1):
            yield
    finally:
        _set_aside.pop()


@contextmanager
def all_threads() -> Iterator[None]:
    """Undo `one_thread_on_gpu`, for work that does run on the host, such as an offloaded optimizer's update."""
    with _threads(_set_aside[0] if _set_aside else torch.get_num_threads()):
        yield


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if count == before:  # even setting the same count rebuilds torch's thread pools
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
