"""Attention by segment, so that a packed row costs what its sequences cost and not its square."""

from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from rlhf.learner.attention_cpu import BlockAttention, FlashAttention
from rlhf.learner.packing import Segments, TrialSegments, sent_to, spans_of
from rlhf.types import SEGMENT_ATTENTION

NAME = SEGMENT_ATTENTION
_APPLIED = ("scaling", "sliding_window", "softcap", "is_causal")
_WITHOUT_EFFECT = (
    "position_ids",
    "cache_position",
    "position_embeddings",
    "use_cache",
    "return_dict",
    "logits_to_keep",
)


@torch.compiler.disable  # its loops follow the segments, which differ in every pass
def segment_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    segments: Segments | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, width). Without `segments`, as in generation, this is the stock attention."""
    window, scale, cap = kwargs.get("sliding_window"), kwargs.get("scaling"), kwargs.get("softcap")
    if segments is None and cap:
        causal = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device)
        mask = causal.tril() | (query.shape[2] == 1) if attention_mask is None else attention_mask
        return _capped(query, key, value, mask, scale, cap).transpose(1, 2), None
    if segments is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    if isinstance(segments, TrialSegments):
        segments.unsupported |= _unsupported(module, attention_mask, kwargs)
        segments.has_window |= bool(window)
        query, key, value = (tensor.nan_to_num() for tensor in (query, key, value))  # the trial's NaN ends here
    if window and window >= max(_seen(segments)):
        window = None
    if query.is_cuda and query.dtype != torch.float32 and not cap:
        return in_one_call(query, key, value, segments, scale, window), None
    if query.is_cpu and not window and not cap and key.shape[-1] == value.shape[-1]:
        kernel = FlashAttention if query.dtype == torch.float32 else BlockAttention
        return kernel.apply(query, key, value, segments, scale or query.shape[-1] ** -0.5), None
    return _one_by_one(query, key, value, segments, scale, window, cap), None


def _unsupported(module: Any, mask: Tensor | None, options: dict[str, Any]) -> set[str]:
    """What a model asks of attention, and `segment_attention` would leave out."""
    given = {name for name, value in options.items() if isinstance(value, Tensor) or value}
    found = {name for name in given if name not in _APPLIED + _WITHOUT_EFFECT and not name.startswith("output_")}
    if mask is not None and mask.numel() > 1:
        found.add("a mask of its own")
    if options.get("is_causal") is False or not getattr(module, "is_causal", True):
        found.add("later tokens")
    return found


def in_one_call(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None, window: int | None
) -> Tensor:
    """FlashAttention's variable-length kernel, whose causal mask ends at the last key. Only keys and values repeat."""
    order, query_ends, key_ends = _key_order(segments, query.device)
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    longest = max(segment.length for segment in segments), max(_seen(segments))
    options = {"scale": scale, "window_size": (window - 1 if window else -1, 0), "enable_gqa": True}
    output: Any = varlen_attn(query, key[order], value[order], query_ends, key_ends, *longest, **options)  # type: ignore[arg-type]
    return output[None]


@lru_cache(maxsize=2)  # every layer of a pass asks for the same
def _key_order(segments: Segments, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    spans = [torch.arange(span.start, span.stop) for span in spans_of(segments)]
    order = [spans[i] for own, segment in enumerate(segments) for i in (segment.prefix, own) if i is not None]
    ends = ([0, *accumulate(lengths)] for lengths in ([segment.length for segment in segments], _seen(segments)))
    query_ends, key_ends = (sent_to(device, torch.tensor(each, dtype=torch.int32)) for each in ends)
    return sent_to(device, torch.cat(order)), query_ends, key_ends


def _one_by_one(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scale: float | None,
    window: int | None,
    cap: float | None,
) -> Tensor:
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], dim=1) for t in (key, value))
    queries, keys, values = (t.split([segment.length for segment in segments], dim=2) for t in (query, key, value))
    outputs = []
    for segment, q, k, v in zip(segments, queries, keys, values, strict=True):
        if segment.prefix is not None:
            k, v = torch.cat([keys[segment.prefix], k], dim=2), torch.cat([values[segment.prefix], v], dim=2)
        own, seen = q.shape[2], k.shape[2]
        mask = q.new_ones(own, seen, dtype=torch.bool).tril(seen - own).triu(seen - own - (window or seen) + 1)
        outputs.append(
            _capped(q, k, v, mask, scale, cap) if cap else scaled_dot_product_attention(q, k, v, mask, scale=scale)
        )
    return torch.cat(outputs, dim=2).transpose(1, 2)


def _capped(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None, cap: float) -> Tensor:
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], dim=1) for t in (key, value))
    scores = cap * torch.tanh(query @ key.mT * ((scale or query.shape[-1] ** -0.5) / cap))
    weights = scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(-1, dtype=torch.float32)
    return weights.to(value.dtype) @ value


def _seen(segments: Segments) -> list[int]:
    return [s.length + (0 if s.prefix is None else segments[s.prefix].length) for s in segments]


AttentionInterface.register(NAME, segment_attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
