"""Finding what sft, reward-model and dpo train on in a row."""

import json
import math
from contextlib import suppress
from typing import Any, NamedTuple

from rlhf.config.schema import DataConfig
from rlhf.data import chats
from rlhf.data.columns import Row, column, parse_row
from rlhf.data.tables import folded
from rlhf.errors import UserError, nearest
from rlhf.types import Columns, Messages

_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_COMPLETION_COLUMNS = ("completion", "output", "response", "answer", "solution", "target", "chosen")
_PROMPT_COLUMNS = ("prompt", "question", "problem", "input", "query", "instruction", *_CHAT_COLUMNS)
_STAND_IN = "(the prompt)"  # so that the rest of a row can be read where its prompt may be empty


class ExampleRow(NamedTuple):
    """A prompt and its replies are all text or all messages. The prompt of a whole text or chat is empty."""

    row: Row
    replies: tuple[str | Messages, ...]  # one for sft; for a pair, the chosen and the rejected
    margin: float = 0.0


def parse_sft_row(place: str, row: Columns, config: DataConfig) -> ExampleRow:
    row = _with_usual_roles(place, row)
    names = {folded(name): name for name, cell in row.items() if cell is not None}
    prompt_key = folded(config.prompt_key or "")
    is_split = config.answer_key or "completion" in names
    chat_key = next((name for name in (prompt_key or _CHAT_COLUMNS[0], *_CHAT_COLUMNS) if name in names), None)
    if chat_key and not is_split and isinstance(row[names[chat_key]], list) and prompt_key in ("", chat_key):
        messages = _as_messages(place, row[names[chat_key]], names[chat_key])
        awaits_reply = bool(messages) and messages[-1]["role"] != "assistant"
        if not awaits_reply or names.keys().isdisjoint(_COMPLETION_COLUMNS):
            return _whole_chat(place, row, messages, config)

    wanted = (folded(config.answer_key),) if config.answer_key else _COMPLETION_COLUMNS
    key = next((name for name in wanted if name in names), None)
    key = key or next((name for name in wanted if name in map(folded, row) and "text" not in names), None)
    has_prompt = prompt_key or not names.keys().isdisjoint(_PROMPT_COLUMNS)
    if key and (has_prompt or config.answer_key):
        return _prompt_and_completion(place, row, key, config)

    is_a_line = list(row) == ["prompt"] and (".txt" in place.lower() or place.startswith("<"))
    text_key = prompt_key or ("prompt" if is_a_line else "text")
    if not config.answer_key and text_key in map(folded, row) and isinstance(text := column(row, text_key) or "", str):
        return ExampleRow(Row(place, "", row, None), (text,))
    hint = nearest(config.answer_key or "completion", row) or nearest("messages", row) or nearest("text", row)
    raise UserError(
        f"{place}: sft needs a column text, a column messages, or a prompt and a completion, and the row has "
        f"{', '.join(map(repr, row)):.200}. Name other columns in data.prompt_key and data.answer_key.{hint}"
    )


def _with_usual_roles(place: str, row: Columns) -> Columns:
    """The role decides what is trained, so `Assistant` or `gpt` must not pass for a role that is not."""
    return {
        name: [message | {"role": chats.usual_role(place, message["role"])} for message in cell]
        if chats.is_messages(cell)
        else cell
        for name, cell in row.items()
    }


def _whole_chat(place: str, row: Columns, messages: Messages, config: DataConfig) -> ExampleRow:
    if not messages:
        return ExampleRow(Row(place, [], row, None), ([],))
    parsed = _parsed_with(place, row, messages, config)
    assert not isinstance(parsed.content, str)
    return ExampleRow(parsed._replace(content=[]), (_after_system(row, parsed.content),))


def _prompt_and_completion(place: str, row: Columns, key: str, config: DataConfig) -> ExampleRow:
    others = {name: cell for name, cell in row.items() if folded(name) != key}
    if column(row, "instruction") and column(row, "input") is None and column(row, "context"):  # Dolly's name for it
        others["input"] = column(row, "context")
    parsed = parse_row(place, others, config.model_copy(update={"answer_key": None}), needs_answer=False)
    completion = _reply(place, column(row, key), key)
    if isinstance(completion, str) and isinstance(parsed.content, str) and not parsed.images:
        is_spaced = parsed.content[-1:].isspace() or completion[:1].isspace()
        if key != "completion" and completion and not is_spaced:  # TRL's completion follows its prompt as it is
            completion = f" {completion}"
    elif not isinstance(completion, str) and completion[:1] and completion[0]["role"] in ("system", "user"):
        return ExampleRow(parsed._replace(content=[]), (completion,))  # it repeats the prompt
    return _of_one_form(parsed, (completion,))


