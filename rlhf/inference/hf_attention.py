"""Grouped-query attention for one new token: the query heads of a key head run as the queries of a single head."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from rlhf.types import SEGMENT_ATTENTION

_UNSUPPORTED_OPTIONS = ("softcap", "position_bias", "s_aux", "dropout")


@contextmanager
def grouped_decoding(implementation: str) -> Iterator[None]:
    """Replaces transformers' attention in the block. That would copy and read the whole cache for each query head."""
    if implementation not in ("sdpa", SEGMENT_ATTENTION):
        yield
        return
    original = ALL_ATTENTION_FUNCTIONS[implementation]
    ALL_ATTENTION_FUNCTIONS[implementation] = partial(_attend, original)
    try:
        yield
    finally:
        ALL_ATTENTION_FUNCTIONS[implementation] = original


def _attend(
    original: Callable[..., tuple[Tensor, Tensor | None]],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    unsupported = (options.get(name) for name in _UNSUPPORTED_OPTIONS)
    has_unsupported_option = any(isinstance(option, Tensor) or option for option in unsupported)
    has_mask_for_each_head = attention_mask is not None and attention_mask.shape[1] > 1
    if query.shape[2] > 1 or has_unsupported_option or has_mask_for_each_head:
        return original(module, query, key, value, attention_mask, **options)
    rows, heads, _, width = query.shape
    grouped = query.reshape(rows, key.shape[1], -1, width)
    output = scaled_dot_product_attention(grouped, key, value, attention_mask, scale=options.get("scaling"))
    return output.reshape(rows, 1, heads, -1), None
