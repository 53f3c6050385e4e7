"""A run's folder. Only rank 0 writes to it, but for the logs and the checkpoints' shards."""

import base64
import fcntl
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, TypedDict

import yaml

from rlhf.config.schema import Config, TrainConfig
from rlhf.config.secrets import as_yaml, shown_from_file, without_credentials
from rlhf.distributed import groups
from rlhf.errors import UserError, first_few
from rlhf.types import Messages, Metrics
from rlhf.utils.console import warn
from rlhf.utils.redact import without_known_secrets

# 4 had other defaults; 3 had no rollouts in flight; 2 had no checksums; 1 had no checkpoints, and no experiment
FORMAT_VERSION = 5
_MOST_LINE_BYTES = 1 << 20  # of a step's metrics
_RUN_FILES = ("metrics.jsonl", "final", "config.yaml", "run.json", "rollouts", "evals", "report.html")


class LoggedSample(TypedDict):
    """The fields that every line in rollouts/ and evals/ has."""

    row: str
    prompt: str | Messages
    response: str
    reward: float | None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.log = path, path / "logs" / f"rank-{groups.job_rank()}.log"
        self._lock: IO[str] | None = None
        self._warned_of_damage: set[str] = set()  # the files' names

    def lock(self) -> None:
        self._lock = lock_file(self.path / ".lock", self.path, self._lock)

    def unlock(self) -> None:
        if self._lock:
            self._lock.close()
            self._lock = None

    def description(self) -> dict[str, Any]:
        """The content of run.json. It is empty if the folder holds no run."""
        description = read_versioned(self.path / "run.json") if (self.path / "run.json").exists() else {}
        if "experiment" in description and description["format"] > 2:  # format 2's facts have an upgrade of their own
            description["experiment"] = without_credentials(description["experiment"])
        return description

    def settings(self) -> dict[str, str]:
        """The values in config.yaml as JSON text, by dotted key, and without secrets."""
        return flattened(shown_from_file(yaml.safe_load((self.path / "config.yaml").read_bytes())))

    def foreign_files(self) -> list[str]:
        """Names that a run would overwrite, in a folder that is not a run's."""
        names = [*_RUN_FILES, *(path.name for path in checkpoints(self.path).values())]
        return [] if self.description() else [name for name in names if (self.path / name).exists()]

    def describe(self, config: Config, description: Mapping[str, object]) -> None:
        """Writes run.json and config.yaml."""
        facts = {"format": FORMAT_VERSION, **description, "best": Selection.of(config)}
        replace_text(self.path / "run.json", json.dumps(facts, indent=1) + "\n")
        if config.data.epochs:  # the steps follow from the data, and the two keys cannot both be given
            config = config.model_copy(update={"train": config.train.model_copy(update={"steps": TrainConfig().steps})})
        replace_text(self.path / "config.yaml", as_yaml(config.model_copy(update={"output": str(self.path)})))

    def note(self, **facts: object) -> None:
        """Adds `facts` to run.json."""
        replace_text(self.path / "run.json", json.dumps(self.description() | facts, indent=1) + "\n")

    def read_lines(self, name: str) -> list[Metrics]:
        """The rows of a metrics file. Each has an integer `step`, and a figure that was not finite reads as None."""
        return self._read_log(name, _is_metrics_row)

    def read_samples(self, name: str, most: int | None = None) -> list[LoggedSample]:
        """The first samples of a step, or all. An earlier release may have logged secrets, which are hidden here."""
        return without_known_secrets(self._read_log(name, _is_sample_row, most))

    def _read_log(
        self, name: str, is_whole: Callable[[Mapping[str, object]], bool], most: int | None = None
    ) -> list[Any]:
        """Skips damaged lines, and a last line that a kill cut short: a log must never block a resume."""
        path = self.path / name
        if not path.exists():
            return []
        with path.open("rb") as file:
            lines = [line for line in itertools.islice(file, most) if line.endswith(b"\n")]
        rows, damaged = [], []
        for number, line in enumerate(lines, start=1):
            row = _json_object(line)
            if row is not None and is_whole(row):
                rows.append(row)
            elif line.strip():
                damaged.append(str(number))
        if damaged and name not in self._warned_of_damage:
            self._warned_of_damage.add(name)
            which = f"line {damaged[0]} is" if len(damaged) == 1 else f"lines {first_few(damaged)} are"
            warn(f"'{path}' is damaged, so {which} left out.")
        return rows

    def write_lines(self, name: str, records: Iterable[Mapping[str, object]], append: bool = False) -> None:
        path, text = self.path / name, "".join(map(json_line, records))
        with writing(path):
            path.parent.mkdir(exist_ok=True)
            if not append:
                replace_text(path, text)
                return
            with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)

    def replace_last_line(self, name: str, record: Mapping[str, object]) -> None:
        path = self.path / name
        with writing(path), path.open("r+b") as file:
            start = file.seek(max(path.stat().st_size - _MOST_LINE_BYTES, 0))
            file.truncate(start + file.read().rfind(b"\n", 0, -1) + 1)
        self.write_lines(name, [record], append=True)

    def rewind(self, step: int) -> None:
        """Forget what was logged after the checkpoint of `step`, since those steps will be done again."""
        for name in ("metrics.jsonl", "evals/metrics.jsonl"):
            if (self.path / name).exists():
                kept = [row for row in self.read_lines(name) if row["step"] <= step]
                self.write_lines(name, kept if step > 0 else [])  # with no checkpoint, step 0 is evaluated again too
        for path in self.path.glob("*/step-*.jsonl"):
            number = path.stem.removeprefix("step-")
            if path.parent.name in ("rollouts", "evals") and number.isdigit() and int(number) > step:
                path.unlink()

    def best_step(self) -> int | None:
        """The earliest step with a checkpoint and the best held-out result, or None if none beat the run's start."""
        saved, rows = checkpoints(self.path), self.read_lines("evals/metrics.jsonl")
        selection_score = Selection(*self.description().get("best", ())).score
        first_step = min((row["step"] for row in self.read_lines("metrics.jsonl")), default=1)
        at_start = max((selection_score(row) for row in rows if row["step"] < first_step), default=-math.inf)
        better = [row for row in rows if row["step"] in saved and selection_score(row) > at_start]
        return int(max(better, key=selection_score)["step"]) if better else None


