"""Finding the prompt and the answer in a row."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from rlhf.config.schema import DataConfig
from rlhf.data import chats
from rlhf.data.choices import with_choices
from rlhf.data.documents import COLOSSAL
from rlhf.data.readers import Rows, read_rows
from rlhf.data.tables import folded
from rlhf.errors import UserError, nearest
from rlhf.seeds import digest
from rlhf.types import Columns, Messages

# The columns to look for when a key is not set. A later tier counts only if the row has no name of an earlier tier.
_USUAL_NAMES = {
    "prompt_key": (
        ("prompt", "question", "problem", "input", "query", "instruction", "messages"),
        ("text",),
        ("conversations", "conversation", "question_stem"),
    ),
    "answer_key": (("answer", "gold", "ground_truth", "solution", "target"), ("label",), ("answerkey",)),
}
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from)\1\s*:""")
_NO_PROMPT = "(no prompt:"
IMAGE_COLUMNS = ("image", "images")
OTHER_MEDIA_COLUMNS = ("video", "videos", "audio", "audios")
_OTHER_MEDIA_PLACEHOLDER = re.compile(r"<\|?(video|audio)[\w ]*\|?>")


class Row(NamedTuple):
    """A row of the user's data in which the prompt and the answer have been found."""

    place: str  # the file and line
    content: str | Messages  # the prompt, before any chat template
    columns: Columns  # what a reward function may ask for
    answer: Any
    tools: list[Columns] | None = None
    images: tuple[object, ...] = ()  # as the row has them, unread
    origin: int = 0  # the number of its source, where a key lists several

    @property
    def source(self) -> str | None:
        """The data set that the row says it is from, in verl's `data_source` or OpenRLHF's `datasource`."""
        name = column(self.columns, "data_source") or column(self.columns, "datasource")
        return None if name is None else str(name)


def raw_rows(sources: Sequence[str], config: DataConfig) -> Rows:
    """The rows of all the sources, as the files have them."""
    known_names = {"chosen", "rejected", "completion"}
    known_names.update(folded(key) for key in (config.prompt_key, config.answer_key) if key)
    for tiers in _USUAL_NAMES.values():
        known_names.update(*tiers)
    for source in sources:
        is_empty = True
        for place, row in read_rows(source, known_names):
            is_empty = False
            yield place, row
        if is_empty:
            raise UserError(f"'{source}' has no rows.")


def load_rows(sources: Sequence[str], config: DataConfig, needs_answer: bool) -> list[Row]:
    return [parse_row(place, row, config, needs_answer) for place, row in raw_rows(sources, config)]


def parse_row(
    place: str,
    row: Columns,
    config: DataConfig,
    needs_answer: bool,
    shows_choices: bool = True,
    needs_prompt: bool = True,
) -> Row:
    """Find the row's prompt and answer. With `shows_choices`, a multiple-choice prompt gets its options appended."""
    if needs_prompt or config.prompt_key or _candidate_columns(row, "prompt_key", None) or column(row, "chosen"):
        prompt_key, content = find_prompt(place, row, config)
    else:  # an agent or an environment makes the prompt. The digest keeps different rows apart.
        prompt_key, content = None, chats.as_chat(f"{_NO_PROMPT} {digest([repr(row).encode(errors='replace')])})")
    other_columns = {name: value for name, value in row.items() if name != prompt_key}
    columns = other_columns if prompt_key == "prompt" else dict(row)  # a reward may ask for `question` by that name
    names = _by_folded_name(tuple(row))

    reply = None
    if isinstance(content, dict) and "stem" in content:  # as ARC was first published
        columns["choices"] = content.get("choices")
        content = content["stem"]
    elif "input" in names and prompt_key == names.get("instruction"):
        content = _alpaca_prompt(place, row, config)
    elif content and chats.is_sharegpt(content):
        content, reply = _sharegpt_prompt_and_reply(place, row, content)
    in_parts: list[object] = []
    content = _checked_prompt(place, content, in_parts)

    # The prompt's column is taken for the answer only if data.answer_key names it.
    answer_columns = row if config.answer_key else other_columns
    answer = _find_answer(place, answer_columns, config, is_needed=needs_answer and reply is None)

    if shows_choices and isinstance(content, str) and (choices := column(columns, "choices")):
        content = with_choices(content, choices, answer)
    has_other_media = not names.keys().isdisjoint(OTHER_MEDIA_COLUMNS)
    if has_other_media and (placeholder := _OTHER_MEDIA_PLACEHOLDER.search(str(content))):
        raise UserError(
            f"{place}: the prompt refers to {placeholder[0]}, but only text and images can reach the model."
        )
    has_image_column = config.images and not names.keys().isdisjoint(IMAGE_COLUMNS)
    images = images_of(place, row if has_image_column else {}, in_parts) if has_image_column or in_parts else ()
    if config.chat:
        content = chats.as_chat(content)
    tools = chats.tools_of(place, row[names["tools"]]) if "tools" in names else None
    return Row(place, content, columns, reply if answer is None else answer, tools, images)


