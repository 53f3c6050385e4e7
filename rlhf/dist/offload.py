"""Moving tensors to pinned host memory and back, without changing their identity."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

_MAX_DEPTH = 5  # optimizer -> inner optimizer -> state -> parameter -> moment


class Offloader:
    """Works on storages, so DeepSpeed's flat buffers and all views into them come back still joined.

    Host buffers are allocated on first use and then reused.
    """

    def __init__(self) -> None:
        self._spare: dict[int, list[Tensor]] = defaultdict(list)

    @contextmanager
    def offloaded(self, tensors: Iterable[Tensor], keep: Iterable[Tensor] = ()) -> Iterator[None]:
        """Release the memory of `tensors`, but for those that share a storage with one in `keep`."""
        kept = {tensor.untyped_storage().data_ptr() for tensor in keep}
        views: dict[int, dict[int, Tensor]] = defaultdict(dict)
        for tensor in tensors:
            address = tensor.untyped_storage().data_ptr()
            already_on_host = tensor.is_cpu and torch.cuda.is_available()
            if tensor.numel() and address and address not in kept and not already_on_host:
                views[address][id(tensor)] = tensor
        with ExitStack() as stack:
            stack.callback(_synchronize)
            for sharing in views.values():
                stack.enter_context(self._storage_offloaded(list(sharing.values())))
            _synchronize()
            torch.cuda.empty_cache()  # vLLM allocates outside torch's cache
            yield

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

    @contextmanager
    def _storage_offloaded(self, views: list[Tensor]) -> Iterator[None]:
        storage = views[0].untyped_storage()
        size, on_gpu = storage.nbytes(), views[0].is_cuda
        spare = self._spare[size]
        host = spare.pop() if spare else torch.empty(size, dtype=torch.uint8, pin_memory=on_gpu)
        host.copy_(_as_bytes(storage), non_blocking=on_gpu)
        originals = [view.data for view in views]
        for view in views:
            view.data = view.new_empty(0)  # reading a released storage would crash the process
        if storage.resizable():  # a memory-mapped checkpoint is not
            storage.resize_(0)
        try:
            yield
        finally:
            if storage.nbytes() != size:
                storage.resize_(size)
                _as_bytes(storage).copy_(host, non_blocking=on_gpu)
            for view, original in zip(views, originals, strict=True):
                view.data = original
            spare.append(host)


def weight_tensors(model: nn.Module) -> list[Tensor]:
    shards = [p.ds_tensor for p in model.parameters() if hasattr(p, "ds_tensor")]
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
    if isinstance(item, torch.optim.Optimizer) or hasattr(item, "optimizer"):
        item = vars(item)
    if isinstance(item, dict | list | tuple):
        for inner in item.values() if isinstance(item, dict) else item:
            yield from optimizer_tensors(inner, depth - 1)


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError(
        "This model's weights are offloaded to host memory. Use it outside infer_guard, pass offload_model=False, "
        "or bring the weights back with InferEvalModel(trainer).enable()."
    )
