"""Which keys each training method uses. One that it does not use is refused, since it would do nothing in silence."""

from collections.abc import Collection

from rlhf.config.keys import leaf_keys, mark_of, values_of
from rlhf.config.marks import ALL_METHODS
from rlhf.config.presets import PRESETS, default_lr
from rlhf.config.schema import Config
from rlhf.errors import UserError

# Keys that mean much the same. Someone who sets one that the method does not use is pointed to the one that it does.
_ALIKE = (
    ("train.batch_size", "rollout.prompts"),
    ("algo.beta", "algo.kl_coef"),
    ("data.max_tokens", "rollout.max_tokens", "data.max_prompt_tokens"),
)
_INSTEAD = {"train.epochs": "data.epochs"}


def uses(method: str, key: str) -> bool:
    kind = method if method in ALL_METHODS.methods else "rl"
    return kind in mark_of(key, ALL_METHODS).methods


def counterpart(method: str, key: str) -> str | None:
    """The key itself if the method uses it, or else the one that serves in its place, if any."""
    candidates = [key, *(other for alike in _ALIKE if key in alike for other in alike), _INSTEAD.get(key, key)]
    return next((candidate for candidate in candidates if uses(method, candidate)), None)


def refuse_unused_keys(config: Config, typed: Collection[str] = ()) -> None:
    """A run's config.yaml lists every key, so one that is at its default passes, unless the user `typed` it."""
    method = config.algo.name
    defaults = values_of(Config()) | {f"algo.{key}": value for key, value in PRESETS[method].items()}
    changed = [key for key, value in values_of(config).items() if value != defaults[key]]
    for reward in config.reward:
        changed += [f"reward.{key}" for key in reward.model_dump(exclude_defaults=True)]
    for key in leaf_keys():
        if (key in changed or key in typed) and not uses(method, key):
            other = counterpart(method, key)
            advice = f"Did you mean '{other}'?" if other else "Remove it."
            raise UserError(f"{key} is not used by {method}. {advice}")


def refuse_other_keys(config: Config, command: str, used: Collection[str]) -> None:
    """For a command that uses only a few keys, which `used` names by themselves or by their sections."""
    defaults = values_of(Config())
    changed = [key for key, value in values_of(config).items() if value != defaults[key]]
    if config.train.lr == default_lr(config.algo.name, bool(config.model.adapter or config.model.lora.rank)):
        changed = [key for key in changed if key != "train.lr"]
    for key in changed + ["reward"] * bool(config.reward):
        if key not in used and key.partition(".")[0] not in used:
            raise UserError(f"{key} is not used by {command}. Remove it.")
