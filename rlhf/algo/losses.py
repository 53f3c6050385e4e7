"""Losses for each token. The caller sums them and divides by one global count."""

import torch
from torch import Tensor

_MAX_LOG_RATIO = 20.0  # keeps exp finite


def policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float, dual_clip: float | None
) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate, and where the clip was active."""
    ratio = (logprobs - old_logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip, 1 + clip)
    loss = torch.maximum(unclipped, clipped)
    if dual_clip is not None:
        loss = torch.where(advantages < 0, torch.minimum(loss, -advantages * dual_clip), loss)
    return loss, clipped > unclipped


def importance_weights(mismatch: Tensor, cap: float | None = None) -> Tensor:
    """The trainer's probability over the engine's, from the difference of their logarithms."""
    return mismatch.clamp(max=_MAX_LOG_RATIO).exp().clamp(max=cap or torch.inf)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    loss = (values - returns) ** 2
    if clip is not None:
        loss = torch.maximum(loss, (old_values + (values - old_values).clamp(-clip, clip) - returns) ** 2)
    return 0.5 * loss


def k3(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """An unbiased, non-negative estimate of KL(policy || other) from the policy's samples."""
    log_ratio = (other_logprobs - logprobs).clamp(max=_MAX_LOG_RATIO)
    return torch.expm1(log_ratio) - log_ratio
