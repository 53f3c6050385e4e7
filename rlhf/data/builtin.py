"""Small generated prompt sets, for the demo and the recipes. The set `NAME-eval` shares no row with `NAME`."""

import io
import itertools
import random
from collections.abc import Callable

from PIL import Image, ImageDraw

from rlhf.types import Columns
from rlhf.utils.seeds import permutation

PREFIX = "builtin:"
_OPENINGS = ("", "Overall, ", "I thought ", "Honestly, ", "In the end, ", "For me, ")
_SUBJECTS = (
    *("the film", "this movie", "the plot", "the acting", "the script", "the ending", "the sequel", "the cast"),
    *("the dialogue", "the story", "the soundtrack", "the first hour", "this remake", "the lead actor"),
)
_VERBS = ("is", "was", "feels", "seemed", "has", "turned out")
_MOST_DOTS, _COLORS = 7, ("red", "blue", "green", "black", "orange", "purple")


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


def _functions() -> list[Columns]:
    """Functions of one line, each with its tests. Every row has a kind and a number that no other has together."""
    kinds: dict[str, Callable[[int, int], int]] = {
        "the square of x, plus {}": lambda x, n: x * x + n,
        "{} less than x": lambda x, n: x - n,
        "{} more than twice x": lambda x, n: 2 * x + n,
        "x subtracted from {}": lambda x, n: n - x,
        "the product of x and {}": lambda x, n: x * n,
        "x divided by {}, rounded down": lambda x, n: x // n,
        "whether x is a multiple of {}": lambda x, n: x % n == 0,
        "whether x is at least {}": lambda x, n: x >= n,
    }
    return [
        {
            "prompt": [{"role": "user", "content": f"Write a Python function f(x) that returns {words.format(n)}."}],
            "tests": [f"assert f({x}) == {function(x, n)}" for x in (1, n, n + 1, 250)],
        }
        for (words, function), n in itertools.product(kinds.items(), range(2, 100))
    ]


def _reviews() -> list[Columns]:
    texts = (f"{opening}{subject} {verb}" for opening, subject, verb in itertools.product(_OPENINGS, _SUBJECTS, _VERBS))
    return [{"prompt": text[0].upper() + text[1:]} for text in texts]


def _dots() -> list[Columns]:
    generator = random.Random(0)
    question = "How many dots are there? Answer with a number."
    counts = [1 + number % _MOST_DOTS for number in range(600)]
    return [{"prompt": question, "image": _picture(count, generator), "answer": str(count)} for count in counts]


def _dots_shuffled() -> list[Columns]:
    """A control, in which each row has another row's picture. No more than guessing can be learnt from it."""
    rows = _dots()
    return [row | {"image": rows[other]["image"]} for row, other in zip(rows, permutation(len(rows), 0), strict=True)]


def _picture(dots: int, generator: random.Random) -> bytes:
    """The dots lie in different cells of a grid of four by four, so none touches another."""
    image = Image.new("RGB", (256, 256), "white")
    for cell in generator.sample(range(16), dots):
        x, y = (64 * place + generator.randint(26, 38) for place in divmod(cell, 4))
        ImageDraw.Draw(image).circle((x, y), generator.randint(14, 22), fill=generator.choice(_COLORS))
    saved = io.BytesIO()
    image.save(saved, "PNG")
    return saved.getvalue()


# For each set, the function that makes its rows, and how many of the rows are held out.
_SETS = {"addition": (_sums, 200), "long-addition": (_long_sums, 64), "reviews": (_reviews, 64)}
_SETS |= {"functions": (_functions, 100), "dots": (_dots, 100), "shuffled-dots": (_dots_shuffled, 100)}
NAMES = [f"{PREFIX}{name}{suffix}" for name in _SETS for suffix in ("", "-eval")]


def builtin_rows(source: str) -> list[Columns]:
    name = source.removeprefix(PREFIX).removesuffix("-eval")
    make_rows, held_out_count = _SETS[name]
    rows = make_rows()
    rows = [rows[index] for index in permutation(len(rows), name.removeprefix("shuffled-"))]
    return rows[:held_out_count] if source.endswith("-eval") else rows[held_out_count:]
