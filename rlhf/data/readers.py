"""Rows from files, folders and the hub, each with the place it came from."""

import json
import lzma
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Self

from rlhf.data import builtin, gym
from rlhf.data.documents import document_rows
from rlhf.data.folders import ENDINGS, files_of, folder_and_split
from rlhf.data.parquet import parquet_rows, rows_of
from rlhf.data.tables import table_rows
from rlhf.data.text import MAX_ROW_CHARS, check_utf8, ending_of, open_text, text_lines
from rlhf.errors import UserError, first_line, nearest, nearest_path
from rlhf.types import Columns

if TYPE_CHECKING:
    from datasets import Dataset

Rows = Iterator[tuple[str, Columns]]  # each row with its place, as in "train.jsonl:7"

MAX_NESTING = 32
MAX_JSON_BYTES = 1 << 30  # a file of one JSON value is read whole; the other kinds are streamed
_HUB_ID = re.compile(r"(?P<id>[\w-][\w.-]*/[\w.-]+)(?::(?P<subset>[\w.-]+))?(?:@(?P<split>.+))?")


class GivenRows(str):
    """Rows that were given as an object. In a config it stands where a path would, as its name."""

    rows: "Dataset | Sequence[object]"

    @classmethod
    def named(cls, name: str, rows: "Dataset | Sequence[object]") -> Self:
        source = cls(f"<{name}>")
        source.rows = rows
        return source


def read_rows(source: str, known_names: Collection[str] = ()) -> Rows:
    """The rows of a file, a folder, a generated set, or a data set on the hub, as `org/name[:subset][@split]`.

    The header of a CSV or TSV file is recognised by the `known_names` of columns.
    """
    path = Path(source).expanduser()
    if isinstance(source, GivenRows):
        is_dataset = hasattr(source.rows, "features")
        return dataset_rows(str(source), source.rows) if is_dataset else _numbered(str(source), source.rows)
    if source.startswith(builtin.PREFIX):
        if source not in builtin.NAMES:
            raise UserError(f"There is no built-in data set named '{source}'.{nearest(source, builtin.NAMES)}")
        return _numbered(source, builtin.builtin_rows(source))
    if source.startswith(gym.PREFIX):
        return _numbered(source, gym.gym_rows(source))
    if folder := folder_and_split(source):
        return (pair for file in files_of(*folder) for pair in _read_file(file, known_names))
    if path.exists():
        return _read_file(path, known_names)
    hub = _HUB_ID.fullmatch(source)
    if hub and ending_of(path) not in ENDINGS and not path.parent.is_dir():
        return _read_hub(source, hub)
    raise UserError(f"Data file '{source}' does not exist.{nearest_path(path)}")


def _read_hub(source: str, hub: re.Match[str]) -> Rows:
    from datasets import load_dataset

    try:
        dataset = load_dataset(hub["id"], hub["subset"], split=hub["split"] or "train")
    except Exception as error:  # the hub client, the network and the builders each raise their own kinds
        raise UserError(
            f"'{source}' is not a file, and did not load from the hub: {first_line(error)}{nearest_path(source)}"
        ) from None
    return dataset_rows(source, dataset)


def dataset_rows(name: str, dataset: "Dataset") -> Rows:
    """Yields the rows of a `Dataset`.

    Its images stay the bytes or paths that it stores, so that they are not decoded here and encoded again.
    """
    if "Image(" not in repr(dataset.features) or dataset.format["type"] is not None:
        return _numbered(name, dataset)
    tables = dataset.with_format("arrow").iter(batch_size=64)
    return _numbered(name, (row for table in tables for batch in table.to_batches() for row in rows_of(batch)))


