"""Reading one number with its unit, however it is spelled. A number that is part of an expression is not read."""

import re
import unicodedata
from collections import deque
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from rlhf.rewards.number_words import SCALES, in_digits
from rlhf.rewards.units import NO_UNIT, PERCENT, Unit, read_unit, units_agree

# A rounded decimal stands for an exact value if it is right to six places, and to about five digits.
ABSOLUTE_TOLERANCE = Fraction(5, 10**7)
RELATIVE_TOLERANCE = Fraction(5, 10**5)

_CURRENCY = "$\uff04€£¥₹"  # the wide dollar sign stands for LaTeX's \$, which never opens math mode
_CONTEXT_CHARS = 40  # how far from a number to look for an operator or a bound
_MAX_NUMBER_CHARS = 4000
_MAX_PASSED_OVER = 20
_SUPERSCRIPTS = str.maketrans("-123", "⁻¹²³")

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
        (r"\\\$", "\uff04"),
        (r"\$\$", " "),
        (r"\$(?=\S)([^$\n]{1,200})(?<=\S)\$(?!\d)", r"\1"),
        (r"\\%", "%"),
        (r"</?(?:b|i|u|p|em|strong|span|code)>|\\rm\b", ""),
        (r"\^ ?(?:\{\\circ\}|\\circ)|\\degree|º", "°"),
        (r"℃", "°C"),
        (r"℉", "°F"),
        (r"\\mu\b ?|\u03bc", "µ"),
        (r"\\Omega\b|\u2126", "Ω"),
        (r"\\cdot(?![a-z])|\u22c5", "·"),
        (r"\\times(?![a-z])", "\u00d7"),
        (r"\\euro\b ?", "€"),
        (r"\\pounds\b ?", "£"),
        (r"\\(?:text[a-z]*|math[a-z]+|mbox|boxed|fbox|framebox|underline|bm) ?\{", "{"),
        (r"µ\{ ?", "{µ"),
        (r"(?:^|(?<=\d)) *\\frac\{+ ?([a-zA-Z]+)\}+\{+ ?([a-zA-Z]+)\}?(\^\d)?\}", r" \1/\2\3"),  # km/h
        (r"(?<![\w.^\u00d7·*/])(?<![\u00d7·*x] )10\^(?=\{?-?\d)", "1\u00d710^"),
        (r"\\(?:approx|[Rr]ightarrow|implies)|≈|[-=]>", "="),
        (r"\\(?:[()\[\]\\]|(?:left|right|q?quad|displaystyle|therefore|checkmark)(?![a-z]))", " "),
        (r"\\(?:begin|end)\{[a-z*]+\}", " "),
        (r"(?<!\d)\*\*|\*\*(?!\d)|`", ""),
        (r"\\[dt]?frac ?(?:\{(-?[\d.]+)\}|(\d)) ?(?:\{([\d.]+)\}|(\d))", r" \1\2/\3\4"),
    ]
]
_POWER_OF_A_UNIT = re.compile(
    r"(?<![a-zA-Z\\])(?:((?:[ms]|[a-z]{2,12})\}?|h\}?(?=\^\{?-))\^(?:\{(-?[123])\}|(-?[123])(?!\d))|([kcm]?m|ft)([23])\b)"
)
# The digits may be grouped in the Western way (1,234,567) or the Indian way (12,34,567).
_DIGITS = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3})(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)}}])-[{_CURRENCY}]?(?: (?=\d+/\d))?)?(?P<digits>{_DIGITS})"
    rf"(?:(?: {{1,2}}| and )(?P<numerator>\d+)/(?P<denominator>\d+)| ?/ ?(?P<divisor>{_DIGITS})"
    r"|(?P<half>\{? and a half)|[eE](?P<exponent>[-+]?\d{1,3})(?!\d)"
    r"| ?[\u00d7·*x] ?10\^(?:[{(](?P<power>[-+]?\d{1,4})[})]|(?P<bare_power>[-+]?\d{1,4})(?!\d)))?"
    rf"(?P<scales>(?:[ {{}}]{{1,4}}(?i:{'|'.join(SCALES)})s?\b){{0,3}})"
)
_SHORT_SCALES = {"k": 10**3, "m": 10**6, "mn": 10**6, "b": 10**9, "bn": 10**9}
_SHORT_SCALE = re.compile(r"([kKMB]| ?bn)\b")
_SHORT_SCALE_OF_MONEY = re.compile(r"(?i) ?(k|mn?|bn?)\b")
_CURRENCY_BEFORE = re.compile(rf"(?:([{_CURRENCY}])|([€£¥₹\uff04]) )\Z")
_OPERATOR = r"[-+*/\u00d7÷·^±]"
# What stands before or after a number that is only part of an expression.
_OPERAND_BEFORE = re.compile(
    rf"(?:(?:[\d)]|(?<![\w'])[b-zA-Z]) ?{_OPERATOR}|\d \*|\d ?x|[\^√∛/±\u00d7·]|\\[a-zA-Z]+(?:\[\d\])?"
    r"|\bsqrt|\b(?:minus|negative))"
    rf"[ ({{{_CURRENCY}]*\Z|(?:\d[:,.]|\}}\{{|-\(|[\w}}]_\{{|\d\*\*)\Z"
)
_OPERAND_AFTER = re.compile(
    rf"\}}? ?(?:{_OPERATOR} {{0,2}}[\d({{\\√π]|[+*^\u00d7·] ?[a-z]\b|\\[a-zA-Z]|[π√⁰¹²³⁴-⁹⁻万亿])"
    r"|\(|[:,.]\d"
    r"|(?:[bcfijknqrtuwxyzXY]| [bijknqrtxyz]|a)\b"  # a variable
    r"|[ {]*(?i:pi|squared|cubed|factorial|thirds|fourths|fifths|tenths|halves|lakhs?|crores?)\b"
)
# Words that deny the value after them, or make it a bound. "Adds up to 18" and "left over 18" do neither.
BOUND = (
    r"(?:not|never|cannot|[a-z]{2,6}n['\u2019]t)(?: be| equal(?: to)?| exactly| exceed)?"
    r"|(?:more|less|fewer|greater|higher|lower|larger|smaller|bigger|longer|shorter|other) than(?: or equal to)?"
    r"|at (?:the )?(?:very )?(?:least|most|minimum|maximum)|a (?:minimum|maximum) of|(?:upwards|in excess|short) of"
    r"|(?<!the )(?:minimum|maximum)"
    r"|(?<!left )over|under|above|below|beyond|exceed(?:s|ing)?|almost|nearly|as (?:many|much|few|little) as"
    r"|(?<!add )(?<!adds )(?<!sum )(?<!sums )(?<!round )(?<!rounds )(?<!ed )(?<!ing )(?<!goes )(?<!comes )up to"
)
_DENIED_BEFORE = re.compile(
    rf"(?i)(?:\b(?:{BOUND}|between(?: \S+(?: [a-z]+)? and)?)"
    r"|(?<![-=<>])[<>]=?|[≤≥≠⩽⩾]|!=|\\(?:[lgn]eq?|[lg]t)(?:slant)?)"
    rf"(?: about| approximately)?(?:[ {{}}*{_CURRENCY}]|\\\(|\\\$)*\Z"
)
_DENIED_AFTER = re.compile(
    r"(?i)\+(?! *[\d({\\$a-z])|\+ [a-z]{3}|[ {}]*(?:[a-z%]+[ ,{}]+)?(?:(?:or|and) (?:more|less|fewer|greater|higher"
    r"|lower|above|below|over|under|up|older|younger|longer|larger|smaller)\b(?! [a-z\d])|or (?:more|fewer|less)\b"
    r"|at (?:the )?(?:least|most)\b(?! [$\d])|(?:plus|minimum|maximum)(?! *[\w$\\(]))"
)
_ALTERNATIVE = re.compile(
    rf"(?i)[ {{}}]*(?:[a-z]+ )?,? ?or[ {{}}]+(?:maybe |perhaps |possibly |[a-z] ?= ?)?[{_CURRENCY}]?| to [{_CURRENCY}]?"
)
CHANGES_THE_VALUE = re.compile(
    rf"(?i)[<>≤≥≠±√∞^\\|…]|\.\.\.|\w-$|\b(?:not|than|least|most|or|half|twice|{'|'.join(SCALES)})\b"
)


