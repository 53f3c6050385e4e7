"""The built-in rewards. They give 1 or 0, except for the length penalty and reasoning-gym's partial credit."""

import re
from collections.abc import Callable

from rlhf.data import gym
from rlhf.errors import UserError
from rlhf.rewards import equality, numbers
from rlhf.rewards.final_answer import (
    Marked,
    graded_part,
    is_only_checked,
    is_sentence,
    last_answer_line,
    marked_answers,
    prose_to_grade,
    without_reasoning,
)
from rlhf.rewards.gold import gold_numbers, gold_texts
from rlhf.types import Columns

Grader = Callable[..., float]
_MATH_SETS = ("math", "math-lighteval", "math-500")


def exact(response: str, answer: object) -> float:
    """Whether the response, without its reasoning and the white space around it, is the answer."""
    return float(without_reasoning(response).strip() in gold_texts(answer))


def gsm8k(response: str, answer: object) -> float:
    """Whether the number in the last marked span is the answer. With no marked span, the last number counts."""
    text = graded_part(response)
    return _score(_final_number(text, next(marked_answers(text), None)), answer)


def gsm8k_strict(response: str, answer: object) -> float:
    """Grades as `gsm8k`, and the number must also stand after `####`."""
    text = graded_part(response)
    after_hashes = next((marked for marked in marked_answers(text) if marked.marker == "####"), None)
    is_marked = after_hashes is not None and _score(_final_number(text, after_hashes), answer)
    return float(is_marked and gsm8k(text, answer))


def last_number(response: str, answer: object) -> float:
    """Grades as `gsm8k`, but a number after the marked span takes its place, unless it is part of a check or a sum."""
    text = graded_part(response)
    marked = next(marked_answers(text), None)
    later = _final_number(text, None) if marked and not is_only_checked(text[marked.end :]) else None
    return _score(later or _final_number(text, marked), answer)


def _score(number: numbers.Quantity | None, answer: object) -> float:
    golds = gold_numbers(answer)
    return float(number is not None and any(gold.equals(number) for gold in golds))


def _final_number(text: str, marked: Marked | None) -> numbers.Quantity | None:
    if marked is None:
        return numbers.last_number(prose_to_grade(text))
    if marked.marker == "tags" and is_sentence(marked.text):
        return numbers.last_number(prose_to_grade(marked.text))
    if marked.marker == "box" and re.search(r"\d!", marked.text):  # in a box, 5! is a factorial, not an exclamation
        return None
    return numbers.only_number(marked.with_unit)


def math(response: str, answer: object) -> float:
    """Whether the response's final answer is mathematically equal to the gold answer."""
    text = graded_part(response)
    return float(any(equality.is_equal(gold, text) for gold in gold_texts(answer)))


def math_dapo(response: str, answer: object) -> float:
    """Grades as `math`, on the last `Answer:` line alone, since that is what DAPO's prompts ask for."""
    line = last_answer_line(graded_part(response))
    return math(f"<answer>{line}</answer>", answer) if line else 0.0


def by_source(response: str, answer: object, source: str, columns: Columns) -> float:
    """The score from the grader that belongs to the row's data set."""
    if source.startswith(gym.PREFIX):
        return gym.gym_score(source, without_reasoning(response), answer, columns)
    return grader_for_source(source)(response, answer)


def matches(response: str, pattern: str) -> float:
    return float(re.fullmatch(pattern, response.strip(), re.DOTALL) is not None)


def length_penalty(tokens: int, free_tokens: int) -> float:
    """-1 for each token beyond `free_tokens`."""
    return min(free_tokens - tokens, 0)


def grader_for_source(source: str | None) -> Grader:
    name = (source or "").casefold()
    if name.startswith(gym.PREFIX):
        return gym.gym_score
    if name in ("openai/gsm8k", "gsm8k"):
        return gsm8k_strict
    without_owner = name.rpartition("/")[2]
    if without_owner in ("math_dapo", "math_dapo_reasoning"):
        return math_dapo
    if without_owner in _MATH_SETS or name.startswith(("aime", "numina_")):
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


# By their names in reward.fn. Each is called with the arguments that it names, from those in `GraderReward._calls`.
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
MAY_HANG = ("math", "format", "auto")  # these can hang on a model's text, so they run in worker processes
