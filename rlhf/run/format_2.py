"""Recognising the experiment of a format 2 run, which knew its prompts by how that version read them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlhf.config.schema import Config, DataConfig
from rlhf.config.secrets import comparable
from rlhf.console import warn
from rlhf.data.chats import as_chat
from rlhf.data.columns import column, parse_row, raw_rows
from rlhf.data.documents import COLOSSAL
from rlhf.data.folders import ENDINGS, is_saved_dataset
from rlhf.data.overlap import shared_words
from rlhf.data.parquet import parquet_batches
from rlhf.data.prompt_set import digested
from rlhf.data.prompts import render
from rlhf.errors import UserError
from rlhf.models.load import load_policy_tokenizer
from rlhf.rewards.format_2 import upgraded_rewards
from rlhf.run.checks import eval_sources
from rlhf.run.inputs import Inputs
from rlhf.seeds import digest
from rlhf.types import Columns, Tokenizer


def upgraded(saved: Mapping[str, Any], config: Config, inputs: Inputs) -> dict[str, Any]:
    """The saved facts in today's form. Format 2 kept secrets among them, and described each reward by one text."""
    return json.loads(json.dumps(comparable(saved, config) | upgraded_rewards(saved["reward"], inputs.rewards, config)))


def upgraded_data(
    saved: Mapping[str, object], now: Mapping[str, object], config: Config, inputs: Inputs
) -> dict[str, object]:
    """Today's identity of each data key whose files, read as format 2 read them, are the ones that it recorded."""

    def identity(sources: Sequence[str]) -> str:
        without_adapter = config.model_copy(update={"model": config.model.model_copy(update={"adapter": None})})
        tokenizer = load_policy_tokenizer(without_adapter, [config.model.path])
        rows = list(_digested_rows(sources, tokenizer, config.data, inputs.prompt_limit))
        return f"{len(rows)} prompts ({digest(rows)})"

    read_as_before = {
        "data.train": lambda: identity(config.data.train),
        "data.eval": lambda: {name or "rows": identity(sources) for name, sources in eval_sources(config).items()},
    }
    same = {}
    for key, read in read_as_before.items():
        with suppress(UserError):  # then that version could not have read these files
            if saved[key] != now[key] and saved[key] == read():
                warn(f"the files of {key} are unchanged, but this version makes other prompts of them, and uses those.")
                same[key] = now[key]
    return same


def _digested_rows(sources: Sequence[str], tokenizer: Tokenizer, config: DataConfig, limit: int) -> Iterator[bytes]:
    for place, row in _rows(sources, config):
        parsed = parse_row(place, row, config.model_copy(update={"chat": False}), shows_choices=False)
        key, content = parsed.key, row[parsed.key] if parsed.key else parsed.content
        if key is None and COLOSSAL not in row and isinstance(content, str):
            content = shared_words(column(row, "chosen"), column(row, "rejected"))
        if not (isinstance(content, str) or (isinstance(content, list) and all("role" in turn for turn in content))):
            raise UserError(f"{place}: format 2 had no such prompts.")
        content = as_chat(content) if config.chat else content
        text = render(tokenizer, content, place, config.chat_template_kwargs)
        has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        ids = tokenizer.encode(text, add_special_tokens=isinstance(content, str) and not has_bos)
        if len(ids) > limit:
            if config.overlong == "drop":
                continue
            bos = ids[:1] if ids[0] == tokenizer.bos_token_id and limit > 1 else []
            ids = bos + ids[len(bos) - limit :]
        yield digested(ids, {name: value for name, value in row.items() if not name == key == "prompt"})


def _rows(sources: Sequence[str], config: DataConfig) -> Iterator[tuple[str, Columns]]:
    """A folder gave every uncompressed file in it, whatever its name. Parquet's maps and JSON were not decoded."""
    for source in sources:
        folder, names = Path(source).expanduser(), [source]
        if folder.is_dir() and not is_saved_dataset(folder):
            paths = [p for p in sorted(folder.iterdir()) if p.suffix.lower() in ENDINGS and not p.name.startswith(".")]
            names = [str(path) for path in paths if path.stat().st_size]
        for name in names:
            if name.lower().endswith(".parquet"):
                yield from (
                    (name, row) for batch in parquet_batches(Path(name).expanduser()) for row in batch.to_pylist()
                )
            else:
                yield from raw_rows([name], config)
