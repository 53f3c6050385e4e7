"""Moving tensors to pinned host memory and back, without changing their identity."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import is_dataclass
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from rlhf.dist.deepspeed_compat import padded_shard

_MAX_DEPTH = 5  # optimizer -> inner optimizer -> state -> parameter -> moment
_SMALLEST_PIECE = 1 << 20


class Offloader:
    """Works on storages, so DeepSpeed's flat buffers and all views into them come back still joined.

    Host buffers are allocated on first use and then reused. On a GPU the copies run on a stream of their own.
    """

    def __init__(self) -> None:
        self._spare: dict[int, list[list[Tensor]]] = defaultdict(list)

    @contextmanager
    def offloaded(self, tensors: Iterable[Tensor], keep: Iterable[Tensor] = (), overlap: bool = False) -> Iterator[None]:
        """Release the memory of `tensors`, but for those that share a storage with one in `keep`.

        With `overlap` the host goes on while they come back. Only work on the current stream then waits for them.
        """
        kept = {tensor.untyped_storage().data_ptr() for tensor in keep}
        views: dict[int, dict[int, Tensor]] = defaultdict(dict)
        for tensor in tensors:
            address = tensor.untyped_storage().data_ptr()
            already_on_host = tensor.is_cpu and torch.cuda.is_available()
            if tensor.numel() and address and address not in kept and not already_on_host:
                views[address][id(tensor)] = tensor
        away = [self._away(list(sharing.values())) for sharing in views.values()]
        with _side_stream(host_waits=True):
            for one in away:
                one.copy_out()
        try:
            for one in away:
                one.release()
            torch.cuda.empty_cache()  # vLLM allocates outside torch's cache
            yield
        finally:
            for one in away:  # on the main stream, whose allocations these are
                one.allocate()
            with _side_stream(host_waits=not overlap):
                for one in away:
                    one.copy_back()
                    self._spare[one.size].append(one.host)

    def _away(self, views: list[Tensor]) -> "_OffloadedStorage":
        size = views[0].untyped_storage().nbytes()
        return _OffloadedStorage(views, self._spare[size].pop() if self._spare[size] else _host_buffer(size, views[0].is_cuda))

    @contextmanager
    def model_offloaded(self, model: nn.Module, keep: nn.Module | None = None) -> Iterator[None]:
        """Whatever `model` shares with `keep` stays."""
        keep = nn.Module() if keep is None else keep
        with ExitStack() as stack:
            stack.enter_context(self.offloaded(weight_tensors(model), weight_tensors(keep)))
            for module in set(model.modules()) - set(keep.modules()):
                stack.enter_context(module.register_forward_pre_hook(_refuse, prepend=True))
                stack.enter_context(module.register_state_dict_pre_hook(_refuse))
            yield


class _OffloadedStorage:
    """One storage, its views, and its copy on the host."""

    def __init__(self, views: list[Tensor], host: list[Tensor]) -> None:
        self._views, self._originals = views, [view.data for view in views]
        self._storage = views[0].untyped_storage()
        self._released = False
        self.host, self.size = host, self._storage.nbytes()

    def copy_out(self) -> None:
        for host, piece in self._pairs():
            host.copy_(piece, non_blocking=True)

    def release(self) -> None:
        for view in self._views:
            view.data = view.new_empty(0)  # reading a released storage would crash the process
        if self._storage.resizable():  # a memory-mapped checkpoint is not
            self._storage.resize_(0)
            self._released = True

    def allocate(self) -> None:
        if self._released:
            self._storage.resize_(self.size)
        for view, original in zip(self._views, self._originals, strict=True):
            view.data = original

    def copy_back(self) -> None:
        for host, piece in self._pairs() if self._released else ():
            piece.copy_(host, non_blocking=True)

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        as_bytes = torch.empty(0, dtype=torch.uint8, device=self._storage.device).set_(self._storage)
        return zip(self.host, as_bytes.split([len(piece) for piece in self.host]), strict=True)


def _host_buffer(size: int, pinned: bool) -> list[Tensor]:
    """In powers of two, since torch rounds a pinned allocation up to one and could so double the host's share."""
    sizes = [1 << bit for bit in range(size.bit_length()) if size >> bit & 1 and 1 << bit >= _SMALLEST_PIECE]
    return [torch.empty(n, dtype=torch.uint8, pin_memory=pinned) for n in (*sizes, size - sum(sizes)) if n]


@contextmanager
def _side_stream(host_waits: bool) -> Iterator[None]:
    if not torch.cuda.is_available():
        yield
        return
    stream = _copy_stream(torch.cuda.current_device())
    if host_waits:
        torch.cuda.synchronize()  # DeepSpeed has streams of its own, which may still be writing
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)
    if host_waits:
        stream.synchronize()


@cache
def _copy_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def weight_tensors(model: nn.Module) -> list[Tensor]:
    shards = [shard for shard in map(padded_shard, model.parameters()) if shard is not None]
    return [*model.parameters(), *model.buffers(), *shards]


def optimizer_tensors(item: Any, depth: int = _MAX_DEPTH) -> Iterator[Tensor]:
    """Every tensor that a torch or DeepSpeed optimizer holds, with its gradient. Each ZeRO stage names them anew."""
    if isinstance(item, Tensor):
        yield item
        if item.is_leaf and item.grad is not None:
            yield item.grad
        return
    if depth == 0:
        return
    if isinstance(item, torch.optim.Optimizer) or hasattr(item, "optimizer") or is_dataclass(item):  # as buckets are
        item = getattr(item, "__dict__", ())
    if isinstance(item, dict | list | tuple):
        for inner in item.values() if isinstance(item, dict) else item:
            yield from optimizer_tensors(inner, depth - 1)


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError(
        "This model's weights are offloaded to host memory. Use it outside infer_guard, pass offload_model=False, "
        "or bring the weights back with InferEvalModel(trainer).enable()."
    )
