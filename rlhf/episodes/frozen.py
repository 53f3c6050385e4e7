"""Code that holds Python's lock for good, such as 9**9**9, freezes every thread of its process.

Only another process can then end it. Where the user's code runs in the trainer's process, that is this watchdog.
"""

import os
import signal
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

from rlhf.child_process import ChildProcess

HEARTBEAT_SECONDS = 0.25
_WATCHDOGS_MARGIN_SECONDS = 5
_SAMPLED_SECONDS = 0.5
_BUSY_SHARE = 0.1  # of a core. A thread that waits for the lock uses far less.


def busy_threads(pid: int) -> set[int]:
    def cpu_seconds() -> dict[int, float]:
        return {thread.id: thread.user_time + thread.system_time for thread in psutil.Process(pid).threads()}

    try:
        before = cpu_seconds()
        time.sleep(_SAMPLED_SECONDS)
        used = {thread: seconds - before.get(thread, 0) for thread, seconds in cpu_seconds().items()}
    except psutil.Error:
        return set()
    return {thread for thread, seconds in used.items() if seconds > _BUSY_SHARE * _SAMPLED_SECONDS}


class Watchdog:
    """Kills this process, with a message, once any thread but `trainers_thread` has frozen it for `timeout` seconds."""

    def __init__(self, timeout: float, trainers_thread: int) -> None:
        self._child = ChildProcess(__name__)
        self._child.connection.send((timeout, os.getpid(), trainers_thread))
        threading.Thread(target=_send_heartbeats, args=[self._child.connection], daemon=True).start()

    def close(self) -> None:
        self._child.kill()


def _send_heartbeats(connection: Connection) -> None:
    with connection, suppress(OSError):
        while True:
            connection.send(None)
            time.sleep(HEARTBEAT_SECONDS)


def serve(connection: Connection) -> None:
    """The watchdog's main function. A process that is suspended, or held by a debugger, has no busy thread."""
    with suppress(EOFError, OSError):
        timeout, pid, trainers_thread = connection.recv()
        while True:
            if connection.poll(timeout + _WATCHDOGS_MARGIN_SECONDS):
                connection.recv()
            elif (busy := busy_threads(pid)) and trainers_thread not in busy and not connection.poll():
                print(
                    f"rlhf: error: An environment, a tool or an agent has frozen the trainer's process for over "
                    f"{timeout:g} s (env.timeout), so the process is killed. The same command goes on from the last "
                    "checkpoint. With env.isolate=true, such a call is stopped and the process lives.",
                    flush=True,
                )
                os.kill(pid, signal.SIGKILL)
                return
