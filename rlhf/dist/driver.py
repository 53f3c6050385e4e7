"""Whether the NVIDIA driver is new enough for the installed torch."""

import re
from pathlib import Path

import torch

_DRIVER_FILE = Path("/proc/driver/nvidia/version")
_LEAST_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version


def driver_version() -> str | None:
    """None on a machine with no NVIDIA driver."""
    found = _DRIVER_FILE.exists() and re.search(r"NVRM.*?\s(\d+\.\d+(?:\.\d+)?)\s", _DRIVER_FILE.read_text())
    return found[1] if found else None


def driver_fault() -> str | None:
    """With too old a driver torch finds no GPU, and a job would run on the CPU."""
    version, cuda = driver_version(), torch.version.cuda
    if version is None or cuda is None or torch.cuda.is_available():
        return None
    least = _LEAST_DRIVER.get(cuda.partition(".")[0], 0)
    if int(version.partition(".")[0]) >= least:
        return None
    return (
        f"the NVIDIA driver is {version}, but torch is built for CUDA {cuda}, which needs driver {least} or later. "
        "No GPU can be used until the driver is upgraded."
    )
