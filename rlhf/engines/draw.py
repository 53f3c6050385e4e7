"""Drawing a token for each row, from that row's own generator."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_BLOCK = 256


def draw(probabilities: Tensor, generators: Sequence[torch.Generator | None]) -> Tensor:
    """An exponential race among blocks of the vocabulary, and another within the winner.

    One race over all tokens would need a random number for each. A search of the running sum would need only one,
    but the smallest change in rounding would then move the draw among the rare tokens.
    """
    rows, count = len(probabilities), math.ceil(probabilities.shape[1] / _BLOCK)
    blocks = torch.nn.functional.pad(probabilities, (0, -probabilities.shape[1] % _BLOCK)).view(rows, count, _BLOCK)
    times = torch.empty(rows, count + _BLOCK, dtype=torch.float64)
    for row, generator in zip(times, generators, strict=True):
        row.exponential_(generator=generator)
    among, within = times.to(blocks.device).split([count, _BLOCK], dim=1)
    block = (blocks.sum(-1) / among).argmax(-1)
    return block * _BLOCK + (blocks[torch.arange(rows), block] / within).argmax(-1)
