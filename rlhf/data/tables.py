"""CSV and TSV as spreadsheets save them. Cells stay strings, as typed."""

import csv
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path

from rlhf.console import warn
from rlhf.data.text import MAX_ROW_CHARS, ending_of, text_lines
from rlhf.errors import UserError

MAX_TITLE_ROWS = 20
_DELIMITERS = ",;\t|"


def folded(name: str) -> str:
    """A column's name, as it is compared."""
    return name.strip().casefold()


def table_rows(path: Path, known: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """The header is the early row that has most of the `known` column names, under any of the usual separators."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    delimiter, header_line = _find_header(path, known)
    header: list[str] = []
    width, file = 0, str(path)
    for line, cells in _cells(path, delimiter, strict=True):
        if line < header_line:
            if not cells[0].lower().startswith("sep="):
                warn(f"{path}:{line} is above the header, and was taken for a title: {cells[0]!r:.50}")
        elif not header:
            header = [cell.strip() for cell in cells]
            if twice := [name for name in header if name and header.count(name) > 1]:
                raise UserError(f"{path}:{line}: the header names the column '{twice[0]}' twice.")
            width = _named_width(header)
        elif len(cells) < width or "".join(cells[width:]).strip():
            raise UserError(
                f"{path}:{line}: the row has {len(cells)} cells, but the header ({', '.join(header)}) has "
                f"{width}. A cell with {delimiter!r} in it needs quotes."
            )
        elif [cell.strip() for cell in cells] != header:  # files that were joined repeat it
            yield f"{file}:{line}", {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _named_width(header: list[str]) -> int:
    return max(place for place, name in enumerate(header, start=1) if name)


def _find_header(path: Path, known: Collection[str]) -> tuple[str, int]:
    candidates = []
    for delimiter in sorted(_DELIMITERS, key=lambda d: d != "\t" if ending_of(path) == ".tsv" else 0):
        for line, cells in itertools.islice(_cells(path, delimiter, strict=False), MAX_TITLE_ROWS + 1):
            names = set(map(folded, cells)) & set(known)
            candidates.append(((len(names), -line, len(cells)), delimiter, line))
    return max(candidates, key=lambda candidate: candidate[0], default=(0, ",", 0))[1:]


def _cells(path: Path, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Rows that are not empty, each with its first line."""
    reader = csv.reader(text_lines(path, newline=""), delimiter=delimiter, strict=strict, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise UserError(f"{path}:{line}: broken quoting, or a cell over the limit ({error}).") from None
