"""Small generated prompt sets, for the demo and the recipes. The set `NAME-eval` shares no row with `NAME`."""

import itertools
import random

from rlhf.seeds import permutation
from rlhf.types import Columns

PREFIX = "builtin:"
_OPENINGS = ("", "Overall, ", "I thought ", "Honestly, ", "In the end, ", "For me, ")
_SUBJECTS = (
    *("the film", "this movie", "the plot", "the acting", "the script", "the ending", "the sequel", "the cast"),
    *("the dialogue", "the story", "the soundtrack", "the first hour", "this remake", "the lead actor"),
)
_VERBS = ("is", "was", "feels", "seemed", "has", "turned out")


def _sums() -> list[Columns]:
    # Split by unordered pair, so that no held-out sum is trained on with its terms swapped.
    pairs = list(itertools.combinations_with_replacement(range(10, 100), 2))
    ordered = [pair[::-1] if index % 2 else pair for index, pair in enumerate(pairs)]
    return [_sum(a, b) for a, b in ordered]


def _long_sums() -> list[Columns]:
    terms = random.Random(0).sample(range(100_000, 500_000), 8000)
    return [_sum(a, b) for a, b in zip(terms[::2], terms[1::2], strict=True)]


def _sum(a: int, b: int) -> Columns:
    return {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}


def _reviews() -> list[Columns]:
    texts = (f"{opening}{subject} {verb}" for opening, subject, verb in itertools.product(_OPENINGS, _SUBJECTS, _VERBS))
    return [{"prompt": text[0].upper() + text[1:]} for text in texts]


# For each set, the function that makes its rows, and how many of the rows are held out.
_SETS = {"addition": (_sums, 200), "long-addition": (_long_sums, 64), "reviews": (_reviews, 64)}
NAMES = [f"{PREFIX}{name}{suffix}" for name in _SETS for suffix in ("", "-eval")]


def builtin_rows(source: str) -> list[Columns]:
    name = source.removeprefix(PREFIX).removesuffix("-eval")
    make_rows, held_out_count = _SETS[name]
    rows = make_rows()
    rows = [rows[index] for index in permutation(len(rows), name)]
    return rows[:held_out_count] if source.endswith("-eval") else rows[held_out_count:]
