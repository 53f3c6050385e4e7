"""A batch job's output: written as it goes, taken up again after a kill, and never another job's."""

import itertools
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlhf.checkpoint import migrations
from rlhf.config.schema import Config
from rlhf.config.secrets import comparable
from rlhf.data.folders import folder_and_split
from rlhf.errors import UserError
from rlhf.jobs.batch.chunks import Result
from rlhf.rewards.combined import Rewards
from rlhf.tracking.folder import FORMAT_VERSION, json_line, lock_file, read_versioned, replace_text, writing

_CHECKSUM_BYTES = 4


def log_path(config: Config) -> Path:
    output = Path(str(config.output)).expanduser()
    return output / "libraries.log" if output.is_dir() else output.with_name(f".{output.name}.log")


def edited(output: Path, how: str) -> UserError:
    return UserError(f"output: '{output}' is not as this job left it: {how}. Move it away, or choose another output.")


class Claim:
    """A record of which job a path belongs to, and a lock on it while that job runs."""

    def __init__(
        self, output: Path, record: Path, job: Mapping[str, Any], config: Config, is_used: bool, rewards: Rewards | None
    ) -> None:
        _check_apart_from_input(output, config, is_folder=record.parent == output)
        job = json.loads(json.dumps(dict(job) | (comparable(rewards.identity(), config) if rewards else {})))
        if is_used and not record.exists():
            raise UserError(f"output: '{output}' exists, and is not this job's. Remove it, or choose another.")
        self._lock = lock_file(record.with_name(f"{record.name}.lock"), output)
        content = read_versioned(record) if is_used else {"format": FORMAT_VERSION, "job": job}
        saved = migrations.upgrade_job(content, config, rewards)
        self.has_checksums = migrations.has_checksums(content["format"])
        self.finished_checksum: str | None = content.get("finished")  # of an output that is written whole, at the end
        changed = [key for key in job if saved.get(key, job[key]) != job[key]]
        if changed:
            self.release()
            how = "; ".join(f"{key} was {json.dumps(saved[key])} and is now {json.dumps(job[key])}" for key in changed)
            raise UserError(f"output: '{output}' holds another job's results: {how}. Choose another.")
        self._record, self._job = record, saved | job

    def write(self, facts: Mapping[str, Any] | None = None) -> None:
        self._job |= facts or {}
        content = {"format": FORMAT_VERSION, "job": self._job, "finished": self.finished_checksum}
        replace_text(self._record, json.dumps(content, indent=1))

    def release(self) -> None:
        self._lock.close()


def _check_apart_from_input(output: Path, config: Config, is_folder: bool) -> None:
    for source in config.data.input:
        folder, file = folder_and_split(source), Path(source).expanduser()
        is_inside = bool(folder and not is_folder and output.resolve().parent == folder[0].resolve())
        path = folder[0] if folder else file
        if is_inside or (output.exists() and path.exists() and output.samefile(path)):
            raise UserError(f"output: '{output}' is {'in the folder of ' * is_inside}the input. Choose another.")


class Lines:
    """JSON Lines, one for each row that is done. A hidden file has each line's checksum, which is written first.

    Format 2 kept none. There, `expected` gives a test for each line, from the input's row.
    """

    def __init__(self, path: Path, rows: int, expected: Callable[[], Iterable[Callable[[Result], bool]]]) -> None:
        self.path, self._rows = path, rows
        self._checksums = path.with_name(f".{path.name.lstrip('.')}.crc")
        with writing(path):
            checksums = self._verified(expected) if path.exists() else b""
            if checksums or self._checksums.exists():
                with self._checksums.open("r+b" if self._checksums.exists() else "wb") as file:
                    file.write(checksums)
                    file.truncate()
        self.done, self._size = len(checksums) // _CHECKSUM_BYTES, self._size_now()

    def _verified(self, expected: Callable[[], Iterable[Callable[[Result], bool]]]) -> bytes:
        """The checksums of the whole lines. The file changes only if it is ours, and a kill cut its last line."""
        recorded = self._checksums.read_bytes() if self._checksums.exists() else None
        tests = itertools.chain(expected() if recorded is None else (), itertools.repeat(lambda _: False))
        found, size, line = bytearray(), 0, b"\n"
        with self.path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                checksum = _checksum(line)
                if recorded is None:
                    is_ours = _passes(next(tests), line)
                else:
                    is_ours = checksum == recorded[len(found) : len(found) + _CHECKSUM_BYTES]
                if is_ours:
                    found += checksum
                    size += len(line)
                elif line.endswith(b"\n") or not 1 < number <= self._rows:
                    raise edited(self.path, f"line {number} is not the result of the input's row {number}")
        if not line.endswith(b"\n"):
            with self.path.open("ab") as file:
                file.write(b"\n") if size == file.tell() else file.truncate(size)
        return bytes(found)

    def _size_now(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def append(self, results: Sequence[Result]) -> None:
        lines = [json_line(result).encode(errors="backslashreplace") for result in results]
        with writing(self.path):
            if self._size_now() != self._size:
                raise edited(self.path, "it changed while the job ran")
            with self._checksums.open("ab") as file:
                file.write(b"".join(map(_checksum, lines)))
            with self.path.open("ab") as file:
                file.write(b"".join(lines))
        self.done, self._size = self.done + len(results), self._size + sum(map(len, lines))

    def remove(self) -> None:
        self.path.unlink()
        self._checksums.unlink(missing_ok=True)

    def __iter__(self) -> Iterator[Result]:
        with self.path.open("rb") as file:
            yield from map(json.loads, file)


def _checksum(line: bytes) -> bytes:
    return zlib.crc32(line.rstrip(b"\r\n")).to_bytes(_CHECKSUM_BYTES)


def _passes(test: Callable[[Result], bool], line: bytes) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(result := json.loads(line), dict) and test(result)
    return False
