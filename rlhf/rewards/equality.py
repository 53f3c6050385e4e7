"""Whether two answers are mathematically equal. Math-Verify decides, but for plain numbers, which it would round."""

import logging
import math
import re
from dataclasses import replace
from functools import lru_cache
from typing import Any

from rlhf.errors import UserError
from rlhf.rewards.final_answer import is_sentence, marked_answers, without_heading_numbers
from rlhf.rewards.numbers import bare_number, only_number, with_plain_signs, without_denied_numbers

_HAS_MATH_MODE = re.compile(r"(?<!\\)\$.*\$|\\\(|\\\[", re.DOTALL)
_UNIT_IN_WORDS = re.compile(r"\\(?:text|mbox|mathrm)|[\d}] +[a-zA-Z]{2,}|\d(?:[ckm]m|[km]g|ml)\b")
_LETTERS_AFTER_A_DIGIT = re.compile(r"\d(?!(?:[ckm]m|[km]g|ml|st|nd|rd|th)\b)[a-zA-Z]")
_SMALL_NUMBERS_TOLERANCE = 2e-5  # relative
logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeouts are off


def check_gold(gold: str) -> None:
    """Without parsing it, which takes milliseconds. Math-Verify compares as text what it cannot parse."""
    span = _gold_span(gold)
    braces = re.sub(r"\\.", "", span)
    if braces.count("{") != braces.count("}") or span.strip("$ ").casefold() in ("", "nan", "null", "n/a"):
        raise UserError(f"Math-Verify cannot read the answer {gold!r:.80}")


def is_equal(gold: str, response: str) -> bool:
    """`response` is without its reasoning."""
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
        if only_number(marked.text) == gold_number and not (is_factorial or is_product):  # with a unit
            return True
    expected = _parsed_gold(gold)
    if marked is None:
        given = _parse(_plain_prose(without_heading_numbers(response)))
    elif marked.marker == "tags" and is_sentence(marked.text):
        given = _parse(_plain_prose(marked.text))
    else:
        given = _parse_span(_with_earlier_boxes(response, expected[0]) or marked.text)
    # The worker's own timeout stops this, and is reported. Math-Verify's would pass for a wrong answer.
    return verify(expected, given, timeout_seconds=None) and not _small_numbers_differ(expected[0], given[0])


def _plain_prose(text: str) -> str:
    """Math-Verify would take the first number after "Answer:", which here has been found to mark nothing."""
    return re.sub(r"(?i)answer[ *_]{0,3}:", " ", without_denied_numbers(with_plain_signs(text)))


def _small_numbers_differ(expected: Any, given: Any) -> bool:
    """Math-Verify compares decimals to six places, at which all very small numbers are equal."""
    first, second = _numbers_in(expected), _numbers_in(given)
    return len(first) == len(second) and any(
        max(abs(a), abs(b)) < 0.01 and not math.isclose(a, b, rel_tol=_SMALL_NUMBERS_TOLERANCE, abs_tol=1e-100)
        for a, b in zip(first, second, strict=True)
    )


def _numbers_in(value: Any) -> list[float]:
    """The real numbers that a parsed value is, lists or is equated to, in order of size."""
    from sympy import Eq, FiniteSet, Interval, Tuple

    if isinstance(value, Eq | FiniteSet | Interval | Tuple):
        return sorted(number for part in value.args for number in _numbers_in(part))
    try:
        return [float(value.doit())]
    except (TypeError, AttributeError):  # it has a variable, or is a text
        return []


def _gold_span(gold: str) -> str:
    """A worked solution may box several values, which together are its answer."""
    boxes = [marked.text for marked in marked_answers(gold) if marked.marker == "box"]
    if boxes:
        return boxes[0] if len(set(boxes)) == 1 else gold
    return gold.rpartition("####")[2].strip()


@lru_cache(maxsize=4096)
def _parsed_gold(gold: str) -> list[Any]:
    span = _gold_span(gold)
    return _parse_span(span) or [span]


def _with_earlier_boxes(response: str, expected: Any) -> str:
    """Where the gold answer is a set of n values, a response may give them in its last n boxes."""
    count = len(expected.args) if getattr(expected, "is_FiniteSet", False) else 1
    spans = [marked for marked, _ in zip(marked_answers(response), range(count), strict=False)]
    is_one_each = all(marked.marker == "box" and "," not in marked.text for marked in spans)
    return ", ".join(marked.text for marked in reversed(spans)) if is_one_each and len(spans) == count else ""


def _parse_span(span: str) -> list[Any]:
    if (number := bare_number(span)) is not None:
        span = f"{number:f}"  # it would read the e of 1e-05 as Euler's number
    span = span.replace("√", "\\sqrt ")
    is_latex = _HAS_MATH_MODE.search(span) or "\\boxed" in span
    return _parse(span if is_latex else f"\\boxed{{{span}}}", drops_units=bool(_UNIT_IN_WORDS.search(span)))


def _parse(text: str, drops_units: bool = True) -> list[Any]:
    """Math-Verify's list of units has letters such as m, t and ab, so it would read the product 2ab as 2."""
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse

    latex = LatexExtractionConfig()
    latex = replace(latex, normalization_config=replace(latex.normalization_config, units=drops_units))
    return parse(text, [latex, ExprExtractionConfig()], parsing_timeout=None)
