"""Prompts as token ids, and the order in which a run takes them."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from jinja2 import TemplateError, TemplateSyntaxError

from rlhf.config.schema import DataConfig
from rlhf.data.chats import as_parts
from rlhf.data.columns import Row
from rlhf.data.images import ImageReader, columns_with_paths
from rlhf.data.text import check_characters
from rlhf.data.tokenize import encode_all
from rlhf.errors import UserError, first_line
from rlhf.special_tokens import added_ids, with_start
from rlhf.types import Columns, Messages, Prompt, Tokenizer

_TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, LookupError, ArithmeticError, AttributeError)
_IMAGE_PLACEHOLDER = re.compile(r"<\|?image[\w ]*\|?>")
_SPARE_TOKENS = 64  # a cut through a word changes only the tokens near it
_CHARS_PER_TOKEN = 16  # a first guess, on the high side
_PROBE = "Some words of a user"
_takes_only_parts: dict[str, bool] = {}  # by chat template


def encode(
    tokenizer: Tokenizer, content: str | Messages, place: str, template_kwargs: Mapping[str, object] | None = None
) -> tuple[str, list[int]]:
    """The text that the model sees, and its ids. A final assistant message is continued, not answered."""
    text = render(tokenizer, content, place, template_kwargs or {})
    ids = tokenizer.encode(text, add_special_tokens=False)
    if isinstance(content, str):  # for a chat, the template has written any start tokens
        ids = with_start(ids, added_ids(tokenizer)[0])
    if not ids:
        raise UserError(f"{place}: the prompt is empty.")
    return text, ids


def text_of(row: Row, tokenizer: Tokenizer, config: DataConfig) -> str:
    """The row's prompt as the model sees it, after the chat template, which is given the row's tools."""
    tools = {"tools": row.tools} if row.tools else {}
    return render(tokenizer, row.content, row.place, config.chat_template_kwargs | tools)


def render(tokenizer: Tokenizer, content: str | Messages, place: str, template_kwargs: Mapping[str, object]) -> str:
    text = content if isinstance(content, str) else _render_chat(tokenizer, content, place, template_kwargs)
    check_characters(place, "the prompt", text)
    return text


def render_turns(
    tokenizer: Tokenizer, messages: Messages, template_kwargs: Mapping[str, object], prompts_for_a_turn: bool
) -> str:
    """As the template writes them. Unlike in a prompt, a final assistant message is a finished turn."""
    try:
        return tokenizer.apply_chat_template(
            _as_template_takes(tokenizer, messages),
            tokenize=False,
            add_generation_prompt=prompts_for_a_turn,
            **template_kwargs,
        )
    except _TEMPLATE_ERRORS as error:
        raise UserError(f"The chat template refuses these messages: {first_line(error)}") from None


def _render_chat(tokenizer: Tokenizer, messages: Messages, place: str, template_kwargs: Mapping[str, object]) -> str:
    if not tokenizer.chat_template:
        raise UserError(
            f"{place}: the prompt is a chat, but the tokenizer has no template. Set data.chat_template, "
            "or use string prompts without data.chat."
        )
    messages = _as_template_takes(tokenizer, messages)
    prefill = messages[-1]["role"] == "assistant"
    options = {"tokenize": False, "add_generation_prompt": not prefill, "continue_final_message": prefill}

    def rendered(chat: Messages) -> str:
        try:
            return tokenizer.apply_chat_template(chat, **options, **template_kwargs)
        except TemplateSyntaxError as error:
            raise UserError(
                f"The chat template is not valid Jinja, in its line {error.lineno}: {error.message}. "
                "Correct the template, or set data.chat_template to a different one."
            ) from None
        except _TEMPLATE_ERRORS as error:
            raise UserError(f"{place}: the chat template refuses this prompt: {first_line(error)}") from None

    text = rendered(messages)
    for index in _absent_messages(messages, text):
        # If other content gives the same text, the template has dropped the message, and not merely rewritten it.
        altered = list(messages)
        altered[index] = messages[index] | {
            "content": as_parts("?") if isinstance(messages[index]["content"], list) else "?"
        }
        if rendered(altered) == text:
            role = messages[index]["role"]
            raise UserError(f"{place}: the chat template drops the '{role}' message. Set data.chat_template.")
    return text


def _as_template_takes(tokenizer: Tokenizer, messages: Messages) -> Messages:
    """Some vision-language models' templates, such as SmolVLM's, show a message only if it is a list of parts."""
    template = str(tokenizer.chat_template)
    if template not in _takes_only_parts:
        _takes_only_parts[template] = not _shows(tokenizer, _PROBE) and _shows(tokenizer, as_parts(_PROBE))
    if not _takes_only_parts[template]:
        return messages
    return [
        each | {"content": [{"type": "text", "text": each["content"]}]}
        if isinstance(each.get("content"), str)
        else each
        for each in messages
    ]


def _shows(tokenizer: Tokenizer, content: str | list[Columns]) -> bool:
    with suppress(*_TEMPLATE_ERRORS):
        return _PROBE in tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    return False


def _absent_messages(messages: Messages, text: str) -> list[int]:
    """The indices of the messages whose content is not in `text`, because the template rewrote or dropped them.

    The assistant's messages are not checked, since a template may strip earlier assistant turns on purpose.
    """
    return [
        index
        for index, message in enumerate(messages)
        if message["role"] != "assistant" and any(words.strip() not in text for words in _words_of(message))
    ]


def _words_of(message: Columns) -> list[str]:
    content = message.get("content")
    return [part.get("text", "") for part in content] if isinstance(content, list) else [str(content)]


def _texts_of(rows: Sequence[Row], tokenizer: Tokenizer, config: DataConfig) -> list[str]:
    """`text_of` for each row, but faster, since ordinary chats go through the template in one call.

    A chat whose text is in doubt is rendered again by itself, which gives an error that names its row.
    """
    chats: dict[int, Messages] = {}
    for index, row in enumerate(rows):
        if not isinstance(row.content, str) and not row.tools and row.content[-1]["role"] != "assistant":
            chats[index] = row.content
    texts: dict[int, str] = {}
    if chats and tokenizer.chat_template:
        chats = {index: _as_template_takes(tokenizer, chat) for index, chat in chats.items()}
        with suppress(*_TEMPLATE_ERRORS):
            options = {"tokenize": False, "add_generation_prompt": True}
            rendered = tokenizer.apply_chat_template(list(chats.values()), **options, **config.chat_template_kwargs)
            pairs = zip(chats, rendered, strict=True)
            texts = {index: text for index, text in pairs if not _absent_messages(chats[index], text)}
    for index, text in texts.items():
        check_characters(rows[index].place, "the prompt", text)
    return [texts.get(index) or text_of(row, tokenizer, config) for index, row in enumerate(rows)]


def shortened(tokenizer: Tokenizer, text: str, limit: int) -> str:
    """`text`, or if it is huge, a tail of it that still has over `limit` tokens and keeps any leading BOS token.

    Tokenizing takes about 400 bytes of memory for each character, so a huge text is never tokenized whole.
    """
    size = _CHARS_PER_TOKEN * (limit + _SPARE_TOKENS)
    while size < len(text):
        tail = text[-size:]
        if len(tokenizer.encode(tail, add_special_tokens=False)) > limit + _SPARE_TOKENS:
            bos = tokenizer.bos_token or ""
            return bos + tail if text.startswith(bos) else tail
        size *= 2
    return text


def fitted_prompts(
    rows: Sequence[Row], tokenizer: Tokenizer, config: DataConfig, limit: int, reader: ImageReader | None = None
) -> tuple[list[Prompt | None], int]:
    """Each row's prompt, or None where `data.overlong` drops it, and how many prompts were over `limit` tokens."""
    if reader is None:
        for row in rows:
            refuse_images(row)
        return _fitted_texts(rows, tokenizer, config, limit)
    of_texts, overlong = _fitted_texts([row for row in rows if not row.images], tokenizer, config, limit)
    remaining = iter(of_texts)
    prompts = [prompt_with_images(row, tokenizer, config, reader) if row.images else next(remaining) for row in rows]
    for index, prompt in enumerate(prompts):
        if prompt and len(prompt.ids) > limit:
            if config.overlong != "drop":  # a cut could go through an image
                raise UserError(
                    f"{prompt.row}: with its images the prompt has {len(prompt.ids)} tokens; data.max_prompt_tokens "
                    f"allows {limit}. Raise that limit, or set data.overlong=drop. Such a prompt cannot be truncated."
                )
            prompts[index], overlong = None, overlong + 1
    return prompts, overlong


