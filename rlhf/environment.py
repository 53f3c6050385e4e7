"""Environments: what answers the policy between its turns."""

import asyncio
import inspect
import json
import re
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from rlhf.errors import UserError, nearest
from rlhf.types import Columns, Messages

_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|$)", re.DOTALL)
_BARE_CALL = re.compile(r'\s*\[?\s*\{\s*"(name|type)"')  # as Llama 3 and Mistral write them
_CALL_TOKEN = re.compile(r"\A\s*(?:<\|python_tag\|>|\[TOOL_CALLS\])")
MAX_CALLS_A_TURN = 16


class Step(NamedTuple):
    """An environment's answer to one turn of the policy."""

    observation: str | Messages = ""
    reward: float | None = None  # summed over the episode, and added to the other rewards
    done: bool = False


class Environment:
    """Answers the policy between its turns. Each episode gets a new instance.

    Either method may be `async`. A plain method runs in a thread.
    """

    tools: Sequence[object] = ()  # the tools' JSON schemas, for the chat template

    def reset(self, row: Columns) -> str | Messages | Awaitable[str | Messages | None] | None:
        """Starts an episode on a row of the data, which has `prompt`, `answer` and the other columns.

        Returns the first prompt, or None to use the row's prompt.
        """
        return None

    def step(self, action: str) -> Step | Awaitable[Step]:
        """Takes the text of the policy's turn, and returns a `Step`."""
        raise NotImplementedError


# A run that is given this class as its environment records a hash of the class's code, docstring included. After any
# edit but to the comments, such a run refuses to resume.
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
        # `text` is the JSON of one call, or of a list of calls.
        try:
            parsed = json.loads(text)
        except (ValueError, RecursionError) as error:
            return [f"Error: the call is not valid JSON: {error}"]
        calls = parsed[:MAX_CALLS_A_TURN] if isinstance(parsed, list) and parsed else [parsed]
        return list(await asyncio.gather(*map(self._result, calls)))

    async def _result(self, call: Any) -> str:
        # A failure is returned as text, so that the policy sees it as its observation.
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


async def called(function: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
    """Calls the user's function, whether it is `async` or not, without blocking the event loop."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    # Each call gets a daemon thread. In a pool, a call that never returns would hold up other calls, and the exit.
    future: Future[object] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)
            except SystemExit:
                future.set_exception(RuntimeError("it called exit()"))

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
