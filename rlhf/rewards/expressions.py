"""Parsing a LaTeX expression whole, and comparing two of them.

Math-Verify decides what is equal. Left to itself it would grade a fragment of what it cannot parse, round every small
value to 0, and work out a power of any size, so each of those is checked here.
"""

from __future__ import annotations

import logging
import math
import re
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING

from rlhf.rewards.numbers import RELATIVE_TOLERANCE, bare_decimal

if TYPE_CHECKING:
    from sympy import Basic, Expr, Rel

_ELLIPSIS = re.compile(r",?\s*(?:\\[lc]?dots[a-z]?(?![a-z])|\.{3,}|…|⋯)\s*,?")
_ENDLESS_DECIMAL = re.compile(rf"(\.\d+){_ELLIPSIS.pattern}$")
_LAYOUT = re.compile(r"\\(?:left|right|q?quad|displaystyle|text[a-z]*|mathrm|mbox)(?![a-zA-Z])|\\[,;:! ]|[\s~]")
# The parser itself works out binomials and the like, and orders the members of a set.
_TOO_LARGE_TO_PARSE = re.compile(
    r"(?:\^[{( ]*(?!2\b)\d+[}) ]*){3}|(?:\^[{( ]*\w++[}) ]*){4}|\^[{( ]*\d{3,}[}) ]*\^[{( ]*\d{3}"
    r"|![)} ]*![)} ]*!|(?:binom|[gG]amma ?[({]|gcd|lcm)[^=+]{0,40}?(?:\d{6}|\d\^|!)"
    r"|(?:\d{6}|\d\^\S+) ?\\choose"
)
_ROUNDED_AWAY = 1e-12
_MAX_DEPTH = 10  # of brackets
_MAX_DIGITS = 50_000  # of a value that is worked out
_MAX_TERMS = 2000  # of a sum or product that is worked out
logging.getLogger("math_verify").setLevel(logging.ERROR)  # or Math-Verify warns that its timeouts are off


def are_equal(expected: str, given: str) -> bool:
    """Whether two expressions are equal. One that cannot be parsed or worked out equals only its own text."""
    from math_verify import verify

    if _LAYOUT.sub("", expected) == _LAYOUT.sub("", given):
        return True
    expected, given = (_ENDLESS_DECIMAL.sub(r"\1", text.strip()) for text in (expected, given))
    if _ELLIPSIS.search(expected) or _ELLIPSIS.search(given):  # the parser would skip the dots
        first, second = (_ELLIPSIS.split(re.sub(r"\\[{}]", "", text)) for text in (expected, given))
        return len(first) == len(second) and all(map(_are_equal_terms, first, second))
    gold, answer = _parsed(expected), _parsed(given)
    if not gold or not answer:
        return False
    if not isinstance(gold[0], str) and not isinstance(answer[0], str):
        if _is_too_large(gold[0]) or _is_too_large(answer[0]):
            return bool(gold[0] == answer[0])
        if _values_differ(gold[0], answer[0]):
            return False
    # reward.timeout stops a hang, and is reported. Math-Verify's timeout would pass for a wrong answer.
    return verify(gold, answer, timeout_seconds=None)


def _are_equal_terms(expected: str, given: str) -> bool:
    """The terms of a sequence are compared in order."""
    first, second = expected.split(","), given.split(",")
    return len(first) == len(second) and all(map(are_equal, first, second))


@lru_cache(maxsize=4096)
def _parsed(latex: str) -> list[Basic | str]:
    """The expression, if it can be parsed whole, and then its text as Math-Verify spells it."""
    from math_verify import LatexExtractionConfig, parse

    if (number := bare_decimal(latex)) is not None:
        latex = f"{number:f}"  # Math-Verify would read the e of 1e-05 as Euler's number
    depths = accumulate(1 if bracket in "({[" else -1 for bracket in re.findall(r"[][(){}]", latex))
    if max(depths, default=0) > _MAX_DEPTH or _TOO_LARGE_TO_PARSE.search(latex):
        return []
    latex = re.sub(r"√(\d+)", r"\\sqrt{\1}", latex).replace("√", "\\sqrt ").replace("\u2212", "-")
    config = LatexExtractionConfig(boxed_match_priority=0)
    # Its units include t and ab, so it would read the product 2ab as 2.
    config = replace(config, normalization_config=replace(config.normalization_config, units=False))
    return parse(f"\\boxed{{{latex}}}", [config], extraction_mode="first_match", parsing_timeout=None)