def images_of(place: str, row: Columns, in_parts: list[object]) -> tuple[object, ...]:
    """`in_parts` has the image of each of the messages' image parts. Those that are None come from the row's column."""
    cell = first_column(row, IMAGE_COLUMNS[::-1])
    in_column = [each for each in (cell if isinstance(cell, list) else [cell]) if _is_an_image(each)]
    if not in_parts:
        return tuple(in_column)
    empty_parts = sum(image is None for image in in_parts)
    if empty_parts and empty_parts != len(in_column):
        raise UserError(
            f"{place}: the messages have {empty_parts} parts of type 'image' to fill, and the row has {len(in_column)} "
            "images in a column named image or images."
        )
    remaining = iter(in_column)
    return tuple(next(remaining) if image is None else image for image in in_parts)


def _is_an_image(cell: object) -> bool:
    """False for an empty cell, as a row of text alone has it."""
    return _is_filled(cell) if isinstance(cell, str | float) else cell is not None


def has_prompt(content: str | Messages) -> bool:
    """False for the stand-in of a row that has no prompt column."""
    return isinstance(content, str) or not str(content[0].get("content")).startswith(_NO_PROMPT)


def _checked_prompt(place: str, content: object, images: list[object]) -> str | Messages:
    if content is None or content == [] or (isinstance(content, str) and not content.strip()):
        raise UserError(f"{place}: the prompt is empty.")
    if isinstance(content, str):
        if _CHAT_AS_TEXT.match(content):
            raise UserError(
                f"{place}: the prompt is a list of messages saved as text. Save chats as JSON Lines or Parquet."
            )
        return content
    if not chats.is_messages(content):
        raise UserError(
            f"{place}: a prompt must be a string or a list of {{role, content}} messages, not {content!r:.80}."
        )
    return chats.plain_messages(place, content, images)


def _alpaca_prompt(place: str, row: Columns, config: DataConfig) -> object:
    """The instruction and its input. With a system message or a history, they become the last turn of a chat."""
    instruction, input_cell = column(row, "instruction"), column(row, "input")
    input_is_the_answer = folded(config.answer_key or "") == "input"
    if isinstance(instruction, str) and _is_filled(input_cell) and not input_is_the_answer:
        instruction = f"{instruction}\n\n{input_cell}"
    history = column(row, "history") or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise UserError(f"{place}: history must be a list of [instruction, response] pairs, but is {history!r:.60}.")
    earlier = _system_message(row)
    for question, response in history:
        earlier.append({"role": "user", "content": question})
        earlier.append({"role": "assistant", "content": response})
    return [*earlier, {"role": "user", "content": instruction}] if earlier else instruction


def _is_filled(cell: object) -> bool:
    if isinstance(cell, float):
        return not math.isnan(cell)  # pandas saves an empty cell as NaN
    return isinstance(cell, str | int) and bool(str(cell).strip())


def _sharegpt_prompt_and_reply(place: str, row: Columns, turns: Messages) -> tuple[Messages, object]:
    """A ShareGPT conversation ends with the reply, which is the row's answer and no part of its prompt."""
    messages = chats.from_sharegpt(place, turns)
    reply = None
    if messages[-1]["role"] == "assistant":
        reply = messages.pop()["content"] or None
    if messages and messages[0]["role"] != "system":
        messages = _system_message(row) + messages
    return messages, reply


def _system_message(row: Columns) -> Messages:
    """The row's `system` column as a list of one message, or an empty list."""
    text = column(row, "system")
    return [{"role": "system", "content": text}] if isinstance(text, str) and text.strip() else []


def column(row: Columns, name: str) -> Any:
    """The value of the column `name`, in any letter case, or None if the row has no such column."""
    if name in row:
        return row[name]
    actual_name = _by_folded_name(tuple(row)).get(folded(name))
    return None if actual_name is None else row[actual_name]


