"""QLoRA (Dettmers et al. 2023): a frozen base in 4 bits, through bitsandbytes."""

import copy
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from rlhf.errors import UserError
from rlhf.types import Architecture

BYTES_PER_WEIGHT = 0.516  # 4 bits, and an 8-bit scale for each 64


def nf4(dtype: torch.dtype) -> BitsAndBytesConfig:
    """The paper's settings."""
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def quantization_of(architecture: Architecture) -> dict[str, Any]:
    """How a model or a checkpoint was quantized. It is empty if it was not."""
    settings = getattr(architecture, "quantization_config", None) or {}
    return settings if isinstance(settings, dict) else settings.to_dict()


def is_4bit(architecture: Architecture) -> bool:
    """Whether bitsandbytes has quantized the model to 4 bits, which is the one kind that can be trained."""
    return bool(quantization_of(architecture).get("load_in_4bit"))


def without_quantization(architecture: Architecture) -> Architecture:
    """A copy of the config, for a model that holds the dequantized values."""
    plain = copy.deepcopy(architecture)
    vars(plain).pop("quantization_config", None)
    return plain


def refuse_other_quantization(architecture: Architecture, name: str) -> None:
    if quantization_of(architecture) and not is_4bit(architecture):
        raise UserError(
            f"{name} is quantized, but not to 4 bits by bitsandbytes, and so cannot be trained. "
            "Use the unquantized checkpoint, with model.quantize=nf4 if memory is short."
        )


def require_bitsandbytes() -> None:
    if not find_spec("bitsandbytes"):
        raise UserError("A model in 4 bits needs bitsandbytes. Install this package with its qlora extra.")


def is_quantized(weight: object) -> bool:
    return getattr(weight, "quant_state", None) is not None


def quantized_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "quant_storage")}


def prepare_quantized(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Makes any 4-bit layers keep their layout, and compute in `dtype`.

    On some CPUs, bitsandbytes would repack a layer at its first pass without gradients, and then give it none again.
    """
    for layer in quantized_layers(model).values():
        layer.support_avx512bf16_for_cpu = False
        layer.state_dict()  # which undoes a repacking
        if dtype:
            layer.compute_dtype = layer.weight.quant_state.dtype = dtype
            layer.compute_type_is_set = True


def was_conv1d(layer: nn.Module) -> bool:
    """Whether a 4-bit layer stands for one of GPT-2's, whose checkpoint has the matrix transposed."""
    return getattr(layer, "source_cls", None) is Conv1D


def dequantized(layer: Any, packed: Tensor) -> Tensor:
    """The values that a 4-bit layer multiplies by, as (outputs, inputs)."""
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(packed.view(-1, 1), layer.weight.quant_state)
