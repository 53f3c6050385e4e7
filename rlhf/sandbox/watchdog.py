"""The watchdog for users' code that runs in the trainer's own process.

Code that holds Python's lock for good, such as 9**9**9, freezes every thread. Only another process can then end it.
"""

import asyncio
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection

import psutil

from rlhf.sandbox.process import ChildProcess
from rlhf.sandbox.worker import HEARTBEAT_SECONDS

_MARGIN_SECONDS = 5
_BUSY_PERCENT = 10  # of a core. A process that is suspended, or held by a debugger, uses less.


class Watchdog:
    """Prints `message` and kills this process, if it stays frozen for over `timeout` seconds during a call."""

    def __init__(self, timeout: float, message: str) -> None:
        self._child = ChildProcess(__name__)
        self._child.connection.send((os.getpid(), timeout + _MARGIN_SECONDS, message))
        self._calls = 0
        self._next_heartbeat: asyncio.TimerHandle | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Marks a call of the user's code. It must be entered on an event loop."""
        self._calls += 1
        if self._calls == 1:
            self._send_heartbeat()
        try:
            yield
        finally:
            self._calls -= 1
            if self._calls == 0:
                self._send_heartbeat()

    def close(self) -> None:
        self._child.kill()

    def _send_heartbeat(self) -> None:
        with suppress(OSError):  # the watchdog has been closed
            self._child.connection.send(self._calls > 0)
        if self._next_heartbeat:
            self._next_heartbeat.cancel()
        if self._calls:
            self._next_heartbeat = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._send_heartbeat)


def serve(connection: Connection) -> None:
    """Runs the watchdog's process."""
    with suppress(EOFError, OSError, psutil.Error):
        pid, seconds, message = connection.recv()
        is_in_a_call = False
        while True:
            if connection.poll(seconds):
                is_in_a_call = connection.recv()
            elif is_in_a_call and psutil.Process(pid).cpu_percent(0.5) > _BUSY_PERCENT and not connection.poll():
                print(f"rlhf: error: {message}", flush=True)
                os.kill(pid, signal.SIGKILL)
                return
