"""OpenAI's Responses API as JSON, translated to and from chat completions."""

import json
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from rlhf.envs.openai_format import (
    MAX_MESSAGES,
    MODEL_NAME,
    ChatRequest,
    Completion,
    RequestError,
    ToolFunction,
    named_event,
    parse_request,
)
from rlhf.types import Columns, Messages


class Part(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "input_image"]
    text: str = ""
    image_url: str = ""


class Item(BaseModel):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: str = "user"
    content: str | list[Part] | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: str | list[Part] = ""


class FunctionTool(ToolFunction):
    type: Literal["function"]


class ResponsesRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    input: str | Annotated[list[Item], Field(max_length=MAX_MESSAGES)]
    model: str = MODEL_NAME
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[FunctionTool] | None = None
    max_output_tokens: int | None = None
    text: Columns | None = None
    stream: bool | None = None

    def items_after(self, past_responses: Mapping[str, list[Item]]) -> list[Item]:
        """Returns the whole conversation, which may go on from an earlier response of the episode."""
        if (self.model_extra or {}).get("conversation"):
            raise RequestError("Stored conversations are not served. Use previous_response_id.", param="conversation")
        if self.previous_response_id and self.previous_response_id not in past_responses:
            raise RequestError("This episode has no such response.", 404, param="previous_response_id")
        own = [Item(content=self.input)] if isinstance(self.input, str) else self.input
        return past_responses.get(self.previous_response_id or "", []) + own

    def as_chat(self, items: Sequence[Item]) -> ChatRequest:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        chat = {
            "messages": system + _messages_of(items),
            "tools": [{"type": "function", "function": tool.model_dump()} for tool in self.tools or ()],
            "max_tokens": self.max_output_tokens,
            "response_format": (self.text or {}).get("format"),
        }
        return parse_request(ChatRequest, (self.model_extra or {}) | chat)


def _messages_of(items: Sequence[Item]) -> Messages:
    """One turn of the policy is several items: its reasoning, its words, and each of its calls."""
    messages: Messages = []
    for item in items:
        if item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content_of(item.output)})
            continue
        if item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": _content_of(item.content)})
            continue
        is_in_turn = bool(messages) and messages[-1]["role"] == "assistant"
        if not is_in_turn or (item.type != "function_call" and "content" in messages[-1]):
            messages.append({"role": "assistant"})
        if item.type == "function_call":
            call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
            messages[-1].setdefault("tool_calls", []).append(call)
        elif item.type == "reasoning":
            parts = item.content if isinstance(item.content, list) else []
            messages[-1]["reasoning_content"] = "".join(part.text for part in parts)
        else:
            messages[-1]["content"] = _content_of(item.content)
    return messages


def _content_of(content: str | list[Part] | None) -> str | list[Columns] | None:
    if not isinstance(content, list):
        return content
    return [
        {"type": "image_url", "image_url": {"url": part.image_url}}
        if part.type == "input_image"
        else {"type": "text", "text": part.text}
        for part in content
    ]


def response_of(completion: Completion, request: ResponsesRequest) -> dict[str, Any]:
    reply, finish_reason, tokens = completion.choices[0]
    status = "incomplete" if finish_reason == "length" else "completed"
    output: list[Columns] = []
    if reply.reasoning:
        content = [{"type": "reasoning_text", "text": reply.reasoning}]
        output.append({"type": "reasoning", "id": _id("rs"), "summary": [], "content": content})
    if reply.content or not reply.calls:
        words = [{"type": "output_text", "text": reply.content, "annotations": []}]
        output.append({"type": "message", "id": _id("msg"), "role": "assistant", "status": status, "content": words})
    for call in reply.calls:
        called = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        output.append({"type": "function_call", "id": _id("fc"), "call_id": _id("call"), "status": status, **called})
    return {
        "id": _id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": request.model,
        "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        "output": output,
        "tools": [tool.model_dump() for tool in request.tools or ()],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "usage": {
            "input_tokens": completion.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": completion.prompt_tokens + tokens,
        },
    }


def items_of(response: Columns) -> list[Item]:
    return [Item.model_validate(item) for item in response["output"]]


def events_of(response: Columns) -> Iterator[str]:
    """A whole response as server-sent events."""
    for number, (kind, fields) in enumerate(_events(response)):
        yield named_event(f"response.{kind}", sequence_number=number, **fields)


def _events(response: Columns) -> Iterator[tuple[str, Columns]]:
    yield "created", {"response": response | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        of_item = {"output_index": index, "item_id": item["id"]}
        empty = {"message": {"content": []}, "function_call": {"arguments": ""}}.get(item["type"], {})
        yield "output_item.added", {"output_index": index, "item": item | empty}
        if item["type"] == "message":
            (part,), of_part = item["content"], of_item | {"content_index": 0}
            yield "content_part.added", of_part | {"part": part | {"text": ""}}
            yield "output_text.delta", of_part | {"delta": part["text"], "logprobs": []}
            yield "output_text.done", of_part | {"text": part["text"], "logprobs": []}
            yield "content_part.done", of_part | {"part": part}
        elif item["type"] == "function_call":
            yield "function_call_arguments.delta", of_item | {"delta": item["arguments"]}
            yield "function_call_arguments.done", of_item | {"name": item["name"], "arguments": item["arguments"]}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


def _id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
