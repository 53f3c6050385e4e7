"""The two public collectives. They alone find their ranks by context, so that they follow `infer_guard`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch.distributed as td
from torch import Tensor

from rlhf.distributed import groups
from rlhf.distributed.ranks import Ranks

_spanned: ContextVar[Ranks | None] = ContextVar("spanned_ranks", default=None)


def all_reduce(tensor: Tensor, op: td.ReduceOp.RedOpType = td.ReduceOp.SUM) -> Tensor:
    """Reduce `tensor` in place and return it: over the tensor-parallel group in a guard, and else over the world."""
    return (_spanned.get() or groups.world()).all_reduce(tensor, op)


def broadcast(tensor: Tensor, src: int = 0) -> Tensor:
    """Overwrite `tensor` with that of rank `src` and return it. In a guard, `src` counts within the group."""
    return (_spanned.get() or groups.world()).broadcast(tensor, src)


@contextmanager
def public_collectives_span(ranks: Ranks) -> Iterator[None]:
    """Makes `all_reduce` and `broadcast` run over `ranks` for the length of the block."""
    outer = _spanned.get()
    _spanned.set(ranks)
    try:
        yield
    finally:
        _spanned.set(outer)  # not `reset`: a notebook may run enable and disable in different contexts