class Selection(NamedTuple):
    """How the best checkpoint is chosen. With no metric it is by the held-out reward or, failing that, the loss."""

    metric: str | None = None
    best_is: str = "auto"

    @staticmethod
    def of(config: Config) -> "Selection":
        metric = config.checkpoint.best_metric
        return Selection(metric and f"eval/{metric.removeprefix('eval/')}", config.checkpoint.best_is)

    def metric_in(self, evaluation: Metrics) -> str:
        return self.metric or ("eval/reward" if evaluation.get("eval/reward") is not None else "eval/loss")

    def score(self, evaluation: Metrics) -> float:
        """Higher is better."""
        metric = self.metric_in(evaluation)
        value = evaluation.get(metric)
        if value is None or math.isnan(value):
            return -math.inf
        is_a_cost = bool({"loss", "kl"} & set(metric.split("/")))
        return -value if self.best_is == "lowest" or (self.best_is == "auto" and is_a_cost) else value


def flattened(values: Mapping[str, object], prefix: str = "") -> dict[str, str]:
    """A config's values as JSON text, by dotted key."""
    flat: dict[str, str] = {}
    for key, value in values.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):  # the rewards
            value = value[0] if len(value) == 1 else {str(index): item for index, item in enumerate(value)}
        if value and isinstance(value, dict):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = json.dumps(value, ensure_ascii=False, default=str)
    return flat


def _json_object(line: bytes) -> dict[str, object] | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def _is_metrics_row(row: Mapping[str, object]) -> bool:
    return isinstance(row.get("step"), int) and all(isinstance(value, int | float | None) for value in row.values())


def _is_sample_row(row: Mapping[str, object]) -> bool:
    return LoggedSample.__required_keys__ <= row.keys()


def lock_file(path: Path, output: Path, file: IO[str] | None = None) -> IO[str]:
    """Locks `path` on behalf of `output`, until the returned file is closed or the process ends in any way.

    `file` is what an earlier call returned, if this process may hold the lock already.
    """
    is_first_try = file is None
    with writing(output):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = file or path.open("a")
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        file.close()
        raise UserError(
            f"output: another run is live in '{output}'. Stop that run, or choose another output."
        ) from None
    except OSError as error:  # as on Lustre mounted without flock, and NFS without its lock daemon
        if is_first_try:
            warn(
                f"the file system of '{output}' cannot lock files ({error.strerror}), so nothing keeps a second run "
                "out of this output. Start only one run at a time."
            )
    return file


def checkpoints(folder: Path) -> dict[int, Path]:
    """The checkpoints in `folder`, by step, in numeric order."""
    matches = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in folder.glob("checkpoint-*") if path.is_dir())
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def read_versioned(path: Path) -> dict[str, Any]:
    """Reads a JSON file that has a `format` number, and refuses a format that is newer than this code."""
    try:
        values = json.loads(path.read_bytes())
        is_newer = values["format"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError):
        raise UserError(f"'{path}' is damaged, or was not written by rlhf.") from None
    if is_newer:
        raise UserError(f"'{path}' has format {values['format']}, from a later version of rlhf. Upgrade to read it.")
    return values


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write `path` into an error for the user."""
    try:
        yield
    except OSError as error:
        raise UserError(f"output: cannot write to '{path}': {error.strerror or error}.") from None


def replace_text(path: Path, text: str) -> None:
    """Writes atomically, so that a kill leaves either the old file or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        os.replace(partial, path)


def json_line(record: Mapping[str, object]) -> str:
    """One line of JSON Lines. JSON has no NaN or infinity, so such a field becomes null."""
    finite = dict(record)
    for key, value in record.items():
        if isinstance(value, float) and not math.isfinite(value):
            finite[key] = None
    return json.dumps(finite, ensure_ascii=False, default=_as_text) + "\n"


def _as_text(value: object) -> str:
    """Writes as text a value that JSON has no type for."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def numbered(stem: str) -> Iterator[Path]:
    """The paths stem, stem-2, stem-3 and so on, without end."""
    yield Path(stem)
    for number in itertools.count(2):
        yield Path(f"{stem}-{number}")
