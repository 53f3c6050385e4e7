"""An MCP server with one tool. It knows nothing of rlhf."""

from mcp.server import MCPServer

server = MCPServer("facts")
CAPITALS = {"Arvenia": "Tolm", "Brisland": "Oska", "Corvatia": "Merrow", "Drunia": "Pell"}


@server.tool()
def capital(country: str) -> str:
    """Looks up the capital of a country."""
    return CAPITALS.get(country, "There is no such country.")


if __name__ == "__main__":
    server.run()
