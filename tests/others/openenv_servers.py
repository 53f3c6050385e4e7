"""Real OpenEnv environments under /text, /json and /tools, on the port that is given. /text has one session."""

import sys

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Words(Action):
    message: str


class Guess(Action):
    number: int


class Hint(Observation):
    hint: str


class Guessing(Environment):
    state = State()

    def reset(self, seed=None, episode_id=None, offset=0, **kwargs):
        self.secret = seed % 10 + offset
        return Hint(hint=f"Guess task {seed}.", metadata={"secret": self.secret})

    def step(self, action, **kwargs):
        is_right = str(self.secret) == str(getattr(action, "message", None) or getattr(action, "number", ""))
        cost = len(getattr(action, "message", "")) % 4 / 4
        return Hint(hint="No.", reward=1.0 if is_right else -cost, done=is_right)


class Adding(MCPEnvironment):
    state = State()

    def __init__(self):
        tools = FastMCP("adding")

        @tools.tool
        def add(a: int, b: int) -> int:
            """Adds."""
            return a + b

        super().__init__(tools)

    def reset(self, **kwargs):
        return Observation()

    def _step_impl(self, action, **kwargs):
        return Observation()


app = FastAPI()
app.mount("/text", create_fastapi_app(Guessing, Words, Hint))
app.mount("/json", create_fastapi_app(Guessing, Guess, Hint))
app.mount("/tools", create_fastapi_app(Adding, CallToolAction, CallToolObservation))
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
