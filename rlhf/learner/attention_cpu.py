"""Attention by segment on CPU, as blocks of queries against runs of keys. No key is copied for a response."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from rlhf.learner.packing import Segments, spans_of
from rlhf.torch_compat import cpu_flash_attention, cpu_flash_attention_backward

BLOCK_TOKENS = 128


class FlashAttention(torch.autograd.Function):
    """For float32. Takes (1, heads, tokens, width), and gives (1, tokens, heads, width).

    Each segment attends to itself, then all of a prompt's responses to the prompt, and the two are mixed by their
    log-sum-exps. Given the mixed output and log-sum-exp, the kernel's backward pass is exact for each part.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float) -> Tensor:
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))  # (tokens, heads, width)
        output, totals = query.new_empty(query.shape), query.new_empty(query.shape[:2])
        for span, count in _runs_of_equal_length(segments):
            inputs = (_batched(tensor[span], count) for tensor in (query, key, value))
            output[span], totals[span] = map(_unbatched, cpu_flash_attention(*inputs, is_causal=True, scale=scale))
        for responses, prompt in _responses_and_prompts(segments):
            inputs = (_batched(tensor, 1) for tensor in (query[responses], key[prompt], value[prompt]))
            part, total = map(_unbatched, cpu_flash_attention(*inputs, scale=scale))
            output[responses].lerp_(part, (total - totals[responses]).sigmoid_()[..., None])
            totals[responses] = torch.logaddexp(total, totals[responses])
        ctx.save_for_backward(query, key, value, output, totals)
        ctx.settings = segments, scale
        return output[None]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, output, totals), (segments, scale) = ctx.saved_tensors, ctx.settings
        of_query, of_key, of_value = (tensor.new_empty(tensor.shape) for tensor in (query, key, value))

        def gradients(rows: slice, columns: slice, count: int) -> Iterator[Tensor]:
            inputs = grad[0, rows], query[rows], key[columns], value[columns], output[rows], totals[rows]
            batched = (_batched(tensor, count) for tensor in inputs)
            return map(
                _unbatched,
                cpu_flash_attention_backward(*batched, dropout_p=0.0, is_causal=rows == columns, scale=scale),
            )

        for span, count in _runs_of_equal_length(segments):
            of_query[span], of_key[span], of_value[span] = gradients(span, span, count)
        for responses, prompt in _responses_and_prompts(segments):
            sums = of_query[responses], of_key[prompt], of_value[prompt]
            for total, part in zip(sums, gradients(responses, prompt, 1), strict=True):
                total.add_(part)
        return *(tensor.transpose(0, 1)[None] for tensor in (of_query, of_key, of_value)), None, None


def _batched(by_token: Tensor, count: int) -> Tensor:
    """(count x tokens, heads, ...) as (count, heads, tokens, ...)."""
    return by_token.unflatten(0, (count, -1)).transpose(1, 2)


def _unbatched(batched: Tensor) -> Tensor:
    return batched.transpose(1, 2).flatten(0, 1)


def _runs_of_equal_length(segments: Segments) -> Iterator[tuple[slice, int]]:
    """Neighbours of one length, such as responses that were cut off, make one call. Yields their span and number."""
    for _, members in groupby(spans_of(segments), key=lambda span: span.stop - span.start):
        run = list(members)
        yield slice(run[0].start, run[-1].stop), len(run)


def _responses_and_prompts(segments: Segments) -> Iterator[tuple[slice, slice]]:
    spans = spans_of(segments)
    for prefix, members in groupby(zip(segments, spans, strict=True), key=lambda pair: pair[0].prefix):
        if prefix is not None:
            responses = [span for _, span in members]
            yield slice(responses[0].start, responses[-1].stop), spans[prefix]


