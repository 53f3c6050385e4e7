"""The only file that touches torch's private names. tests/test_compat.py names any that an upgrade has removed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from importlib import import_module
from typing import cast

import torch
import torch.distributed as td
from torch import Tensor, nn
from torch.distributed import Store, distributed_c10d

# Unlike the public function, these give and take the log-sum-exp, by which two parts of one attention are mixed.
cpu_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def set_every_group_timeout(timeout: timedelta) -> None:
    """A new group does not inherit the world's timeout, and DeepSpeed and vLLM make theirs with torch's defaults."""
    distributed_c10d.default_pg_timeout = distributed_c10d.default_pg_nccl_timeout = timeout
    for group in list(distributed_c10d._world.pg_map):
        distributed_c10d._set_pg_timeout(timeout, group)


def gloo_timeout(group: td.ProcessGroup | None) -> timedelta:
    """The timeout of a group's collectives. A send or a receive must be given it, or keeps the group's first one."""
    backend = (group or distributed_c10d._get_default_group())._get_backend(torch.device("cpu"))
    return cast(td.ProcessGroupGloo, backend).options._timeout


def default_store() -> Store:
    """The store through which the ranks of the default group met."""
    return distributed_c10d._get_default_store()


def standalone_group(
    store: Store, rank: int, size: int, timeout: timedelta, device_type: str = "cpu"
) -> td.ProcessGroup:
    """A group that torch does not register, so that it outlives the default group. Use its own methods on it."""
    if device_type == "cuda":
        options = td.ProcessGroupNCCL.Options()
        options._timeout = timeout
        return cast(td.ProcessGroup, td.ProcessGroupNCCL(store, rank, size, options))
    return cast(td.ProcessGroup, td.ProcessGroupGloo(store, rank, size, timeout))


def request_amx() -> None:
    """Linux kills a process that uses Intel's matrix instructions before it has asked for them."""
    torch.cpu._init_amx()


def own_saved_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that a module saves, without those of its children."""
    buffers = {
        name: buffer for name, buffer in module._buffers.items() if name not in module._non_persistent_buffers_set
    }
    tensors = dict(module._parameters.items()) | buffers
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


@contextmanager
def forward_hooks_silenced(module: nn.Module, is_silenced: Callable[[object], bool]) -> Iterator[None]:
    """Silences the module's forward hooks and pre-hooks that `is_silenced` picks, for the length of the block."""
    with ExitStack() as undo:
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in hooks.items():
                if is_silenced(hook):
                    undo.callback(hooks.__setitem__, key, hook)
                    hooks[key] = lambda *_: None
        yield


@contextmanager
def compiler_settings(recompile_limit: int) -> Iterator[None]:
    """torch.compile's settings for a training pass. They hold for the calling thread alone."""
    with (
        # It would assume that sizes which are equal in the first pass stay equal, and compile again when they differ.
        import_module("torch.fx.experimental._config").patch(use_duck_shape=False),
        import_module("torch._dynamo.config").patch(recompile_limit=recompile_limit),
    ):
        yield
