"""The one rule for special tokens, from the prompt to the export. docs/data.md states it."""

import copy
from collections.abc import Collection, Sequence

from rlhf.types import Architecture, Model, Tokenizer

_MARK = "X7MARK7X"  # which no template escapes or trims


def added_ids(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before any text, and those that it puts after."""
    bare, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    start = next((index for index in range(len(whole)) if whole[index : index + len(bare)] == bare), 0)
    return whole[:start], whole[start + len(bare) :]


def with_start(ids: list[int], start: list[int]) -> list[int]:
    """Puts the start tokens before `ids`, unless `ids` already begins with them."""
    return ids if ids[: len(start)] == start else start + ids


def eos_ids(model: Model, tokenizer: Tokenizer) -> tuple[int, ...]:
    """The tokens that end a response: those that are listed, and the one with which the chat template ends a reply."""
    return tuple(sorted({*listed_ends(model, tokenizer), *_end_of_turn(tokenizer)}))


def _end_of_turn(tokenizer: Tokenizer) -> list[int]:
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
    try:
        _, mark, ending = tokenizer.apply_chat_template(chat, tokenize=False).rpartition(_MARK)
    except Exception:  # it has no template, or one that refuses this chat
        return []
    first = tokenizer.encode(ending.lstrip(), add_special_tokens=False)[:1] if mark else []
    added = tokenizer.added_tokens_decoder
    return [token for token in first if token in added and added[token].special and token != tokenizer.unk_token_id]


def also_end_at(model: Model, ids: Collection[int]) -> None:
    """Adds end tokens to a model's generation config, which is saved with it."""
    listed = model.generation_config.eos_token_id
    ends = {listed} if isinstance(listed, int) else set(listed or ())
    if not ends.issuperset(ids):
        model.generation_config.eos_token_id = sorted({*ends, *ids})


def listed_ends(model: Model, tokenizer: Tokenizer) -> tuple[int, ...]:
    """The tokenizer's end token, and those in the model's generation config."""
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
