"""Batching rows for a model that needs them padded to one length."""

from collections.abc import Iterator, Sequence

from rlhf.dist import groups

_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
_MOST_PADDING = 0.15


def batches_of_like_length(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Batches of indices, the longest first, within a budget of tokens and with little padding."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        width, budget = lengths[batch[0]] if batch else 0, _BATCH_TOKENS[groups.device().type]
        is_ragged = lengths[index] < (1 - _MOST_PADDING) * width and width * len(batch) > budget / 8
        if is_ragged or (batch and width * (len(batch) + 1) > budget):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
