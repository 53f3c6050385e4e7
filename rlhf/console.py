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

from rlhf.redact import redacted

_QUIET_SECONDS, _SECONDS_BETWEEN_LINES = 1, 5
_terminal: ContextVar[Console | None] = ContextVar("terminal", default=None)


def terminal() -> Console:
    return _terminal.get() or _console(sys.stdout)


def say(message: str, every_rank: bool = False) -> None:
    if every_rank or os.environ.get("RANK", "0") == "0":
        terminal().print(redacted(message), soft_wrap=True)


def warn(message: str, every_rank: bool = False) -> None:
    say(f"Warning: {message}", every_rank)


@contextmanager
def counting(what: str) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the rows just done. A terminal gets a bar, and a log a line now and then."""
    columns = TextColumn(what, markup=False), BarColumn(20), TextColumn("{task.completed:,} rows"), TimeElapsedColumn()
    bar = Progress(*columns, console=terminal(), transient=True, redirect_stdout=False, redirect_stderr=False)
    task, due = bar.add_task("", total=None), time.monotonic() + _QUIET_SECONDS

    def advance(rows: int) -> None:
        nonlocal due
        bar.advance(task, rows)
        if time.monotonic() > due:
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
            bar.start() if terminal().is_terminal else say(f"{what}: {bar.tasks[0].completed:,} rows")

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()


@contextmanager
def noise_to(path: Path) -> Iterator[None]:
    """Send all output but ours to `path`. Native code writes to the descriptors, so those are what moves."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        log = stack.enter_context(path.open("ab"))
        streams = [stream for stream in (sys.__stdout__, sys.__stderr__) if stream]
        ours: TextIO = sys.stdout
        for stream in streams:
            stream.flush()
            saved = stack.enter_context(open(os.dup(stream.fileno()), "w", encoding=stream.encoding, errors="replace"))
            if ours is stream:
                ours = saved
            stack.callback(os.dup2, saved.fileno(), stream.fileno())
            stack.callback(stream.flush)
            os.dup2(log.fileno(), stream.fileno())
        stack.callback(_terminal.reset, _terminal.set(_console(ours)))
        # A notebook's streams bypass the descriptors.
        stack.enter_context(redirect_stdout(streams[0]))
        stack.enter_context(redirect_stderr(streams[-1]))
        yield


@contextmanager
def user_prints() -> Iterator[None]:
    """Let `print` in the user's own code reach the terminal."""
    stream = terminal().file
    with redirect_stdout(stream):
        yield
    stream.flush()


def _console(stream: TextIO) -> Console:
    return Console(file=stream, markup=False, highlight=False, emoji=False, force_jupyter=False)
