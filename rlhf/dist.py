"""Collectives that span the tensor-parallel group inside `infer_guard`, and the world outside it."""

from rlhf.distributed.public import all_reduce, broadcast

__all__ = ["all_reduce", "broadcast"]
