"""Making vLLM share a process with a trainer: its start, its sleep and its end."""

import gc
import shutil
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from rlhf.dist import groups
from rlhf.dist.rng import preserved_rng
from rlhf.infer import vllm_cpu
from rlhf.infer.vllm_options import import_vllm
from rlhf.seeds import digest


def start_llm(arguments: dict[str, Any]) -> Any:
    """If the start fails, whatever was built by then is shut down."""
    vllm = import_vllm()
    from vllm.v1.engine.core_client import InprocClient
    from vllm.v1.executor.abstract import Executor

    shared_memory = vllm_cpu.own_shared_memory() if groups.device().type == "cpu" else nullcontext()
    with _instances_of(Executor) as executors, _instances_of(InprocClient) as clients:
        try:
            with preserved_rng(), _preserved_threads(), groups.launcher_environment(), shared_memory:
                llm = vllm.LLM(**arguments)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # their variables hold the weights and the cache
            for executor in executors:
                with suppress(Exception):  # it may lack the parts that it would shut down
                    executor.shutdown()
            raise
        finally:
            for client in clients:
                if hasattr(client, "_finalizer"):
                    client._finalizer.detach()  # it would destroy the trainer's process group
            gc.unfreeze()  # vLLM exempts everything alive from collection, the user's objects included
    llm.collective_rpc(allow_sleep_on_a_shared_gpu)
    return llm


def shut_down(llm: Any) -> None:
    if llm.llm_engine.is_sleeping():  # its allocator would unmap the sleeping pages a second time
        torch.cuda.empty_cache()
        llm.wake_up()
    llm.llm_engine.model_executor.shutdown()


def allow_sleep_on_a_shared_gpu(worker: Any) -> None:
    """Once asleep, vLLM asserts that the whole GPU has no less free memory than before.

    That fails whenever another process on the GPU allocates more in that moment than the engine gave back.
    """
    sleep = worker.sleep

    def sleep_without_the_assertion(*args: Any, **kwargs: Any) -> None:
        try:
            sleep(*args, **kwargs)
        except AssertionError as error:
            if "Memory usage increased after sleeping" not in str(error):
                raise

    worker.sleep = sleep_without_the_assertion


@contextmanager
def quick_garbage_collection() -> Iterator[None]:
    """vLLM collects all garbage at each sleep and wake, which takes seconds beside the trainer's libraries."""
    gc.collect(1)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def lasting_folder(config_folder: Path) -> Path:
    """A copy of a model's config under a name that follows from its contents.

    The folder's name is part of the key of vLLM's compile cache, so a temporary one would compile at every start.
    """
    cache = Path(import_vllm().envs.VLLM_CACHE_ROOT, "rlhf-models")
    lasting = cache / digest(file.read_bytes() for file in sorted(config_folder.iterdir()))
    if not lasting.exists():
        partial = cache / f".{config_folder.parent.name}.partial"
        with suppress(OSError):  # another rank was quicker, or the cache cannot be written to
            shutil.copytree(config_folder, partial).rename(lasting)
        shutil.rmtree(partial, ignore_errors=True)
    return lasting if (lasting / "config.json").exists() else config_folder


@contextmanager
def _instances_of(cls: Any) -> Iterator[list[Any]]:
    """Those made in the block, including one whose constructor raised."""
    made: list[Any] = []
    construct = cls.__init__

    def recorded(self: Any, *args: Any, **kwargs: Any) -> None:
        made.append(self)
        construct(self, *args, **kwargs)

    try:
        with patch.object(cls, "__init__", recorded):
            yield made
    finally:
        made.clear()


@contextmanager
def _preserved_threads() -> Iterator[None]:
    """vLLM changes torch's thread count, and on CPU replaces the function that sets it."""
    set_num_threads, count = torch.set_num_threads, torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads = set_num_threads
        set_num_threads(count)
