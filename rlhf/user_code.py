"""Finding the user's own functions and classes. Worker processes import this, so it stays light."""

import ast
import inspect
import sys
import textwrap
import traceback
from collections.abc import Sequence
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhf.errors import UserError, nearest, nearest_path
from rlhf.seeds import derive_seed

_FILE_MODULE = "rlhf_user_"
_PACKAGE = str(Path(__file__).parent)


def import_named(key: str, spec: str, built_in: Sequence[str] = (), usual: Sequence[str] = ()) -> Any:
    """`file.py:name` or `package.module:name`. A file alone gives its one function, or its one of the `usual` names."""
    location, _, name = (spec, "", "") if spec.endswith(".py") else spec.rpartition(":")
    if not location:
        kinds = f"a built-in ({', '.join(built_in)}), " * bool(built_in) + "file.py:name or package.module:name"
        raise UserError(f"{key}: '{spec}' is not {kinds}.{nearest(spec, built_in)}")
    is_file = location.endswith(".py")
    if is_file and not Path(location).expanduser().is_file():
        raise UserError(f"{key}: the file '{location}' does not exist.{nearest_path(location)}")
    try:
        module = _import_file(Path(location).expanduser().resolve()) if is_file else _import_package(location)
    except Exception as error:
        raise UserError(f"{key}: importing '{location}' raised {where(error)}") from None
    callables = {n: value for n, value in vars(module).items() if callable(value) and not n.startswith("_")}
    if not name:
        own = [n for n, value in callables.items() if getattr(value, "__module__", None) == module.__name__]
        names = [n for n in usual if n in callables] or own
        if len(names) != 1:
            raise UserError(f"{key}: '{location}' has {', '.join(names) or 'no function'}. Write {location}:NAME.")
        name = names[0]
    if not callable(found := getattr(module, name, None)):
        raise UserError(f"{key}: '{location}' has no function '{name}'.{nearest(name, callables)}")
    return found


def _import_package(name: str) -> ModuleType:
    _add_to_path(Path.cwd())
    return import_module(name)


def _import_file(path: Path) -> ModuleType:
    _add_to_path(path.parent)  # as for a script, its neighbours can be imported
    spec = util.spec_from_file_location(f"{_FILE_MODULE}{derive_seed(str(path)):x}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)  # functools.partial
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def identity(function: Any) -> str:
    """Its name, and a hash of its code without the comments: the whole file's, if it was named by its file."""
    inner = getattr(function, "func", function)
    inner = inner if inspect.isroutine(inner) or inspect.isclass(inner) else type(inner)
    module = inspect.getmodule(inner)
    try:
        source = inspect.getsource(module if module and module.__name__.startswith(_FILE_MODULE) else inner)
        return f"{inner.__name__} (code {derive_seed(ast.unparse(ast.parse(textwrap.dedent(source)))) >> 31:08x})"
    except (OSError, TypeError, SyntaxError):  # typed at a prompt, or a lambda in the middle of a line
        return inner.__name__


def where(error: BaseException) -> str:
    """The error, with the calls that led to it outside this package, on one line."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_PACKAGE) and f.line]
    calls = " > ".join(f"{f.filename}:{f.lineno} in {f.name}" for f in frames[-4:] if "/asyncio/" not in f.filename)
    return f"{type(error).__name__}: {error}" + (f" (at {calls})." if calls else ".")
