"""Environments as TRL's `environment_factory` makes them: each public method is a tool."""

import inspect

from rlhf.environment import Environment
from rlhf.errors import UserError
from rlhf.tools import Toolbox, schema_of
from rlhf.types import Messages


def applies_to(environment: object) -> bool:
    """Ours need not subclass `Environment`, and TRL's may have a tool named `step`. Only our `reset` takes a row."""
    if isinstance(environment, Environment):
        return False
    if not hasattr(environment, "step"):
        return True
    parameters = inspect.signature(environment.reset).parameters  # type: ignore[attr-defined]
    takes_columns = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return "row" not in parameters and (takes_columns or not parameters)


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


def added_text(from_reset: object) -> str:
    """What `reset` has returned, to go at the end of the prompt."""
    if isinstance(from_reset, list) and all(isinstance(part, dict) and "text" in part for part in from_reset):
        return "".join(str(part["text"]) for part in from_reset)
    if from_reset is not None and not isinstance(from_reset, str):
        raise UserError(f"The environment's reset returned {from_reset!r:.60}. Return a text for the prompt, or None.")
    return from_reset or ""


def with_text_added(chat: Messages, text: str) -> Messages:
    return [*chat[:-1], chat[-1] | {"content": chat[-1]["content"] + text}]
