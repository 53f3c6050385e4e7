"""The user's side of each episode. This runs in the trainer's process or in a worker, so it avoids torch.

All that goes in or out is plain data.
"""

import asyncio
import copy
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from rlhf.data.chats import is_messages
from rlhf.envs import trl_style
from rlhf.envs.environment import Environment, Step, ToolEnvironment
from rlhf.envs.mcp_servers import McpServer
from rlhf.envs.spec import EnvSpec, accepted_by, check_agent
from rlhf.envs.tools import Action, ToolCall, Turn, current_turn, uses_of
from rlhf.errors import UserError
from rlhf.rewards.calls import to_builtins
from rlhf.rewards.environments import FinishedEnvironment, Wanted
from rlhf.sandbox.calls import Failure, Interrupted, Raised, TimedOut, not_answering
from rlhf.sandbox.loading import where
from rlhf.sandbox.user_loop import Caller, SharedLoop, TimeLimit
from rlhf.types import MAX_REWARD, Columns, Messages, ToolUse
from rlhf.utils.seeds import digest

_MARGIN_SECONDS = 1  # by which a step may outlast the tools that it calls


@dataclass(frozen=True)
class Setup:
    code: EnvSpec
    kwargs: Mapping[str, object]  # env.kwargs
    timeout: float
    wants_environments: Wanted


class Opened(NamedTuple):
    prompt: str | Messages | None  # in place of the row's
    added_text: str  # for the end of the row's prompt
    tools: list[object]
    runs_the_calls: bool  # we run the tools, so we must be able to read the model's calls
    is_trl_style: bool


class Answer(NamedTuple):
    step: Step
    uses: list[ToolUse]


class Sessions:
    """The service that holds the episodes which are under way, by their numbers."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.code = setup, setup.code.imported()
        if self.code.agent is not None:
            check_agent(self.code.agent, setup.kwargs)
        self._servers = [McpServer(address) for address in self.code.mcp]
        of_servers = [tool for server in self._servers for tool in server.tools]
        tools: list[Any] = [*self.code.tools, *of_servers]
        self.tools = ToolEnvironment(tools, setup.timeout) if tools else None
        if not all(map(_needs_no_schemas, self.code.environments.values())):
            import_module("transformers.utils.chat_template_utils")  # it takes seconds, which no limit should count
        self.description = self.code.identity()
        if of_servers:
            self.description += f" MCP tools ({digest(json.dumps(tool.schema).encode() for tool in of_servers)})"
        self.shared_loop = SharedLoop(setup.timeout)
        self._sessions: dict[int, Session] = {}

    async def call(self, number: int, method: str, *arguments: object) -> Any:
        """Calls a method of `Session`. Raises `Failure`, `Interrupted`, or for a mistake in the run, `UserError`."""
        session = self._sessions.get(number) or Session(self)
        is_last_call = method == "close" or self.tools is not None  # plain tools keep no state from call to call
        if is_last_call:
            self._sessions.pop(number, None)
        elif method == "open":
            self._sessions[number] = session
        elif number not in self._sessions:  # the episode has been closed
            raise Interrupted
        try:
            return await session.tracked(getattr(session, method)(*arguments))
        except TimedOut:
            raise not_answering(self.setup.timeout, "env.timeout") from None
        except Raised as raised:
            if isinstance(raised.error, UserError):
                raise raised.error from None
            raise Failure(f"raised {where(raised.error)}") from None
        except (Failure, Interrupted, UserError):
            raise
        except Exception as error:  # from looking at what the user's code has returned
            raise Failure(f"returned something unusable, which raised {where(error)}") from None
        finally:
            if is_last_call:
                session.caller.close()

    def close(self) -> None:
        self.shared_loop.close()
        for server in self._servers:
            server.close()


class Session:
    """The user's side of one episode: its environment, or its agent."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions, self._setup = sessions, sessions.setup
        self.caller = Caller(sessions.shared_loop)
        self._environment: Any = sessions.tools
        self._construction: asyncio.Future[None] | None = None
        self._is_trl_style = False
        self._agents_limit = TimeLimit(sessions.setup.timeout)
        self._running: set[asyncio.Future[object]] = set()

    async def tracked(self, call: Any) -> object:
        task = asyncio.ensure_future(call)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return await task

    # An environment

    async def open(self, name: str | None, row: Columns, row_for_trl: Columns) -> Opened | None:
        if self._sessions.code.agent is not None:
            return None
        if self._environment is None:
            self._construction = asyncio.ensure_future(
                self._construct(self._sessions.code.environments[name], row_for_trl)
            )
            await asyncio.shield(self._construction)  # so that whatever is made is also closed
        environment = self._environment
        if self._is_trl_style:
            schemas = trl_style.schemas_of(environment)
            returned = await self._run(partial(environment.reset, **accepted_by(environment.reset, row_for_trl)))
            return Opened(None, _added_text(returned), schemas, True, True)
        prompt = await self._run(partial(environment.reset, row))
        if prompt is not None and not _is_text_or_chat(prompt):
            raise Failure(
                f"returned {prompt!r:.60} from reset, which is no prompt. "
                "Return a string, a list of messages, or None for the row's own prompt."
            )
        return Opened(prompt, "", list(self._tools), isinstance(environment, ToolEnvironment), False)

    async def answer(self, text: str, calls: Sequence[ToolCall]) -> Answer:
        environment, seconds = self._environment, self._setup.timeout
        if self._is_trl_style:
            toolbox = trl_style.toolbox_of(environment)
        elif getattr(environment.step, "__func__", None) is ToolEnvironment.step:
            # The tools are run from here. `step` would share the users' loop with a tool that may block it for good.
            toolbox, seconds = environment.toolbox, min(environment.tool_timeout, seconds)
        else:
            turn = Turn(Action(text, calls), seconds, uses_of(calls, self._tools))
            current_turn.set(turn)
            returned = await self._run(partial(environment.step, turn.action), seconds + _MARGIN_SECONDS)
            return Answer(_checked_step(returned), turn.uses)
        messages, uses = await toolbox.results(calls, self._run, seconds)
        return Answer(Step(messages, done=not messages), uses)

    async def reward(self) -> dict[str, float | None]:
        """Returns the reward of TRL's `get_reward`, under the name of the class."""
        if not hasattr(self._environment, "get_reward"):
            return {}
        returned = await self._run(self._environment.get_reward)
        return {type(self._environment).__name__: _checked_reward(returned, "from get_reward")}

    async def close(self) -> tuple[FinishedEnvironment | None, str | None]:
        """The environment if the rewards want it, and how its `close` has failed if it has."""
        fault = None
        for task in self._running - {asyncio.current_task()}:
            task.cancel()
        if self._construction:
            await asyncio.wait([self._construction])
        try:
            if trl_style.has_close_hook(self._environment):
                self.caller.forget_a_closed_loop()
                await self._run(self._environment.close)
        except Raised as raised:
            fault = f"raised {where(raised.error)}"
        except (TimedOut, Interrupted):
            fault = str(not_answering(self._setup.timeout, "env.timeout"))
        wanted = self._setup.wants_environments
        is_kept = wanted == "yes" or (wanted == "perhaps" and self._is_trl_style)
        return FinishedEnvironment(self._environment) if is_kept and self._environment is not None else None, fault

    @property
    def _tools(self) -> Sequence[object]:
        return getattr(self._environment, "tools", ())

    async def _construct(self, given: Any, row: Columns) -> None:
        if callable(given):
            made = await self._run(partial(given, **self._setup.kwargs))
        else:  # an instance, of which each episode gets a copy, unless it is known to keep no state
            made = given if type(given) is ToolEnvironment else await self._run(partial(_copy_of, given))
        if not callable(getattr(made, "reset", None)):
            raise UserError(f"The environment is {made!r:.60}, which has no reset method. Subclass rlhf.Environment.")
        self._environment, self._is_trl_style = made, trl_style.applies_to(made, row)

    # An agent

    async def run_agent(self, offered: Mapping[str, object]) -> tuple[float | None, dict[str, object]]:
        """Runs the agent, and returns its reward and its metrics."""
        agent: Any = self._sessions.code.agent
        arguments = accepted_by(agent, offered) | dict(self._setup.kwargs)
        returned = await self.caller.call(partial(agent, **arguments), self._agents_limit)
        if not isinstance(returned, Mapping):
            return _checked_reward(returned, "as its reward"), {}
        if "reward" not in returned:
            raise Failure(f"returned {returned!r:.60}, which has no 'reward'. Set that to a number or to None.")
        metrics = {str(name): to_builtins(value) for name, value in returned.items() if name != "reward"}
        return _checked_reward(returned["reward"], "as its reward"), metrics

    async def agent_waits(self) -> None:
        """The endpoint has taken a call of the agent's."""
        self._agents_limit.waits += 1

    async def agent_goes_on(self, has_a_reply: bool) -> None:
        self._agents_limit.waits -= 1
        if has_a_reply:
            self._agents_limit.reset()

    # Running the user's code

    async def _run(self, function: Callable[[], object], seconds: float | None = None) -> Any:
        return await self.caller.call(function, TimeLimit(seconds or self._setup.timeout))


