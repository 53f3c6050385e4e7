"""Attention for one new token, in which the heads that share their keys are taken as one head's queries."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from rlhf.types import SEGMENT_ATTENTION

_OTHER_TERMS = ("softcap", "position_bias", "s_aux", "dropout")


@contextmanager
def grouped_decoding(implementation: str) -> Iterator[None]:
    """transformers would copy the whole cache for each head, and read it as often."""
    if implementation not in ("sdpa", SEGMENT_ATTENTION):
        yield
        return
    usual = ALL_ATTENTION_FUNCTIONS[implementation]
    ALL_ATTENTION_FUNCTIONS[implementation] = partial(_attend, usual)
    try:
        yield
    finally:
        ALL_ATTENTION_FUNCTIONS[implementation] = usual


def _attend(
    usual: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> Any:
    is_plain = not any(isinstance(term := options.get(name), Tensor) or term for name in _OTHER_TERMS)
    if query.shape[2] > 1 or not is_plain or (attention_mask is not None and attention_mask.shape[1] > 1):
        return usual(module, query, key, value, attention_mask, **options)
    rows, heads, _, width = query.shape
    grouped = query.reshape(rows, key.shape[1], -1, width)
    output = scaled_dot_product_attention(grouped, key, value, attention_mask, scale=options.get("scaling"))
    return output.reshape(rows, 1, heads, -1), None
