"""Reading one plain number, however it is spelled. A number that is part of an expression is not read."""

import re
from decimal import Decimal

_CURRENCY = "$€£¥₹"
_CONTEXT_CHARS = 24  # how far before a number to look for an operator

# Notation that does not change a value, such as LaTeX's spacing, with what replaces it. The order matters.
_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\{,\}", ","),
        (r"\\!", ""),
        (r"\\[,;: ]|~|[\u00a0\u2009\u202f]", "\u2009"),
        (r"(?<=\d,)\u2009(?=\d{3}(?!\d))", ""),
        (r"(?<=\d)(?:\u2009 ?|['\u2019])(?=\d{3}(?!\d))", ","),
        (r"\u2009", " "),
        (r"\\(?=[$%])", ""),
        (r"\^ ?\{?\\circ\}?|\\degree", "°"),
        (r"\\(?:text[a-z]*|math[a-z]+|mbox|boxed|fbox|framebox|underline|bm) ?\{", "{"),
        (r"\\(?:approx|[Rr]ightarrow|implies)|≈|[-=]>", "="),
        (r"\\(?:[()\[\]\\]|(?:left|right|q?quad|displaystyle|therefore|euro|pounds|checkmark)(?![a-z]))", " "),
        (r"\\(?:begin|end)\{[a-z*]+\}", " "),
        (r"(?<!\d)\*\*|\*\*(?!\d)|`", ""),
        (r"(?<![a-zA-Z\\])(?:[kcm]?m|ft)[23]\b", "m"),
        (r"(?<![a-zA-Z\\])([ms]|[a-z]{2,12})(\}?)(?:\^\{?[23]\}?|[²³])", r"\1\2"),  # the power of a unit
    ]
]
# The digits may be grouped in the Western way (1,234,567) or the Indian way (12,34,567).
_NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)}}])-[{_CURRENCY}]?)?"
    r"(?P<digits>(?:(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3})(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?P<exponent>[eE][-+]?\d{1,3}(?!\d))?"
)
_OPERATOR = r"[-+*/\u00d7÷·^±]"
# What stands before or after a number that is only part of an expression.
_OPERAND_BEFORE = re.compile(
    rf"(?:(?:[\d)]|(?<![\w'])[b-zA-Z]) ?{_OPERATOR}|\d \*|\d ?x|[\^√∛/±]|\\[a-zA-Z]+(?:\[\d\])?"
    r"|\bsqrt|\b(?:minus|negative))"
    rf"[ ({{{_CURRENCY}]*\Z|(?:\d[:,.]|\}}\{{|-\(|[\w}}]_\{{|\d\*\*)\Z"
)
_OPERAND_AFTER = re.compile(
    rf"\}}? ?(?:{_OPERATOR} ?[\d({{\\√π]|[+*^] ?[a-z]\b|\\[a-zA-Z]|[π√½⅓⅔¼¾⁰¹²³⁴-⁹⁻万亿])"
    r"|\(|[:,.]\d"
    r"|(?:[bcfijknqrtuwxyzBKMXY]| [bijknqrtxyzBKM]|a|bn)\b"  # a variable, or a scale
    r"|[ {]*(?i:hundred|thousand|million|billion|trillion|pi|squared|cubed|factorial|and a half)s?\b"
)
_AMOUNT = rf"[-{_CURRENCY}]{{0,2}}\d+(?:[.,]\d+)*"
_DENIED = re.compile(rf"(?i)\b(?:not|(?:more|less|fewer|greater) than|between {_AMOUNT} and) {_AMOUNT}")
_CHANGES_THE_VALUE = re.compile(r"[<>≤≥≠±√∞^\\|]|\w-$|\b(?:not|than|least|most|over|under|or|half|twice)\b")


def with_plain_signs(text: str) -> str:
    """Writes "negative 5" and "5 below zero" as -5. In "10 minus 5" the word is an operator, and stays."""
    text = re.sub(r"[\u2212\u2013]", "-", text)
    text = re.sub(r"(?i)\bnegative (?=\d)|(?:^|(?<=\bis )|(?<=\bto )|(?<=[:=] ))minus (?=\d)", "-", text)
    return re.sub(r"(?<![\d.,-])(\d+(?:\.\d+)?)((?: degrees)?) below zero", r"-\1\2", text)


def without_denied_numbers(text: str) -> str:
    """Blank out "not 18", "more than 18" and "between 10 and 18", none of which gives 18 as the answer."""
    return _DENIED.sub("?", text)


def last_number(text: str) -> Decimal | None:
    """The last number in the text. None if there is none, or if it belongs to an expression, as in 3/8."""
    text = without_denied_numbers(_plainly_spelled(text))
    numbers = list(_NUMBER.finditer(text))
    return _value(numbers[-1]) if numbers else None


def only_number(span: str) -> Decimal | None:
    """The value of a span that is one number, perhaps with a unit or as the result of an equation."""
    span = _plainly_spelled(span).strip()
    working, _, result = span.rpartition("=")
    is_inequality = working.endswith(("<", ">", "!"))
    has_several_equations = re.search(r"=.*(?:[,;]\s|\band\b|\bor\b|,[a-z])", working)
    if is_inequality or has_several_equations:
        return None
    result = re.sub(r"(?<=\d) (?=\d{3}(?!\d))", ",", result.strip())  # "1 200" is 1,200
    result = re.sub(rf"^([{_CURRENCY}{{ ]*)- ", r"\1-", result)  # "- 5" is -5
    numbers = list(_NUMBER.finditer(result))
    if len(numbers) != 1:
        return None
    before, after = result[: numbers[0].start()], result[numbers[0].end() :]
    if _CHANGES_THE_VALUE.search(before) or _CHANGES_THE_VALUE.search(after):
        return None
    return _value(numbers[0])


def bare_number(span: str) -> Decimal | None:
    """The value of a span that is a number and nothing else."""
    number = _NUMBER.fullmatch(_plainly_spelled(span).strip("$ "))
    return _value(number) if number else None


def _plainly_spelled(text: str) -> str:
    text = with_plain_signs(text)
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def _value(number: re.Match[str]) -> Decimal | None:
    """The value of a match of `_NUMBER`, or None if the text around it makes it part of an expression."""
    before = number.string[max(number.start() - _CONTEXT_CHARS, 0) : number.start()]
    if _OPERAND_BEFORE.search(before) or _OPERAND_AFTER.match(number.string, number.end()):
        return None
    sign = "-" if number["minus"] else ""
    return Decimal(sign + number["digits"].replace(",", "") + (number["exponent"] or ""))
