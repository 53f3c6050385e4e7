"""The event loop for the user's `async` code. It is apart from ours, so that code which blocks it is noticed."""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from rlhf.sandbox.calls import Interrupted, TimedOut, awaited, in_a_thread, raise_exit_in, start_in_a_thread
from rlhf.sandbox.own_gpu import select_own_gpu

T = TypeVar("T")
_TICK_SECONDS = 0.1
_MIN_BLOCKED_SECONDS = 1.0  # a busy machine can keep any thread waiting for less
_NOBODY = object()
_caller = ContextVar[object]("caller", default=None)


class TimeLimit:
    """The time that a call has used, added up at each poll."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.poll_seconds = min(max(seconds / 20, _TICK_SECONDS), 2)  # thousands of calls may be polled at once
        self.waits = 0  # for the policy, by an agent. The limit does not run meanwhile.
        self.reset()

    def reset(self) -> None:
        self._used, self._last_poll = 0.0, time.monotonic()

    def has_passed(self, is_running: bool = True) -> bool:
        """`is_running` says whether the time since the last poll counts."""
        now = time.monotonic()
        if is_running and not self.waits:
            # A poll that is far overdue shows that the whole process has stood still, which is not the call's fault.
            self._used += min(now - self._last_poll, 2 * self.poll_seconds)
        self._last_poll = now
        return self._used >= self._seconds


async def unless_late(awaitable: Awaitable[T], is_late: Callable[[], bool], poll_seconds: float) -> T:
    """Raises `TimedOut` once `is_late` holds."""
    task = asyncio.ensure_future(awaitable)
    try:
        while not (await asyncio.wait([task], timeout=poll_seconds))[0]:
            if is_late():
                raise TimedOut
        return task.result()
    finally:
        task.cancel()


class _ThreadForEachCall(ThreadPoolExecutor):
    """An executor with a thread for each call, which `asyncio.to_thread` gets in place of the usual pool."""

    def submit(self, function: Callable[..., T], /, *args: object, **kwargs: object) -> Future[T]:
        outcome, _ = start_in_a_thread(partial(function, *args, **kwargs))
        return outcome


class UserLoop:
    """An event loop that is given up if a caller blocks it past its limit. That time counts against no other caller."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.is_closed = False
        self._blocked_by: object = None  # the caller for which it was given up, if that is known
        self._last_tick = self._held_since = time.monotonic()
        self._held_by: object = None  # a task, and the tick that it has held the loop since
        self._callers_in_a_call: list[object] = []
        self._caller_of: WeakKeyDictionary[asyncio.Task[object], object] = WeakKeyDictionary()
        self._loop = asyncio.new_event_loop()
        self._loop.set_task_factory(self._new_task)
        self._loop.set_default_executor(_ThreadForEachCall())
        self._loop.call_soon(select_own_gpu)
        self._loop.call_soon(self._tick)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    async def run(self, awaitable: Awaitable[object], limit: TimeLimit, caller: object) -> object:
        has_started = threading.Event()

        async def on_the_loop() -> object:
            has_started.set()
            return await awaited(awaitable)

        def is_late() -> bool:
            holder, held_seconds = self._holder()
            has_passed = limit.has_passed(is_running=has_started.is_set() and holder in (_NOBODY, caller))
            is_in_no_call = holder is not _NOBODY and holder not in self._callers_in_a_call  # a background task
            is_over = (holder is caller and has_passed) or (is_in_no_call and held_seconds > self._timeout)
            if is_over and held_seconds > _MIN_BLOCKED_SECONDS and not self.is_closed:
                self._blocked_by = holder
                self.close()
                raise_exit_in(self._thread)
            if self.was_blocked_by_another_than(caller):
                raise Interrupted
            return self.is_closed or (has_passed and holder is not caller)

        _caller.set(caller)
        self._callers_in_a_call.append(caller)
        try:
            running = asyncio.run_coroutine_threadsafe(on_the_loop(), self._loop)
            return await unless_late(asyncio.wrap_future(running), is_late, limit.poll_seconds)
        finally:
            self._callers_in_a_call.remove(caller)

    def was_blocked_by_another_than(self, caller: object) -> bool:
        return self._blocked_by not in (None, caller)

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _holder(self) -> tuple[object, float]:
        """The caller whose task keeps the loop from running, or None for a callback, and for how long it has."""
        now, task = time.monotonic(), asyncio.current_task(self._loop)
        if self._held_by != (task, self._last_tick):
            self._held_by, self._held_since = (task, self._last_tick), now
        if now - self._last_tick < 3 * _TICK_SECONDS:
            return _NOBODY, 0.0
        return self._caller_of.get(task) if task else None, now - self._held_since

    def _new_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(coroutine, loop=loop, **options)
        self._caller_of[task] = _caller.get()
        return task

    def _tick(self) -> None:
        self._last_tick = time.monotonic()
        self._loop.call_later(_TICK_SECONDS, self._tick)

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


class SharedLoop:
    """The one `UserLoop` of a process, since a client or a semaphore that calls share is bound to its loop."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._loop: UserLoop | None = None

    def get(self) -> UserLoop | None:
        """Returns the loop, or None once it has been blocked for good."""
        self._loop = self._loop or UserLoop(self.timeout)
        return None if self._loop.is_closed else self._loop

    def close(self) -> None:
        if self._loop:
            self._loop.close()
        self._loop = None


class Caller:
    """Calls the user's code within time limits, for one episode or one reward call.

    Plain code runs in a thread, and `async` code on the shared loop. Once that has been blocked, each caller gets a
    loop of its own, so that a hang costs only that caller.
    """

    def __init__(self, shared: SharedLoop) -> None:
        self._shared = shared
        self._loop: UserLoop | None = None
        self._has_own_loop = False

    async def call(self, function: Callable[[], object], limit: TimeLimit) -> Any:
        """Returns the function's result, or raises `Raised`, `TimedOut` or `Interrupted`."""
        limit.reset()
        result = await unless_late(in_a_thread(function), limit.has_passed, limit.poll_seconds)
        if not inspect.isawaitable(result):
            return result
        limit.reset()
        if self._loop and self._loop.was_blocked_by_another_than(self):
            raise Interrupted  # what an environment has bound to that loop is lost
        self.forget_a_closed_loop()
        if self._loop is None:
            shared = self._shared.get()
            self._loop, self._has_own_loop = shared or UserLoop(self._shared.timeout), shared is None
        return await self._loop.run(result, limit, self)

    def forget_a_closed_loop(self) -> None:
        if self._loop and self._loop.is_closed:
            self._loop = None

    def close(self) -> None:
        if self._loop and self._has_own_loop:
            self._loop.close()