@lru_cache(maxsize=1024)  # the rows of a file have the same names
def _by_folded_name(names: tuple[str, ...]) -> dict[str, str]:
    return {folded(name): name for name in reversed(names)}  # reversed, so that the first of two alike wins


def first_column(row: Columns, names: Sequence[str]) -> Any:
    """The value of the first of the columns `names` that is not None."""
    for name in names:
        if (value := column(row, name)) is not None:
            return value
    return None


def kept_columns(place: str, row: Columns, keep: Sequence[str] | None) -> Columns:
    """The columns that a batch job copies to its output: those in data.keep, or by default all."""
    if keep is None:
        return {name: value for name, value in row.items() if name != COLOSSAL}
    for name in keep:
        if folded(name) not in map(folded, row):
            raise UserError(f"{place}: data.keep names '{name}', which the row lacks.{nearest(name, row)}")
    return {name: column(row, name) for name in keep}


def find_prompt(place: str, row: Columns, config: DataConfig) -> tuple[str | None, Any]:
    """The name of the prompt's column, and the unchecked prompt. The name is None if no one column holds the prompt."""
    if not config.prompt_key:
        if COLOSSAL in row:
            return None, "\n\n".join(str(row[key]) for key in ("instruction", "input") if row.get(key))
        candidates = _candidate_columns(row, "prompt_key", None)
        if not candidates:
            chosen, rejected = column(row, "chosen"), column(row, "rejected")
            if chosen and rejected:
                return None, chats.preference_prompt(place, chosen, rejected)
        elif len(candidates) == 1:
            return candidates[0], row[candidates[0]]
        elif sorted(map(folded, candidates)) == ["input", "instruction"]:  # Alpaca's format
            instruction_key = next(name for name in candidates if folded(name) == "instruction")
            return instruction_key, column(row, "instruction")
    key = _required_column(place, row, "prompt_key", config.prompt_key)
    return key, row[key]


def _find_answer(place: str, row: Columns, config: DataConfig, is_needed: bool) -> object:
    nested_fields = {}
    for name, cell in row.items():
        if isinstance(cell, dict):
            nested_fields.update({f"{name}.{field}": value for field, value in cell.items()})
    key = config.answer_key or "reward_model.ground_truth"  # where verl keeps the answer
    if key in nested_fields:
        return nested_fields[key]
    if not config.answer_key:
        candidates = _candidate_columns(row, "answer_key", None)
        if len(candidates) == 1:
            return row[candidates[0]]
        if not is_needed:
            return None
    return row[_required_column(place, row, "answer_key", config.answer_key)]


def _candidate_columns(row: Columns, setting: str, configured: str | None) -> list[str]:
    """The columns that may be meant by `setting`, which is prompt_key or answer_key, and is set to `configured`."""
    candidates = _names_that_fit(tuple(row), setting, configured)
    if len(candidates) < 2:
        return candidates
    # Files with different columns, once joined, have each other's columns as empty cells.
    filled = [name for name in candidates if row[name] not in (None, "")]
    return filled or candidates[:1]


@lru_cache(maxsize=1024)
def _names_that_fit(names: tuple[str, ...], setting: str, configured: str | None) -> list[str]:
    tiers = [(folded(configured),)] if configured else _USUAL_NAMES[setting]
    for tier in tiers:
        if fitting := [name for name in names if folded(name) in tier]:
            return fitting
    return []


def _required_column(place: str, row: Columns, setting: str, configured: str | None) -> str:
    """The name of the one column that `setting` means. It is an error if there are several, or none."""
    if configured is not None and configured in row:
        return configured
    candidates = _candidate_columns(row, setting, configured)
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise UserError(f"{place}: the columns {' and '.join(map(repr, candidates))} both fit. Set data.{setting}.")

    listed = ", ".join(f"{name!r:.40}" for name in row)
    where = f"among {listed}" if row else "beside the prompt"
    if configured:
        raise UserError(f"{place}: data.{setting} is '{configured}', which is not {where}.{nearest(configured, row)}")
    if setting == "answer_key" and "output" in _by_folded_name(tuple(row)):
        hint = " If 'output' holds the answer, as in Alpaca's files, set data.answer_key=output."
    else:
        hints = (nearest(name, row) for name in _USUAL_NAMES[setting][0])
        hint = next(filter(None, hints), "")
    raise UserError(f"{place}: no {setting.removesuffix('_key')} column {where}. Set data.{setting}.{hint}")
