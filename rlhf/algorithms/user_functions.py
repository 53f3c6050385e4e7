"""The user's own advantage and loss functions, which ask for what they need by the names of their arguments."""

import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rlhf.algorithms import advantages, losses
from rlhf.config.presets import DPO_LOSSES, names_user_code
from rlhf.config.schema import Config
from rlhf.errors import UserError, nearest
from rlhf.sandbox.loading import import_named, where
from rlhf.types import has_zero_variance
from rlhf.utils.console import warn

OF_THE_MODELS = ("old_logprobs", "sampler_logprobs", "reference_logprobs", "teacher_logprobs", "entropy")
_OF_THE_SAMPLE = ("token_ids", "text", "rewards_by_name", "row")
ADVANTAGE_ARGUMENTS = ("rewards", *OF_THE_MODELS, *_OF_THE_SAMPLE)
LOSS_ARGUMENTS = ("logprobs", "old_logprobs", "advantages", *OF_THE_MODELS[1:], "reward", *_OF_THE_SAMPLE)
DPO_ARGUMENTS = (
    *("chosen_logprobs", "rejected_logprobs", "reference_chosen_logprobs", "reference_rejected_logprobs"),
    *("chosen_entropy", "rejected_entropy", "beta", "row"),
)


class UserFunction:
    """A function that a key names. `asks` lists the arguments that it is given, out of those that are `offered`.

    One that takes exactly the `usual` arguments may call them what it likes, and gets them by position.
    """

    def __init__(
        self, key: str, spec: str, built_in: Sequence[str], offered: Sequence[str], usual: Sequence[str] = ()
    ) -> None:
        self._key, self._function = key, import_named(key, spec, built_in)
        parameters = _parameters_of(self._function, usual)
        required = [name for name, has_default in parameters.items() if not has_default]
        self.asks = [name for name in parameters if name in offered]
        self._by_position: Sequence[str] = ()
        if unknown := [name for name in required if name not in offered]:
            closest = [difflib.get_close_matches(name, offered, n=1) for name in required]
            if len(required) != len(usual) or any(found not in ([], [name]) for found, name in zip(closest, usual)):  # noqa: B905
                raise UserError(
                    f"{key}: '{spec}' has the argument '{unknown[0]}', which is not one that it can be given."
                    f"{nearest(unknown[0], offered)} They are {', '.join(offered)}."
                )
            warn(f"{key} has no argument '{unknown[0]}' to give, so it passes {', '.join(usual)} by position.")
            self.asks, self._by_position = list(dict.fromkeys([*usual, *self.asks])), usual

    def call(self, values: Mapping[str, object]) -> Any:
        by_name = {name: values[name] for name in self.asks if name not in self._by_position}
        try:
            return self._function(*(values[name] for name in self._by_position), **by_name)
        except Exception as error:
            raise UserError(f"{self._key} raised {where(error)}") from None


def _parameters_of(function: Callable[..., object], usual: Sequence[str]) -> dict[str, bool]:
    """Whether each of the function's named parameters has a default."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # it is compiled
        return {f"argument {number + 1}": False for number in range(len(usual))}
    named = [parameter for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]
    return {parameter.name: parameter.default is not parameter.empty for parameter in named}


class UserAdvantage(UserFunction):
    """From the scored samples of one group to a number for each, or to a tensor over each one's actions."""

    def __init__(self, spec: str) -> None:
        built_in = ["gae", "returns", *advantages.OF_GROUPS]
        super().__init__("algo.advantage", spec, built_in, ADVANTAGE_ARGUMENTS, usual=["rewards"])

    def __call__(self, rewards: Sequence[float | None], known: Sequence[Mapping[str, Any]] = ()) -> list[Any]:
        """`known` is what else is known of each sample. An unscored sample gets 0."""
        scored = [number for number, reward in enumerate(rewards) if reward is not None]
        found: dict[int, object] = {}
        try:
            if scored:
                values = self._checked([rewards[n] for n in scored], [known[n] for n in scored] if known else [])
                found = dict(zip(scored, values, strict=True))
        except _NotFinite:
            if not has_zero_variance(rewards):  # or else it has divided by a spread of 0
                raise
        return [found.get(number, 0.0) for number in range(len(rewards))]

    def _checked(self, rewards: list[float | None], known: Sequence[Mapping[str, Any]]) -> list[float | Tensor]:
        arguments: dict[str, object] = {"rewards": torch.tensor(rewards, dtype=torch.float64)}
        if known:
            arguments |= {name: [sample[name] for sample in known] for name in self.asks if name != "rewards"}
            arguments["row"] = known[0]["row"]
            by_name = advantages.rewards_by_name([sample["rewards_by_name"] for sample in known])
            arguments["rewards_by_name"] = {
                name: torch.tensor([torch.nan if value is None else value for value in values], dtype=torch.float64)
                for name, values in by_name.items()
            }
        result = self.call(arguments)
        try:
            values = [torch.as_tensor(value, dtype=torch.float64) for value in result]
        except (TypeError, ValueError, RuntimeError):
            values = []
        shapes = [[(), sample["token_ids"].shape] for sample in known] or [[()]] * len(rewards)
        message = f"algo.advantage gave {result!r:.200} for the rewards {rewards}, not a finite number for each."
        if len(values) != len(rewards) or any(value.shape not in fit for value, fit in zip(values, shapes)):  # noqa: B905
            raise UserError(f"{message} With token_ids as an argument, it may give a tensor of that shape for each.")
        if not all(value.isfinite().all() for value in values):
            raise _NotFinite(message)
        return [value.float() if value.ndim else value.item() for value in values]