class Quantity(NamedTuple):
    """An exact number with its unit."""

    value: Fraction
    unit: Unit = NO_UNIT
    is_in_dozens: bool = False

    def equals(self, other: "Quantity") -> bool:
        """Whether the two are the same answer. A missing unit agrees with any."""
        if not units_agree(self.unit, other.unit):
            return False
        return any(_same_value(a, b) for a in self.readings(other) for b in other.readings(self))

    def readings(self, other: "Quantity") -> list[Fraction]:
        """The values that this may mean beside `other`: 50% is 50 or 0.5, and "3 dozen" is 36 or 3."""
        if self.unit == PERCENT and not other.unit:
            return [self.value, self.value / 100]
        if self.is_in_dozens and not other.is_in_dozens:
            return [self.value, self.value / 12]
        return [self.value]


def _same_value(first: Fraction, second: Fraction) -> bool:
    """Values are compared exactly, except a decimal with a fraction that no decimal can spell, such as 1/3."""
    if _is_decimal(first) == _is_decimal(second):
        return first == second
    return abs(first - second) <= min(ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE * abs(first))


def _is_decimal(value: Fraction) -> bool:
    return pow(10, value.denominator.bit_length(), value.denominator) == 0


def is_denied(text: str, start: int, end: int) -> bool:
    """Whether the words around `text[start:end]` deny it or make it a bound, as in "not 18" and "18 or more"."""
    before = _DENIED_BEFORE.search(text, max(start - _CONTEXT_CHARS, 0), start)
    return bool(before or _DENIED_AFTER.match(text, end, end + _CONTEXT_CHARS))


