"""Built-in rewards: 1 for a response that matches the row's answer, else 0."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from rlhf.errors import UserError

# A minus counts only where it is not a subtraction or a range.
_NUMBER = re.compile(r"((?<![\w)])-[$€£]?)?(\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)")


def exact(response: str, answer: Any) -> float:
    """Equal but for the white space around them."""
    if answer is None or not str(answer).strip():
        raise UserError("the answer is empty")
    return float(response.strip() == str(answer).strip())


def last_number(response: str, answer: Any) -> float:
    return float([_gold_number(answer)] == _numbers(response)[-1:])


def gsm8k(response: str, answer: Any) -> float:
    """The number after the last `####`, or in the last `\\boxed{}`, or else the last number."""
    for marker in ("####", "\\boxed{"):
        if marker in response and (numbers := _numbers(response.rpartition(marker)[2])):
            return float(numbers[0] == _gold_number(answer))
    return last_number(response, answer)


def _numbers(text: str) -> list[Decimal]:
    found = _NUMBER.findall(text.replace("\u2212", "-").replace("{,}", ","))
    return [Decimal(("-" if minus else "") + digits.replace(",", "")) for minus, digits in found]


def _gold_number(answer: Any) -> Decimal:
    if isinstance(answer, int | float) and not isinstance(answer, bool):
        return Decimal(str(answer))
    numbers: Sequence[Decimal] = _numbers(str(answer).rpartition("####")[2])
    if len(numbers) != 1:
        raise UserError(f"the answer {answer!r:.80} is neither one number nor a solution that ends in '#### number'")
    return numbers[0]


GRADERS: dict[str, Callable[[str, Any], float]] = {"exact": exact, "gsm8k": gsm8k, "last_number": last_number}
