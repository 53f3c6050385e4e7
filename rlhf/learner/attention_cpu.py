"""Attention by segment on CPU, as blocks of queries against runs of keys. No key is copied for a response."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from rlhf.learner.packing import Segments, spans_of, subtree_ends
from rlhf.utils.torch_compat import cpu_flash_attention, cpu_flash_attention_backward

BLOCK_TOKENS = 128


class FlashAttention(torch.autograd.Function):
    """Attention by segment for float32. It takes (1, heads, tokens, width), and gives (1, tokens, heads, width).

    Each segment attends to itself, then all of a segment's descendants to it, and the parts are mixed by their
    log-sum-exps (`lse`). Given the mixed output and log-sum-exp, the kernel's backward pass is exact for each part.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float) -> Tensor:
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))  # (tokens, heads, width)
        output, lse = query.new_empty(query.shape), query.new_empty(query.shape[:2])
        for span, count in _runs_of_equal_length(segments):
            inputs = (_batched(tensor[span], count) for tensor in (query, key, value))
            output[span], lse[span] = map(_unbatched, cpu_flash_attention(*inputs, is_causal=True, scale=scale))
        for descendants, prefix in _descendants_and_prefixes(segments):
            inputs = (_batched(tensor, 1) for tensor in (query[descendants], key[prefix], value[prefix]))
            part, part_lse = map(_unbatched, cpu_flash_attention(*inputs, scale=scale))
            output[descendants].lerp_(part, (part_lse - lse[descendants]).sigmoid_()[..., None])
            lse[descendants] = torch.logaddexp(part_lse, lse[descendants])
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.settings = segments, scale
        return output[None]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse = ctx.saved_tensors
        segments, scale = ctx.settings
        grad_query, grad_key, grad_value = (tensor.new_empty(tensor.shape) for tensor in (query, key, value))

        def gradients(rows: slice, columns: slice, count: int) -> Iterator[Tensor]:
            inputs = grad[0, rows], query[rows], key[columns], value[columns], output[rows], lse[rows]
            batched = (_batched(tensor, count) for tensor in inputs)
            return map(
                _unbatched,
                cpu_flash_attention_backward(*batched, dropout_p=0.0, is_causal=rows == columns, scale=scale),
            )

        for span, count in _runs_of_equal_length(segments):
            grad_query[span], grad_key[span], grad_value[span] = gradients(span, span, count)
        for descendants, prefix in _descendants_and_prefixes(segments):
            sums = grad_query[descendants], grad_key[prefix], grad_value[prefix]
            for so_far, part in zip(sums, gradients(descendants, prefix, 1), strict=True):
                so_far.add_(part)
        return *(tensor.transpose(0, 1)[None] for tensor in (grad_query, grad_key, grad_value)), None, None


def _batched(by_token: Tensor, count: int) -> Tensor:
    """(count x tokens, heads, ...) as (count, heads, tokens, ...)."""
    return by_token.unflatten(0, (count, -1)).transpose(1, 2)


def _unbatched(batched: Tensor) -> Tensor:
    return batched.transpose(1, 2).flatten(0, 1)


def _runs_of_equal_length(segments: Segments) -> Iterator[tuple[slice, int]]:
    """Yields the span and the number of neighbouring segments of equal length, which one call of the kernel can take.

    Responses that were cut off at the length limit make such runs.
    """
    for _, members in groupby(spans_of(segments), key=lambda span: span.stop - span.start):
        run = list(members)
        yield slice(run[0].start, run[-1].stop), len(run)


def _descendants_and_prefixes(segments: Segments) -> Iterator[tuple[slice, slice]]:
    """Returns, for each shared segment, such as a prompt, the span of all of its descendants, and its own span."""
    for span, end in zip(spans_of(segments), subtree_ends(segments), strict=True):
        if end > span.stop:
            yield slice(span.stop, end), span


