"""What a process settles with its launcher and its C library. It needs no heavy import."""

import ctypes
import os
import platform
import signal
import subprocess
import sys

import psutil

_SETTLING_STEPS, _MOST_GROWTH = 3, 1.08
_KILL_UNLESS_ENDED = """
import psutil, sys
launcher = psutil.Process(int(sys.argv[1]))
try:
    launcher.wait(float(sys.argv[2]))
except psutil.TimeoutExpired:
    launcher.kill()
"""


def die_with_launcher() -> None:
    """torchrun's ranks would otherwise outlive a `kill -9` of it, holding the GPUs and the run's folder."""
    if sys.platform == "linux" and "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent(os.getppid())


def die_with_parent(parent: int) -> None:
    """On Linux only."""
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)


def kill_launcher_if_stuck(seconds: float) -> None:
    """Cut off from its rendezvous, torchrun waits a minute for each of several requests after its ranks have gone.

    One that was told to restart its ranks is left alone.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("TORCHELASTIC_MAX_RESTARTS") == "0":
        command = [sys.executable, "-P", "-c", _KILL_UNLESS_ENDED, str(os.getppid()), str(seconds)]
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True)


def tune_process() -> None:
    if platform.libc_ver()[0] == "glibc":
        # glibc unmaps each large tensor as it is freed, and on CPU the next one pays for it in page faults.
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    is_launched = ranks > 1 and "TORCHELASTIC_RUN_ID" in os.environ
    if is_launched and "OMP_NUM_THREADS" not in psutil.Process().parent().environ():
        # torchrun then gave each rank one thread, however many cores there are.
        cores = min(psutil.cpu_count(logical=False) or 1, len(psutil.Process().cpu_affinity()))
        os.environ["OMP_NUM_THREADS"] = str(max(cores // ranks, 1))


class HeapTrimmer:
    """A heap that is never unmapped grows as it fragments. Its holes are given back seldom, since refilling is slow."""

    def __init__(self) -> None:
        self._steps, self._settled = 0, 0

    def after_step(self) -> None:
        self._steps, size = self._steps + 1, psutil.Process().memory_info().rss
        if self._steps <= _SETTLING_STEPS:
            self._settled = size
        elif size > _MOST_GROWTH * self._settled and platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
            self._steps = 0
