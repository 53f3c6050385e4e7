"""Messages, from each form in which files store them to the one form that a chat template takes.

Here and throughout this package, `place` is a row's file and line, with which an error about the row begins.
"""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any, TypeGuard

from rlhf.data.fields import Fields, is_filled
from rlhf.errors import nearest
from rlhf.types import Columns, Messages

IMAGE = "<image>"  # where an image stands in a message's text, as verl writes it
IMAGE_KEYS = ("bytes", "image", "image_url", "path", "url")  # under which an object may hold an image
IMAGE_COLUMNS = tuple(
    f"{noun}{suffix}"
    for noun in ("image", "img")
    for suffix in ("s", "", "_paths", "_path", "_files", "_file", "_urls", "_url")
)
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_USUAL_ROLES = ("system", "user", "assistant", "tool")
_ROLES = {
    **{role: role for role in _USUAL_ROLES},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "bard", "bing", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function"), "tool"),
}
# The names under which tools say how much a turn counts in the loss. The last says it the other way round.
WEIGHT_KEYS = (
    *("weight", "loss", "train", "training", "trainable", "loss_scale", "loss_weight", "sample_weight"),
    *("loss_mask", "step_loss_mask", "masked"),
)
_ABOUT_TRAINING = re.compile("loss|train|weight|mask|learn|label")
_OBJECT_AS_TEXT = re.compile(r"""\s*\[?\s*\{\s*["']""")
_CHAT_AS_TEXT = re.compile(
    r"""\s*\[\s*\{\s*(["'])(role|content|from)\1\s*:.*?(["'])(role|content|value)\3\s*:""", re.DOTALL
)


def as_chat(content: str | Messages, role: str = "user") -> Messages:
    """A new list of messages, in which a string is the message of `role`."""
    return [{"role": role, "content": content}] if isinstance(content, str) else [*content]


def is_messages(content: object) -> TypeGuard[Messages]:
    """Whether `content` is a list of {role, content}. A message may lack content only where it calls a tool."""
    return isinstance(content, list) and all(
        isinstance(part, dict) and "role" in part and (isinstance(part.get("content"), str | list) or _calls_in(part))
        for part in content
    )


def is_sharegpt(content: object) -> TypeGuard[Messages]:
    """Whether `content` is a list of ShareGPT's turns, which have `from` and `value` for `role` and `content`."""
    return isinstance(content, list) and all(
        isinstance(part, dict) and "from" in part and "value" in part for part in content
    )


def literal(cell: Any) -> Any:
    """The value that a cell spells in JSON or, as pandas saves it, in Python. Any other cell is returned as it is."""
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(re.sub(r"(?<=[}\]])\n (?=[{\[])", ", ", cell.strip()))  # NumPy writes no commas
    return cell


def turns_in(fields: Fields, cell: Any) -> Any:
    """A cell's messages as a list, though they were saved as text or as a lone one. Any other cell is unchanged."""
    if isinstance(cell, str) and not _OBJECT_AS_TEXT.match(cell):
        return cell
    value = literal(cell)
    turns = [value] if isinstance(value, dict) else value
    if not isinstance(cell, str):
        return turns if is_messages(turns) or is_sharegpt(turns) else cell
    speakers = (
        [turn.get("role", turn.get("from")) for turn in turns if isinstance(turn, dict)]
        if isinstance(turns, list)
        else []
    )
    if any(str(speaker).lower() in _ROLES for speaker in speakers):  # text that only looks alike has no known speaker
        return turns
    if value is cell and _CHAT_AS_TEXT.match(cell):
        raise fields.error(f"{cell!r:.60} is a list of messages saved as text, and is cut off or damaged.")
    return cell


def read_content(fields: Fields, what: str, cell: object) -> str | Messages:
    """A cell as text, or as messages. Each message then has a usual role and a string as its content.

    The images of a message are under its key `images`, with None for each that the row's column is to supply.
    """
    turns = turns_in(fields, cell)
    if isinstance(turns, str):
        return turns
    if not (is_messages(turns) or is_sharegpt(turns)):
        raise fields.error(f"{what} must be a string or a list of {{role, content}} messages, not {cell!r:.80}.")
    return [turn if _is_plain(turn) else _message(fields, turn) for turn in turns]


def plain_messages(place: str, messages: Messages) -> Messages:
    """Messages that did not come from a file, read alike. No image can come this way."""
    fields = Fields(place, {})
    read = as_chat(read_content(fields, "a chat", messages))
    if any("images" in message for message in read):
        raise fields.error("a message has a part of type 'image'. Only text can reach the model.")
    return read


def _is_plain(turn: Columns) -> bool:
    return len(turn) == 2 and turn.get("role") in _USUAL_ROLES and isinstance(turn.get("content"), str)


