"""OpenAI's chat completions as JSON: the request, the response, its streamed form, and errors."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, Json, ValidationError

from rlhf.envs.images import PLACEHOLDER, as_logged, with_placeholders
from rlhf.envs.replies import Reply
from rlhf.types import Columns

MODEL_NAME = "policy"
MAX_CHOICES = 128
MAX_MESSAGES = 10_000
MAX_STOP_STRINGS = 16

RequestT = TypeVar("RequestT", bound=BaseModel)
FinishReason = Literal["stop", "length", "tool_calls"]
_Count = Annotated[int, Field(ge=1, strict=True)]
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class RequestError(Exception):
    """Answered with an error object that OpenAI's and Anthropic's clients both read. The episode goes on."""

    def __init__(self, message: str, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.body = {
            "type": "error",
            "error": {"message": message, "type": "invalid_request_error", "param": param, "code": code},
        }


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImageUrl(BaseModel):
    url: Annotated[str, Field(pattern=r"^(data:|https?://)")]  # never a path, which would read this machine's files


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl


class CalledFunction(BaseModel):
    name: str
    arguments: Json[Columns] | Columns | Literal[""] = ""


class MessageCall(BaseModel):
    id: str = ""
    function: CalledFunction


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # as some servers and clients call it
    tool_calls: list[MessageCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    @property
    def text(self) -> str:
        """The content, with a placeholder for each image."""
        parts = self.content if isinstance(self.content, list) else [TextPart(type="text", text=self.content or "")]
        return "".join(with_placeholders(part.text)[0] if part.type == "text" else PLACEHOLDER for part in parts)

    def as_a_turn(self, chat: "Sequence[Message]") -> Columns:
        """Returns the message as rewards and logs have it.

        A tool's result gets the name of the call in `chat` that it answers.
        """
        (turn,) = as_logged([{"role": self.role, "content": self.text}])
        if self.role != "tool":
            return turn
        names = {call.id: call.function.name for message in chat for call in message.tool_calls or ()}
        return turn | {"name": names.get(self.tool_call_id or "", self.name)}


class ToolFunction(BaseModel):
    name: str
    description: str | None = None
    parameters: Columns | None = None

    def as_a_schema(self) -> Columns:
        """Some templates fail on a missing field."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": function}


class Tool(BaseModel):
    type: Literal["function"]
    function: ToolFunction


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    model: str = MODEL_NAME
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | Columns | None = None
    parallel_tool_calls: bool | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    n: Annotated[_Count, Field(le=MAX_CHOICES)] | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOP_STRINGS)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def image_urls(self) -> list[str]:
        parts = [part for message in self.messages if isinstance(message.content, list) for part in message.content]
        return [part.image_url.url for part in parts if part.type == "image_url"]

    @property
    def schemas(self) -> list[Columns]:
        return [tool.function.as_a_schema() for tool in self.tools or ()]


def parse_request(kind: type[RequestT], body: bytes | Columns) -> RequestT:
    try:
        return kind.model_validate_json(body) if isinstance(body, bytes) else kind.model_validate(body)
    except ValidationError as error:
        deepest = max(error.errors(), key=lambda item: (len(item["loc"]), not item["type"].endswith("_type")))
        names = [str(part) for part in deepest["loc"] if _is_a_field(part)]
        param = ".".join(names) or None
        raise RequestError(f"{param or 'The request'}: {deepest['msg']}.", param=param) from None


def _is_a_field(part: str | int) -> bool:
    """Pydantic's path to an error also names the member of each union that it tried."""
    return isinstance(part, int) or (part.isidentifier() and part != "str")


class Choice(NamedTuple):
    reply: Reply
    finish_reason: FinishReason
    tokens: int


class Completion(NamedTuple):
    choices: Sequence[Choice]
    prompt_tokens: int


def response_of(completion: Completion, model: str) -> dict[str, Any]:
    choices = [
        {"index": index, "message": _message(choice.reply), "finish_reason": choice.finish_reason, "logprobs": None}
        for index, choice in enumerate(completion.choices)
    ]
    read, written = completion.prompt_tokens, sum(choice.tokens for choice in completion.choices)
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": choices,
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


def _message(reply: Reply) -> Columns:
    message: Columns = {"role": "assistant", "content": reply.content or (None if reply.calls else "")}
    if reply.reasoning:
        message |= {"reasoning_content": reply.reasoning, "reasoning": reply.reasoning}
    if reply.calls:
        message["tool_calls"] = [
            {
                "id": f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for call in reply.calls
        ]
    return message


def named_event(kind: str, **fields: object) -> str:
    """A server-sent event as the Responses and Messages APIs write it."""
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


def events_of(response: dict[str, Any], with_usage: bool) -> Iterator[str]:
    """A whole response as server-sent events."""

    def event(choices: list[Columns], usage: Columns | None = None) -> str:
        chunk = response | {"object": "chat.completion.chunk", "choices": choices, "usage": usage}
        return f"data: {json.dumps(chunk)}\n\n"

    for choice in response["choices"]:
        for delta in _deltas(choice["message"]):
            yield event([{"index": choice["index"], "delta": delta, "finish_reason": None}])
        yield event([{"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}])
    if with_usage:
        yield event([], response["usage"])
    yield "data: [DONE]\n\n"


def _deltas(message: Columns) -> Iterator[Columns]:
    yield {"role": "assistant", "content": ""}
    if reasoning := message.get("reasoning"):
        yield {"reasoning_content": reasoning, "reasoning": reasoning}
    if message["content"]:
        yield {"content": message["content"]}
    for index, call in enumerate(message.get("tool_calls", ())):
        yield {"tool_calls": [{"index": index, **call}]}
