"""Losses for each token. The caller sums them and divides by one global count."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_LOG_RATIO = 20.0  # keeps exp finite
_MAX_DPPO_RATIO = 20.0  # as in its authors' code
_LEAST_TAIL = 1e-6  # of the probability outside the likeliest tokens, which may round to 0


class Clip(NamedTuple):
    low: float
    high: float
    dual: float | None = None
    temperatures: tuple[float, float] = (1.0, 1.05)  # of SAPO's gate, which is its soft clip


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


def sapo(logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: list[int], clip: Clip) -> tuple[Tensor, Tensor]:
    """SAPO (Gao et al. 2025): a sigmoid gate in place of the clip, which fades the gradient as the ratio leaves 1."""
    ratio, temperature = importance_weights(logprobs - old), torch.where(advantages > 0, *clip.temperatures)
    gate = 4 / temperature * torch.sigmoid(temperature * (ratio - 1))
    return -gate * advantages, torch.zeros_like(advantages, dtype=torch.bool)


def dppo(
    logprobs: Tensor, sampler: Tensor, advantages: Tensor, lengths: list[int], clip: Clip
) -> tuple[Tensor, Tensor]:
    """DPPO (Qi et al. 2026), with the binary total variation.

    The trust region lies around the sampler, and bounds the change in a token's probability, and not its ratio.
    """
    change = logprobs.detach().exp() - sampler.exp()
    is_masked = torch.where(advantages > 0, change > clip.high, change < -clip.low)
    ratio = importance_weights(logprobs.detach() - sampler, _MAX_DPPO_RATIO) * (logprobs - logprobs.detach()).exp()
    return -ratio * advantages * ~is_masked, is_masked


def centered_score(
    logprobs: Tensor, sampler: Tensor, top: Tensor, samplers_top: Tensor, weigh: Callable[[Tensor], Tensor]
) -> Tensor:
    """Score centering (Marek and Ryabinin 2026): the weighted log-probability, less its mean under the sampler.

    So a constant advantage has no gradient on average, however the sampler q differs from the policy p. The mean is
    exact over the sampler's likeliest tokens, whose log-probabilities under p and q are `top` and `samplers_top`. On
    the rest, q is taken to be p times rho. `weigh` gives the importance weight of a log-ratio.
    """
    p, q = top.detach().exp(), samplers_top.exp()
    rho = (1 - q.sum(1)).clamp(min=0) / (1 - p.sum(1)).clamp(min=_LEAST_TAIL)
    alpha = rho * weigh(-rho.log())
    residual = q * weigh(top.detach() - samplers_top) - alpha[:, None] * p
    return weigh(logprobs.detach() - sampler) * logprobs - (residual * top).sum(1)


POLICY_LOSSES: dict[str, PolicyLoss] = {
    "clip": token_clip,
    "sequence_clip": sequence_clip,
    "gspo": gspo,
    "cispo": cispo,
    "sapo": sapo,
    "dppo": dppo,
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
