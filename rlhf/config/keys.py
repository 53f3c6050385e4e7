"""The schema as a flat list of dotted keys, for `--help` and for error messages."""

import json
from collections.abc import Iterator
from typing import Any, get_args

from pydantic.fields import FieldInfo

from rlhf.config.schema import Config, Section


def leaf_keys(section: type[Section] = Config, prefix: str = "") -> dict[str, FieldInfo]:
    keys: dict[str, FieldInfo] = {}
    for name, info in section.model_fields.items():
        inner = next((t for t in types_in(info.annotation) if isinstance(t, type) and issubclass(t, Section)), None)
        keys |= leaf_keys(inner, f"{prefix}{name}.") if inner else {prefix + name: info}
    return keys


def types_in(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from types_in(argument)


def describe_keys() -> str:
    lines = []
    for key, info in leaf_keys().items():
        default = "(required)" if info.is_required() else json.dumps(info.default).replace('"', "")
        lines.append(f"  {key + '=' + default:<36}{info.description or ''}".rstrip())
    return "\n".join(lines)
