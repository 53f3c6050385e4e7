"""Which environments, tools or agent a run has."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Self

from rlhf.config.datasets import DataSet
from rlhf.config.schema import EnvConfig
from rlhf.data.columns import column
from rlhf.data.readers import Rows
from rlhf.envs.environment import ToolEnvironment
from rlhf.envs.python_tool import python
from rlhf.envs.verifiers_taskset import VerifiersAgent
from rlhf.errors import UserError, nearest
from rlhf.sandbox.loading import identity, import_named
from rlhf.sandbox.local_imports import code_used_by
from rlhf.types import Columns

ENVIRONMENT_COLUMN = "environment"
_TRAINING_SEEDS, _HELD_OUT_SEEDS = range(10_000), range(10_000, 10_100)
AGENT_ARGUMENTS = ("row", "base_url", "api_key", "model")
# What runs have recorded for our own class. It must not change with the class's code, or they could not resume.
_TOOL_ENVIRONMENT_IDENTITY = "ToolEnvironment (code c3845c8e)"


@dataclass(frozen=True)
class EnvSpec:
    """A run's environments, tools or agent. Each is a name such as file.py:name, or the object itself."""

    environments: Mapping[str | None, object]  # by their values in ENVIRONMENT_COLUMN; a single one is under None
    tools: tuple[object, ...] = ()
    agent: object = None
    mcp: tuple[str, ...] = ()  # servers of more tools
    verifiers: tuple[str, Mapping[str, object]] | None = None  # a taskset and its keys, which `imported` makes an agent

    @classmethod
    def of(cls, config: EnvConfig, environment: object = None, agent: object = None) -> Self | None:
        """What `Trainer` was given takes the place of the config's keys. None if the run has no episodes."""
        if environment is not None and agent is not None:
            raise UserError("Trainer takes an environment or an agent, not both.")
        if environment is None and agent is None:
            if config.verifiers:
                return cls({}, verifiers=(config.verifiers, config.kwargs))
            if config.openenv:
                return cls({None: _openenv(config)})
            environment, agent = config.path or None, config.agent or None
        if agent is not None:
            return cls({}, agent=agent)
        if environment is not None:
            return cls(dict(environment) if isinstance(environment, Mapping) else {None: environment})
        tools = tuple(python if tool == "python" else tool for tool in config.tools)
        return cls({}, tools=tools, mcp=config.mcp) if tools or config.mcp else None

    @property
    def has_agent(self) -> bool:
        return self.agent is not None or self.verifiers is not None

    @property
    def has_plain_tools(self) -> bool:
        """Whether it is tools alone, which keep no state of an episode."""
        return bool(self.tools or self.mcp)

    @property
    def parts(self) -> list[object]:
        return [*self.environments.values(), *self.tools] if self.agent is None else [self.agent]

    @property
    def needs_a_reward(self) -> bool:
        """An environment or an agent can give the reward, and the prompt too. Plain tools can give neither."""
        return self.has_plain_tools

    @property
    def uses(self) -> list[str]:
        """The local code that it depends on, which a resumed run must find unchanged."""
        scripts = [word for server in self.mcp for word in server.split() if word.endswith(".py")]
        return [code_used_by(part) for part in (*self.parts, *scripts) if not _is_built_in(part)]

    @property
    def shares_no_state_with_this_process(self) -> bool:
        """Whether it is only named, so that nothing in this process can share its state."""
        users_own = [part for part in self.parts if not _is_built_in(part)]
        return all(isinstance(part, str) and part.rpartition(":")[0] not in sys.modules for part in users_own)

    def environment_for(self, place: str, columns: Columns) -> str | None:
        """The key in `environments` that a row chooses."""
        if not self.environments or None in self.environments:
            return None
        name, names = column(columns, ENVIRONMENT_COLUMN), [str(key) for key in self.environments]
        by_folded = {key.casefold(): key for key in names}
        chosen = str(name) if str(name) in names else by_folded.get(str(name).strip().casefold())
        if name is None or chosen is None:
            found = "has no value" if name is None else f"is {name!r:.40}"
            raise UserError(
                f"{place}: the column '{ENVIRONMENT_COLUMN}' {found}. It must name one of the run's environments, "
                f"which are {', '.join(names)}.{nearest(str(name), names)}"
            )
        return chosen

    def imported(self) -> Self:
        """Returns the spec with the objects in place of the names."""

        def found(key: str, part: object) -> object:
            return import_named(key, part, ["python"] if key == "env.tools" else []) if isinstance(part, str) else part

        environments = {
            name if name is None else str(name): found("env.path", part) for name, part in self.environments.items()
        }
        tools = tuple(found("env.tools", part) for part in self.tools)
        agent = VerifiersAgent(*self.verifiers) if self.verifiers else found("env.agent", self.agent)
        return replace(self, environments=environments, tools=tools, agent=agent)

    def identity(self) -> str:
        """Returns the identity of code that has been imported. A resumed run must find it unchanged."""
        labels = [f"{name}: " if name else "" for name in self.environments] or [""] * len(self.parts)
        return ", ".join(label + _identity(part) for label, part in zip(labels, self.parts, strict=True))


