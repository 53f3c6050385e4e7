"""Finding the user's own functions and classes. Worker processes import this, so it stays light."""

import ast
import inspect
import sys
import sysconfig
import textwrap
import traceback
from collections.abc import Callable, Sequence
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhf.errors import UserError, nearest, nearest_path, text_of
from rlhf.utils.seeds import derive_seed

FILE_MODULE_PREFIX = "rlhf_user_"  # of the module that is made for a user's file
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PACKAGE = str(Path(__file__).parents[1])


def import_named(key: str, spec: str, built_in: Sequence[str] = (), usual: Sequence[str] = ()) -> Callable[..., Any]:
    """Imports the function or class that `spec` names, as `file.py`, `file.py:name` or `package.module:name`.

    A file alone must have exactly one of the `usual` names, or else define exactly one function. `key` is the config
    key that holds `spec`, and `built_in` is the other values that the key takes. Both are only for error messages.
    """
    if spec.endswith(".py"):
        location, name = spec, ""
    else:
        location, _, name = spec.rpartition(":")
    if not location:
        forms = "file.py:name or package.module:name"
        if built_in:
            forms = f"a built-in ({', '.join(built_in)}), {forms}"
        raise UserError(f"{key}: '{spec}' is not {forms}.{nearest(spec, built_in)}")
    module = _import_location(key, location)
    if not name:
        name = _only_function(key, location, module, usual)
    found = getattr(module, name, None)
    if not callable(found):
        raise UserError(f"{key}: '{location}' has no function '{name}'.{nearest(name, _public_callables(module))}")
    return found


def _import_location(key: str, location: str) -> ModuleType:
    is_file = location.endswith(".py")
    if is_file and not Path(location).expanduser().is_file():
        raise UserError(f"{key}: the file '{location}' does not exist.{nearest_path(location)}")
    try:
        return import_file(Path(location).expanduser().resolve()) if is_file else _import_package(location)
    except Exception as error:
        raise UserError(f"{key}: importing '{location}' raised {where(error)}") from None


def _public_callables(module: ModuleType) -> dict[str, object]:
    return {name: value for name, value in vars(module).items() if callable(value) and not name.startswith("_")}


def _only_function(key: str, location: str, module: ModuleType, usual: Sequence[str]) -> str:
    """The name of the function that is meant where a file is given without one."""
    callables = _public_callables(module)
    names = [name for name in usual if name in callables]
    if not names:
        names = [name for name, value in callables.items() if getattr(value, "__module__", None) == module.__name__]
    if len(names) != 1:
        raise UserError(
            f"{key}: '{location}' has {', '.join(names) or 'no function'}. "
            f"Write {location}:NAME to say which function to use."
        )
    return names[0]


def _import_package(name: str) -> ModuleType:
    _add_to_path(Path.cwd())
    return import_module(name)


def import_file(path: Path) -> ModuleType:
    _add_to_path(path.parent)  # so that the file can import its neighbours, as a script can
    spec = util.spec_from_file_location(f"{FILE_MODULE_PREFIX}{derive_seed(str(path)):x}", path)
    assert spec and spec.loader
    module = util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def name_of(function: object) -> str:
    """A callable's name, for metrics and messages."""
    function = getattr(function, "func", function)  # functools.partial
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def identity(function: object) -> str:
    """A callable's name, and a hash of its code without comments. If a spec named its file, that file is hashed."""
    wrapped = getattr(function, "func", function)  # functools.partial
    inner = wrapped if inspect.isroutine(wrapped) or inspect.isclass(wrapped) else type(wrapped)
    module = inspect.getmodule(inner)
    try:
        if module and module.__name__.startswith(FILE_MODULE_PREFIX):
            source = inspect.getsource(module)
        else:
            source = inspect.getsource(inner)
        code = ast.unparse(ast.parse(textwrap.dedent(source)))
    except (OSError, TypeError, SyntaxError):  # typed at a prompt, or a lambda in the middle of a line
        return inner.__name__
    return f"{inner.__name__} (code {derive_seed(code) >> 31:08x})"


def where(error: BaseException) -> str:
    """The error as one sentence, with the last calls outside this package that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not frame.filename.startswith(_PACKAGE) and frame.line]
    shown = [frame for frame in outside[-4:] if "/asyncio/" not in frame.filename]
    users_own = [frame for frame in outside if not frame.filename.startswith(_LIBRARIES)]
    if users_own and users_own[-1] not in shown:  # it was raised deep inside a library
        shown = users_own[-3:]
    message = f"{type(error).__name__}: {text_of(error)}"
    if not shown:
        return f"{message}."
    calls = " > ".join(f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in shown)
    return f"{message} (at {calls})."
