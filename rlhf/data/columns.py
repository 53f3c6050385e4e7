"""Finding the prompt and the answer in a row."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rlhf.config.schema import DataConfig
from rlhf.data.documents import COLOSSAL
from rlhf.data.readers import Rows, read_rows
from rlhf.data.tables import folded
from rlhf.errors import UserError, nearest
from rlhf.types import Messages

_USUAL = {
    "prompt_key": ("prompt", "question", "problem", "input", "query", "instruction", "messages"),
    "answer_key": ("answer", "gold", "ground_truth", "solution", "target"),
}
_LAST_RESORT = {"prompt_key": "text", "answer_key": "label"}
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content)\1\s*:""")


@dataclass(frozen=True)
class Row:
    place: str
    content: str | Messages
    columns: dict[str, Any]
    answer: Any

    @property
    def source(self) -> str | None:
        """verl's data_source or OpenRLHF's datasource."""
        name = column(self.columns, "data_source") or column(self.columns, "datasource")
        return None if name is None else str(name)


def raw_rows(sources: Sequence[str], config: DataConfig) -> Rows:
    given = [folded(key) for key in (config.prompt_key, config.answer_key) if key]
    known = {*given, *_LAST_RESORT.values(), *_USUAL["prompt_key"], *_USUAL["answer_key"], "chosen", "rejected"}
    for source in sources:
        is_empty = True
        for place, row in read_rows(source, known):
            is_empty = False
            yield place, row
        if is_empty:
            raise UserError(f"'{source}' has no rows.")


def load_rows(sources: Sequence[str], config: DataConfig, needs_answer: bool) -> list[Row]:
    return [parse_row(place, row, config, needs_answer) for place, row in raw_rows(sources, config)]


def parse_row(place: str, row: dict[str, Any], config: DataConfig, needs_answer: bool) -> Row:
    prompt_key, content = find_prompt(place, row, config)
    others = {name: value for name, value in row.items() if name != prompt_key}
    columns = others if prompt_key == "prompt" else dict(row)  # a reward may ask for `question` by that name
    if content is None or content == [] or (isinstance(content, str) and not content.strip()):
        raise UserError(f"{place}: the prompt is empty.")
    if not (isinstance(content, str) or is_messages(content)):
        raise UserError(f"{place}: a prompt is a string or a list of {{role, content}} messages, not {content!r:.80}.")
    if isinstance(content, str) and _CHAT_AS_TEXT.match(content):
        raise UserError(
            f"{place}: the prompt is a list of messages saved as text. Save chats as JSON Lines or Parquet."
        )
    content = as_chat(content) if config.chat else content
    return Row(place, content, columns, _answer(place, row if config.answer_key else others, config, needs_answer))


def column(row: dict[str, Any], name: str) -> Any:
    """In any letter case. None if there is none."""
    if name in row:
        return row[name]
    return next((value for key, value in row.items() if folded(key) == folded(name)), None)


def first_column(row: dict[str, Any], names: Sequence[str]) -> Any:
    return next((found for name in names if (found := column(row, name)) is not None), None)


def kept_columns(place: str, row: dict[str, Any], keep: Sequence[str] | None) -> dict[str, Any]:
    if keep is None:
        return {name: value for name, value in row.items() if name != COLOSSAL}
    if missing := [name for name in keep if folded(name) not in map(folded, row)]:
        raise UserError(f"{place}: data.keep names '{missing[0]}', which the row lacks.{nearest(missing[0], row)}")
    return {name: column(row, name) for name in keep}


def find_prompt(place: str, row: dict[str, Any], config: DataConfig) -> tuple[str | None, Any]:
    """Its column, if it has one of its own, and its value."""
    if not config.prompt_key:
        if COLOSSAL in row:
            return None, "\n\n".join(str(row[key]) for key in ("instruction", "input") if row.get(key))
        chosen, rejected = column(row, "chosen"), column(row, "rejected")
        if chosen and rejected and not any(_matches(row, "prompt_key", None)):
            return None, _shared_start(place, chosen, rejected)
    key = _find_column(place, row, "prompt_key", config.prompt_key)
    return key, row[key]


def _shared_start(place: str, chosen: Any, rejected: Any) -> str | Messages:
    """The prompt of a preference pair that has it inside both sides."""
    if is_messages(chosen) and is_messages(rejected) and chosen[:-1] == rejected[:-1]:
        return chosen[:-1]
    if isinstance(chosen, str) and isinstance(rejected, str):
        shared = chosen[: next((i for i, c in enumerate(chosen) if rejected[i : i + 1] != c), None)]
        return shared[: max(shared.rfind(" "), shared.rfind("\n") + 1, 0)]  # whole words; a space starts the next
    raise UserError(f"{place}: there is no prompt column, and chosen and rejected differ before their last message.")


def _answer(place: str, row: dict[str, Any], config: DataConfig, is_needed: bool) -> Any:
    nested = {f"{k}.{inner}": v for k, outer in row.items() if isinstance(outer, dict) for inner, v in outer.items()}
    key = config.answer_key or "reward_model.ground_truth"  # verl's
    if key in nested:
        return nested[key]
    if is_needed or config.answer_key or len(list(_matches(row, "answer_key", None))) == 1:
        return row[_find_column(place, row, "answer_key", config.answer_key)]
    return None


def _matches(row: dict[str, Any], setting: str, given: str | None) -> Iterator[str]:
    for wanted in [[folded(given)]] if given else [_USUAL[setting], [_LAST_RESORT[setting]]]:
        if found := [name for name in row if folded(name) in wanted]:
            # Files with different columns, once joined, have each other's as empty cells.
            return iter([name for name in found if row[name] not in (None, "")] or found[:1])
    return iter(())


def _find_column(place: str, row: dict[str, Any], setting: str, given: str | None) -> str:
    matches = [given] if given is not None and given in row else list(_matches(row, setting, given))
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise UserError(f"{place}: the columns {' and '.join(map(repr, matches))} both fit. Set data.{setting}.")
    among = f"among {', '.join(f'{name!r:.40}' for name in row)}" if row else "beside the prompt"
    hint = next(filter(None, (nearest(name, row) for name in ([given] if given else _USUAL[setting]))), "")
    if given:
        raise UserError(f"{place}: data.{setting} is '{given}', which is not {among}.{hint}")
    raise UserError(f"{place}: no {setting.removesuffix('_key')} column {among}. Set data.{setting}.{hint}")


def as_chat(content: str | Messages) -> Messages:
    return [{"role": "user", "content": content}] if isinstance(content, str) else [*content]


def is_messages(content: Any) -> bool:
    """A message may lack text only where the assistant calls a tool."""
    return isinstance(content, list) and all(
        isinstance(m, dict) and "role" in m and (isinstance(m.get("content"), str | list) or m.get("tool_calls"))
        for m in content
    )
