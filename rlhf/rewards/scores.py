"""From what a reward function or server returned to a score for each sample."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rlhf.console import warn
from rlhf.errors import UserError, some
from rlhf.redact import redacted
from rlhf.rewards.calls import Outcome
from rlhf.types import MAX_REWARD


class Score(NamedTuple):
    value: float | None  # None abstains, unless the source has failed
    extras: Mapping[str, Any] = {}
    has_failed: bool = False


def failed_scores(name: str, failure: str, rows: Sequence[str], on_error: str) -> list[Score]:
    """`rows` has an entry for each sample that was lost."""
    message = f"Reward '{name}', on {some(list(dict.fromkeys(rows)))}, {failure}"
    if on_error == "stop":
        raise UserError(message)
    warn(f"{message} It leaves {len(rows)} unscored.", every_rank=True)
    return [Score(None, has_failed=True)] * len(rows)


def scores_of_batch(name: str, outcome: Outcome, rows: Sequence[str]) -> list[Score]:
    values, logged = outcome.value, outcome.logged
    if isinstance(values, dict) and "rewards" in values:  # OpenRLHF's, which may give one query a bare number
        extra_logs = values.get("extra_logs")
        logged = logged | {"scores": values.get("scores")} | (extra_logs if isinstance(extra_logs, dict) else {})
        values = values["rewards"]
        values = [values] if len(rows) == 1 and isinstance(values, float) else values
    if not isinstance(values, list) or len(values) != len(rows):
        got = f"{len(values)} values" if isinstance(values, list) else f"1 value, {_quoted(values)},"
        raise UserError(f"Reward '{name}' returned {got} for {len(rows)} completions.")
    scores, logged = [], {key: value for key, value in logged.items() if value is not None}
    for index, (value, row) in enumerate(zip(values, rows, strict=True)):
        own = {k: v[index] if isinstance(v, list) and len(v) == len(rows) else v for k, v in logged.items()}
        score = score_of_sample(name, value, row)
        scores.append(Score(score.value, _without_secrets(own) | dict(score.extras)))
    return scores


def score_of_sample(name: str, given: Any, row: str) -> Score:
    extras = dict(given) if isinstance(given, dict) and "score" in given else {}
    value = extras.pop("score", given)
    if isinstance(value, list) and len(value) == 1:  # from a tensor of one column
        (value,) = value
    if value is not None and (not isinstance(value, float) or math.isinf(value)):
        wanted = "a finite number, None or a dict with 'score'"
        raise UserError(f"Reward '{name}' returned {_quoted(given)} for {row}, not {wanted}.")
    if value is None or math.isnan(value):
        return Score(None, _without_secrets(extras))
    check_size(f"Reward '{name}'", value, row)
    return Score(value, _without_secrets(extras))


def check_size(what: str, value: float, row: str) -> None:
    if not abs(value) <= MAX_REWARD:
        raise UserError(f"{what} is {value:g} for {row}, past the limit of {MAX_REWARD:.1e} that float32 can hold.")


def _quoted(value: Any) -> str:
    return redacted(repr(value))[:60]  # in this order, since half a secret would not be found


def _without_secrets(value: Any) -> Any:
    """A judge's reply may quote the key that it was asked with."""
    if isinstance(value, dict):
        return {key: _without_secrets(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_secrets(inner) for inner in value]
    return redacted(value) if isinstance(value, str) else value
