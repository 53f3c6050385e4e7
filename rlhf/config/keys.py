"""The schema as a flat list of dotted keys, for `--help` and for error messages."""

import json
from collections.abc import Iterator
from functools import reduce
from operator import getitem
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


def default_of(info: FieldInfo) -> str:
    return json.dumps(info.default).replace('"', "") or '""'


def describe_keys() -> str:
    lines = (f"  {key + '=' + default_of(info):<35} {info.description or ''}" for key, info in leaf_keys().items())
    return "\n".join(line.rstrip() for line in lines)


def values_of(config: Config) -> dict[str, Any]:
    """As JSON values, by key, but for the rewards, which are a list. They may hold secrets."""
    whole = config.model_dump(mode="json")
    return {key: reduce(getitem, key.split("."), whole) for key in leaf_keys() if not key.startswith("reward.")}
