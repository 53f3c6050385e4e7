"""The order in which a run takes its rows. It follows from the step alone, so no checkpoint records a position."""

import math
from array import array
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from pathlib import PurePath

from rlhf.config.datasets import DataSet
from rlhf.utils.seeds import permutation


def indices_for_step(size: int, step: int, count: int, seed: int | None) -> list[int]:
    """Which `count` of `size` rows belong to `step`, which counts from 1. With no seed, they keep the file's order."""
    return [_index_at(position, size, seed) for position in range((step - 1) * count, step * count)]


def indices_within_epoch(size: int, step: int, count: int, seed: int | None) -> list[int]:
    """The same, but no step goes past the end of a pass, so the last step of each may be smaller."""
    epoch, number = divmod(step - 1, math.ceil(size / count))
    positions = range(number * count, min((number + 1) * count, size))
    return [_index_at(epoch * size + position, size, seed) for position in positions]


def mixed_indices(sizes: Sequence[int], weights: Sequence[float], step: int, count: int, seed: int | None) -> list[int]:
    """Returns a step's rows from data sets that lie end to end. Each always has its share of the rows, to about one.

    A source's draw k comes at the time (k + 1/2) / share, and the draws are taken in the order of time. Each source
    makes passes of its own.
    """
    shares = [Fraction(weight) / sum(map(Fraction, weights)) for weight in weights]
    first = (step - 1) * count
    earlier = max(first - len(sizes), 0)  # a time by which fewer than `first` draws have come
    drawn = [math.floor(earlier * share + Fraction(1, 2)) for share in shares]
    chosen = []
    for position in range(sum(drawn), first + count):
        source = min(range(len(sizes)), key=lambda entry: (drawn[entry] + Fraction(1, 2)) / shares[entry])
        if position >= first:
            own_seed = None if seed is None else seed + source
            chosen.append(sum(sizes[:source]) + _index_at(drawn[source], sizes[source], own_seed))
        drawn[source] += 1
    return chosen


def dataset_names(datasets: Sequence[DataSet]) -> list[str]:
    """The sets' names in the metrics. The sources of a list are named after their files, and a single one has none."""
    if datasets[0].key.startswith("data.train."):
        return [dataset.name for dataset in datasets]
    if len(datasets) == 1:
        return []
    files = [PurePath(dataset.paths[0].strip("<>").partition("@")[0]).name for dataset in datasets]
    names = [file.partition(".")[0] or "data" for file in files]
    return [name if names.count(name) == 1 else f"{name}-{number}" for number, name in enumerate(names, start=1)]


def _index_at(position: int, size: int, seed: int | None) -> int:
    epoch, index = divmod(position, size)
    return index if seed is None else _shuffled_order(size, seed, epoch)[index]


@lru_cache(maxsize=64)
def _shuffled_order(size: int, seed: int, epoch: int) -> Sequence[int]:
    return array("Q", permutation(size, seed, "data", epoch))
