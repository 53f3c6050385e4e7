"""Making "cuda" mean this rank's GPU in the threads and processes that run users' code. It imports nothing heavy."""

import os
import sys


def select_own_gpu() -> None:
    """Selects this rank's GPU for the calling thread. A new thread starts on GPU 0, whatever its parent selected."""
    torch = sys.modules.get("torch")
    if torch and _local_rank() and torch.cuda.is_initialized():
        torch.cuda.set_device(_local_rank())


def variables_with_own_gpu_first() -> dict[str, str]:
    """Environment variables under which a child process sees this rank's GPU as GPU 0.

    The two swap numbers, and the rest keep theirs, so code that names a spare GPU still finds it.
    """
    import torch

    own, count = _local_rank(), torch.cuda.device_count()
    if not 0 < own < count:
        return {}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [str(number) for number in range(count)]
    gpus[0], gpus[own] = gpus[own], gpus[0]
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "LOCAL_RANK": "0"}


def _local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))
