"""An agent's calls, from its messages to token ids, and from what was sampled to trajectories.

The policy always sees the text that the chat template makes of the agent's messages. As far as that text repeats an
earlier call and its reply, their very ids are used again, and only the rest is tokenized.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from rlhf.envs.call_syntax import call_id
from rlhf.envs.chat_format import ChatFormat
from rlhf.envs.control_tokens import unescaped
from rlhf.envs.openai_format import ChatRequest, Message
from rlhf.envs.tools import ToolCall
from rlhf.errors import UserError
from rlhf.inference.text import decode_after
from rlhf.types import Columns, ImageFile, Images, Messages, Trajectory

_PLACE = "messages"


class _Known(NamedTuple):
    """A text, and the ids that it was read or sampled in."""

    text: str
    ids: list[int]
    images: Images | None = None

    @property
    def files(self) -> list[ImageFile]:
        return list(self.images.files) if self.images else []


class History:
    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._known: list[_Known] = []
        self._trajectories: list[Trajectory] = []  # in the order of their last replies

    def context_of(self, text: str, images: Sequence[tuple[ImageFile, str]] = ()) -> tuple[list[int], Images | None]:
        """Returns the ids of a call's text, with the tokens of its images, and where those lie."""
        chat, files = self._chat, [file for file, _ in images]
        starts = [
            known for known in self._known if text.startswith(known.text) and files[: len(known.files)] == known.files
        ]
        if not starts:
            return chat.images.extended([], None, text, images, chat.control.ids)
        longest = max(reversed(starts), key=lambda known: len(known.text))
        rest, new_images = text[len(longest.text) :], images[len(longest.files) :]
        return chat.images.extended(longest.ids, longest.images, rest, new_images, chat.control.following_ids)

    def add(self, prompt_text: str, reply: Trajectory) -> None:
        """A reply extends the trajectory that its prompt begins with, if that has its images. Or else it forks."""
        end_token = self._chat.end_token(reply)
        words = reply.response_ids[:-1] if end_token else reply.response_ids
        text = prompt_text + decode_after(self._chat.tokenizer, reply.prompt_ids, words)
        if words:
            self._known.append(_Known(text, reply.prompt_ids + words, reply.images))
        if end_token:  # the template may end a past turn with another token
            self._known.append(_Known(text + end_token, reply.prompt_ids + reply.response_ids, reply.images))

        for earlier in reversed(self._trajectories):
            ids = earlier.prompt_ids + earlier.response_ids
            if reply.prompt_ids[: len(ids)] == ids and reply.images == earlier.images:
                self._trajectories = [other for other in self._trajectories if other is not earlier]
                reply = earlier.with_observation(reply.prompt_ids[len(ids) :]).followed_by(reply)
                break
        self._trajectories.append(reply)

    def trajectories(self, tree: int) -> list[Trajectory]:
        return [replace(earlier, tree=None if earlier.images else tree) for earlier in self._trajectories]


def prompt_text(chat: ChatFormat, request: ChatRequest) -> str:
    """Escaped. Raises `UserError` if the template refuses the messages."""
    messages = _for_the_template(chat, request.messages)
    try:
        return chat.prompt_text(_PLACE, _with_calls(chat, messages, chat.syntax.writes_calls), request.schemas)
    except UserError:  # the template may lack the role "tool", or take only one call in a turn
        return chat.prompt_text(
            _PLACE, _with_results_from_the_user(_with_calls(chat, messages, False)), request.schemas
        )


def _for_the_template(chat: ChatFormat, messages: Sequence[Message]) -> Messages:
    """Returns the messages as a chat template takes them.

    Their `tool_calls` are still pairs of a `ToolCall` and its id.
    """
    calls: dict[str, tuple[ToolCall, str]] = {}  # by the agent's ids, which are random and so must not reach the text
    converted, count, is_opening = [], 0, True
    for message in messages:
        as_dict: Columns = {"role": "system" if message.role == "developer" else message.role, "content": message.text}
        for given in message.tool_calls or ():
            name, arguments = chat.control.escaped([given.function.name, given.function.arguments or {}])
            calls[given.id] = ToolCall(name, arguments), call_id(count)
            as_dict.setdefault("tool_calls", []).append(calls[given.id])
            count += 1
        if message.role == "tool":
            of_no_known_call = ToolCall(message.name or "", {}), call_id(count)
            call, own_id = calls.get(message.tool_call_id or "", of_no_known_call)
            as_dict |= {"name": unescaped(call.name), "tool_call_id": own_id}
        if reasoning := message.reasoning_content or message.reasoning:
            as_dict["reasoning_content"] = reasoning
            if not (message.text and message.tool_calls):  # gpt-oss has its own name, and refuses all three together
                as_dict["thinking"] = reasoning
        # The opening messages and the policy's own may use the tags of a reply. Any other is likely a tool's text.
        is_opening &= message.role not in ("assistant", "tool")
        converted.append(chat.control.escaped(as_dict, is_opening or message.role == "assistant"))
    return converted


def _with_calls(chat: ChatFormat, messages: Messages, for_the_template: bool) -> Messages:
    """Each call is left for the template to write, or else is written into the content in JSON."""
    converted = []
    for message in messages:
        as_dict = dict(message)
        pairs = as_dict.pop("tool_calls", ())
        if pairs and for_the_template:
            as_dict["tool_calls"] = [chat.syntax.in_a_message(call, own_id) for call, own_id in pairs]
        else:
            for call, _ in pairs:
                written = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
                as_dict["content"] += f"<tool_call>{written}</tool_call>"
        converted.append(as_dict)
    return converted


def _with_results_from_the_user(messages: Messages) -> Messages:
    converted: Messages = []
    for is_result, members in groupby(messages, key=lambda message: message["role"] == "tool"):
        if is_result:
            converted.append({"role": "user", "content": "\n".join(message["content"] for message in members)})
        else:
            converted += members
    return converted
