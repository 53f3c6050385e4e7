"""The user's own reward functions, called as TRL calls them."""

import asyncio
import copy
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhf.console import user_prints, warn
from rlhf.errors import UserError, nearest, nearest_path
from rlhf.rewards.graders import GRADERS
from rlhf.seeds import derive_seed
from rlhf.types import Prompt, Sample

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state")


def import_function(spec: str) -> Callable[..., Any]:
    location, colon, name = spec.rpartition(":")
    if not colon:
        raise UserError(
            f"reward.fn: '{spec}' is not a built-in ({', '.join(GRADERS)}), file.py:name or package.module:name."
            + nearest(spec, GRADERS)
        )
    is_file = location.endswith(".py")
    if is_file and not Path(location).is_file():
        raise UserError(f"reward.fn: the file '{location}' does not exist.{nearest_path(location)}")
    try:
        module = _import_file(Path(location).resolve()) if is_file else _import_package(location)
    except Exception as error:
        raise UserError(f"reward.fn: importing '{location}' raised {_where(error)}") from None
    if not callable(function := getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise UserError(f"reward.fn: '{location}' has no function '{name}'.{nearest(name, functions)}")
    return function  # type: ignore[return-value]


def _import_package(name: str) -> ModuleType:
    _add_to_path(Path.cwd())
    return import_module(name)


def _import_file(path: Path) -> ModuleType:
    _add_to_path(path.parent)  # as for a script, its neighbours can be imported
    spec = util.spec_from_file_location(f"rlhf_reward_{derive_seed(str(path)):x}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


class FunctionReward:
    def __init__(self, function: Callable[..., Any], name: str, skip_errors: bool, columns: Sequence[str]) -> None:
        self._function, self._name, self._skip_errors = function, name, skip_errors
        self._columns = [column for column in columns if column not in _ALWAYS_GIVEN]
        offered = [*_ALWAYS_GIVEN, *self._columns]
        parameters = inspect.signature(function).parameters.values()
        for p in parameters:
            if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in offered:
                raise UserError(
                    f"Reward function '{name}' needs the argument '{p.name}', which is not a column of the data."
                    f"{nearest(p.name, offered)} It is called by keyword with {', '.join(offered)}."
                )
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._taken = set(offered) if takes_all else {p.name for p in parameters}

    def __call__(self, prompts: Sequence[Prompt], samples: Sequence[Sample], state: Any) -> list[float | None]:
        arguments: dict[str, Any] = {name: [prompt.columns.get(name) for prompt in prompts] for name in self._columns}
        arguments |= {
            "prompts": [prompt.content for prompt in prompts],
            "completions": [
                sample.text if isinstance(prompt.content, str) else [{"role": "assistant", "content": sample.text}]
                for prompt, sample in zip(prompts, samples, strict=True)
            ],
            "completion_ids": [sample.trajectory.response_ids for sample in samples],
            "trainer_state": state,
        }
        # Copies, so that a function which edits its arguments cannot change what is trained.
        arguments = copy.deepcopy({name: value for name, value in arguments.items() if name in self._taken})
        try:
            with user_prints():
                result = self._function(**arguments)
                if inspect.iscoroutine(result):
                    with ThreadPoolExecutor(1) as thread:  # a notebook's own loop is already running in this one
                        result = thread.submit(asyncio.run, result).result()
        except Exception as error:
            message = f"Reward function '{self._name}', on the batch from {prompts[0].row}, raised {_where(error)}"
            if not self._skip_errors:
                raise UserError(message) from error
            warn(f"{message} The batch is unscored.")
            return [None] * len(samples)
        return self._checked(result, prompts)

    def _checked(self, result: Any, prompts: Sequence[Prompt]) -> list[float | None]:
        scores = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(scores, list | tuple) or len(scores) != len(prompts):
            got = f"{len(scores)} values" if isinstance(scores, list | tuple) else f"1 value, {scores!r:.60},"
            raise UserError(f"Reward function '{self._name}' returned {got} for {len(prompts)} completions.")
        for score, prompt in zip(scores, prompts, strict=True):
            if score is not None and (isinstance(score, str) or not hasattr(score, "__float__") or math.isinf(score)):
                raise UserError(
                    f"Reward function '{self._name}' returned {score!r:.60} for {prompt.row}, "
                    "not a finite number or None."
                )
        return [None if score is None or math.isnan(score) else float(score) for score in scores]


def _where(error: BaseException) -> str:
    """The error, with the calls that led to it outside this package, on one line."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__ and f.line]
    calls = " > ".join(f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in frames[-4:])
    return f"{type(error).__name__}: {error}" + (f" (at {calls})." if calls else ".")
