"""Built-in rewards. All but the length penalty give 1 or 0."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from rlhf.data import gym
from rlhf.errors import UserError

# A minus counts only where it is not a subtraction or a range.
_NUMBER = re.compile(r"((?<![\w)])-[$€£]?)?(\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)")
_MATH_SETS = ("math", "math-lighteval", "math-500", "math_dapo")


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


def gsm8k_strict(response: str, answer: Any) -> float:
    gold, (_, marker, rest) = _gold_number(answer), response.rpartition("####")
    return float(bool(marker and _NUMBER.match(rest.lstrip(" $"))) and _numbers(rest)[:1] == [gold])


def math(response: str, answer: Any) -> float:
    from math_verify import parse, verify

    text = str(answer).rpartition("####")[2].strip()
    # The worker's own timeout stops these, and is reported. math-verify's would pass for a wrong answer.
    gold = parse(text if re.search(r"(?<!\\)\$.*\$|\\boxed", text) else f"${text}$", parsing_timeout=None)
    if not gold:
        raise UserError(f"math-verify cannot read the answer {answer!r:.80}")
    return float(verify(gold, parse(response, parsing_timeout=None), timeout_seconds=None))


def by_source(response: str, answer: Any, source: str, columns: dict[str, Any]) -> float:
    if source.startswith(gym.PREFIX):
        return gym.gym_score(source, response, answer, columns)
    return grader_for_source(source)(response, answer)


def matches(response: str, pattern: str) -> float:
    return float(re.fullmatch(pattern, response.strip(), re.DOTALL) is not None)


def length_penalty(tokens: int, free_tokens: int) -> float:
    return min(free_tokens - tokens, 0)


def grader_for_source(source: str | None) -> Callable[..., float]:
    name = (source or "").casefold()
    if name.startswith(gym.PREFIX):
        return gym.gym_score
    if name in ("openai/gsm8k", "gsm8k"):
        return gsm8k_strict
    if name.rpartition("/")[2] in _MATH_SETS or name.startswith(("aime", "numina_")):
        return math
    raise UserError(f"there is no built-in grader for the data source {source!r}. Set reward.fn")


def check_answer(grader: Callable[..., float], answer: Any) -> None:
    if grader is not gym.gym_score:
        (exact if grader is math else grader)("", answer)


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


# Each names the arguments that it wants.
GRADERS: dict[str, Callable[..., float]] = {
    "exact": exact,
    "gsm8k": gsm8k,
    "gsm8k_strict": gsm8k_strict,
    "last_number": last_number,
    "math": math,
    "format": matches,
    "length": length_penalty,
    "auto": by_source,
}
MAY_HANG = ("math", "format", "auto")  # on a model's text, so they run in workers
