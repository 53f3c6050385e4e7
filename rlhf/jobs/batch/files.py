"""The one file that generate or score writes."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from rlhf.config.schema import Config
from rlhf.data.columns import kept_columns
from rlhf.distributed.ranks import Ranks
from rlhf.distributed.stop import raise_on_all_ranks
from rlhf.errors import BrokenWeights, UserError
from rlhf.jobs.batch.chunks import Item, Result, Work, Worker, items_of
from rlhf.jobs.batch.inputs import Input
from rlhf.jobs.batch.output import Claim, Lines, edited, log_path
from rlhf.jobs.batch.parquet import EARLIER, NUMBER, Rows, parquet_inputs, write_parquet
from rlhf.jobs.batch.run import run_work
from rlhf.rewards.combined import Rewards
from rlhf.tracking.folder import json_line, writing
from rlhf.types import ModelFiles
from rlhf.utils.console import noise_to, warn
from rlhf.utils.seeds import file_checksum

Writer = Callable[[Path, Rows], None]


def output_path(config: Config, *more_endings: str) -> Path:
    endings = (".jsonl", ".parquet", *more_endings)
    if not config.output or Path(config.output).suffix.lower() not in endings or Path(config.output).is_dir():
        raise UserError(
            f"output must name a file that ends in {' or '.join(endings)}; it is {config.output or 'not set'}."
        )
    return Path(config.output).expanduser()


def passed_through(item: Item, config: Config, added: Collection[str]) -> Result:
    """The row's own columns. One that has the name of an `added` column is kept under another."""
    kept = kept_columns(item.place, item.row, config.data.keep)
    return {_free_name(name, kept) if name in added else name: value for name, value in kept.items()}


def _free_name(name: str, taken: Collection[str]) -> str:
    return _free_name(EARLIER + name, taken) if name in taken else name


def warn_of_changed_columns(config: Config, found: Input, added: Collection[str]) -> None:
    kept = found.names if config.data.keep is None else set(config.data.keep)
    for name in sorted(kept & set(added)):
        warn(f"the input has a column '{name}' already. It is kept as '{_free_name(name, kept)}'.")
    keeps_types = str(config.output).lower().endswith(".parquet") and parquet_inputs(config)
    if found.types_beyond_json and not keeps_types:
        warn(
            f"values of type {', '.join(sorted(found.types_beyond_json))} are written as text: bytes in base64, and "
            "times as in ISO 8601. Only Parquet to Parquet keeps their types."
        )


def fill_file_across_ranks(
    config: Config,
    ranks: Ranks,
    job: Mapping[str, Any],
    found: Input,
    weights: ModelFiles | None,
    make_worker: Callable[[Ranks], Worker],
    summarize: Callable[[Iterable[Result]], None],
    write: Writer | None = None,
    rewards: Rewards | None = None,
) -> None:
    """Plain JSON Lines are appended in place. Anything else gathers in a hidden file, for `write` to convert."""
    output = Path(str(config.output)).expanduser()
    write = write or (None if output.suffix.lower() == ".jsonl" else partial(write_rows, config))
    spool = output.with_name(f".{output.name}.rows") if write else output
    is_finished, claim, lines = bool(write) and output.exists(), None, None
    try:
        with raise_on_all_ranks(ranks):
            if ranks.rank == 0:
                record = output.with_name(f".{output.name}.job")
                claim = Claim(output, record, job, config, output.exists() or spool.exists(), rewards)
                if is_finished:
                    _check_finished(output, claim, has_spool=spool.exists())
                lines = Lines(spool, found.rows, partial(_tests_of_lines, config))
                claim.write()
        done = ranks.broadcast_object(found.rows if is_finished else lines and lines.done) or 0
        work = Work(config, [(weights, done)] if done < found.rows else [], found.checksums)
        with noise_to(log_path(config)):
            for _, results in run_work(work, make_worker, found.rows):
                if isinstance(results, BrokenWeights):
                    raise results
                assert lines
                lines.append(results)
        if claim and lines and lines.done == found.rows:
            summarize(lines)
            if write:
                _convert(lines, write, output, claim)
    finally:
        if claim:
            claim.release()


def _check_finished(output: Path, claim: Claim, has_spool: bool) -> None:
    checksum = file_checksum(output)
    if not claim.has_checksums and not has_spool:
        claim.finished_checksum = checksum
    if checksum != claim.finished_checksum:
        raise edited(output, "it is not the file that the job wrote")


def _convert(lines: Lines, write: Writer, output: Path, claim: Claim) -> None:
    unfinished = output.with_name(f".partial.{output.name}")
    with writing(output):
        write(unfinished, lambda: lines)
        claim.finished_checksum = file_checksum(unfinished)
        claim.write()
        unfinished.replace(output)
    lines.remove()


def _tests_of_lines(config: Config) -> Iterator[Callable[[Result], bool]]:
    def has_columns_of(item: Item, result: Result) -> bool:
        kept = kept_columns(item.place, item.row, config.data.keep)
        rewritten = ("scores", "responses", "raw_responses", "parsed", "finish")
        plain = {name: value for name, value in kept.items() if isinstance(value, str | int) and name not in rewritten}
        # With data.chat, score may have written the prompt as a chat.
        are_equal = all(
            isinstance(result.get(name), list) or result.get(name) == value for name, value in plain.items()
        )
        return are_equal and ("responses" in result or "scores" in result)

    return (partial(has_columns_of, item) for item in items_of(config))


def write_rows(config: Config, path: Path, rows: Rows) -> None:
    if path.suffix.lower() == ".parquet":
        write_parquet(path, rows, parquet_inputs(config))
        return
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json_line({name: value for name, value in row.items() if name != NUMBER}) for row in rows())


def write_lmflow(path: Path, kind: str, instances: Iterable[Any]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.write(f'{{"type": "{kind}", "instances": [')
        for number, instance in enumerate(instances):
            file.write("," * bool(number) + "\n" + json.dumps(instance, ensure_ascii=False))
        file.write("\n]}\n")
