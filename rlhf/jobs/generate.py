"""`rlhf generate`: each input row, with its responses."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from rlhf.config.load import check_is_a_config
from rlhf.config.schema import Config
from rlhf.data.columns import kept_columns, parse_row
from rlhf.data.folders import TRAIN
from rlhf.distributed.ranks import Ranks
from rlhf.errors import UserError
from rlhf.jobs.batch.chunks import Chunk, Item, Result
from rlhf.jobs.batch.files import fill_file_across_ranks, output_path, passed_through, warn_of_changed_columns
from rlhf.jobs.batch.inputs import Prompter, job_identity, ranks_of_job, scan_input_across_ranks, with_chosen_split
from rlhf.jobs.batch.run_settings import with_data_settings_of_run
from rlhf.jobs.batch.sampling import check_sampling, sample_groups, warn_of_cut_off
from rlhf.jobs.batch.served import ServedModel
from rlhf.jobs.evals.sweep import with_last_weights
from rlhf.models.lora import check_adapter
from rlhf.types import ModelFiles, Sample
from rlhf.utils.console import log, warn

_MAX_LITERAL_CHARS = 100_000
_FENCE = re.compile(r"```\w*\n(.*)```", re.DOTALL)


def generate(config: Config) -> Path:
    """Writes each row of data.input with its responses to `output`, and returns that path."""
    check_is_a_config(config, "generate")
    output = output_path(config)
    check_sampling(config)
    config = with_last_weights(with_data_settings_of_run(with_chosen_split(config, [TRAIN])))
    if config.model.adapter:
        check_adapter(config.model.adapter, config.model.lora.alpha)
    prompter = Prompter(config, config.rollout.max_tokens)

    def check(items: list[Item]) -> None:
        rows = [parse_row(item.place, item.row, config.data, needs_answer=False) for item in items]
        for item in items:
            if "responses" in kept_columns(item.place, item.row, config.data.keep):
                raise UserError(f"{item.place}: the row has responses already. Name the columns to keep in data.keep.")
        prompter.prompts(rows)
        prompter.name_unused_fields(rows)

    ranks = ranks_of_job(config)
    found = scan_input_across_ranks(config, check, ranks)
    prompter.fit_to_input_across_ranks(ranks)
    warn_of_changed_columns(config, found, _added([], config))
    sections = ("seed", "model.", "data.", "rollout.", "generate.")
    job = job_identity("generate", config, found, sections, prompter.tokenizer)
    weights = ModelFiles(config.model.path, config.model.adapter, config.model.revision)
    fill_file_across_ranks(
        config, ranks, job, found, weights, partial(_GenerateWorker, config, prompter), partial(_summarize, config)
    )
    log(f"{found.rows} rows are in {output}")
    return output


class _GenerateWorker:
    def __init__(self, config: Config, prompter: Prompter, replica: Ranks) -> None:
        self._config, self._prompter = config, prompter
        self._model = ServedModel(config, prompter, swaps=False, replica=replica)

    def close(self) -> None:
        """Does nothing, since the worker has started nothing but its engine."""

    def __call__(self, chunk: Chunk) -> list[Result]:
        config = self._config
        assert chunk.weights
        self._model.load(chunk.weights)
        fitted = self._prompter.prompts([parse_row(item.place, item.row, config.data, False) for item in chunk.items])
        prompts = {item.number: prompt for item, prompt in zip(chunk.items, fitted, strict=True) if prompt}
        groups = sample_groups(self._model, self._prompter.tokenizer, prompts, config)
        results = []
        for item in chunk.items:
            samples = groups[item.number].samples if item.number in groups else []
            added = _added(samples, config)
            results.append(passed_through(item, config, added) | added)
        return results


def _added(samples: list[Sample], config: Config) -> Result:
    texts = [sample.text for sample in samples]
    added: Result = {"responses": texts, "finish": [sample.trajectory.finish for sample in samples]}
    if config.generate.strip_think:
        cut = [text.rpartition("</think>")[2].lstrip() if "</think>" in text else text for text in texts]
        added |= {"responses": cut, "raw_responses": texts}
    if config.generate.parse:
        added["parsed"] = [parsed(text, config.generate.parse) for text in added["responses"]]
    return added


def parsed(text: str, language: str) -> Any:
    """Parses a response. Returns None for one that does not parse, or could not be written as JSON."""
    text = (fenced[1] if (fenced := _FENCE.fullmatch(text.strip())) else text).strip()
    if language == "python" and len(text) > _MAX_LITERAL_CHARS:
        return None
    try:
        value = json.loads(text) if language == "json" else ast.literal_eval(text)
        return json.loads(json.dumps(value, allow_nan=False, default=lambda items: sorted(items, key=repr)))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def _summarize(config: Config, results: Iterable[Result]) -> None:
    counts: Counter[str] = Counter()
    for result in results:
        counts.update(result.get("finish", ()))
        counts["dropped"] += not result["responses"]
        counts["unparsed"] += result["parsed"].count(None) if config.generate.parse else 0
    log(
        f"Responses: {counts['eos']} ended by themselves, {counts['stop']} at a stop string, {counts['length']} cut off"
    )
    warn_of_cut_off(counts["length"], counts["eos"] + counts["stop"] + counts["length"], config)
    if counts["dropped"]:
        why = "their prompts are too long (data.max_prompt_tokens, data.overlong)"
        warn(f"{counts['dropped']} rows have no responses: {why}.")
    if counts["unparsed"]:
        warn(f"{counts['unparsed']} responses did not parse as {config.generate.parse}, and have null under 'parsed'.")
