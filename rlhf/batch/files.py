"""The one file that generate or score writes."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rlhf.batch.chunks import Result, Work, Worker
from rlhf.batch.output import Claim, Lines, log_path
from rlhf.batch.run import run_work
from rlhf.batch.served import BrokenWeights, Weights
from rlhf.config.schema import Config
from rlhf.console import noise_to
from rlhf.dist import groups
from rlhf.dist.stop import agreed
from rlhf.errors import UserError, first_line
from rlhf.track.folder import json_line, writing

Rows = Callable[[], Iterable[Result]]
Writer = Callable[[Path, Rows], None]


def output_path(config: Config, *more_endings: str) -> Path:
    endings = (".jsonl", ".parquet", *more_endings)
    if not config.output or Path(config.output).suffix.lower() not in endings or Path(config.output).is_dir():
        raise UserError(
            f"output must name a file that ends in {' or '.join(endings)}; it is {config.output or 'not set'}."
        )
    return Path(config.output).expanduser()


def fill_file(
    config: Config,
    job: Mapping[str, Any],
    rows: int,
    weights: Weights | None,
    make_worker: Callable[[], Worker],
    write: Writer | None = None,
    summarize: Callable[[Iterable[Result]], None] = lambda _: None,
) -> None:
    """Plain JSON Lines are appended in place. Anything else gathers in a hidden file, for `write` to convert."""
    output = Path(str(config.output)).expanduser()
    write = write or (None if output.suffix.lower() == ".jsonl" else write_rows)
    spool = output.with_name(f".{output.name}.rows") if write else output
    claim = lines = None
    with agreed():
        if groups.rank() == 0:
            record = output.with_name(f".{output.name}.job")
            claim = Claim(output, record, job, config, is_used=output.exists() or spool.exists())
            lines = Lines(spool)
    is_finished = bool(write) and output.exists()
    done = groups.of_first_rank(rows if is_finished else lines and lines.done) or 0
    try:
        with noise_to(log_path(config)):
            for _, results in run_work(Work(config, [(weights, done)] if done < rows else []), make_worker, rows):
                if isinstance(results, BrokenWeights):
                    raise results
                assert lines
                lines.append(results)
        if lines and lines.done:
            summarize(lines)
            if write:
                partial = output.with_name(f".partial.{output.name}")
                with writing(output):
                    write(partial, lambda: lines)
                    partial.replace(output)
                spool.unlink()
    finally:
        if claim:
            claim.release()


def write_rows(path: Path, rows: Rows) -> None:
    if path.suffix.lower() != ".parquet":
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(map(json_line, rows()))
        return
    import pyarrow
    from pyarrow.parquet import ParquetWriter

    def tables(schema: Any = None) -> Iterator[Any]:
        stream = iter(rows())
        while part := list(itertools.islice(stream, 1024)):
            kind = None if schema is None else pyarrow.struct(schema)
            yield pyarrow.Table.from_struct_array(pyarrow.array(part, kind))

    try:
        found = [table.schema for table in tables()]
        schema = pyarrow.unify_schemas([pyarrow.schema([]), *found], promote_options="permissive")
        with ParquetWriter(path, schema) as writer:
            for table in tables(schema):
                writer.write_table(table)
    except (pyarrow.ArrowException, UnicodeError, OverflowError) as error:
        spool = path.with_name(path.name.replace(".partial", "", 1) + ".rows")
        raise UserError(
            f"These rows do not fit Parquet ({first_line(error)}). They are whole, as JSON Lines, in '{spool}'."
        ) from None


def write_lmflow(path: Path, kind: str, instances: Iterable[Any]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.write(f'{{"type": "{kind}", "instances": [')
        for number, instance in enumerate(instances):
            file.write("," * bool(number) + "\n" + json.dumps(instance, ensure_ascii=False))
        file.write("\n]}\n")
