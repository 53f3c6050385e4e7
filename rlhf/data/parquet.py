"""Reading the rows of a Parquet file, with the values that the same rows would have in a JSON file."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rlhf.errors import UserError
from rlhf.types import Columns

if TYPE_CHECKING:
    from pyarrow import DataType, RecordBatch

_JSON_TYPE = "arrow.json"  # the type in which `datasets` saves values of mixed shapes


def parquet_batches(path: Path) -> Iterator[RecordBatch]:
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(path)
    names = file.schema_arrow.names
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"'{path}' has the column '{name}' twice. Rename or remove one of the two.")
    has_images = "binary" in str(file.schema_arrow)
    return file.iter_batches(batch_size=64 if has_images else 1024)


def parquet_rows(path: Path) -> Iterator[Columns]:
    for batch in parquet_batches(path):
        yield from rows_of(batch)


def rows_of(batch: RecordBatch) -> list[Columns]:
    has_maps = any("map<" in str(field.type) for field in batch.schema)
    rows = batch.to_pylist(maps_as_pydicts="lossy" if has_maps else None)
    for field in batch.schema:
        if _JSON_TYPE in str(field.type):
            for row in rows:
                row[field.name] = _with_json_parsed(row[field.name], field.type)
    return rows


def _with_json_parsed(value: object, arrow_type: DataType) -> object:
    if isinstance(value, str) and getattr(arrow_type, "extension_name", None) == _JSON_TYPE:
        return json.loads(value)
    if isinstance(value, list):
        return [_with_json_parsed(inner, arrow_type.value_type) for inner in value]
    if isinstance(value, dict) and hasattr(arrow_type, "fields"):
        return {field.name: _with_json_parsed(value[field.name], field.type) for field in arrow_type.fields}
    return value
