"""Calling the user's code from an event loop, whether it is `async` or not, and whatever it raises."""

import asyncio
import contextvars
import ctypes
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from rlhf.sandbox.own_gpu import select_own_gpu

T = TypeVar("T")
_SECONDS_TO_END = 2  # that a call which was given up may still take, before it is made to raise
# Called just before the user's code runs. A worker process then tells the supervisor that the call has begun.
on_entering_user_code = contextvars.ContextVar[Callable[[], None]]("on_entering_user_code", default=lambda: None)


class Raised(Exception):
    """The user's code raised `error`, which may be one that would derail an event loop, such as `SystemExit`."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(error)
        self.error = error


class TimedOut(Exception):
    """The user's code took longer than it may."""


class Failure(Exception):
    """The user's code has failed. The argument is the rest of a sentence that begins with the code's name."""

    is_timeout = False


def not_answering(seconds: float, key: str) -> Failure:
    failure = Failure(f"did not answer within {seconds:g} s ({key}).")
    failure.is_timeout = True
    return failure


class Interrupted(Exception):
    """A call was lost with the process or the event loop that it shared with others, and can be made again."""

    def __init__(self, is_suspect: bool = False) -> None:
        """A suspect was one of several calls that were running, so the fault may have been its own."""
        super().__init__(is_suspect)
        self.is_suspect = is_suspect


async def call_with_timeout(function: Callable[[], object], seconds: float) -> object:
    """Calls `function` in a thread. An `async` one runs on the current loop, and cannot be stopped if it blocks."""
    try:
        async with asyncio.timeout(seconds):
            result = await in_a_thread(function)
            return await awaited(result) if inspect.isawaitable(result) else result
    except TimeoutError:
        raise TimedOut from None


def start_in_a_thread(function: Callable[[], T]) -> tuple[Future[T], threading.Thread]:
    """Each call gets a daemon thread. In a pool, a call that never returns would hold up other calls, and the exit."""
    outcome: Future[T] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                select_own_gpu()
                outcome.set_result(function())
            except BaseException as error:
                outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return outcome, thread


async def in_a_thread(function: Callable[[], object]) -> object:
    def call() -> object:
        on_entering_user_code.get()()
        try:
            return function()
        except BaseException as error:
            raise Raised(error) from None

    outcome, thread = start_in_a_thread(partial(contextvars.copy_context().run, call))
    try:
        return await asyncio.wrap_future(outcome)
    except asyncio.CancelledError:
        timer = threading.Timer(_SECONDS_TO_END, raise_exit_in, [thread])  # the event loop may end before it
        timer.daemon = True
        timer.start()
        raise


async def awaited(awaitable: Awaitable[object]) -> object:
    on_entering_user_code.get()()
    try:
        return await awaitable
    except BaseException as error:
        if isinstance(error, GeneratorExit) or (isinstance(error, asyncio.CancelledError) and _is_being_cancelled()):
            raise
        raise Raised(error) from None


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def raise_exit_in(thread: threading.Thread) -> None:
    """Ends an endless loop in Python, which would otherwise slow every other thread for the rest of the run.

    Code that was given to `Trainer` runs in the trainer's own process, where there is no process to kill instead.
    """
    if thread.is_alive() and thread.ident:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))
