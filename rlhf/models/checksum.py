"""A checksum of a tensor's exact bits, computed on its own device."""

from functools import cache

import torch
from torch import Tensor

_CHUNK_ELEMENTS = 1 << 22
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}  # by an element's size in bytes


def checksum(tensor: Tensor) -> int:
    """A sum of the exact bits, weighted by position so that opposite changes do not cancel. It is 0 for all zeros."""
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    bits = tensor.detach().contiguous().view(-1).view(_INTEGERS[tensor.element_size()])
    factors = _factors(tensor.device)
    for chunk in bits.split(_CHUNK_ELEMENTS):
        total = total * 1_000_003 + (chunk * factors[: len(chunk)]).sum(dtype=torch.int32)
    return int(total)


@cache
def _factors(device: torch.device) -> Tensor:
    """An odd, pseudo-random weight for each position in a chunk."""
    index = torch.arange(1, _CHUNK_ELEMENTS + 1, dtype=torch.int32, device=device) * -1640531535
    return ((index ^ (index >> 15)) * -2048144789) | 1
