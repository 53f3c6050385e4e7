"""Environments: what answers the policy between its turns."""

from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from rlhf.tools import Toolbox, Turn, calls_in_json, current_turn, schema_of
from rlhf.types import Columns, Messages
from rlhf.user_calls import called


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

    def step(self, action: str) -> Step | Awaitable[Step]:
        """Takes the text of the policy's turn, and returns a `Step`."""
        raise NotImplementedError

    def close(self) -> Awaitable[None] | None:
        """Frees what the episode has held. It is called however the episode ends."""
        return None


class ToolEnvironment(Environment):
    """Plain functions as tools. Each needs type hints and a docstring with `Args:`. A turn with no call ends it.

    A call may take `timeout` seconds, or env.timeout if that is less.
    """

    def __init__(self, functions: Sequence[Callable[..., object]], timeout: float = 30) -> None:
        self.tools = [schema_of(function, "env.tools") for function in functions]
        self.toolbox = Toolbox({function.__name__: function for function in functions})
        self.tool_timeout = timeout

    async def step(self, action: str) -> Step:
        turn = current_turn.get() or Turn(action, calls_in_json(action), self.tool_timeout)
        is_as_sampled = action.strip() == turn.text.strip()  # a subclass may pass on a text of its own
        calls = turn.calls if is_as_sampled else calls_in_json(action)
        messages, turn.uses = await self.toolbox.results(calls, called, min(self.tool_timeout, turn.timeout))
        return Step(messages) if messages else Step(done=True)
