"""The `math` grader's comparison: it finds the final expression, compares its unit, and then compares its value."""

import itertools
import re
from functools import lru_cache

from rlhf.errors import UserError
from rlhf.rewards import numbers
from rlhf.rewards.expressions import are_equal
from rlhf.rewards.final_answer import MATH_MODE, MAX_ANSWER_CHARS, is_sentence, marked_answers, prose_to_grade
from rlhf.rewards.units import NO_UNIT, PERCENT, Unit, read_unit, units_agree

# What people write in a cell whose answer they do not have. As an answer, such a word goes in \text{}.
_PLACEHOLDER = re.compile(
    r"None|NA|(?i:[-\s?.…_*#\u2013\u2014]*|x{3,}|\W*(?:(?:to ?do|fixme|tb[adc])\b.*|nan|null|nil|n/a|na(?=>)"
    r"|unknown|missing|pending|placeholder|not ?(?:found|available|given|provided)|no answer|answer|proof|see \w+"
    r"|fill (?:me )?in)\W*)"
)
_TEXT = r"\\(?:text[a-z]*|mathrm|mbox) ?\{[^{}]*\}"
_FORMULAS = rf"(?:{MATH_MODE.pattern})(?:(?:,? and |,? or |, ?)(?:{MATH_MODE.pattern}))*"
_TERM = r"(?:\\[a-zA-Z]+|sqrt|\.{3}|[.,](?=\d)|[-+*/^=<>≤≥√π(){}\d]|(?<![a-zA-Z'])[a-zA-Z](?![a-zA-Z':]))"
# In prose: formulas in math mode, or a run of digits, operators and single letters.
_EXPRESSION = re.compile(rf"(?P<formulas>{_FORMULAS})|{_TERM}(?:(?: or |,? )?{_TERM})*+")
_SEPARATOR = re.compile(r"((?<!\\),(?!\d{3}|\\!|\})|(?<!\\);| and | or |\\text ?\{ ?(?:and|or) ?\})")
_END_OF_A_VALUE = re.compile(r"(?:(?<=[\d})\]π])|(?<=\\pi))(?=[\s\\~^%°℃℉µ\u03bcΩ€£a-zA-Z])|(?<=[a-z])(?= ?\\text)")
_UNIT_THAT_MAY_TOUCH = re.compile(r"(?:[ckm]m|[km]g|m[lL]|ft|mph|min|hrs?|k?Hz|k[JW]|m/s)\b|[%°µΩ€£]")
_ORDINAL = re.compile(r"(?<=\d)(?:st|nd|rd|th)\b")
_ARTICLE_IN_A_NUMBER = re.compile(r" and a half|\b(?:half )?a (?=[a-z]{4})")
_CURRENCY_SIGN = re.compile(r"\\\$|[€£¥₹]")
_MAX_UNIT_CHARS = 100


def check_gold(gold: str) -> None:
    """Refuse a gold answer that is a placeholder, has unbalanced braces, or is a solution that marks no answer.

    The answer is not parsed, which would take milliseconds a row. What cannot be parsed is compared as text.
    """
    span = _gold_span(gold)
    if _PLACEHOLDER.fullmatch(span.strip("$ ")):
        raise UserError(
            f"the answer {gold!r:.80} is a placeholder for a missing one. If the word is meant, put it in \\text{{}}"
        )
    if not _is_balanced(span):
        raise UserError(f"the answer {gold!r:.80} has braces that do not match")
    if len(span) > MAX_ANSWER_CHARS or (is_sentence(span) and re.search(r"[.!?]\s+[A-Z][a-z]* ", span)):
        raise UserError(f"the answer {gold!r:.80} is a solution that marks no final answer. Put that in \\boxed{{}}")


def is_equal(gold: str, response: str) -> bool:
    """Whether the final answer of `response`, from which the reasoning has been removed, equals `gold`."""
    expected = _gold_span(gold)
    marked = next(marked_answers(response), None)
    if marked is None:
        return _prose_is_equal(expected, response)
    if marked.marker == "tags" and is_sentence(marked.text):
        return _spans_are_equal(expected, marked.text) or _prose_is_equal(expected, marked.text)
    if marked.marker != "box" and marked.text.endswith("!") and _spans_are_equal(expected, marked.text[:-1]):
        return True  # outside a box, it may be an exclamation
    return _spans_are_equal(expected, marked.with_unit) or _spans_are_equal(expected, _last_boxes(response, expected))