def last_number(text: str) -> Quantity | None:
    """The last number that the text does not deny. None if it belongs to an expression, or is one of two guesses."""
    text = _with_digits(text)
    numbers = deque(_NUMBER.finditer(text), _MAX_PASSED_OVER)
    denied = []
    while numbers:
        number = numbers.pop()
        quantity = _quantity(number)
        if is_denied(text, number.start(), number.end()):
            denied.append(quantity)
        elif quantity is None or any(other and other.equals(quantity) for other in denied):
            return None
        else:
            return None if numbers and _are_two_guesses(numbers[-1], number) else quantity
    return None


def _are_two_guesses(first: re.Match[str], second: re.Match[str]) -> bool:
    """Whether the numbers stand as in "17 or 18" or "10 to 18". "1/2 or 0.5" and "from 10 to 18" give one value."""
    text = first.string
    if not _ALTERNATIVE.fullmatch(text, first.end(), second.start()):
        return False
    if re.search(r"from \W?\Z", text[max(first.start() - _CONTEXT_CHARS, 0) : first.start()]):
        return False
    a, b = _quantity(first), _quantity(second)
    return bool(a and b and units_agree(a.unit, b.unit) and not a.equals(b))  # not "120 minutes, or 2 hours"


def only_number(span: str) -> Quantity | None:
    """The value of a span that is one number, perhaps with a unit or as the result of an equation."""
    working, _, result = _with_digits(span).strip().rpartition("=")
    is_inequality = working.endswith(("<", ">", "!"))
    has_several_equations = re.search(r"[,;]\s|\band\b|\bor\b|,[a-z]", working.partition("=")[2])
    if is_inequality or has_several_equations:
        return None
    result = re.sub(r"(?<=\d) (?=\d{3}(?![\d/]))", ",", result.strip())  # "1 200" is 1,200
    result = re.sub(rf"^([{_CURRENCY}{{ ]*)- +", r"\1-", result)  # "- 5" is -5
    numbers = list(_NUMBER.finditer(result))
    if len(numbers) != 1:
        return None
    start, end = numbers[0].span()
    if is_denied(result, start, end) or any(map(CHANGES_THE_VALUE.search, (result[:start], result[end:]))):
        return None
    return _quantity(numbers[0])