def refuse_images(row: Row) -> None:
    """Where no image can reach the model. A column that the prompt does not refer to gets only a warning."""
    if row.images and (placeholder := _IMAGE_PLACEHOLDER.search(str(row.content))):
        raise UserError(
            f"{row.place}: the prompt refers to {placeholder[0]}, but only text can reach the model. Images need a "
            "vision-language model, data.images=true, and no environment or agent."
        )


def prompt_with_images(row: Row, tokenizer: Tokenizer, config: DataConfig, reader: ImageReader) -> Prompt:
    marked_text = text_of(row._replace(content=reader.chat_of(row)), tokenizer, config)
    text, ids, images = reader.encoded(row, marked_text, tokenizer)
    columns = columns_with_paths(row, images)
    return Prompt(row.place, row.content, text, ids, columns, row.answer, row.source, row.tools, images)


def _fitted_texts(
    rows: Sequence[Row], tokenizer: Tokenizer, config: DataConfig, limit: int
) -> tuple[list[Prompt | None], int]:
    texts = _texts_of(rows, tokenizer, config)
    start_ids = added_ids(tokenizer)[0]
    tails = [shortened(tokenizer, text, limit) for text in texts]
    encoded = encode_all(tokenizer, tails)
    prompts: list[Prompt | None] = []
    overlong = 0
    for row, text, tail, ids in zip(rows, texts, tails, encoded, strict=True):
        if isinstance(row.content, str):
            ids = with_start(ids, start_ids)
        if not ids:
            raise UserError(f"{row.place}: the prompt is empty.")
        if len(ids) > limit:
            overlong += 1
            if config.overlong == "error":
                count = len(ids) if tail is text else f"over {len(ids)}"
                raise UserError(
                    f"{row.place}: the prompt has {count} tokens; data.max_prompt_tokens allows {limit}. "
                    "Raise that limit, or set data.overlong to drop or truncate."
                )
            if config.overlong == "drop":
                prompts.append(None)
                continue
            bos = ids[:1] if ids[0] == tokenizer.bos_token_id and limit > 1 else []
            room = limit - len(bos)
            ids = bos + ids[-room:]
            text = tokenizer.decode(ids)
        prompts.append(Prompt(row.place, row.content, text, ids, row.columns, row.answer, row.source, row.tools))
    return prompts, overlong
