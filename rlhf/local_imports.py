"""The user's other code that a reward, an environment or a loss depends on. It is found by reading, not by running."""

import ast
import inspect
import sysconfig
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rlhf.errors import some
from rlhf.redact import names_a_credential
from rlhf.seeds import digest

MAX_FILES = 1000
_NOT_THE_USERS = (Path(__file__).resolve().parent, Path(sysconfig.get_path("stdlib")).resolve())


def code_used_by(given: Any) -> str:
    """A hash of each local file that `given` leads to, without the comments. It is a function, a class or a spec."""
    used: dict[Path, str] = {}
    waiting = _files_of_spec(given) if isinstance(given, str) else []
    if not isinstance(given, str) and (found := _used_part_of_file(given)):
        path, tree = found
        used[path], waiting = _hash(tree), list(_imported_files(tree, path, [path.parent]))
    folders = [path.parent for path in (*used, *waiting[:1])]
    while waiting and len(used) < MAX_FILES:
        if (path := waiting.pop(0)) not in used:
            tree = _parsed(path)
            used[path] = _hash(tree)
            waiting += _imported_files(tree, path, folders)
    first, *imported = [*used.items()] or [(Path(), "")]
    listed = [first[1], *(f"{path.name} {code}" for path, code in imported)]  # the first may be renamed
    return some(listed, 8) + f" ({digest(map(str.encode, listed))})" * (len(listed) > 8)


def _hash(tree: ast.AST) -> str:
    return digest([ast.unparse(tree).encode(errors="replace")])


def _parsed(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # then it was never imported either
        return ast.Module([], [])


def _files_of_spec(spec: str) -> list[Path]:
    location = spec if spec.endswith(".py") else spec.rpartition(":")[0]
    if location.endswith(".py"):
        return [Path(location).expanduser().resolve()]
    return _module_files(location, [])[::-1] if location else []


def _used_part_of_file(function: Any) -> tuple[Path, ast.Module] | None:
    """The function with the definitions, imports and constants that it names. A training script has much else."""
    inner = inspect.unwrap(getattr(function, "func", function))
    inner = type(inner.__self__) if inspect.ismethod(inner) else inner
    inner = inner if inspect.isroutine(inner) or inspect.isclass(inner) else type(inner)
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
    for statement in statements:  # which grows as it is read
        names = dict.fromkeys(node.id for node in ast.walk(statement) if isinstance(node, ast.Name))
        statements += [by_name.pop(name) for name in names if name in by_name]
    return path, ast.Module(statements, [])


def _names_bound_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return [each.id for each in targets if isinstance(each, ast.Name) and not names_a_credential(each.id)]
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
    top, spec = name.partition(".")[0], None
    with suppress(ImportError, ValueError):
        spec = PathFinder.find_spec(top, [*map(str, folders)]) or find_spec(top)
    spec = spec or PathFinder.find_spec(top, [str(Path.cwd())])
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    homes = [Path(place).resolve().parent for place in places if Path(place).is_absolute()]
    return [file for home in homes for file in _files_along(home, name) if _is_the_users(file)]


def _files_along(folder: Path, name: str) -> Iterator[Path]:
    """Importing a.b runs a's `__init__.py` too."""
    for part in name.split("."):
        folder = folder / part
        yield from filter(Path.is_file, (folder / "__init__.py", folder.parent / f"{part}.py"))


def _is_the_users(path: Path) -> bool:
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return path.is_file() and not is_installed and not any(map(path.is_relative_to, _NOT_THE_USERS))
