"""Attention by segment, so that a packed row costs what its sequences cost and not its square."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from rlhf.learner.attention_cpu import BlockAttention, FlashAttention
from rlhf.learner.packing import Segments, TrialSegments, path_to, sent_to, spans_of
from rlhf.types import SEGMENT_ATTENTION

NAME = SEGMENT_ATTENTION
_MAX_FLASH_WIDTH = 256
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
    needs_scores = bool(cap) or sinks is not None  # no fused kernel here takes either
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
    if window and window >= max(_key_counts(segments)):
        window = None
    two_way = segments.image_spans if module in segments.two_way_modules else ()
    fits_a_kernel = not needs_scores and not two_way and key.shape[-1] == value.shape[-1]
    if fits_a_kernel and query.is_cuda and query.dtype != torch.float32 and key.shape[-1] <= _MAX_FLASH_WIDTH:
        return in_one_call(query, key, value, segments, scale, window), None
    if fits_a_kernel and query.is_cpu and not window:
        kernel = FlashAttention if query.dtype == torch.float32 else BlockAttention
        return kernel.apply(query, key, value, segments, scale or query.shape[-1] ** -0.5), None
    return _one_by_one(query, key, value, segments, scale, window, cap, sinks, two_way), None


def _unsupported(module: nn.Module, mask: Tensor | None, options: dict[str, object]) -> set[str]:
    """What a model asks of attention, and `segment_attention` would leave out."""
    given = {name for name, value in options.items() if isinstance(value, Tensor) or value}
    found = {name for name in given if name not in _APPLIED + _WITHOUT_EFFECT and not name.startswith("output_")}
    if mask is not None and mask.numel() > 1:
        found.add("a custom mask")
    if options.get("is_causal") is False or not getattr(module, "is_causal", True):
        found.add("non-causal attention")
    return found


def in_one_call(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None, window: int | None
) -> Tensor:
    """All segments in one call of FlashAttention's variable-length kernel.

    A segment's keys and values are repeated before each of its descendants, and its queries are not. That works since
    the kernel lines the last query of a sequence up with its last key.
    """
    order, query_ends, key_ends = _key_order(segments, query.device)
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    most_queries, most_keys = max(segment.length for segment in segments), max(_key_counts(segments))
    output = varlen_attn(
        query,
        key[order],
        value[order],
        query_ends,
        key_ends,
        most_queries,
        most_keys,
        scale=scale,
        window_size=(window - 1 if window else -1, 0),
        enable_gqa=True,
    )
    assert isinstance(output, Tensor)
    return output[None]


@lru_cache(maxsize=2)  # every layer of a pass asks for the same
def _key_order(segments: Segments, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The positions of the keys that each segment sees, end to end, and where each segment's queries and keys end."""
    positions = [torch.arange(span.start, span.stop) for span in spans_of(segments)]
    order = [positions[seen] for index in range(len(positions)) for seen in path_to(segments, index)]

    def ends(lengths: list[int]) -> Tensor:
        return sent_to(device, torch.tensor([0, *accumulate(lengths)], dtype=torch.int32))

    query_ends = ends([segment.length for segment in segments])
    key_ends = ends(_key_counts(segments))
    return sent_to(device, torch.cat(order)), query_ends, key_ends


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
    """A masked attention for each segment in turn. It is the slowest way, and works for every dtype and option."""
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
    """With Gemma 2's `cap` on the scores, or with gpt-oss's `sinks`: for each head, a score that has no value."""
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


def _key_counts(segments: Segments) -> list[int]:
    """How many keys each segment sees: those of its ancestors and its own."""
    counts: list[int] = []
    for length, prefix in segments:
        counts.append(length if prefix is None else counts[prefix] + length)
    return counts


AttentionInterface.register(NAME, segment_attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
