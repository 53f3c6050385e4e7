"""A run's folder. Only rank 0 writes to it, but for the logs and the checkpoints' shards."""

import base64
import fcntl
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from rlhf.config.schema import Config
from rlhf.config.secrets import as_yaml
from rlhf.console import warn
from rlhf.dist import groups
from rlhf.errors import UserError, some

FORMAT_VERSION = 3  # 2 had no checksums; 1 had no checkpoints, and no experiment in run.json
_OURS = ("metrics.jsonl", "final", "config.yaml", "run.json", "rollouts", "evals", "report.html")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.log = path, path / "logs" / f"rank-{groups.rank()}.log"
        self._lock: IO[str] | None = None
        self._damaged: set[str] = set()  # files that have been warned of

    def lock(self) -> None:
        self._lock = lock_file(self.path / ".lock", self.path, self._lock)

    def unlock(self) -> None:
        if self._lock:
            self._lock.close()
            self._lock = None

    def description(self) -> dict[str, Any]:
        """run.json, or nothing in a folder that holds no run."""
        return read_versioned(self.path / "run.json") if (self.path / "run.json").exists() else {}

    def foreign_files(self) -> list[str]:
        """Names that a run would overwrite, in a folder that is not a run's."""
        names = [*_OURS, *(path.name for path in checkpoints(self.path).values())]
        return [] if self.description() else [name for name in names if (self.path / name).exists()]

    def describe(self, config: Config, description: Mapping[str, Any]) -> None:
        replace_text(self.path / "run.json", json.dumps({"format": FORMAT_VERSION, **description}, indent=1) + "\n")
        replace_text(self.path / "config.yaml", as_yaml(config.model_copy(update={"output": str(self.path)})))

    def note(self, **facts: Any) -> None:
        replace_text(self.path / "run.json", json.dumps(self.description() | facts, indent=1) + "\n")

    def read_lines(self, name: str) -> list[dict[str, Any]]:
        """Without a last line that a kill cut short, or any that is damaged: a log must never block a resume."""
        path = self.path / name
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        rows = {number: _logged_row(line, name) for number, line in enumerate(lines, start=1) if line.strip()}
        damaged = [str(number) for number, row in rows.items() if row is None]
        if damaged and name not in self._damaged:
            self._damaged.add(name)
            warn(f"'{path}' is damaged, so line {some(damaged)} of it is left out.")
        return [row for row in rows.values() if row is not None]

    def write_lines(self, name: str, records: Iterable[Mapping[str, Any]], append: bool = False) -> None:
        path, text = self.path / name, "".join(map(json_line, records))
        with writing(path):
            path.parent.mkdir(exist_ok=True)
            if not append:
                replace_text(path, text)
                return
            with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)

    def rewind(self, step: int) -> None:
        """Forget what was logged after the checkpoint of `step`, since those steps will be done again."""
        for name in ("metrics.jsonl", "evals/metrics.jsonl"):
            if (self.path / name).exists():
                self.write_lines(name, [row for row in self.read_lines(name) if row["step"] <= step and step])
        for path in self.path.glob("*/step-*.jsonl"):
            number = path.stem.removeprefix("step-")
            if path.parent.name in ("rollouts", "evals") and number.isdigit() and int(number) > step:
                path.unlink()

    def best_step(self) -> int | None:
        """The earliest with the highest held-out reward, among those that have a checkpoint."""
        saved = checkpoints(self.path)
        rows = [row for row in self.read_lines("evals/metrics.jsonl") if row["step"] in saved]
        scored = [row for row in rows if row.get("eval/reward") is not None]
        return max(scored, key=lambda row: row["eval/reward"])["step"] if scored else None


def _logged_row(line: bytes, name: str) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(row, dict):
        return None
    if name.endswith("metrics.jsonl"):
        is_whole = isinstance(row.get("step"), int) and all(isinstance(v, int | float | None) for v in row.values())
    else:
        is_whole = {"row", "prompt", "response", "reward"} <= row.keys()
    return row if is_whole else None


def lock_file(path: Path, output: Path, file: IO[str] | None = None) -> IO[str]:
    """Held until the file is closed. The system drops it with the process, however that ends."""
    is_first_try = file is None
    with writing(output):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = file or path.open("a")
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        file.close()
        raise UserError(f"output: another run is live in '{output}'. Stop it, or choose another.") from None
    except OSError as error:  # as on Lustre mounted without flock, and NFS without its lock daemon
        if is_first_try:
            warn(
                f"the file system of '{output}' cannot lock files ({error.strerror}), so nothing keeps a second run "
                "out of it. Start only one at a time."
            )
    return file


def checkpoints(folder: Path) -> dict[int, Path]:
    """By step, in numeric order."""
    matches = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in folder.glob("checkpoint-*") if path.is_dir())
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def read_versioned(path: Path) -> dict[str, Any]:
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
    try:
        yield
    except OSError as error:
        raise UserError(f"output: cannot write to '{path}': {error.strerror or error}.") from None


def replace_text(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        os.replace(partial, path)


def json_line(record: Mapping[str, Any]) -> str:
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}  # no NaN
    return json.dumps(finite, ensure_ascii=False, default=_as_text) + "\n"


def _as_text(value: Any) -> str:
    """For the values that JSON has no type for."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def numbered(stem: str) -> Iterator[Path]:
    return map(Path, itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2))))