@lru_cache(maxsize=4096)
def _gold_span(gold: str) -> str:
    """The final answer in a gold text. Where a solution boxes different values, they all count."""
    spans = list(marked_answers(gold))
    if boxes := [marked.text for marked in reversed(spans) if marked.marker == "box"]:
        return ", ".join(dict.fromkeys(boxes))
    return spans[0].text if spans and "####" not in gold else gold.rpartition("####")[2].strip()


def _last_boxes(response: str, expected: str) -> str:
    """The last n boxes as one list, where the gold answer is a set of n values. Empty unless each holds one value."""
    count = len(_SEPARATOR.findall(expected)) + 1
    if count == 1 or _without_math_mode(expected).removeprefix("\\left").startswith(("(", "[")):
        return ""
    spans = list(itertools.islice(marked_answers(response), count))
    if len(spans) != count or not all(marked.marker == "box" and "," not in marked.text for marked in spans):
        return ""
    return ", ".join(marked.text for marked in reversed(spans))


def _prose_is_equal(expected: str, text: str) -> bool:
    """Whether the last expression in a text that marks no answer, with the unit after it, is the expected one."""
    text = prose_to_grade(text)[-2 * MAX_ANSWER_CHARS :]
    gold = _gold_number(expected)
    is_value = re.compile(r"[\d\\π]" if gold else r"[\d\\π$]")  # "$x$" names a number, and does not give one
    found = [match for match in _EXPRESSION.finditer(text) if is_value.search(match[0])]
    stated = [match for match in found if not numbers.is_denied(text, *match.span())]
    ends_in_a_formula = bool(stated) and stated[-1] is found[-1] and stated[-1]["formulas"]
    if gold and not ends_in_a_formula:
        if number := numbers.last_number(text):
            return gold.equals(number)
        if stated[-1:] != found[-1:] or re.search(r"\d to \W?\d+\D*\Z", text):
            return False
    if not stated:
        return _spans_are_equal(expected, text.strip(". \n")) if len(text) < _MAX_UNIT_CHARS else False
    last = stated[-1]
    if last["formulas"] and gold and (number := numbers.last_number(text)) and _plain_number(last[0]):
        return gold.equals(number)  # which has read any scale and unit after the formula
    following = numbers.plainly_spelled(text[last.end() : last.end() + _MAX_UNIT_CHARS])
    unit = following[: read_unit(following)[1]]
    return _spans_are_equal(expected, _without_math_mode(last[0]) + (f" \\text{{{unit}}}" if unit else ""))


def _spans_are_equal(expected: str, given: str) -> bool:
    if not given.strip():
        return False
    if (gold := _gold_number(expected)) and (number := _plain_number(given)):
        return gold.equals(number)
    expected, given = _without_math_mode(expected), _without_math_mode(given)
    if _are_equal_with_units(expected, given):
        return True
    ends_in_a_letter = any(re.search(r"\d [a-zA-Z](?:\^\S+)?$", span) for span in (expected, given))
    return ends_in_a_letter and are_equal(expected, given)  # "2 m" may also be the product m + m


def _are_equal_with_units(expected: str, given: str) -> bool:
    # Beside "5 cm", the m of "5m" is a unit. Beside "5", it is a variable.
    has_unit = any(_without_units(span, letters_are_units=False)[1] for span in (expected, given))
    expected, gold_units = _without_units(expected, has_unit)
    given, units = _without_units(given, has_unit)
    pairs = (
        zip(gold_units, units, strict=True) if len(gold_units) == len(units) else itertools.product(gold_units, units)
    )
    if not all(itertools.starmap(units_agree, pairs)):
        return False
    if are_equal(expected, given):
        return True
    if gold_units == [PERCENT] and not units:
        return are_equal(f"({expected})/100", given)
    return units == [PERCENT] and not gold_units and are_equal(expected, f"({given})/100")


def _gold_number(span: str) -> numbers.Quantity | None:
    """Reads a gold answer as a number. In a gold answer, the variable of `x = 5` matters."""
    return None if "=" in span else _plain_number(span)


