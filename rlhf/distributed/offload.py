"""Moving tensors to pinned host memory and back, without changing their identity."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import is_dataclass
from functools import cache
from typing import NoReturn

import torch
from torch import Tensor, nn

from rlhf.distributed.deepspeed_compat import padded_shard

_MAX_DEPTH = 5  # optimizer -> inner optimizer -> state -> parameter -> moment
_MIN_PIECE_BYTES = 1 << 20


class Offloader:
    """Works on storages, so DeepSpeed's flat buffers and all views into them come back still joined.

    Host buffers are allocated on first use and then reused. On a GPU the copies run on a separate stream.
    """

    def __init__(self) -> None:
        self._spare: dict[int, list[list[Tensor]]] = defaultdict(list)  # unused host buffers, by their size in bytes

    @contextmanager
    def offloaded(
        self, tensors: Iterable[Tensor], keep: Iterable[Tensor] = (), overlap: bool = False
    ) -> Iterator[None]:
        """Release the memory of `tensors` in the block, except those that share a storage with a tensor in `keep`.

        With `overlap`, the host does not wait for the copies back. Only work on the current stream then waits for them.
        """
        kept = {tensor.untyped_storage().data_ptr() for tensor in keep}
        views: dict[int, dict[int, Tensor]] = defaultdict(dict)
        for tensor in tensors:
            address = tensor.untyped_storage().data_ptr()
            already_on_host = tensor.is_cpu and torch.cuda.is_available()
            if tensor.numel() and address and address not in kept and not already_on_host:
                views[address][id(tensor)] = tensor
        storages = [self._with_host_buffer(list(sharing.values())) for sharing in views.values()]
        with _side_stream(host_waits=True):
            for storage in storages:
                storage.copy_out()
        try:
            for storage in storages:
                storage.release()
            torch.cuda.empty_cache()  # vLLM allocates outside torch's cache
            yield
        finally:
            for storage in storages:  # on the main stream, since torch ties an allocation to the stream that made it
                storage.allocate()
            with _side_stream(host_waits=not overlap):
                for storage in storages:
                    storage.copy_back()
                    self._spare[storage.size].append(storage.host)

    def _with_host_buffer(self, views: list[Tensor]) -> "_OffloadedStorage":
        size = views[0].untyped_storage().nbytes()
        spare = self._spare[size]
        host = spare.pop() if spare else _host_buffer(size, pinned=views[0].is_cuda)
        return _OffloadedStorage(views, host)

    @contextmanager
    def model_offloaded(self, model: nn.Module, keep: nn.Module | None = None) -> Iterator[None]:
        """Whatever `model` shares with `keep` stays on the device. Running or saving the rest raises an error."""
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
        if self._storage.resizable():  # a memory-mapped checkpoint cannot be resized
            self._storage.resize_(0)
            self._released = True

    def allocate(self) -> None:
        if self._released:
            self._storage.resize_(self.size)
        for view, original in zip(self._views, self._originals, strict=True):
            view.data = original

    def copy_back(self) -> None:
        if not self._released:
            return
        for host, piece in self._pairs():
            piece.copy_(host, non_blocking=True)

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each piece of the host buffer, with the bytes of the storage that it mirrors."""
        as_bytes = torch.empty(0, dtype=torch.uint8, device=self._storage.device).set_(self._storage)
        return zip(self.host, as_bytes.split([len(piece) for piece in self.host]), strict=True)


def _host_buffer(size: int, pinned: bool) -> list[Tensor]:
    """`size` bytes, in pieces that are powers of two, and a small remainder.

    torch rounds a pinned allocation up to a power of two, so a single piece could take twice the memory.
    """
    powers = [1 << bit for bit in range(size.bit_length())]
    sizes = [power for power in powers if size & power and power >= _MIN_PIECE_BYTES]
    if remainder := size - sum(sizes):
        sizes.append(remainder)
    return [torch.empty(piece, dtype=torch.uint8, pin_memory=pinned) for piece in sizes]


@contextmanager
def _side_stream(host_waits: bool) -> Iterator[None]:
    """Runs the block on the copy stream, after the work queued on the current stream and before any later work."""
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


def optimizer_tensors(item: object, depth: int = _MAX_DEPTH) -> Iterator[Tensor]:
    """Every tensor that a torch or DeepSpeed optimizer holds, with its gradient.

    They are searched for, since each ZeRO stage keeps them under other names. DeepSpeed's buckets are dataclasses.
    """
    if isinstance(item, Tensor):
        yield item
        if item.is_leaf and item.grad is not None:
            yield item.grad
        return
    if depth == 0:
        return
    if isinstance(item, torch.optim.Optimizer) or hasattr(item, "optimizer") or is_dataclass(item):
        item = getattr(item, "__dict__", ())
    if isinstance(item, dict):
        item = list(item.values())
    if isinstance(item, list | tuple):
        for inner in item:
            yield from optimizer_tensors(inner, depth - 1)


def _refuse(*_: object) -> NoReturn:
    raise RuntimeError(
        "This model's weights are offloaded to host memory. Use it outside infer_guard, pass offload_model=False, "
        "or bring the weights back with InferEvalModel(trainer).enable()."
    )
