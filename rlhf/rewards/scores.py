"""Turning what a reward function or server returned into a score for each sample.

`name` is the reward's name, and `places` has the file and line of each sample's row, for messages.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from rlhf.errors import UserError, first_few, nearest
from rlhf.rewards.calls import Outcome
from rlhf.types import MAX_REWARD
from rlhf.utils.console import counted, warn
from rlhf.utils.redact import redacted

PARTS = ("token_rewards", "turn_rewards")


class Score(NamedTuple):
    """What one reward makes of one sample."""

    value: float | None  # None if the reward abstains, or has failed
    extras: Mapping[str, object] = {}  # what the reward reports beside the value
    failure: str | None = None  # the rest of a sentence that begins "The reward ..."
    parts: Mapping[str, Sequence[float]] = {}  # by the names in PARTS. They are counted in `value`.
    metrics: Mapping[str, float] = {}  # logged by name


def failed_scores(name: str, failure: str, places: Sequence[str], on_error: str) -> list[Score]:
    """Stops the run, or if reward.on_error lets it go on, returns a failed score for each of `places`."""
    if on_error == "stop":
        raise UserError(_failure_message(name, failure, places))
    return [Score(None, failure=failure)] * len(places)


def warn_of_failures(name: str, scores: Sequence[Score], places: Sequence[str], on_error: str) -> None:
    """Reports all of a batch's failures in one warning, which gives the cause of the first."""
    if failed := [(score.failure, place) for score, place in zip(scores, places, strict=False) if score.failure]:
        message = _failure_message(name, failed[0][0], [place for _, place in failed])
        outcome = f"It leaves {counted(len(failed), 'unscored sample')}."
        if on_error == "lowest":
            outcome = f"It leaves {counted(len(failed), 'sample')} with the lowest reward of the group."
        warn(f"{message} {outcome}", every_rank=True)


def _failure_message(name: str, failure: str, places: Sequence[str]) -> str:
    return f"Reward '{name}', on {first_few(list(dict.fromkeys(places)))}, {failure}"


def scores_of_batch(name: str, outcome: Outcome, places: Sequence[str]) -> list[Score]:
    """The scores from a call on a whole batch, which returned a list, or OpenRLHF's dict with a list in it."""
    count = len(places)
    values, logged = outcome.value, outcome.logged
    if isinstance(values, dict) and "rewards" in values:
        logged = logged | {"scores": values.get("scores")}
        if isinstance(values.get("extra_logs"), dict):
            logged |= values["extra_logs"]
        values = values["rewards"]
        if count == 1 and isinstance(values, float):  # OpenRLHF allows a bare number for a single query
            values = [values]
    if not isinstance(values, list) or len(values) != count:
        returned = f"{len(values)} values" if isinstance(values, list) else f"1 value, {_quoted(values)},"
        completions = "1 completion" if count == 1 else f"{count} completions"
        raise UserError(
            f"Reward '{name}' returned {returned} for {completions}. It must return a list with a reward for each."
        )
    scores = []
    for index, (value, place) in enumerate(zip(values, places, strict=True)):
        score = score_of_sample(name, value, place)
        extras = redacted_extras(_logged_for_sample(logged, index, count))
        named = {key: number for key in outcome.metric_names if isinstance(number := extras.get(key), float)}
        scores.append(score._replace(extras=extras | dict(score.extras), metrics=named))
    return scores


def _logged_for_sample(logged: Mapping[str, object], index: int, count: int) -> dict[str, object]:
    """A logged list as long as the batch has an entry for each sample. Every other value is the whole batch's."""
    extras = {}
    for key, value in logged.items():
        if isinstance(value, list) and len(value) == count:
            extras[key] = value[index]
        elif value is not None:
            extras[key] = value
    return extras


def score_of_sample(name: str, returned: object, place: str) -> Score:
    """The score from a number, from None or NaN, which abstain, or from a dict with "score" and any extras."""
    if isinstance(returned, dict) and (parts := {key: returned[key] for key in PARTS if returned.get(key) is not None}):
        return _score_in_parts(name, returned, parts, place)
    if isinstance(returned, dict):
        for key in (key for key, inner in returned.items() if isinstance(inner, list)):
            _warn_if_misspelt(name, str(key))
    value = returned
    extras: dict[str, object] = {}
    if isinstance(returned, dict) and "score" in returned:
        extras = dict(returned)
        value = extras.pop("score")
    if isinstance(value, list) and len(value) == 1:  # from a tensor of one column
        (value,) = value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return Score(None, redacted_extras(extras))
    if not isinstance(value, float) or math.isinf(value):
        raise UserError(
            f"Reward '{name}' returned {_quoted(returned)} for {place}, "
            "which is not a finite number, None or a dict with 'score', 'token_rewards' or 'turn_rewards'."
        )
    check_size(f"Reward '{name}'", value, place)
    return Score(value, redacted_extras(extras))


def refuse_misspelt_parts(name: str, scores: Sequence[Score]) -> None:
    """Refuse a list under a name such as `token_reward`, which would be logged where it was meant to be trained on."""
    for score in scores:
        for key, value in score.extras.items():
            if isinstance(value, list) and not score.parts and (hint := _part_meant_by(key)):
                raise UserError(f"Reward '{name}' returned a list as {key!r:.40}, which would not be trained on.{hint}")


@cache
def _warn_if_misspelt(name: str, key: str) -> None:
    if hint := _part_meant_by(key):
        warn(f"Reward '{name}' returned a list as {key!r:.40}, which is logged and not trained on.{hint}")


def _part_meant_by(key: str) -> str:
    return "" if key in PARTS else nearest(key, PARTS, least_likeness=0.85)


def _score_in_parts(name: str, returned: dict[str, object], parts: dict[str, list[float]], place: str) -> Score:
    """Any "score" is earned at the end, on top of the parts."""
    for key, numbers in parts.items():
        if not isinstance(numbers, list) or not all(
            isinstance(number, float) and math.isfinite(number) for number in numbers
        ):
            raise UserError(
                f"Reward '{name}' returned {key} of {_quoted(numbers)} for {place}, not a list of finite numbers."
            )
    at_the_end = score_of_sample(name, {"score": 0.0} | {k: v for k, v in returned.items() if k not in PARTS}, place)
    total = (at_the_end.value or 0.0) + sum(map(sum, parts.values()))
    check_size(f"Reward '{name}'", total, place)
    return Score(total, at_the_end.extras, parts=parts)


def check_size(what: str, value: float, place: str) -> None:
    if math.isnan(value) or abs(value) > MAX_REWARD:
        raise UserError(
            f"{what} is {value:g} for {place}, past the limit of {MAX_REWARD:.1e} that float32 can hold. "
            "Scale the reward down."
        )


def _quoted(value: object) -> str:
    return redacted(repr(value))[:60]  # redacted before it is cut, since half a secret would not be recognised


def redacted_extras(extras: Mapping[str, object]) -> dict[str, object]:
    """A judge's reply may quote the API key with which it was asked."""
    return {key: _without_secrets(value) for key, value in extras.items()}


def _without_secrets(value: object) -> object:
    if isinstance(value, dict):
        return redacted_extras(value)
    if isinstance(value, list):
        return [_without_secrets(inner) for inner in value]
    return redacted(value) if isinstance(value, str) else value
