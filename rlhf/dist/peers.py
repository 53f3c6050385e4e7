"""Ending every rank when one fails, also on other machines, where a collective would wait for many minutes.

The ranks form a ring of their own. Each has a thread that waits on the rank before it, which either sends a cause,
says goodbye, or dies and so closes the connection.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as td

_MESSAGE_BYTES = 8192
_TIDY_SECONDS = 5  # for the main thread to end by itself, as it does when all ranks meet the same mistake
_AGREE_SECONDS = 15


class Ring:
    current: "Ring | None" = None  # only the commands start one: a library must not end its caller's process

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self._group = td.new_group(backend="gloo", timeout=timedelta(days=365))
        self._before, self._after = ((td.get_rank() + shift) % td.get_world_size() for shift in (-1, 1))
        self._sent = threading.Lock()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        Ring.current = self

    def leave(self) -> None:
        self.tell("")
        self._listener.join()

    def tell(self, cause: str) -> None:
        if self._sent.acquire(blocking=False):
            message = bytearray(cause.encode(errors="replace")[-_MESSAGE_BYTES:].ljust(_MESSAGE_BYTES, b"\0"))
            with suppress(RuntimeError):  # that rank is gone already
                td.send(torch.frombuffer(message, dtype=torch.uint8), self._after, self._group)

    def abort(self, cause: str, after_seconds: float = 1) -> None:
        self._report(cause)
        self.tell(cause)
        time.sleep(after_seconds)
        os._exit(1)

    def _listen(self) -> None:
        message = torch.zeros(_MESSAGE_BYTES, dtype=torch.uint8)
        try:
            td.recv(message, self._before, self._group)
            cause = message.numpy().tobytes().rstrip(b"\0").decode(errors="replace")
        except RuntimeError:
            cause = (
                f"rlhf: error: rank {self._before} ended without a word. It was killed, perhaps for lack of memory, "
                f"or it crashed: see logs/rank-{self._before}.log in the run's folder."
            )
        if cause:
            self.abort(cause, _TIDY_SECONDS)


@contextmanager
def waiting_with(error: BaseException | str | None, seconds: float = _AGREE_SECONDS) -> Iterator[None]:
    """A rank that has failed waits only so long for the others to reach the same point."""
    if error is None or Ring.current is None:
        yield
        return
    timer = threading.Timer(seconds, Ring.current.abort, [f"rlhf: error: {error}"])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
