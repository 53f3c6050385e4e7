"""Finding which span of a response is its final answer. docs/rewards.md states the rule."""

import re
from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

from rlhf.rewards.number_words import IN_WORDS
from rlhf.rewards.numbers import BOUND, plainly_spelled
from rlhf.rewards.units import read_unit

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
_MAX_UNIT_CHARS = 60
_MAX_WORDS_IN_AN_ANSWER = 3  # a span with more is a sentence

_MARKER = re.compile(
    r"(?P<box>\\(?:boxed|fbox|framebox) ?\{)|(?P<tags><answer>)"
    r"|(?P<hashes>####(?!#))|(?P<line>answer[ *_]{0,3}[:\uff1a])"
    r"|(?P<sentence>\banswer (?:is|(?:would|must|should|will) be)\b(?: ?:)?)",
    re.IGNORECASE,
)
MATH_MODE = re.compile(
    r"\$\$[^$]{1,2000}\$\$|(?<![\\\d])\$(?:\\.|[^$\\\n]){1,2000}+\$(?!\d)|\\\((?:(?!\\\().){1,2000}?\\\)"
    r"|\\\[(?s:(?!\\\[).){1,2000}?\\\]"
)
_VALUE_START = re.compile(
    r"[-\u2212\u2013+$€£¥₹(\[{.\s]*(?:[\d\\√π¼-¾⅐-⅞]|sqrt\(|[a-zA-Z] ?[=^+]|[A-Z]\)?[*. ]*(?:\n|\Z))"
)
_QUALIFIER = re.compile(rf"(?i)(?:(?:{BOUND}|no|between|about|approximately|exactly|therefore|thus|indeed),? ){{0,3}}")
_VALUE_IN_WORDS = re.compile(rf"(?i){IN_WORDS}(?P<noun> [a-z]+)?")
# "Final answer:" marks an answer. "Wrong answer:", "Confidence in this answer:" and "If the answer is" do not.
_SPEAKS_OF_AN_ANSWER = re.compile(
    r"(?i)\b(?:wrong|incorrect|previous|earlier|(?:in|of|if|whether|suppose|assume|unless)(?: the| this| my)?) \Z"
)
_RETRACTION = re.compile(r"(?i)(?:[.!?\n] *\**|\bbut )(?:wait|no,|actually|oops|correction|sorry)[^\d]{0,200}\d")
_CHECK = (
    r"(?i)(?:^|(?<=[.!?\n(]))[ *#]{0,6}"
    r"(?:(?:wait,|now,?|to|as a|let's|let us|let me|we can|quick|sanity|double)[- ]){0,3}"
    r"(?:check(?:ing)?|verif(?:y|ying|ication)|confirm|proof)(?: this| that| it| (?:the|our|my) \w+)?\**[:,]"
)
_CHECK_AT_THE_END = re.compile(rf"{_CHECK}[*\s]*(?:(?![.!?] +[A-Z])[^\n]){{0,300}}+\D*\Z")
_NEW_QUESTION = re.compile(r"(?m)^[ *#\[]{0,6}(?:Question|Q|Problem|Exercise|User|Human)(?: ?\d+)?[*\]]{0,2}[:\]]")
_LONE_BULLET = re.compile(r"[*_ ]*\n\s*[-•] +(?=[^\n]*(?:\Z|\n(?!\s*[-•] )))")
_HEADING_NUMBER = r"(?:(?i:step|part|case|section) ?\d+|\d+(?:\.\d+)*(?:[.):]| -)\**(?= +\**[^\W\d]))"
_NUMBERED_TITLE = re.compile(rf"{_HEADING_NUMBER}|\d+(?:\.\d+)* [A-Z][a-z][^\n]*\n\s*\S")
_NUMBER_OF_A_HEADING = re.compile(rf"(?<=##)[ *]{{0,4}}{_HEADING_NUMBER}")
_NUMBERED_LIST = re.compile(r"(?s)1[.)]\** .*\n\W*2[.)]|\d+[.)]\** [^\n]*:\**\n")
_REMARK = re.compile(
    r"(?<=\S) \((?!or\b|at\b)|(?<!\.)[.?] (?<!\bsq\. )|! (?![-+*/\\=])|<\||</|\u2014|, as\b"
    r"|\b(?:after|because|since|which|when|for)\b|(?:,| and| but) not (?=\W?\d)|,? (?:rather than|instead of)\b"
    r"|,? and (?:the|it|that|this|he|she|they|we)\b"
)
_WORD = re.compile(r"(?<![\\\w])[^\W\d]{2,}")


class Marked(NamedTuple):
    """A span that a response marks as an answer."""

    marker: Marker
    text: str
    end: int  # the position in the response at which the span ends
    unit: str = ""  # one that stands just outside a box

    @property
    def with_unit(self) -> str:
        return f"{self.text} \\text{{{self.unit}}}" if self.unit else self.text


def without_reasoning(response: str) -> str:
    """What follows the last closing tag, up to any reasoning that is opened and never closed."""
    for opening, closing in _REASONING.items():
        response = response.rpartition(closing)[2].partition(opening)[0]
    return response


