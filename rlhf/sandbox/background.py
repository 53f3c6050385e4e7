"""An event loop in a thread of its own, on which our code waits for users' code while the engine generates."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
_SECONDS_TO_CANCEL = 5


class BackgroundLoop:
    """Runs coroutines in the background. It starts on first use, and again after `close`."""

    def __init__(self) -> None:
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None

    def submit(self, coroutine: Coroutine[object, object, T]) -> Future[T]:
        if self._running is None:
            loop = asyncio.new_event_loop()
            self._running = loop, threading.Thread(target=_run_until_stopped, args=[loop], daemon=True)
            self._running[1].start()
        return asyncio.run_coroutine_threadsafe(coroutine, self._running[0])

    def close(self) -> None:
        """Cancels all that is running, and ends the thread."""
        if self._running:
            (loop, thread), self._running = self._running, None
            loop.call_soon_threadsafe(loop.stop)
            thread.join(_SECONDS_TO_CANCEL)


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # which cancels whatever is left, and closes the loop
        loop.run_forever()
