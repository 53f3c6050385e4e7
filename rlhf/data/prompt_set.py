"""All the prompts of a data set, read once and kept compactly."""

import hashlib
import itertools
import json
import pickle
from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar, overload

from rlhf.config.schema import DataConfig
from rlhf.console import counting, warn
from rlhf.data.columns import MEDIA_COLUMNS, Row, first_column
from rlhf.data.parallel import with_results
from rlhf.data.prompts import fitted_prompts, text_of
from rlhf.errors import UserError
from rlhf.types import Prompt, Tokenizer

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
        self.text_hashes = array("q")  # they hold only in the process that built this
        self.shapes: dict[Hashable, Row] = {}  # the first row of each
        self.examples: dict[Hashable, Prompt] = {}  # and the first that was not dropped

    def append(self, prompt: Prompt) -> None:
        self._buffer += pickle.dumps(tuple(vars(prompt).values()))
        self._ends.append(len(self._buffer))
        self.text_hashes.append(hash(prompt.text))
        self.longest = max(self.longest, len(prompt.ids))
        if (token := max(prompt.ids)) > self.highest_token[0]:
            self.highest_token = token, prompt.row

    def extend(self, other: Self) -> None:
        offset = len(self._buffer)
        self._buffer += other._buffer
        self._ends.extend(offset + end for end in other._ends[1:])
        self.text_hashes += other.text_hashes
        self.longest = max(self.longest, other.longest)
        if other.highest_token[0] > self.highest_token[0]:
            self.highest_token = other.highest_token
        for shape, row in other.shapes.items():
            self.shapes.setdefault(shape, row)
        for shape, prompt in other.examples.items():
            self.examples.setdefault(shape, prompt)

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


class _Part(NamedTuple):
    """What became of one batch of rows."""

    prompts: PromptSet
    digested: bytes
    is_kept: list[bool]  # for each row
    overlong: int


def _build_part(rows: list[Row], tokenizer: Tokenizer, config: DataConfig, limit: int) -> _Part:
    fitted, overlong = fitted_prompts(rows, tokenizer, config, limit)
    prompts = PromptSet()
    for row, prompt in zip(rows, fitted, strict=True):
        shape = shape_of(row)
        prompts.shapes.setdefault(shape, row)
        if prompt:
            prompts.examples.setdefault(shape, prompt)
            prompts.append(prompt)
    facts = b"".join(digested(prompt.ids, prompt.columns) for prompt in fitted if prompt)
    return _Part(prompts, facts, [prompt is not None for prompt in fitted], overlong)


def build_prompts(
    rows: Iterable[Row],
    tokenizer: Tokenizer,
    config: DataConfig,
    limit: int,
    name: str,
    check: Callable[[list[Row]], None] = lambda rows: None,
) -> PromptSet:
    """`check` sees every row that is not dropped, a batch at a time."""
    prompts, digest, total, overlong = PromptSet(), hashlib.blake2b(digest_size=6), 0, 0
    build_part = partial(_build_part, tokenizer=tokenizer, config=config, limit=limit)
    with counting(f"Reading {name}") as advance:
        for batch, part in with_results(build_part, batches(rows)):
            check(list(itertools.compress(batch, part.is_kept)))
            prompts.extend(part.prompts)
            digest.update(part.digested)
            total, overlong = total + len(batch), overlong + part.overlong
            advance(len(batch))
    if not prompts:
        raise UserError(f"Every prompt of {name} is over {limit} tokens. See data.max_prompt_tokens and data.overlong.")
    if overlong:
        fate = "dropped" if config.overlong == "drop" else "truncated"
        warn(f"{fate} {overlong} of {total} prompts of {name} for being over {limit} tokens (data.overlong).")
    warn_of_unused_columns(prompts.shapes.values(), tokenizer, config)
    prompts.identity = f"{len(prompts)} prompts ({digest.hexdigest()})"
    return prompts


def warn_of_unused_columns(rows: Iterable[Row], tokenizer: Tokenizer, config: DataConfig) -> None:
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
