"""Finding the prompt and the answer in a row."""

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
from rlhf.types import Messages

# In tiers: a later one counts only in a row that has no column of an earlier one.
_USUAL = {
    "prompt_key": (
        ("prompt", "question", "problem", "input", "query", "instruction", "messages"),
        ("text",),
        ("conversations", "conversation", "question_stem"),
    ),
    "answer_key": (("answer", "gold", "ground_truth", "solution", "target"), ("label",), ("answerkey",)),
}
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from)\1\s*:""")
MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
_MEDIA_PLACEHOLDER = re.compile(r"<\|?(image|video|audio)[\w ]*\|?>")


class Row(NamedTuple):
    place: str
    content: str | Messages
    columns: dict[str, Any]
    answer: Any
    tools: list[dict[str, Any]] | None = None

    @property
    def source(self) -> str | None:
        """verl's data_source or OpenRLHF's datasource."""
        name = column(self.columns, "data_source") or column(self.columns, "datasource")
        return None if name is None else str(name)


def raw_rows(sources: Sequence[str], config: DataConfig) -> Rows:
    given = [folded(key) for key in (config.prompt_key, config.answer_key) if key]
    known = {*given, *(name for tiers in _USUAL.values() for tier in tiers for name in tier), "chosen", "rejected"}
    for source in sources:
        is_empty = True
        for place, row in read_rows(source, known):
            is_empty = False
            yield place, row
        if is_empty:
            raise UserError(f"'{source}' has no rows.")


def load_rows(sources: Sequence[str], config: DataConfig, needs_answer: bool) -> list[Row]:
    return [parse_row(place, row, config, needs_answer) for place, row in raw_rows(sources, config)]


def parse_row(
    place: str, row: dict[str, Any], config: DataConfig, needs_answer: bool, shows_choices: bool = True
) -> Row:
    prompt_key, content = find_prompt(place, row, config)
    others = {name: value for name, value in row.items() if name != prompt_key}
    columns = others if prompt_key == "prompt" else dict(row)  # a reward may ask for `question` by that name
    names, reply = _by_folded_name(tuple(row)), None
    if isinstance(content, dict) and "stem" in content:  # as ARC was first published
        content, columns["choices"] = content["stem"], content.get("choices")
    elif "input" in names and prompt_key == names.get("instruction"):
        content = _alpaca_prompt(place, row, config)
    elif content and chats.is_sharegpt(content):
        content, reply = _sharegpt_prompt(place, row, content)
    content = _checked(place, content)
    answer = _answer(place, row if config.answer_key else others, config, needs_answer and reply is None)
    if shows_choices and isinstance(content, str) and (choices := column(columns, "choices")):
        content = with_choices(content, choices, answer)
    if not names.keys().isdisjoint(MEDIA_COLUMNS) and (found := _MEDIA_PLACEHOLDER.search(str(content))):
        raise UserError(f"{place}: the prompt refers to {found[0]}, and only text can reach the model.")
    content = chats.as_chat(content) if config.chat else content
    tools = chats.tools_of(place, row[names["tools"]]) if "tools" in names else None
    return Row(place, content, columns, reply if answer is None else answer, tools)


def _checked(place: str, content: Any) -> str | Messages:
    if content is None or content == [] or (isinstance(content, str) and not content.strip()):
        raise UserError(f"{place}: the prompt is empty.")
    if isinstance(content, str):
        if _CHAT_AS_TEXT.match(content):
            raise UserError(
                f"{place}: the prompt is a list of messages saved as text. Save chats as JSON Lines or Parquet."
            )
        return content
    if not chats.is_messages(content):
        raise UserError(f"{place}: a prompt is a string or a list of {{role, content}} messages, not {content!r:.80}.")
    return chats.plain_messages(place, content)


def _alpaca_prompt(place: str, row: dict[str, Any], config: DataConfig) -> Any:
    instruction, given = column(row, "instruction"), column(row, "input")
    has_input = isinstance(given, str | int | float) and given == given and str(given).strip()  # NaN is an empty cell
    if has_input and isinstance(instruction, str) and folded(config.answer_key or "") != "input":
        instruction = f"{instruction}\n\n{given}"
    history = column(row, "history") or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise UserError(f"{place}: history must be a list of [instruction, response] pairs, and is {history!r:.60}.")
    earlier = [
        {"role": r, "content": text} for pair in history for r, text in zip(("user", "assistant"), pair, strict=True)
    ]
    before = _system_message(row) + earlier
    return [*before, {"role": "user", "content": instruction}] if before else instruction


def _sharegpt_prompt(place: str, row: dict[str, Any], turns: list[dict[str, Any]]) -> tuple[Messages, Any]:
    """These conversations end with the reply, which is the row's answer and no part of its prompt."""
    messages = chats.from_sharegpt(place, turns)
    reply = messages.pop()["content"] if messages[-1]["role"] == "assistant" else None
    lacks_system = messages and messages[0]["role"] != "system"
    return _system_message(row) + messages if lacks_system else messages, reply or None