class BlockAttention(torch.autograd.Function):
    """Attention by segment for bfloat16, in which the flash kernel's backward pass is slow.

    Inside, the query is (key heads, tokens, query heads for each key head, width), so that the query heads which share
    a key head make one product.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float) -> Tensor:
        """Each block is a call of the flash kernel. A query's blocks are mixed by their log-sum-exps."""
        query, key, value = _by_key_head(query[0].transpose(0, 1), key.shape[1]), key[0], value[0]
        output = torch.empty_like(query, dtype=torch.float32)
        lse = query.new_empty(query.shape[:3], dtype=torch.float32)
        for rows, columns in _blocks(segments):
            keys, values = key[:, None, columns], value[:, None, columns]
            if rows == columns:
                part, part_lse = cpu_flash_attention(
                    query[:, rows].transpose(1, 2), keys, values, is_causal=True, scale=scale
                )
                output[:, rows], lse[:, rows] = part.transpose(1, 2), part_lse.transpose(1, 2)
            else:
                part, part_lse = cpu_flash_attention(query[:, rows].flatten(1, 2)[:, None], keys, values, scale=scale)
                earlier, part_lse = lse[:, rows], part_lse.reshape(lse[:, rows].shape)
                share = (part_lse - earlier).sigmoid_()[..., None]
                output[:, rows].lerp_(part.reshape(output[:, rows].shape).float(), share)
                lse[:, rows] = torch.logaddexp(part_lse, earlier)
        output = _by_token(output, query.dtype)
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.settings = segments, scale
        return output[None]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Uses plain products, which in bfloat16 take a third of the time of the flash kernel's backward pass."""
        query, key, value, output, lse = ctx.saved_tensors
        segments, scale = ctx.settings
        heads, width = len(key), key.shape[-1]
        # As in FlashAttention: weights = exp(scores - lse), and grad_scores = weights * (grad @ value.T - delta).
        delta = _by_key_head((grad[0].float() * output).sum(-1), heads)
        query, key = _subtracting(query, key, lse / scale)
        grad, value = _subtracting(_by_key_head(grad[0], heads), value, delta)
        grad_query, grad_key, grad_value = (
            t.new_zeros(*t.shape[:-1], width, dtype=torch.float32) for t in (query, key, value)
        )
        visible = query.new_ones(BLOCK_TOKENS, BLOCK_TOKENS).tril().repeat_interleave(query.shape[2], dim=0)
        for rows, columns in _blocks(segments):
            queries, grads, keys = query[:, rows].flatten(1, 2), grad[:, rows].flatten(1, 2), key[:, columns]
            weights = torch.bmm(queries, keys.mT).mul_(scale)
            if rows == columns:  # a later key's score may be large enough to overflow
                weights.clamp_(max=1).exp_().mul_(visible[: queries.shape[1], : keys.shape[1]])
            else:
                weights.exp_()
            grad_scores = torch.bmm(grads, value[:, columns].mT).mul_(weights)
            grad_value[:, columns] += torch.bmm(weights.mT, grads)[..., :width]
            grad_key[:, columns] += torch.bmm(grad_scores.mT, queries)[..., :width]
            grad_query[:, rows].flatten(1, 2).add_(torch.bmm(grad_scores, keys)[..., :width])
        grad_query = _by_token(grad_query.mul_(scale), key.dtype).transpose(0, 1)
        return grad_query[None], grad_key.mul_(scale).to(key.dtype)[None], grad_value.to(key.dtype)[None], None, None


def _by_key_head(by_token: Tensor, key_heads: int) -> Tensor:
    return by_token.unflatten(1, (key_heads, -1)).transpose(0, 1).contiguous()


def _by_token(by_key_head: Tensor, dtype: torch.dtype) -> Tensor:
    return by_key_head.transpose(0, 1).to(dtype, memory_format=torch.contiguous_format).flatten(1, 2)


def _subtracting(left: Tensor, right: Tensor, amounts: Tensor) -> tuple[Tensor, Tensor]:
    """Adds columns to `left` and `right`, so that `left @ right.mT` has `amounts` subtracted from its rows.

    The subtraction then happens inside the product's float32 sum, before the result is rounded to bfloat16.
    """
    terms = []
    for _ in range(4):  # three bfloat16 terms hold all of a float32's bits, and the kernels take columns in pairs
        terms.append(amounts.to(left.dtype)[..., None])
        amounts = amounts - terms[-1][..., 0]
    return torch.cat([left, *terms], -1), torch.nn.functional.pad(right, (0, len(terms)), value=-1)


def _blocks(segments: Segments) -> Iterator[tuple[slice, slice]]:
    """Spans of queries, each with a span of keys that they see.

    A query's first pair has the same span on both sides, and only such a pair needs a causal mask.
    """
    for span in spans_of(segments):
        for rows in _spans(span.start, span.stop, BLOCK_TOKENS):
            yield rows, rows
            if rows.start > span.start:
                yield rows, slice(span.start, rows.start)
    for descendants, prefix in _descendants_and_prefixes(segments):
        yield from ((rows, prefix) for rows in _spans(descendants.start, descendants.stop, 2 * BLOCK_TOKENS))


def _spans(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]