def _read_file(path: Path, known_names: Collection[str]) -> Rows:
    with _read_errors_as_user_errors(path):
        if path.is_dir():  # a data set that `save_to_disk` wrote
            from datasets import load_from_disk

            yield from dataset_rows(str(path), load_from_disk(str(path)))
            return
        match ending_of(path):
            case ".jsonl" | ".ndjson" | ".json":
                yield from _read_json(path)
            case ".csv" | ".tsv":
                for place, row in table_rows(path, known_names):
                    yield place, _as_row(place, row)
            case ".txt":
                for place, line in _lines(path):
                    yield place, {"prompt": line}
            case ".parquet":
                yield from _numbered(str(path), parquet_rows(path))
            case _:
                raise UserError(
                    f"Cannot tell the format of '{path}'. Its name must end in one of {', '.join(ENDINGS)}. "
                    "Save a spreadsheet as CSV in UTF-8."
                )


@contextmanager
def _read_errors_as_user_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, EOFError, OverflowError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"Cannot read '{path}': {first_line(error)}") from None


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """The lines that are not blank, each with its place."""
    name = str(path)
    for number, line in enumerate(text_lines(path), start=1):
        if line.strip():
            yield f"{name}:{number}", line.removesuffix("\n")


def read_document(path: Path) -> object:
    """The value in a .json file that holds one JSON value, or None for any other file."""
    if not path.is_file() or ending_of(path) != ".json" or _is_json_lines(path):
        return None
    too_large = f"'{path}' is over the limit of {MAX_JSON_BYTES} bytes for one JSON value. Use JSON Lines."
    if path.stat().st_size > MAX_JSON_BYTES:
        raise UserError(too_large)
    with open_text(path) as file:
        text = file.read(MAX_JSON_BYTES + 1)
    if len(text) > MAX_JSON_BYTES:  # once it is decompressed
        raise UserError(too_large)
    check_utf8(path, text)
    return _parse_json(str(path), text) if text.strip() else None


def _is_json_lines(path: Path) -> bool:
    """Whether the first line is a whole value, and another line follows. `datasets` saves JSON Lines as .json."""
    lines = _lines(path)
    try:
        _parse_json(*next(lines))
        next(lines)
    except (UserError, StopIteration):
        return False
    return True


def _read_json(path: Path) -> Rows:
    document = read_document(path)
    if isinstance(document, list):
        yield from _numbered(str(path), document)
    elif isinstance(document, dict):
        yield from _numbered(str(path), document_rows(str(path), document))
    else:
        yield from _read_json_lines(path)


def _read_json_lines(path: Path) -> Rows:
    for place, line in _lines(path):
        item = _parse_json(place, line)
        if isinstance(item, dict) and line.count("[") + line.count("{") <= MAX_NESTING:
            yield place, item  # the line's length is checked already, and so few brackets cannot nest too deep
        else:
            yield place, _as_row(place, item)


def _dict_of_unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"an object has the key {max(names, key=names.count)!r:.40} twice")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_dict_of_unique_keys)


def _parse_json(place: str, text: str) -> object:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{place}: not valid JSON ({error}). Put one object on each line, or one list of objects in a .json file."
        ) from None
    except ValueError as error:
        raise UserError(f"{place}: {error}.") from None
    except RecursionError:
        raise UserError(f"{place}: the data is nested deeper than the limit of {MAX_NESTING} levels.") from None


def _numbered(name: str, items: Iterable[object]) -> Rows:
    for number, item in enumerate(items, start=1):
        place = f"{name}:{number}"
        yield place, _as_row(place, item)


def _as_row(place: str, item: object) -> Columns:
    """Check the item's size and depth, one level at a time. An item that is not an object is a row's prompt."""
    level = [item]
    size = 0
    for _ in range(MAX_NESTING + 1):
        next_level: list[object] = []
        for value in level:
            size += len(value) if isinstance(value, str) else 1  # bytes are images, which have their own limit
            if isinstance(value, dict):
                next_level += value.values()
            elif isinstance(value, list):
                next_level += value
        if size > MAX_ROW_CHARS:
            raise UserError(f"{place}: the row is over the limit of {MAX_ROW_CHARS} characters.")
        if not next_level:
            return item if isinstance(item, dict) else {"prompt": item}
        level = next_level
    raise UserError(f"{place}: the row is nested deeper than the limit of {MAX_NESTING} levels.")
