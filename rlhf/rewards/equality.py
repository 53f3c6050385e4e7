"""Whether two answers are mathematically equal. Math-Verify decides, but for plain numbers, which it would round."""

import logging
import re
from functools import lru_cache
from typing import Any

from rlhf.errors import UserError
from rlhf.rewards.final_answer import is_sentence, marked_answers, without_heading_numbers
from rlhf.rewards.numbers import bare_number, only_number

_HAS_MATH_MODE = re.compile(r"(?<!\\)\$.*\$|\\\(|\\\[", re.DOTALL)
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
        if only_number(marked.text) == gold_number and "!" not in marked.text:  # with a unit
            return True
    expected = _parsed_gold(gold)
    if marked is None:
        given = _parse(without_heading_numbers(response))
    elif marked.marker == "tags" and is_sentence(marked.text):
        given = _parse(marked.text)
    else:
        given = _parse_span(_with_earlier_boxes(response, expected[0]) or marked.text)
    # The worker's own timeout stops this, and is reported. Math-Verify's would pass for a wrong answer.
    return verify(expected, given, timeout_seconds=None)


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
    return _parse(span if _HAS_MATH_MODE.search(span) or "\\boxed" in span else f"\\boxed{{{span}}}")


def _parse(text: str) -> list[Any]:
    from math_verify import parse

    return parse(text, parsing_timeout=None)
