"""Which tokens are scored, for a continuation and for a whole text."""

import itertools
import math
from collections.abc import Sequence

from rlhf.data.special_tokens import added_ids, with_start
from rlhf.inference.interface import ScoreRequest
from rlhf.types import Tokenizer


def continuation(tokenizer: Tokenizer, context: str, text: str, is_templated: bool) -> ScoreRequest:
    """The two are encoded as one. Every token from the first that the context alone does not share is scored.

    White space at the end of a plain context is the continuation's, and at least one token is always scored.
    """
    added = [] if is_templated else added_ids(tokenizer)[0]
    texts = context if is_templated else context.rstrip(), context + text
    alone, whole = (with_start(tokenizer.encode(text, add_special_tokens=False), added) for text in texts)
    shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(alone, whole, strict=False)))
    start = min(shared, len(whole) - 1)
    return ScoreRequest(whole, start) if start else ScoreRequest([start_token(tokenizer), *whole], 1)


def spaced(context: str, text: str, is_templated: bool) -> str:
    """A plain prompt and its answer are joined by a space, unless either has white space there."""
    return text if is_templated or context[-1:].isspace() or text[:1].isspace() else f" {text}"


def windows(tokenizer: Tokenizer, text: str, size: int) -> list[ScoreRequest]:
    """Each token is scored once, `size` at a time. The last window reaches back for as much context as fits."""
    ids = [start_token(tokenizer), *tokenizer.encode(text, add_special_tokens=False)]
    parts = []
    for first in range(1, len(ids), size):
        end = min(first + size, len(ids))
        begin = max(end - size - 1, 0)
        parts.append(ScoreRequest(ids[begin:end], first - begin))
    return parts


def start_token(tokenizer: Tokenizer) -> int:
    return next(token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id, 0) if token is not None)


def loss_over(logprobs: Sequence[float], right: int) -> float:
    top = max(logprobs)
    return top + math.log(sum(math.exp(value - top) for value in logprobs)) - logprobs[right]
