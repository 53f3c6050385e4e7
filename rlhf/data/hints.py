"""Hints: the prompt that a teacher reads under teacher.hint."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rlhf.data.fields import column, is_filled
from rlhf.data.prompts import encode, template_variables
from rlhf.errors import UserError, nearest
from rlhf.types import Messages, Prompt, Tokenizer


@dataclass(frozen=True)
class Hints:
    """Puts a row's hint after the user's last message, or before a plain text, which the response must continue."""

    column: str
    tokenizer: Tokenizer
    template_kwargs: Mapping[str, object]

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        hint = column(prompt.columns, self.column)
        if not is_filled(hint):
            raise UserError(
                f"{prompt.row}: teacher.hint names the column '{self.column}', which this row lacks or leaves empty."
                f"{nearest(self.column, set(prompt.columns) - {self.column})}"
            )
        if prompt.images:
            raise UserError(f"{prompt.row}: teacher.hint is for prompts without images.")
        content: str | Messages = f"{hint}\n\n{prompt.content}"
        if not isinstance(prompt.content, str):
            content = list(prompt.content)
            last = max((at for at, message in enumerate(content) if message["role"] == "user"), default=0)
            content[last] = content[last] | {"content": f"{content[last]['content']}\n\n{hint}"}
        return encode(self.tokenizer, content, prompt.row, template_variables(prompt, self.template_kwargs))[1]

    def longest(self, prompts: Iterable[Prompt], limit: int) -> int:
        """Checks every prompt's hint, and returns the tokens of the longest prompt with its hint."""
        tokens, row = max((len(self.prompt_ids(prompt)), prompt.row) for prompt in prompts)
        if tokens > limit:
            raise UserError(f"{row}: with its hint the prompt has {tokens} tokens, over the limit of {limit}.")
        return tokens
