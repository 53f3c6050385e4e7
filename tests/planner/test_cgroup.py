"""The memory limit of a container or a Slurm job."""

import math

import pytest

from rlhf.planner.cgroup import cgroup_memory_limit


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        ("0::/slurm/job/step/task", {"slurm/job": 50, "slurm/job/step": 70, "slurm/job/step/task": "max"}, 50),
        ("0::/", {".": 30}, 30),
        ("0::/a", {"a": "max"}, math.inf),
        ("5:cpu:/other\n4:hugetlb,memory:/job/step\n0::/", {"memory/job": 40, "memory/job/step": 2**63}, 40),
    ],
    ids=["Slurm", "a container", "none", "cgroup v1"],
)
def test_the_lowest_memory_limit_up_the_tree_counts(tmp_path, membership, limits, expected):
    assert cgroup_memory_limit(tmp_path) == math.inf
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership + "\n")
    for group, limit in limits.items():
        folder = tmp_path / "sys/fs/cgroup" / group
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ("memory.limit_in_bytes" if group.startswith("memory") else "memory.max")).write_text(f"{limit}\n")
    assert cgroup_memory_limit(tmp_path) == expected
