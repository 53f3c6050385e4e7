"""The environments that a reward function is given as `environments`, perhaps in another process than they ran in."""

import io
import pickle
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NoReturn, Self

import cloudpickle

from rlhf.sandbox.loading import FILE_MODULE_PREFIX, import_file

# Whether any reward reads them. "perhaps" is for a function that takes **kwargs.
Wanted = Literal["no", "perhaps", "yes"]


class FinishedEnvironment:
    """The object itself in the process that it ran in, and in any other a copy of all of it that can be copied."""

    def __init__(self, environment: object = None, pickled: bytes | None = None) -> None:
        self._environment, self._pickled = environment, pickled

    def load(self) -> object:
        return self._environment if self._pickled is None else pickle.loads(self._pickled)

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return FinishedEnvironment, (None, self._pickled or _pickled_environment(self._environment))


def with_environments_loaded(arguments: dict[str, object]) -> dict[str, object]:
    given = arguments.get("environments")
    if not isinstance(given, list):
        return arguments
    loaded = [
        environment.load() if isinstance(environment, FinishedEnvironment) else environment for environment in given
    ]
    return arguments | {"environments": loaded}


def _pickled_environment(environment: object) -> bytes:
    if whole := _pickled(environment):
        return whole
    state = getattr(environment, "__dict__", {})
    state = {name: value if _pickled(value) else _NotCopied(name) for name, value in state.items()}
    return _pickled(_Parts(type(environment), state)) or pickle.dumps(_NotCopied("its class"))


def _pickled(value: object) -> bytes | None:
    file = io.BytesIO()
    try:
        _Pickler(file).dump(value)
    except Exception:  # a lock, a socket and a client each refuse in their own way
        return None
    return file.getvalue()


class _Parts:
    """Unpickles as an object of the class, with these attributes."""

    def __init__(self, of_class: type, state: Mapping[str, object]) -> None:
        self._class, self._state = of_class, state

    def __reduce__(self) -> tuple[object, ...]:
        return _built, (self._class, self._state)


def _built(of_class: type, state: Mapping[str, object]) -> object:
    environment: object = object.__new__(of_class)
    vars(environment).update(state)
    return environment


class _NotCopied:
    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[object, ...]:
        return _NotCopied, (self._name,)

    def _refuse(self, *_: object) -> NoReturn:
        raise RuntimeError(
            f"the reward has a copy of the environment, and {self._name} could not be copied. "
            "Use it in the environment's get_reward method instead"
        )

    __getattr__ = __call__ = __bool__ = __iter__ = __getitem__ = _refuse


class _Pickler(cloudpickle.Pickler):
    """Finds a class of a script or of a user's file again by its name, so that `isinstance` holds for the copy."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type) or "." in value.__qualname__:
            return super().reducer_override(value)
        module, name = value.__module__, value.__qualname__
        if module.startswith(FILE_MODULE_PREFIX) and module in sys.modules:
            return _class_of_file, (module, sys.modules[module].__file__, name)
        if module != "__main__":
            return super().reducer_override(value)
        by_value = None
        with suppress(Exception):
            by_value = cloudpickle.dumps(value)
        return _class_of_script, (name, by_value)


def _class_of_file(module: str, path: str, name: str) -> object:
    return getattr(sys.modules.get(module) or import_file(Path(path)), name)


def _class_of_script(name: str, by_value: bytes | None) -> object:
    if found := getattr(sys.modules["__main__"], name, None):
        return found
    return pickle.loads(by_value) if by_value else type(name, (), {})
