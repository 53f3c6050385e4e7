"""Naming what a row holds and the model will not see."""

from collections.abc import Hashable, Iterable, Iterator

from rlhf.config.schema import DataConfig
from rlhf.data.chats import REASONING_KEYS, as_chat
from rlhf.data.columns import OTHER_MEDIA_COLUMNS, Row, has_prompt
from rlhf.data.prompts import render_turns, shows, template_variables
from rlhf.data.tables import folded
from rlhf.errors import UserError
from rlhf.types import Tokenizer
from rlhf.utils.console import warn

# These are named even where a reward gets the row's other columns.
_FOR_THE_MODEL = (
    *("system", "system_prompt", "context", "history", "chat_template_kwargs", "enable_thinking", "reasoning_effort"),
    *OTHER_MEDIA_COLUMNS,
)
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")


def shape_of(row: Row) -> Hashable:
    """A key shared by rows that look alike to a reward function and a template, so that one can stand for all."""
    has = bool(row.tools), bool(row.source), bool(row.images), isinstance(row.content, str)
    names = tuple(row.columns), row.unused, tuple(row.template_kwargs or ()), _message_fields(row)
    return has, names, type(row.answer).__name__, row.notes


def name_unused_fields(
    rows: Iterable[Row], tokenizer: Tokenizer, config: DataConfig, reads_images: bool, hands_on_columns: bool | set[str]
) -> None:
    """Warns once of each field that is not used.

    With `hands_on_columns`, a reward or the job's output gets the columns that the model does not. It may also be the
    names of those that it gets, in lower case.
    """
    first_places: dict[str, str] = {}  # by the warning
    columns: dict[str, None] = {}
    first_prompts: dict[type, str] = {}  # the places of the first string and the first chat
    need_no_mention = {*_FOR_THE_MODEL, *(hands_on_columns if isinstance(hands_on_columns, set) else ())}
    for row in rows:
        if row.content:
            first_prompts.setdefault(type(row.content), row.place)
        for message in (*row.notes, *_unused(row, tokenizer, config, reads_images)):
            first_places.setdefault(message, row.place)
        columns |= dict.fromkeys(f"{name!r:.40}" for name in row.unused if folded(name) not in need_no_mention)
    for message, place in first_places.items():
        warn(f"{place}: {message}")
    if len(first_prompts) == 2:
        warn(
            f"the prompt of {first_prompts[list]} goes through the chat template, and that of {first_prompts[str]} is "
            "plain text. Set data.chat=true to read both as chats."
        )
    if columns and hands_on_columns is not True:
        warn(f"these columns are not used: {', '.join(columns):.2000}. data.ignore lists those that need no mention.")


def _unused(row: Row, tokenizer: Tokenizer, config: DataConfig, reads_images: bool) -> Iterator[str]:
    if row.images and not reads_images:
        yield "the row's image does not reach the model, which is given only text."
    for name in row.unused:
        cell = row.columns.get(name)
        if reads_images and not row.images and _is_an_image(cell[0] if isinstance(cell, list) else cell):
            raise UserError(
                f"{row.place}: the column {name!r:.40} holds an image, but only a column named image or images is "
                f"read. Rename it, or set data.ignore={name:.40}."
            )
        is_in_prompt = any(str(cell).strip() in message["content"] for message in as_chat(row.content))
        if folded(name) in _FOR_THE_MODEL and not is_in_prompt and (not row.content or has_prompt(row.content)):
            needs_a_chat = isinstance(row.content, str) and folded(name) in ("system", "system_prompt")
            remedy = "set data.chat=true" if needs_a_chat and row.content else "make it part of the prompt's messages"
            yield f"the column '{name}' does not reach the model. If it should, {remedy}."
    if isinstance(row.content, str):
        if row.tools:
            yield "the tools do not reach the model, since the prompt is a string. Set data.chat."
        return

    chat, variables = row.content + as_chat(row.replies[0] if row.replies else []), config.chat_template_kwargs
    if row.tools:
        texts = {render_turns(tokenizer, chat, {**variables, **tools}, False) for tools in ({}, {"tools": row.tools})}
        if len(texts) == 1:
            yield "the chat template ignores the row's tools. Set data.chat_template."
    for name in row.template_kwargs or ():
        if name not in str(tokenizer.chat_template):
            yield f"the chat template has no variable {name!r:.40}, which the row sets."
    for name in _message_fields(row):
        is_accounted_for = name == "tool_calls" or (row.replies and name in ("weight", *REASONING_KEYS))
        if not is_accounted_for and not shows(tokenizer, chat, name, template_variables(row, variables)):
            yield f"the messages' field {name!r:.40} is not used, since the chat template does not show it."


def _message_fields(row: Row) -> tuple[str, ...]:
    return tuple(sorted({key for message in row.messages if len(message) > 2 for key in message} - {"role", "content"}))


def _is_an_image(cell: object) -> bool:
    if isinstance(cell, str):
        return cell.lower().endswith(_IMAGE_SUFFIXES) or cell.startswith("data:image/")
    return hasattr(cell, "getpixel") or (isinstance(cell, dict) and cell.keys() == {"bytes", "path"})