def parse_pair_row(place: str, row: Columns, config: DataConfig) -> ExampleRow:
    row = _with_usual_roles(place, row)
    for side in ("chosen", "rejected"):
        if column(row, side) is None:
            filled = ", ".join(repr(name) for name, cell in row.items() if cell is not None)
            raise UserError(
                f"{place}: a pair needs chosen and rejected, and the row has no '{side}'. It has {filled:.200}."
            )
    chosen, rejected = (_reply(place, column(row, side), side) for side in ("chosen", "rejected"))
    others = {name: cell for name, cell in row.items() if folded(name) not in ("chosen", "rejected")}
    has_prompt = config.prompt_key or any(column(row, name) is not None for name in _PROMPT_COLUMNS)
    if isinstance(chosen, list) and isinstance(rejected, list) and (not has_prompt or _repeats_prompt(chosen)):
        shared = next((at for at, (one, other) in enumerate(zip(chosen, rejected, strict=False)) if one != other), None)
        shared = min(len(chosen), len(rejected)) - 1 if shared is None else shared
        if shared < 1 or any(side[shared]["role"] != "assistant" for side in (chosen, rejected)):
            raise UserError(
                f"{place}: chosen and rejected must share their first messages, and part at one of the assistant's. "
                "If they are the replies alone, add a prompt column."
            )
        parsed = _parsed_with(place, others, _raw_messages(place, column(row, "chosen"))[:shared], config)
        chosen, rejected = chosen[shared:], rejected[shared:]
    elif not has_prompt and isinstance(chosen, str) and isinstance(rejected, str):
        prompt = str(chats.preference_prompt(place, chosen, rejected))
        parsed = _parsed_with(place, others, prompt if prompt.strip() else _STAND_IN, config)
        parsed = parsed if prompt.strip() else parsed._replace(content=prompt)
        chosen, rejected = chosen.removeprefix(prompt), rejected.removeprefix(prompt)
    else:
        parsed = parse_row(place, others, config, needs_answer=False)
    return _of_one_form(parsed, (chosen, rejected))._replace(margin=_margin(place, column(row, "margin")))


def _repeats_prompt(side: Messages) -> bool:
    return bool(side) and side[0]["role"] in ("system", "user")


def _parsed_with(place: str, row: Columns, prompt: str | Messages, config: DataConfig) -> Row:
    """The row's tools, images and source, with this prompt."""
    others = {name: cell for name, cell in row.items() if folded(name) not in _PROMPT_COLUMNS}
    keys = config.model_copy(update={"prompt_key": "prompt", "answer_key": None})
    return parse_row(place, others | {"prompt": prompt}, keys, needs_answer=False, shows_choices=False)


def _of_one_form(row: Row, replies: tuple[str | Messages, ...]) -> ExampleRow:
    if isinstance(row.content, str) and not row.images and all(isinstance(reply, str) for reply in replies):
        return ExampleRow(row, replies)
    prompt = chats.as_chat(row.content)
    as_messages = tuple([{"role": "assistant", "content": each}] if isinstance(each, str) else each for each in replies)
    return ExampleRow(row._replace(content=_after_system(row.columns, prompt)), as_messages)


def _after_system(row: Columns, messages: Messages) -> Messages:
    """With the row's `system` column in front, and with each call's arguments as the object that templates expect."""
    system = column(row, "system")
    if isinstance(system, str) and system.strip() and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    return [_with_parsed_calls(message) for message in messages]


def _with_parsed_calls(message: Columns) -> Columns:
    if not isinstance(message.get("tool_calls"), list):
        return message
    calls = []
    for call in message["tool_calls"]:
        with suppress(
            KeyError, TypeError, ValueError, RecursionError
        ):  # OpenAI's files have the arguments as JSON text
            call = call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
        calls.append(call)
    return message | {"tool_calls": calls}


def _reply(place: str, cell: object, name: str) -> str | Messages:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, str | int | float):
        return str(cell)
    messages = chats.plain_messages(place, _as_messages(place, cell, name), images=[])
    return [_with_parsed_calls(message) for message in messages]


def _as_messages(place: str, cell: object, name: str) -> Messages:
    messages = _raw_messages(place, cell)
    if not chats.is_messages(messages):
        raise UserError(f"{place}: {name} must be a string or a list of {{role, content}} messages, not {cell!r:.80}.")
    return messages


def _raw_messages(place: str, cell: object) -> Messages:
    turns: list[Any] = cell if isinstance(cell, list) else [cell]
    return chats.from_sharegpt(place, turns) if chats.is_sharegpt(turns) else turns


def _margin(place: str, cell: object) -> float:
    if cell is None or cell == "":
        return 0.0
    with suppress(ValueError, TypeError, OverflowError):
        if isinstance(cell, str | int | float) and math.isfinite(margin := float(cell)):
            return margin
    raise UserError(f"{place}: margin must be a finite number, with a decimal point, and is {cell!r:.40}.")
