"""A set of ranks that communicate. It is always passed in, so a function that takes none talks to no other rank."""

import pickle
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as td
from torch import Tensor

from rlhf.utils.torch_compat import gloo_timeout

T = TypeVar("T")
R = TypeVar("R")
Name = TypeVar("Name", bound=Hashable)
Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class Ranks:
    """Every method is a collective, which all of the ranks must call in the same order.

    Tensors go by the device's own backend. Python objects and control messages always go by gloo, from host memory:
    over NCCL each would wait for all the work that is queued on the GPU.
    """

    rank: int = 0  # this process's rank, counted within the set
    size: int = 1
    tensor_group: td.ProcessGroup | None = None  # None is torch's default group
    message_group: td.ProcessGroup | None = None

    def all_reduce(self, tensor: Tensor, op: td.ReduceOp.RedOpType = td.ReduceOp.SUM) -> Tensor:
        if self.size > 1:
            td.all_reduce(tensor, op, group=self.tensor_group)
        return tensor

    def broadcast(self, tensor: Tensor, src: int = 0) -> Tensor:
        if self.size > 1:
            td.broadcast(tensor, group=self.tensor_group, group_src=src)
        return tensor

    def broadcast_object(self, item: T, src: int = 0) -> T:
        """The `item` of the first rank, or of `src`."""
        items = [item]
        if self.size > 1:
            td.broadcast_object_list(items, group=self.message_group, group_src=src)
        return items[0]

    def gather(self, item: T) -> list[T]:
        """Every rank's `item` on the first rank, and an empty list on the others."""
        if self.size == 1:
            return [item]
        items = [item] * self.size if self.rank == 0 else None
        td.gather_object(item, items, group=self.message_group, group_dst=0)
        return items or []

    def all_gather(self, item: T) -> list[T]:
        """Every rank's `item`, in rank order. Its cost on each rank grows with the ranks, so a step avoids it."""
        items = [item] * self.size
        if self.size > 1:
            td.all_gather_object(items, item, group=self.message_group)
        return items

    def scatter(self, items: Sequence[T]) -> T:
        """Item r of the first rank's `items`, on rank r."""
        if self.size == 1:
            return items[0]
        received: list[T | None] = [None]
        td.scatter_object_list(received, list(items) if self.rank == 0 else None, None, self.message_group, 0)
        return received[0]  # type: ignore[return-value]

    def all_to_all(self, outgoing: Sequence[T]) -> list[T]:
        """Sends item r to rank r, and returns what each rank sent here."""
        if self.size == 1:
            return list(outgoing)
        parts = [pickle.dumps(item) for item in outgoing]
        sizes = torch.tensor([len(part) for part in parts], device="cpu")
        incoming_sizes = torch.empty_like(sizes)
        td.all_to_all_single(incoming_sizes, sizes, group=self.message_group)
        sent = torch.frombuffer(bytearray(b"".join(parts)), dtype=torch.uint8)
        incoming = sent.new_empty(int(incoming_sizes.sum()))
        td.all_to_all_single(incoming, sent, incoming_sizes.tolist(), sizes.tolist(), group=self.message_group)
        return [pickle.loads(part.numpy().tobytes()) for part in incoming.split(incoming_sizes.tolist())]

    def all_reduce_any(self, flag: bool) -> bool:
        """Whether `flag` is true on any rank. It is cheap enough to ask between two tokens.

        Gloo's all-reduce is a ring of 2 (N - 1) hops. Here each rank passes on what it knows to the rank 1, 2, 4, ...
        places after it, which takes log2 N.
        """
        distance = 1
        while distance < self.size:
            after, before = (self.rank + distance) % self.size, (self.rank - distance) % self.size
            sent, received = torch.tensor([int(flag)], device="cpu"), torch.tensor([0], device="cpu")
            sending = td.isend(sent, group=self.message_group, group_dst=after)
            receiving = td.irecv(received, group=self.message_group, group_src=before)
            assert sending is not None and receiving is not None
            receiving.wait(gloo_timeout(self.message_group))
            sending.wait(gloo_timeout(self.message_group))
            flag = flag or bool(received)
            distance *= 2
        return flag

    def barrier(self) -> None:
        self.all_reduce_any(False)

    def all_reduce_objects(self, item: T, reduce: Callable[[list[T]], R]) -> R:
        """`reduce` of every rank's `item`. The first rank receives them all, so a step keeps these few and small."""
        items = self.gather(item)
        result = [reduce(items)] if items else []  # empty on the other ranks, until the broadcast
        return self.broadcast_object(result)[0]

    def all_reduce_max(self, number: Number) -> Number:
        return type(number)(self._all_reduce_numbers([number], td.ReduceOp.MAX)[0])

    def all_reduce_first(self, item: T | None) -> T | None:
        """The `item` of the lowest rank that has one, such as an error. It is cheap while no rank has any."""
        first = -self.all_reduce_max(-self.rank if item else -self.size)
        return self.broadcast_object(item, first) if first < self.size else None

    def all_reduce_sums(self, numbers: Mapping[Name, float]) -> dict[Name, float]:
        """Each name's sum over the ranks. A name that a rank lacks counts as 0 there."""
        names: dict[Name, None] = {}
        while new := self.all_reduce_first([name for name in numbers if name not in names]):
            names |= dict.fromkeys(new)
        return dict(zip(names, self._all_reduce_numbers([numbers.get(name, 0.0) for name in names]), strict=True))

    def sum_of_lower_ranks(self, count: int) -> int:
        counts = self._all_reduce_numbers([count * (rank > self.rank) for rank in range(self.size)])
        return int(counts[self.rank])

    def _all_reduce_numbers(self, numbers: Sequence[float], op: td.ReduceOp.RedOpType = td.ReduceOp.SUM) -> list[float]:
        if self.size == 1 or not numbers:
            return list(map(float, numbers))
        values = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        td.all_reduce(values, op, group=self.message_group)
        return values.tolist()

    def all_reduce_mean_and_variance(self, vectors: Sequence[Tensor]) -> tuple[float, float]:
        """The mean and variance of all entries of every rank's vectors, which are in host memory. Only sums travel."""
        values = torch.cat([torch.empty(0), *vectors]).double()
        sums = self.all_reduce_sums({"count": len(values), "total": values.sum().item()})
        if not sums["count"]:
            return torch.nan, torch.nan
        mean = sums["total"] / sums["count"]
        squares = self.all_reduce_sums({"squares": (values - mean).square().sum().item()})["squares"]
        return mean, squares / sums["count"]


ALONE = Ranks()
