"""Prompts as token ids, and the order in which a run takes them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from rlhf.config.schema import DataConfig
from rlhf.data.columns import Row
from rlhf.data.text import check_characters
from rlhf.data.tokenize import encode_all
from rlhf.errors import UserError, first_line
from rlhf.seeds import permutation
from rlhf.special_tokens import added_ids, with_start
from rlhf.types import Messages, Prompt, Tokenizer

_TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, LookupError, ArithmeticError, AttributeError)
_SPARE_TOKENS = 64  # a cut through a word changes only the tokens near it
_CHARS_A_TOKEN = 16  # a first guess, on the high side


def encode(
    tokenizer: Tokenizer, content: str | Messages, place: str, template_kwargs: Mapping[str, Any] | None = None
) -> tuple[str, list[int]]:
    """The text that the model sees, and its ids. A final assistant message is continued, not answered."""
    text = render(tokenizer, content, place, template_kwargs or {})
    ids = tokenizer.encode(text, add_special_tokens=False)
    if isinstance(content, str):  # a template adds its own
        ids = with_start(ids, added_ids(tokenizer)[0])
    if not ids:
        raise UserError(f"{place}: the prompt is empty.")
    return text, ids


def text_of(row: Row, tokenizer: Tokenizer, config: DataConfig) -> str:
    tools = {"tools": row.tools} if row.tools else {}
    return render(tokenizer, row.content, row.place, config.chat_template_kwargs | tools)


def render(tokenizer: Tokenizer, content: str | Messages, place: str, template_kwargs: Mapping[str, Any]) -> str:
    text = content if isinstance(content, str) else _render_chat(tokenizer, content, place, template_kwargs)
    check_characters(place, "the prompt", text)
    return text


def _render_chat(tokenizer: Tokenizer, messages: Messages, place: str, template_kwargs: Mapping[str, Any]) -> str:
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
        except TemplateSyntaxError as error:
            raise UserError(
                f"The chat template is not valid Jinja, in its line {error.lineno}: {error.message}. "
                "Correct it, or set data.chat_template to another."
            ) from None
        except _TEMPLATE_ERRORS as error:
            raise UserError(f"{place}: the chat template refuses this prompt: {first_line(error)}") from None

    text = rendered(messages)
    for index in _absent_messages(messages, text):
        message = messages[index]
        if rendered([*messages[:index], message | {"content": "?"}, *messages[index + 1 :]]) == text:
            raise UserError(
                f"{place}: the chat template drops the '{message['role']}' message. Set data.chat_template."
            )
    return text


def _absent_messages(messages: Messages, text: str) -> list[int]:
    """A template may have rewritten these, or dropped them. It may strip earlier assistant turns on purpose."""
    return [i for i, m in enumerate(messages) if m["role"] != "assistant" and str(m.get("content")).strip() not in text]


def _texts(rows: Sequence[Row], tokenizer: Tokenizer, config: DataConfig) -> list[str]:
    """Ordinary chats go through the template in one call. Any that is in doubt is rendered again by itself."""
    chats = {i: row.content for i, row in enumerate(rows) if not isinstance(row.content, str) and not row.tools}
    chats = {index: chat for index, chat in chats.items() if chat[-1]["role"] != "assistant"}
    texts: dict[int, str] = {}
    if chats and tokenizer.chat_template:
        with suppress(*_TEMPLATE_ERRORS):
            options = {"tokenize": False, "add_generation_prompt": True}
            rendered = tokenizer.apply_chat_template(list(chats.values()), **options, **config.chat_template_kwargs)
            texts = {i: text for i, text in zip(chats, rendered, strict=True) if not _absent_messages(chats[i], text)}
    for index, text in texts.items():
        check_characters(rows[index].place, "the prompt", text)
    return [texts.get(index) or text_of(row, tokenizer, config) for index, row in enumerate(rows)]


def shortened(tokenizer: Tokenizer, text: str, limit: int) -> str:
    """The text, or an end of it that is over `limit` tokens by itself. Tokenizing takes 400 bytes a character."""
    size = _CHARS_A_TOKEN * (limit + _SPARE_TOKENS)
    while size < len(text):
        if len(tokenizer.encode(text[-size:], add_special_tokens=False)) > limit + _SPARE_TOKENS:
            bos = tokenizer.bos_token or ""
            return bos * text.startswith(bos) + text[-size:]
        size *= 2
    return text


def fitted_prompts(
    rows: Sequence[Row], tokenizer: Tokenizer, config: DataConfig, limit: int
) -> tuple[list[Prompt | None], int]:
    """Each row's prompt, or None where `data.overlong` drops it, and how many were over the limit."""
    texts, start = _texts(rows, tokenizer, config), added_ids(tokenizer)[0]
    ends = [shortened(tokenizer, text, limit) for text in texts]
    encoded = encode_all(tokenizer, ends)
    prompts: list[Prompt | None] = []
    overlong = 0
    for row, text, end, ids in zip(rows, texts, ends, encoded, strict=True):
        ids = with_start(ids, start) if isinstance(row.content, str) else ids
        if not ids:
            raise UserError(f"{row.place}: the prompt is empty.")
        if len(ids) > limit:
            overlong += 1
            if config.overlong == "error":
                count = len(ids) if end is text else f"over {len(ids)}"
                raise UserError(f"{row.place}: the prompt has {count} tokens; data.max_prompt_tokens allows {limit}.")
            if config.overlong == "drop":
                prompts.append(None)
                continue
            bos = ids[:1] if ids[0] == tokenizer.bos_token_id and limit > 1 else []
            ids = bos + ids[len(bos) - limit :]
            text = tokenizer.decode(ids)
        prompts.append(Prompt(row.place, row.content, text, ids, row.columns, row.answer, row.source, row.tools))
    return prompts, overlong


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
