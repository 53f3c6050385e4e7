"""Which keys each training method uses. One that it does not use is refused, since it would do nothing in silence."""

from collections.abc import Collection

from rlhf.config.keys import leaf_keys, values_of
from rlhf.config.presets import ON_EXAMPLES, PRESETS
from rlhf.config.schema import Config
from rlhf.errors import UserError

# A name that ends in a dot stands for a whole section.
_FOR_EXAMPLES = ("train.batch_size", "data.max_tokens", "data.epochs")
_FOR_SAMPLES = (
    *("rollout.", "reward.", "env.", "critic.", "teacher.", "algo.", "reference.", "train.epochs", "train.minibatches"),
    *(
        "data.max_prompt_tokens",
        "data.chooser",
        "eval.samples",
        "eval.temperature",
        "eval.max_tokens",
        "eval.pass_reward",
    ),
)
_FOR_DPO = ("algo.beta", "algo.loss", "reference.path")
_FOR_ADVANTAGES = (
    *("critic.", "algo.advantage", "algo.loss", "algo.clip", "algo.dual_clip", "algo.refills", "algo.overlong"),
    *("algo.gamma", "algo.lam", "algo.value_", "algo.kl_", "reference.", "algo.correction", "env.turn_rewards"),
)
_NOT_FOR_REWARD_MODELS = ("model.float32_head", "model.train_vision", "model.processor_kwargs", "data.fetch_images")
# Keys that mean much the same. Someone who sets one that the method does not use is pointed to the one that it does.
_ALIKE = (
    ("train.batch_size", "rollout.prompts"),
    ("algo.beta", "algo.kl_coef"),
    ("data.max_tokens", "rollout.max_tokens", "data.max_prompt_tokens"),
)
_INSTEAD = {"train.epochs": "data.epochs", "data.epochs": "train.steps"}


def uses(method: str, key: str) -> bool:
    if key == "algo.name":
        return True
    if key in _FOR_DPO and method == "dpo":
        return True
    if method == "reward_model" and key in _NOT_FOR_REWARD_MODELS:
        return False
    if method in ON_EXAMPLES:
        return not key.startswith(_FOR_SAMPLES)
    if method == "distill" and key.startswith(_FOR_ADVANTAGES):
        return False
    return key not in (*_FOR_EXAMPLES, "algo.beta")


def counterpart(method: str, key: str) -> str | None:
    """The key itself if the method uses it, or else the one that serves in its place, if any."""
    candidates = [key, *(other for alike in _ALIKE if key in alike for other in alike), _INSTEAD.get(key, key)]
    return next((each for each in candidates if uses(method, each)), None)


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
