"""Environments as TRL's `environment_factory` makes them: each public method is a tool."""

import inspect

from rlhf.envs.environment import Environment
from rlhf.envs.tools import Toolbox, schema_of
from rlhf.types import Columns, Messages


def applies_to(environment: object, row: Columns) -> bool:
    """Ours need not subclass `Environment`, and TRL's may have a tool named `step`. Then `reset` tells them apart."""
    if isinstance(environment, Environment):
        return False
    if not hasattr(environment, "step"):
        return True
    parameters = inspect.signature(environment.reset).parameters.values()  # type: ignore[attr-defined]
    positional = [
        parameter.name
        for parameter in parameters
        if parameter.kind not in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
    ]
    if not positional:
        return True
    takes_any_column = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    return takes_any_column and (positional[0] in row or hasattr(environment, "get_reward"))


def has_close_hook(environment: object) -> bool:
    """A method of that name which needs arguments is a tool."""
    try:
        inspect.signature(environment.close).bind()  # type: ignore[attr-defined]
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def toolbox_of(environment: object) -> Toolbox:
    not_tools = {"reset", "get_reward", "close"} if has_close_hook(environment) else {"reset", "get_reward"}
    names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
    tools = {name: getattr(environment, name) for name in names if name not in not_tools and not name.startswith("_")}
    return Toolbox(tools, as_in_trl=True)


def schemas_of(environment: object) -> list[object]:
    owner = f"The environment {type(environment).__name__}, whose public methods are its tools"
    return [schema_of(method, owner) for method in toolbox_of(environment).functions.values()]


def with_text_added(chat: Messages, text: str) -> Messages:
    return [*chat[:-1], chat[-1] | {"content": chat[-1]["content"] + text}]
