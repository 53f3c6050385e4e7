"""Rows from files, folders and the hub, each with the place it came from."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlhf.data import builtin, gym
from rlhf.data.documents import document_rows
from rlhf.data.tables import table_rows
from rlhf.errors import UserError, first_line, nearest, nearest_path

Rows = Iterator[tuple[str, dict[str, Any]]]

MAX_ROW_CHARS = 4_000_000
MAX_NESTING = 32
MAX_JSON_BYTES = 1 << 30  # such a file is read whole; the other kinds are streamed
ENDINGS = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt")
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
    if path.is_dir():
        return _read_folder(path, known)
    if path.exists():
        return _read_file(path, known)
    hub = _HUB_ID.fullmatch(source)
    if hub and path.suffix.lower() not in ENDINGS and not path.parent.is_dir():
        return _read_hub(source, hub)
    raise UserError(f"Data file '{source}' does not exist.{nearest_path(path)}")


def _read_folder(folder: Path, known: Collection[str]) -> Rows:
    if (folder / "dataset_dict.json").exists():
        raise UserError(f"'{folder}' holds several splits. Name the folder of one, such as '{folder / 'train'}'.")
    if (folder / "state.json").exists():
        from datasets import load_from_disk

        yield from _numbered(str(folder), load_from_disk(str(folder)))
        return
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() in ENDINGS and not path.name.startswith("."):
            yield from _read_file(path, known)


def _read_hub(source: str, hub: re.Match[str]) -> Rows:
    from datasets import load_dataset

    try:
        dataset = load_dataset(hub["id"], hub["subset"], split=hub["split"] or "train")
    except Exception as error:  # the hub client, the network and the builders each raise their own kinds
        hint = nearest_path(source)
        raise UserError(f"'{source}' is no file, and did not load from the hub: {first_line(error)}{hint}") from None
    return _numbered(source, dataset)


def _read_file(path: Path, known: Collection[str]) -> Rows:
    try:
        match path.suffix.lower():
            case ".jsonl" | ".ndjson" | ".json":
                yield from _read_json(path)
            case ".csv" | ".tsv":
                yield from ((place, _as_row(place, row)) for place, row in table_rows(path, known, MAX_ROW_CHARS))
            case ".txt":
                yield from ((place, {"prompt": line}) for place, line in _lines(path))
            case ".parquet":
                from pyarrow.parquet import ParquetFile

                batches = ParquetFile(path).iter_batches(batch_size=256)
                yield from _numbered(str(path), (row for batch in batches for row in batch.to_pylist()))
            case _:
                raise UserError(
                    f"Cannot tell the format of '{path}'. Its name must end in one of {', '.join(ENDINGS)}."
                )
    except UserError:
        raise
    except UnicodeError:
        raise UserError(f"'{path}' is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read '{path}': {first_line(error)}") from None


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), start=1):
            if len(line) > MAX_ROW_CHARS:
                raise UserError(f"{path}:{number}: the line is over the limit of {MAX_ROW_CHARS} characters.")
            text = line.removeprefix("\ufeff").removesuffix("\n")  # joined files keep their marks
            if text.strip():
                yield f"{path}:{number}", text


def read_document(path: Path) -> Any:
    """The one value of a .json file. None for any other, and for JSON Lines, which `datasets` saves as .json."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return None
    with suppress(UserError, StopIteration):
        lines = _lines(path)
        _parse_json(*next(lines))
        next(lines)
        return None
    if path.stat().st_size > MAX_JSON_BYTES:
        raise UserError(f"'{path}' is over the limit of {MAX_JSON_BYTES} bytes for one JSON value. Use JSON Lines.")
    text = path.read_text(encoding="utf-8-sig")
    return _parse_json(str(path), text) if text.strip() else None


def _read_json(path: Path) -> Rows:
    document = read_document(path)
    if isinstance(document, dict | list):
        return _numbered(str(path), document if isinstance(document, list) else document_rows(str(path), document))
    return ((place, _as_row(place, _parse_json(place, line))) for place, line in _lines(path))


def _parse_json(place: str, text: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(row := dict(pairs)) < len(pairs):
            names = [name for name, _ in pairs]
            raise UserError(f"{place}: an object has the key {max(names, key=names.count)!r:.40} twice.")
        return row

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise UserError(f"{place}: not valid JSON ({error}). Give one object a line, or a list in .json.") from None
    except RecursionError:
        raise UserError(f"{place}: nested deeper than the limit of {MAX_NESTING} levels.") from None


def _numbered(name: str, items: Iterable[Any]) -> Rows:
    for number, item in enumerate(items, start=1):
        yield f"{name}:{number}", _as_row(f"{name}:{number}", item)


def _as_row(place: str, item: Any) -> dict[str, Any]:
    level, size = [item], 0
    for _ in range(MAX_NESTING + 1):
        size += sum(len(x) if isinstance(x, str | bytes) else 1 for x in level)
        if size > MAX_ROW_CHARS:
            raise UserError(f"{place}: the row is over the limit of {MAX_ROW_CHARS} characters.")
        containers = [x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)]
        level = [inner for container in containers for inner in container]
        if not level:
            return item if isinstance(item, dict) else {"prompt": item}
    raise UserError(f"{place}: nested deeper than the limit of {MAX_NESTING} levels.")
