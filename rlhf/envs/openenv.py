"""An OpenEnv server as an `Environment`.

OpenEnv's own client cannot be installed beside vLLM, since the two need different versions of `mcp`. So this speaks
its WebSocket protocol, in which a connection is one episode.
"""

import asyncio
import json
import time
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import httpx

from rlhf.data.chats import as_chat
from rlhf.envs.environment import Environment, Step
from rlhf.types import Columns, Messages
from rlhf.utils.seeds import derive_seed

MAX_MESSAGE_BYTES = 64 << 20
_SECONDS_BETWEEN_TRIES = 0.1
_THE_POLICYS_MISTAKES = ("VALIDATION_ERROR", "INVALID_JSON")


class OpenEnv(Environment):
    """Shows the policy each observation as JSON, and takes its turn as the action.

    An action of one text is the turn as it stands. Any other is written as JSON, to a schema that the prompt gives.
    """

    def __init__(self, url: str, seconds: float, /, **reset_arguments: object) -> None:
        """An episode waits for up to `seconds` while the server is full."""
        self._url, self._seconds, self._reset_arguments = url, seconds, reset_arguments
        self._socket: Any = None

    async def reset(self, row: Columns) -> Messages:
        # A group's episodes must get the same task, so a row without a seed has one made of its contents.
        seed = row["seed"] if "seed" in row else derive_seed(json.dumps(row, sort_keys=True, default=str)) >> 32
        of_row = row.get("reset") or {}
        arguments = {
            "seed": int(seed),
            **self._reset_arguments,
            **(json.loads(of_row) if isinstance(of_row, str) else of_row),
        }
        first = await self._open_session(arguments)
        self._schema = await asyncio.to_thread(_action_schema, self._url)
        if "tool_name" in self._schema["properties"] or self._schema.get("title") == "Action":  # it serves MCP tools
            listed = _data_of(await self._ask("step", {"type": "list_tools"}))["observation"]["tools"]
            self.tools = [_tool_schema(tool) for tool in listed]
        text = _shown(first)
        if not (self.tools or self._text_field):
            text += f"\n\nAnswer with one action in JSON, of this schema: {json.dumps(self._schema)}"
        *earlier, last = as_chat(row.get("prompt") or "")
        return [*earlier, last | {"content": f"{last['content']}\n\n{text}".strip()}]

    async def step(self, action: str) -> Step:
        if self.tools:
            return await self._call_tools(getattr(action, "tool_calls", ()))
        if self._text_field:
            return await self._act({self._text_field: action.strip()})
        try:
            return await self._act(dict(json.loads(action[action.index("{") : action.rindex("}") + 1])))
        except (json.JSONDecodeError, RecursionError, ValueError):
            return Step("Error: an action must be a JSON object.", reward=0.0)

    async def close(self) -> None:
        if self._socket:
            await self._socket.close()

    @property
    def _text_field(self) -> str | None:
        """The action's only field, if that is a text."""
        (name, field), *others = self._schema["properties"].items() or [("", {})]
        return name if not others and field.get("type") == "string" else None

    async def _call_tools(self, calls: Any) -> Step:
        results: Messages = []
        total, is_done = 0.0, not calls
        for call in calls:
            step = Step(f"Error: {call.fault}")
            if not call.fault:
                step = await self._act({"type": "call_tool", "tool_name": call.name, "arguments": call.arguments})
            results.append({"role": "tool", "name": call.name, "content": step.observation})
            total, is_done = total + (step.reward or 0.0), step.done
            if is_done:
                break
        return Step(results, total, is_done)

    async def _act(self, action: Columns) -> Step:
        reply = await self._ask("step", action)
        if reply["type"] == "error" and reply["data"].get("code") in _THE_POLICYS_MISTAKES:
            return Step(f"Error: {json.dumps(reply['data'].get('errors') or reply['data']['message'])}", reward=0.0)
        data = _data_of(reply)
        return Step(_shown(data), data.get("reward") or 0.0, bool(data.get("done")))

    async def _open_session(self, arguments: Columns) -> Columns:
        from websockets.asyncio.client import connect
        from websockets.exceptions import ConnectionClosed

        address, deadline = "ws" + _with_path(self._url, "/ws")[len("http") :], time.monotonic() + self._seconds
        while time.monotonic() < deadline:
            self._socket = await connect(address, max_size=MAX_MESSAGE_BYTES, ping_interval=None)
            try:
                reply = await self._ask("reset", arguments)
            except ConnectionClosed:  # a full server says so, and closes at once
                reply = json.loads(await self._socket.recv())
            if reply["data"].get("code") != "CAPACITY_REACHED":
                return _data_of(reply)
            await self._socket.close()
            await asyncio.sleep(_SECONDS_BETWEEN_TRIES)
        raise RuntimeError("the OpenEnv server stayed full. Set env.max_concurrent to the sessions that it allows")

    async def _ask(self, kind: str, data: Columns) -> Columns:
        await self._socket.send(json.dumps({"type": kind, "data": data}))
        return json.loads(await self._socket.recv())


def _data_of(reply: Columns) -> Columns:
    if reply["type"] == "error":
        raise RuntimeError(f"the OpenEnv server answered {reply['data'].get('code')}: {reply['data'].get('message')}")
    return reply["data"]


def _shown(data: Columns) -> str:
    """An observation that is one text is shown as that text. Its metadata is not for the policy."""
    fields = {name: value for name, value in data["observation"].items() if name != "metadata" and value is not None}
    (only, *others) = fields.values() or [""]
    return only if isinstance(only, str) and not others else json.dumps(fields, ensure_ascii=False)


def _tool_schema(tool: Columns) -> Columns:
    function = {"name": tool["name"], "description": tool.get("description", ""), "parameters": tool["input_schema"]}
    return {"type": "function", "function": function}


def _with_path(url: str, path: str) -> str:
    parts = urlsplit(url)
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/ws") + path).geturl()


@cache
def _action_schema(url: str) -> Columns:
    schema = httpx.get(_with_path(url, "/schema"), timeout=60).raise_for_status().json()["action"]
    properties = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
    return schema | {"properties": properties}
