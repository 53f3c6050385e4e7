"""The terminal: our own messages reach it, and other libraries' output can be sent to a file."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from rlhf.utils.redact import redacted

_QUIET_SECONDS = 1  # work that ends sooner shows no progress
_SECONDS_BETWEEN_LINES = 5
_terminal: ContextVar[Console | None] = ContextVar("terminal", default=None)
_speaks: ContextVar[bool | None] = ContextVar("speaks", default=None)


def terminal() -> Console:
    """The console that reaches the user, even inside `noise_to`."""
    return _terminal.get() or _console(sys.stdout)


def log(message: str, every_rank: bool = False) -> None:
    """Prints a message without its secrets. Only rank 0 prints, unless `every_rank` is set."""
    speaks = _speaks.get()
    if speaks is None:
        speaks = os.environ.get("RANK", "0") == "0"
    if every_rank or speaks:
        terminal().print(redacted(message), soft_wrap=True)


@contextmanager
def speaking(speaks: bool) -> Iterator[None]:
    """Sets whether this rank prints in place of rank 0, for a block of work that rank 0 has no part in."""
    token = _speaks.set(speaks)
    try:
        yield
    finally:
        _speaks.reset(token)


def warn(message: str, every_rank: bool = False) -> None:
    log(f"Warning: {message}", every_rank)


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in "1 row" and "1,200 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


@contextmanager
def counting(what: str) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the number of rows just done. A terminal shows a bar; a log gets a few lines."""
    columns = TextColumn(what, markup=False), BarColumn(20), TextColumn("rows: {task.completed:,}"), TimeElapsedColumn()
    bar = Progress(*columns, console=terminal(), transient=True, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task("", total=None)
    next_report = time.monotonic() + _QUIET_SECONDS

    def advance(rows: int) -> None:
        nonlocal next_report
        bar.advance(task, rows)
        if time.monotonic() <= next_report:
            return
        next_report = time.monotonic() + _SECONDS_BETWEEN_LINES
        if terminal().is_terminal:
            bar.start()
        else:
            log(f"{what}: {counted(int(bar.tasks[0].completed), 'row')}")

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()


@contextmanager
def noise_to(path: Path) -> Iterator[None]:
    """Sends other libraries' output to `path`. The file descriptors are redirected, since native code writes there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        file = stack.enter_context(path.open("ab"))
        streams = [stream for stream in (sys.__stdout__, sys.__stderr__) if stream]
        our_stream: TextIO = sys.stdout
        for stream in streams:
            stream.flush()
            saved = stack.enter_context(open(os.dup(stream.fileno()), "w", encoding=stream.encoding, errors="replace"))
            if our_stream is stream:
                our_stream = saved
            stack.callback(os.dup2, saved.fileno(), stream.fileno())
            stack.callback(stream.flush)
            os.dup2(file.fileno(), stream.fileno())
        token = _terminal.set(_console(our_stream))
        stack.callback(_terminal.reset, token)
        # A notebook's streams bypass the descriptors.
        stack.enter_context(redirect_stdout(streams[0]))
        stack.enter_context(redirect_stderr(streams[-1]))
        yield


@contextmanager
def user_prints() -> Iterator[None]:
    """Lets `print` in the user's own code reach the terminal."""
    stream = terminal().file
    with redirect_stdout(stream):
        yield
    stream.flush()


def _console(stream: TextIO) -> Console:
    is_terminal = False if "ipykernel" in sys.modules else None  # a notebook claims to be one, and cannot redraw a bar
    return Console(
        file=stream, markup=False, highlight=False, emoji=False, force_jupyter=False, force_terminal=is_terminal
    )
