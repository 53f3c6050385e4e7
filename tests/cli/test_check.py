"""`rlhf check`."""

import itertools
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from rlhf.cli import check
from rlhf.cli.main import main
from rlhf.distributed import driver, offload


@pytest.mark.parametrize(
    "line",
    [
        "NVRM version: NVIDIA UNIX x86_64 Kernel Module  {}  Tue Apr  8 12:41:17 UTC 2025",
        "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {}  Release Build",
    ],
    ids=["proprietary", "open"],
)
def test_check_names_a_driver_that_is_too_old(tmp_path, monkeypatch, capsys, line):
    def redirected(method):
        def call(path, *args, **options):
            is_the_drivers = path == Path("/proc/driver/nvidia/version")
            return method(tmp_path / "version" if is_the_drivers else path, *args, **options)

        return call

    monkeypatch.setattr(Path, "exists", redirected(Path.exists))
    monkeypatch.setattr(Path, "read_text", redirected(Path.read_text))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert driver.driver_fault() is None
    (tmp_path / "version").write_text(line.format("580.65.06") + "\nGCC version:  gcc version 12.3.0 \n")
    assert (driver.driver_version(), driver.driver_fault()) == ("580.65.06", None)
    (tmp_path / "version").write_text(line.format("570.133.20"))
    with pytest.raises(SystemExit, match="1"):
        main(["check"])
    assert "driver is 570.133.20, but torch is built for CUDA 13.0, which needs driver 580" in capsys.readouterr().out


@pytest.mark.wide
def test_the_self_test_passes_and_can_fail(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    hours = itertools.count(step=3600)  # so the check's time is always up, and it makes the fewest switches
    monkeypatch.setattr(check, "time", SimpleNamespace(monotonic=lambda: next(hours)))
    main(["check"])
    printed = capfd.readouterr().out
    assert "vllm agrees" in printed and "FAILED" not in printed and not list(tmp_path.iterdir())
    monkeypatch.setattr(check, "find_spec", lambda name: None)
    monkeypatch.setattr(offload.Offloader, "offloaded", lambda *_, **__: nullcontext())
    with pytest.raises(SystemExit):
        main(["check"])
    assert "FAILED  offload leaves 100.0%" in capfd.readouterr().out
