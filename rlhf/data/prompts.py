"""Prompts as token ids, and the order in which a run takes them."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError

from rlhf.config.schema import DataConfig
from rlhf.console import warn
from rlhf.data.columns import Row
from rlhf.errors import UserError, first_line
from rlhf.seeds import permutation
from rlhf.types import Messages, Prompt


def encode(
    tokenizer: Any, content: str | Messages, place: str, template_kwargs: Mapping[str, Any] | None = None
) -> tuple[str, list[int]]:
    """The text that the model sees, and its ids. A final assistant message is continued, not answered."""
    if isinstance(content, str):
        has_bos = bool(tokenizer.bos_token) and content.startswith(tokenizer.bos_token)
        text, ids = content, tokenizer.encode(content, add_special_tokens=not has_bos)
    else:
        text = _render(tokenizer, content, place, template_kwargs or {})
        ids = tokenizer.encode(text, add_special_tokens=False)  # the template adds its own
    if not ids:
        raise UserError(f"{place}: the prompt is empty.")
    return text, ids


def _render(tokenizer: Any, messages: Messages, place: str, template_kwargs: Mapping[str, Any]) -> str:
    if not tokenizer.chat_template:
        raise UserError(
            f"{place}: the prompt is a chat, but the tokenizer has no template. Set data.chat_template, "
            "or use string prompts without data.chat."
        )
    prefill = messages[-1]["role"] == "assistant"
    options = {"tokenize": False, "add_generation_prompt": not prefill, "continue_final_message": prefill}

    def rendered(chat: Messages) -> str:
        try:
            return tokenizer.apply_chat_template(chat, **options, **template_kwargs)
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(f"{place}: the chat template refuses this prompt: {first_line(error)}") from None

    text = rendered(messages)
    for index, message in enumerate(messages):
        # A template may rewrite a message, and may strip earlier assistant turns on purpose.
        is_absent = message["role"] != "assistant" and str(message.get("content")).strip() not in text
        if is_absent and rendered([*messages[:index], message | {"content": "?"}, *messages[index + 1 :]]) == text:
            raise UserError(
                f"{place}: the chat template drops the '{message['role']}' message. Set data.chat_template."
            )
    return text


def fitted_prompt(row: Row, tokenizer: Any, config: DataConfig, limit: int) -> tuple[Prompt | None, bool]:
    """The prompt, unless `data.overlong` drops it, and whether it was over the limit."""
    text, ids = encode(tokenizer, row.content, row.place, config.chat_template_kwargs)
    if is_overlong := len(ids) > limit:
        if config.overlong == "error":
            raise UserError(f"{row.place}: the prompt has {len(ids)} tokens; data.max_prompt_tokens allows {limit}.")
        if config.overlong == "drop":
            return None, True
        bos = ids[:1] if ids[0] == tokenizer.bos_token_id and limit > 1 else []
        ids = bos + ids[len(bos) - limit :]
        text = tokenizer.decode(ids)
    return Prompt(row.place, row.content, text, ids, row.columns, row.answer, row.source), is_overlong


def build_prompts(rows: Sequence[Row], tokenizer: Any, config: DataConfig, limit: int, name: str) -> list[Prompt]:
    fitted = [fitted_prompt(row, tokenizer, config, limit) for row in rows]
    prompts, overlong = [prompt for prompt, _ in fitted if prompt], sum(is_overlong for _, is_overlong in fitted)
    if not prompts:
        raise UserError(f"Every prompt of {name} is over {limit} tokens. See data.max_prompt_tokens and data.overlong.")
    if overlong:
        fate = "dropped" if config.overlong == "drop" else "truncated"
        warn(f"{fate} {overlong} of {len(rows)} prompts of {name} for being over {limit} tokens (data.overlong).")
    return prompts


def prompts_for_step(prompts: Sequence[Prompt], step: int, count: int, seed: int | None) -> list[Prompt]:
    """A function of the step alone, so the run keeps no position. With no seed, the order is the file's."""
    chosen = []
    for position in range((step - 1) * count, step * count):
        epoch, index = divmod(position, len(prompts))
        chosen.append(prompts[index if seed is None else _order(len(prompts), seed, epoch)[index]])
    return chosen


@lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> list[int]:
    return permutation(size, seed, "data", epoch)
