"""Finds the user's other code that a reward, an environment or a loss depends on, by parsing and not by running it."""

import ast
import gc
import inspect
import sysconfig
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from rlhf.errors import first_few
from rlhf.sandbox.cell_code import cell_code_used_by
from rlhf.utils.redact import names_a_credential
from rlhf.utils.seeds import digest

MAX_FILES = 1000
_MAX_FILES_NAMED = 8  # the rest are covered by one digest
_NOT_THE_USERS = (Path(__file__).resolve().parents[1], Path(sysconfig.get_path("stdlib")).resolve())


def code_used_by(given: object) -> str:
    """Text that changes with the local code that `given` uses, but not with its comments.

    `given` is a function, a class, or a spec such as `file.py:name`. The text lists a hash for each file.
    """
    with _without_garbage_collection():
        hashes = _hashes_by_file(given)
    if not hashes:
        return "" if isinstance(given, str) else cell_code_used_by(_definition_of(given))
    (_, first_hash), *imported = hashes.items()
    entries = [first_hash]  # without its file's name, so that this file may be renamed
    entries += [f"{path.name} {code_hash}" for path, code_hash in imported]
    text = first_few(entries, _MAX_FILES_NAMED)
    if len(entries) > _MAX_FILES_NAMED:
        text += f" ({digest(entry.encode() for entry in entries)})"
    return text


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """In Python 3.11, `ast.parse` fails if a finalizer that runs meanwhile parses too, as printing a traceback does."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _hashes_by_file(given: object) -> dict[Path, str]:
    """The file that defines `given`, and then the local files that it imports, breadth first."""
    hashes: dict[Path, str] = {}
    waiting: list[Path] = []
    if isinstance(given, str):
        waiting = _files_of_spec(given)
    elif found := _used_part_of_file(given):
        path, tree = found
        hashes[path] = _hash(tree)
        waiting = list(_imported_files(tree, path, [path.parent]))
    search_folders = [path.parent for path in (*hashes, *waiting[:1])]
    while waiting and len(hashes) < MAX_FILES:
        path = waiting.pop(0)
        if path not in hashes:
            tree = _parsed(path)
            hashes[path] = _hash(tree)
            waiting += _imported_files(tree, path, search_folders)
    return hashes


def _hash(tree: ast.AST) -> str:
    return digest([ast.unparse(tree).encode(errors="replace")])


def _parsed(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # Python could not have imported this file either
        return ast.Module([], [])


def _files_of_spec(spec: str) -> list[Path]:
    location = spec if spec.endswith(".py") else spec.rpartition(":")[0]
    if location.endswith(".py"):
        return [Path(location).expanduser().resolve()]
    if not location:  # the name of a built-in
        return []
    return _module_files(location, [])[::-1]  # the module itself comes before its packages


def _definition_of(function: object) -> type | Callable[..., object]:
    """The function or class whose source defines a callable, which may be a partial, a method or an instance."""
    wrapped = getattr(function, "func", function)  # functools.partial
    inner = inspect.unwrap(wrapped) if callable(wrapped) else wrapped
    if inspect.ismethod(inner):
        return type(inner.__self__)
    if inspect.isroutine(inner) or inspect.isclass(inner):
        return inner
    return type(inner)


def _used_part_of_file(function: object) -> tuple[Path, ast.Module] | None:
    """The function's file, and the function with the definitions, imports and constants that it names.

    The rest of the file is left out, since a training script also holds settings that may change.
    """
    inner = _definition_of(function)
    try:
        path = Path(inspect.getfile(inner)).resolve()
        statements = ast.parse(textwrap.dedent(inspect.getsource(inner))).body
    except (OSError, TypeError, SyntaxError):  # typed at a prompt, or a lambda in the middle of a line
        return None
    if not _is_the_users(path):
        return None
    if inner.__name__ == "<lambda>":  # its line may hold the run's settings too
        nodes = (node for statement in statements for node in ast.walk(statement))
        statements = [ast.Expr(node) for node in nodes if isinstance(node, ast.Lambda)]
    by_name = {name: statement for statement in _parsed(path).body for name in _names_bound_by(statement)}
    for statement in statements:  # the list grows as it is read, until nothing new is named
        names = dict.fromkeys(node.id for node in ast.walk(statement) if isinstance(node, ast.Name))
        statements += [by_name.pop(name) for name in names if name in by_name]
    return path, ast.Module(statements, [])


def _names_bound_by(statement: ast.stmt) -> list[str]:
    """Constants that are named like credentials are left out, since a credential may change."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return [target.id for target in targets if isinstance(target, ast.Name) and not names_a_credential(target.id)]
    return []


def _imported_files(tree: ast.AST, path: Path, folders: list[Path]) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name, folders)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if node.module else alias.name
                if not node.level:
                    yield from _module_files(name, folders)
                elif node.level <= len(path.parents):
                    yield from _files_along(path.parents[node.level - 1], name)


def _module_files(name: str, folders: list[Path]) -> list[Path]:
    """The user's files that `import name` runs. It is sought in `folders`, on sys.path, then in the working folder."""
    top_name = name.partition(".")[0]
    spec = None
    with suppress(ImportError, ValueError):
        spec = PathFinder.find_spec(top_name, [str(folder) for folder in folders]) or find_spec(top_name)
    if spec is None:
        spec = PathFinder.find_spec(top_name, [str(Path.cwd())])
    if spec is None:
        return []
    locations = spec.submodule_search_locations or [spec.origin or ""]
    roots = [Path(location).resolve().parent for location in locations if Path(location).is_absolute()]
    return [file for root in roots for file in _files_along(root, name) if _is_the_users(file)]


def _files_along(folder: Path, name: str) -> Iterator[Path]:
    """The files under `folder` that importing a dotted name runs, with each package's `__init__.py`."""
    for part in name.split("."):
        folder = folder / part
        yield from filter(Path.is_file, (folder / "__init__.py", folder.parent / f"{part}.py"))


def _is_the_users(path: Path) -> bool:
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return path.is_file() and not is_installed and not any(map(path.is_relative_to, _NOT_THE_USERS))
