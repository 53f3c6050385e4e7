"""Prompts as text and as token ids."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from jinja2 import TemplateError, TemplateSyntaxError

from rlhf.config.schema import DataConfig
from rlhf.data.chats import as_parts
from rlhf.data.columns import Row
from rlhf.data.images import ImageReader, columns_with_paths
from rlhf.data.special_tokens import added_ids, with_start
from rlhf.data.text import check_characters
from rlhf.data.tokenize import encode_all
from rlhf.errors import UserError, first_line
from rlhf.types import Columns, Images, Messages, Prompt, Tokenizer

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
    """The row's prompt as the model sees it, after the chat template."""
    return render(tokenizer, row.content, row.place, template_variables(row, config.chat_template_kwargs))


def template_variables(row: Row | Prompt, of_all_rows: Mapping[str, object]) -> dict[str, object]:
    return {**of_all_rows, **(row.template_kwargs or {}), **({"tools": row.tools} if row.tools else {})}


def render(tokenizer: Tokenizer, content: str | Messages, place: str, template_kwargs: Mapping[str, object]) -> str:
    """A prompt's text. A final assistant message is continued, not answered."""
    if not isinstance(content, str):
        is_continued = content[-1]["role"] == "assistant"
        variables = {**template_kwargs, "continue_final_message": is_continued}
        content = render_whole(tokenizer, content, place, variables, prompts_for_a_turn=not is_continued)
    check_characters(place, "the prompt", content)
    return content


def render_whole(
    tokenizer: Tokenizer, messages: Messages, place: str, variables: Mapping[str, object], prompts_for_a_turn: bool
) -> str:
    """`render_turns`, but a chat of which the template leaves out a message, or the tool calls, is refused."""
    text = render_turns(tokenizer, messages, variables, prompts_for_a_turn, place)
    for index in _absent_messages(messages, text):
        # If other content gives the same text, the template has dropped the message, and not merely rewritten it.
        altered, message = list(messages), messages[index]
        altered[index] = message | {"content": as_parts("?") if isinstance(message["content"], list) else "?"}
        if render_turns(tokenizer, altered, variables, prompts_for_a_turn, place) == text:
            raise UserError(
                f"{place}: the chat template drops the '{message['role']}' message. Set data.chat_template."
            )
    refuse_dropped_calls(tokenizer, messages, place, variables)
    return text


def refuse_dropped_calls(tokenizer: Tokenizer, messages: Messages, place: str, variables: Mapping[str, object]) -> None:
    if any("tool_calls" in message for message in messages) and not shows(tokenizer, messages, "tool_calls", variables):
        raise UserError(f"{place}: the chat template drops the assistant's tool calls. Set data.chat_template.")


def shows(tokenizer: Tokenizer, messages: Messages, field: str, variables: Mapping[str, object]) -> bool:
    """Whether a field of the messages makes a difference to the template."""
    without = [{key: value for key, value in message.items() if key != field} for message in messages]
    with suppress(UserError):
        return render_turns(tokenizer, messages, variables, False) != render_turns(tokenizer, without, variables, False)
    return True


def render_turns(
    tokenizer: Tokenizer,
    messages: Messages,
    template_kwargs: Mapping[str, object],
    prompts_for_a_turn: bool,
    place: str = "",
) -> str:
    """Renders a chat as the template writes it. Unlike in a prompt, a final assistant message is a finished turn."""
    the = f"{place}: the" if place else "The"
    if not tokenizer.chat_template:
        raise UserError(f"{the} text is a chat, but the tokenizer has no template. Set data.chat_template.")
    try:
        return tokenizer.apply_chat_template(
            _as_template_takes(tokenizer, messages),
            tokenize=False,
            add_generation_prompt=prompts_for_a_turn,
            **template_kwargs,
        )
    except TemplateSyntaxError as error:
        raise UserError(
            f"The chat template is not valid Jinja, in its line {error.lineno}: {error.message}. "
            "Correct the template, or set data.chat_template to a different one."
        ) from None
    except _TEMPLATE_ERRORS as error:
        raise UserError(f"{the} chat template refuses these messages: {first_line(error)}") from None