def _needs_no_schemas(given: object) -> bool:
    return isinstance(given, type) and issubclass(given, Environment) and not issubclass(given, ToolEnvironment)


def _copy_of(environment: object) -> object:
    try:
        return copy.deepcopy(environment)
    except Exception as error:
        raise UserError(
            f"Each episode needs an environment of its own, and the instance cannot be copied ({error}). "
            "Give its class, or a function that makes one."
        ) from None


def _is_text_or_chat(value: object) -> bool:
    return isinstance(value, str) or (bool(value) and is_messages(value))


def _added_text(from_reset: object) -> str:
    """What TRL's `reset` has returned, to go at the end of the prompt."""
    if isinstance(from_reset, list) and all(isinstance(part, dict) and "text" in part for part in from_reset):
        return "".join(str(part["text"]) for part in from_reset)
    if from_reset is not None and not isinstance(from_reset, str):
        raise Failure(f"returned {from_reset!r:.60} from reset. Return a text for the prompt, or None.")
    return from_reset or ""


def _checked_reward(returned: object, origin: str) -> float | None:
    reward = to_builtins(returned)
    if reward is None or (isinstance(reward, float) and math.isnan(reward)):
        return None
    if not isinstance(reward, float) or abs(reward) > MAX_REWARD:
        raise Failure(f"returned {reward!r:.60} {origin}, which is not a finite number or None.")
    return reward


def _checked_step(returned: object) -> Step:
    if isinstance(returned, tuple) and len(returned) == 3:
        observation, reward, done = returned
        is_finite = reward is None or (hasattr(reward, "__float__") and abs(reward) <= MAX_REWARD)
        if is_finite and (done or _is_text_or_chat(observation)):
            return Step("" if done else observation, None if reward is None else float(reward), bool(done))
    raise Failure(f"returned {to_builtins(returned)!r:.80} from step, not Step(text or messages, finite reward, done).")
