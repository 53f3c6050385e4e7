"""Rows from files, folders and the hub, each with the place it came from."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from rlhf.data import builtin
from rlhf.errors import UserError, first_line, nearest, nearest_path

Rows = Iterator[tuple[str, dict[str, Any]]]

MAX_ROW_CHARS = 4_000_000
MAX_NESTING = 32
_HUB_ID = re.compile(r"(?P<id>[\w-][\w.-]*/[\w.-]+)(?::(?P<subset>[\w.-]+))?(?:@(?P<split>.+))?")


def read_rows(source: str) -> Rows:
    """(place, row) pairs. A hub source is `org/name[:subset][@split]`."""
    path = Path(source).expanduser()
    if source.startswith(builtin.PREFIX):
        if source not in builtin.NAMES:
            raise UserError(f"There is no data named '{source}'.{nearest(source, builtin.NAMES)}")
        return _numbered(source, builtin.builtin_rows(source))
    if path.is_dir():
        return _read_folder(path)
    if path.exists():
        return _read_file(path)
    hub = _HUB_ID.fullmatch(source)
    if hub and path.suffix.lower() not in _READERS and not path.parent.is_dir():
        return _read_hub(source, hub)
    raise UserError(f"Data file '{source}' does not exist.{nearest_path(path)}")


def _read_folder(folder: Path) -> Rows:
    if (folder / "dataset_dict.json").exists():
        raise UserError(f"'{folder}' holds several splits. Name the folder of one, such as '{folder / 'train'}'.")
    if (folder / "state.json").exists():
        from datasets import load_from_disk

        yield from _numbered(str(folder), load_from_disk(str(folder)))
        return
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() in _READERS and not path.name.startswith("."):
            yield from _read_file(path)


def _read_hub(source: str, hub: re.Match[str]) -> Rows:
    from datasets import load_dataset

    try:
        dataset = load_dataset(hub["id"], hub["subset"], split=hub["split"] or "train")
    except Exception as error:  # the hub client, the network and the builders each raise their own kinds
        hint = nearest_path(source)
        raise UserError(f"'{source}' is no file, and did not load from the hub: {first_line(error)}{hint}") from None
    return _numbered(source, dataset)


def _read_file(path: Path) -> Rows:
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise UserError(f"Cannot tell the format of '{path}'. Its name must end in one of {', '.join(_READERS)}.")
    try:
        yield from reader(path)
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
            if line.strip():
                yield f"{path}:{number}", line.removesuffix("\n")


def _read_text(path: Path) -> Rows:
    return ((place, {"prompt": line}) for place, line in _lines(path))


def _read_json_lines(path: Path) -> Rows:
    return ((place, _as_row(place, _parse_json(place, line))) for place, line in _lines(path))


def _read_json(path: Path) -> Rows:
    text = path.read_text(encoding="utf-8-sig")
    if not text.lstrip().startswith("["):  # `datasets` saves JSON Lines under this ending
        return _read_json_lines(path)
    return _numbered(str(path), _parse_json(str(path), text))


def _read_parquet(path: Path) -> Rows:
    from pyarrow import parquet

    return _numbered(str(path), parquet.read_table(path).to_pylist())


def _read_table(path: Path) -> Rows:
    """CSV or TSV. Cells stay strings, as typed."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    first = next((line for _, line in _lines(path)), "")
    delimiter = "\t" if path.suffix.lower() == ".tsv" else max(",;\t", key=first.count)
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, delimiter=delimiter, strict=True)
        header: list[str] = []
        try:
            for cells in reader:
                place = f"{path}:{reader.line_num}"
                if not any(cell.strip() for cell in cells):
                    continue
                if not header:
                    header = [cell.strip() for cell in cells]
                    if twice := [name for name in header if name and header.count(name) > 1]:
                        raise UserError(f"{place}: the header names the column '{twice[0]}' twice.")
                elif len(cells) != len(header):
                    raise UserError(
                        f"{place}: the row has {len(cells)} cells, but the header ({', '.join(header)}) has "
                        f"{len(header)}. The header must be the first row, and a cell with '{delimiter}' needs quotes."
                    )
                else:
                    yield place, {name: cell for name, cell in zip(header, cells, strict=True) if name}
        except csv.Error as error:
            raise UserError(f"{path}:{reader.line_num}: broken quoting or an oversized cell ({error}).") from None


def _parse_json(place: str, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{place}: not valid JSON ({error}). Give one object a line, or a list in .json.") from None
    except RecursionError:
        raise UserError(f"{place}: nested deeper than the limit of {MAX_NESTING} levels.") from None


def _numbered(name: str, items: Iterable[Any]) -> Rows:
    for number, item in enumerate(items, start=1):
        yield f"{name}:{number}", _as_row(f"{name}:{number}", item)


def _as_row(place: str, item: Any) -> dict[str, Any]:
    level = [item]
    for _ in range(MAX_NESTING + 1):
        containers = [x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)]
        level = [inner for container in containers for inner in container]
        if not level:
            return item if isinstance(item, dict) else {"prompt": item}
    raise UserError(f"{place}: nested deeper than the limit of {MAX_NESTING} levels.")


_READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _read_json_lines,
    ".json": _read_json,
    ".parquet": _read_parquet,
    ".csv": _read_table,
    ".tsv": _read_table,
    ".txt": _read_text,
}
