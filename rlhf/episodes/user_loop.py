"""The event loop for the user's `async` code. It is apart from ours, so that code which blocks it is noticed."""

import asyncio
import math
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from rlhf.user_calls import Interrupted, TimedOut, awaited, raise_exit_in

T = TypeVar("T")
POLL_SECONDS = 0.1
_MIN_BLOCKED_SECONDS = 1.0  # a busy machine can keep any thread waiting for less
_episode = ContextVar[object]("episode", default=None)


class TimeLimit:
    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds, self._started = seconds, math.inf

    def start(self) -> None:
        self._started = time.monotonic()

    def pause(self) -> None:
        """Until the next `start`, which counts from 0."""
        self._started = math.inf

    @property
    def has_passed(self) -> bool:
        return time.monotonic() - self._started >= self.seconds


async def unless_late(awaitable: Awaitable[T], is_late: Callable[[], bool]) -> T:
    """Raises `TimedOut` once `is_late` holds."""
    task = asyncio.ensure_future(awaitable)
    try:
        while not (await asyncio.wait([task], timeout=POLL_SECONDS))[0]:
            if is_late():
                raise TimedOut
        return task.result()
    finally:
        task.cancel()


class UserLoop:
    """Once it has been blocked for `timeout` seconds, it is given up, and the episode that blocked it has timed out."""

    def __init__(self, timeout: float) -> None:
        self._max_blocked_seconds = max(timeout, _MIN_BLOCKED_SECONDS)
        self.is_closed = False
        self._blocked_by: object = None  # the episode, if it is known
        self._last_ran = time.monotonic()
        self._episode_of: WeakKeyDictionary[asyncio.Task[object], object] = WeakKeyDictionary()
        self._loop = asyncio.new_event_loop()
        self._loop.set_task_factory(self._new_task)
        self._loop.call_soon(self._tick)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    async def run(self, awaitable: Awaitable[object], limit: TimeLimit, episode: object) -> object:
        """The limit counts from when the loop gets to the call."""

        async def on_the_loop() -> object:
            limit.start()
            self._last_ran = time.monotonic()
            return await awaited(awaitable)

        def is_late() -> bool:
            blocked_seconds = time.monotonic() - self._last_ran
            if blocked_seconds > self._max_blocked_seconds and not self.is_closed:
                self._give_up()
            if self.was_blocked_by_another_than(episode):
                raise Interrupted
            # While the loop is blocked, it is not yet known whose fault that is.
            return self.is_closed or (limit.has_passed and blocked_seconds < 3 * POLL_SECONDS)

        _episode.set(episode)
        running = asyncio.run_coroutine_threadsafe(on_the_loop(), self._loop)
        return await unless_late(asyncio.wrap_future(running), is_late)

    def was_blocked_by_another_than(self, episode: object) -> bool:
        return self._blocked_by not in (None, episode)

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _give_up(self) -> None:
        task = asyncio.current_task(self._loop)
        self._blocked_by = self._episode_of.get(task) if task else None
        self.close()
        raise_exit_in(self._thread)

    def _new_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(coroutine, loop=loop, **options)
        self._episode_of[task] = _episode.get()
        return task

    def _tick(self) -> None:
        self._last_ran = time.monotonic()
        self._loop.call_later(POLL_SECONDS, self._tick)

    def _run(self) -> None:
        while not self.is_closed:
            with suppress(SystemExit, KeyboardInterrupt):  # a task that raises either also ends `run_forever`
                self._loop.run_forever()
        tasks = asyncio.all_tasks(self._loop)
        for task in tasks:
            task.cancel()
        with suppress(BaseException):
            self._loop.run_until_complete(asyncio.wait(tasks, timeout=1) if tasks else asyncio.sleep(0))
        self._loop.close()
