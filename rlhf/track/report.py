"""report.html: one file, with no script and nothing to fetch."""

import base64
import io
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import jinja2
import yaml

from rlhf.config.secrets import shown_from_file
from rlhf.errors import UserError, nearest_path
from rlhf.images import decoded, read_bytes
from rlhf.track.folder import LoggedSample, RunFolder, replace_text
from rlhf.track.warnings import diagnose, suggestions, who_waits
from rlhf.types import Columns, Messages, Metrics

_CURVES = {
    "reward/mean": "Reward (dots: held out)",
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
_PHASES = ("generate", "reward", "train", "switch", "wait")
_SHOWN_PROMPTS = 6
_SEARCHED_STEPS = 20  # at each end of a run, for training prompts that were answered at both
_SHOWN_CHARS = 2000
_SHOWN_TURNS = 40
_SHOWN_PICTURES, _PICTURE_PIXELS = 4, 192  # of one prompt; on each side


@dataclass(frozen=True)
class _Turn:
    is_policys: bool
    speaker: str
    reasoning: str
    text: str
    calls: list[str]


def _turn_of(message: Columns) -> _Turn:
    is_policys = message.get("role") == "assistant"
    speaker = "policy" if is_policys else " ".join(str(message[key]) for key in ("role", "name") if message.get(key))
    text, reasoning = str(message.get("content") or ""), str(message.get("reasoning_content") or "")
    calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message.get("tool_calls") or ()]
    return _Turn(is_policys, speaker, "" if reasoning in text else reasoning, text, calls)


@dataclass(frozen=True)
class _Answer:
    step: int
    sample: LoggedSample

    @property
    def turns(self) -> list[_Turn]:
        """Of an episode. The log is a file that the user may have edited."""
        logged = dict(self.sample).get("turns")
        return [_turn_of(each) for each in logged if isinstance(each, dict)] if isinstance(logged, list) else []

    @property
    def pictures(self) -> list[str]:
        """Small copies of the prompt's images, as JPEG in base64. A file that has gone is left out."""
        paths, found = dict(self.sample).get("images"), []
        for path in paths[:_SHOWN_PICTURES] if isinstance(paths, list) else ():
            with suppress(UserError):
                picture, saved = decoded(read_bytes(str(path))), io.BytesIO()
                picture.thumbnail((_PICTURE_PIXELS, _PICTURE_PIXELS))
                picture.save(saved, "JPEG")
                found.append(base64.b64encode(saved.getvalue()).decode())
        return found


@dataclass(frozen=True)
class _Run:
    """What the template shows of one run."""

    name: str
    steps: list[Metrics]
    evaluations: list[Metrics]
    settings: dict[str, str]
    pairs: list[tuple[_Answer, _Answer]]  # an early and a late answer to the same prompt
    episode: _Answer | None  # one from the last step, if the run has episodes
    memory: dict[str, dict[str, float]]  # the planner's estimate in GB, by phase and part
    has_experts: bool

    @property
    def seconds(self) -> dict[str, float]:
        """The mean time of each phase of a step. `other` is the rest of the step."""
        phases = {name: self._mean_seconds(name) for name in _PHASES}
        if not phases["wait"]:
            del phases["wait"]
        return phases | {"other": max(self._mean_seconds("step") - sum(phases.values()), 0)}

    def _mean_seconds(self, name: str) -> float:
        return sum(row.get(f"time/{name}") or 0 for row in self.steps) / max(len(self.steps), 1)

    @property
    def tools(self) -> dict[str, tuple[float, float]]:
        """For each tool, its calls an episode over the whole run, and the share of them that failed."""
        found = {}
        for key in sorted({key for row in self.steps for key in row if re.fullmatch("tools/.+/calls_mean", key)}):
            prefix = key.removesuffix("/calls_mean")
            calls = sum(row.get(key) or 0 for row in self.steps)
            errors = sum((row.get(key) or 0) * (row.get(f"{prefix}/error_share") or 0) for row in self.steps)
            found[prefix.removeprefix("tools/")] = calls / len(self.steps), errors / (calls or 1)
        return found

    @property
    def who_waits(self) -> str | None:
        return who_waits(self.steps)

    @property
    def warnings(self) -> list[str]:
        return [*diagnose(self.steps).values(), *suggestions(self.steps, self.settings, self.has_experts)]


