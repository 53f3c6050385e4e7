"""Process groups: this process's place in the job, and the sets of ranks that the other parts are given."""

import atexit
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as td

from rlhf.config.schema import ClusterConfig
from rlhf.distributed.network import choose_interface
from rlhf.distributed.ranks import ALONE, Ranks
from rlhf.errors import UserError
from rlhf.utils.launcher import die_with_launcher
from rlhf.utils.torch_compat import set_every_group_timeout

_SECONDS_FOR_GLOO_AT_EXIT = 0.2
# The world's gloo group for messages, keyed by torch's default group, which a user may destroy and make again.
_world_messages: dict[td.ProcessGroup | None, td.ProcessGroup] = {}


@dataclass
class _Process:
    job_rank: int | None = None  # set once the default group is only one side of the job
    libraries_have_joined: bool = False


_process = _Process()


def device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))


def rank() -> int:
    return td.get_rank() if td.is_initialized() else int(os.environ.get("RANK", "0"))


def job_rank() -> int:
    """The rank that the launcher gave this process. It differs from `rank` on a rank that only generates."""
    return rank() if _process.job_rank is None else _process.job_rank


def world_size() -> int:
    return td.get_world_size() if td.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def initialize(cluster: ClusterConfig | None = None, store: td.Store | None = None) -> Ranks:
    """Join torchrun's processes, or form a world of one. Without `cluster`, groups that exist keep their timeouts."""
    die_with_launcher()
    if _process.job_rank is None:
        choose_interface(on_one_machine=world_size() == local_world_size())
    if not td.is_initialized():
        _form_world(store)
        cluster = cluster or ClusterConfig()
    if world_size() > 1 and td.group.WORLD not in _world_messages:
        timeout = timedelta(seconds=(cluster or ClusterConfig()).timeout)
        _world_messages[td.group.WORLD] = td.new_group(backend="gloo", timeout=timeout)
        # A thread of gloo's needs Python's lock to free the last collective's tensors. If Python has begun to exit by
        # then, the process aborts.
        atexit.register(time.sleep, _SECONDS_FOR_GLOO_AT_EXIT)
    if cluster:
        set_every_group_timeout(timedelta(seconds=cluster.timeout))
    return world()


def world() -> Ranks:
    """Returns the job's ranks, or with dedicated ranks, those of this role.

    Before `initialize`, it is this process alone.
    """
    if not td.is_initialized():
        return ALONE
    return Ranks(rank(), world_size(), message_group=_world_messages.get(td.group.WORLD))


def replace_world(store: td.Store, new_rank: int, size: int) -> None:
    """Leaves torch's default group, and every group made from it, for one of some of the ranks."""
    _process.job_rank = rank()
    td.destroy_process_group()
    td.init_process_group(_backend(), store=store, rank=new_rank, world_size=size)


def libraries_have_joined() -> bool:
    """Whether DeepSpeed or vLLM has started here. Each keeps the groups that it then found, in its globals."""
    return _process.libraries_have_joined


def _backend() -> str:
    return "nccl" if device().type == "cuda" else "gloo"


def _form_world(store: td.Store | None) -> None:
    """Uses torch's default timeout, so that a rank which never arrives is not awaited for all of cluster.timeout."""
    backend = _backend()
    if device().type == "cuda":
        torch.cuda.set_device(device())
    if world_size() > 1 and store is None:
        td.init_process_group(backend)
    else:
        td.init_process_group(backend, store=store or td.HashStore(), rank=rank(), world_size=world_size())


@contextmanager
def launcher_environment() -> Iterator[None]:
    """Sets torchrun's variables for the length of the block, since vLLM and DeepSpeed read them as they start.

    Left set, they would make child processes believe that they are ranks. LOCAL_WORLD_SIZE and LD_PRELOAD are restored
    too, since vLLM overwrites them.
    """
    _process.libraries_have_joined = True
    ours = {"RANK": str(rank()), "WORLD_SIZE": str(world_size())}
    before = {name: os.environ.get(name) for name in (*ours, "LOCAL_RANK", "LOCAL_WORLD_SIZE", "LD_PRELOAD")}
    os.environ.update(ours)
    os.environ.setdefault("LOCAL_RANK", str(device().index or 0))
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def check_tensor_parallel(size: int, rank_count: int) -> None:
    if rank_count % size:
        raise UserError(f"rollout.tensor_parallel={size} must divide the number of processes, {rank_count}.")


def split_into_replicas(ranks: Ranks, size: int) -> Ranks:
    """Returns this rank's replica: `size` consecutive ranks that share an engine, as in vLLM.

    All of `ranks` must call this.
    """
    check_tensor_parallel(size, ranks.size)
    return consecutive_ranks(ranks, size)


def consecutive_ranks(ranks: Ranks, size: int) -> Ranks:
    """Splits `ranks` into runs of `size`, and returns this rank's. All of them must call this."""
    if size == ranks.size:
        return ranks
    return Ranks(ranks.rank % size, size, *_consecutive_groups(size, ranks.tensor_group or td.group.WORLD))


@cache
def _consecutive_groups(size: int, parent: td.ProcessGroup) -> tuple[td.ProcessGroup, td.ProcessGroup]:
    for_tensors = td.new_subgroups(size, parent)[0]
    for_messages = td.new_subgroups(size, parent, backend="gloo")[0] if size > 1 else for_tensors
    return for_tensors, for_messages
