"""The mesh: how the training ranks are arranged along each axis of parallelism."""

from dataclasses import dataclass
from typing import Self

from rlhf.distributed.ranks import ALONE, Ranks


@dataclass(frozen=True)
class Mesh:
    """The sets of ranks that this rank belongs to. Code names the axis that it means, even where two are equal."""

    world: Ranks  # all the training ranks, which make their passes in lockstep
    data: Ranks  # those that take different samples, and average their gradients
    shards: Ranks  # those that each hold a part of every weight

    @classmethod
    def data_parallel(cls, ranks: Ranks, zero_stage: int) -> Self:
        return cls(world=ranks, data=ranks, shards=ranks if zero_stage == 3 else ALONE)
