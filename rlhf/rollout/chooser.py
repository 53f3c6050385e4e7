"""The user's hook that chooses the next prompts from past rewards. Only the first rank calls it."""

import json
import numbers
import random
from collections.abc import Callable, Sequence
from typing import Any, overload

from rlhf.errors import UserError
from rlhf.sandbox.loading import identity, import_named, where
from rlhf.sandbox.local_imports import code_used_by
from rlhf.types import Columns, Prompt
from rlhf.utils.console import user_prints

_METHODS = ("choose", "observe", "state_dict", "load_state_dict")


class Chooser:
    def __init__(self, given: object) -> None:
        """`given` is an object with the methods, its class, or the name of that."""
        found = import_named("data.chooser", given) if isinstance(given, str) else given
        if missing := [name for name in _METHODS if not callable(getattr(found, name, None))]:
            raise UserError(f"data.chooser needs the methods {', '.join(_METHODS)}, and has no {missing[0]}.")
        self._object = _called("constructor", found) if isinstance(found, type) else found
        self.identity = [identity(found), code_used_by(given if isinstance(given, str) else type(self._object))]
        self._size = 0

    def start(self, prompts: Sequence[Prompt]) -> None:
        self._size = len(prompts)
        if hasattr(self._object, "start"):
            self._call("start", _Rows(prompts))
        self.state()  # so that a state which cannot be saved is found before any training

    def choose(self, count: int, seed: int) -> list[int]:
        chosen = self._call("choose", count, self._size, random.Random(seed))
        indices = chosen.tolist() if hasattr(chosen, "tolist") else chosen
        is_list = isinstance(indices, Sequence) and len(indices) == count
        if not is_list or not all(
            isinstance(index, numbers.Integral) and 0 <= int(index) < self._size for index in indices
        ):
            raise UserError(
                f"data.chooser: choose must return {count} numbers of rows, from 0 to {self._size - 1}, "
                f"and returned {chosen!r:.80}."
            )
        return list(map(int, indices))

    def observe(self, index: int, rewards: list[float]) -> None:
        self._call("observe", index, rewards)

    def state(self) -> object:
        state = self._call("state_dict")
        try:
            copy = json.loads(json.dumps(state, allow_nan=False))
        except (TypeError, ValueError):
            copy = None
        if copy is None or copy != state:
            raise UserError(
                "data.chooser: state_dict must return what JSON gives back unchanged: finite numbers, strings, lists, "
                f"and dicts whose keys are strings. It returned {state!r:.80}."
            )
        return copy

    def load_state(self, state: object) -> None:
        self._call("load_state_dict", state)

    def _call(self, method: str, *arguments: object) -> Any:
        return _called(method, getattr(self._object, method), *arguments)


def _called(name: str, function: Callable[..., object], *arguments: object) -> object:
    try:
        with user_prints():
            return function(*arguments)
    except Exception as error:
        raise UserError(f"data.chooser: its {name} raised {where(error)}") from None


class _Rows(Sequence[Columns]):
    """The training rows, which are unpacked only as they are asked for."""

    def __init__(self, prompts: Sequence[Prompt]) -> None:
        self._prompts = prompts

    def __len__(self) -> int:
        return len(self._prompts)

    @overload
    def __getitem__(self, index: int) -> Columns: ...

    @overload
    def __getitem__(self, index: slice) -> list[Columns]: ...

    def __getitem__(self, index: int | slice) -> Columns | list[Columns]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        prompt = self._prompts[index]
        of_its_set = {"set_name": prompt.set_name} if prompt.set_name else {}
        return {"prompt": prompt.content, **of_its_set, **prompt.columns}
