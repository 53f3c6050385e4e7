"""The input of a batch job, streamed in chunks."""

import itertools
import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from rlhf.config.schema import Config
from rlhf.data.columns import raw_rows
from rlhf.errors import UserError
from rlhf.types import ModelFiles

Result = dict[str, Any]
_SAMPLES_A_CHUNK = {False: 256, True: 8192}  # on a GPU, enough that the last, longest answers are a small part


class Item(NamedTuple):
    number: int  # in the whole input, from 0. Seeds follow from it, so results do not depend on the chunks.
    place: str
    row: dict[str, Any]


@dataclass(frozen=True)
class Chunk:
    weights: ModelFiles | None
    items: list[Item]

    def share(self, index: int, count: int) -> "Chunk":
        return replace(self, items=self.items[index::count])


class Worker(Protocol):
    """Made once in each process. The ranks of a replica call it with the same chunk."""

    def __call__(self, chunk: Chunk) -> list[Result]:
        """One result for each item."""

    def close(self) -> None:
        """Ends the processes and servers that it has started."""


@dataclass(frozen=True)
class Work:
    """What is left to do. It holds no rows, and can be sent to wherever the rows are read."""

    config: Config
    remaining: Sequence[tuple[ModelFiles | None, int]]  # each model, with the number of rows that it has done
    checksums: Sequence[int]  # of each row, as it was when the job began

    def chunks(self, on_gpu: bool, replicas: int = 1) -> Iterator[Chunk]:
        size = self.config.task.chunk or max(_SAMPLES_A_CHUNK[on_gpu] // self.config.rollout.samples, 1)
        for weights, done in self.remaining:
            items = itertools.islice(self.items(), done, None)
            while taken := list(itertools.islice(items, size * replicas)):
                yield Chunk(weights, taken)

    def items(self) -> Iterator[Item]:
        for item, checksum in itertools.zip_longest(items_of(self.config), self.checksums):
            if item is None or zlib.crc32(json.dumps(item.row, default=str).encode()) != checksum:
                how = "It has become shorter" if item is None else f"{item.place} is not the row that was there"
                raise UserError(f"data.input changed while the job ran. {how}. Restore it, and run the job again.")
            yield item


def items_of(config: Config) -> Iterator[Item]:
    return (Item(number, *pair) for number, pair in enumerate(raw_rows(config.data.input, config.data)))
