"""Attention by segment on a GPU, in one call of a fused kernel. Each takes and gives what `segment_attention` does."""

import math
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.attention.varlen import varlen_attn

from rlhf.learner.packing import Segments, key_counts, path_to, sent_to, spans_of, subtree_ends

BLOCK_TOKENS = 128  # FlexAttention skips or computes the scores in squares of this size
_MIN_BLOCKS = 2  # torch.compile would compile a size of 1 apart
# For a wider head, such as Gemma's, torch's own tiles need more shared memory than most GPUs have.
_USUAL_HEAD_BYTES = 256
_SMALL_TILES = {
    **{"fwd_BLOCK_M": 32, "fwd_BLOCK_N": 16, "fwd_num_stages": 1},
    **{"bwd_BLOCK_M1": 16, "bwd_BLOCK_N1": 16, "bwd_BLOCK_M2": 16, "bwd_BLOCK_N2": 16, "bwd_num_stages": 1},
}


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None, window: int | None
) -> Tensor:
    """FlashAttention's variable-length kernel, which is the quicker one, and takes only plain causal attention.

    A segment's keys and values are repeated before each of its descendants, and its queries are not. That works since
    the kernel lines the last query of a sequence up with its last key.
    """
    order, query_ends, key_ends = _key_order(segments, query.device)
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    most_queries, most_keys = max(segment.length for segment in segments), max(key_counts(segments))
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
    key_ends = ends(key_counts(segments))
    return sent_to(device, torch.cat(order)), query_ends, key_ends


def flexible_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scale: float | None,
    window: int | None,
    cap: float | None,
    sinks: Tensor | None,
    is_two_way: bool,
) -> Tensor:
    """FlexAttention, which also takes a soft cap, sinks, two-way attention within images, and float32."""
    length, mask = query.shape[2], block_mask(segments, window, is_two_way, query.device)
    padding = (0, 0, 0, mask.shape[-1] - length)
    query, key, value = (torch.nn.functional.pad(tensor, padding).contiguous() for tensor in (query, key, value))
    output, lse = _compiled_flex_attention(scale, cap)(query, key, value, mask)
    if sinks is not None:  # a sink is one more term in the softmax's sum, and has no value
        output = (output * torch.sigmoid(lse - sinks[:, None])[..., None]).to(value.dtype)
    return output[:, :, :length].transpose(1, 2)


@cache
def _compiled_flex_attention(scale: float | None, cap: float | None) -> Any:
    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap) if cap else score

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask) -> tuple[Tensor, Tensor | None]:
        tiles: Any = _SMALL_TILES if key.shape[-1] * key.dtype.itemsize > _USUAL_HEAD_BYTES else None
        output, auxiliary = flex_attention(
            query,
            key,
            value,
            capped,
            mask,
            scale,
            enable_gqa=True,
            kernel_options=tiles,
            return_aux=AuxRequest(lse=True),
        )
        return output, auxiliary.lse

    return torch.compile(attend, fullgraph=True)  # uncompiled, it would hold the scores of the whole row


@lru_cache(maxsize=4)  # the layers of a pass ask for one of a few
def block_mask(segments: Segments, window: int | None, is_two_way: bool, device: torch.device) -> BlockMask:
    """Which queries see which keys, as a rule for single tokens and as lists of the blocks that need any work."""
    first, end = _queries_that_see_each_key(segments, is_two_way)
    positions = _positions(segments, len(first))
    expiry = positions + (window or len(positions))  # the first position from which a key is out of the window

    # Each block of queries against each block of keys, judged by their extremes.
    starts = torch.arange(0, len(first), BLOCK_TOKENS)[:, None]
    stops = starts + BLOCK_TOKENS
    firsts, ends, places, expiries = (
        tensor.view(-1, BLOCK_TOKENS).aminmax(dim=1) for tensor in (first, end, positions, expiry)
    )
    sees_some = (firsts.min < stops) & (starts < ends.max) & (places.min[:, None] < expiries.max)
    sees_all = (firsts.max <= starts) & (stops <= ends.min) & (places.max[:, None] < expiries.min)

    first, end, positions, expiry = (sent_to(device, tensor.int()) for tensor in (first, end, positions, expiry))

    def sees(_row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first[key] <= query) & (query < end[key]) & (positions[query] < expiry[key])

    partly_seen, wholly_seen = _listed(sees_some & ~sees_all, device), _listed(sees_all, device)
    return BlockMask.from_kv_blocks(*partly_seen, *wholly_seen, BLOCK_TOKENS, sees)


def _queries_that_see_each_key(segments: Segments, is_two_way: bool) -> tuple[Tensor, Tensor]:
    """Returns, for each token of the padded row, the first query that sees it and the first that no longer does.

    Those between are the rest of its segment and the segment's descendants. A token of padding sees only itself.
    """
    spans = spans_of(segments)
    first = torch.arange(max(math.ceil(spans[-1].stop / BLOCK_TOKENS), _MIN_BLOCKS) * BLOCK_TOKENS)
    end = first + 1
    for span, subtree_end in zip(spans, subtree_ends(segments), strict=True):
        end[span] = subtree_end
    for image in segments.image_spans if is_two_way else ():
        first[image] = image.start
    return first, end


def _positions(segments: Segments, padded_length: int) -> Tensor:
    """Each token's position in its own sequence."""
    positions = torch.zeros(padded_length, dtype=torch.long)
    for segment, span, count in zip(segments, spans_of(segments), key_counts(segments), strict=True):
        positions[span] = torch.arange(count - segment.length, count)
    return positions


def _listed(blocks: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns, for each row of a boolean matrix, its count of true columns, and its columns with those first."""
    counts, columns = blocks.sum(-1), blocks.argsort(dim=-1, descending=True, stable=True)
    return sent_to(device, counts.int()[None, None]), sent_to(device, columns.int()[None, None])
