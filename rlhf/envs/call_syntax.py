"""Finding how a model calls tools: a known call is written by its chat template, and each parser tries to read it."""

import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from rlhf.envs.replies import REASONING_TAGS, ReplyReader
from rlhf.envs.response_templates import candidates
from rlhf.envs.tools import ToolCall, calls_in_json
from rlhf.errors import UserError
from rlhf.types import Columns, Messages, Tokenizer

# Renders messages with tools. The last argument says whether to add the prompt for the assistant's turn.
Render = Callable[[Messages, Sequence[object], bool], str]

QUESTION = [{"role": "user", "content": "?"}]
_KNOWN_CALL = ToolCall("get_forecast", {"city": "San Jose", "days": 3})
_KNOWN_TOOL = {
    "type": "function",
    "function": {
        "name": _KNOWN_CALL.name,
        "description": "Gives the weather.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Where."},
                "days": {"type": "integer", "description": "For how long."},
            },
            "required": ["city", "days"],
        },
    },
}
_HALF_A_TAG = re.compile(r"[<\[][^<>\[\]]*\Z")


@dataclass(frozen=True)
class CallSyntax:
    reader: ReplyReader
    has_place_for_tools: bool = False  # the template shows the model their schemas
    writes_calls: bool = False  # the template writes a message's `tool_calls`, in a form that `reader` can read
    takes_arguments_as_text: bool = False  # as JSON, and not as a mapping
    unreadable_call: str | None = None  # the known call as the template writes it, if no parser can read that

    def in_a_message(self, call: ToolCall, call_id: str) -> Columns:
        arguments = json.dumps(call.arguments, ensure_ascii=False) if self.takes_arguments_as_text else call.arguments
        return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def check(self) -> None:
        if self.has_place_for_tools and self.unreadable_call:
            raise UserError(
                f"The chat template writes a tool call as {self.unreadable_call!r:.200}, which no known parser can "
                "read back, so no tool would ever run. Give the tokenizer a response_template, or set "
                "env.tool_syntax=json to describe the tools in words and have them called in JSON."
            )


def call_id(number: int) -> str:
    return f"call{number:05d}"  # Mistral's templates demand nine letters or digits


def json_syntax(tokenizer: Tokenizer) -> CallSyntax:
    """Returns the syntax that suits any template: tools are described in words, and called in JSON between <tool_call>
    tags.
    """
    return CallSyntax(ReplyReader(None, [tag for tag in REASONING_TAGS if tag in str(tokenizer.chat_template)]))


def find_syntax(tokenizer: Tokenizer, render: Render, control_tokens: Sequence[str]) -> CallSyntax:
    syntax = json_syntax(tokenizer)
    try:
        prompt = render(QUESTION, [_KNOWN_TOOL], True)
    except UserError:
        return syntax
    syntax = replace(syntax, has_place_for_tools=_KNOWN_CALL.name in prompt)

    written = ""
    for as_text in (False, True):
        syntax = replace(syntax, takes_arguments_as_text=as_text)
        turn = {"role": "assistant", "content": "", "tool_calls": [syntax.in_a_message(_KNOWN_CALL, call_id(0))]}
        with suppress(UserError):
            written = _after(prompt, render([*QUESTION, turn], [_KNOWN_TOOL], False)).strip()
        if _KNOWN_CALL.name in written:
            break
    else:
        return syntax

    end_token = max((token for token in control_tokens if written.endswith(token)), key=len, default=" ")
    text = written.removesuffix(end_token)
    for template in candidates(tokenizer):
        reader = replace(syntax.reader, response_template=template)
        if reader.own_calls(text, end_token, [_KNOWN_TOOL]) == [_KNOWN_CALL]:
            return replace(syntax, reader=reader, writes_calls=True)
    if calls_in_json(text) == [_KNOWN_CALL]:
        return replace(syntax, writes_calls=True)
    return replace(syntax, unreadable_call=written)


def _after(prompt: str, whole: str) -> str:
    """A prompt may end in what a finished turn does not have, such as an open <think>."""
    shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071  (these are texts, not paths)
    return whole[len(shared if shared == prompt else _HALF_A_TAG.sub("", shared)) :]
