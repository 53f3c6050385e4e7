"""Calling a reward function, in the trainer's process or in a worker. Workers import this, so it avoids torch."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rlhf.rewards.environments import with_environments_loaded
from rlhf.rewards.graders import GRADERS
from rlhf.sandbox.background import BackgroundLoop
from rlhf.sandbox.calls import Raised, TimedOut
from rlhf.sandbox.loading import identity, import_named, name_of, where
from rlhf.sandbox.user_loop import Caller, SharedLoop, TimeLimit
from rlhf.utils.seeds import seed_generators

_MAX_CAUSES = 8  # of an error, which may form a cycle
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
    is_transient: bool = False  # another try may succeed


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
    return import_named("reward.fn", function, [*GRADERS, "code"], usual=("compute_score", "reward_func"))


def describe(function: Function) -> FunctionInfo:
    parameters = inspect.signature(function).parameters.values()
    kinds = {parameter.kind for parameter in parameters}
    named = [
        parameter for parameter in parameters if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    return FunctionInfo(
        name=name_of(function),
        identity=identity(function),
        parameters=tuple(parameter.name for parameter in named),
        required=tuple(parameter.name for parameter in named if parameter.default is parameter.empty),
        takes_any_keyword=inspect.Parameter.VAR_KEYWORD in kinds,
        takes_any_position=inspect.Parameter.VAR_POSITIONAL in kinds,
        is_async=any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function), type(function).__call__))),
    )


class RewardFunction:
    """The service that calls a user's reward function. With `seeds`, each call seeds the global generators."""

    def __init__(self, function: str | Function, timeout: float, seeds: bool) -> None:
        self._function, self._timeout, self._seeds = resolve(function), timeout, seeds
        self.description = describe(self._function)
        self._shared_loop, self._background = SharedLoop(timeout), BackgroundLoop()

    def call(self, call: Call) -> Outcome:
        """Calls a plain function, in the caller's thread."""
        outcome = Outcome()
        try:
            outcome.value = self._invoke(call, outcome)
        except (Exception, SystemExit) as error:
            outcome.failure = f"raised {where(error)}"
        if inspect.isawaitable(awaitable := outcome.value):
            self._background.submit(self._await(lambda: awaitable, outcome)).result()
        return _in_builtins(outcome)

    async def call_async(self, call: Call) -> Outcome:
        """Calls an `async` function, beside other calls."""
        outcome = Outcome()

        async def invoke() -> object:  # on the user's loop, so that no other call draws between the seed and this one
            value = self._invoke(call, outcome)
            return await value if inspect.isawaitable(value) else value

        await self._await(invoke, outcome)
        return _in_builtins(outcome)

    def close(self) -> None:
        self._background.close()
        self._shared_loop.close()

    def _invoke(self, call: Call, outcome: Outcome) -> object:
        def log_metric(name: str, value: object) -> None:
            outcome.logged[name] = value
            outcome.metric_names.append(str(name))

        if self._seeds:  # a function that draws random numbers must draw the same after a resume
            seed_generators(call.seed)
        offered = {"log_metric": log_metric, "log_extra": outcome.logged.__setitem__}
        loggers = {name: logger for name, logger in offered.items() if name in call.kwargs}
        return self._function(*call.args, **(with_environments_loaded(call.kwargs) | loggers))

    async def _await(self, function: Callable[[], object], outcome: Outcome) -> None:
        with closing(Caller(self._shared_loop)) as caller:
            try:
                outcome.value = await caller.call(function, TimeLimit(self._timeout))
            except TimedOut:
                outcome.failure = timed_out(self._timeout)
            except Raised as raised:
                outcome.failure, outcome.is_transient = f"raised {where(raised.error)}", is_transient(raised.error)


def _in_builtins(outcome: Outcome) -> Outcome:
    value = None if outcome.failure else to_builtins(outcome.value)
    logged = {str(name): to_builtins(entry) for name, entry in outcome.logged.items()}
    return replace(outcome, value=value, logged=logged)


def is_transient(error: BaseException | None) -> bool:
    """Tells whether an error, or its cause, is a lost connection or an HTTP status that asks for another try."""
    for _ in range(_MAX_CAUSES):
        status = getattr(getattr(error, "response", error), "status_code", None)
        if isinstance(error, ConnectionError | TimeoutError) or is_transient_status(status):
            return True
        error = None if error is None else error.__cause__ or error.__context__
    return False


def is_transient_status(status: object) -> bool:
    return isinstance(status, int) and (status in (408, 429) or status >= 500)


def timed_out(seconds: float) -> str:
    """The `Outcome.failure` of a call that took too long."""
    return f"was stopped after {seconds:g} s (reward.timeout)."


class Unusable(str):
    """Stands in for a value that is not a number, a text or a collection, so that an error can quote it."""

    def __repr__(self) -> str:
        return str(self)


def to_builtins(value: object) -> object:
    """`value` as floats, strings, lists and dicts, which can be sent between processes and written as JSON."""
    if hasattr(value, "tolist"):  # a tensor or an array
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): to_builtins(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [to_builtins(inner) for inner in value]
    if value is None or isinstance(value, str):
        return value
    try:
        return float(value) if hasattr(value, "__float__") else Unusable(repr(value))
    except OverflowError:
        return Unusable("a number too large for a float")
    except (TypeError, ValueError):
        return Unusable(repr(value))
