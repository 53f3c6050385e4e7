"""The tools of MCP servers, through the protocol's own client. A process's episodes share one connection to each."""

import asyncio
import base64
import io
import json
import shlex
import tempfile
from concurrent.futures import Future
from functools import partial
from importlib.util import find_spec
from typing import Any

from PIL import Image

from rlhf.envs.tools import Tool
from rlhf.errors import UserError, first_line
from rlhf.sandbox.background import BackgroundLoop
from rlhf.utils.redact import redacted

MAX_TOOLS = 1000
_CONNECT_SECONDS = 120  # a command such as npx may first download its server


class ToolError(Exception):
    """A server's tool has reported an error, which the policy is shown."""


class McpServer:
    """A server at a URL, or one that a command starts. If the connection is lost, the next call makes another."""

    def __init__(self, address: str) -> None:
        if not find_spec("mcp"):
            raise UserError("env.mcp needs the mcp package. Install this package with its mcp extra.")
        self._address, self._loop = address, BackgroundLoop()
        self._connection: tuple[asyncio.Future[Any], asyncio.Task[None]] | None = None
        try:
            self.tools: list[Tool] = self._loop.submit(self._list_tools()).result()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Ends the connection, and with it a server that the command started."""
        self._loop.close()
        self._connection = None

    async def _list_tools(self) -> list[Tool]:
        client, tools, cursor = await self._client(), list[Tool](), None
        while len(tools) <= MAX_TOOLS:
            page = await client.list_tools(cursor=cursor)
            for tool in page.tools:
                schema = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
                tools.append(Tool(schema, partial(self._call_from_any_loop, tool.name)))
            if not (page.tools and (cursor := page.next_cursor)):
                break
        if not 0 < len(tools) <= MAX_TOOLS:
            raise self._unusable(f"has {len(tools)} tools, and must have from 1 to {MAX_TOOLS}")
        return tools

    async def _call_from_any_loop(self, name: str, /, **arguments: object) -> object:
        call: Future[object] = self._loop.submit(self._call(name, arguments))
        return await asyncio.wrap_future(call)

    async def _call(self, name: str, arguments: dict[str, object]) -> object:
        from mcp import MCPError
        from mcp.types import CONNECTION_CLOSED

        client, connection = await self._client(), self._connection
        try:
            result = await client.call_tool(name, arguments)
        except MCPError as error:
            if error.code == CONNECTION_CLOSED and connection and connection is self._connection:
                connection[1].cancel()
                self._connection = None
            raise ToolError(error.message) from None
        parts = [_part_of(block) for block in result.content] or [json.dumps(result.structured_content)]
        if result.is_error:
            raise ToolError(" ".join(part for part in parts if isinstance(part, str)))
        return "\n".join(parts) if all(isinstance(part, str) for part in parts) else parts

    async def _client(self) -> Any:
        """Raises `UserError`, which ends the run, since a policy must not be trained on a server's absence."""
        if self._connection is None or self._connection[1].done():
            opened = asyncio.get_running_loop().create_future()
            self._connection = opened, asyncio.ensure_future(self._stay_connected(opened))
        try:
            return await asyncio.wait_for(asyncio.shield(self._connection[0]), _CONNECT_SECONDS)
        except TimeoutError:
            raise self._unusable(f"did not answer within {_CONNECT_SECONDS} s") from None

    async def _stay_connected(self, opened: asyncio.Future[Any]) -> None:
        """The client must be entered and left by one task."""
        from mcp import Client, StdioServerParameters, stdio_client

        with tempfile.TemporaryFile("w+", errors="replace") as printed:
            try:
                server: Any = self._address
                if not server.lower().startswith(("http://", "https://")):
                    command, *arguments = shlex.split(server)
                    server = stdio_client(StdioServerParameters(command=command, args=arguments), printed)
                async with Client(server) as client:
                    opened.set_result(client)
                    await asyncio.Future()
            except Exception as error:
                cause: BaseException = error
                while isinstance(cause, BaseExceptionGroup):
                    cause = cause.exceptions[0]
                printed.seek(0)
                last_words = "".join(printed.read().strip().splitlines()[-1:])[:300]
                if not opened.done():
                    opened.set_exception(self._unusable(f"cannot be reached ({last_words or first_line(cause)})"))

    def _unusable(self, why: str) -> UserError:
        return UserError(redacted(f"env.mcp: the server '{self._address}' {why}."))


def _part_of(block: Any) -> Any:
    if block.type == "image":
        return Image.open(io.BytesIO(base64.b64decode(block.data)))
    text = getattr(getattr(block, "resource", block), "text", None)
    return text if isinstance(text, str) else getattr(block, "uri", f"({block.type})")
