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

from rlhf.own_gpu import select_own_gpu

T = TypeVar("T")
_SECONDS_TO_END = 2  # that a call which was given up may still take, before it is made to raise
# Called in the thread that is about to run the user's code. A worker process tells its parent which thread that is.
on_entering_user_code = contextvars.ContextVar[Callable[[], None]]("on_entering_user_code", default=lambda: None)


class Raised(Exception):
    """The user's code raised `error`, which may be one that would derail an event loop, such as `SystemExit`."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(error)
        self.error = error


class TimedOut(Exception):
    """The user's code took longer than it may."""


class Interrupted(Exception):
    """The call was lost through another episode's fault, which blocked or ended what they both ran on."""


async def called(function: Callable[[], object], seconds: float) -> object:
    """An `async` function runs on the current event loop, so the limit cannot stop one that blocks."""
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
    """Ends an endless loop in Python, which would otherwise slow every other thread for the rest of the run."""
    if thread.is_alive() and thread.ident:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))
