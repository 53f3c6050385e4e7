"""The line between the tests and the program. Plain values cross it as copies, and other objects as handles."""

import json
from collections import deque
from collections.abc import Callable
from typing import Any

MAX_MESSAGE_BYTES = 16 << 20
_COLLECTIONS: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}
# Other values of the standard library, by their modules. Each is built anew from its constructor's arguments.
_STANDARD = {
    "range": "builtins",
    "Decimal": "decimal",
    "Fraction": "fractions",
    **dict.fromkeys(("date", "datetime", "time", "timedelta", "timezone"), "datetime"),
}


class Wire:
    """One end of the line. `encode_other` and `decode_other` deal with the values that are not plain."""

    def __init__(
        self, descriptor: int, encode_other: Callable[[object], list], decode_other: Callable[..., object]
    ) -> None:
        self._incoming = open(descriptor, "rb", closefd=False)  # noqa: SIM115
        self._outgoing = open(descriptor, "wb", closefd=False)  # noqa: SIM115
        self._encode_other, self._decode_other = encode_other, decode_other

    def message_of(self, *values: object) -> bytes:
        return json.dumps([self._encoded(value) for value in values]).encode() + b"\n"

    def send(self, message: bytes) -> None:
        self._outgoing.write(message)
        self._outgoing.flush()

    def receive(self) -> list:
        return [self._decoded(value) for value in json.loads(self._incoming.readline(MAX_MESSAGE_BYTES))]

    def _encoded(self, value: Any) -> object:
        """A subclass goes as its plain base, and so without any `__eq__` of its own."""
        kind = type(value)
        if value is None or issubclass(kind, int | float | str):
            return value
        if isinstance(value, dict):
            return ["dict", [self._encoded(pair) for pair in value.items()]]
        if isinstance(value, bytes | bytearray):
            return ["bytes", value.hex()]
        if isinstance(value, complex):
            return ["complex", repr(complex(value))]
        for name, collection in _COLLECTIONS.items():
            if issubclass(kind, collection):
                return [name, [self._encoded(item) for item in value]]
        if _STANDARD.get(kind.__name__) == kind.__module__:
            return [kind.__name__, self._encoded(value.__reduce__()[1])]
        if kind.__module__ == "numpy" and kind.__name__ == "ndarray":
            return ["array", self._encoded((value.ravel().tolist(), value.dtype.str, value.shape))]
        if kind.__module__ == "numpy" and hasattr(value, "tolist"):
            return self._encoded(value.tolist())
        return self._encode_other(value)

    def _decoded(self, encoded: object) -> Any:
        if not isinstance(encoded, list):
            return encoded
        kind, content = encoded
        if kind == "dict" or kind in _COLLECTIONS:
            return _COLLECTIONS.get(kind, dict)(map(self._decoded, content))
        if kind in _STANDARD:
            return getattr(__import__(_STANDARD[kind]), kind)(*self._decoded(content))
        if kind == "array":
            import numpy

            values, dtype, shape = self._decoded(content)
            return numpy.fromiter(values, dtype).reshape(shape)
        if kind == "bytes":
            return bytes.fromhex(content)
        return complex(content) if kind == "complex" else self._decode_other(kind, content)