def _as_template_takes(tokenizer: Tokenizer, messages: Messages) -> Messages:
    """Some vision-language models' templates, such as SmolVLM's, show a message only if it is a list of parts."""
    template = str(tokenizer.chat_template)
    if template not in _takes_only_parts:
        _takes_only_parts[template] = not _takes(tokenizer, _PROBE) and _takes(tokenizer, as_parts(_PROBE))
    if not _takes_only_parts[template]:
        return messages
    return [
        message | {"content": [{"type": "text", "text": message["content"]}]}
        if isinstance(message.get("content"), str)
        else message
        for message in messages
    ]


def _takes(tokenizer: Tokenizer, content: str | list[Columns]) -> bool:
    with suppress(*_TEMPLATE_ERRORS):
        return _PROBE in tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    return False


def _absent_messages(messages: Messages, text: str) -> list[int]:
    """The indices of the messages whose content is not in `text`, because the template rewrote or dropped them.

    The assistant's messages are not checked, since a template may strip earlier assistant turns on purpose.
    """
    absent, start = [], 0
    for index, message in enumerate(messages):
        for words in map(str.strip, _words_of(message) if message["role"] != "assistant" else ()):
            if (found := text.find(words, start)) >= 0:  # they usually come in order
                start = found + len(words)
            elif words not in text:
                absent.append(index)
    return absent


def _words_of(message: Columns) -> list[str]:
    content = message.get("content")
    return [part.get("text", "") for part in content] if isinstance(content, list) else [str(content)]


def _texts_of(rows: Sequence[Row], tokenizer: Tokenizer, config: DataConfig) -> list[str]:
    """`text_of` for each row, but faster, since ordinary chats go through the template in one call.

    A chat whose text is in doubt is rendered again by itself, which gives an error that names its row.
    """
    chats: dict[int, Messages] = {}
    for index, row in enumerate(rows):
        is_ordinary = not (row.tools or row.template_kwargs or any("tool_calls" in message for message in row.messages))
        if is_ordinary and isinstance(row.content, list) and row.content[-1]["role"] != "assistant":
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
                    f"{prompt.row}: with its images the prompt has {len(prompt.ids)} tokens, over the limit of {limit} "
                    "(data.max_prompt_tokens). Set data.overlong=drop. Such a prompt cannot be truncated."
                )
            prompts[index], overlong = None, overlong + 1
    return prompts, overlong


def refuse_images(row: Row) -> None:
    """Refuses a row's images where none can reach the model.

    A column that the prompt does not refer to gets a warning.
    """
    if row.images and (placeholder := _IMAGE_PLACEHOLDER.search(str((row.content, row.replies)))):
        raise UserError(
            f"{row.place}: the prompt refers to {placeholder[0]}, but only text can reach the model. Images need a "
            "vision-language model, and data.images=true."
        )


def prompt_with_images(row: Row, tokenizer: Tokenizer, config: DataConfig, reader: ImageReader) -> Prompt:
    marked_text = text_of(row._replace(content=reader.chat_of(row)), tokenizer, config)
    text, ids, images = reader.encoded(row, marked_text, tokenizer)
    return prompt_of(row._replace(columns=columns_with_paths(row, images)), text, ids, images)


def prompt_of(row: Row, text: str, ids: list[int], images: Images | None = None) -> Prompt:
    return Prompt(
        row.place, row.content, text, ids, row.columns, row.answer, row.source, row.tools, images, row.template_kwargs
    )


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
                    "Raise that limit if the model's context has room, or set data.overlong to drop or truncate."
                )
            if config.overlong == "drop":
                prompts.append(None)
                continue
            bos = ids[:1] if ids[0] == tokenizer.bos_token_id and limit > 1 else []
            room = limit - len(bos)
            ids = bos + ids[-room:]
            text = tokenizer.decode(ids)
        prompts.append(prompt_of(row, text, ids))
    return prompts, overlong