def _message(fields: Fields, turn: Columns) -> Columns:
    message = {key: value for key, value in without_nulls(turn).items() if key.lower() not in fields.ignored}
    is_from_sharegpt = "role" not in turn
    speaker, content = (
        message.pop("from" if is_from_sharegpt else "role", ""),
        message.pop("value" if is_from_sharegpt else "content", ""),
    )
    name = str(speaker).strip().lower()
    hint = "" if name in _ROLES else nearest(name, _USUAL_ROLES, least_likeness=0.75)
    if hint or (name not in _ROLES and (is_from_sharegpt or not name)):  # a role such as ipython is the template's own
        raise fields.error(f"a message has the role {speaker!r:.40}, which is not one of {', '.join(_ROLES)}.{hint}")

    calls = objects_in(fields, "a tool call", content if name == "function_call" else _calls_in(message))
    message = {key: value for key, value in message.items() if key not in ("tool_calls", "function_call")}
    if calls:
        message["tool_calls"] = list(map(_as_a_call, calls))

    images: list[object] = []
    parts = content if isinstance(content, list) else [str(content)]
    text = "" if name == "function_call" else "".join(_text_of_part(fields, part, images) for part in parts)
    for key in IMAGE_COLUMNS:
        if beside := images_in(message.pop(key, None)):
            if images and None not in images:
                raise fields.error(f"a message has images both in its content and under '{key}'. Keep one of the two.")
            images, text = beside, text if IMAGE in text else IMAGE * len(beside) + text
    return {"role": _ROLES.get(name, speaker), "content": text, **message, **({"images": images} if images else {})}


def _calls_in(message: Columns) -> object:
    return message.get("tool_calls") or message.get("function_call")  # the latter is OpenAI's older form


def _as_a_call(call: Columns) -> Columns:
    """A tool call with its arguments as the object that templates expect. OpenAI's files have them as JSON text."""
    call = call if isinstance(call.get("function"), dict) else {"type": "function", "function": call}
    arguments = literal(call["function"].get("arguments"))
    return call | {"function": call["function"] | {"arguments": arguments}} if isinstance(arguments, dict) else call


def _text_of_part(fields: Fields, part: object, images: list[object]) -> str:
    """An image part becomes a placeholder, and `images` gets its image or None."""
    if isinstance(part, str):
        return part
    keys = part if isinstance(part, dict) else {}
    kind = keys.get("type", "text" if "text" in keys else next(iter(keys), None))
    if kind in ("image", "image_url", "input_image"):
        images.append(next((keys[key] for key in IMAGE_KEYS if key in keys), None))
        return IMAGE
    if kind not in ("text", "input_text", "output_text") or not isinstance(keys.get("text"), str):
        raise fields.error(f"a message has a part of type {kind!r:.40}. Only text and images can reach the model.")
    if flags := [key for key in keys if _ABOUT_TRAINING.search(key) and key not in fields.ignored]:
        raise fields.error(
            f"a part of a message has '{flags[0]}', but a turn is trained whole. List it in data.ignore."
        )
    return keys["text"]


def images_in(cell: object) -> list[object]:
    if isinstance(cell, str) and cell.startswith("["):
        cell = literal(cell)
    return [item for item in (cell if isinstance(cell, list) else [cell]) if is_filled(item)]


def without_images(messages: Messages) -> Messages:
    return [{key: value for key, value in message.items() if key != "images"} for message in messages]


def with_weight(fields: Fields, message: Columns) -> Columns:
    """An assistant's message with all its flags as one `weight`. A flag that is not understood is refused."""
    weight, rest = 1.0, {}
    for key, value in message.items():
        if key.lower() in WEIGHT_KEYS:
            weight *= weight_of(fields, key, value)
        elif isinstance(value, bool) or _ABOUT_TRAINING.search(key.lower()):
            raise fields.error(
                f"an assistant's message has '{key:.40}': {value!r:.40}, which may say whether to train on it. If it "
                f"does, write it as 'weight': 0 or 1. If not, set data.ignore={key:.40}."
            )
        else:
            rest[key] = value
    return rest if weight == 1 else rest | {"weight": weight}


def weight_of(fields: Fields, key: str, cell: object) -> float:
    value = literal(cell.strip().lower()) if isinstance(cell, str) else cell
    is_a_flag = not re.search("weight|scale", key.lower())
    if not (isinstance(value, int | float) and (value in (0, 1) if is_a_flag else 0 <= value < math.inf)):
        wanted = "true or false" if is_a_flag else "a number from 0"
        raise fields.error(
            f"'{key}' says how much is trained, so it must be {wanted}, and is {cell!r:.40}. "
            f"If it means something else, set data.ignore={key}."
        )
    return float(not value if key.lower() == "masked" else value)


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


def objects_in(fields: Fields, what: str, cell: object) -> list[Columns]:
    """The objects in a cell that has one or a list of them, each perhaps saved as text. Other items are passed over."""
    objects: list[Columns] = []
    for item in cell if isinstance(cell, list) else [cell]:
        if isinstance(item, str) and _OBJECT_AS_TEXT.match(item):
            if (value := literal(item)) is item:
                raise fields.error(f"{what} is not valid JSON: {item!r:.60}.")
            objects += objects_in(fields, what, value)
        elif isinstance(item, dict):
            objects.append(without_nulls(item))
    return objects
