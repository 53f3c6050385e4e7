"""Finding the prompt and the answer in a row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlhf.config.schema import DataConfig
from rlhf.data.readers import read_rows
from rlhf.errors import UserError, nearest
from rlhf.types import Messages

_USUAL = {
    "prompt_key": ("prompt", "question", "problem", "input", "query", "instruction", "messages"),
    "answer_key": ("answer", "gold", "ground_truth", "solution", "target"),
}


@dataclass(frozen=True)
class Row:
    place: str
    content: str | Messages
    columns: dict[str, Any]
    answer: Any


def load_rows(sources: Sequence[str], config: DataConfig, needs_answer: bool) -> list[Row]:
    rows = []
    for source in sources:
        found = [_parse(place, row, config, needs_answer) for place, row in read_rows(source)]
        if not found:
            raise UserError(f"'{source}' has no rows.")
        rows += found
    return rows


def _parse(place: str, row: dict[str, Any], config: DataConfig, needs_answer: bool) -> Row:
    prompt_key = _find_column(place, row, "prompt_key", config.prompt_key)
    columns, answer = {name: value for name, value in row.items() if name != prompt_key}, None
    if needs_answer or config.answer_key:
        candidates = row if config.answer_key else columns
        answer = row[_find_column(place, candidates, "answer_key", config.answer_key)]
    content = _checked_content(place, row[prompt_key])
    if config.chat and isinstance(content, str):
        content = [{"role": "user", "content": content}]
    return Row(place, content, columns, answer)


def _find_column(place: str, row: dict[str, Any], setting: str, given: str | None) -> str:
    if given is not None and given in row:
        return given
    wanted = [given.casefold()] if given else _USUAL[setting]
    matches = [name for name in row if name.strip().casefold() in wanted]
    if not matches and not given and setting == "prompt_key":
        matches = [name for name in row if name.strip().casefold() == "text"]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise UserError(f"{place}: the columns {' and '.join(map(repr, matches))} both fit. Set data.{setting}.")
    among = f"among {', '.join(map(repr, row))}" if row else "beside the prompt"
    hint = next(filter(None, (nearest(name, row) for name in wanted)), "")
    if given:
        raise UserError(f"{place}: data.{setting} is '{given}', which is not {among}.{hint}")
    raise UserError(f"{place}: no {setting.removesuffix('_key')} column {among}. Set data.{setting}.{hint}")


def _checked_content(place: str, content: Any) -> str | Messages:
    if content is None or content == [] or (isinstance(content, str) and not content.strip()):
        raise UserError(f"{place}: the prompt is empty.")
    if isinstance(content, str) or is_messages(content):
        return content
    raise UserError(f"{place}: a prompt is a string or a list of {{role, content}} messages, not {content!r:.80}.")


def is_messages(content: Any) -> bool:
    """A message may lack text only where the assistant calls a tool."""
    return isinstance(content, list) and all(
        isinstance(m, dict) and "role" in m and (isinstance(m.get("content"), str | list) or m.get("tool_calls"))
        for m in content
    )
