"""Attention by segment, so that a packed row costs what its sequences cost and not its square."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from rlhf.train.packing import Segment

NAME = "rlhf_segments"


def segment_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    segments: list[Segment] | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Without `segments`, as in generation, this is the stock attention."""
    if segments is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    window, lengths = kwargs.get("sliding_window"), [segment.length for segment in segments]
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], dim=1) for t in (key, value))
    queries, keys, values = (t.split(lengths, dim=2) for t in (query, key, value))
    outputs = []
    for segment, q, k, v in zip(segments, queries, keys, values, strict=True):
        if segment.prefix is not None:
            k, v = torch.cat([keys[segment.prefix], k], dim=2), torch.cat([values[segment.prefix], v], dim=2)
        own, seen = q.shape[2], k.shape[2]
        mask: Any = None
        if window and seen > window:
            mask = q.new_ones(own, seen, dtype=torch.bool).tril(seen - own).triu(seen - own - window + 1)
        elif seen > own:
            mask = causal_lower_right(own, seen)  # on CUDA the fused kernels take this without building it
        output = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=kwargs.get("scaling"))
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(NAME, segment_attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
