"""Keeping the text of a tool from becoming a control token, such as the end of a turn.

A mark is put inside each place where the text spells one. The marks pass through the chat template. The text is then
tokenized a piece at a time between them, so that no token can span one.
"""

import re
from collections.abc import Iterable
from typing import Any

from rlhf.types import Tokenizer

_MARK = "\ufdd0"  # Unicode reserves it for a program's own use
_TAG = re.compile(r"[<\[].*[>\]]", re.DOTALL)  # other added tokens are words or runs of spaces
_REPLY_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.special_ids = {index for index, token in added.items() if token.special}
        special = [added[index].content for index in self.special_ids]
        # Some models' turns and calls are framed by tokens that are not marked as special.
        self.texts = special + [token.content for token in added.values() if _TAG.fullmatch(token.content)]
        self._any = _first_characters(self.texts)
        self._but_reply_tags = _first_characters(special + [text for text in self.texts if text not in _REPLY_TAGS])
        self._newline_ids = self._encode("\n")

    def escaped(self, value: Any, keeps_reply_tags: bool = False) -> Any:
        """A text, or every text inside some JSON. A prompt that speaks of <think> may keep that as a token."""
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(inner, keeps_reply_tags) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.escaped(inner, keeps_reply_tags) for inner in value]
        if not isinstance(value, str):
            return value
        pattern = self._but_reply_tags if keeps_reply_tags else self._any
        return pattern.sub(rf"\g<0>{_MARK}", value.replace(_MARK, "\ufffd"))

    def ids(self, text: str) -> list[int]:
        """Returns the ids of a text that starts a prompt."""
        first, _, rest = text.partition(_MARK)
        return self._encode(first) + self.following_ids(rest)

    def following_ids(self, text: str) -> list[int]:
        """Returns the ids of a text that follows other tokens."""
        return [token for piece in text.split(_MARK) if piece for token in self._without_leading_space(piece)]

    def _without_leading_space(self, text: str) -> list[int]:
        """SentencePiece puts a space before whatever it is given first."""
        ids, count = self._encode("\n" + text), len(self._newline_ids)
        return ids[count:] if ids[:count] == self._newline_ids else self._encode(text)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _first_characters(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of any of the texts, also where two overlap."""
    alternatives = "|".join(re.escape(text) for text in set(texts) if len(text) > 1)
    return re.compile(f"(?={alternatives})." if alternatives else "(?!)", re.DOTALL)


def unescaped(text: str) -> str:
    return text.replace(_MARK, "")
