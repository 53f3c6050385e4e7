"""A checksum for each file of a checkpoint that holds weights or state."""

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rlhf.checkpoint import migrations
from rlhf.distributed import groups
from rlhf.tracking.folder import FORMAT_VERSION
from rlhf.utils.seeds import file_checksum

_READERS = 8


def write_checksums(checkpoint: Path) -> None:
    """Each rank lists the files that it has written."""
    own = sorted(checkpoint.glob(f"resume/*.{groups.rank()}.safetensors"))
    if groups.rank() == 0:
        own += [checkpoint / "resume/state.json", *sorted(checkpoint.glob("*.safetensors"))]
    checksums = dict(zip((str(path.relative_to(checkpoint)) for path in own), _checksums(own), strict=True))
    (checkpoint / f"resume/checksums.{groups.rank()}.json").write_text(json.dumps(checksums, indent=1))


def damage_in(checkpoint: Path) -> str | None:
    """What is wrong with the checkpoint, if anything. In format 2, which has no checksums, only the state is read."""
    name = "resume/state.json"
    expected: dict[str, str] = {}
    try:
        state = json.loads((checkpoint / name).read_bytes())
        if state["format"] > FORMAT_VERSION:  # which is refused as such when it is read
            return None
        if not migrations.has_checksums(state["format"]):
            return None
        for rank in range(len(state["rng"])):  # it has the random state of each rank that wrote files
            name = f"resume/checksums.{rank}.json"
            expected |= json.loads((checkpoint / name).read_bytes())
    except (OSError, ValueError, KeyError, TypeError):
        return f"{name} is missing or unreadable"
    if missing := [name for name in expected if name.startswith("resume/") and not (checkpoint / name).is_file()]:
        return f"{missing[0]} is missing"
    present = [name for name in expected if (checkpoint / name).is_file()]  # a resume does not need the export
    found = _checksums(checkpoint / name for name in present)
    changed = [name for name, checksum in zip(present, found, strict=True) if checksum != expected[name]]
    return f"{changed[0]} does not match its checksum" if changed else None


def _checksums(paths: Iterable[Path]) -> list[str]:
    with ThreadPoolExecutor(_READERS) as threads:
        return list(threads.map(file_checksum, paths))
