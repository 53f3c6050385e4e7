"""Environments: what answers the policy between its turns."""

import asyncio
import inspect
import json
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from rlhf.errors import UserError, nearest
from rlhf.types import Messages

_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|$)", re.DOTALL)
_BARE_CALL = re.compile(r'\s*\[?\s*\{\s*"(name|type)"')  # as Llama 3 and Mistral write them
_CALL_TOKEN = re.compile(r"\A\s*(?:<\|python_tag\|>|\[TOOL_CALLS\])")
MAX_CALLS_A_TURN = 16


class Step(NamedTuple):
    observation: str | Messages = ""
    reward: float | None = None  # summed over the episode, and added to the other rewards
    done: bool = False


class Environment:
    """One is made for each episode. Either method may be `async`; a plain one runs in a thread."""

    tools: Sequence[Any] = ()  # for the chat template

    def reset(self, row: dict[str, Any]) -> Any:
        """`row` has `prompt`, `answer` and the other columns. Returns the first prompt, or None for the row's own."""

    def step(self, action: str) -> Any:
        """Takes the text of the policy's turn, and returns a `Step`."""
        raise NotImplementedError


class ToolEnvironment(Environment):
    """Plain functions as tools. Each needs type hints and a docstring with `Args:`. A turn with no call ends it."""

    def __init__(self, functions: Sequence[Callable[..., Any]], timeout: float = 30) -> None:
        from transformers.utils.chat_template_utils import (
            DocstringParsingException,
            TypeHintParsingException,
            get_json_schema,
        )

        try:
            self.tools = [get_json_schema(function) for function in functions]
        except (DocstringParsingException, TypeHintParsingException) as error:
            raise UserError(f"env.tools: {error}") from None
        self._functions, self._timeout = {function.__name__: function for function in functions}, timeout

    async def step(self, action: str) -> Step:
        action = _CALL_TOKEN.sub("", action)
        calls = _CALL.findall(action) or ([action] if _BARE_CALL.match(action) else [])
        if not calls:
            return Step(done=True)
        results = await asyncio.gather(*map(self._results, calls[:MAX_CALLS_A_TURN]))
        return Step([{"role": "tool", "content": text} for texts in results for text in texts])

    async def _results(self, text: str) -> list[str]:
        try:
            parsed = json.loads(text)
        except (ValueError, RecursionError) as error:
            return [f"Error: the call is not valid JSON: {error}"]
        calls = parsed[:MAX_CALLS_A_TURN] if isinstance(parsed, list) and parsed else [parsed]
        return list(await asyncio.gather(*map(self._result, calls)))

    async def _result(self, call: Any) -> str:
        arguments = call.get("arguments", call.get("parameters", {})) if isinstance(call, dict) else None
        if not isinstance(arguments, Mapping) or not isinstance(name := call.get("name"), str):
            return 'Error: a call is {"name": ..., "arguments": {...}}.'
        if name not in self._functions:
            return f"Error: there is no tool '{name}'.{nearest(name, self._functions)}"
        try:
            async with asyncio.timeout(self._timeout) as limit:
                result = await called(self._functions[name], **arguments)
        except Exception as error:
            if limit.expired():
                return f"Error: no result within {self._timeout:g} s."
            return f"Error: {type(error).__name__}: {error}"
        return result if isinstance(result, str) else json.dumps(result, default=str)


async def called(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    # In a daemon thread and not a pool, where one that never returns would hold up the others, and the exit.
    future: Future[Any] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*args, **kwargs))
            except (Exception, SystemExit) as error:
                future.set_exception(error if isinstance(error, Exception) else RuntimeError("it called exit()"))

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
