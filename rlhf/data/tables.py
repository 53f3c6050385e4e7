"""CSV and TSV as spreadsheets save them. Cells stay strings, as typed."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path

from rlhf.data.text import MAX_ROW_CHARS, ending_of, text_lines
from rlhf.errors import UserError
from rlhf.utils.console import warn

MAX_TITLE_ROWS = 20
_DELIMITERS = ",;\t|"
_THOUSANDS_OR_DECIMALS = re.compile(r"\W?[1-9]\d{0,2}(?P<mark>[.,])\d{3}")


def folded(name: str) -> str:
    """A column's name in the form in which names are compared: without letter case or surrounding spaces."""
    return name.strip().casefold()


def table_rows(path: Path, known_names: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """The rows below the header, each with its place. The header is found by the `known_names` of columns."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    delimiter, header_line = _find_delimiter_and_header(path, known_names)
    file = str(path)
    header: list[str] = []
    width = 0
    cells = [""]  # after the loop, those of the last row
    may_use_decimal_commas = delimiter == ";"  # spreadsheets use semicolons where commas are the decimal mark
    is_typed = False  # with a space after each delimiter. In any other file, such a space belongs to its cell.
    for line, without_spaces, as_saved in _cells(path, delimiter, strict=True):
        cells = without_spaces if is_typed else as_saved
        if line < header_line:
            if not cells[0].lower().startswith("sep="):  # Excel's way to declare the delimiter
                _warn_once(f"{file}:{line} is above the header, and was taken for a title: {cells[0]!r:.50}")
        elif not header:
            header, is_typed = [cell.strip() for cell in cells], any(cell.startswith(" ") for cell in cells[1:])
            if repeated := [name for name in header if name and header.count(name) > 1]:
                raise UserError(f"{file}:{line}: the header names the column '{repeated[0]}' twice.")
            width = _named_width(header)
        elif len(cells) < width or "".join(cells[width:]).strip():
            count = "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
            raise UserError(
                f"{file}:{line}: the row has {count}, but the header ({', '.join(header)}) has "
                f"{width}. A cell with {delimiter!r} in it needs quotes."
            )
        elif [cell.strip() for cell in cells] != header:  # files that were joined repeat the header
            row = {name: cell for name, cell in zip(header, cells, strict=False) if name}
            if may_use_decimal_commas and (warning := _ambiguous_number_warning(row, known_names)):
                _warn_once(f"{file}:{line}: {warning}")
                may_use_decimal_commas = False  # one warning for the file is enough
            yield f"{file}:{line}", row
    if folded(cells[0]).rstrip(":") in ("total", "totals", "grand total", "sum"):
        _warn_once(f"{file}:{line} looks like a row of totals, and was read as data. Delete the row if it is not data.")


@cache
def _warn_once(message: str) -> None:
    """A batch job reads its input several times, and should not repeat its warnings."""
    warn(message)


def _ambiguous_number_warning(row: dict[str, str], known_names: Collection[str]) -> str | None:
    for name, cell in row.items():
        if folded(name) in known_names and (number := _THOUSANDS_OR_DECIMALS.fullmatch(cell.strip())):
            meaning = "a decimal point" if number["mark"] == "." else "a thousands separator"
            return (
                f"graders take the '{number['mark']}' of {number[0]} for {meaning}, but files with semicolons often "
                "mean the reverse. If this file does, save it with decimal points and no thousands separators."
            )
    return None


def _named_width(header: list[str]) -> int:
    """The number of columns up to the last one that has a name."""
    return max(number for number, name in enumerate(header, start=1) if name)


def _find_delimiter_and_header(path: Path, known_names: Collection[str]) -> tuple[str, int]:
    """The delimiter and the line under which the most `known_names` appear. Ties go to the earlier, then wider, row."""
    delimiters = _DELIMITERS
    if ending_of(path) == ".tsv":
        delimiters = "\t" + _DELIMITERS.replace("\t", "")  # the first delimiter wins a tie
    best_delimiter, best_line = ",", 0
    best_fit = None
    for delimiter in delimiters:
        for line, cells, _ in itertools.islice(_cells(path, delimiter, strict=False), MAX_TITLE_ROWS + 1):
            names = set(map(folded, cells)).intersection(known_names)
            fit = (len(names), -line, len(cells))
            if best_fit is None or fit > best_fit:
                best_delimiter, best_line, best_fit = delimiter, line, fit
    return best_delimiter, best_line


def _cells(path: Path, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yields, for each row that is not empty, its first line, and its cells without and with the spaces after
    delimiters.
    """
    lines, again = itertools.tee(text_lines(path, newline=""))
    reader = csv.reader(lines, delimiter=delimiter, strict=strict, skipinitialspace=True)  # or ` "a,b"` is two cells
    line = 1
    try:
        for cells in reader:
            spaced = next(csv.reader(list(itertools.islice(again, reader.line_num + 1 - line)), delimiter=delimiter))
            if "".join(cells).strip():
                differs_in_spaces = [cell.lstrip(" ") for cell in spaced] == [cell.lstrip(" ") for cell in cells]
                yield line, cells, spaced if differs_in_spaces else cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise UserError(f"{path}:{line}: the row has broken quoting, or a cell over the limit ({error}).") from None
