"""Converting chats and tools from the forms in which files store them to the form that a chat template takes.

Here and throughout this package, `place` is a row's file and line, with which an error about the row begins.
"""

import json
import os
import re
from typing import Any, TypeGuard

from rlhf.errors import UserError, nearest
from rlhf.types import Columns, Messages

IMAGE = "<image>"  # where an image stands in a message's text, as verl writes it
IMAGE_KEYS = ("bytes", "image", "image_url", "path", "url")  # under which an object may hold an image
_USUAL_ROLES = ("system", "user", "assistant", "tool")
_OTHER_NAMES_OF_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai"), "assistant")
_SHAREGPT_ROLES = {
    **{role: role for role in _USUAL_ROLES},
    **_OTHER_NAMES_OF_ROLES,
    **dict.fromkeys(("bard", "bing", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function"), "tool"),
}
_LIST_OF_OBJECTS = re.compile(r"\s*\[?\s*\{\s*[\"']")
# Where the assistant's turn starts, in a conversation that is one string.
_TURN_MARKER = re.compile(
    r"\b(?:Assistant|ASSISTANT):|^(?:#+ ?)?(?:[Aa]ssistant|Response|Answer|AI|Bot|GPT):\n?|\[/INST\]"
    r"|<\|im_start\|>assistant\n|<\|assistant\|>\n?|assistant<\|end_header_id\|>\n\n|<start_of_turn>model\n",
    re.MULTILINE,
)


def as_chat(content: str | Messages) -> Messages:
    """A new list of messages, in which a string is the user's message."""
    return [{"role": "user", "content": content}] if isinstance(content, str) else [*content]


def is_messages(content: object) -> TypeGuard[Messages]:
    return isinstance(content, list) and all(map(_is_message, content))


def _is_message(message: object) -> bool:
    """A message may lack content only where the assistant calls a tool."""
    if not isinstance(message, dict) or "role" not in message:
        return False
    return isinstance(message.get("content"), (str, list)) or bool(message.get("tool_calls"))


def is_sharegpt(content: object) -> TypeGuard[Messages]:
    """Whether `content` is a list of ShareGPT's turns, which have `from` and `value` for `role` and `content`."""
    if not isinstance(content, list):
        return False
    return all(isinstance(turn, dict) and "from" in turn and "value" in turn for turn in content)


def from_sharegpt(place: str, turns: Messages) -> Messages:
    messages = []
    for turn in turns:
        speaker = str(turn["from"]).lower()
        if speaker not in _SHAREGPT_ROLES:
            raise UserError(
                f"{place}: a turn is from {turn['from']!r:.40}, which is not a known speaker. "
                f"Use one of {', '.join(_SHAREGPT_ROLES)}."
            )
        message = {"role": _SHAREGPT_ROLES[speaker], "content": turn["value"]}
        if speaker == "function_call":
            calls = _parse_objects(place, "a function_call", turn["value"])
            message |= {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}
        messages.append(message)
    return messages


def usual_role(place: str, role: object) -> str:
    """The role as templates spell it. One that only some templates know, such as `ipython`, stays as it is."""
    name = str(role).strip().lower()
    if name in _USUAL_ROLES or name in _OTHER_NAMES_OF_ROLES:
        return _OTHER_NAMES_OF_ROLES.get(name, name)
    if hint := nearest(name, _USUAL_ROLES, least_likeness=0.75):
        raise UserError(f"{place}: a message has the role {role!r:.40}.{hint}")
    return str(role)


def plain_messages(place: str, messages: Messages, images: list[object] | None = None) -> Messages:
    """The messages with a string as each one's content, and with no keys whose value is null.

    Given a list of `images`, each image part becomes a placeholder, and the list gets its image or None.
    """
    if all(len(message) == 2 and isinstance(message.get("content"), str) for message in messages):
        return messages
    return [_plain_message(place, message, images) for message in messages]


def _plain_message(place: str, message: Columns, images: list[object] | None) -> Columns:
    content = message.get("content")
    if isinstance(content, list):  # a template that expects a string would print the list as Python does
        content = "".join(_text_of_part(place, part, images) for part in content)
    return without_nulls(message) | {"content": content or ""}


def _text_of_part(place: str, part: object, images: list[object] | None) -> str:
    if isinstance(part, str):
        return part
    fields = without_nulls(part) if isinstance(part, dict) else {}
    implied_type = "text" if "text" in fields else next(iter(fields), None)
    part_type = fields.get("type", implied_type)
    if images is not None and part_type in ("image", "image_url", "input_image"):
        images.append(next((fields[key] for key in IMAGE_KEYS if key in fields), None))
        return IMAGE
    if part_type not in ("text", "input_text", "output_text") or not isinstance(fields.get("text"), str):
        reach = "text" if images is None else "text and images"
        raise UserError(f"{place}: a message has a part of type {part_type!r:.40}. Only {reach} can reach the model.")
    return fields["text"]


def placeholder_count(content: str | Messages) -> int:
    return sum(message["content"].count(IMAGE) for message in as_chat(content))


def as_parts(text: str) -> list[Columns]:
    """A message's content as a vision-language model's template takes it."""
    pieces = [piece for piece in re.split(f"({IMAGE})", text) if piece] or [""]
    return [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]


def without_nulls(value: Any) -> Any:
    """Drop null keys at any depth. Parquet pads each object with the others' keys, and a template would print them."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [without_nulls(inner) for inner in value]
    return value


def tools_of(place: str, cell: object) -> list[Columns] | None:
    """The tool schemas in a row's `tools` column, which may hold them as JSON text.

    Anything else in the column, such as the tools' names, is not for the chat template and is passed over.
    """
    items = cell if isinstance(cell, list) else [cell]
    tools: list[Columns] = []
    for item in items:
        if isinstance(item, str) and _LIST_OF_OBJECTS.match(item):
            tools += _parse_objects(place, "the tools column", item)
        elif isinstance(item, dict):
            tools.append(item)
    return without_nulls(tools) or None


def _parse_objects(place: str, what: str, text: str) -> list[Columns]:
    """The objects in a JSON text that is one object or a list of objects."""
    try:
        parsed = json.loads(text)
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{place}: {what} is not valid JSON ({error}).") from None
    objects = parsed if isinstance(parsed, list) else [parsed]
    if not all(isinstance(each, dict) for each in objects):
        raise UserError(f"{place}: {what} must hold JSON objects, but is {text!r:.60}.")
    return objects


def shared_words(chosen: str, rejected: str) -> str:
    """The whole words with which both texts begin."""
    prefix = os.path.commonprefix([chosen, rejected])  # noqa: RUF071  (these are texts, not paths)
    end = max(prefix.rfind(" "), prefix.rfind("\n") + 1, 0)  # a space belongs to the next word
    return prefix[:end]


def preference_prompt(place: str, chosen: object, rejected: object) -> str | Messages:
    """The prompt of a preference pair in which each side holds the prompt followed by a reply."""
    if isinstance(chosen, str) and isinstance(rejected, str):
        # The two replies may begin alike, so the start of the last shared assistant turn is the better guide.
        for marker in reversed(list(_TURN_MARKER.finditer(chosen))):
            prompt = chosen[: marker.end()]
            if rejected.startswith(prompt):
                return prompt
        return shared_words(chosen, rejected)
    if is_sharegpt(chosen):
        chosen = from_sharegpt(place, chosen)
    if is_sharegpt(rejected):
        rejected = from_sharegpt(place, rejected)
    if is_messages(chosen) and is_messages(rejected) and without_nulls(chosen[:-1]) == without_nulls(rejected[:-1]):
        return chosen[:-1]
    raise UserError(
        f"{place}: there is no prompt column, and chosen and rejected differ before their last message. "
        "Add a prompt column, or name one in data.prompt_key."
    )
