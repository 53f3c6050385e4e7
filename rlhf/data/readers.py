"""Rows from files, folders and the hub, each with the place it came from."""

import json
import lzma
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rlhf.data import builtin, gym
from rlhf.data.documents import document_rows
from rlhf.data.folders import ENDINGS, files_of, folder_and_split
from rlhf.data.parquet import parquet_rows
from rlhf.data.tables import table_rows
from rlhf.data.text import MAX_ROW_CHARS, check_utf8, ending_of, open_text, text_lines
from rlhf.errors import UserError, first_line, nearest, nearest_path

Rows = Iterator[tuple[str, dict[str, Any]]]

MAX_NESTING = 32
MAX_JSON_BYTES = 1 << 30  # such a file is read whole; the other kinds are streamed
_HUB_ID = re.compile(r"(?P<id>[\w-][\w.-]*/[\w.-]+)(?::(?P<subset>[\w.-]+))?(?:@(?P<split>.+))?")


def read_rows(source: str, known: Collection[str] = ()) -> Rows:
    """(place, row) pairs. A hub source is `org/name[:subset][@split]`. A table's header has some `known` name."""
    path = Path(source).expanduser()
    if source.startswith(builtin.PREFIX):
        if source not in builtin.NAMES:
            raise UserError(f"There is no data named '{source}'.{nearest(source, builtin.NAMES)}")
        return _numbered(source, builtin.builtin_rows(source))
    if source.startswith(gym.PREFIX):
        return _numbered(source, gym.gym_rows(source))
    if folder := folder_and_split(source):
        return (pair for file in files_of(*folder) for pair in _read_file(file, known))
    if path.exists():
        return _read_file(path, known)
    hub = _HUB_ID.fullmatch(source)
    if hub and ending_of(path) not in ENDINGS and not path.parent.is_dir():
        return _read_hub(source, hub)
    raise UserError(f"Data file '{source}' does not exist.{nearest_path(path)}")


def _read_hub(source: str, hub: re.Match[str]) -> Rows:
    from datasets import load_dataset

    try:
        dataset = load_dataset(hub["id"], hub["subset"], split=hub["split"] or "train")
    except Exception as error:  # the hub client, the network and the builders each raise their own kinds
        hint = nearest_path(source)
        raise UserError(f"'{source}' is no file, and did not load from the hub: {first_line(error)}{hint}") from None
    return _numbered(source, dataset)


def _read_file(path: Path, known: Collection[str]) -> Rows:
    with _reading(path):
        match "saved" if path.is_dir() else ending_of(path):
            case "saved":
                from datasets import load_from_disk

                yield from _numbered(str(path), load_from_disk(str(path)))
            case ".jsonl" | ".ndjson" | ".json":
                yield from _read_json(path)
            case ".csv" | ".tsv":
                yield from ((place, _as_row(place, row)) for place, row in table_rows(path, known))
            case ".txt":
                yield from ((place, {"prompt": line}) for place, line in _lines(path))
            case ".parquet":
                yield from _numbered(str(path), parquet_rows(path))
            case _:
                raise UserError(
                    f"Cannot tell the format of '{path}'. Its name must end in one of {', '.join(ENDINGS)}. "
                    "Save a spreadsheet as CSV in UTF-8."
                )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, EOFError, OverflowError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"Cannot read '{path}': {first_line(error)}") from None


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    name = str(path)
    for number, line in enumerate(text_lines(path), start=1):
        if line.strip():
            yield f"{name}:{number}", line.removesuffix("\n")


def read_document(path: Path) -> Any:
    """The one value of a .json file. None for any other, and for JSON Lines, which `datasets` saves as .json."""
    if not path.is_file() or ending_of(path) != ".json":
        return None
    with suppress(UserError, StopIteration):
        lines = _lines(path)
        _parse_json(*next(lines))
        next(lines)
        return None
    with open_text(path) as file:
        if path.stat().st_size > MAX_JSON_BYTES or len(text := file.read(MAX_JSON_BYTES + 1)) > MAX_JSON_BYTES:
            raise UserError(f"'{path}' is over the limit of {MAX_JSON_BYTES} bytes for one JSON value. Use JSON Lines.")
    check_utf8(path, text)
    return _parse_json(str(path), text) if text.strip() else None


def _read_json(path: Path) -> Rows:
    document = read_document(path)
    if isinstance(document, dict | list):
        yield from _numbered(str(path), document if isinstance(document, list) else document_rows(str(path), document))
        return
    for place, line in _lines(path):
        item = _parse_json(place, line)
        # The line's length is checked already, and so few brackets cannot nest too deep.
        is_within_limits = isinstance(item, dict) and line.count("[") + line.count("{") <= MAX_NESTING
        yield place, item if is_within_limits else _as_row(place, item)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"an object has the key {max(names, key=names.count)!r:.40} twice")
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _parse_json(place: str, text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{place}: not valid JSON ({error}). Give one object a line, or a list in .json.") from None
    except ValueError as error:
        raise UserError(f"{place}: {error}.") from None
    except RecursionError:
        raise UserError(f"{place}: nested deeper than the limit of {MAX_NESTING} levels.") from None


def _numbered(name: str, items: Iterable[Any]) -> Rows:
    for number, item in enumerate(items, start=1):
        yield f"{name}:{number}", _as_row(f"{name}:{number}", item)


def _as_row(place: str, item: Any) -> dict[str, Any]:
    level, size = [item], 0
    for _ in range(MAX_NESTING + 1):
        inner: list[Any] = []
        for value in level:
            size += len(value) if isinstance(value, (str, bytes)) else 1
            if isinstance(value, (dict, list)):
                inner += value.values() if isinstance(value, dict) else value
        if size > MAX_ROW_CHARS:
            raise UserError(f"{place}: the row is over the limit of {MAX_ROW_CHARS} characters.")
        if not (level := inner):
            return item if isinstance(item, dict) else {"prompt": item}
    raise UserError(f"{place}: nested deeper than the limit of {MAX_NESTING} levels.")
