"""Anthropic's Messages API as JSON, translated to and from chat completions."""

import json
import secrets
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from rlhf.envs.openai_format import MAX_MESSAGES, MODEL_NAME, ChatRequest, Completion, named_event, parse_request
from rlhf.types import Columns, Messages

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class ImageSource(BaseModel):
    type: Literal["base64", "url"]
    media_type: str = ""
    data: str = ""
    url: str = ""


class Block(BaseModel):
    type: Literal["text", "image", "thinking", "tool_use", "tool_result"]
    text: str = ""
    source: ImageSource | None = None
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Columns = {}
    tool_use_id: str = ""
    content: "str | list[Block]" = ""


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class Tool(BaseModel):
    name: str
    description: str | None = None
    input_schema: Columns


class ToolChoice(BaseModel):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    disable_parallel_tool_use: bool = False


class MessagesRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: Annotated[list[Turn], Field(min_length=1, max_length=MAX_MESSAGES)]
    model: str = MODEL_NAME
    system: str | list[Block] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice = ToolChoice()
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None

    def as_chat(self) -> ChatRequest:
        system = [{"role": "system", "content": _content_of(self.system)}] if self.system else []
        functions = [
            {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
            for tool in self.tools or ()
        ]
        chat = {
            "messages": system + [message for turn in self.messages for message in _messages_of(turn)],
            "tools": [{"type": "function", "function": function} for function in functions],
            "tool_choice": self.tool_choice.type if self.tool_choice.type in ("auto", "none") else "required",
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
        }
        return parse_request(ChatRequest, (self.model_extra or {}) | chat)


def _messages_of(turn: Turn) -> Messages:
    """The results of tools are blocks of the user's turn, and become messages of their own before it."""
    blocks = turn.content if isinstance(turn.content, list) else []
    results = [
        {"role": "tool", "tool_call_id": block.tool_use_id, "content": _content_of(block.content)}
        for block in blocks
        if block.type == "tool_result"
    ]
    calls = [block for block in blocks if block.type == "tool_use"]
    message = {
        "role": turn.role,
        "content": _content_of(turn.content),
        "reasoning_content": "".join(block.thinking for block in blocks),
        "tool_calls": [{"id": call.id, "function": {"name": call.name, "arguments": call.input}} for call in calls],
    }
    return results if results and not message["content"] else [*results, message]


def _content_of(content: str | list[Block]) -> str | list[Columns]:
    if isinstance(content, str):
        return content
    parts: list[Columns] = []
    for block in content:
        if block.type == "text":
            parts.append({"type": "text", "text": block.text})
        elif source := block.source:
            url = source.url if source.type == "url" else f"data:{source.media_type};base64,{source.data}"
            parts.append({"type": "image_url", "image_url": {"url": url}})
    return parts


def message_of(completion: Completion, model: str) -> dict[str, Any]:
    reply, finish_reason, tokens = completion.choices[0]
    blocks: list[Columns] = []
    if reply.reasoning:
        blocks.append({"type": "thinking", "thinking": reply.reasoning, "signature": ""})
    if reply.content or not reply.calls:
        blocks.append({"type": "text", "text": reply.content})
    for name, arguments, _ in reply.calls:
        blocks.append({"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": name, "input": arguments})
    return {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": blocks,
        "stop_reason": _STOP_REASONS[finish_reason],
        "stop_sequence": None,
        "usage": {"input_tokens": completion.prompt_tokens, "output_tokens": tokens},
    }


def events_of(message: Columns) -> Iterator[str]:
    """A whole message as server-sent events."""
    yield named_event("message_start", message=message | {"content": [], "stop_reason": None})
    for index, block in enumerate(message["content"]):
        kind = block["type"]
        if kind == "tool_use":
            empty, delta = (
                block | {"input": {}},
                {"type": "input_json_delta", "partial_json": json.dumps(block["input"])},
            )
        else:
            empty, delta = block | {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}
        yield named_event("content_block_start", index=index, content_block=empty)
        yield named_event("content_block_delta", index=index, delta=delta)
        yield named_event("content_block_stop", index=index)
    ending = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    yield named_event("message_delta", delta=ending, usage=message["usage"])
    yield named_event("message_stop")
