"""A row's columns, found in any letter case, with an account of which have been read."""

import math
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

from rlhf.data.documents import COLOSSAL
from rlhf.data.tables import folded
from rlhf.errors import UserError, nearest
from rlhf.types import Columns


class Fields:
    """The columns of one row. Whatever is not taken is `left`, to be handed to a reward or named as unused."""

    def __init__(self, place: str, row: Columns, ignored: Collection[str] = ()) -> None:
        self.place, self.ignored = place, set(map(folded, ignored))
        self.row = {name: cell for name, cell in row.items() if folded(name) not in self.ignored} if ignored else row
        self.names = _by_folded_name(tuple(self.row))
        self.left = {name: cell for name, cell in self.row.items() if is_filled(cell)}
        self.notes: list[str] = []  # on how the row was read, for the user

    def find(self, *names: str) -> str | None:
        """The first of these columns that is filled and not yet taken, as the row spells it."""
        for name in names:
            if (own := name if name in self.row else self.names.get(name)) in self.left:
                return own
        return None

    def take(self, *names: str) -> Any:
        """The cell of the column that `find` gives, or None."""
        name = self.find(*names)
        return None if name is None else self.left.pop(name)

    def error(self, message: str) -> UserError:
        return UserError(f"{self.place}: {message}")


def is_filled(cell: object) -> bool:
    """False for each way in which a file has an empty cell. pandas saves one as NaN."""
    if isinstance(cell, str):
        return bool(cell) and not cell.isspace()
    if isinstance(cell, list | dict):
        return bool(cell)
    return cell is not None and not (isinstance(cell, float) and math.isnan(cell))


def column(row: Columns, name: str) -> Any:
    """The value of the column `name`, in any letter case, or None if the row has no such column."""
    if name in row:
        return row[name]
    actual_name = _by_folded_name(tuple(row)).get(folded(name))
    return None if actual_name is None else row[actual_name]


@lru_cache(maxsize=1024)  # the rows of a file have the same names
def _by_folded_name(names: tuple[str, ...]) -> dict[str, str]:
    return {folded(name): name for name in reversed(names)}  # reversed, so that the first of two alike wins


def first_column(row: Columns, names: Sequence[str]) -> Any:
    """The value of the first of the columns `names` that is not None."""
    return next((value for name in names if (value := column(row, name)) is not None), None)


def kept_columns(place: str, row: Columns, keep: Sequence[str] | None) -> Columns:
    """The columns that a batch job copies to its output: those in data.keep, or by default all."""
    if keep is None:
        return {name: value for name, value in row.items() if name != COLOSSAL}
    for name in keep:
        if folded(name) not in map(folded, row):
            raise UserError(f"{place}: data.keep names '{name}', which the row lacks.{nearest(name, row)}")
    return {name: column(row, name) for name in keep}
