"""Hashes: seeds that depend on what is sampled and never on which rank samples it, and digests."""

import hashlib
import random
from collections.abc import Iterable


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def permutation(size: int, *seed_parts: int | str) -> list[int]:
    return random.Random(derive_seed(*seed_parts)).sample(range(size), size)


def digest(parts: Iterable[bytes]) -> str:
    state = hashlib.blake2b(digest_size=6)
    for part in parts:
        state.update(part)
    return state.hexdigest()