def _system_message(row: dict[str, Any]) -> Messages:
    text = column(row, "system")
    return [{"role": "system", "content": text}] if isinstance(text, str) and text.strip() else []


def column(row: dict[str, Any], name: str) -> Any:
    """In any letter case. None if there is none."""
    if name in row:
        return row[name]
    found = _by_folded_name(tuple(row)).get(folded(name))
    return None if found is None else row[found]


@lru_cache(maxsize=1024)  # the rows of a file have the same names
def _by_folded_name(names: tuple[str, ...]) -> dict[str, str]:
    return {folded(name): name for name in reversed(names)}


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
        if not (found := _matches(row, "prompt_key", None)):
            chosen, rejected = column(row, "chosen"), column(row, "rejected")
            if chosen and rejected:
                return None, chats.preference_prompt(place, chosen, rejected)
        elif len(found) == 1:
            return found[0], row[found[0]]
        elif sorted(map(folded, found)) == ["input", "instruction"]:  # Alpaca's
            return max(found, key=folded), column(row, "instruction")
    key = _find_column(place, row, "prompt_key", config.prompt_key)
    return key, row[key]


def _answer(place: str, row: dict[str, Any], config: DataConfig, is_needed: bool) -> Any:
    nested = {f"{k}.{inner}": v for k, outer in row.items() if isinstance(outer, dict) for inner, v in outer.items()}
    key = config.answer_key or "reward_model.ground_truth"  # verl's
    if key in nested:
        return nested[key]
    if not config.answer_key and len(found := _matches(row, "answer_key", None)) == 1:
        return row[found[0]]
    if is_needed or config.answer_key:
        return row[_find_column(place, row, "answer_key", config.answer_key)]
    return None


def _matches(row: dict[str, Any], setting: str, given: str | None) -> list[str]:
    found = _names_that_fit(tuple(row), setting, given)
    if len(found) < 2:
        return found
    # Files with different columns, once joined, have each other's as empty cells.
    return [name for name in found if row[name] not in (None, "")] or found[:1]


@lru_cache(maxsize=1024)
def _names_that_fit(names: tuple[str, ...], setting: str, given: str | None) -> list[str]:
    tiers = [(folded(given),)] if given else _USUAL[setting]
    return next(filter(None, ([name for name in names if folded(name) in tier] for tier in tiers)), [])


def _find_column(place: str, row: dict[str, Any], setting: str, given: str | None) -> str:
    matches = [given] if given is not None and given in row else _matches(row, setting, given)
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise UserError(f"{place}: the columns {' and '.join(map(repr, matches))} both fit. Set data.{setting}.")
    among = f"among {', '.join(f'{name!r:.40}' for name in row)}" if row else "beside the prompt"
    hint = next(filter(None, (nearest(name, row) for name in ([given] if given else _USUAL[setting][0]))), "")
    if given:
        raise UserError(f"{place}: data.{setting} is '{given}', which is not {among}.{hint}")
    if setting == "answer_key" and "output" in _by_folded_name(tuple(row)):
        hint = " If 'output' holds the answer, as in Alpaca's files, that is data.answer_key=output."
    raise UserError(f"{place}: no {setting.removesuffix('_key')} column {among}. Set data.{setting}.{hint}")
