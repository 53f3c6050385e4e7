"""Tinker's built-in losses. Each gives a datum's loss at each token, from the learner's `logprobs` and its inputs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.errors import UserError, first_few

Inputs = Mapping[str, Tensor]  # the sampler's log-probabilities are among them, as "logprobs"


def cross_entropy(logprobs: Tensor, inputs: Inputs) -> Tensor:
    return -logprobs * inputs["weights"]


def importance_sampling(logprobs: Tensor, inputs: Inputs) -> Tensor:
    return -(logprobs - inputs["logprobs"]).exp() * inputs["advantages"]


def ppo(logprobs: Tensor, inputs: Inputs, clip_low_threshold: float, clip_high_threshold: float) -> Tensor:
    ratio = (logprobs - inputs["logprobs"]).exp()
    return _clipped(ratio, inputs["advantages"], clip_low_threshold, clip_high_threshold)


def cispo(logprobs: Tensor, inputs: Inputs, clip_low_threshold: float, clip_high_threshold: float) -> Tensor:
    ratio = (logprobs.detach() - inputs["logprobs"]).exp()
    return -ratio.clamp(clip_low_threshold, clip_high_threshold) * logprobs * inputs["advantages"]


def dro(logprobs: Tensor, inputs: Inputs, beta: float) -> Tensor:
    return -logprobs * inputs["advantages"] + beta / 2 * (logprobs - inputs["logprobs"]) ** 2


def gspo(logprobs: Tensor, inputs: Inputs, clip_low_threshold: float, clip_high_threshold: float) -> Tensor:
    """Every token's ratio has the value of the sequence's, and its own gradient."""
    of_sequence = (logprobs.detach() - inputs["logprobs"])[inputs["sequence_ratio_mask"] != 0].mean()
    ratio = (of_sequence + logprobs - logprobs.detach()).exp()
    return _clipped(ratio, inputs["advantages"], clip_low_threshold, clip_high_threshold)


def _clipped(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return -torch.minimum(ratio * advantages, ratio.clamp(low, high) * advantages)


class _Kind(NamedTuple):
    per_token: Callable[..., Tensor]
    inputs: tuple[str, ...]  # beside target_tokens
    defaults: Mapping[str, float | None] = {}  # None where we know of no default, so that the client must give a value


def _thresholds(low: float, high: float) -> dict[str, float | None]:
    return {"clip_low_threshold": low, "clip_high_threshold": high}


_RL_INPUTS = ("logprobs", "advantages")
LOSSES = {
    "cross_entropy": _Kind(cross_entropy, ("weights",)),
    "importance_sampling": _Kind(importance_sampling, _RL_INPUTS),
    "ppo": _Kind(ppo, _RL_INPUTS, _thresholds(0.8, 1.2)),
    "cispo": _Kind(cispo, _RL_INPUTS, _thresholds(0.0, 4.0)),
    "dro": _Kind(dro, _RL_INPUTS, {"beta": None}),
    "gspo": _Kind(gspo, (*_RL_INPUTS, "sequence_ratio_mask"), _thresholds(1 - 3e-4, 1 + 4e-4)),
}


@dataclass(frozen=True)
class Loss:
    name: str
    config: Mapping[str, float]

    def __call__(self, logprobs: Tensor, inputs: Inputs) -> Tensor:
        on_device = {name: values.to(logprobs.device) for name, values in inputs.items()}
        return LOSSES[self.name].per_token(logprobs, on_device, **self.config).sum()

    def has_gradient(self, inputs: Inputs) -> bool:
        """Whether a datum needs a backward pass. In RL, a group whose rewards are all equal does not."""
        return self.name == "dro" or bool(inputs["weights" if self.name == "cross_entropy" else "advantages"].any())


def loss_named(name: str, config: Mapping[str, float | str]) -> Loss:
    if name not in LOSSES:
        why = "has no published formula, so it is not served" if name == "stable_reinforce" else "is not served"
        raise UserError(f"The loss '{name:.40}' {why}. Set loss_fn to one of {', '.join(LOSSES)}.")
    defaults = LOSSES[name].defaults
    if unknown := sorted(config.keys() - defaults.keys()):
        takes = " and ".join(defaults) or "nothing"
        raise UserError(f"loss_fn_config has {first_few(unknown):.200}, but {name} takes {takes}.")
    settings = {}
    for key, value in {**defaults, **config}.items():
        if not isinstance(value, float) or math.isnan(value):
            raise UserError(f"The loss {name} needs a number for '{key}' in loss_fn_config.")
        settings[key] = value
    if settings.get("clip_low_threshold", 0) > settings.get("clip_high_threshold", 0):
        raise UserError("clip_low_threshold is above clip_high_threshold. They bound the ratio, as 0.8 and 1.2 do.")
    return Loss(name, settings)
