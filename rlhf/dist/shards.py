"""Whole parameters from ZeRO-3 shards. Without ZeRO-3 these do nothing."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from rlhf.dist import groups


def full_numel(tensor: Tensor) -> int:
    return getattr(tensor, "ds_numel", tensor.numel())


def full_shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def own_shard(tensor: Tensor) -> Tensor:
    """The part that this rank holds, without the padding. An unsharded tensor is returned whole."""
    shard = getattr(tensor, "ds_tensor", None)
    if shard is None:
        return tensor.detach()
    return shard.detach()[: max(full_numel(tensor) - groups.rank() * len(shard), 0)]


@contextmanager
def gathered(tensors: Iterable[Tensor], write: bool = False) -> Iterator[None]:
    """Every rank must call this with the same tensors. With `write`, rank 0's changes are kept."""
    sharded = list({id(t): t for t in tensors if hasattr(t, "ds_id")}.values())
    if not sharded:
        yield
        return
    from deepspeed.runtime.zero import GatheredParameters

    with GatheredParameters(sharded, modifier_rank=0 if write else None):
        yield


@contextmanager
def unsharded(model: nn.Module) -> Iterator[None]:
    """Gather once and silence ZeRO-3's hooks, so that ranks may run different numbers of forward passes."""
    with ExitStack() as stack:
        stack.enter_context(gathered(model.parameters()))
        for module in (module for module in model.modules() if hasattr(module, "ds_id")):
            for hooks in (module._forward_pre_hooks, module._forward_hooks):
                for key, hook in hooks.items():
                    if (getattr(hook, "__module__", None) or "").startswith("deepspeed."):
                        stack.callback(hooks.__setitem__, key, hook)
                        hooks[key] = lambda *_: None
        yield
