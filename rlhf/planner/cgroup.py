"""The memory limit of a container or a Slurm job."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cgroup_memory_limit(root: Path = Path("/")) -> float:
    """The limit in bytes, or infinity if there is none.

    The lowest limit of any parent cgroup counts, since Slurm limits the job and runs each task in a cgroup below it.
    """
    texts = (file.read_text().strip() for file in _limit_files(root) if file.exists())
    return min((int(text) for text in texts if text != "max"), default=math.inf)


def _limit_files(root: Path) -> Iterator[Path]:
    memberships = root / "proc/self/cgroup"
    if not memberships.exists():
        return
    for line in memberships.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        leaf = PurePosixPath(path.lstrip("/"))
        for group in (leaf, *leaf.parents):
            if not controllers:  # cgroup v2
                yield root / "sys/fs/cgroup" / group / "memory.max"
            elif "memory" in controllers.split(","):
                yield root / "sys/fs/cgroup/memory" / group / "memory.limit_in_bytes"