def rows_of_environment(dataset: DataSet) -> Rows:
    """The rows of a set that has no path: a taskset's tasks, or seeds for an OpenEnv server."""
    env = dataset.env
    if env.verifiers:
        name, rows = env.verifiers, VerifiersAgent(env.verifiers, env.kwargs).rows()
    else:
        seeds = _HELD_OUT_SEEDS if dataset.key.startswith("data.eval") else _TRAINING_SEEDS
        name, rows = "openenv", ({"seed": seed} for seed in seeds)
    return ((f"<{dataset.name or name}>:{number}", row) for number, row in enumerate(rows, start=1))


def _openenv(config: EnvConfig) -> object:
    if not find_spec("websockets"):
        raise UserError("env.openenv needs the websockets package. Install this package with its openenv extra.")
    return _OpenEnvServer(str(config.openenv), config.timeout)


@dataclass(frozen=True)
class _OpenEnvServer:
    """Makes each episode's environment. Its wait for a full server ends before env.timeout does."""

    url: str
    timeout: float

    def __call__(self, **reset_arguments: object) -> object:
        from rlhf.envs.openenv import OpenEnv

        return OpenEnv(self.url, 0.9 * self.timeout, **reset_arguments)


def _is_built_in(part: object) -> bool:
    return isinstance(part, _OpenEnvServer) or part is python


def _identity(part: object) -> str:
    """Our own code is known by its name alone, so that a later release can resume the run."""
    if isinstance(part, VerifiersAgent):
        return f"the taskset {part.taskset}"
    if isinstance(part, _OpenEnvServer) or part is python:
        return "the python tool" if part is python else "an OpenEnv server"
    if getattr(part, "func", part) is ToolEnvironment:
        return _TOOL_ENVIRONMENT_IDENTITY
    if type(part) is ToolEnvironment:
        return ", ".join(map(identity, part.toolbox.functions.values()))
    return identity(part)


def accepted_by(function: Callable[..., object], offered: Mapping[str, object]) -> dict[str, object]:
    """Returns those of the keyword arguments that the function takes."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return dict(offered)
    return {name: value for name, value in offered.items() if name in parameters}


def check_agent(agent: object, kwargs: Mapping[str, object]) -> None:
    if not callable(agent) or isinstance(agent, type):
        raise UserError("env.agent must be a function. The class of an environment goes in env.path.")
    if taken := [name for name in AGENT_ARGUMENTS if name in kwargs]:
        raise UserError(f"env.kwargs.{taken[0]} would replace what the agent is given under that name. Rename it.")
    offered = dict.fromkeys(AGENT_ARGUMENTS)
    try:
        inspect.signature(agent).bind(**accepted_by(agent, offered) | dict(kwargs))
    except TypeError as error:
        raise UserError(
            f"env.agent: the agent cannot be called ({error}). It is offered {', '.join(AGENT_ARGUMENTS)} by keyword, "
            "and is given env.kwargs."
        ) from None
