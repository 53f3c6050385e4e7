"""From hidden states to log-probabilities and values."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

CHUNK_LOGITS = {"cpu": 1 << 26, "cuda": 1 << 27}
BLOCK_LOGITS = {"cpu": 1 << 19, "cuda": 1 << 25}  # for the passes over them; on CPU, what stays in the cache


def token_statistics(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """In float32: the targets' log-probabilities and the entropy at `temperature`, then the former at 1."""
    logits = logits.float()
    logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    chosen = logprobs.gather(1, targets[:, None])[:, 0]
    p = logprobs.exp()
    entropy = -(torch.einsum("tv,tv->t", p, logprobs) if logprobs.requires_grad else p.mul_(logprobs).sum(-1))
    with torch.no_grad():
        raw = chosen.clone() if temperature == 1 else logits.gather(1, targets[:, None])[:, 0] - logits.logsumexp(-1)
    return chosen, entropy, raw


class ChunkedHead(nn.Module):
    """`token_statistics` of the model's own head, a chunk of the logits at a time.

    It shares the head's parameters as a module of its own, so that ZeRO-3 gathers them once for all chunks.
    """

    def __init__(self, head: nn.Linear, config: Any) -> None:
        super().__init__()
        self.weight, self.bias = head.weight, head.bias
        self.scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        self.cap = getattr(config, "final_logit_softcapping", None)

    def forward(self, hidden: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
        return _Chunked.apply(hidden, self.weight, self.bias, targets, temperature, self.scale, self.cap)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        scale: float,
        cap: float | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        parts = []
        for rows in _chunks(hidden, weight):
            logits = linear(hidden[rows], weight, bias)
            for block in _blocks(logits):
                parts.append(token_statistics(_finished(logits[block], scale, cap), targets[rows][block], temperature))
        logprobs, entropy, raw = map(torch.cat, zip(*parts, strict=True))
        ctx.save_for_backward(hidden, weight, bias, targets, entropy, logits)  # the last chunk's, to save a product
        ctx.settings = temperature, scale, cap
        ctx.mark_non_differentiable(raw)
        ctx.set_materialize_grads(False)
        return logprobs, entropy, raw

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_entropy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, entropy, last_logits = ctx.saved_tensors
        grad = torch.zeros_like(entropy) if grad is None else grad
        temperature, scale, cap = ctx.settings
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for rows in _chunks(hidden, weight):
            logits = last_logits if rows.stop >= len(hidden) else linear(hidden[rows], weight, bias)
            for block in _blocks(logits):  # each is overwritten by its gradient
                own = [None if t is None else t[rows][block, None] for t in (targets, entropy, grad, grad_entropy)]
                logits[block] = _gradient(_finished(logits[block], scale, cap), temperature, scale, cap, *own)
            grad_hidden[rows] = logits @ weight
            if grad_weight is not None:
                grad_weight.addmm_(logits.T, hidden[rows])
            if grad_bias is not None:
                grad_bias += logits.sum(0)
        return grad_hidden, grad_weight, grad_bias, None, None, None, None


def _gradient(logits: Tensor, temperature: float, scale: float, cap: float | None, *columns: Any) -> Tensor:
    """Of the logits before their scale and cap. `columns` have one entry for each row."""
    targets, entropy, of_logprob, of_entropy = columns
    p, factor = (logits if temperature == 1 else logits / temperature).softmax(-1), scale / temperature
    # d entropy / d logits = -p (log p + entropy), and d log p(target) / d logits = one_hot(target) - p
    second = None if of_entropy is None else torch.xlogy(p, p).addcmul_(p, entropy).mul_(-factor * of_entropy)
    gradient = p.mul_(-factor * of_logprob).scatter_add_(1, targets, factor * of_logprob)
    if second is not None:
        gradient += second
    return gradient.mul_(1 - (logits / cap) ** 2) if cap else gradient


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    size = max(CHUNK_LOGITS[hidden.device.type] // len(weight), 1)
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _blocks(logits: Tensor) -> list[slice]:
    size = max(BLOCK_LOGITS[logits.device.type] // logits.shape[1], 1)
    return [slice(start, start + size) for start in range(0, len(logits), size)]


def _finished(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    logits = logits.float() if scale == 1 else logits.float() * scale
    return (logits / cap).tanh_().mul_(cap) if cap else logits


class ValueHead(nn.Module):
    """Starts at zero, and answers in float32 whatever the trunk's precision."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(1, width)), nn.Parameter(torch.zeros(1))

    def forward(self, hidden: Tensor) -> Tensor:
        return (hidden.float() @ self.weight.float().T + self.bias.float())[:, 0]
