"""The data sets of data.train and data.eval, each with the reward and the environment that apply to its rows."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import ValidationError

from rlhf.config.schema import JUDGE_KEYS, Config, EnvConfig, Positive, RewardConfig, Section, Strings
from rlhf.errors import UserError

SectionT = TypeVar("SectionT", bound=Section)
MAX_SETS = 256
_NAME = re.compile(r"\w[\w .+-]{0,63}")  # it becomes a part of the metrics' names
# These say how a reward or an environment is run, and not what it is. So they pass to a set that names another.
_HOW_A_REWARD_RUNS = ("timeout", "retries", "on_error", "isolate", "workers")
_WHAT_AN_ENVIRONMENT_IS = ("path", "agent", "tools", "mcp", "verifiers", "openenv", "kwargs")


class DataSetKeys(Section):
    """What a named set may say of itself."""

    path: Strings = ()
    weight: Positive | None = None
    reward: dict[str, Any] | list[dict[str, Any]] | None = None
    env: dict[str, Any] | None = None


@dataclass(frozen=True)
class DataSet:
    """One set of rows. A run whose data.train is not a mapping has one with no name for each source."""

    key: str  # where the config has it, such as data.train.math
    name: str
    paths: tuple[str, ...]  # empty where the environment brings the rows
    reward: tuple[RewardConfig, ...]
    env: EnvConfig
    weight: float | None = None
    has_own_reward: bool = False  # or else it has the top level's, or what `Trainer` was given in its place
    has_own_env: bool = False


class InvalidSet(Exception):
    """A set's keys did not validate. `load.py` words the message."""

    def __init__(self, key: str, error: ValidationError, section: type[Section]) -> None:
        super().__init__(key)
        self.key, self.error, self.section = key, error, section


def training_sets(config: Config) -> list[DataSet]:
    given, top = config.data.train, DataSet("data.train", "", (), config.reward, config.env)
    if isinstance(given, dict):
        return _named_sets("data.train", given, top, {})
    sources: list[tuple[str, ...]] = [(path,) for path in given]
    if config.env.brings_rows and not sources:
        sources.append(())
    return [DataSet("data.train", "", paths, config.reward, config.env) for paths in sources]


def held_out_sets(config: Config) -> list[DataSet]:
    """A held-out set takes what it leaves out from the training set of its name, or else from the top level."""
    given, top = config.data.eval, DataSet("data.eval", "", (), config.reward, config.env)
    if isinstance(given, dict):
        return _named_sets("data.eval", given, top, {dataset.name: dataset for dataset in training_sets(config)})
    return [DataSet("data.eval", "", given, config.reward, config.env)] if given else []


def all_sets(config: Config) -> list[DataSet]:
    return [*training_sets(config), *held_out_sets(config)]


def training_paths(config: Config) -> list[str]:
    return [path for dataset in training_sets(config) for path in dataset.paths]


def training_weights(config: Config) -> tuple[float, ...] | None:
    """The training sets' shares of a batch, or None if every row is drawn equally often."""
    if not isinstance(config.data.train, dict):
        return config.data.weights
    weights = [dataset.weight for dataset in training_sets(config)]
    if config.data.epochs and not any(weights):
        return None
    return tuple(weight or 1.0 for weight in weights)


def all_reward_configs(config: Config) -> list[RewardConfig]:
    """The top level's rewards, and then those that the sets have of their own, each list of them once."""
    lists = [config.reward]
    for dataset in all_sets(config):
        if dataset.reward not in lists:
            lists.append(dataset.reward)
    return [reward for rewards in lists for reward in rewards]


def judges_itself(config: Config) -> bool:
    return any(reward.judge == "self" for reward in all_reward_configs(config))


def holds_second_policy(config: Config) -> bool:
    """Whether a frozen copy of the starting model is held, as the reference or as the judge. LoRA needs none."""
    is_needed = (config.needs_reference and not config.reference.path) or judges_itself(config)
    return is_needed and not (config.model.lora.rank or config.model.adapter)


@contextmanager
def naming_the_set(key: str) -> Iterator[None]:
    """Puts a named set's key before the message of a mistake in the block."""
    try:
        yield
    except UserError as error:
        if key in ("data.train", "data.eval"):
            raise
        raise UserError(f"{key}: {error}") from None


