"""A real MCP server. With a port as its argument it serves HTTP, and else its standard input."""

import io
import os
import sys

from mcp.server import MCPServer
from mcp.server.mcpserver import Image
from PIL import Image as Picture

server = MCPServer("tools")


@server.tool()
def add(a: int, name: int) -> int:
    """Adds."""
    return a + name


@server.tool()
def pid() -> int:
    """Says which process serves."""
    return os.getpid()


@server.tool()
def crash() -> str:
    """Ends the server."""
    os._exit(1)


@server.tool()
def draw() -> Image:
    """Draws."""
    Picture.new("RGB", (64, 48), "red").save(saved := io.BytesIO(), "PNG")
    return Image(data=saved.getvalue(), format="png")


if __name__ == "__main__":
    server.run("streamable-http", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
