"""The mesh: how the training ranks are arranged along each axis of parallelism."""

from dataclasses import dataclass
from typing import Self

from rlhf.distributed.groups import consecutive_ranks
from rlhf.distributed.ranks import ALONE, Ranks
from rlhf.types import MemoryPlan


@dataclass(frozen=True)
class Mesh:
    """The sets of ranks that this rank belongs to. Code names the axis that it means, even where two are equal."""

    world: Ranks  # all the training ranks, which make their passes in lockstep
    data: Ranks  # those that each compute a part of the gradient, which ZeRO averages
    shards: Ranks  # those that each hold a part of every weight
    sequence: Ranks = ALONE  # neighbours that pool their samples, and each run a part of every pack's tokens
    experts: Ranks = ALONE  # neighbours that each run some of a layer's experts, on the tokens of all

    @classmethod
    def of(cls, ranks: Ranks, memory: MemoryPlan) -> Self:
        """All of `ranks` call this together."""
        sequence, experts = (
            consecutive_ranks(ranks, size) if size > 1 else ALONE
            for size in (memory.sequence_parallel, memory.expert_parallel)
        )
        return cls(ranks, ranks, ranks if memory.zero_stage == 3 else ALONE, sequence, experts)
