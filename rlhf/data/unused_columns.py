"""Warnings about what a row holds for the model, and the model will not see."""

from collections.abc import Iterable, Iterator

from rlhf.config.schema import DataConfig
from rlhf.console import warn
from rlhf.data.chats import as_chat
from rlhf.data.columns import OTHER_MEDIA_COLUMNS, Row, column, first_column, has_prompt
from rlhf.data.prompts import text_of
from rlhf.types import Tokenizer

_PARTS_OF_PROMPTS = ("system", "system_prompt", "context")
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp")


def prompt_parts(row: Row) -> tuple[str, ...]:
    """The row's filled columns whose names say that they are meant for its prompt."""
    return tuple(name for name in _PARTS_OF_PROMPTS if isinstance(cell := column(row.columns, name), str) and cell)


def warn_of_unused_columns(rows: Iterable[Row], tokenizer: Tokenizer, config: DataConfig, reads_images: bool) -> None:
    """Once for each cause, with the first row that has it."""
    first_places: dict[str, str] = {}  # by the warning
    for row in rows:
        for message in _unused(row, tokenizer, config, reads_images):
            first_places.setdefault(message, row.place)
    for message, place in first_places.items():
        warn(f"{place}: {message}")


def _unused(row: Row, tokenizer: Tokenizer, config: DataConfig, reads_images: bool) -> Iterator[str]:
    if row.tools and isinstance(row.content, str):
        yield "the tools do not reach the model, since the prompt is a string. Set data.chat."
    elif row.tools and text_of(row, tokenizer, config) == text_of(row._replace(tools=None), tokenizer, config):
        yield "the chat template ignores the row's tools. Set data.chat_template."
    if row.images and not reads_images:
        yield "the row's image does not reach the model, which is given only text."
    if first_column(row.columns, OTHER_MEDIA_COLUMNS) is not None:
        yield "the row's video or audio does not reach the model."
    if reads_images and not row.images:
        for name, cell in row.columns.items():
            if isinstance(cell, str) and cell != row.content and cell.lower().endswith(_IMAGE_SUFFIXES):
                yield f"the column {name!r:.40} names an image, but only a column named image or images is read."
    if row.content and has_prompt(row.content):
        prompt = "\n".join(message["content"] for message in as_chat(row.content))
        for name in prompt_parts(row):
            if column(row.columns, name).strip() not in prompt:
                yield f"the column '{name}' is not part of the prompt. If the model should read it, put it there."