class _NotFinite(UserError):
    pass


class UserLoss(UserFunction):
    """From one sample to a loss for each of its actions."""

    def __init__(self, spec: str) -> None:
        built_in = [*losses.POLICY_LOSSES, "score_centering"]
        super().__init__("algo.loss", spec, built_in, LOSS_ARGUMENTS, usual=LOSS_ARGUMENTS[:3])

    @property
    def needs_an_advantage(self) -> bool:
        """Whether it has nothing else to learn from, so that a sample with no advantage need not be run."""
        return "advantages" in self.asks and set(self.asks) <= set(LOSS_ARGUMENTS[:3])

    def __call__(self, known: Mapping[str, Any]) -> Tensor:
        loss = self.call(known)
        if not isinstance(loss, Tensor) or loss.shape != known["logprobs"].shape:
            got = f"has the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"is a {type(loss).__name__}"
            raise UserError(f"algo.loss must return a tensor with a loss for each token, but its result {got}.")
        if known["logprobs"].requires_grad and not loss.requires_grad:
            raise UserError("algo.loss must return a tensor that depends on logprobs, but its result has no gradient.")
        return loss


class UserPairLoss(UserFunction):
    """From one preference pair to its loss."""

    def __init__(self, spec: str) -> None:
        super().__init__("algo.loss", spec, DPO_LOSSES, DPO_ARGUMENTS)

    def __call__(self, known: Mapping[str, Any]) -> Tensor:
        loss = self.call(known)
        is_cut_off = isinstance(loss, Tensor) and known["chosen_logprobs"].requires_grad and not loss.requires_grad
        if not isinstance(loss, Tensor) or loss.numel() != 1 or is_cut_off:
            raise UserError("algo.loss must return a tensor of one number for a pair, which depends on its logprobs.")
        return loss.reshape(())


def group_advantage(name: str) -> advantages.GroupAdvantage:
    return advantages.OF_GROUPS.get(name) or UserAdvantage(name)


def policy_loss(name: str) -> losses.PolicyLoss | UserLoss | None:
    """None for score centering, which `ppo_loss.py` calls with other arguments."""
    return None if name == "score_centering" else losses.POLICY_LOSSES.get(name) or UserLoss(name)


def with_arguments_asked(config: Config) -> Config:
    """Returns the config with a note of what the user's functions ask for, since that decides which models load."""
    algo, asked = config.algo, set[str]()
    if names_user_code(algo.advantage):
        asked.update(UserAdvantage(algo.advantage).asks)
    if names_user_code(algo.loss):
        asked.update((UserPairLoss if algo.name == "dpo" else UserLoss)(algo.loss).asks)
    config = config.with_asked(asked)
    if "teacher_logprobs" in asked and not config.has_teacher:
        raise UserError("Your function asks for teacher_logprobs, so set teacher.path or teacher.hint.")
    if config.has_teacher and not (algo.distill_coef or "teacher_logprobs" in asked):
        raise UserError("The teacher is unused. Set algo.distill_coef, or have your function ask for teacher_logprobs.")
    if config.reference.path and not config.needs_reference and algo.name != "distill":
        raise UserError(f"reference.path is unused, since algo.loss={algo.loss} takes no reference. Remove it.")
    return config
