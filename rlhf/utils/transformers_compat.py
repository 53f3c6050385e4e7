"""The only file that touches transformers' private names. tests/test_compat.py names any that an upgrade removed."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from unittest.mock import patch

from torch import Tensor
from transformers import GenerationConfig, PreTrainedTokenizerFast

from rlhf.types import Architecture, Model, Tokenizer


def attention_implementation(config: Architecture) -> str:
    return config._attn_implementation


def resolved_generation_config(
    model: Model, given: GenerationConfig | None, options: Mapping[str, object]
) -> tuple[GenerationConfig, dict[str, object]]:
    """The settings that `model.generate` would use, and the options that are not generation settings."""
    return model._prepare_generation_config(given, **options)


def default_generation_settings() -> dict[str, object]:
    return GenerationConfig._get_default_generation_params()


def detach_from_model_config(generation: GenerationConfig) -> None:
    """Keeps a saved generation config's end token from being replaced by config.json's when it is loaded."""
    generation._from_model_config = False


def layer_of(name: str) -> str:
    """The numbered layer that a tensor is in, or else its module. transformers fuses and splits tensors within one."""
    match = re.match(r".*?\.\d+\.", name)
    return match[0] if match else name.rpartition(".")[0]


def as_in_checkpoint(model: Model, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """One layer's tensors, under the names and in the layout of the model's published files."""
    from transformers.core_model_loading import revert_weight_conversion

    conversions = getattr(model, "_weight_conversions", None)
    if not conversions or not getattr(model, "hf_quantizer", None):
        return revert_weight_conversion(model, tensors)
    # The tensors are dequantized, so what the quantizer did as the model loaded is not to be undone.
    quantizers = [conversion.source_patterns for conversion in model.hf_quantizer.get_weight_conversions()]
    others = [copy.copy(conversion) for conversion in conversions if conversion.source_patterns not in quantizers]
    for conversion in others:
        conversion.quantization_operation = None
    with patch.object(model, "_weight_conversions", others):
        return revert_weight_conversion(model, tensors)


@contextmanager
def loading_shards_by_layer() -> Iterator[None]:
    """Makes transformers shard a model a layer at a time.

    Under ZeRO-3, transformers would stack the experts of all layers in host memory before it shards any.
    """
    from transformers import modeling_utils

    load = modeling_utils._load_state_dict_into_zero3_model

    def load_by_layer(model: Model, mapped: dict[str, Tensor], *options: object) -> tuple[list[str], set[str]]:
        by_layer: dict[str, dict[str, Tensor]] = {}
        for name, tensor in mapped.items():
            by_layer.setdefault(layer_of(name), {})[name] = tensor
        errors, missing = zip(*(load(model, tensors, *options) for tensors in by_layer.values()), strict=True)
        return [error for of_layer in errors for error in of_layer], set.intersection(*missing)

    with patch.object(modeling_utils, "_load_state_dict_into_zero3_model", load_by_layer):
        yield


def encodes_by_its_backend_alone(tokenizer: Tokenizer) -> bool:
    """False for a pure-Python tokenizer, and for a class that changes the text first, as Code Llama's does."""
    return type(tokenizer)._encode_plus is PreTrainedTokenizerFast._encode_plus


def takes_routed_tokens(module: object) -> bool:
    """Whether this is one of transformers' stacks of experts, which are given tokens, their experts and the weights."""
    return hasattr(module, "_is_expert_parallel")