def graded_part(response: str) -> str:
    """The response without its reasoning, and without any new question that a base model asks after its answer."""
    text = without_reasoning(response)
    question = _NEW_QUESTION.search(text)
    if question is None:
        return text
    answer = text[: question.start()]
    has_answered = any(marked_answers(answer)) or re.search(r"(?m)^A: .*\d", answer)
    return answer if has_answered else text


def reasoning_opened_by(prompt: str) -> str:
    """The tag that opens reasoning, if the prompt ends with it, as under many chat templates. Otherwise empty."""
    return next((opening for opening in _REASONING if prompt.rstrip().endswith(opening)), "")


def prose_to_grade(text: str) -> str:
    """A text that marks no answer, without the numbers of its headings and without a closing check of the result."""
    text = _NUMBER_OF_A_HEADING.sub("", text)
    check = _CHECK_AT_THE_END.search(text, max(len(text) - MAX_ANSWER_CHARS, 0))
    is_after_a_result = check and re.search(r"\d", text[: check.start()]) and not _is_retracted(check[0])
    return text[: check.start()] if check and is_after_a_result else text


def is_only_checked(following: str) -> bool:
    """Whether the text after an answer has no number, other than in a check of that answer."""
    before_a_check = re.split(_CHECK, following, maxsplit=1)[0]
    return not re.search(r"\d", before_a_check) and not _is_retracted(following)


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
            span, length = _value_on_line(following, may_be_a_heading=True)
        else:
            marker = "Answer:"
            preceding = text[max(match.start() - 16, 0) : match.start()]
            if _SPEAKS_OF_AN_ANSWER.search(preceding):
                continue
            span, length = _value_on_line(following, may_be_a_heading=False)
            if _begins_a_solution(span, following[length:]) or _is_retracted(following[length:]):
                continue
        if length:
            unit = _unit_after_a_box(span, following[length:]) if marker == "box" else ""
            yield Marked(marker, span, match.end() + length, unit)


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


def _unit_after_a_box(inside: str, following: str) -> str:
    """The "cm" of `\\boxed{5} cm`, if the box holds a number with no unit of its own."""
    if not inside or re.search(r"[a-zA-Z%°]", re.sub(r"\\(?:d?frac|sqrt|pi)", "", inside)):
        return ""
    text = plainly_spelled(following[:_MAX_UNIT_CHARS].replace("$", ""))
    return text[: read_unit(text)[1]].replace("{", "").replace("}", "")


def _inside_tags(following: str) -> tuple[str, int]:
    inside, closing, _ = following.partition("</answer>")
    if not closing or not inside.strip():
        return "", 0
    return inside.strip(), len(inside + closing)


def _value_on_line(following: str, may_be_a_heading: bool) -> tuple[str, int]:
    """The line up to any remark, if it starts with a value and is not a numbered heading, such as "#### 2. Check"."""
    bullet = _LONE_BULLET.match(following)
    rest = following[bullet.end() if bullet else 0 :].lstrip("*_` \t\r\n")
    line = rest.partition("\n")[0]
    formula = MATH_MODE.match(line)
    remark = _REMARK.search(line, formula.end() if formula else 0)
    span = line[: remark.start()] if remark else line
    in_words = _VALUE_IN_WORDS.fullmatch(_trimmed(span))
    if may_be_a_heading:
        is_checked = re.search(rf"{_CHECK}.*\d\W*\Z", line) and line == rest.rstrip()  # "#### 18. Check: 9 + 9"
        is_heading = _NUMBERED_TITLE.match(rest) and not is_checked
        is_value = bool((_VALUE_START.match(rest) and not is_heading) or (in_words and not in_words["noun"]))
    else:
        value = _QUALIFIER.sub("", rest, count=1)
        is_value = bool((_VALUE_START.match(value) and not _NUMBERED_LIST.match(value)) or in_words)
    return (_trimmed(span), len(following) - len(rest) + len(span)) if is_value else ("", 0)


def _is_retracted(following: str) -> bool:
    """Whether the text goes on to correct itself, as in "Wait, it is 18". "Wait, let me check" corrects nothing."""
    return any(not re.search(r"(?i)check|verify", retraction) for retraction in _RETRACTION.findall(following))


def _begins_a_solution(span: str, rest: str) -> bool:
    """`Answer:` also heads worked solutions, whose first line is a sentence or a step of the working."""
    has_more_lines = bool(rest.partition("\n")[2].strip())
    return is_sentence(span) or ("=" in span and has_more_lines)


def is_sentence(span: str) -> bool:
    """Whether the span is prose. A long number in words, and the words in a formula, do not make it so."""
    words = _WORD.findall(MATH_MODE.sub("", span))
    return not _VALUE_IN_WORDS.fullmatch(span) and len(words) > _MAX_WORDS_IN_AN_ANSWER


def _trimmed(span: str) -> str:
    return span.strip().rstrip("*_`. \r")
