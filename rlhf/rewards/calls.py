"""Calling a reward function, in whichever process holds it. Workers import this, so it needs no torch."""

import asyncio
import inspect
import os
import pickle
import random
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from rlhf.errors import UserError
from rlhf.rewards.graders import GRADERS
from rlhf.user_code import identity, import_named, name_of, where

Function = Callable[..., Any]


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    seed: int = 0


@dataclass
class Outcome:
    value: Any = None
    logged: dict[str, Any] = field(default_factory=dict)  # through TRL's log_metric and log_extra
    failure: str | None = None  # as it would follow "the function ..."


@dataclass(frozen=True)
class Description:
    name: str
    identity: str
    names: tuple[str, ...]  # of its parameters
    required: tuple[str, ...]
    takes_any_keyword: bool
    takes_any_position: bool
    is_async: bool


def resolve(given: str | Function) -> Function:
    if callable(given):
        return given
    return import_named("reward.fn", given, list(GRADERS), usual=("compute_score", "reward_func"))


def describe(function: Function) -> Description:
    parameters = inspect.signature(function).parameters.values()
    kinds = {p.kind for p in parameters}
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return Description(
        name_of(function),
        identity(function),
        tuple(p.name for p in named),
        tuple(p.name for p in named if p.default is p.empty),
        inspect.Parameter.VAR_KEYWORD in kinds,
        inspect.Parameter.VAR_POSITIONAL in kinds,
        any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
    )


def run_calls(
    function: Function, calls: Sequence[Call], timeout: float, loop: asyncio.AbstractEventLoop
) -> list[Outcome]:
    """An async function's calls run at the same time."""
    outcomes = [Outcome() for _ in calls]
    for call, outcome in zip(calls, outcomes, strict=True):
        loggers = {name: outcome.logged.__setitem__ for name in ("log_metric", "log_extra") if name in call.kwargs}
        try:
            outcome.value = function(*call.args, **(call.kwargs | loggers))
        except (Exception, SystemExit) as error:
            outcome.failure = f"raised {where(error)}"

    async def finish(outcome: Outcome) -> None:
        try:
            async with asyncio.timeout(timeout) as limit:
                outcome.value = await outcome.value
        except Exception as error:
            outcome.failure = timed_out(timeout) if limit.expired() else f"raised {where(error)}"

    async def finish_all() -> None:
        await asyncio.gather(*(finish(outcome) for outcome in outcomes if inspect.isawaitable(outcome.value)))

    if any(inspect.isawaitable(outcome.value) for outcome in outcomes):
        with ThreadPoolExecutor(1) as thread:  # a notebook's own loop is already running in this one
            thread.submit(loop.run_until_complete, finish_all()).result()
    return [Outcome(None if o.failure else plain(o.value), plain(o.logged), o.failure) for o in outcomes]


def timed_out(seconds: float) -> str:
    return f"was stopped after {seconds:g} s (reward.timeout)."


class Unusable(str):
    """The repr of a value that is no number, text or collection."""

    def __repr__(self) -> str:
        return str(self)


def plain(value: Any) -> Any:
    """As floats, texts, lists and dicts."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(inner) for inner in value]
    if value is None or isinstance(value, str):
        return value
    try:
        return float(value) if hasattr(value, "__float__") else Unusable(repr(value))
    except OverflowError:
        return Unusable("a number too large for a float")
    except (TypeError, ValueError):
        return Unusable(repr(value))


def serve(connection: Connection) -> None:
    threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
    try:
        function = resolve(pickle.loads(connection.recv_bytes()))
        connection.send(describe(function))
    except Exception as error:
        hint = f"A worker process could not load the reward function: {where(error)} Try reward.isolate=false."
        connection.send(error if isinstance(error, UserError) else UserError(hint))
        return
    loop = asyncio.new_event_loop()  # one for all calls, since a client that the function keeps belongs to it
    while True:
        try:
            calls, timeout = connection.recv()
        except EOFError:
            return
        _seed(calls[0].seed)
        outcomes = run_calls(function, calls, timeout, loop)
        sys.stdout.flush()
        connection.send(outcomes)


def _seed(seed: int) -> None:
    """So that a function which draws random numbers draws the same after a resume."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)
