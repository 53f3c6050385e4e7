"""report.html: one file, with nothing to fetch."""

import base64
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from rlhf.errors import UserError, nearest_path
from rlhf.tracking.folder import RunFolder, replace_text
from rlhf.tracking.report_curves import Logs, charts_of_parts, main_charts
from rlhf.tracking.report_samples import Answer, answer_pairs, best_and_worst, last_episode, listed, shown
from rlhf.tracking.warnings import diagnose, suggestions, who_waits
from rlhf.types import Metrics
from rlhf.utils.console import counted, log

_PHASES = ("generate", "reward", "train", "switch", "wait")
_SHOWN_TURNS = 40
_TEMPLATES = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
_TEMPLATES.filters["shown"] = shown
# The page's only code, which its policy allows by this hash and no other. It hides the rows that lack a word.
_SEARCH = (
    "const words = this.value.toLowerCase().split(' '), rows = document.querySelectorAll('.listed'); let found = 0; "
    "for (const row of rows) { const text = row.textContent.toLowerCase(); "
    "row.hidden = !words.every(word => text.includes(word)); found += !row.hidden; } "
    "document.getElementById('found').textContent = found + ' of ' + rows.length + ' samples';"
)


@dataclass(frozen=True)
class _Run:
    """What the template shows of one run."""

    name: str
    steps: list[Metrics]
    evaluations: list[Metrics]
    settings: dict[str, str]
    pairs: list[tuple[Answer, Answer]]  # an early and a late answer to the same prompt
    episode: Answer | None  # one from the last step, if the run has episodes
    memory: dict[str, dict[str, float]]  # the planner's estimate in GB, by phase and part
    has_experts: bool
    planned_steps: int | None
    previews: list[dict[str, str]]  # a few rows as the model read them
    extremes: dict[int, list[tuple[Answer, Answer]]]  # by step: one of the best samples beside one of the worst
    listed: list[Answer]
    lists_all: bool

    @property
    def headline(self) -> tuple[str, str, str]:
        """The name of what the method is judged by, and its keys in training and held out."""
        if any("train/loss" in row for row in self.steps):
            return "loss", "train/loss", "eval/loss"
        if any("kl/teacher" in row and "reward/mean" not in row for row in self.steps):
            return "teacher KL", "kl/teacher", "eval/kl/teacher"
        return "reward", "reward/mean", "eval/reward"

    @property
    def seconds(self) -> dict[str, float]:
        """The mean time of each phase of a step. `other` is the rest of the step."""
        phases = {name: self._mean_seconds(name) for name in _PHASES}
        phases = {name: seconds for name, seconds in phases.items() if seconds}
        return phases | {"other": max(self._mean_seconds("step") - sum(phases.values()), 0)}

    def _mean_seconds(self, name: str) -> float:
        return sum(row.get(f"time/{name}") or 0 for row in self.steps) / max(len(self.steps), 1)

    @property
    def tools(self) -> dict[str, tuple[float, float]]:
        """Returns, for each tool, its calls an episode over the whole run, and the share of them that failed."""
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


def write_report(folders: Sequence[Path], path: Path, search: str | None = None, refresh_seconds: int = 0) -> None:
    """Writes a report on one run, or a comparison of several. With `search`, it lists the samples that contain that.

    With `refresh_seconds`, a browser loads the page again that often.
    """
    names = [folder.resolve().name for folder in folders]
    runs = [_read_run(folder, search, has_namesake=names.count(folder.resolve().name) > 1) for folder in folders]
    keys = list(dict.fromkeys(key for run in runs for key in run.settings))
    logs = [Logs(run.steps, run.evaluations) for run in runs]
    parts, parts_left_out = charts_of_parts(logs)
    page = _TEMPLATES.get_template("report.html").render(
        runs=runs,
        charts=main_charts(logs),
        parts=parts,
        parts_left_out=parts_left_out,
        search=search,
        refresh_seconds=refresh_seconds,
        search_code=_SEARCH,
        search_hash=base64.b64encode(hashlib.sha256(_SEARCH.encode()).digest()).decode(),
        keys=keys,
        most_turns=_SHOWN_TURNS,
        differing=[key for key in keys if key != "output" and len({run.settings.get(key) for run in runs}) > 1],
    )
    replace_text(path, page)
    for run in runs if search else ():
        count = counted(len(run.listed), "training sample") + ("" if run.lists_all else " or more")
        log(f"{run.name}: found {count} with {search!r:.60}, which the report lists.")


def _read_run(path: Path, search: str | None, has_namesake: bool) -> _Run:
    folder = RunFolder(path)
    description = folder.description()
    if not description or not (path / "config.yaml").exists():
        hint = "" if path.exists() else nearest_path(path)
        raise UserError(f"'{path}' is not a run's folder: it has no run.json and config.yaml.{hint}")
    steps, evaluations = folder.read_lines("metrics.jsonl"), folder.read_lines("evals/metrics.jsonl")
    settings = folder.settings()
    pairs = answer_pairs(folder, "evals", evaluations) or answer_pairs(folder, "rollouts", steps)
    name = str(path) if has_namesake else path.resolve().name
    return _Run(
        name,
        steps,
        evaluations,
        settings,
        pairs,
        last_episode(folder, steps),
        description.get("memory", {}),
        bool(description.get("has_experts")),
        description.get("steps"),
        description.get("previews", []),
        best_and_worst(folder, steps),
        *listed(folder, steps, search),
    )
