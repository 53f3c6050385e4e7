"""The one rule for special tokens, from the prompt to the export. docs/data.md states it."""

import copy
from collections.abc import Sequence

from rlhf.types import Architecture, Model, Tokenizer


def added_ids(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before any text, and those that it puts after."""
    bare, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    start = next((index for index in range(len(whole)) if whole[index : index + len(bare)] == bare), 0)
    return whole[:start], whole[start + len(bare) :]


def with_start(ids: list[int], start: list[int]) -> list[int]:
    """Puts the start tokens before `ids`, unless `ids` already begins with them."""
    return ids if ids[: len(start)] == start else start + ids


def eos_ids(model: Model, tokenizer: Tokenizer) -> tuple[int, ...]:
    """The tokens that end a response: the tokenizer's end token, and those in the model's generation config."""
    listed = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return listed_with_eos(listed, tokenizer)


def listed_with_eos(listed: int | Sequence[int] | None, tokenizer: Tokenizer) -> tuple[int, ...]:
    ids = {*(listed if isinstance(listed, Sequence) else [listed]), tokenizer.eos_token_id}
    return tuple(sorted(token for token in ids if token is not None and token >= 0))


def stop_ids(model: Model, tokenizer: Tokenizer) -> tuple[int, ...]:
    """The tokens at which sampling stops. An image's placeholder is one, since no image could be given for it."""
    return tuple(sorted({*eos_ids(model, tokenizer), *placeholder_ids(model.config)}))


def placeholder_ids(config: Architecture) -> set[int]:
    """The tokens of the vocabulary whose embeddings a multimodal model replaces."""
    named = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    return {token for token in named if token is not None and token < config.get_text_config().vocab_size}


def visible_ids(tokenizer: Tokenizer, ids: Sequence[int]) -> list[int]:
    """The tokens that a reward reads. Special tokens that carry meaning, such as <think>, are kept."""
    hidden = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
    return [token for token in ids if token not in hidden]


def for_export(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer to save with a model. It encodes a prompt as training did, with no special token at the end."""
    start, end = added_ids(tokenizer)
    if not end or not tokenizer.is_fast:
        return tokenizer
    from tokenizers.processors import TemplateProcessing

    exported = copy.deepcopy(tokenizer)
    exported.add_eos_token = False
    exported.init_kwargs.pop("add_eos_token", None)
    names = exported.convert_ids_to_tokens(start)
    special = list(zip(names, start, strict=True))
    exported.backend_tokenizer.post_processor = TemplateProcessing([*names, "$A"], special_tokens=special)
    return exported
