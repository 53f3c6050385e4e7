"""What a batch job checks, and knows of its input, before any model loads."""

import hashlib
import json
import zlib
from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rlhf.config.keys import leaf_keys, mark_of, values_of
from rlhf.config.marks import MAY_CHANGE, UNCHANGED
from rlhf.config.schema import USUAL_PROMPT_TOKENS, Config
from rlhf.config.secrets import comparable
from rlhf.data.columns import Row
from rlhf.data.folders import datasets_with_splits
from rlhf.data.images import ImageReader
from rlhf.data.prompt_set import batches
from rlhf.data.prompts import fitted_prompts
from rlhf.data.unused_columns import name_unused_fields, shape_of
from rlhf.distributed import groups
from rlhf.distributed.ranks import Ranks
from rlhf.distributed.stop import raise_on_all_ranks
from rlhf.errors import UserError
from rlhf.inference.select import check_engine_settings
from rlhf.jobs.batch.chunks import Item, items_of
from rlhf.models.files import model_facts, model_identity
from rlhf.models.load import (
    context_length,
    length_limit,
    load_model_config,
    load_policy_tokenizer,
    tokenizer_identity,
)
from rlhf.models.vision import load_processor, reads_images
from rlhf.types import Processor, Prompt, Tokenizer
from rlhf.utils.console import counting

_HOW_IT_RUNS = (
    *("rollout.engine", "rollout.tensor_parallel", "rollout.vllm", "rollout.deepspeed", "rollout.offload"),
    *("rollout.prompts", "rollout.max_logprob_gap", "task.chunk", "task.sweep", "model.trust_remote_code"),
    *("data.input", "data.eval", "data.fetch_images", "data.max_tokens", "model.revision"),
    "data.max_prompt_tokens",  # it has another name in the identity, since earlier versions saved another default
    *("env.path", "env.tools", "env.agent", "env.mcp", "env.openenv"),  # their code is compared instead
    *(key for key in leaf_keys() if key.startswith("env.") and mark_of(key, UNCHANGED) == MAY_CHANGE),
)


@dataclass
class Input:
    identity: str = ""
    checksums: Sequence[int] = ()  # of each row
    names: set[str] = field(default_factory=set)  # of the columns
    types_beyond_json: set[str] = field(default_factory=set)  # such as bytes and datetime

    @property
    def rows(self) -> int:
        return len(self.checksums)


def with_chosen_split(config: Config, preferred: Sequence[str], takes_episodes: bool = False) -> Config:
    """The config, with a split named for each folder of data.input."""
    if not config.data.input:
        raise UserError("data.input is required: the file of rows to work on.")
    if config.env.has_episodes and not takes_episodes:
        raise UserError(
            "Environments and agents are for training, and for evaluate with task.kind=generate. "
            "This job takes one turn."
        )
    sources = datasets_with_splits("data.input", config.data.input, preferred)
    return config.model_copy(update={"data": config.data.model_copy(update={"input": sources})})


def ranks_of_job(config: Config) -> Ranks:
    """Returns torchrun's ranks. A job on Ray is run by this process alone, which starts its own workers."""
    return groups.initialize(config.cluster) if groups.world_size() > 1 and not config.ray.workers else groups.world()


def scan_input_across_ranks(config: Config, check: Callable[[list[Item]], None], ranks: Ranks) -> Input:
    """Rank 0 reads every row once, so that a broken one is found now and not hours in."""
    found = Input()
    with raise_on_all_ranks(ranks):
        if ranks.rank == 0:
            found = _scan(config, check)
    return ranks.broadcast_object(found)


def _scan(config: Config, check: Callable[[list[Item]], None]) -> Input:
    checksums, digest = array("I"), hashlib.blake2b(digest_size=6)
    found = Input(checksums=checksums)

    def as_text(value: Any) -> str:
        found.types_beyond_json.add(type(value).__name__)
        return str(value)

    encoder = json.JSONEncoder(default=as_text)
    with counting("Reading data.input") as advance:
        for items in batches(items_of(config)):
            check(items)
            for item in items:
                text = encoder.encode(item.row).encode()
                digest.update(text)
                checksums.append(zlib.crc32(text))
                found.names.update(item.row)
            advance(len(items))
    found.identity = f"{found.rows} rows ({digest.hexdigest()})"
    return found


