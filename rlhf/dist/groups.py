"""Process groups, and collectives over whichever one is bound.

Tensors go by the device's own backend. Python objects and control messages always go by gloo, from host memory: over
NCCL each would wait for all the work that is queued on the GPU.
"""

import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as td
from torch import Tensor
from torch.distributed import distributed_c10d

from rlhf.config.schema import ClusterConfig
from rlhf.dist.network import choose_interface
from rlhf.errors import UserError
from rlhf.launcher import die_with_launcher

T = TypeVar("T")
R = TypeVar("R")


class Ranks(NamedTuple):
    """One set of ranks, as two process groups. None is torch's default group."""

    for_tensors: td.ProcessGroup | None = None
    for_messages: td.ProcessGroup | None = None


_bound: ContextVar[Ranks | None] = ContextVar("bound_ranks", default=None)
_world_messages: dict[Any, td.ProcessGroup] = {}  # by the default group, which a user may destroy and make again


def device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))


def rank() -> int:
    return td.get_rank() if td.is_initialized() else int(os.environ.get("RANK", "0"))


def world_size() -> int:
    return td.get_world_size() if td.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def initialize(cluster: ClusterConfig | None = None, store: td.Store | None = None) -> None:
    """Join torchrun's processes, or form a world of one. Without `cluster`, groups that exist keep their timeouts."""
    die_with_launcher()
    choose_interface(on_one_machine=world_size() == local_world_size())
    if not td.is_initialized():
        _form_world(store)
        cluster = cluster or ClusterConfig()
    if world_size() > 1 and td.group.WORLD not in _world_messages:
        timeout = timedelta(seconds=(cluster or ClusterConfig()).timeout)
        _world_messages[td.group.WORLD] = td.new_group(backend="gloo", timeout=timeout)
    if cluster:
        _set_timeouts(timedelta(seconds=cluster.timeout))


def _form_world(store: td.Store | None) -> None:
    """With torch's own timeout, so that a rank which never arrives is not awaited for as long as a busy one."""
    backend = "gloo"
    if device().type == "cuda":
        torch.cuda.set_device(device())
        backend = "nccl"
    if world_size() > 1 and store is None:
        td.init_process_group(backend)
    else:
        td.init_process_group(backend, store=store or td.HashStore(), rank=rank(), world_size=world_size())


def _set_timeouts(timeout: timedelta) -> None:
    """A new group does not inherit the world's timeout, and DeepSpeed and vLLM make theirs with torch's defaults."""
    distributed_c10d.default_pg_timeout = distributed_c10d.default_pg_nccl_timeout = timeout
    for group in list(distributed_c10d._world.pg_map):
        distributed_c10d._set_pg_timeout(timeout, group)


@contextmanager
def launcher_environment() -> Iterator[None]:
    """torchrun's variables, which vLLM and DeepSpeed read as they start, for that time only.

    Left set, they would make child processes believe that they are ranks. vLLM also overwrites the last two.
    """
    ours = {"RANK": rank(), "WORLD_SIZE": world_size(), "LOCAL_RANK": device().index or 0}
    before = {name: os.environ.get(name) for name in (*ours, "LOCAL_WORLD_SIZE", "LD_PRELOAD")}
    for name, number in ours.items():
        os.environ.setdefault(name, str(number))
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def check_tensor_parallel(size: int) -> None:
    if world_size() % size:
        raise UserError(f"rollout.tensor_parallel={size} must divide the number of processes, {world_size()}.")


def tensor_parallel_group(size: int) -> Ranks | None:
    """This rank's group of `size` consecutive ranks, as vLLM forms them. None is the world."""
    check_tensor_parallel(size)
    return None if size == world_size() else _consecutive_ranks(size, td.group.WORLD)


@cache
def _consecutive_ranks(size: int, world: td.ProcessGroup) -> Ranks:
    for_tensors = td.new_subgroups(size, world)[0]
    return Ranks(for_tensors, td.new_subgroups(size, world, backend="gloo")[0] if size > 1 else for_tensors)


@contextmanager
def bind(ranks: Ranks | None) -> Iterator[None]:
    """Collectives in the block span `ranks`, or with None the world."""
    outer = _bound.get()
    _bound.set(ranks)
    try:
        yield
    finally:
        _bound.set(outer)  # not `reset`: a notebook may run enable and disable in different contexts


def _ranks() -> Ranks:
    return _bound.get() or Ranks(None, _world_messages.get(td.group.WORLD))


def bound_group() -> Any:
    return _ranks().for_tensors or td.group.WORLD


