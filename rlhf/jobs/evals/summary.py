"""Summarizing the rows' details as means with standard errors, in one pass."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from rlhf.utils.pass_at_k import pass_at_k

Detail = dict[str, Any]
HEADLINES = ("accuracy", "reward", "byte_perplexity", "loss")


class _Ratio:
    """A sum over a sum, each row adding to both. With weights of 1 it is the mean."""

    def __init__(self) -> None:
        self.rows, self.x, self.w, self.xx, self.xw, self.ww = 0, 0.0, 0.0, 0.0, 0.0, 0.0

    def add(self, x: float, w: float) -> None:
        self.rows, self.x, self.w = self.rows + 1, self.x + x, self.w + w
        self.xx, self.xw, self.ww = self.xx + x * x, self.xw + x * w, self.ww + w * w

    def estimate(self) -> tuple[float, float | None]:
        ratio = self.x / self.w
        squares = max(self.xx - 2 * ratio * self.xw + ratio**2 * self.ww, 0)
        return ratio, math.sqrt(squares * self.rows / (self.rows - 1)) / self.w if self.rows > 1 else None


class _Tally:
    def __init__(self) -> None:
        self._ratios: dict[str, _Ratio] = defaultdict(_Ratio)
        self._counts = {"rows": 0, "dropped": 0, "unscored": 0, "responses": 0, "cut_off": 0, "failed": 0}
        self._is_graded = True  # whether every reward is 0 or 1

    def add(self, detail: Detail) -> None:
        self._counts["dropped" if detail.get("dropped") else "rows"] += 1
        self._counts["unscored"] += detail.get("scores", []).count(None)
        self._counts["responses"] += len(detail.get("finish", ()))
        self._counts["cut_off"] += detail.get("finish", []).count("length")
        self._counts["failed"] += sum(failure is not None for failure in detail.get("failures", ()))
        self._is_graded &= all(score in (0, 1, None) for score in detail.get("scores", ()))
        for name, value, weight in _figures(detail):
            self._ratios[name].add(value, weight)

    def result(self) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for name, ratio in self._ratios.items():
            value, error = ratio.estimate()
            if name.endswith("perplexity"):
                value = math.exp(min(value, 700))
                error = error and error * value
            if self._is_graded or not name.startswith(("accuracy", "pass@")):
                result |= {name: value, f"{name}_stderr": error}
        return result | {name: count for name, count in self._counts.items() if count or name == "rows"}


def summarize(details: Iterable[Detail]) -> dict[str, Any]:
    whole, categories = _Tally(), defaultdict[str, _Tally](_Tally)
    for detail in details:
        whole.add(detail)
        if "category" in detail:
            categories[detail["category"]].add(detail)
    by_category = {name: tally.result() for name, tally in sorted(categories.items())}
    return whole.result() | ({"categories": by_category} if categories else {})


def _figures(detail: Detail) -> Iterator[tuple[str, float, float]]:
    if scores := [score for score in detail.get("scores", ()) if score is not None]:
        count, right = len(scores), scores.count(1)
        yield from (("accuracy", right / count, 1), ("reward", statistics.fmean(scores), 1))
        asked = len(detail["scores"])
        for k, rate in pass_at_k(asked, count, right).items() if asked > 1 else ():
            yield f"pass@{k}", rate, 1
    for key in ("correct", "correct_normalized", "loss_over_choices"):
        if key in detail:
            yield key.replace("correct", "accuracy"), detail[key], 1
    if "logprob" in detail:
        yield "byte_perplexity", -detail["logprob"], detail["bytes"]
        yield "token_perplexity", -detail["logprob"], detail["tokens"]
        yield "loss", -detail["logprob"], detail["tokens"]
    elif "loss" in detail:
        yield "loss", statistics.fmean(detail["loss"]), 1
    elif "loss_over_choices" in detail:
        yield "loss", detail["loss_over_choices"], 1
