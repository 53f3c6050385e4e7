"""Seeds that depend on what is sampled and never on which rank samples it."""

import hashlib
import random


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def permutation(size: int, *seed_parts: int | str) -> list[int]:
    return random.Random(derive_seed(*seed_parts)).sample(range(size), size)
