"""Whether two answers are mathematically equal. Math-Verify decides, except for plain numbers, which it would round."""

from __future__ import annotations

import itertools
import logging
import math
import re
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, TypeAlias

from rlhf.errors import UserError
from rlhf.rewards.final_answer import is_sentence, marked_answers, without_heading_numbers
from rlhf.rewards.numbers import bare_number, only_number, with_plain_signs, without_denied_numbers

if TYPE_CHECKING:
    from sympy import Basic, MatrixBase

    Parsed: TypeAlias = Basic | MatrixBase | str  # Math-Verify gives the text itself where it cannot parse it

_HAS_MATH_MODE = re.compile(r"(?<!\\)\$.*\$|\\\(|\\\[", re.DOTALL)
_UNIT_IN_WORDS = re.compile(r"\\(?:text|mbox|mathrm)|[\d}] +[a-zA-Z]{2,}|\d(?:[ckm]m|[km]g|ml)\b")
_LETTERS_AFTER_A_DIGIT = re.compile(r"\d(?!(?:[ckm]m|[km]g|ml|st|nd|rd|th)\b)[a-zA-Z]")
_SMALL_NUMBERS_TOLERANCE = 2e-5  # relative
logging.getLogger("math_verify").setLevel(logging.ERROR)  # or Math-Verify warns that its timeouts are off


def check_gold(gold: str) -> None:
    """Refuse a gold answer that is missing or has unbalanced braces.

    The answer is not parsed, which would take milliseconds a row. Math-Verify compares as text what it cannot parse.
    """
    span = _gold_span(gold)
    without_escapes = re.sub(r"\\.", "", span)
    is_unbalanced = without_escapes.count("{") != without_escapes.count("}")
    is_missing = span.strip("$ ").casefold() in ("", "nan", "null", "n/a")
    if is_unbalanced or is_missing:
        raise UserError(f"Math-Verify cannot read the answer {gold!r:.80}")


def is_equal(gold: str, response: str) -> bool:
    """Whether the final answer of `response`, from which the reasoning has been removed, equals `gold`."""
    from math_verify import verify

    marked = next(marked_answers(response), None)
    if marked and not marked.text:
        return False
    gold_number = bare_number(_gold_span(gold))
    if marked and gold_number is not None:
        if (number := bare_number(marked.text)) is not None:
            return number == gold_number
        is_factorial = marked.marker == "box" and "!" in marked.text
        is_product = _LETTERS_AFTER_A_DIGIT.search(marked.text)
        if only_number(marked.text) == gold_number and not (is_factorial or is_product):
            return True  # the right number, with a unit
    expected = _parsed_gold(gold)
    if marked is None:
        given = _parse(_plain_prose(without_heading_numbers(response)))
    elif marked.marker == "tags" and is_sentence(marked.text):
        given = _parse(_plain_prose(marked.text))
    else:
        given = _parse_span(_with_earlier_boxes(response, expected[0]) or marked.text)
    # reward.timeout stops a hang, and is reported. Math-Verify's timeout would pass for a wrong answer.
    return verify(expected, given, timeout_seconds=None) and not _small_numbers_differ(expected[0], given[0])


def _plain_prose(text: str) -> str:
    """Prepare a text that marks no answer. Its "Answer:" is removed, or Math-Verify would take the next number."""
    return re.sub(r"(?i)answer[ *_]{0,3}:", " ", without_denied_numbers(with_plain_signs(text)))


def _small_numbers_differ(expected: Parsed, given: Parsed) -> bool:
    """Math-Verify compares decimals to six places, at which all very small numbers are equal."""
    expected_numbers, given_numbers = _numbers_in(expected), _numbers_in(given)
    if len(expected_numbers) != len(given_numbers):
        return False
    return any(
        max(abs(a), abs(b)) < 0.01 and not math.isclose(a, b, rel_tol=_SMALL_NUMBERS_TOLERANCE, abs_tol=1e-100)
        for a, b in zip(expected_numbers, given_numbers, strict=True)
    )


def _numbers_in(value: Parsed) -> list[float]:
    """The real numbers in a parsed number, equation, set, interval or tuple, in ascending order."""
    from sympy import Eq, FiniteSet, Interval, Tuple

    if isinstance(value, str):
        return []
    if isinstance(value, Eq | FiniteSet | Interval | Tuple):
        return sorted(number for part in value.args for number in _numbers_in(part))
    try:
        return [float(value.doit())]
    except (TypeError, AttributeError):  # not a real number, as when it has a variable
        return []


def _gold_span(gold: str) -> str:
    """The final answer in a gold text. A solution that boxes different values is kept whole, since they all count."""
    boxes = [marked.text for marked in marked_answers(gold) if marked.marker == "box"]
    if boxes:
        return boxes[0] if len(set(boxes)) == 1 else gold
    return gold.rpartition("####")[2].strip()


@lru_cache(maxsize=4096)
def _parsed_gold(gold: str) -> list[Parsed]:
    span = _gold_span(gold)
    return _parse_span(span) or [span]


def _with_earlier_boxes(response: str, expected: Parsed) -> str:
    """The last n boxes as one list, where the gold answer is a set of n values. Empty unless each holds one value."""
    count = 1
    if not isinstance(expected, str) and getattr(expected, "is_FiniteSet", False):
        count = len(expected.args)
    spans = list(itertools.islice(marked_answers(response), count))
    if len(spans) != count or not all(marked.marker == "box" and "," not in marked.text for marked in spans):
        return ""
    return ", ".join(marked.text for marked in reversed(spans))


def _parse_span(span: str) -> list[Parsed]:
    if (number := bare_number(span)) is not None:
        span = f"{number:f}"  # Math-Verify would read the e of 1e-05 as Euler's number
    span = span.replace("√", "\\sqrt ")
    is_latex = _HAS_MATH_MODE.search(span) or "\\boxed" in span
    return _parse(span if is_latex else f"\\boxed{{{span}}}", drops_units=bool(_UNIT_IN_WORDS.search(span)))


def _parse(text: str, drops_units: bool = True) -> list[Parsed]:
    """Math-Verify's units include m, t and ab, so with `drops_units` it reads the product 2ab as 2."""
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse

    latex = LatexExtractionConfig()
    latex = replace(latex, normalization_config=replace(latex.normalization_config, units=drops_units))
    return parse(text, [latex, ExprExtractionConfig()], parsing_timeout=None)
