"""Process groups, and collectives over whichever one is bound."""

import os
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as td
from torch import Tensor

from rlhf.errors import UserError
from rlhf.launcher import die_with_launcher

T = TypeVar("T")
_bound: ContextVar[td.ProcessGroup | None] = ContextVar("bound_group", default=None)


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


def initialize() -> None:
    """Join torchrun's processes, or form a world of one."""
    die_with_launcher()
    if sys.platform == "linux" and world_size() == local_world_size():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    if td.is_initialized():
        return
    backend = "gloo"
    if device().type == "cuda":
        torch.cuda.set_device(device())
        backend = "nccl"
    if world_size() > 1:
        td.init_process_group(backend)
    else:
        td.init_process_group(backend, store=td.HashStore(), rank=0, world_size=1)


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


def tensor_parallel_group(size: int) -> td.ProcessGroup | None:
    """This rank's group of `size` consecutive ranks, as vLLM forms them. None is the world."""
    check_tensor_parallel(size)
    return None if size == world_size() else td.new_subgroups(size)[0]


@contextmanager
def bind(group: td.ProcessGroup | None) -> Iterator[None]:
    outer = _bound.get()
    _bound.set(group)
    try:
        yield
    finally:
        _bound.set(outer)  # not `reset`: a notebook may run enable and disable in different contexts


def bound_group() -> Any:
    return _bound.get() or td.group.WORLD


def bound_rank() -> int:
    return td.get_rank(_bound.get()) if td.is_initialized() else 0


def _bound_size() -> int:
    return td.get_world_size(_bound.get()) if td.is_initialized() else 1


def all_reduce(tensor: Tensor, op: Any = td.ReduceOp.SUM) -> Tensor:
    """Reduce `tensor` in place over the bound group, and return it."""
    if _bound_size() > 1:
        td.all_reduce(tensor, op, group=_bound.get())
    return tensor


def broadcast(tensor: Tensor, src: int = 0) -> Tensor:
    """Overwrite `tensor` with that of rank `src`, counted within the bound group, and return it."""
    if _bound_size() > 1:
        td.broadcast(tensor, group=_bound.get(), group_src=src)
    return tensor


def all_gather(item: T) -> list[T]:
    """Every rank's `item`, in rank order."""
    items = [item] * _bound_size()
    if len(items) > 1:
        td.all_gather_object(items, item, group=_bound.get())
    return items


def of_first_rank(item: T) -> T:
    return all_gather(item)[0]


def first_of_any(item: T | None) -> T | None:
    """The `item` of the lowest rank that has one, such as a fault."""
    return next(filter(None, all_gather(item)), None)


def barrier() -> None:
    all_gather(None)


def exchange(outgoing: Sequence[T]) -> list[T]:
    """Send item r to rank r of the world. Returns what each rank sent here."""
    if world_size() == 1:
        return list(outgoing)
    parts = [pickle.dumps(item) for item in outgoing]
    sizes = [len(part) for part in parts]
    incoming_sizes = [theirs[rank()] for theirs in all_gather(sizes)]
    incoming = torch.empty(sum(incoming_sizes), dtype=torch.uint8, device=device())
    sent = torch.frombuffer(bytearray(b"".join(parts)), dtype=torch.uint8).to(device())
    td.all_to_all_single(incoming, sent, incoming_sizes, sizes)
    return [pickle.loads(part.numpy().tobytes()) for part in incoming.cpu().split(incoming_sizes)]


def all_lists(items: list[T]) -> list[T]:
    return [item for part in all_gather(items) for item in part]


def all_cat(parts: Iterable[Tensor | None]) -> Tensor:
    """Every rank's host vectors, end to end."""
    return torch.cat(all_gather(torch.cat([torch.empty(0), *(part for part in parts if part is not None)])))


def all_sums(numbers: Mapping[str, float]) -> dict[str, float]:
    """Sums by name. A rank may lack a name."""
    sums: dict[str, float] = {}
    for part in all_gather(dict(numbers)):
        for name, number in part.items():
            sums[name] = sums.get(name, 0.0) + number
    return sums
