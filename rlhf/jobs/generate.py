"""`rlhf generate`: each input row, with its responses."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

from rlhf.batch.chunks import Chunk, Item, Result
from rlhf.batch.files import fill_file, output_path
from rlhf.batch.inputs import Prompter, job_identity, scan_input
from rlhf.batch.sampling import check_sampling, sample_groups
from rlhf.batch.served import ServedModel, Weights
from rlhf.config.schema import Config
from rlhf.console import say, warn
from rlhf.data.columns import kept_columns, parse_row
from rlhf.errors import UserError
from rlhf.models.lora import check_adapter

_MAX_LITERAL_CHARS = 100_000
_FENCE = re.compile(r"```\w*\n(.*)```", re.DOTALL)


def generate(config: Config) -> None:
    output = output_path(config)
    check_sampling(config)
    if config.model.adapter:
        check_adapter(config.model.adapter, config.model.lora.alpha)
    prompter = Prompter(config, config.model.path, config.rollout.max_tokens)

    def check(item: Item) -> None:
        row = parse_row(item.place, item.row, config.data, needs_answer=False)
        if "responses" in kept_columns(item.place, item.row, config.data.keep):
            raise UserError(f"{item.place}: the row has responses already. Name the columns to keep in data.keep.")
        if item.number == 0 or config.data.overlong == "error":
            prompter.prompt(row)

    rows, identity = scan_input(config, check)
    job = job_identity("generate", config, identity, ("seed", "model.", "data.", "rollout.", "generate."))
    weights = Weights(config.model.path, config.model.adapter)
    fill_file(config, job, rows, weights, partial(_Generator, config, prompter), summarize=partial(_summarize, config))
    say(f"{rows} rows are in {output}")


class _Generator:
    def __init__(self, config: Config, prompter: Prompter) -> None:
        self._config, self._prompter = config, prompter
        self._model = ServedModel(config, prompter.tokenizer, prompter.max_length, swaps=False)

    def __call__(self, chunk: Chunk) -> list[Result]:
        config = self._config
        assert chunk.weights
        self._model.load(chunk.weights)
        prompts = {
            item.number: self._prompter.prompt(parse_row(item.place, item.row, config.data, False))
            for item in chunk.items
        }
        groups = sample_groups(self._model, self._prompter.tokenizer, {n: p for n, p in prompts.items() if p}, config)
        results = []
        for item in chunk.items:
            samples = groups[item.number].samples if item.number in groups else []
            added = _added([sample.text for sample in samples], config)
            results.append(kept_columns(item.place, item.row, config.data.keep) | added)
        return results


def _added(texts: list[str], config: Config) -> Result:
    added: Result = {"responses": texts}
    if config.generate.strip_think:
        cut = [text.rpartition("</think>")[2].lstrip() if "</think>" in text else text for text in texts]
        added = {"responses": cut, "raw_responses": texts}
    if config.generate.parse:
        added["parsed"] = [parsed(text, config.generate.parse) for text in added["responses"]]
    return added


def parsed(text: str, language: str) -> Any:
    """None for what does not parse, or could not be written as JSON."""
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
        counts["dropped"] += not result["responses"]
        counts["unparsed"] += result["parsed"].count(None) if config.generate.parse else 0
    if counts["dropped"]:
        why = "their prompts are too long (data.max_prompt_tokens, data.overlong)"
        warn(f"{counts['dropped']} rows have no responses: {why}.")
    if counts["unparsed"]:
        warn(f"{counts['unparsed']} responses did not parse as {config.generate.parse}, and have null under 'parsed'.")
