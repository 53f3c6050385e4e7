"""Finding NaN and infinity in weights, which would otherwise come out as fluent-looking nonsense."""

from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

from rlhf.distributed import groups
from rlhf.distributed.deepspeed_compat import own_shard
from rlhf.distributed.ranks import Ranks
from rlhf.errors import UserError
from rlhf.models.quantize import is_quantized
from rlhf.types import Model

NOT_FINITE_OUTPUT = (
    "The model's output is not finite: its weights hold NaN or infinity, or its activations overflow. "
    "In training, lower train.lr. In float16, try model.dtype=bfloat16."
)
_CHECKED_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def first_not_finite(named: Iterable[tuple[str, Tensor]]) -> str | None:
    """The name of the first tensor whose shard on this rank holds NaN or infinity, if any does.

    It copies no tensor, and waits for the device only once if all are finite.
    """
    extremes = {}
    for name, tensor in named:
        shard = own_shard(tensor)
        if shard.numel() and shard.dtype in _CHECKED_DTYPES and not shard.is_meta and not is_quantized(tensor):
            extremes[name] = torch.stack(shard.aminmax()).float()
    if not extremes or torch.cat([pair.to(groups.device()) for pair in extremes.values()]).isfinite().all():
        return None
    return next(name for name, pair in extremes.items() if not pair.isfinite().all())


def check_loaded_across_ranks(model: Model, key: str, path: str, ranks: Ranks) -> None:
    if name := ranks.all_reduce_first(first_not_finite(model.named_parameters())):
        raise _refusal(key, path, name)


def check_files(key: str, path: str, revision: str | None = None) -> None:
    """Checks the files of a model that an engine has read by itself.

    Scalars are left out, since a limit may be infinite.
    """
    folder = Path(str(cached_file(path, "config.json", revision=revision))).parent
    for file in sorted(folder.glob("model*.safetensors")):
        with safe_open(file, "pt") as saved:
            tensors = ((name, saved.get_tensor(name)) for name in saved.offset_keys())
            if name := first_not_finite((name, tensor) for name, tensor in tensors if tensor.ndim):
                raise _refusal(key, path, name)


def _refusal(key: str, path: str, name: str) -> UserError:
    return UserError(f"{key}: the weights of '{path}' are not finite: {name} holds NaN or infinity.")
