"""Built-in rewards. All but the length penalty give 1 or 0."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from rlhf.data import gym
from rlhf.errors import UserError
from rlhf.rewards import equality, numbers
from rlhf.rewards.final_answer import (
    Marked,
    is_sentence,
    last_answer_line,
    marked_answers,
    without_heading_numbers,
    without_reasoning,
)
from rlhf.rewards.gold import gold_numbers, gold_texts

Grader = Callable[..., float]
_MATH_SETS = ("math", "math-lighteval", "math-500")


def exact(response: str, answer: object) -> float:
    """Equal but for the white space around them."""
    return float(without_reasoning(response).strip() in gold_texts(answer))


def gsm8k(response: str, answer: object) -> float:
    text = without_reasoning(response)
    return float(_final_number(text, next(marked_answers(text), None)) in gold_numbers(answer))


def gsm8k_strict(response: str, answer: object) -> float:
    """As `gsm8k`, and the number must also stand after `####`."""
    text = without_reasoning(response)
    after_hashes = next((marked for marked in marked_answers(text) if marked.marker == "####"), None)
    is_marked = after_hashes is not None and _final_number(text, after_hashes) in gold_numbers(answer)
    return float(is_marked and gsm8k(text, answer))


def last_number(response: str, answer: object) -> float:
    """As `gsm8k`, but a marker counts only if no number follows its span."""
    text = without_reasoning(response)
    marked = next(marked_answers(text), None)
    if marked and re.search(r"\d", text[marked.end :]):
        marked = None
    return float(_final_number(text, marked) in gold_numbers(answer))


def _final_number(text: str, marked: Marked | None) -> Decimal | None:
    if marked is None:
        return numbers.last_number(without_heading_numbers(text))
    if marked.marker == "tags" and is_sentence(marked.text):
        return numbers.last_number(marked.text)
    if marked.marker == "box" and re.search(r"\d!", marked.text):  # a factorial, where elsewhere it is an exclamation
        return None
    return numbers.only_number(marked.text)


def math(response: str, answer: object) -> float:
    text = without_reasoning(response)
    return float(any(equality.is_equal(gold, text) for gold in gold_texts(answer)))


def math_dapo(response: str, answer: object) -> float:
    """These prompts ask for a last line that starts with `Answer:`, so nothing else counts."""
    line = last_answer_line(without_reasoning(response))
    return math(f"<answer>{line}</answer>", answer) if line else 0.0


def by_source(response: str, answer: object, source: str, columns: dict[str, Any]) -> float:
    if source.startswith(gym.PREFIX):
        return gym.gym_score(source, without_reasoning(response), answer, columns)
    return grader_for_source(source)(response, answer)


def matches(response: str, pattern: str) -> float:
    return float(re.fullmatch(pattern, response.strip(), re.DOTALL) is not None)


def length_penalty(tokens: int, free_tokens: int) -> float:
    return min(free_tokens - tokens, 0)


def grader_for_source(source: str | None) -> Grader:
    name = (source or "").casefold()
    if name.startswith(gym.PREFIX):
        return gym.gym_score
    if name in ("openai/gsm8k", "gsm8k"):
        return gsm8k_strict
    if name.rpartition("/")[2] in ("math_dapo", "math_dapo_reasoning"):
        return math_dapo
    if name.rpartition("/")[2] in _MATH_SETS or name.startswith(("aime", "numina_")):
        return math
    raise UserError(f"there is no built-in grader for the data source {source!r}. Set reward.fn")


def check_answer(grader: Grader, answer: object) -> None:
    """Raises UserError if `grader` cannot compare a response with `answer`."""
    if grader in NEED_MATH_VERIFY:
        for gold in gold_texts(answer):
            equality.check_gold(gold)
    elif grader is exact:
        gold_texts(answer)
    elif grader is not gym.gym_score:
        gold_numbers(answer)


# Each names the arguments that it wants.
GRADERS: dict[str, Grader] = {
    "exact": exact,
    "gsm8k": gsm8k,
    "gsm8k_strict": gsm8k_strict,
    "last_number": last_number,
    "math": math,
    "format": matches,
    "length": length_penalty,
    "auto": by_source,
}
NEED_MATH_VERIFY = (math, math_dapo)
MAY_HANG = ("math", "format", "auto")  # on a model's text, so they run in workers
