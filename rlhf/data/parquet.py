"""Parquet's rows, as the values that the same rows have in JSON."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlhf.errors import UserError

_JSON_TYPE = "arrow.json"  # in which `datasets` saves values of mixed shapes


def parquet_batches(path: Path) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(path)
    if twice := [name for name in file.schema_arrow.names if file.schema_arrow.names.count(name) > 1]:
        raise UserError(f"'{path}' has the column '{twice[0]}' twice.")
    return file.iter_batches(batch_size=1024)


def parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    for batch in parquet_batches(path):
        yield from rows_of(batch)


def rows_of(batch: Any) -> list[dict[str, Any]]:
    has_maps = any("map<" in str(field.type) for field in batch.schema)
    rows = batch.to_pylist(maps_as_pydicts="lossy" if has_maps else None)
    for field in batch.schema:
        for row in rows if _JSON_TYPE in str(field.type) else ():
            row[field.name] = _decoded(row[field.name], field.type)
    return rows


def _decoded(value: Any, kind: Any) -> Any:
    if isinstance(value, str) and getattr(kind, "extension_name", None) == _JSON_TYPE:
        return json.loads(value)
    if isinstance(value, list):
        return [_decoded(inner, kind.value_type) for inner in value]
    if isinstance(value, dict) and hasattr(kind, "fields"):
        return {field.name: _decoded(value[field.name], field.type) for field in kind.fields}
    return value
