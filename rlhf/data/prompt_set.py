"""PromptSet: all the prompts of a data set, read once and kept compactly."""

import hashlib
import itertools
import json
import pickle
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self, TypeVar, overload

from rlhf.config.schema import DataConfig
from rlhf.data.chats import IMAGE_COLUMNS
from rlhf.data.columns import Row
from rlhf.data.images import ImageReader
from rlhf.data.parallel import with_results
from rlhf.data.prompts import fitted_prompts
from rlhf.data.tables import folded
from rlhf.data.unused_columns import shape_of
from rlhf.errors import UserError
from rlhf.types import Columns, Prompt, Tokenizer
from rlhf.utils.console import counting, warn

T = TypeVar("T")
_BATCH_ROWS = 256
_JSON = json.JSONEncoder(default=str)


def batches(items: Iterable[T]) -> Iterator[list[T]]:
    stream = iter(items)
    while batch := list(itertools.islice(stream, _BATCH_ROWS)):
        yield batch


def digested(ids: list[int], columns: Columns) -> bytes:
    """The bytes that a prompt adds to its set's identity, which a resumed run must find unchanged."""
    return _JSON.encode([ids, sorted(columns.items())]).encode()


def digested_prompt(prompt: Prompt) -> bytes:
    if prompt.images is None:
        return digested(prompt.ids, prompt.columns)
    columns = {name: cell for name, cell in prompt.columns.items() if folded(name) not in IMAGE_COLUMNS}
    return digested(prompt.ids, columns | {"images": [file.digest for file in prompt.images.files]})  # files may move


class PromptSet(Sequence[Prompt]):
    """A sequence of prompts, pickled into one buffer.

    As objects, a million prompts would take gigabytes on every rank, and slow down each garbage collection.
    """

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._ends = array("Q", [0])  # prompt i lies between _ends[i] and _ends[i + 1]
        self.identity = ""
        self.longest = 0  # the length of the longest prompt, in tokens
        self.dataset_sizes: Counter[int] = Counter()  # by `Row.origin`
        self.dataset_names: list[str] = []  # empty for a single set with no name
        self.dataset_keys: list[str] = []  # in the config
        self.is_held_out = False
        self.most_images = 0  # in one prompt
        self.highest_token = (0, "")  # the highest token id, and the place of a row that has it
        self.text_hashes = array("q")  # from `hash`, so comparable only in the process that built the set
        self.shapes: dict[Hashable, Row] = {}  # the first row of each `shape_of`, in each data set
        self.examples: dict[
            tuple[int, Hashable], int
        ] = {}  # the index of the first prompt of each shape that was not dropped

    def append(self, prompt: Prompt) -> None:
        self._buffer += pickle.dumps(tuple(vars(prompt).values()))
        self._ends.append(len(self._buffer))
        self.text_hashes.append(hash((prompt.text, prompt.images)))
        self.most_images = max(self.most_images, len(prompt.images.files) if prompt.images else 0)
        self.longest = max(self.longest, len(prompt.ids))
        if (token := max(prompt.ids)) > self.highest_token[0]:
            self.highest_token = token, prompt.row

    def extend(self, other: Self) -> None:
        offset, count = len(self._buffer), len(self)
        self._buffer += other._buffer
        self._ends.extend(offset + end for end in other._ends[1:])
        self.text_hashes += other.text_hashes
        self.dataset_sizes += other.dataset_sizes
        self.longest = max(self.longest, other.longest)
        self.most_images = max(self.most_images, other.most_images)
        if other.highest_token[0] > self.highest_token[0]:
            self.highest_token = other.highest_token
        for shape, row in other.shapes.items():
            self.shapes.setdefault(shape, row)
        for shape, index in other.examples.items():
            self.examples.setdefault(shape, count + index)

    def __len__(self) -> int:
        return len(self._ends) - 1

    @overload
    def __getitem__(self, index: int) -> Prompt: ...

    @overload
    def __getitem__(self, index: slice) -> list[Prompt]: ...

    def __getitem__(self, index: int | slice) -> Prompt | list[Prompt]:
        position = range(len(self))[index]  # which resolves negative indices and slices, and checks the bounds
        if isinstance(position, range):
            return [self[number] for number in position]
        prompt = Prompt(*pickle.loads(self._buffer[self._ends[position] : self._ends[position + 1]]))
        origin, key = (label_of(position, self.dataset_sizes, of) for of in (self.dataset_names, self.dataset_keys))
        return replace(prompt, origin=origin, index=position, dataset=key or "", is_held_out=self.is_held_out)


def label_of(index: int, sizes: Counter[int], labels: Sequence[str]) -> str | None:
    """The label of the data set that a row is in, of sets that lie end to end."""
    ends = itertools.accumulate(sizes[number] for number in range(len(labels)))
    return next((label for label, end in zip(labels, ends, strict=True) if index < end), None)


class _Part(NamedTuple):
    """The prompts that were made from one batch of rows."""

    prompts: PromptSet
    digested: bytes
    is_kept: list[bool]  # for each row
    overlong: int  # how many prompts were over the limit


def _build_part(
    rows: list[Row], tokenizer: Tokenizer, config: DataConfig, limit: int, reader: ImageReader | None
) -> _Part:
    fitted, overlong = fitted_prompts(rows, tokenizer, config, limit, reader)
    prompts = PromptSet()
    for row, prompt in zip(rows, fitted, strict=True):
        shape = row.origin, shape_of(row)
        prompts.shapes.setdefault(shape, row)
        if prompt:
            prompts.examples.setdefault(shape, len(prompts))
            prompts.append(prompt)
            prompts.dataset_sizes[row.origin] += 1
    digest_input = b"".join(digested_prompt(prompt) for prompt in fitted if prompt)
    return _Part(prompts, digest_input, [prompt is not None for prompt in fitted], overlong)


def build_prompts(
    rows: Iterable[Row],
    tokenizer: Tokenizer,
    config: DataConfig,
    limit: int,
    name: str,
    check: Callable[[list[Row]], None] = lambda rows: None,
    reader: ImageReader | None = None,
) -> PromptSet:
    """Tokenize `rows` into prompts of at most `limit` tokens. Messages call the data set `name`.

    `check` is called with all the rows that are not dropped, a batch at a time.
    """
    prompts = PromptSet()
    digest = hashlib.blake2b(digest_size=6)
    total = overlong = 0
    build_part = partial(_build_part, tokenizer=tokenizer, config=config, limit=limit, reader=reader)
    with counting(f"Reading {name}") as advance:
        for batch, part in with_results(build_part, batches(rows)):
            check(list(itertools.compress(batch, part.is_kept)))
            prompts.extend(part.prompts)
            digest.update(part.digested)
            total += len(batch)
            overlong += part.overlong
            advance(len(batch))
    if not prompts:
        raise UserError(
            f"Every prompt of {name} is over {limit} tokens. "
            "Raise data.max_prompt_tokens if the model's context has room, or set data.overlong=truncate."
        )
    if overlong:
        fate = "dropped" if config.overlong == "drop" else "truncated"
        warn(f"{fate} {overlong} of {total} prompts of {name} for being over {limit} tokens (data.overlong).")
    prompts.identity = f"{len(prompts)} prompts ({digest.hexdigest()})"
    return prompts
