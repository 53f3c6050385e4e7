"""Small prompt sets made on the spot, for the demo and the recipes. Each `-eval` set is disjoint from its partner."""

import itertools
import random
from typing import Any

from rlhf.seeds import permutation

PREFIX = "builtin:"
_OPENINGS = ("", "Overall, ", "I thought ", "Honestly, ", "In the end, ", "For me, ")
_SUBJECTS = (
    *("the film", "this movie", "the plot", "the acting", "the script", "the ending", "the sequel", "the cast"),
    *("the dialogue", "the story", "the soundtrack", "the first hour", "this remake", "the lead actor"),
)
_VERBS = ("is", "was", "feels", "seemed", "has", "turned out")


def _sums() -> list[dict[str, Any]]:
    # Split by unordered pair, so that no held-out sum is trained on with its terms swapped.
    pairs = list(itertools.combinations_with_replacement(range(10, 100), 2))
    ordered = [pair[::-1] if index % 2 else pair for index, pair in enumerate(pairs)]
    return [_sum(a, b) for a, b in ordered]


def _long_sums() -> list[dict[str, Any]]:
    terms = random.Random(0).sample(range(100_000, 500_000), 8000)
    return [_sum(a, b) for a, b in zip(terms[::2], terms[1::2], strict=True)]


def _sum(a: int, b: int) -> dict[str, Any]:
    return {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}


def _reviews() -> list[dict[str, Any]]:
    texts = (f"{opening}{subject} {verb}" for opening, subject, verb in itertools.product(_OPENINGS, _SUBJECTS, _VERBS))
    return [{"prompt": text[0].upper() + text[1:]} for text in texts]


_SETS = {"addition": (_sums, 200), "long-addition": (_long_sums, 64), "reviews": (_reviews, 64)}
NAMES = [f"{PREFIX}{name}{suffix}" for name in _SETS for suffix in ("", "-eval")]


def builtin_rows(source: str) -> list[dict[str, Any]]:
    name = source.removeprefix(PREFIX).removesuffix("-eval")
    make, held_out = _SETS[name]
    rows = make()
    rows = [rows[index] for index in permutation(len(rows), name)]
    return rows[:held_out] if source.endswith("-eval") else rows[held_out:]
