"""What an episode is given, to reach the engine and the user's code."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from rlhf.data.columns import has_prompt
from rlhf.data.tables import folded
from rlhf.types import Columns, Prompt, Request, Trajectory
from rlhf.utils.seeds import derive_seed

Sampler = Callable[[Request], Awaitable[Trajectory]]


class UserSide(Protocol):
    def __call__(self, method: str, *arguments: object) -> Awaitable[Any]:
        """Calls a method of this episode's `Session`, wherever that is."""


def tree_of(prompt: Prompt) -> int:
    """The episodes of one row are laid out as one prefix tree."""
    return derive_seed(prompt.row)


def row_of(prompt: Prompt) -> Columns:
    """Returns the row that an environment or an agent is given. Each column is also under its name in lower case."""
    in_lower_case = {folded(name): value for name, value in prompt.columns.items()}
    content = {"prompt": prompt.content} if has_prompt(prompt.content) else {}
    return in_lower_case | prompt.columns | content | {"answer": prompt.answer}
