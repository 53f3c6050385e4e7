"""Writing a job's rows as Parquet. Columns that came from Parquet are copied, so that they keep their types."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rlhf.config.schema import Config
from rlhf.data.folders import files_of, folder_and_split
from rlhf.data.parquet import parquet_batches, rows_of
from rlhf.data.prompt_set import batches
from rlhf.data.tables import folded
from rlhf.errors import UserError, first_line
from rlhf.jobs.batch.chunks import Result
from rlhf.tracking.folder import json_line

Rows = Callable[[], Iterable[Result]]
NUMBER = "rlhf_row_number"  # in the input. A job that leaves rows out gives it to those that it writes.
EARLIER = "previous_"  # before the name of an input column that the job writes too


def parquet_inputs(config: Config) -> list[Path]:
    """The input's files, if all of them are Parquet."""
    folders = {source: folder_and_split(source) for source in config.data.input}
    files = [f for s, folder in folders.items() for f in (files_of(*folder) if folder else [Path(s).expanduser()])]
    return files if all(path.suffix.lower() == ".parquet" for path in files) else []


def write_parquet(path: Path, rows: Rows, inputs: Sequence[Path]) -> None:
    import pyarrow
    from pyarrow.parquet import ParquetWriter

    def table_of(part: list[Result], originals: Any, schema: Any = None) -> Any:
        columns = {}
        for name in schema.names if schema else dict.fromkeys(name for row in part for name in row):
            kind = schema.field(name).type if schema else None
            if name not in rewritten and (source := _source_of(name, part[0], originals)):
                columns[name] = originals[source].cast(kind) if schema else originals[source]
            else:
                columns[name] = pyarrow.array([row.get(name) for row in part], kind)
        return pyarrow.table(columns, schema)

    try:
        rewritten = {name for pair in _parts(rows, inputs) for name in _rewritten(*pair)}
        found = [table_of(*pair).schema for pair in _parts(rows, inputs)]
        schema = pyarrow.unify_schemas([pyarrow.schema([]), *found], promote_options="permissive")
        with ParquetWriter(path, schema) as writer:
            for pair in _parts(rows, inputs):
                writer.write_table(table_of(*pair, schema))
    except (pyarrow.ArrowException, UnicodeError, OverflowError) as error:
        spool = path.with_name(path.name.replace(".partial", "", 1) + ".rows")
        raise UserError(
            f"These rows do not fit Parquet ({first_line(error)}). They are whole, as JSON Lines, in '{spool}'."
        ) from None


def _parts(rows: Rows, inputs: Sequence[Path]) -> Iterator[tuple[list[Result], Any]]:
    """Some of the output's rows at a time, with the same rows of the input if that is Parquet."""
    numbered = ((row.pop(NUMBER, number), row) for number, row in enumerate(rows()))
    if not inputs:
        yield from (([row for _, row in part], None) for part in batches(numbered))
        return
    waiting, first = next(numbered, None), 0
    for batch in (batch for path in inputs for batch in parquet_batches(path)):
        part = {}
        while waiting and waiting[0] < first + len(batch):
            part[waiting[0] - first], waiting = waiting[1], next(numbered, None)
        if part:
            yield list(part.values()), batch.take(list(part))
        first += len(batch)
    if waiting:
        raise UserError(
            "data.input changed while the job ran. It has become shorter. Restore it, and run the job again."
        )


def _source_of(name: str, row: Result, originals: Any) -> str | None:
    """The input's column that the output's column `name` may be a copy of."""
    names = originals.schema.names if originals and name in row else []
    spellings = [name, *(own for own in names if folded(own) == folded(name)), name.removeprefix(EARLIER)]
    return next((spelling for spelling in spellings if spelling in names), None)


def _rewritten(part: list[Result], originals: Any) -> Iterator[str]:
    given = rows_of(originals) if originals else []
    for name in part[0]:
        if source := _source_of(name, part[0], originals):
            pairs = zip(part, given, strict=True)
            if any(json_line({name: row.get(name)}) != json_line({name: before[source]}) for row, before in pairs):
                yield name
