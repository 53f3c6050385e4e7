"""Attention by segment, so that a packed row costs what its sequences cost and not its square."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from rlhf.learner.attention_cpu import BlockAttention, FlashAttention
from rlhf.learner.attention_gpu import flash_attention, flexible_attention
from rlhf.learner.packing import Segments, TrialSegments, key_counts, path_to, spans_of
from rlhf.learner.sequence_parallel import over_whole_row
from rlhf.types import SEGMENT_ATTENTION

NAME = SEGMENT_ATTENTION
_FLASH_WIDTHS = range(8, 257, 8)  # of a head
# The options that models pass to attention, and that are safe here. Any other sends the model to the padded pass.
_APPLIED = ("scaling", "sliding_window", "softcap", "s_aux", "is_causal")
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
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    segments: Segments | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, width), and gives (1, tokens, heads, width).

    Without `segments`, as in generation, this is transformers' usual attention, with any soft cap and sinks.
    """
    window, scale, cap = kwargs.get("sliding_window"), kwargs.get("scaling"), kwargs.get("softcap")
    sinks = kwargs.get("s_aux")
    needs_scores = bool(cap) or sinks is not None  # scaled_dot_product_attention takes neither
    if segments is None and needs_scores:
        causal = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device)
        if attention_mask is None:
            is_decoding = query.shape[2] == 1  # a single new token sees every key
            attention_mask = causal.tril() | is_decoding
        return _from_scores(query, key, value, attention_mask, scale, cap, sinks).transpose(1, 2), None
    if segments is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    if isinstance(segments, TrialSegments):
        segments.unsupported |= _unsupported(module, attention_mask, kwargs)
        if window:
            segments.has_window = True
        query, key, value = (tensor.nan_to_num() for tensor in (query, key, value))  # the trial's NaN ends here
    if window and window >= max(key_counts(segments)):
        window = None
    two_way = segments.image_spans if module in segments.two_way_modules else ()
    attention = partial(_by_segment, segments, scale, window, cap, two_way)
    if segments.ranks.size > 1:
        return over_whole_row(attention, query, key, value, sinks, segments.ranks), None
    return attention(query, key, value, sinks), None


def _by_segment(
    segments: Segments,
    scale: float | None,
    window: int | None,
    cap: float | None,
    two_way: Sequence[slice],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
) -> Tensor:
    """Runs the quickest kernel that can do what the model asks."""
    is_plain = not cap and sinks is None and not two_way and key.shape[-1] == value.shape[-1]
    if not query.is_cpu:
        if is_plain and query.dtype != torch.float32 and key.shape[-1] in _FLASH_WIDTHS:
            return flash_attention(query, key, value, segments, scale, window)
        return flexible_attention(query, key, value, segments, scale, window, cap, sinks, bool(two_way))
    if is_plain and not window:
        kernel = FlashAttention if query.dtype == torch.float32 else BlockAttention
        return kernel.apply(query, key, value, segments, scale or query.shape[-1] ** -0.5)
    return _one_by_one(query, key, value, segments, scale, window, cap, sinks, two_way)


def _unsupported(module: nn.Module, mask: Tensor | None, options: dict[str, object]) -> set[str]:
    """What a model asks of attention, and `segment_attention` would leave out."""
    given = {name for name, value in options.items() if isinstance(value, Tensor) or value}
    found = {name for name in given if name not in _APPLIED + _WITHOUT_EFFECT and not name.startswith("output_")}
    if mask is not None and mask.numel() > 1:
        found.add("a custom mask")
    if options.get("is_causal") is False or not getattr(module, "is_causal", True):
        found.add("non-causal attention")
    return found


def _one_by_one(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scale: float | None,
    window: int | None,
    cap: float | None,
    sinks: Tensor | None,
    two_way: Sequence[slice],
) -> Tensor:
    """A masked attention for each segment in turn, for what a CPU has no fused kernel for."""
    key, value = _for_each_query_head(key, query), _for_each_query_head(value, query)
    lengths = [segment.length for segment in segments]
    queries, keys, values = (tensor.split(lengths, dim=2) for tensor in (query, key, value))
    outputs = []
    for index, (q, span) in enumerate(zip(queries, spans_of(segments), strict=True)):
        path = path_to(segments, index)
        k, v = torch.cat([keys[seen] for seen in path], dim=2), torch.cat([values[seen] for seen in path], dim=2)
        query_count, key_count = q.shape[2], k.shape[2]
        prefix_length, reach = key_count - query_count, window or key_count
        mask = q.new_ones(query_count, key_count, dtype=torch.bool).tril(prefix_length).triu(prefix_length - reach + 1)
        for image in two_way:
            if span.start <= image.start < span.stop:  # images are in prompts, which have no prefix
                within = slice(image.start - span.start, image.stop - span.start)
                mask[within, within] = torch.ones_like(mask[within, within]).triu(1 - reach)
        if cap or sinks is not None:
            outputs.append(_from_scores(q, k, v, mask, scale, cap, sinks))
        else:
            outputs.append(scaled_dot_product_attention(q, k, v, mask, scale=scale))
    return torch.cat(outputs, dim=2).transpose(1, 2)


def _from_scores(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float | None,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Computes attention with Gemma 2's `cap` on the scores, or with gpt-oss's `sinks`: for each head, a score that has
    no value.
    """
    key, value = _for_each_query_head(key, query), _for_each_query_head(value, query)
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    if cap:
        scores = cap * torch.tanh(scores / cap)
    scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], dim=-1)
    weights = scores.softmax(-1, dtype=torch.float32)[..., : key.shape[2]]
    return weights.to(value.dtype) @ value


def _for_each_query_head(keys_or_values: Tensor, query: Tensor) -> Tensor:
    return keys_or_values.repeat_interleave(query.shape[1] // keys_or_values.shape[1], dim=1)


AttentionInterface.register(NAME, segment_attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
