"""Ties a process's life to torchrun's, and tunes its threads and memory allocator. This imports nothing heavy."""

import ctypes
import os
import platform
import signal
import subprocess
import sys

import psutil

_PR_SET_PDEATHSIG = 1  # from linux/prctl.h
_M_TRIM_THRESHOLD = -1  # from glibc's malloc.h
_M_MMAP_MAX = -4
_SETTLING_STEPS = 3  # after which the process is taken to have reached its working size
_MAX_GROWTH = 1.08  # over that size, before the heap is trimmed
_KILL_UNLESS_ENDED = """
import psutil, sys
launcher = psutil.Process(int(sys.argv[1]))
try:
    launcher.wait(float(sys.argv[2]))
except psutil.TimeoutExpired:
    launcher.kill()
"""


def die_with_launcher() -> None:
    """Has this rank die with torchrun.

    It would otherwise outlive a `kill -9`, and hold its GPU and the run's folder.
    """
    if sys.platform == "linux" and "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent(os.getppid())


def die_with_parent(parent: int) -> None:
    """Has Linux kill this process when its parent ends. `parent` is the parent's process id."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # the parent ended before the request was made
        os.kill(os.getpid(), signal.SIGKILL)


def kill_launcher_if_stuck(seconds: float) -> None:
    """Kills torchrun unless it ends within `seconds`, or was told to restart its ranks.

    Cut off from its rendezvous, torchrun waits a minute for each of several requests after its ranks have gone.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("TORCHELASTIC_MAX_RESTARTS") == "0":
        command = [sys.executable, "-P", "-c", _KILL_UNLESS_ENDED, str(os.getppid()), str(seconds)]
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True)


def tune_process() -> None:
    """Tunes the allocator and the number of threads. The latter takes effect only if torch is not yet imported."""
    _keep_freed_memory()
    _share_cores_among_ranks()


def _uses_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def _keep_freed_memory() -> None:
    """glibc unmaps each large tensor as it is freed, and on a CPU the next tensor pays for that in page faults."""
    if _uses_glibc():
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)


def _share_cores_among_ranks() -> None:
    """Unless the user set OMP_NUM_THREADS, torchrun gives each rank one thread, however many cores there are."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    is_launched = ranks > 1 and "TORCHELASTIC_RUN_ID" in os.environ
    if is_launched and "OMP_NUM_THREADS" not in psutil.Process().parent().environ():
        os.environ["OMP_NUM_THREADS"] = str(max(usable_cores() // ranks, 1))


def usable_cores() -> int:
    """The physical cores that this process may run on."""
    return min(psutil.cpu_count(logical=False) or 1, len(psutil.Process().cpu_affinity()))


class HeapTrimmer:
    """Gives the heap's free pages back to the system once the process has grown.

    After `tune_process`, the heap grows as it fragments. Trimming is done seldom, since refilling the pages is slow.
    """

    def __init__(self) -> None:
        self._steps_since_trim = 0
        self._settled_bytes = 0

    def after_step(self) -> None:
        self._steps_since_trim += 1
        resident_bytes = psutil.Process().memory_info().rss
        if self._steps_since_trim <= _SETTLING_STEPS:
            self._settled_bytes = resident_bytes
        elif resident_bytes > _MAX_GROWTH * self._settled_bytes and _uses_glibc():
            ctypes.CDLL(None).malloc_trim(0)
            self._steps_since_trim = 0
