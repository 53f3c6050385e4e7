"""report.html: one file, with no script and nothing to fetch."""

import base64
import io
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import yaml

from rlhf.config.secrets import shown_from_file
from rlhf.errors import UserError, nearest_path
from rlhf.track.folder import RunFolder, replace_text
from rlhf.track.warnings import diagnose

_CURVES = {
    "reward/mean": "Reward (dots: held out)",
    "kl/ref": "KL to the reference, nats a response",
    "policy/entropy": "Entropy, nats a token",
    "response/tokens_mean": "Tokens a response",
    "sync/logprob_gap": "Gap between engine and trainer",
    "memory/peak_gb": "Peak memory so far, GB",
}
_PHASES = ("generate", "reward", "train", "switch")
_PAIRS, _SEARCHED_STEPS, _SHOWN_CHARS = 6, 20, 2000
Row = dict[str, Any]


@dataclass(frozen=True)
class _Run:
    name: str
    steps: list[Row]
    evaluations: list[Row]
    settings: dict[str, str]
    pairs: list[tuple[Row, Row]]
    memory: dict[str, dict[str, float]]

    @property
    def seconds(self) -> dict[str, float]:
        means = {
            n: sum(row.get(f"time/{n}") or 0 for row in self.steps) / max(len(self.steps), 1)
            for n in (*_PHASES, "step")
        }
        return {name: means[name] for name in _PHASES} | {"other": max(2 * means["step"] - sum(means.values()), 0)}

    @property
    def warnings(self) -> list[str]:
        return list(diagnose(self.steps).values())


def write_report(folders: Sequence[Path], path: Path) -> None:
    names = [folder.resolve().name for folder in folders]
    runs = [_read(folder, has_namesake=names.count(folder.resolve().name) > 1) for folder in folders]
    keys = list(dict.fromkeys(key for run in runs for key in run.settings))
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    templates.filters["shown"] = _shown
    page = templates.get_template("report.html").render(
        runs=runs,
        charts={title: chart for key, title in _CURVES.items() if (chart := _chart(runs, key))},
        keys=keys,
        differing=[key for key in keys if key != "output" and len({run.settings.get(key) for run in runs}) > 1],
    )
    replace_text(path, page)


def _read(path: Path, has_namesake: bool) -> _Run:
    folder = RunFolder(path)
    if not (description := folder.description()) or not (path / "config.yaml").exists():
        hint = "" if path.exists() else nearest_path(path)
        raise UserError(f"'{path}' is not a run's folder: it has no run.json and config.yaml.{hint}")
    steps, evaluations = folder.read_lines("metrics.jsonl"), folder.read_lines("evals/metrics.jsonl")
    settings = _flat(shown_from_file(yaml.safe_load((path / "config.yaml").read_bytes())))
    pairs = _pairs(folder, "evals", evaluations) or _pairs(folder, "rollouts", steps)
    name = str(path) if has_namesake else path.resolve().name
    return _Run(name, steps, evaluations, settings, pairs, description.get("memory", {}))


def _flat(values: dict[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in values.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):  # the rewards
            value = value[0] if len(value) == 1 else dict(enumerate(value))
        if value and isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = json.dumps(value, ensure_ascii=False, default=str)
    return flat


def _pairs(folder: RunFolder, kind: str, rows: Sequence[Row]) -> list[tuple[Row, Row]]:
    """The earliest and the latest answer to prompts that have both."""

    def first_answers(part: Sequence[Row]) -> dict[str, Row]:
        answers: dict[str, Row] = {}
        for row in part:
            for record in folder.read_lines(f"{kind}/step-{row['step']}.jsonl"):
                answers.setdefault(record["row"], record | {"step": row["step"]})
        return answers

    count = min(len(rows) // 2, _SEARCHED_STEPS if kind == "rollouts" else 1)
    early, late = first_answers(rows[:count]), first_answers(rows[::-1][:count])
    both = [(record, late[row]) for row, record in early.items() if row in late]
    return list(itertools.islice(both, 0, None, max(len(both) // _PAIRS, 1)))[:_PAIRS]


def _shown(text: Any) -> str:
    whole = text if isinstance(text, str) else "\n".join(f"{m['role']}: {m.get('content')}" for m in text)
    return whole[:_SHOWN_CHARS] + "…" * (len(whole) > _SHOWN_CHARS)


def _chart(runs: Sequence[_Run], key: str) -> str | None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    def points(rows: Sequence[Row], name: str) -> list[tuple[float, ...]]:
        return list(zip(*((row["step"], row[name]) for row in rows if row.get(name) is not None), strict=True))

    if not any(points(run.steps, key) for run in runs):
        return None
    figure = Figure(figsize=(4.4, 2.6), layout="constrained")
    axes = figure.add_subplot(xlabel="step")
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6))
    axes.grid(alpha=0.25)
    for number, run in enumerate(runs):
        axes.plot(
            *points(run.steps, key), color=f"C{number % 10}", linewidth=1.4, marker="." if len(run.steps) < 3 else None
        )
        if key == "reward/mean" and (held_out := points(run.evaluations, "eval/reward")):
            axes.plot(*held_out, "o", color=f"C{number % 10}", markeredgecolor="black")
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return base64.b64encode(image.getvalue()).decode()
