"""CSV and TSV as spreadsheets save them. Cells stay strings, as typed."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path

from rlhf.console import warn
from rlhf.data.text import MAX_ROW_CHARS, ending_of, text_lines
from rlhf.errors import UserError

MAX_TITLE_ROWS = 20
_DELIMITERS = ",;\t|"
_THOUSANDS_OR_DECIMALS = re.compile(r"\W?[1-9]\d{0,2}(?P<mark>[.,])\d{3}")


def folded(name: str) -> str:
    """A column's name, as it is compared."""
    return name.strip().casefold()


def table_rows(path: Path, known: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """The header is the early row that has most of the `known` column names, under any of the usual separators."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    delimiter, header_line = _find_header(path, known)
    header: list[str] = []
    width, file, cells = 0, str(path), [""]
    may_use_decimal_commas = delimiter == ";"  # spreadsheets use semicolons where commas are the decimal mark
    for line, cells in _cells(path, delimiter, strict=True):
        if line < header_line:
            if not cells[0].lower().startswith("sep="):
                _warn_once(f"{path}:{line} is above the header, and was taken for a title: {cells[0]!r:.50}")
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
            row = {name: cell for name, cell in zip(header, cells, strict=False) if name}
            if may_use_decimal_commas and (doubt := _doubtful_number(row, known)):
                _warn_once(f"{file}:{line}: {doubt}")
                may_use_decimal_commas = False  # once is enough
            yield f"{file}:{line}", row
    if folded(cells[0]).rstrip(":") in ("total", "totals", "grand total", "sum"):
        _warn_once(f"{file}:{line} looks like a row of totals, and was read as data. If it is one, delete it.")


@cache
def _warn_once(message: str) -> None:
    """A batch job reads its input several times."""
    warn(message)


def _doubtful_number(row: dict[str, str], known: Collection[str]) -> str | None:
    for name, cell in row.items():
        if folded(name) in known and (number := _THOUSANDS_OR_DECIMALS.fullmatch(cell.strip())):
            meaning = "a decimal point" if number["mark"] == "." else "a thousands separator"
            return (
                f"graders take the '{number['mark']}' of {number[0]} for {meaning}, but files with semicolons often "
                "mean the reverse. If this one does, save it with decimal points and no thousands separators."
            )
    return None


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
