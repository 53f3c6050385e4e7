"""Batching rows for a model that needs them padded to one length."""

from collections.abc import Iterator, Sequence

from rlhf.distributed import groups

_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
_MAX_PADDING_SHARE = 0.15  # of a row. A batch that is still under an eighth of its budget may have more.


def batches_of_like_length(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Batches of indices, the longest first, within a budget of tokens and with little padding."""
    budget = _BATCH_TOKENS[groups.device().type]
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if batch:
            width = lengths[batch[0]]
            is_full = width * (len(batch) + 1) > budget
            needs_much_padding = lengths[index] < (1 - _MAX_PADDING_SHARE) * width
            is_worth_a_pass = width * len(batch) > budget / 8
            if is_full or (needs_much_padding and is_worth_a_pass):
                yield batch
                batch = []
        batch.append(index)
    if batch:
        yield batch
