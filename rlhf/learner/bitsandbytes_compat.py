"""Reading and restoring the moments of bitsandbytes' 8-bit AdamW, which are codes in blocks with a scale each.

A checkpoint holds the values in float32, so that any layout can read them, and each block's scale. Under the same
layout the two give the very codes back. A small tensor's moments are in float32 anyway.
"""

from typing import Any

import torch
from torch import Tensor

_BLOCK = 256
_CHUNK = _BLOCK << 14  # elements, which bounds the temporary tensors
_NUMBERS = {"exp_avg": 1, "exp_avg_sq": 2}  # in the names of bitsandbytes' state


def is_8bit(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer).__module__.startswith("bitsandbytes.")


def scales_of(state: dict[str, Any], moment: str) -> Tensor | None:
    return state.get(f"absmax{_NUMBERS[moment]}")


def read_moment(state: dict[str, Any], moment: str) -> Tensor:
    """Returns the moment in float32, in host memory."""
    codes, scales = state[f"state{_NUMBERS[moment]}"].cpu().view(-1), scales_of(state, moment)
    if scales is None:
        return codes
    table, values = state[f"qmap{_NUMBERS[moment]}"].cpu(), torch.empty(len(codes))
    chunks = zip(values.split(_CHUNK), codes.split(_CHUNK), scales.cpu().split(_CHUNK // _BLOCK), strict=True)
    for chunk, own_codes, own_scales in chunks:
        chunk.copy_(table[own_codes.long()] * own_scales.repeat_interleave(_BLOCK)[: len(chunk)])
    return values


def write_moment(
    optimizer: Any, master: Tensor, moment: str, values: Tensor, saved_scales: Tensor | None, updates: int
) -> None:
    """Sets the moment of `master` to the codes nearest `values`. `saved_scales` is None under another layout."""
    state = optimizer.state[master]
    if not state:
        group = optimizer.param_groups[0]  # bitsandbytes looks the tensor up there, but ZeRO-3 leaves it empty
        own, group["params"] = group["params"], [master]
        optimizer.init_state(group, master, 0, 0)
        group["params"] = own
    state["step"] = updates
    codes, scales = state[f"state{_NUMBERS[moment]}"].view(-1), scales_of(state, moment)
    if scales is None:
        codes.copy_(values)
        return
    table = state[f"qmap{_NUMBERS[moment]}"].cpu()
    for start in range(0, len(values), _CHUNK):
        chunk, rows = values[start : start + _CHUNK], slice(start // _BLOCK, (start + _CHUNK) // _BLOCK)
        blocks = torch.nn.functional.pad(chunk, (0, -len(chunk) % _BLOCK)).view(-1, _BLOCK)
        scales[rows] = own_scales = blocks.abs().amax(1) if saved_scales is None else saved_scales[rows]
        nearest = torch.bucketize((blocks / own_scales[:, None]).nan_to_num(0.0), (table[1:] + table[:-1]) / 2)
        codes[start : start + _CHUNK] = nearest.view(-1)[: len(chunk)]