def check_sets(config: Config) -> None:
    """Raises `UserError` or `InvalidSet` for a mistake in the named sets."""
    if isinstance(config.data.train, dict) and config.data.weights:
        raise UserError("data.weights is for a list of sources. Give each named set of data.train its own weight.")
    for dataset in held_out_sets(config):
        if dataset.weight:
            raise UserError(f"{dataset.key}.weight is not used, since a held-out set is evaluated whole. Remove it.")
    for dataset in all_sets(config):
        if config.trains_on_examples and (dataset.has_own_reward or dataset.has_own_env):
            raise UserError(f"{dataset.key} has a reward or an env, which {config.algo.name} does not use. Remove it.")


def _named_sets(key: str, given: Mapping[str, Any], top: DataSet, parents: Mapping[str, DataSet]) -> list[DataSet]:
    if len(given) > MAX_SETS:
        raise UserError(f"{key} has {len(given)} sets, over the limit of {MAX_SETS}.")
    for name in given:
        if key == "data.train" and (name in DataSetKeys.model_fields or not _NAME.fullmatch(name)):
            raise UserError(
                f"{key} is a mapping from the sets' names, and {name!r:.70} cannot be one. "
                f"Write a set as {key}.NAME.path, with a name of up to 64 letters, digits and hyphens."
            )
    return [_named_set(f"{key}.{name}", name, value, parents.get(name, top)) for name, value in given.items()]


def _named_set(key: str, name: str, value: object, parent: DataSet) -> DataSet:
    keys: dict[str, Any] = value if isinstance(value, dict) else {"path": value}
    if isinstance(keys.get("reward"), str):
        keys = keys | {"reward": {"fn": keys["reward"]}}
    own = _validated(DataSetKeys, key, keys)
    paths = keys["path"] if isinstance(keys.get("path"), tuple) else own.path  # validating drops `Trainer`'s rows
    reward, env = parent.reward, parent.env
    has_reward, has_env = "reward" in own.model_fields_set, "env" in own.model_fields_set
    if has_reward:
        reward = tuple(_validated(RewardConfig, f"{key}.reward", keys) for keys in _reward_keys(own.reward, reward))
    if has_env:
        env = _validated(EnvConfig, f"{key}.env", _env_keys(own.env, env))
    has_reward, has_env = has_reward or parent.has_own_reward, has_env or parent.has_own_env
    return DataSet(key, name, paths, reward, env, own.weight, has_reward, has_env)


def _reward_keys(own: dict[str, Any] | list[dict[str, Any]] | None, parents: tuple[RewardConfig, ...]) -> list[Any]:
    """The keys of each of a set's rewards, over those that it takes from the level above."""
    if isinstance(own, dict) and not _names_a_source(own):  # it only adjusts the rewards above
        return [parent.keys_not_at_default() | own for parent in parents] or [own]
    above = parents[0].keys_not_at_default() if len(parents) == 1 else {}
    if _names_a_source(above):
        above = {name: value for name, value in above.items() if name in _HOW_A_REWARD_RUNS}
    for_others = {name: value for name, value in above.items() if name not in JUDGE_KEYS}
    listed = [own] if isinstance(own, dict) else own or []
    return [(above if keys.get("judge") else for_others) | keys for keys in listed]


def _names_a_source(keys: Mapping[str, object]) -> bool:
    return any(keys.get(name) for name in ("fn", "model", "url", "judge"))


def _env_keys(own: dict[str, Any] | None, parent: EnvConfig) -> dict[str, Any]:
    above = parent.model_dump(exclude_defaults=True)
    if own is None or any(name in own for name in _WHAT_AN_ENVIRONMENT_IS if name != "kwargs"):
        above = {name: value for name, value in above.items() if name not in _WHAT_AN_ENVIRONMENT_IS}
    return above | (own or {})


def _validated(section: type[SectionT], key: str, values: object) -> SectionT:
    try:
        return section.model_validate(values)
    except ValidationError as error:
        raise InvalidSet(key, error, section) from None
