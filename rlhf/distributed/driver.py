"""Whether the NVIDIA driver is new enough for the installed torch."""

import re
from pathlib import Path

import torch

_DRIVER_FILE = Path("/proc/driver/nvidia/version")
_MIN_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version


def driver_version() -> str | None:
    """Returns the NVIDIA driver's version, or None on a machine that has none."""
    if not _DRIVER_FILE.exists():
        return None
    found = re.search(r"NVRM.*?\s(\d+\.\d+(?:\.\d+)?)\s", _DRIVER_FILE.read_text())
    return found[1] if found else None


def driver_fault() -> str | None:
    """A message if the driver is too old. torch then finds no GPU, and a job would silently run on the CPU."""
    version, cuda = driver_version(), torch.version.cuda
    if version is None or cuda is None or torch.cuda.is_available():
        return None
    needed = _MIN_DRIVER.get(cuda.partition(".")[0], 0)
    if int(version.partition(".")[0]) >= needed:
        return None
    return (
        f"the NVIDIA driver is {version}, but torch is built for CUDA {cuda}, which needs driver {needed} or later. "
        "No GPU can be used until the driver is upgraded."
    )