@lru_cache(maxsize=4096)
def _plain_number(span: str) -> numbers.Quantity | None:
    """The value of a span that is one number, with no variable or operator beside it."""
    number = numbers.only_number(span)
    if number is None:
        return None
    result = _ARTICLE_IN_A_NUMBER.sub("", _without_math_mode(span).rpartition("=")[2])
    result = _without_units(result, letters_are_units=False)[0]
    result = numbers.plainly_spelled(re.sub(_TEXT, " ", re.sub(r"(?<=\d)[eE](?=[-+]?\d)", "", result)))
    has_variable = not all(map(_is_a_word, re.findall(r"[^\W\d]+", result)))
    return None if has_variable or re.search(r"[!_\[\]]|\d[a-zA-Z]", result) else number


def _is_a_word(letters: str) -> bool:
    """Tells "apples" from a product of variables, such as ab, xyz or mgh, which is short, in order or has no vowel."""
    if letters.lower() in ("a", "an", "at", "in", "is", "it", "no", "of", "so", "to"):
        return letters != "a"
    is_in_order = all(first < second for first, second in itertools.pairwise(letters))
    is_function = letters in ("sin", "cos", "tan", "log", "exp")
    return len(letters) > 2 and not is_in_order and not is_function and bool(re.search("[aeiouy]", letters))


def _without_math_mode(span: str) -> str:
    """The span as bare LaTeX. Words that only lead up to its one formula, as in "It is $x$", are left out."""
    formula = re.search(_FORMULAS, span)
    if formula and re.fullmatch(r"[a-zA-Z ,:]+", span[: formula.start()]):
        is_whole = not MATH_MODE.search(span, formula.end()) and not numbers.is_denied(span, *formula.span())
        span = span[formula.start() :] if is_whole else span
    span = MATH_MODE.sub(lambda match: re.sub(r"^(?:\$+|\\[(\[])|(?:\$+|\\[)\]])$", "", match[0]), span)
    return re.sub(r"(?<!\\)\$", r"\\$", span).strip().removesuffix(".")


def _without_units(span: str, letters_are_units: bool) -> tuple[str, list[Unit]]:
    """The span without the unit or the noun after each of its values, and those units in order."""
    pieces, units = _SEPARATOR.split(_ORDINAL.sub("", span)), []
    for index in range(0, len(pieces), 2):
        piece = pieces[index].rstrip()
        closing = piece[len(piece.rstrip(")]")) :]
        value, unit = _split_off_unit(piece.removesuffix(closing), letters_are_units)
        if sign := _CURRENCY_SIGN.search(value):
            value, unit = _CURRENCY_SIGN.sub("", value), unit or read_unit("", currency=sign[0][-1])[0]
        pieces[index] = value + closing
        units += [unit] if unit else []
    return "".join(pieces), units


def _split_off_unit(piece: str, letters_are_units: bool) -> tuple[str, Unit]:
    for end in _END_OF_A_VALUE.finditer(piece, max(len(piece) - _MAX_UNIT_CHARS, 0)):
        value, tail = piece[: end.start()], piece[end.start() :]
        plain = numbers.plainly_spelled(tail)
        unit, unit_end = read_unit(plain)
        rest = plain[unit_end:]
        if not _is_balanced(tail) or not re.fullmatch(r"[a-zA-Z {}./²³]*", rest):
            continue
        if numbers.CHANGES_THE_VALUE.search(rest) or numbers.is_denied(plain, 0, 0):
            continue
        is_text = bool(re.match(r" *\{", plain)) and "\\mathb" not in tail
        words = re.findall("[a-zA-Z]+", rest)
        if not all(_is_a_word(word) or (is_text and len(word) > 1) or (word == "a" and words[1:]) for word in words):
            continue
        is_product = re.match(r"(?: [a-z]\b){2}", plain) or "\\frac" in tail  # as in "2 m g"
        follows_a_number = re.fullmatch(r"(?:.*=)?[-\d., ]+", value) and not is_product
        is_apart = plain.startswith(" ") and (follows_a_number or re.search("[a-zA-Z]{2}", plain))
        if is_text or is_apart or _UNIT_THAT_MAY_TOUCH.match(plain.lstrip()) or (unit and letters_are_units):
            return value, unit
    return piece, NO_UNIT


def _is_balanced(latex: str) -> bool:
    without_escapes = re.sub(r"\\.", "", latex)
    return without_escapes.count("{") == without_escapes.count("}")
