"""The memory limit of a container or a Slurm job."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cgroup_memory_limit(root: Path = Path("/")) -> float:
    """In bytes, or infinite. The lowest up the tree counts: Slurm sets it on the job, and runs each task below that."""
    texts = (file.read_text().strip() for file in _limit_files(root) if file.exists())
    return min((int(text) for text in texts if text != "max"), default=math.inf)


def _limit_files(root: Path) -> Iterator[Path]:
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, path = line.split(":", 2)
        leaf = PurePosixPath(path.lstrip("/"))
        for group in (leaf, *leaf.parents):
            if not controllers:  # cgroup v2
                yield root / "sys/fs/cgroup" / group / "memory.max"
            elif "memory" in controllers.split(","):
                yield root / "sys/fs/cgroup/memory" / group / "memory.limit_in_bytes"
