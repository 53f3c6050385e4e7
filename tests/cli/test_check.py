"""What differs between machines: memory limits, file locks, drivers and threads."""

import errno
import fcntl
import math
import os

import pytest
import torch

from rlhf.cli.main import main
from rlhf.dist import driver, groups, threads
from rlhf.plan.cgroup import cgroup_memory_limit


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


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK], ids=["Lustre", "NFS"])
def test_a_file_system_without_locks_gets_one_warning(make_trainer, monkeypatch, capsys, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "lockf", refuse)
    assert make_trainer().fit()["step"] == 2
    assert capsys.readouterr().out.count("cannot lock files") == 1


@pytest.mark.parametrize(
    "line",
    [
        "NVRM version: NVIDIA UNIX x86_64 Kernel Module  {}  Tue Apr  8 12:41:17 UTC 2025",
        "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {}  Release Build",
    ],
    ids=["proprietary", "open"],
)
def test_check_names_a_driver_that_is_too_old(tmp_path, monkeypatch, capsys, line):
    monkeypatch.setattr(driver, "_DRIVER_FILE", tmp_path / "version")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert driver.driver_fault() is None
    (tmp_path / "version").write_text(line.format("580.65.06") + "\nGCC version:  gcc version 12.3.0 \n")
    assert (driver.driver_version(), driver.driver_fault()) == ("580.65.06", None)
    (tmp_path / "version").write_text(line.format("570.133.20"))
    with pytest.raises(SystemExit, match="1"):
        main(["check"])
    assert "driver is 570.133.20, but torch is built for CUDA 13.0, which needs driver 580" in capsys.readouterr().out


@pytest.mark.parametrize(("device", "inside"), [("cuda", 1), ("cpu", 3)])
def test_a_gpu_rank_uses_one_thread_but_for_work_on_the_host(monkeypatch, device, inside):
    monkeypatch.setattr(groups, "device", lambda: torch.device(device))
    torch.set_num_threads(3)
    try:
        with threads.one_thread_on_gpu(), threads.one_thread_on_gpu():
            with threads.all_threads():
                assert torch.get_num_threads() == 3
            assert torch.get_num_threads() == inside
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)
