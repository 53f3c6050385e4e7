"""Spreading work over the ranks."""

from collections.abc import Hashable, Sequence


def balanced_ranks(costs: Sequence[float], ranks: int, rounds: Sequence[Hashable] | None = None) -> list[int]:
    """A rank for each item: the largest first, each to the least loaded. Ranks wait for each other after a round."""
    rounds = rounds or [None] * len(costs)
    loads = {name: [0.0] * ranks for name in rounds}
    assigned = [0] * len(costs)
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load = loads[rounds[index]]
        assigned[index] = load.index(min(load))
        load[assigned[index]] += costs[index]
    return assigned
