"""Environments: what answers the policy between its turns."""

from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from rlhf.envs.python_tool import python
from rlhf.envs.tools import Action, Tool, Toolbox, Turn, as_tool, calls_in_json, current_turn, schema_name
from rlhf.errors import UserError
from rlhf.sandbox.bubblewrap import require_sandbox
from rlhf.sandbox.calls import call_with_timeout
from rlhf.types import Columns, Messages


class Step(NamedTuple):
    """An environment's answer to one turn of the policy."""

    observation: str | Messages = ""
    reward: float | None = None  # summed over the episode, and added to the other rewards
    done: bool = False


class Environment:
    """Answers the policy between its turns. Each episode gets a new instance.

    Any method may be `async`. A plain method runs in a thread.
    """

    tools: Sequence[object] = ()  # the tools' JSON schemas, for the chat template

    def reset(self, row: Columns) -> str | Messages | Awaitable[str | Messages | None] | None:
        """Starts an episode on a row of the data, which has `prompt`, `answer` and the other columns.

        Returns the first prompt, or None to use the row's prompt.
        """
        return None

    def step(self, action: Action) -> Step | Awaitable[Step]:
        """Answers the policy's turn with a `Step`. The action is the turn's text, and also has its `tool_calls`."""
        raise NotImplementedError

    def close(self) -> Awaitable[None] | None:
        """Frees what the episode has held. It is called however the episode ends."""
        return None


class ToolEnvironment(Environment):
    """An environment that runs the policy's tool calls. A turn with no call ends the episode.

    Each tool is a `Tool`, or a function with type hints and a docstring with `Args:`. A call may take `timeout`
    seconds, or env.timeout if that is less.
    """

    def __init__(self, functions: Sequence[Tool | Callable[..., object]], timeout: float = 30) -> None:
        tools = [as_tool(function, "env.tools") for function in functions]
        self.tools = [tool.schema for tool in tools]
        names = [schema_name(schema) for schema in self.tools]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UserError(
                f"Two tools are named '{repeated[0]}', so the policy could call only one. Rename the other."
            )
        if python in functions:
            require_sandbox("The python tool")
        self.toolbox = Toolbox({str(schema_name(tool.schema)): tool.call for tool in tools})
        self.tool_timeout = timeout

    async def step(self, action: str) -> Step:
        turn = current_turn.get() or Turn(Action(action, calls_in_json(action)), self.tool_timeout)
        is_as_sampled = action.strip() == turn.action.strip()  # a subclass may pass on a text of its own
        calls = turn.action.tool_calls if is_as_sampled else calls_in_json(action)
        messages, turn.uses = await self.toolbox.results(calls, call_with_timeout, min(self.tool_timeout, turn.timeout))
        return Step(messages) if messages else Step(done=True)
