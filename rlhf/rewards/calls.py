"""Calling a reward function, in the trainer's process or in a worker. Workers import this, so it avoids torch."""

import asyncio
import inspect
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import NamedTuple

from rlhf.errors import UserError
from rlhf.own_gpu import select_own_gpu
from rlhf.rewards.environments import with_environments_loaded
from rlhf.rewards.graders import GRADERS
from rlhf.seeds import seed_generators
from rlhf.user_code import identity, import_named, name_of, where

Function = Callable[..., object]


class Call(NamedTuple):
    """The arguments of one call of a reward function."""

    args: tuple[object, ...]
    kwargs: dict[str, object]
    seed: int = 0  # for a worker's random number generators


@dataclass
class Outcome:
    """What one call returned, or why it failed."""

    value: object = None
    logged: dict[str, object] = field(default_factory=dict)  # through TRL's log_metric and log_extra
    failure: str | None = None  # the rest of a sentence that begins "The function ..."
    metric_names: list[str] = field(default_factory=list)  # those in `logged` that came through log_metric


@dataclass(frozen=True)
class FunctionInfo:
    """What the trainer needs to know of a reward function, which may be loaded only in a worker."""

    name: str
    identity: str  # what a resumed run must find unchanged
    parameters: tuple[str, ...]
    required: tuple[str, ...]  # the parameters with no default
    takes_any_keyword: bool  # it has **kwargs
    takes_any_position: bool  # it has *args
    is_async: bool


def resolve(function: str | Function) -> Function:
    """The function itself, imported if it is given by name."""
    if callable(function):
        return function
    return import_named("reward.fn", function, list(GRADERS), usual=("compute_score", "reward_func"))


def describe(function: Function) -> FunctionInfo:
    parameters = inspect.signature(function).parameters.values()
    kinds = {parameter.kind for parameter in parameters}
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return FunctionInfo(
        name=name_of(function),
        identity=identity(function),
        parameters=tuple(parameter.name for parameter in named),
        required=tuple(parameter.name for parameter in named if parameter.default is parameter.empty),
        takes_any_keyword=inspect.Parameter.VAR_KEYWORD in kinds,
        takes_any_position=inspect.Parameter.VAR_POSITIONAL in kinds,
        is_async=inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__),
    )


def run_calls(
    function: Function, calls: Sequence[Call], timeout: float, loop: asyncio.AbstractEventLoop
) -> list[Outcome]:
    """Make each call. Those of an async function run at the same time on `loop`, and `timeout` applies only to them."""
    outcomes = [_call(function, call) for call in calls]
    pending = [(outcome, outcome.value) for outcome in outcomes if inspect.isawaitable(outcome.value)]

    async def finish(outcome: Outcome, awaitable: Awaitable[object]) -> None:
        try:
            async with asyncio.timeout(timeout) as limit:
                outcome.value = await awaitable
        except Exception as error:
            outcome.failure = timed_out(timeout) if limit.expired() else f"raised {where(error)}"

    async def finish_all() -> None:
        await asyncio.gather(*(finish(outcome, awaitable) for outcome, awaitable in pending))

    if pending:
        # In a notebook, an event loop is already running in this thread.
        with ThreadPoolExecutor(1, initializer=select_own_gpu) as thread:
            thread.submit(loop.run_until_complete, finish_all()).result()
    return [_plain_outcome(outcome) for outcome in outcomes]


def _call(function: Function, call: Call) -> Outcome:
    outcome = Outcome()

    def log_metric(name: str, value: object) -> None:
        outcome.logged[name] = value
        outcome.metric_names.append(str(name))

    offered = {"log_metric": log_metric, "log_extra": outcome.logged.__setitem__}
    loggers = {name: logger for name, logger in offered.items() if name in call.kwargs}
    try:
        outcome.value = function(*call.args, **(with_environments_loaded(call.kwargs) | loggers))
    except (Exception, SystemExit) as error:
        outcome.failure = f"raised {where(error)}"
    return outcome


def _plain_outcome(outcome: Outcome) -> Outcome:
    value = None if outcome.failure else plain(outcome.value)
    logged = {str(name): plain(each) for name, each in outcome.logged.items()}
    return Outcome(value, logged, outcome.failure, outcome.metric_names)


def timed_out(seconds: float) -> str:
    """The `Outcome.failure` of a call that took too long."""
    return f"was stopped after {seconds:g} s (reward.timeout)."


class Unusable(str):
    """Stands in for a value that is not a number, a text or a collection, so that an error can quote it."""

    def __repr__(self) -> str:
        return str(self)


def plain(value: object) -> object:
    """`value` as floats, strings, lists and dicts, which can be sent between processes and written as JSON."""
    if hasattr(value, "tolist"):  # a tensor or an array
        value = value.tolist()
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
    """A worker process's main function: load the reward function, describe it, and then answer calls."""
    threading.Thread(target=_exit_when_parent_ends, args=[os.getppid()], daemon=True).start()
    try:
        function = resolve(pickle.loads(connection.recv_bytes()))
        connection.send(describe(function))
    except UserError as error:
        connection.send(error)
        return
    except Exception as error:
        message = f"A worker process could not load the reward function: {where(error)} Try reward.isolate=false."
        connection.send(UserError(message))
        return
    loop = asyncio.new_event_loop()  # shared by all calls, since a client that the function keeps is bound to its loop
    while True:
        try:
            calls, timeout = connection.recv()
        except EOFError:
            return
        seed_generators(calls[0].seed)  # a function that draws random numbers must draw the same after a resume
        outcomes = run_calls(function, calls, timeout, loop)
        sys.stdout.flush()
        try:
            connection.send(outcomes)
        except BrokenPipeError:  # the trainer was killed meanwhile
            return


def _exit_when_parent_ends(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)  # this worker's process group, with whatever the function started
