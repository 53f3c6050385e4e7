"""A model's chat template, as episodes use it: to offer tools, to read a turn, and to add an observation."""

import copy
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from rlhf.data.chats import as_chat
from rlhf.data.prompts import render, render_turns
from rlhf.envs.call_syntax import QUESTION, CallSyntax, call_id, find_syntax, json_syntax
from rlhf.envs.control_tokens import ControlTokens, unescaped
from rlhf.envs.images import NO_IMAGES, EpisodeImages, for_the_template
from rlhf.envs.replies import Reply
from rlhf.envs.tools import UNKNOWN_TOOL, ToolCall
from rlhf.errors import UserError
from rlhf.types import Messages, Tokenizer, Trajectory

_PLACEHOLDER = "\u2063turn\u2063"  # stands for the policy's words in a chat that is only rendered
_PROMPT_END_TOKENS = 24  # enough to show whether a prompt has opened the reasoning
_TOOLS_IN_WORDS = (
    "You can call these tools:\n{}\nTo call one, write "
    '<tool_call>{{"name": "NAME", "arguments": {{"ARGUMENT": "VALUE"}}}}</tool_call>'
)


class ChatFormat:
    """The texts that it takes and gives may be escaped, as `ControlTokens` does it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template_kwargs: Mapping[str, object],
        uses_own_syntax: bool,
        images: EpisodeImages = NO_IMAGES,
    ) -> None:
        self.images = images
        self.tokenizer, self.control = tokenizer, ControlTokens(tokenizer)
        self.template_kwargs, self._uses_own_syntax = dict(template_kwargs), uses_own_syntax

    def with_variables(self, variables: Mapping[str, object] | None) -> "ChatFormat":
        """Returns the format for a row that sets some of the template's variables itself."""
        if not variables:
            return self
        own = copy.copy(self)
        own.template_kwargs = {**self.template_kwargs, **variables}
        return own

    @cached_property
    def syntax(self) -> CallSyntax:
        if not self._uses_own_syntax:
            return json_syntax(self.tokenizer)

        def rendered(chat: Messages, tools: Sequence[object], prompts_for_a_turn: bool) -> str:
            return render_turns(self.tokenizer, chat, self._kwargs(tools), prompts_for_a_turn)

        return find_syntax(self.tokenizer, rendered, self.control.texts)

    def prompt_text(self, place: str, content: str | Messages, tools: Sequence[Any] = ()) -> str:
        if not tools or self.syntax.has_place_for_tools:
            content = content if isinstance(content, str) else for_the_template(content)
            return render(self.tokenizer, content, place, self._kwargs(self.control.escaped(list(tools))))
        first, *rest = as_chat(content)
        schemas = "\n".join(json.dumps(tool.get("function", tool)) for tool in tools)
        description = _TOOLS_IN_WORDS.format(self.control.escaped(schemas))
        return self.prompt_text(place, [first | {"content": f"{description}\n\n{first['content']}"}, *rest])

    def read(self, action: Trajectory, text: str, tools: Sequence[object]) -> Reply:
        """`text` is that of the action. With no `tools`, nothing in it is taken for a call."""
        prompt_end = self.tokenizer.decode(action.prompt_ids[-_PROMPT_END_TOKENS:])
        return self.syntax.reader.read(prompt_end, text, self.end_token(action), tools)

    def end_token(self, action: Trajectory) -> str:
        """The text of the token that ended a turn, or nothing if the turn was cut off."""
        return self.tokenizer.decode(action.response_ids[-1:]) if action.finish == "eos" else ""

    def text_between_turns(self, place: str, messages: Messages, eos_ids: Sequence[int], follows_calls: bool) -> str:
        """What the template puts between the policy's words and its next turn, found on a stand-in for the past."""
        if follows_calls and self.syntax.writes_calls and messages[0]["role"] == "tool":
            results = [message for message in messages if message["role"] == "tool"]
            for called in (results, results[:1]):  # some templates take only one call in a turn
                with suppress(UserError):
                    return self._text_after_calls(place, called, messages, eos_ids)
        past = [*QUESTION, {"role": "assistant", "content": _PLACEHOLDER}]
        try:
            text = self.prompt_text(place, past + messages)
        except UserError:  # the template lacks the messages' role, such as "tool"
            text = self.prompt_text(place, past + as_chat(self.joined_text(messages) or "."))
        if _PLACEHOLDER not in text:
            raise UserError("The chat template drops earlier assistant turns, so it cannot serve an environment.")
        return text.partition(_PLACEHOLDER)[2]

    def joined_text(self, messages: Messages) -> str:
        """Escaped anew, since two harmless texts may spell a control token between them."""
        return self.control.escaped("".join(unescaped(message["content"]) for message in messages))

    def _text_after_calls(self, place: str, results: Messages, messages: Messages, eos_ids: Sequence[int]) -> str:
        """Returns the text that follows a turn of tool calls.

        Here the stand-in has to call the tools, since templates write a result from the call that it answers.
        """
        calls = [
            self.syntax.in_a_message(
                ToolCall(result.get("name", UNKNOWN_TOOL), {"text": _PLACEHOLDER}), call_id(number)
            )
            for number, result in enumerate(results)
        ]
        past: Messages = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}]
        answers = [message | {"tool_call_id": call_id(number)} for number, message in enumerate(messages)]
        before = render_turns(self.tokenizer, past, self.template_kwargs, prompts_for_a_turn=False)
        if _PLACEHOLDER not in before:
            raise UserError("The chat template drops a call's arguments.")
        count = before.count(_PLACEHOLDER)
        before, after = (
            text.split(_PLACEHOLDER, count)[-1] for text in (before, self.prompt_text(place, past + answers))
        )

        # Both begin with what closes the call. The policy writes that itself, up to the token that ends its turn.
        closing = len(os.path.commonprefix([before, after]))  # noqa: RUF071  (these are texts, not paths)
        end_tokens = {self.tokenizer.decode([token]) for token in eos_ids}.intersection(self.control.texts)
        ends = [position for token in end_tokens if 0 <= (position := after.find(token)) <= closing]
        return after[min(ends, default=closing) :]

    def _kwargs(self, tools: Sequence[object]) -> dict[str, object]:
        return self.template_kwargs | ({"tools": list(tools)} if tools else {})
