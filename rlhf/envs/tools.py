"""Tools: their schemas, the policy's calls of them, and a result as text."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Self

from rlhf.errors import UserError, nearest, text_of
from rlhf.sandbox.calls import Raised, TimedOut
from rlhf.types import Columns, Messages, ToolUse

MAX_CALLS_A_TURN = 16
MAX_NESTING = 64  # of a call's arguments
MAX_RESULT_CHARS = 1_000_000  # far more than a context holds. Tokenizing takes about 400 bytes for each.
UNKNOWN_TOOL = "unknown"  # in the metrics, for a call that is malformed or names no tool

_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|$)", re.DOTALL)
BARE_CALL = re.compile(r'\s*\[?\s*\{\s*"(name|type)"')  # as Llama 3 and the first Mistral models write them
_CALL_TOKEN = re.compile(r"\A\s*(?:<\|python_tag\|>|\[TOOL_CALLS\])")

# Runs a function within some seconds. It raises `Raised` or `TimedOut`.
Run = Callable[[Callable[[], object], float], Awaitable[object]]


class ToolCall(NamedTuple):
    name: str
    arguments: Columns
    fault: str | None = None  # why the call is malformed, for the policy to read

    def as_in_a_message(self) -> Columns:
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class Action(str):
    """One turn of the policy. It is the turn's text, and also has the `tool_calls` that were read from it.

    Each call has a `name` and `arguments`, or else a `fault`. Calls are read only if the environment has `tools`.
    """

    tool_calls: Sequence[ToolCall]

    def __new__(cls, text: str, tool_calls: Sequence[ToolCall] = ()) -> Self:
        action = super().__new__(cls, text)
        action.tool_calls = tool_calls
        return action

    @property
    def text(self) -> str:
        return str(self)


class Tool(NamedTuple):
    """A tool: the JSON schema that the policy is shown, and the function that is called with a call's arguments."""

    schema: Columns
    call: Callable[..., object]


@dataclass
class Turn:
    """The turn that an environment's `step` is answering, for a `ToolEnvironment` whose subclass has its own `step`."""

    action: Action
    timeout: float
    uses: list[ToolUse] = field(default_factory=list)


current_turn = ContextVar[Turn | None]("current_turn", default=None)


def calls_in_json(text: str) -> list[ToolCall]:
    """Reads the calls that are written as JSON between <tool_call> tags, or as JSON and nothing else."""
    text = _CALL_TOKEN.sub("", text)
    calls = []
    for written in _TAGGED_CALL.findall(text) or ([text] if BARE_CALL.match(text) else []):
        try:
            parsed = json.loads(written)
        except (ValueError, RecursionError) as error:
            calls.append(ToolCall("", {}, f"the call is not valid JSON: {error}"))
        else:
            calls += map(as_call, parsed if isinstance(parsed, list) and parsed else [parsed])
    return calls


def as_call(parsed: object) -> ToolCall:
    if isinstance(parsed, dict):
        name, arguments = parsed.get("name"), parsed.get("arguments", parsed.get("parameters", {}))
        if isinstance(name, str) and isinstance(arguments, dict):
            if _is_deeper_than(MAX_NESTING, arguments):
                return ToolCall("", {}, f"the arguments are nested over {MAX_NESTING} levels deep.")
            return ToolCall(name, arguments)
    return ToolCall("", {}, 'a call is {"name": ..., "arguments": {...}}.')


def _is_deeper_than(levels: int, value: object) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper_than(levels - 1, item) for item in inner)


def schema_of(function: Callable[..., object], key: str) -> Columns:
    from transformers.utils.chat_template_utils import (
        DocstringParsingException,
        TypeHintParsingException,
        get_json_schema,
    )

    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise UserError(f"{key}: {error}") from None


def as_tool(given: Tool | Callable[..., object], key: str) -> Tool:
    """Returns a tool with its schema in the form that chat templates take. A function's comes from its docstring."""
    if not isinstance(given, Tool):
        return Tool(schema_of(given, key), given)
    if not schema_name(given.schema) or not callable(given.call):
        raise UserError(f"{key}: a Tool needs a schema with a name, and a function. It is {given!r:.80}.")
    is_wrapped = "function" in given.schema
    return given if is_wrapped else Tool({"type": "function", "function": given.schema}, given.call)


