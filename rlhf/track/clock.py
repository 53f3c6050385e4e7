"""Where a step's time and memory go."""

import resource
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rlhf.types import Metrics


class Clock:
    """Time inside a nested phase counts for that phase alone. It never waits for a GPU, which would undo overlaps."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start, counted = time.perf_counter(), sum(self._seconds.values())
        yield
        nested = sum(self._seconds.values()) - counted
        self._seconds[name] += time.perf_counter() - start - nested

    def metrics(self, whole: str) -> Metrics:
        seconds = {whole: time.perf_counter() - self._start, **self._seconds}
        return {f"time/{name}": spent for name, spent in seconds.items()}


def peak_memory_gb() -> float:
    """Since the process began: what torch allocated on the GPU, or else the resident size."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
