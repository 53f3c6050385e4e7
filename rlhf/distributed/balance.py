"""Spreading work over the ranks."""

from collections.abc import Hashable, Sequence
from typing import TypeVar

from rlhf.distributed.ranks import Ranks

T = TypeVar("T")


def balanced_ranks(costs: Sequence[float], ranks: int, rounds: Sequence[Hashable] | None = None) -> list[int]:
    """A rank for each item. The costliest item is placed first, and each goes to the least loaded rank.

    `rounds` gives each item's round, such as its minibatch. The ranks wait for each other at the end of a round, so
    each round is balanced by itself.
    """
    rounds = rounds or [None] * len(costs)
    loads = {name: [0.0] * ranks for name in rounds}
    assigned = [0] * len(costs)
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load = loads[rounds[index]]
        assigned[index] = load.index(min(load))
        load[assigned[index]] += costs[index]
    return assigned


def rebalance_across_ranks(items: Sequence[T], costs: Sequence[int], rounds: Sequence[int], ranks: Ranks) -> list[T]:
    """Moves items so that, in each round, all ranks have about the same cost. Returns this rank's new items."""
    by_rank = ranks.gather(list(zip(costs, rounds, strict=True)))
    destinations = ranks.scatter(_destinations(by_rank) if by_rank else [])
    outgoing: list[list[T]] = [[] for _ in range(ranks.size)]
    for item, destination in zip(items, destinations, strict=True):
        outgoing[destination].append(item)
    return [item for incoming in ranks.all_to_all(outgoing) for item in incoming]


def _destinations(by_rank: list[list[tuple[int, int]]]) -> list[list[int]]:
    """Returns, from the cost and the round of each item on each rank, the rank that is to have it."""
    costs, rounds = zip(*(pair for pairs in by_rank for pair in pairs), strict=True)
    destinations = iter(balanced_ranks(costs, len(by_rank), rounds))
    return [[next(destinations) for _ in pairs] for pairs in by_rank]
