"""The policy's program. It is loaded here, and answers the tests' calls without ever seeing the tests."""

import json
import operator
import sys
from collections.abc import Callable
from types import ModuleType

from wire import Wire

_OPERATIONS: dict[str, Callable[..., object]] = {
    "call": lambda function, arguments, keywords: function(*arguments, **keywords),
    **{function.__name__: function for function in (getattr, setattr, iter, next, len, bool, str, repr, isinstance)},  # type: ignore[misc]
    "getitem": operator.getitem,
    "setitem": operator.setitem,
}


def main(given: str, descriptor: int) -> None:
    """`given` lists the pieces of the program, which run in one module."""
    program = sys.modules["solution"] = ModuleType("solution")
    objects: dict[int, object] = {0: program}  # by their handles

    def handle_of(value: object) -> list:
        objects[id(value)] = value
        return ["handle", id(value)]

    def object_of(kind: str, content: int | str) -> object:
        if isinstance(content, int):
            return objects[content]
        import pickle  # of the tests' own, such as a lambda. Nothing is ever unpickled on their side.

        return pickle.loads(bytes.fromhex(content))

    def load() -> None:
        for piece in json.loads(given):
            exec(compile(piece, "<program>", "exec"), vars(program))

    wire = Wire(descriptor, handle_of, object_of)
    operations = _OPERATIONS | {"load": load}
    while True:
        operation, *operands = wire.receive()
        try:
            result = operations[operation](*operands)
            # A call's arguments go back too, since it may have changed them in place.
            reply = wire.message_of(None, result, operands[1] if operation == "call" else ())
        except Exception as error:
            built_in = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            reply = wire.message_of(built_in.__name__, str(error)[:1000], ())
        wire.send(reply)
