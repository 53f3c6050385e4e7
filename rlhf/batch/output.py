"""A batch job's output: written as it goes, taken up again after a kill, and never another job's."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlhf.batch.chunks import Result
from rlhf.config.schema import Config
from rlhf.errors import UserError
from rlhf.track.folder import FORMAT_VERSION, json_line, lock_file, read_versioned, replace_text, writing


def log_path(config: Config) -> Path:
    output = Path(str(config.output)).expanduser()
    return output / "libraries.log" if output.is_dir() else output.with_name(f".{output.name}.log")


class Claim:
    """A record of which job a path belongs to, and a lock on it while that job runs."""

    def __init__(self, output: Path, record: Path, job: Mapping[str, Any], config: Config, is_used: bool) -> None:
        for source in map(Path, filter(os.path.exists, map(os.path.expanduser, config.data.input))):
            is_inside = source.is_dir() and output.resolve().parent == source.resolve() and record.parent != output
            if is_inside or (output.exists() and output.samefile(source)):
                raise UserError(f"output: '{output}' is {'in the folder of ' * is_inside}the input. Choose another.")
        job = json.loads(json.dumps(job))
        if is_used and not record.exists():
            raise UserError(f"output: '{output}' exists, and is not this job's. Remove it, or choose another.")
        self._lock = lock_file(record.with_name(f"{record.name}.lock"), output)
        saved = read_versioned(record)["job"] if is_used else job
        if changed := [f"{key} was {json.dumps(saved[key])}" for key in job if saved.get(key, job[key]) != job[key]]:
            self.release()
            raise UserError(f"output: '{output}' holds another job's results: {'; '.join(changed)}. Choose another.")
        self._record, self._job = record, saved
        self.add(job)

    def add(self, facts: Mapping[str, Any]) -> None:
        self._job |= facts
        replace_text(self._record, json.dumps({"format": FORMAT_VERSION, "job": self._job}, indent=1))

    def release(self) -> None:
        self._lock.close()


class Lines:
    """JSON Lines, one for each row that is done."""

    def __init__(self, path: Path) -> None:
        self.path, self.done, whole = path, 0, 0
        if path.exists():
            with writing(path), path.open("r+b") as file:
                for line in file:
                    self.done, whole = self.done + line.endswith(b"\n"), whole + len(line) * line.endswith(b"\n")
                if whole < file.tell():
                    file.truncate(whole)  # a kill cut the last one short

    def append(self, results: Sequence[Result]) -> None:
        with writing(self.path), self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write("".join(map(json_line, results)))
        self.done += len(results)

    def __iter__(self) -> Iterator[Result]:
        with self.path.open("rb") as file:
            yield from map(json.loads, file)
