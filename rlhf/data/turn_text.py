"""The text of an assistant's turn, after the text that the model would be given to write it.

A chat template is written to make prompts. It may treat a finished turn as history, and so rewrite what came before
it or drop its reasoning.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

from rlhf.data.chats import REASONING_KEYS
from rlhf.errors import UserError
from rlhf.types import Columns, Messages

Render = Callable[[Messages, bool], str]  # its second argument says whether to end with the prompt for a turn

_MARK = "X7MARK7X"  # which no template escapes or trims
_OPEN, _CLOSE = "<think>", "</think>"


class TurnText(NamedTuple):
    whole: str  # the context, and then the turn
    loses_reasoning: bool


def turn_text(place: str, messages: Messages, context: str, whole: str, render: Render) -> TurnText:
    """`whole` is the template's text for `messages`, and `context` is its prompt for the last of them."""
    *before, turn = messages
    if not whole.startswith(context):
        whole = _with_history_of(place, context, messages, render)
    written = whole[len(os.path.commonprefix([context, whole])) :]  # noqa: RUF071  (these are texts, not paths)
    in_content = turn["content"].rpartition(_CLOSE)[0].rpartition(_OPEN)[2].strip()
    if in_content not in written and not context.rstrip().endswith(_CLOSE):  # as in DeepSeek's templates
        _, mark, ending = render([*before, turn | {"content": _MARK}], False).rpartition(_MARK)
        if mark:
            written = _after_opening(turn["content"], context) + ending
            whole = context + written
    return TurnText(whole, any(piece not in written for piece in (in_content, *_reasoning_of(turn))))


def _with_history_of(place: str, context: str, messages: Messages, render: Render) -> str:
    """The context up to the end of its last message's words, and from there the text of the finished chat."""
    *earlier, last, turn = messages
    marked = [*earlier, last | {"content": last["content"] + _MARK}]
    _, in_context, context_end = render(marked, True).rpartition(_MARK)
    _, in_whole, whole_end = render([*marked, turn], False).rpartition(_MARK)
    if not (in_context and in_whole and context.endswith(context_end)):
        raise UserError(
            f"{place}: the chat template rewrites the message before the assistant's, so the tokens to train on "
            "cannot be found. Set data.chat_template."
        )
    return context.removesuffix(context_end) + whole_end


def _after_opening(content: str, context: str) -> str:
    is_opened = context.rstrip().endswith(_OPEN)
    return content.lstrip().removeprefix(_OPEN).lstrip() if is_opened else content


def _reasoning_of(turn: Columns) -> list[str]:
    return [turn[key].strip() for key in REASONING_KEYS if isinstance(turn.get(key), str)]
