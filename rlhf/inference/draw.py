"""Drawing a token for each row, from that row's own generator."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_BLOCK = 256  # tokens of the vocabulary


def draw(probabilities: Tensor, generators: Sequence[torch.Generator | None]) -> Tensor:
    """A token id for each row of `probabilities`, which is (rows, vocabulary).

    The argmax of p / Exp(1) is a draw from p. This draws a block of the vocabulary so, and then a token in that block.
    One draw over all tokens would need a random number for each. A search of the running sum would need only one
    number, but the smallest change in rounding would then move the draw among the rare tokens.
    """
    rows, vocabulary = probabilities.shape
    block_count = math.ceil(vocabulary / _BLOCK)
    blocks = torch.nn.functional.pad(probabilities, (0, -vocabulary % _BLOCK)).view(rows, block_count, _BLOCK)
    noise = torch.empty(rows, block_count + _BLOCK, dtype=torch.float64)
    for row, generator in zip(noise, generators, strict=True):
        row.exponential_(generator=generator)
    block_noise, token_noise = noise.to(blocks.device).split([block_count, _BLOCK], dim=1)
    block = (blocks.sum(-1) / block_noise).argmax(-1)
    return block * _BLOCK + (blocks[torch.arange(rows), block] / token_noise).argmax(-1)