class BlockAttention(torch.autograd.Function):
    """The same for bfloat16, in which the flash kernel's own backward pass is slow.

    Inside, a query is (key heads, tokens, heads for each, width), so that the heads of a key head make one product.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float) -> Tensor:
        """Each block is a call of the flash kernel. A query's blocks are mixed by their log-sum-exps."""
        query, key, value = _by_key_head(query[0].transpose(0, 1), key.shape[1]), key[0], value[0]
        output = torch.empty_like(query, dtype=torch.float32)
        totals = query.new_empty(query.shape[:3], dtype=torch.float32)
        for rows, columns in _blocks(segments):
            keys, values = key[:, None, columns], value[:, None, columns]
            if rows == columns:
                part, total = cpu_flash_attention(
                    query[:, rows].transpose(1, 2), keys, values, is_causal=True, scale=scale
                )
                output[:, rows], totals[:, rows] = part.transpose(1, 2), total.transpose(1, 2)
            else:
                part, total = cpu_flash_attention(query[:, rows].flatten(1, 2)[:, None], keys, values, scale=scale)
                earlier, total = totals[:, rows], total.reshape(totals[:, rows].shape)
                share = (total - earlier).sigmoid_()[..., None]
                output[:, rows].lerp_(part.reshape(output[:, rows].shape).float(), share)
                totals[:, rows] = torch.logaddexp(total, earlier)
        output = _by_token(output, query.dtype)
        ctx.save_for_backward(query, key, value, output, totals)
        ctx.settings = segments, scale
        return output[None]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """By plain products, which in bfloat16 take a third of the time of the flash kernel's own backward pass."""
        (query, key, value, output, totals), (segments, scale) = ctx.saved_tensors, ctx.settings
        heads, width = len(key), key.shape[-1]
        mean_effect = _by_key_head((grad[0].float() * output).sum(-1), heads)
        query, key = _subtracting(query, key, totals / scale)
        grad, value = _subtracting(_by_key_head(grad[0], heads), value, mean_effect)
        of_query, of_key, of_value = (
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
            of_scores = torch.bmm(grads, value[:, columns].mT).mul_(weights)
            of_value[:, columns] += torch.bmm(weights.mT, grads)[..., :width]
            of_key[:, columns] += torch.bmm(of_scores.mT, queries)[..., :width]
            of_query[:, rows].flatten(1, 2).add_(torch.bmm(of_scores, keys)[..., :width])
        of_query = _by_token(of_query.mul_(scale), key.dtype).transpose(0, 1)
        return of_query[None], of_key.mul_(scale).to(key.dtype)[None], of_value.to(key.dtype)[None], None, None


def _by_key_head(by_token: Tensor, key_heads: int) -> Tensor:
    return by_token.unflatten(1, (key_heads, -1)).transpose(0, 1).contiguous()


def _by_token(by_key_head: Tensor, dtype: torch.dtype) -> Tensor:
    return by_key_head.transpose(0, 1).to(dtype, memory_format=torch.contiguous_format).flatten(1, 2)


def _subtracting(left: Tensor, right: Tensor, amounts: Tensor) -> tuple[Tensor, Tensor]:
    """Widened so that `amounts` come off their product inside its float32 sum, before that is rounded to bfloat16."""
    terms = []
    for _ in range(4):  # three hold all of a float32's bits, and the kernels work in pairs
        terms.append(amounts.to(left.dtype)[..., None])
        amounts = amounts - terms[-1][..., 0]
    return torch.cat([left, *terms], -1), torch.nn.functional.pad(right, (0, len(terms)), value=-1)


def _blocks(segments: Segments) -> Iterator[tuple[slice, slice]]:
    """Queries and the keys that they see. A query's first block is its own, and the only one with a causal mask."""
    for span in spans_of(segments):
        for rows in _cut(span.start, span.stop, BLOCK_TOKENS):
            yield rows, rows
            if rows.start > span.start:
                yield rows, slice(span.start, rows.start)
    for responses, prompt in _responses_and_prompts(segments):
        yield from ((rows, prompt) for rows in _cut(responses.start, responses.stop, 2 * BLOCK_TOKENS))


def _cut(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]