def _is_too_large(expression: Basic) -> bool:
    """Whether working out any part would take too long. Inner parts come first, so each estimate is itself quick."""
    from sympy import MatrixBase, Pow, Product, Sum, exp, factorial, postorder_traversal

    if isinstance(expression, MatrixBase):
        return any(map(_is_too_large, expression))
    for part in postorder_traversal(expression):
        digits = 0.0
        if isinstance(part, Pow | exp):
            digits = _size(part.exp) * max(abs(math.log10(min(_size(part.base), 1e300) or 1)), 0.3)
            if part.exp.is_Rational and not part.exp.is_Integer and math.isinf(_size(part.base)):
                return True  # a root, for which SymPy would try to factor its base
        elif isinstance(part, factorial):
            digits = _size(part.args[0]) * math.log10(_size(part.args[0]) + 1)
        elif isinstance(part, Sum | Product):
            ends = [end for limit in part.limits for end in limit[1:] if end.is_finite]
            digits = math.inf if any(_size(end) > _MAX_TERMS for end in ends) else 0
        if digits > _MAX_DIGITS:
            return True
    return False


def _size(value: Expr) -> float:
    """Roughly the absolute value, or 1 if there is none."""
    if _has_a_series(value):
        return 1.0
    try:
        return abs(complex(value.evalf(5, subs=_sample_point(value))))
    except (TypeError, ValueError, AttributeError, ArithmeticError):
        return 1.0


def _has_a_series(expression: Expr) -> bool:
    """Whether it has a sum or product up to a variable, which has no value at a fractional sample point."""
    from sympy import Product, Sum

    return any(series.free_symbols for series in expression.atoms(Sum, Product))


def _sample_point(expression: Basic) -> dict[Basic, Expr]:
    """A value between 0 and 1 for each variable, which depends only on its name."""
    from sympy import Rational

    return {symbol: Rational(sum(str(symbol).lower().encode()) % 53 + 23, 97) for symbol in expression.free_symbols}


def _values_differ(expected: Basic, given: Basic) -> bool:
    """Whether the two are known to differ somewhere, by however little."""
    from sympy import Expr, Interval, MatrixBase, Rel, Tuple

    if isinstance(expected, Expr) and isinstance(given, Expr) and not (expected.is_Matrix or given.is_Matrix):
        return _numbers_differ(expected, given)
    first, second = _members(expected, given), _members(given, expected)
    if first == [expected] and second == [given]:
        return isinstance(expected, Rel) and isinstance(given, Rel) and _relations_differ(expected, given)
    if len(first) != len(second):
        return False
    if all(isinstance(side, Tuple | Interval | MatrixBase) for side in (expected, given)):  # these have an order
        return any(map(_values_differ, first, second))
    return any(all(_values_differ(member, other) for other in second) for member in first)


def _relations_differ(expected: Rel, given: Rel) -> bool:
    """Whether two relations are the same but for a term so small that Math-Verify would round it away."""
    from sympy import Expr

    if not all(isinstance(side, Expr) and not side.is_Matrix for side in (*expected.args, *given.args)):
        return False
    first, second = expected.lhs - expected.rhs, given.lhs - given.rhs
    return any(_size(first - other) < _ROUNDED_AWAY and _numbers_differ(first, other) for other in (second, -second))


def _members(value: Basic, other: Basic) -> list[Basic]:
    """The values in a collection, or the value that a relation such as `x = 2` gives to its variable."""
    from sympy import And, FiniteSet, Interval, MatrixBase, Rel, Tuple, Union

    if isinstance(value, MatrixBase):
        return list(value)
    if isinstance(value, Interval):
        return [value.start, value.end]
    if isinstance(value, FiniteSet | Tuple | Union | And):
        return list(value.args)
    if isinstance(value, Rel):
        is_solved_alike = not isinstance(other, Rel) or (value.lhs == other.lhs and value.lhs.is_Symbol)
        if is_solved_alike and not value.lhs.free_symbols & value.rhs.free_symbols:
            return [value.rhs]
    return [value]


def _numbers_differ(expected: Expr, given: Expr) -> bool:
    """Exact values must be the same. A decimal may be rounded, by little in proportion to its size."""
    from sympy import Float, UnevaluatedExpr

    if any(side.is_Symbol or side.has(UnevaluatedExpr) for side in (expected, given)):  # a word, or a percentage
        return False
    if _has_a_series(expected) or _has_a_series(given):
        return False
    point = _sample_point(expected) | _sample_point(given)
    try:
        difference = abs((expected.doit() - given.doit()).evalf(15, subs=point, strict=True))
        if not (difference.is_Float and difference > 0):
            return False
        is_rounded = expected.has(Float) or given.has(Float)
        return not is_rounded or bool(difference > abs(expected.evalf(15, subs=point)) * float(RELATIVE_TOLERANCE))
    except Exception:  # SymPy raises if no digit of the difference is known, and in many ways on odd input
        return False
