"""algo.advantage and algo.loss by name: a built-in one, or the user's function with its results checked."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlhf.algorithms import advantages, losses
from rlhf.algorithms.advantages import GroupAdvantage
from rlhf.errors import UserError
from rlhf.sandbox.loading import import_named, where
from rlhf.types import has_zero_variance


def group_advantage(name: str) -> GroupAdvantage:
    if name in advantages.OF_GROUPS:
        return advantages.OF_GROUPS[name]
    function = import_named("algo.advantage", name, ["gae", "returns", *advantages.OF_GROUPS])

    def checked(scored: list[float]) -> list[float]:
        try:
            values = torch.as_tensor(function(torch.tensor(scored, dtype=torch.float64)))
        except Exception as error:
            raise UserError(f"algo.advantage, on the rewards {scored}, raised {where(error)}") from None
        if values.shape != (len(scored),) or not values.isfinite().all():
            raise UserError(
                f"algo.advantage gave {values.tolist()} for the rewards {scored}, not a finite number for each."
            )
        return values.tolist()

    def of_group(rewards: Sequence[float | None]) -> list[float]:
        scored = [reward for reward in rewards if reward is not None]
        try:
            values = iter(checked(scored) if scored else ())
        except UserError:
            if not has_zero_variance(rewards):
                raise
            return [0.0] * len(rewards)  # as where it divides by a spread of 0
        return [0.0 if reward is None else next(values) for reward in rewards]

    return of_group


def policy_loss(name: str) -> losses.PolicyLoss:
    if name in losses.POLICY_LOSSES:
        return losses.POLICY_LOSSES[name]
    function = import_named("algo.loss", name, list(losses.POLICY_LOSSES))

    def checked(
        logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: list[int], _: losses.Clip
    ) -> tuple[Tensor, Tensor]:
        parts = []
        for arguments in zip(*(tensor.split(lengths) for tensor in (logprobs, old, advantages)), strict=True):
            try:
                loss = function(*arguments)
            except Exception as error:
                raise UserError(f"algo.loss raised {where(error)}") from None
            if not isinstance(loss, Tensor) or loss.shape != arguments[0].shape or not loss.requires_grad:
                raise UserError("algo.loss must return a tensor with a loss for each token, which depends on logprobs.")
            parts.append(loss)
        return torch.cat(parts), torch.zeros_like(logprobs)

    return checked
