"""What `local_imports` is to files, for code that has none: a notebook's cells, and Python's prompt."""

import ast
import dis
import inspect
import json
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType

from rlhf.utils.redact import names_a_credential
from rlhf.utils.seeds import digest


def cell_code_used_by(definition: object) -> str:
    """A hash of a function or class from a cell, and of the functions, classes and plain values that it names."""
    functions, parts = _cell_functions(definition), []
    for function in functions:  # the list grows as it is read
        parts.append(_code_of(function))
        for name, value in _named_by(function):
            functions += [other for other in _cell_functions(value) if other not in functions]
            parts.append(_plain_value(name, value))
    if functions and inspect.isclass(definition):
        parts += [_plain_value(name, value) for name, value in vars(definition).items() if not name.startswith("__")]
    return digest(part.encode(errors="replace") for part in parts) if parts else ""


def _cell_functions(value: object) -> list[FunctionType]:
    """The function itself, or a class's methods, if they were defined in a cell."""
    members = (
        [member for base in value.__mro__ for member in vars(base).values()] if inspect.isclass(value) else [value]
    )
    functions = [member.__func__ if isinstance(member, staticmethod | classmethod) else member for member in members]
    return [
        function
        for function in functions
        if inspect.isfunction(function)
        and function.__module__ == "__main__"
        and not Path(function.__code__.co_filename).is_file()
    ]


def _code_of(function: FunctionType) -> str:
    if function.__name__ != "<lambda>":  # whose line may hold the run's settings too
        with suppress(OSError, SyntaxError):  # Python's prompt keeps no source
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    return " ".join(
        f"{instruction.opname} {_plain_value('', instruction.argval)}"
        for instruction in _instructions(function.__code__)
    )


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _instructions(inner)


def _named_by(function: FunctionType) -> Iterator[tuple[str, object]]:
    """A variable that the function assigns to is its state, and not one of its settings."""
    instructions = list(_instructions(function.__code__))
    assigned = {
        instruction.argval for instruction in instructions if instruction.opname in ("STORE_GLOBAL", "STORE_DEREF")
    }
    named = {
        instruction.argval: function.__globals__.get(instruction.argval)
        for instruction in instructions
        if instruction.opname == "LOAD_GLOBAL"
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            named[name] = cell.cell_contents
    return ((name, value) for name, value in named.items() if name not in assigned)


def _plain_value(name: str, value: object) -> str:
    """Empty for a credential, which may change, and for what JSON cannot hold."""
    with suppress(TypeError, ValueError, RecursionError):
        return "" if names_a_credential(name) else json.dumps(value)
    return ""
