"""Hashes: seeds that depend on what is sampled and never on which rank samples it, and digests."""

import hashlib
import random
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that is a function of `parts` alone."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def permutation(size: int, *seed_parts: int | str) -> list[int]:
    """The numbers below `size`, in an order that is a function of `seed_parts` alone."""
    return random.Random(derive_seed(*seed_parts)).sample(range(size), size)


def digest(parts: Iterable[bytes]) -> str:
    """A short hash of the parts joined together, as 12 hexadecimal digits."""
    state = hashlib.blake2b(digest_size=6)
    for part in parts:
        state.update(part)
    return state.hexdigest()


def file_checksum(path: Path) -> str:
    """A file's size and CRC-32, which is quick enough for weights. It detects accidents, but not forgery."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
        return f"{file.tell()} bytes, crc32 {crc:08x}"


def seed_generators(seed: int) -> None:
    """The global ones of Python, and of numpy and torch if they are loaded, which the user's code may draw from."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
