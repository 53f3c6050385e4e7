"""Tokenizing many texts at once, to the ids that `tokenizer.encode` gives with no special tokens added."""

import os
from typing import TYPE_CHECKING

from rlhf.types import Tokenizer
from rlhf.utils.transformers_compat import encodes_by_its_backend_alone

if TYPE_CHECKING:
    import tokenizers


def encode_all(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    if len(texts) < 2 or not encodes_by_its_backend_alone(tokenizer) or tokenizer.split_special_tokens:
        return [tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]

    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()

    def encode(texts: list[str]) -> list[list[int]]:
        # The fast form leaves out the tokens' offsets, and takes a third less time.
        return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]

    # A tokenizer splits a text at its special tokens before anything else. So what comes before one that all the
    # texts share, such as a system message, has the same ids in all of them, and is tokenized once.
    split_at = _last_shared_special_token(backend, texts)
    whole_ids, rest_ids = encode([texts[0], texts[0][split_at:]])
    shared_ids = whole_ids[: len(whole_ids) - len(rest_ids)]
    if shared_ids + rest_ids != whole_ids:
        return encode(texts)
    return [shared_ids + ids for ids in encode([text[split_at:] for text in texts])]


def _last_shared_special_token(backend: "tokenizers.Tokenizer", texts: list[str]) -> int:
    """The character at which the last special token in the texts' common prefix starts, or 0 if there is none."""
    prefix = os.path.commonprefix(texts)  # noqa: RUF071  (these are texts, not paths)
    if not prefix:
        return 0
    added = backend.get_added_tokens_decoder()
    for token_id in reversed(backend.encode(prefix, add_special_tokens=False).ids):
        token = added.get(token_id)
        # Whether a normalized or single-word token matches depends on the text around it.
        if token and token.special and not (token.normalized or token.single_word):
            return max(prefix.rfind(token.content), 0)
    return 0
