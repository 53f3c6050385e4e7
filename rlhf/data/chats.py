"""Chats and their tools as files store them, in the one form that a chat template takes."""

import json
import re
from typing import Any

from rlhf.errors import UserError
from rlhf.types import Messages

_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "model", "bard", "bing", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function"), "tool"),
    "system": "system",
}
_LIST_OF_OBJECTS = re.compile(r"\s*\[?\s*\{\s*[\"']")
# Where the assistant's turn starts, in a conversation that is one string.
_TURN_MARKER = re.compile(
    r"\b(?:Assistant|ASSISTANT):|^(?:#+ ?)?(?:[Aa]ssistant|Response|Answer|AI|Bot|GPT):\n?|\[/INST\]"
    r"|<\|im_start\|>assistant\n|<\|assistant\|>\n?|assistant<\|end_header_id\|>\n\n|<start_of_turn>model\n",
    re.MULTILINE,
)


def as_chat(content: str | Messages) -> Messages:
    return [{"role": "user", "content": content}] if isinstance(content, str) else [*content]


def is_messages(content: Any) -> bool:
    """A message may lack text only where the assistant calls a tool."""
    return isinstance(content, list) and all(
        isinstance(m, dict) and "role" in m and (isinstance(m.get("content"), (str, list)) or m.get("tool_calls"))
        for m in content
    )


def is_sharegpt(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(m, dict) and "from" in m and "value" in m for m in content)


def from_sharegpt(place: str, turns: list[dict[str, Any]]) -> Messages:
    messages = []
    for turn in turns:
        speaker = str(turn["from"]).lower()
        if speaker not in _SHAREGPT_ROLES:
            raise UserError(f"{place}: a turn is from {turn['from']!r:.40}, not one of {', '.join(_SHAREGPT_ROLES)}.")
        message = {"role": _SHAREGPT_ROLES[speaker], "content": turn["value"]}
        if speaker == "function_call":
            calls = _objects(place, "a function_call", turn["value"])
            message |= {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}
        messages.append(message)
    return messages


def plain_messages(place: str, messages: Messages) -> Messages:
    """With text for content, and without nulls."""
    if all(len(message) == 2 and isinstance(message.get("content"), str) for message in messages):
        return messages
    return [without_nulls(message) | {"content": _text_of(place, message.get("content"))} for message in messages]


def _text_of(place: str, content: Any) -> str:
    """A template that expects a string would print a list of parts as Python does."""
    if not isinstance(content, list):
        return content or ""
    parts = [{"text": part} if isinstance(part, str) else without_nulls(part) for part in content]
    for part in parts:
        kind = (
            part.get("type", "text" if "text" in part else next(iter(part), None)) if isinstance(part, dict) else None
        )
        if kind not in ("text", "input_text", "output_text") or not isinstance(part.get("text"), str):
            raise UserError(f"{place}: a message has a part of type {kind!r:.40}. Only text can reach the model.")
    return "".join(part["text"] for part in parts)


def without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others, as nulls, and a template would print them."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [without_nulls(inner) for inner in value] if isinstance(value, list) else value


def tools_of(place: str, given: Any) -> list[dict[str, Any]] | None:
    """Schemas, or their JSON text. A column of anything else, such as tools' names, is not for the template."""
    tools: list[dict[str, Any]] = []
    for item in given if isinstance(given, list) else [given]:
        if isinstance(item, str) and _LIST_OF_OBJECTS.match(item):
            tools += _objects(place, "the tools column", item)
        elif isinstance(item, dict):
            tools.append(item)
    return without_nulls(tools) or None


def _objects(place: str, what: str, text: Any) -> list[dict[str, Any]]:
    try:
        parsed = json.loads(text)
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{place}: {what} is not valid JSON ({error}).") from None
    objects = parsed if isinstance(parsed, list) else [parsed]
    if not all(isinstance(each, dict) for each in objects):
        raise UserError(f"{place}: {what} must hold JSON objects, and is {text!r:.60}.")
    return objects


def shared_words(chosen: str, rejected: str) -> str:
    shared = chosen[: next((i for i, c in enumerate(chosen) if rejected[i : i + 1] != c), None)]
    return shared[: max(shared.rfind(" "), shared.rfind("\n") + 1, 0)]  # a space starts the next word


def preference_prompt(place: str, chosen: Any, rejected: Any) -> str | Messages:
    """The prompt of a pair that has it inside both sides. Two replies may begin alike, and that is no part of it."""
    if isinstance(chosen, str) and isinstance(rejected, str):
        ends = [marker.end() for marker in _TURN_MARKER.finditer(chosen)]
        end = next((end for end in reversed(ends) if rejected.startswith(chosen[:end])), None)
        return shared_words(chosen, rejected) if end is None else chosen[:end]
    chosen, rejected = (from_sharegpt(place, side) if is_sharegpt(side) else side for side in (chosen, rejected))
    if is_messages(chosen) and is_messages(rejected) and without_nulls(chosen[:-1]) == without_nulls(rejected[:-1]):
        return chosen[:-1]
    raise UserError(f"{place}: there is no prompt column, and chosen and rejected differ before their last message.")
