"""The schema as a flat list of dotted keys, for `--help` and for error messages."""

import json
import shutil
import textwrap
from collections.abc import Iterator
from functools import reduce
from operator import getitem
from typing import Any, TypeVar, get_args

from pydantic.fields import FieldInfo

from rlhf.config.schema import Config, Section

Mark = TypeVar("Mark")
_MAX_HELP_WIDTH = 100
_HELP_INDENT = " " * 6


def leaf_keys(section: type[Section] = Config, prefix: str = "") -> dict[str, FieldInfo]:
    """Every key that takes a value, such as `model.lora.rank`, in the schema's order."""
    keys: dict[str, FieldInfo] = {}
    for name, info in section.model_fields.items():
        inner = _section_in(info.annotation)
        if inner:
            keys |= leaf_keys(inner, f"{prefix}{name}.")
        else:
            keys[prefix + name] = info
    return keys


def mark_of(key: str, default: Mark) -> Mark:
    """Returns the mark of `default`'s kind that a key has, or else that its section has, or else `default`."""
    section: type[Section] | None = Config
    found = default
    for name in key.split("."):
        if section and (info := section.model_fields.get(name)):
            found = next((mark for mark in info.metadata if isinstance(mark, type(default))), found)
            section = _section_in(info.annotation)
    return found


def _section_in(annotation: object) -> type[Section] | None:
    for part in types_in(annotation):
        if isinstance(part, type) and issubclass(part, Section):
            return part
    return None


def types_in(annotation: object) -> Iterator[object]:
    """The annotation, and everything that is nested in it."""
    yield annotation
    for argument in get_args(annotation):
        yield from types_in(argument)


def keys_by_section() -> dict[str, dict[str, FieldInfo]]:
    """The leaf keys under the first part of their name. The top-level keys are under the empty string."""
    sections: dict[str, dict[str, FieldInfo]] = {}
    for key, info in leaf_keys().items():
        section = key.partition(".")[0] if "." in key else ""
        sections.setdefault(section, {})[key] = info
    return sections


def default_of(info: FieldInfo) -> str:
    """A key's default, as it would be typed on the command line."""
    if info.default == "":
        return '""'
    return json.dumps(info.default).replace('"', "")


def help_of(info: FieldInfo) -> str:
    """A key's docstring, on one line."""
    return " ".join((info.description or "").split())


def describe_keys() -> str:
    """Each key with its default, and its help wrapped beneath it. A blank line separates the sections."""
    width = min(shutil.get_terminal_size().columns, _MAX_HELP_WIDTH)
    wrapper = textwrap.TextWrapper(
        width,
        initial_indent=_HELP_INDENT,
        subsequent_indent=_HELP_INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )
    paragraphs = []
    for keys in keys_by_section().values():
        entries = [f"  {key}={default_of(info)}\n{wrapper.fill(help_of(info))}" for key, info in keys.items()]
        paragraphs.append("\n".join(entries))
    return "\n\n".join(paragraphs)


def values_of(config: Config) -> dict[str, Any]:
    """The config's JSON values by dotted key, which may hold secrets. The rewards are a list, and are left out."""
    nested = config.model_dump(mode="json")
    return {key: reduce(getitem, key.split("."), nested) for key in leaf_keys() if not key.startswith("reward.")}
