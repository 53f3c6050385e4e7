"""From hidden states to log-probabilities and values."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

CHUNK_LOGITS = {"cpu": 1 << 26, "cuda": 1 << 27}


def token_statistics(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """In float32: the targets' log-probabilities and the entropy at `temperature`, then the former at 1."""
    logits = logits.float()
    logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    chosen = logprobs.gather(1, targets[:, None])[:, 0]
    with torch.no_grad():
        entropy = -logprobs.exp().mul_(logprobs).sum(-1)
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
            logits = _logits(hidden[rows], weight, bias, scale, cap)
            parts.append(token_statistics(logits, targets[rows], temperature))
        logprobs, entropy, raw = map(torch.cat, zip(*parts, strict=True))
        ctx.save_for_backward(hidden, weight, bias, targets, logits)  # the last chunk need not be computed again
        ctx.settings = temperature, scale, cap
        ctx.mark_non_differentiable(entropy, raw)
        return logprobs, entropy, raw

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, last_logits = ctx.saved_tensors
        temperature, scale, cap = ctx.settings
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for rows in _chunks(hidden, weight):
            logits = last_logits if rows.stop >= len(hidden) else _logits(hidden[rows], weight, bias, scale, cap)
            # d log p(target) / d logits = (one_hot(target) - p) / temperature
            grad_logits = (logits if temperature == 1 else logits / temperature).softmax(-1)
            grad_logits[torch.arange(len(logits), device=logits.device), targets[rows]] -= 1
            grad_logits *= grad[rows, None] * (-scale / temperature)
            if cap:
                grad_logits *= 1 - (logits / cap) ** 2
            grad_logits = grad_logits.to(weight.dtype)
            grad_hidden[rows] = grad_logits @ weight
            if grad_weight is not None:
                grad_weight.addmm_(grad_logits.T, hidden[rows])
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
        return grad_hidden, grad_weight, grad_bias, None, None, None, None


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    size = max(CHUNK_LOGITS[hidden.device.type] // len(weight), 1)
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float, cap: float | None) -> Tensor:
    logits = linear(hidden, weight, bias).float()
    if scale != 1:
        logits *= scale
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits


class ValueHead(nn.Module):
    """Starts at zero, and answers in float32 whatever the trunk's precision."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(1, width)), nn.Parameter(torch.zeros(1))

    def forward(self, hidden: Tensor) -> Tensor:
        return (hidden.float() @ self.weight.float().T + self.bias.float())[:, 0]