def job_identity(
    name: str, config: Config, rows: Input, sections: Sequence[str], tokenizer: Tokenizer
) -> dict[str, Any]:
    values = {k: v for k, v in values_of(config).items() if k.startswith(tuple(sections)) and k not in _HOW_IT_RUNS}
    weights: dict[str, object] = {
        key: model_identity(values[key]) for key in ("model.path", "model.adapter") if values.get(key)
    }
    facts = {"the job": name, "data.input": rows.identity, "the tokenizer": tokenizer and tokenizer_identity(tokenizer)}
    for key in list(weights):
        weights |= model_facts(key, values[key], config.model.revision_of(values[key]))
    facts["the value of data.max_prompt_tokens"] = config.data.max_prompt_tokens
    return comparable(facts | values | weights, config)


class Prompter:
    """The tokenizer of a job's model, and the lengths that follow from its context and the limits."""

    def __init__(self, config: Config, new_tokens: int, tokenizer_paths: Sequence[str] = ()) -> None:
        path = config.model.path
        if not path:
            raise UserError("model.path is required.")
        model = load_model_config("model.path", path, config.model.trust_remote_code, config.model.revision)
        if not config.ray.workers:
            check_engine_settings(config.rollout)
        self.tokenizer, self._data = load_policy_tokenizer(config, (*tokenizer_paths, path)), config.data
        self._shapes: set[Hashable] = set()
        self.reader = None
        if config.data.images and reads_images(model):
            self.reader = ImageReader(partial(load_processor, config.model, path), config.data)
        self.most_images = config.env.max_images if self.reader else 0  # in one of the prompts so far
        self.longest = 0  # of the prompts so far, with room for a response
        self._new_tokens, self._has_episodes = new_tokens, config.env.has_episodes
        asked, contexts = (
            config.data.max_prompt_tokens,
            (context_length(model), config.rollout.vllm.get("max_model_len")),
        )
        context = min((length for length in contexts if isinstance(length, int) and length > 0), default=None)
        self.max_length = length_limit(asked and asked + new_tokens, context)
        # A perplexity reads a long text in windows of this length.
        self.window = min(self.max_length, (asked or USUAL_PROMPT_TOKENS) + new_tokens)
        if self.prompt_tokens < 1:
            raise UserError(
                f"max_tokens={new_tokens} leaves no room for a prompt in the model's context of {self.max_length}."
            )

    @property
    def prompt_tokens(self) -> int:
        return self.max_length - self._new_tokens

    def fit_to_input_across_ranks(self, ranks: Ranks) -> None:
        """Once rank 0 has read the input. The engine then takes memory for the real lengths, and not for the limit."""
        self.most_images, longest = ranks.broadcast_object((self.most_images, self.longest))
        self.max_length = min(self.max_length, max(2 * longest if self._has_episodes else longest, self.window))

    def prompt(self, row: Row, limit: int | None = None) -> Prompt | None:
        """Returns a row's prompt, or None for one that `data.overlong` drops."""
        return self.prompts([row], limit)[0]

    def prompts(self, rows: Sequence[Row], limit: int | None = None) -> list[Prompt | None]:
        if self.reader:
            self.most_images = max([self.most_images, *(len(row.images) for row in rows)])
        prompts = fitted_prompts(rows, self.tokenizer, self._data, limit or self.prompt_tokens, self.reader)[0]
        self.longest = max([self.longest, *(len(prompt.ids) + self._new_tokens for prompt in prompts if prompt)])
        return prompts

    @property
    def processor(self) -> Processor | None:
        return self.reader.processor if self.reader and self.most_images else None

    def name_unused_fields(self, rows: Sequence[Row]) -> None:
        """Once for each shape of row."""
        new = {shape: row for row in reversed(rows) if (shape := shape_of(row)) not in self._shapes}
        self._shapes.update(new)
        name_unused_fields(new.values(), self.tokenizer, self._data, self.reader is not None, hands_on_columns=True)