def schema_name(schema: object) -> str | None:
    function = schema.get("function", schema) if isinstance(schema, dict) else None
    return function.get("name") if isinstance(function, dict) else None


def uses_of(calls: Sequence[ToolCall], schemas: Sequence[object]) -> list[ToolUse]:
    """Records calls that the user's own code runs, of which only a malformed one is known to have failed."""
    names = {schema_name(schema) for schema in schemas}
    return [ToolUse(call.name, False) if call.name in names else ToolUse(UNKNOWN_TOOL, True) for call in calls]


class ToolResults(NamedTuple):
    messages: Messages
    uses: list[ToolUse]


@dataclass(frozen=True)
class Toolbox:
    """A failure is returned as text, so that the policy sees it as its observation."""

    functions: Mapping[str, Callable[..., object]]
    as_in_trl: bool = False  # the tools share an object's state, so they run in order. Results are written by `str`.

    async def results(self, calls: Sequence[ToolCall], run: Run, seconds: float) -> ToolResults:
        calls = calls[:MAX_CALLS_A_TURN]
        if self.as_in_trl:
            results = [await self._result(call, run, seconds) for call in calls]
        else:
            results = await asyncio.gather(*(self._result(call, run, seconds) for call in calls))
        return ToolResults([message for message, _ in results], [use for _, use in results])

    async def _result(self, call: ToolCall, run: Run, seconds: float) -> tuple[Columns, ToolUse]:
        function = self.functions.get(call.name)
        if function is None:
            fault = call.fault or f"there is no tool '{call.name}'.{nearest(call.name, self.functions)}"
            return tool_message(call, self._error(fault)), ToolUse(UNKNOWN_TOOL, True)
        try:
            result = await run(partial(function, **call.arguments), seconds)
            if parts := _parts_with_images(result):
                return tool_message(call, "") | {"content": parts}, ToolUse(call.name, False)
            text = await run(partial(self._text, result), seconds) if not isinstance(result, str) else result
            return tool_message(call, str(text)), ToolUse(call.name, False)
        except TimedOut:
            fault = no_result_within(seconds)
        except Raised as raised:
            if isinstance(raised.error, UserError):  # the run is at fault, and not the policy
                raise raised.error from None
            fault = (
                text_of(raised.error) if self.as_in_trl else f"{type(raised.error).__name__}: {text_of(raised.error)}"
            )
        return tool_message(call, self._error(fault)), ToolUse(call.name, True)

    def _text(self, result: object) -> str:
        if not self.as_in_trl:
            with suppress(TypeError, ValueError):  # JSON has no tuples as keys, and no cycles
                return json.dumps(result, default=str, ensure_ascii=False)
        return str(result)

    def _error(self, fault: str) -> str:
        return str({"error": fault}) if self.as_in_trl else f"Error: {fault}"


def _parts_with_images(result: object) -> list[Columns]:
    """The parts of a message, if a tool has returned a PIL image, or a list with one. Otherwise empty."""
    items = result if isinstance(result, list | tuple) else [result]
    is_image = [type(item).__module__.startswith("PIL.") for item in items]
    return [
        {"type": "image", "image": item} if is_an_image else {"type": "text", "text": str(item)}
        for item, is_an_image in zip(items, is_image, strict=True)
        if any(is_image)
    ]


def no_result_within(seconds: float) -> str:
    return f"no result within {seconds:g} s."


def tool_message(call: ToolCall, text: str) -> Columns:
    return {"role": "tool", "name": writable(call.name) or UNKNOWN_TOOL, "content": writable(text)}


def writable(text: str) -> str:
    """Returns the text within the limit, and with no lone surrogate, which neither a tokenizer nor a file takes."""
    return text[:MAX_RESULT_CHARS].encode(errors="replace").decode()
