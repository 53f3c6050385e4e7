"""All the prompts of a data set, read once and kept compactly."""

import hashlib
import itertools
import json
import pickle
from array import array
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, overload

from rlhf.config.schema import DataConfig
from rlhf.console import counting, warn
from rlhf.data.columns import MEDIA_COLUMNS, Row, first_column
from rlhf.data.prompts import fitted_prompts, text_of
from rlhf.errors import UserError
from rlhf.types import Prompt

T = TypeVar("T")
_BATCH_ROWS = 256
_JSON = json.JSONEncoder(default=str)


def batches(items: Iterable[T]) -> Iterator[list[T]]:
    stream = iter(items)
    while batch := list(itertools.islice(stream, _BATCH_ROWS)):
        yield batch


def shape_of(row: Row) -> Hashable:
    """Rows of one shape look alike to a reward function and to a template."""
    return (
        tuple(row.columns),
        isinstance(row.content, str),
        type(row.answer).__name__,
        bool(row.tools),
        bool(row.source),
    )


def digested(ids: list[int], columns: dict[str, Any]) -> bytes:
    """What a resumed run must find unchanged in a prompt."""
    return _JSON.encode([ids, sorted(columns.items())]).encode()


class PromptSet(Sequence[Prompt]):
    """In one buffer: a million prompts as objects would take gigabytes on every rank, and slow each collection."""

    def __init__(self) -> None:
        self._buffer, self._ends = bytearray(), array("Q", [0])
        self.identity = ""
        self.longest = 0  # in tokens
        self.highest_token = (0, "")  # with the row that has it
        self.shapes: dict[Hashable, Row] = {}  # the first row of each
        self.examples: dict[Hashable, Prompt] = {}  # and the first that was not dropped

    def append(self, prompt: Prompt) -> None:
        self._buffer += pickle.dumps(tuple(vars(prompt).values()))
        self._ends.append(len(self._buffer))
        self.longest = max(self.longest, len(prompt.ids))
        if (token := max(prompt.ids)) > self.highest_token[0]:
            self.highest_token = token, prompt.row

    def __len__(self) -> int:
        return len(self._ends) - 1

    @overload
    def __getitem__(self, index: int) -> Prompt: ...

    @overload
    def __getitem__(self, index: slice) -> list[Prompt]: ...

    def __getitem__(self, index: int | slice) -> Prompt | list[Prompt]:
        found = range(len(self))[index]
        if isinstance(found, range):
            return [self[each] for each in found]
        return Prompt(*pickle.loads(self._buffer[self._ends[found] : self._ends[found + 1]]))


def build_prompts(rows: Iterable[Row], tokenizer: Any, config: DataConfig, limit: int, name: str) -> PromptSet:
    prompts, digest, total, overlong = PromptSet(), hashlib.blake2b(digest_size=6), 0, 0
    with counting(f"Reading {name}") as advance:
        for batch in batches(rows):
            fitted, over = fitted_prompts(batch, tokenizer, config, limit)
            for row, prompt in zip(batch, fitted, strict=True):
                prompts.shapes.setdefault(shape := shape_of(row), row)
                if prompt:
                    prompts.examples.setdefault(shape, prompt)
                    prompts.append(prompt)
                    digest.update(digested(prompt.ids, prompt.columns))
            total, overlong = total + len(batch), overlong + over
            advance(len(batch))
    if not prompts:
        raise UserError(f"Every prompt of {name} is over {limit} tokens. See data.max_prompt_tokens and data.overlong.")
    if overlong:
        fate = "dropped" if config.overlong == "drop" else "truncated"
        warn(f"{fate} {overlong} of {total} prompts of {name} for being over {limit} tokens (data.overlong).")
    warn_of_unused_columns(prompts.shapes.values(), tokenizer, config)
    prompts.identity = f"{len(prompts)} prompts ({digest.hexdigest()})"
    return prompts


def warn_of_unused_columns(rows: Iterable[Row], tokenizer: Any, config: DataConfig) -> None:
    """Of those that a reader of the file would expect the model to see."""
    places: dict[str, str] = {}
    for row in rows:
        if row.tools and isinstance(row.content, str):
            places.setdefault(
                "the tools do not reach the model, since the prompt is a string. Set data.chat.", row.place
            )
        elif row.tools and text_of(row, tokenizer, config) == text_of(row._replace(tools=None), tokenizer, config):
            places.setdefault("the chat template ignores the row's tools. Set data.chat_template.", row.place)
        if first_column(row.columns, MEDIA_COLUMNS) is not None:
            places.setdefault("the row's image, video or audio does not reach the model, which reads text.", row.place)
    for message, place in places.items():
        warn(f"{place}: {message}")
