"""The only file that touches transformers' private names. tests/test_compat.py names any that an upgrade removed."""

from collections.abc import Mapping

from transformers import GenerationConfig, PreTrainedTokenizerFast

from rlhf.types import Model, Tokenizer


def attention_implementation(model: Model) -> str:
    return model.config._attn_implementation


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


def encodes_by_its_backend_alone(tokenizer: Tokenizer) -> bool:
    """False for a pure-Python tokenizer, and for a class that changes the text first, as Code Llama's does."""
    return type(tokenizer)._encode_plus is PreTrainedTokenizerFast._encode_plus