def bare_decimal(span: str) -> Decimal | None:
    """The value of a span that is one number in decimal notation, and nothing else."""
    text = plainly_spelled(span).strip(f"{_CURRENCY} ")
    is_decimal = re.fullmatch(rf"-?(?:{_DIGITS})(?:[eE][-+]?\d{{1,3}})?", text)
    return Decimal(text.replace(",", "")) if is_decimal else None


def plainly_spelled(text: str) -> str:
    """The text without notation that changes no value, and with one spelling for signs, fractions and powers."""
    text = _with_plain_signs(text)
    text = re.sub(r"[¼-¾⅐-⅞]", lambda fraction: " " + unicodedata.normalize("NFKD", fraction[0]), text)
    text = text.replace("\u2044", "/")
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return _POWER_OF_A_UNIT.sub(lambda power: "".join(power.groups("")).translate(_SUPERSCRIPTS), text)


def _with_digits(text: str) -> str:
    """Words count only in a text with no digits, since the answer in "18 for the two of them" is not 2."""
    return plainly_spelled(text if re.search(r"[\d¼-¾⅐-⅞]", text) else in_digits(text))


def _with_plain_signs(text: str) -> str:
    """Writes "negative 5" and "5 below zero" as -5. In "10 minus 5" the word is an operator, and stays."""
    text = re.sub(r"[\u2212\u2013]", "-", text)
    text = re.sub(r"(?i)\bnegative (?=\d)|(?:^|(?<=\bis )|(?<=\bto )|(?<=[:=] ))minus (?=\d)", "-", text)
    return re.sub(r"(?<![\d.,-])(\d+(?:\.\d+)?)((?: degrees)?) below zero", r"-\1\2", text)


def _quantity(number: re.Match[str]) -> Quantity | None:
    """The value and unit of a match of `_NUMBER`, or None if the text around it makes it part of an expression."""
    text, end = number.string, number.end()
    before = text[max(number.start() - _CONTEXT_CHARS, 0) : number.start()]
    sign = _CURRENCY_BEFORE.search(number["minus"] or "") or _CURRENCY_BEFORE.search(before)
    currency = sign[0].strip() if sign else ""
    value = _value(number)
    if value and (scale := (_SHORT_SCALE_OF_MONEY if currency else _SHORT_SCALE).match(text, end)):
        value, end = value * _SHORT_SCALES[scale[1].strip().lower()], scale.end()
    if value is None or _OPERAND_BEFORE.search(before) or _OPERAND_AFTER.match(text, end):
        return None
    return Quantity(value, read_unit(text, end, currency)[0], is_in_dozens="dozen" in number["scales"].lower())


def _value(number: re.Match[str]) -> Fraction | None:
    if len(number[0]) > _MAX_NUMBER_CHARS:
        return None
    divisor = Fraction((number["divisor"] or number["denominator"] or "1").replace(",", ""))
    if not divisor:
        return None
    value = Fraction(number["digits"].replace(",", ""))
    value = value + int(number["numerator"]) / divisor if number["numerator"] else value / divisor
    if number["half"]:
        value += Fraction(1, 2)
    value *= Fraction(10) ** int(number["exponent"] or number["power"] or number["bare_power"] or 0)
    for scale in re.findall("|".join(SCALES), number["scales"].lower()):
        value *= SCALES[scale]
    return -value if number["minus"] else value
