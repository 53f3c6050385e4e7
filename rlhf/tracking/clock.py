"""Measuring where a step's time and memory go."""

import resource
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rlhf.types import Metrics


class Clock:
    """Times the phases of a step. Time inside a nested phase counts for that phase alone.

    The clock never waits for a GPU, since waiting would stop the host's work from overlapping with the GPU's.
    """

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start, counted = time.perf_counter(), sum(self._seconds.values())
        yield
        nested = sum(self._seconds.values()) - counted
        self._seconds[name] += time.perf_counter() - start - nested

    def add(self, name: str, seconds: float) -> None:
        self._seconds[name] += seconds

    def metrics(self, whole: str) -> Metrics:
        """The seconds of each phase, and under the name `whole`, the seconds since the clock was made."""
        seconds = {whole: time.perf_counter() - self._start, **self._seconds}
        return {f"time/{name}": spent for name, spent in seconds.items()}


def peak_memory_gb() -> float:
    """The peak since the process began: of what torch allocated on the GPU, or else of the resident size."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    unit = 1 if sys.platform == "darwin" else 1024  # macOS counts in bytes, and Linux in KiB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
