"""Text files, compressed or not, as numbered lines."""

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from rlhf.errors import UserError

MAX_ROW_CHARS = 4_000_000
_SURROGATE = re.compile("[\ud800-\udfff]")


def _open_zstd(path: Path, mode: str) -> BinaryIO:
    import pyarrow

    return pyarrow.input_stream(path, "zstd")


_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _open_zstd}


def ending_of(path: Path) -> str:
    """The suffix that names the file's format, such as .jsonl for a.jsonl.gz."""
    if path.suffix.lower() in _OPENERS:
        path = path.with_suffix("")
    return path.suffix.lower()


def open_text(path: Path, newline: str | None = None) -> io.TextIOWrapper:
    """Bytes that are not UTF-8 come through as surrogates, so that `check_utf8` can name their line."""
    opener = _OPENERS.get(path.suffix.lower(), open)
    binary = opener(path, "rb")
    return io.TextIOWrapper(binary, encoding="utf-8-sig", errors="surrogateescape", newline=newline)


def text_lines(path: Path, newline: str | None = None) -> Iterator[str]:
    with open_text(path, newline) as file:
        number = 0
        while line := file.readline(MAX_ROW_CHARS + 1):
            number += 1
            if not line.isascii():
                check_utf8(path, line, number)
            if len(line) > MAX_ROW_CHARS:
                raise UserError(f"{path}:{number}: the line is over the limit of {MAX_ROW_CHARS} characters.")
            yield line.removeprefix("\ufeff")  # files that were joined each keep their byte order mark


def check_utf8(path: Path, text: str, first_line: int = 1) -> None:
    if text.startswith("\x1f\udc8b"):  # the first two bytes of a gzip file
        raise UserError(f"'{path}' is compressed with gzip. Rename it to '{path.name}.gz'.")
    if found := _SURROGATE.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise UserError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.")


def check_characters(place: str, what: str, text: str) -> None:
    """Refuse a lone surrogate, which cutting a UTF-16 text can leave. JSON can spell one, but no tokenizer takes it."""
    if not text.isascii() and (found := _SURROGATE.search(text)):
        raise UserError(f"{place}: {what} holds {found[0]!a}, a lone surrogate, which is only half of a character.")