def write_report(folders: Sequence[Path], path: Path) -> None:
    """Writes a report on one run, or a comparison of several, to `path`."""
    names = [folder.resolve().name for folder in folders]
    runs = [_read_run(folder, has_namesake=names.count(folder.resolve().name) > 1) for folder in folders]
    keys = list(dict.fromkeys(key for run in runs for key in run.settings))
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    templates.filters["shown"] = _shown
    has_stale_tokens = any(row.get("rollout/staleness_max") for run in runs for row in run.steps)
    curves = {key: title for key, title in _CURVES.items() if has_stale_tokens or key != "rollout/staleness_mean"}
    charts = {title: _chart(runs, key) for key, title in curves.items()}
    page = templates.get_template("report.html").render(
        runs=runs,
        charts={title: chart for title, chart in charts.items() if chart},
        keys=keys,
        most_turns=_SHOWN_TURNS,
        differing=[key for key in keys if key != "output" and len({run.settings.get(key) for run in runs}) > 1],
    )
    replace_text(path, page)


def _read_run(path: Path, has_namesake: bool) -> _Run:
    folder = RunFolder(path)
    description = folder.description()
    if not description or not (path / "config.yaml").exists():
        hint = "" if path.exists() else nearest_path(path)
        raise UserError(f"'{path}' is not a run's folder: it has no run.json and config.yaml.{hint}")
    steps, evaluations = folder.read_lines("metrics.jsonl"), folder.read_lines("evals/metrics.jsonl")
    settings = _flattened(shown_from_file(yaml.safe_load((path / "config.yaml").read_bytes())))
    pairs = _answer_pairs(folder, "evals", evaluations) or _answer_pairs(folder, "rollouts", steps)
    name = str(path) if has_namesake else path.resolve().name
    return _Run(
        name,
        steps,
        evaluations,
        settings,
        pairs,
        _last_episode(folder, steps),
        description.get("memory", {}),
        bool(description.get("has_experts")),
    )


def _last_episode(folder: RunFolder, steps: Sequence[Metrics]) -> _Answer | None:
    """The one with the most turns."""
    if not steps or "response/turns_mean" not in steps[-1]:
        return None
    step = int(steps[-1]["step"])
    answers = [_Answer(step, sample) for sample in folder.read_samples(f"rollouts/step-{step}.jsonl")]
    return max(answers, key=lambda answer: len(answer.turns), default=None)


def _flattened(values: Mapping[str, object], prefix: str = "") -> dict[str, str]:
    """A config's values as JSON text, by dotted key."""
    flat: dict[str, str] = {}
    for key, value in values.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):  # the rewards
            value = value[0] if len(value) == 1 else {str(index): item for index, item in enumerate(value)}
        if value and isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = json.dumps(value, ensure_ascii=False, default=str)
    return flat


def _answer_pairs(folder: RunFolder, kind: str, rows: Sequence[Metrics]) -> list[tuple[_Answer, _Answer]]:
    """The earliest and the latest answer to a few prompts that have both. `kind` is the folder rollouts or evals."""

    def first_answers(steps: Sequence[int]) -> dict[str, _Answer]:
        answers: dict[str, _Answer] = {}
        for step in steps:
            for sample in folder.read_samples(f"{kind}/step-{step}.jsonl"):
                answers.setdefault(sample["row"], _Answer(step, sample))
        return answers

    steps = [int(row["step"]) for row in rows]
    count = min(len(steps) // 2, _SEARCHED_STEPS if kind == "rollouts" else 1)
    early, late = first_answers(steps[:count]), first_answers(steps[::-1][:count])
    pairs = [(answer, late[row]) for row, answer in early.items() if row in late]
    stride = max(len(pairs) // _SHOWN_PROMPTS, 1)
    return pairs[::stride][:_SHOWN_PROMPTS]


def _shown(content: str | Messages) -> str:
    if not isinstance(content, str):
        content = "\n".join(f"{message['role']}: {message.get('content')}" for message in content)
    return content[:_SHOWN_CHARS] + "…" if len(content) > _SHOWN_CHARS else content


def _curve(rows: Sequence[Metrics], key: str) -> tuple[list[float], list[float]]:
    """The steps that have the metric `key`, and its values there."""
    present = [row for row in rows if row.get(key) is not None]
    return [row["step"] for row in present], [row[key] for row in present]


def _chart(runs: Sequence[_Run], key: str) -> str | None:
    """The runs' curves of one metric, as an SVG image in base64, or None if no run has that metric."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    if not any(row.get(key) is not None for run in runs for row in run.steps):
        return None
    figure = Figure(figsize=(4.4, 2.6), layout="constrained")
    axes = figure.add_subplot(xlabel="step")
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6))
    axes.grid(alpha=0.25)
    for number, run in enumerate(runs):
        color = f"C{number % 10}"
        steps, values = _curve(run.steps, key)
        if steps:
            axes.plot(steps, values, color=color, linewidth=1.4, marker="." if len(run.steps) < 3 else None)
        steps, values = _curve(run.evaluations, "eval/reward")
        if key == "reward/mean" and steps:
            axes.plot(steps, values, "o", color=color, markeredgecolor="black")
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return base64.b64encode(image.getvalue()).decode()
