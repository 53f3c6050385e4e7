"""Checksums of the weights that vLLM computes with, read from its own modules."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

# On CPU a matrix is packed out of sight, and can only be read by multiplying. We read every 16th input column.
COLUMN_STRIDE = 16
_CHUNK_ELEMENTS = 1 << 22
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


def checksum(tensor: Tensor) -> int:
    """Of the exact bits, weighted by position so that opposite changes do not cancel. It is 0 for all zeros."""
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    bits = tensor.detach().contiguous().view(-1).view(_INTEGERS[tensor.element_size()])
    factors = _factors(tensor.device)
    for chunk in bits.split(_CHUNK_ELEMENTS):
        total = total * 1_000_003 + (chunk * factors[: len(chunk)]).sum(dtype=torch.int32)
    return int(total)


def visible_checksum(tensor: Tensor, inputs_first: bool) -> int:
    """Of the part of a sent tensor that the engine's fingerprint is sure to cover."""
    if tensor.ndim != 2:
        return checksum(tensor)
    return checksum((tensor.T if inputs_first else tensor)[:, ::COLUMN_STRIDE].abs())  # a product loses the sign of 0


def weights_fingerprint(model: Any, dtype: torch.dtype) -> dict[str, int]:
    fingerprint = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(recurse=False):
            packed = name == "weight" and hasattr(module, "cpu_linear")
            fingerprint[plain_name(f"{path}.{name}")] = checksum(_read_packed(module, dtype) if packed else parameter)
    return fingerprint


def adapter_fingerprint(model: Any) -> dict[str, int]:
    """By the names of the unfused layers, from the one adapter slot."""
    return {name: checksum(matrix) for name, matrix in _adapter_matrices(model)}


def plain_name(name: str) -> str:
    return name.replace(".base_layer.", ".").removeprefix(".")


def _adapter_matrices(model: Any) -> Iterator[tuple[str, Tensor]]:
    for path, module in model.named_modules():
        if isinstance(getattr(module, "lora_a_stacked", None), tuple):
            parent, _, fused = path.rpartition(".")
            parts = model.packed_modules_mapping.get(fused, [fused])
            for side, stacked in (("A", module.lora_a_stacked), ("B", module.lora_b_stacked)):
                matrices = stacked if len(parts) > 1 else [torch.cat([matrix.flatten() for matrix in stacked])]
                for part, matrix in zip(parts, matrices, strict=True):
                    yield f"{parent}.{part}.lora_{side}.weight", matrix


def _read_packed(layer: Any, dtype: torch.dtype) -> Tensor:
    """A product with one-hot rows is exact in any precision, and shows what the layer really multiplies by."""
    width = (
        getattr(layer, "input_size_per_partition", None) or getattr(layer, "input_size", None) or layer.embedding_dim
    )
    columns_before = layer.tp_rank * width if width != getattr(layer, "input_size", width) else 0
    columns = torch.arange(width)[-columns_before % COLUMN_STRIDE :: COLUMN_STRIDE]
    return layer.cpu_linear(torch.nn.functional.one_hot(columns, width).to(dtype), layer.weight, None)


@cache
def _factors(device: torch.device) -> Tensor:
    index = torch.arange(1, _CHUNK_ELEMENTS + 1, dtype=torch.int32, device=device) * -1640531535
    return ((index ^ (index >> 15)) * -2048144789) | 1
