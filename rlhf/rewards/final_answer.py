"""Which span of a response is its final answer. docs/rewards.md states the rule."""

import re
from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

Marker = Literal["box", "tags", "####", "Answer:"]

# How each family of models opens and closes its reasoning.
_REASONING = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
}
MAX_ANSWER_CHARS = 2000
MAX_MARKERS = 200  # only this many, from the end of a response, are looked at
_MAX_WORDS_IN_AN_ANSWER = 3  # a span with more is a sentence

_MARKER = re.compile(
    r"(?P<box>\\(?:boxed|fbox|framebox) ?\{)|(?P<tags><answer>)"
    r"|(?P<hashes>####(?!#))|(?P<line>answer[ *_]{0,3}[:\uff1a])",
    re.IGNORECASE,
)
_VALUE_START = re.compile(r"[-\u2212\u2013+$€£¥₹(\[{.\s]*(?:[\d\\√π]|sqrt\(|[a-zA-Z] ?[=^+]|[A-Z]\)?[*. ]*(?:\n|\Z))")
# "Final answer:" marks an answer. "Wrong answer:" and "Confidence in this answer:" do not.
_SPEAKS_OF_AN_ANSWER = re.compile(r"(?i)\b(?:wrong|incorrect|previous|earlier|(?:in|of)(?: the| this| my)?) \Z")
_LONE_BULLET = re.compile(r"[*_ ]*\n\s*[-•] +(?=[^\n]*(?:\Z|\n(?!\s*[-•] )))")
_HEADING_NUMBER = r"(?:(?i:step|part|case|section) ?\d+|\d+(?:\.\d+)*(?:[.):]| -)\**(?= +\**[^\W\d]))"
_NUMBERED_TITLE = re.compile(rf"{_HEADING_NUMBER}|\d+(?:\.\d+)* [A-Z][a-z][^\n]*\n\s*\S")
_NUMBER_OF_A_HEADING = re.compile(rf"(?<=##)[ *]{{0,4}}{_HEADING_NUMBER}")
_REMARK = re.compile(r"(?<=\S) \((?!or\b)|[.!?] |<\||</|\b(?:after|because|since|which|when|for)\b")
_WORD = re.compile(r"(?<![\\\w])[^\W\d]{2,}")


class Marked(NamedTuple):
    """A span that a response marks as an answer."""

    marker: Marker
    text: str
    end: int  # the position in the response at which the span ends


def without_reasoning(response: str) -> str:
    """What follows the last closing tag, up to any reasoning that is opened and never closed."""
    for opening, closing in _REASONING.items():
        response = response.rpartition(closing)[2].partition(opening)[0]
    return response


def reasoning_opened_by(prompt: str) -> str:
    """The tag that opens reasoning, if the prompt ends with it, as under many chat templates. Otherwise empty."""
    return next((opening for opening in _REASONING if prompt.rstrip().endswith(opening)), "")


def without_heading_numbers(text: str) -> str:
    return _NUMBER_OF_A_HEADING.sub("", text)


def marked_answers(text: str) -> Iterator[Marked]:
    """The spans that `text` marks as answers, the last one first."""
    for match in reversed(deque(_MARKER.finditer(text), MAX_MARKERS)):
        following = text[match.end() : match.end() + MAX_ANSWER_CHARS]
        # Each reader gives the span, and how many characters of `following` it took. With 0, nothing is marked.
        marker: Marker
        if match["box"]:
            marker = "box"
            span, length = _inside_braces(following)
        elif match["tags"]:
            marker = "tags"
            span, length = _inside_tags(following)
        elif match["hashes"]:
            marker = "####"
            span, length = _value_on_line(following)
        else:
            marker = "Answer:"
            preceding = text[max(match.start() - 16, 0) : match.start()]
            if _SPEAKS_OF_AN_ANSWER.search(preceding):
                continue
            span, length = _value_on_line(following)
            if _begins_a_solution(span, following[length:]):
                continue
        if length:
            yield Marked(marker, span, match.end() + length)


def last_answer_line(text: str) -> str:
    """What follows the last `Answer:` on its line, whatever that is."""
    labels = [match for match in _MARKER.finditer(text) if match["line"]]
    if not labels:
        return ""
    line = text[labels[-1].end() :].lstrip("*_ \t\r\n").partition("\n")[0]
    return _trimmed(line)


def _inside_braces(following: str) -> tuple[str, int]:
    """An empty box only repeats the instructions. A box that was cut off is an answer with no value."""
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", following):
        if brace[0] == "{":
            depth += 1
        elif brace[0] == "}":
            depth -= 1
        if depth == 0:
            inside = following[: brace.start()].strip()
            return (inside, brace.end()) if inside else ("", 0)
    return "", len(following)


def _inside_tags(following: str) -> tuple[str, int]:
    inside, closing, _ = following.partition("</answer>")
    if not closing or not inside.strip():
        return "", 0
    return inside.strip(), len(inside + closing)


def _value_on_line(following: str) -> tuple[str, int]:
    """The line up to any remark, if it starts with a value and is not a numbered heading, such as "#### 2. Check"."""
    bullet = _LONE_BULLET.match(following)
    rest = following[bullet.end() if bullet else 0 :].lstrip("*_` \t\r\n")
    if not _VALUE_START.match(rest) or _NUMBERED_TITLE.match(rest):
        return "", 0
    span = _REMARK.split(rest.partition("\n")[0], maxsplit=1)[0]
    return _trimmed(span), len(following) - len(rest) + len(span)


def _begins_a_solution(span: str, rest: str) -> bool:
    """`Answer:` also heads worked solutions, whose first line is a sentence or a step of the working."""
    has_more_lines = bool(rest.partition("\n")[2].strip())
    return is_sentence(span) or ("=" in span and has_more_lines)


def is_sentence(span: str) -> bool:
    return len(_WORD.findall(span)) > _MAX_WORDS_IN_AN_ANSWER


def _trimmed(span: str) -> str:
    return span.strip().rstrip("*_`. \r")
