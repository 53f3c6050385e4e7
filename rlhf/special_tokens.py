"""The one rule for special tokens, from the prompt to the export. docs/data.md states it."""

import copy
from collections.abc import Sequence
from typing import Any

from rlhf.types import Model, Tokenizer


def added_ids(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before any text, and those that it puts after."""
    bare, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    start = next((index for index in range(len(whole)) if whole[index : index + len(bare)] == bare), 0)
    return whole[:start], whole[start + len(bare) :]


def with_start(ids: list[int], start: list[int]) -> list[int]:
    """A text that begins with the start token does not get a second one."""
    return ids if ids[: len(start)] == start else start + ids


def eos_ids(model: Model, tokenizer: Tokenizer) -> tuple[int, ...]:
    """A response ends at the tokenizer's end token, and at each that the generation config lists."""
    listed = getattr(model.generation_config, "eos_token_id", None)
    ids = {*(listed if isinstance(listed, list | tuple) else [listed]), tokenizer.eos_token_id}
    return tuple(sorted(token for token in ids if token is not None and token >= 0))


def visible_ids(tokenizer: Tokenizer, ids: Sequence[int]) -> list[int]:
    """What a reward reads. Special tokens that carry meaning, such as <think>, stay."""
    hidden = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
    return [token for token in ids if token not in hidden]


def for_export(tokenizer: Tokenizer) -> Any:
    """One that encodes a prompt as training did, with nothing after it."""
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
