"""Losses for each token. The caller sums them and divides by one global count."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_LOG_RATIO = 20.0  # keeps exp finite


class Clip(NamedTuple):
    low: float
    high: float
    dual: float | None = None


# From the log-probabilities, the old ones, the advantages and each sample's length: the loss, and where it was clipped.
PolicyLoss = Callable[[Tensor, Tensor, Tensor, list[int], Clip], tuple[Tensor, Tensor]]


def _surrogate(log_ratio: Tensor, advantages: Tensor, clip: Clip) -> tuple[Tensor, Tensor]:
    ratio = log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip.low, 1 + clip.high)
    loss = torch.maximum(unclipped, clipped)
    if clip.dual is not None:
        loss = torch.where(advantages < 0, torch.minimum(loss, -advantages * clip.dual), loss)
    return loss, clipped > unclipped


def token_clip(
    logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: list[int], clip: Clip
) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate."""
    return _surrogate(logprobs - old, advantages, clip)


def sequence_clip(
    logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: list[int], clip: Clip
) -> tuple[Tensor, Tensor]:
    """RLOO: the whole response is one action."""
    return _surrogate(_sequence_log_ratio(logprobs, old, lengths), advantages, clip)


def gspo(logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: list[int], clip: Clip) -> tuple[Tensor, Tensor]:
    """The ratio is the geometric mean over the response."""
    counts = sequence_sums(torch.ones_like(old), lengths)
    return _surrogate(_sequence_log_ratio(logprobs, old, lengths) / counts, advantages, clip)


def _sequence_log_ratio(logprobs: Tensor, old: Tensor, lengths: list[int]) -> Tensor:
    """The response's, at each of its tokens, with the gradient of that token alone (GSPO-token).

    So a token's own advantage and weight reach that token. Where they are all equal, the sum's gradient is the same.
    """
    counts = sequence_sums(torch.ones_like(old), lengths)
    return sequence_sums(logprobs.detach() - old, lengths) + counts * (logprobs - logprobs.detach())


def cispo(logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: list[int], clip: Clip) -> tuple[Tensor, Tensor]:
    """The ratio is a capped weight with no gradient, so that no token is dropped."""
    ratio = importance_weights(logprobs.detach() - old)
    return -ratio.clamp(max=1 + clip.high) * advantages * logprobs, ratio > 1 + clip.high


POLICY_LOSSES: dict[str, PolicyLoss] = {
    "clip": token_clip,
    "sequence_clip": sequence_clip,
    "gspo": gspo,
    "cispo": cispo,
}


def sequence_sums(values: Tensor, lengths: list[int]) -> Tensor:
    """Each sample's sum, at each of its tokens."""
    return torch.cat([part.sum().expand(len(part)) for part in values.split(lengths)])


def importance_weights(log_ratio: Tensor, cap: float | None = None, mask: bool = False) -> Tensor:
    """The trainer's probability over the sampler's. One over `cap` becomes the cap, or with `mask` becomes 0."""
    ratio = log_ratio.clamp(max=_MAX_LOG_RATIO).exp()
    if cap is None:
        return ratio
    return ratio.masked_fill(ratio > cap, 0.0 if mask else cap)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    loss = (values - returns) ** 2
    if clip is not None:
        loss = torch.maximum(loss, (old_values + (values - old_values).clamp(-clip, clip) - returns) ** 2)
    return 0.5 * loss


def k3(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """An unbiased, non-negative estimate of KL(policy || other) from the policy's samples."""
    log_ratio = (other_logprobs - logprobs).clamp(max=_MAX_LOG_RATIO)
    return torch.expm1(log_ratio) - log_ratio


KL_ESTIMATORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "k1": lambda logprobs, other: logprobs - other,
    "k2": lambda logprobs, other: (logprobs - other) ** 2 / 2,
    "k3": k3,
}
