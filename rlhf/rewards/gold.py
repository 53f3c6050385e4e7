"""Reading gold answers as people and spreadsheets store them, and refusing those that cannot be graded against.

The errors here are clauses, which `GraderReward.check` completes with the row's place and a full stop.
"""

import ast
import math
import re
import struct
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

from rlhf.errors import UserError
from rlhf.rewards.final_answer import marked_answers, without_reasoning
from rlhf.rewards.numbers import Quantity, only_number

_SPREADSHEET_ERROR = re.compile(r"#(?:[A-Z/0]+[!?]|N/A)|Err:\d{3}|#{5,}")
_ROUNDED_BY_A_SPREADSHEET = re.compile(r"-?\d\.\d{5}E\+\d\d")
_DATE_OR_DEBIT = re.compile(r"\d+-(?:[A-Za-z]{3})?|\(\W?[\d,.]+\)")
_LIST_OF_TEXTS = re.compile(r"""\[['"].*['"]\]""")
_DIGITS_OF_A_DOUBLE = 15
_DIGITS_OF_A_FLOAT32 = 7


def gold_texts(answer: object) -> list[str]:
    """Every spelling that counts as right. A list holds alternatives."""
    items = answer if isinstance(answer, list | tuple) else [answer]
    if not items:
        raise UserError("the answer is an empty list")
    return [spelling for item in items for spelling in _spellings(item)]


def texts_in_a_saved_list(answer: object) -> list[str]:
    """The items of a list of texts that was saved as one text, such as "['Lisbon', 'Lisboa']". Otherwise empty."""
    if isinstance(answer, str) and _LIST_OF_TEXTS.fullmatch(answer):
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            items = ast.literal_eval(answer.replace("' '", "', '"))  # NumPy writes no commas
            if all(isinstance(item, str) and item.strip() for item in items):
                return list(items)
    return []


def gold_numbers(answer: object) -> list[Quantity]:
    return [_number(text) for text in gold_texts(answer)]


def _spellings(item: object) -> list[str]:
    if isinstance(item, bool):
        return [str(item), str(item).lower()]
    if isinstance(item, float | Decimal):
        return _spellings_of_a_fraction(item)
    if isinstance(item, dict | list | tuple | bytes):
        hint = ". Name one of its fields in data.answer_key, as COLUMN.FIELD" if isinstance(item, dict) else ""
        raise UserError(f"the answer {item!r:.80} is not a text, a number or a list of them{hint}")
    text = "" if item is None else without_reasoning(str(item)).strip()
    if not text:
        raise UserError("the answer is empty")
    if text[0] in "#E" and _SPREADSHEET_ERROR.fullmatch(text):
        raise UserError(f"the answer {text!r} is a spreadsheet's error value")
    # pandas saves a column of integers as floats if any of its cells is empty.
    if "." in text and (whole := re.fullmatch(r"(-?\d+)\.0+", text)):
        return [text, whole[1]]
    return [text]


def _spellings_of_a_fraction(value: float | Decimal) -> list[str]:
    if not math.isfinite(value):
        raise UserError(f"the answer is {value}, which is how a missing value is often saved")
    spellings = [str(value), f"{Decimal(str(value)).normalize():f}"]
    if isinstance(value, float) and not value.is_integer() and len(str(value)) > _DIGITS_OF_A_DOUBLE:
        # 0.1 + 0.2, and 0.1 in a float32 column, come with digits that nobody meant.
        is_float32 = struct.unpack("f", struct.pack("f", value))[0] == value
        digits = _DIGITS_OF_A_FLOAT32 if is_float32 else _DIGITS_OF_A_DOUBLE
        spellings.append(f"{value:.{digits}g}")
    return spellings


@lru_cache(maxsize=4096)
def _number(text: str) -> Quantity:
    if text.isdecimal():
        return Quantity(Fraction(Decimal(text)))
    if _ROUNDED_BY_A_SPREADSHEET.fullmatch(text):
        raise UserError(f"the answer {text!r} has lost digits in a spreadsheet. Format the column as text")
    marked = next(marked_answers(text), None)
    span = marked.text if marked else text.rpartition("####")[2].strip()
    number = None if _DATE_OR_DEBIT.fullmatch(span) else only_number(span)
    if number is None and re.fullmatch(r"-?[\d.]+,\d+", span):
        raise UserError(f"the answer {text!r} seems to have a decimal comma. Save it with a decimal point")
    if number is None:
        raise UserError(
            f"the answer {text!r:.80} is neither one number, such as -1,200.5 or 3/4, nor a solution that ends in "
            "'#### number'. For expressions, use reward.fn=math"
        )
    return number
