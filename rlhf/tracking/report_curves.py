"""The report's curves."""

import base64
import io
from collections.abc import Sequence
from typing import NamedTuple

from rlhf.types import Metrics

_CURVES = {
    "reward/mean": "Reward (dots: held out)",
    "train/loss": "Loss (dots: held out)",
    "train/accuracy": "Share of the pairs in the right order (dots: held out)",
    "kl/teacher": "KL to the teacher, nats a token",
    "kl/ref": "KL to the reference, nats a response",
    "policy/entropy": "Entropy, nats a token",
    "response/tokens_mean": "Tokens a response",
    "response/turns_mean": "Turns an episode",
    "response/forks_mean": "Forks an episode",
    "tools/calls_mean": "Tool calls an episode",
    "tools/error_share": "Share of the tool calls that failed",
    "env/failed": "Episodes that failed",
    "sync/logprob_gap": "Gap between engine and trainer",
    "sync/experts_differ": "Share of the routings that the trainer would change",
    "rollout/staleness_mean": "Staleness of the trained tokens, in steps",
    "memory/peak_gb": "Peak memory so far, GB",
}
_HELD_OUT = {"reward/mean": "eval/reward", "train/loss": "eval/loss", "train/accuracy": "eval/accuracy"}
_REWARD_STATISTICS = {f"reward/{name}" for name in ("mean", "std", "min", "max", "unscored", "flat_groups")}
_OWN_SECTIONS = (
    "reward",
    "train",
    "eval",
    "kl",
    "policy",
    "value",
    "response",
    "tools",
    "env",
    "sync",
    "rollout",
    "time",
    "memory",
    "step",
)
MOST_PARTS = 36  # further curves, each of which takes a tenth of a second to draw


class Logs(NamedTuple):
    steps: Sequence[Metrics]
    evaluations: Sequence[Metrics]


def main_charts(runs: Sequence[Logs]) -> dict[str, str]:
    """Returns the main charts by their titles, as SVG images in base64."""
    has_stale_tokens = any(row.get("rollout/staleness_max") for run in runs for row in run.steps)
    keys = [key for key in _CURVES if has_stale_tokens or key != "rollout/staleness_mean"]
    has_values = (key for key in keys if any(row.get(key) is not None for run in runs for row in run.steps))
    return {_CURVES[key]: _chart(runs, key, _HELD_OUT.get(key)) for key in has_values}


def charts_of_parts(runs: Sequence[Logs]) -> tuple[dict[str, str], int]:
    """Returns charts for each data source, each reward, pass@K and the user's own metrics; and how many more there
    would be.
    """
    keys = dict.fromkeys(key for run in runs for row in (*run.steps, *run.evaluations) for key in row)
    titles = {key: title for key in keys if (title := _title_of(key))}
    shown = sorted(titles, key=lambda key: (key.count("/") > 1 and "/source/" not in key, titles[key]))[:MOST_PARTS]
    charts = {
        titles[key]: _chart(runs, key, key if key.startswith("eval/") else f"eval/{key.removeprefix('train/')}")
        for key in shown
    }
    return charts, len(titles) - len(shown)


def _title_of(key: str) -> str | None:
    section, _, rest = key.partition("/")
    if key.startswith(("reward/source/", "train/loss/source/")):
        return f"{'Reward' if section == 'reward' else 'Loss'} on the data source {key.partition('/source/')[2]}"
    if section == "reward" and key not in _REWARD_STATISTICS:
        return f"The reward {rest}"
    if key.startswith("eval/pass@"):
        return f"Held-out {rest}"
    return None if section in _OWN_SECTIONS else key


def _curve(rows: Sequence[Metrics], key: str) -> tuple[list[float], list[float]]:
    """The steps that have the metric `key`, and its values there."""
    present = [row for row in rows if row.get(key) is not None]
    return [row["step"] for row in present], [row[key] for row in present]


def _chart(runs: Sequence[Logs], key: str, held_out_key: str | None) -> str:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(4.4, 2.6), layout="constrained")
    axes = figure.add_subplot(xlabel="step")
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6))
    axes.grid(alpha=0.25)
    for number, run in enumerate(runs):
        color = f"C{number % 10}"
        steps, values = _curve(run.steps, key)
        if steps:
            axes.plot(steps, values, color=color, linewidth=1.4, marker="." if len(steps) < 3 else None)
        steps, values = _curve(run.evaluations, held_out_key or "")
        if steps:
            axes.plot(steps, values, "o", color=color, markeredgecolor="black")
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return base64.b64encode(image.getvalue()).decode()