def bound_rank() -> int:
    return td.get_rank(_ranks().for_tensors) if td.is_initialized() else 0


def _bound_size() -> int:
    return td.get_world_size(_ranks().for_tensors) if td.is_initialized() else 1


def all_reduce(tensor: Tensor, op: Any = td.ReduceOp.SUM) -> Tensor:
    """Reduce `tensor` in place over the bound group, and return it."""
    if _bound_size() > 1:
        td.all_reduce(tensor, op, group=_ranks().for_tensors)
    return tensor


def broadcast(tensor: Tensor, src: int = 0) -> Tensor:
    """Overwrite `tensor` with that of rank `src`, counted within the bound group, and return it."""
    if _bound_size() > 1:
        td.broadcast(tensor, group=_ranks().for_tensors, group_src=src)
    return tensor


def any_rank(flag: bool) -> bool:
    """Whether `flag` is true on any rank. It is cheap enough to ask between two tokens."""
    if _bound_size() == 1:
        return flag
    count = torch.tensor(int(flag), device="cpu")
    td.all_reduce(count, group=_ranks().for_messages)
    return bool(count)


def all_gather(item: T) -> list[T]:
    """Every rank's `item`, in rank order. Its cost on each rank grows with the ranks, so a step uses `combine`."""
    items = [item] * _bound_size()
    if len(items) > 1:
        td.all_gather_object(items, item, group=_ranks().for_messages)
    return items


def gather(item: T) -> list[T]:
    """Every rank's `item` on the first rank, and an empty list on the others."""
    if _bound_size() == 1:
        return [item]
    items = [item] * _bound_size() if bound_rank() == 0 else None
    td.gather_object(item, items, group=_ranks().for_messages, group_dst=0)
    return items or []


def scatter(items: Sequence[T]) -> T:
    """Item r of the first rank's `items`, on rank r."""
    if _bound_size() == 1:
        return items[0]
    received: list[Any] = [None]
    td.scatter_object_list(received, list(items) if bound_rank() == 0 else None, None, _ranks().for_messages, 0)
    return received[0]


def of_first_rank(item: T) -> T:
    items = [item]
    if _bound_size() > 1:
        td.broadcast_object_list(items, group=_ranks().for_messages, group_src=0)
    return items[0]


def combine(item: T, function: Callable[[list[T]], R]) -> R:
    """`function` of every rank's `item`. The first rank works it out, so the others receive the result alone."""
    items = gather(item)
    return of_first_rank([function(items)] if items else [])[0]


def first_of_any(item: T | None) -> T | None:
    """The `item` of the lowest rank that has one, such as a fault."""
    return combine(item, lambda items: next(filter(None, items), None)) if any_rank(bool(item)) else None


def barrier() -> None:
    any_rank(False)


def exchange(outgoing: Sequence[T]) -> list[T]:
    """Send item r to rank r. Returns what each rank sent here."""
    if _bound_size() == 1:
        return list(outgoing)
    parts, group = [pickle.dumps(item) for item in outgoing], _ranks().for_messages
    sizes = torch.tensor([len(part) for part in parts], device="cpu")
    incoming_sizes = torch.empty_like(sizes)
    td.all_to_all_single(incoming_sizes, sizes, group=group)
    sent = torch.frombuffer(bytearray(b"".join(parts)), dtype=torch.uint8)
    incoming = sent.new_empty(int(incoming_sizes.sum()))
    td.all_to_all_single(incoming, sent, incoming_sizes.tolist(), sizes.tolist(), group=group)
    return [pickle.loads(part.numpy().tobytes()) for part in incoming.split(incoming_sizes.tolist())]


def all_sums(numbers: Mapping[str, float]) -> dict[str, float]:
    """Sums by name. A rank may lack a name."""

    def add_up(parts: list[dict[str, float]]) -> dict[str, float]:
        sums: dict[str, float] = {}
        for part in parts:
            for name, number in part.items():
                sums[name] = sums.get(name, 0.0) + number
        return sums

    return combine(dict(numbers), add_up)


def all_mean_and_variance(parts: Sequence[Tensor]) -> tuple[float, float]:
    """Of the entries of every rank's host vectors. Only sums travel."""
    values = torch.cat([torch.empty(0), *parts]).double()
    sums = all_sums({"count": len(values), "total": values.sum().item()})
    if not sums["count"]:
        return torch.nan, torch.nan
    mean = sums["total"] / sums["count"]
    return mean, all_sums({"squares": (values - mean).square().sum().item()})["squares"] / sums["count"]
