"""Loading a validated config from YAML files and key=value words."""

import copy
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar, get_origin

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from rlhf.config.datasets import InvalidSet, check_sets
from rlhf.config.hints import hint, is_known_elsewhere
from rlhf.config.keys import leaf_keys, types_in
from rlhf.config.methods import refuse_unused_keys
from rlhf.config.presets import PRESETS, WITHOUT_GROUPS, default_lr
from rlhf.config.schema import MAY_HOLD_SECRETS, Config, Section
from rlhf.config.secrets import remember_secrets, variables_in
from rlhf.errors import UserError, first_line, nearest, nearest_path, one_line
from rlhf.utils.redact import HIDDEN

Source = str | os.PathLike[str] | Mapping[str, object]
SectionT = TypeVar("SectionT", bound=Section)
KeyT = TypeVar("KeyT")  # a key in YAML need not be a string

MAX_FILE_BYTES = 1 << 20
_MOST_UNKNOWN_KEYS = 10  # in one message


def load_config(sources: Source | Sequence[Source] | None = None, overrides: Sequence[str] = ()) -> Config:
    """Merge YAML files or mappings, later ones winning, then `key=value` overrides. Raises UserError."""
    if isinstance(sources, str | os.PathLike | Mapping):
        sources = [sources]
    if isinstance(overrides, str):
        overrides = [overrides]
    merged = OmegaConf.create()
    try:
        for source in sources or []:
            _merge(merged, OmegaConf.create(dict(source)) if isinstance(source, Mapping) else _read(Path(source)))
        for override in overrides:
            _override(merged, *_parse_override(override))
        values = OmegaConf.to_container(merged, resolve=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key or 'config'}: {first_line(error)}") from None
    assert isinstance(values, dict)
    variables = variables_in(OmegaConf.to_container(merged))
    remember_secrets(values, variables)
    if key := _first_hidden_key(values):
        raise UserError(f"{key} holds a secret, which was left out of this file. Give it again, as {key}=VALUE.")
    config = validate(Config, _with_dependent_defaults(copy.deepcopy(values)))
    try:
        check_sets(config)
    except InvalidSet as invalid:
        raise UserError(f"{invalid.key}: {_explain_set(invalid)}") from None
    if not config.data.input:  # a batch job may be given the config of any run
        named = [key for key in leaf_keys() if _value_at(values, key) is not None]
        is_a_runs_config = len(named) > len(leaf_keys()) / 2  # which lists every key, used or not
        refuse_unused_keys(
            config, [_parse_override(override)[0] for override in overrides] if is_a_runs_config else named
        )
    config.given.update(f"train.{key}" for key in values.get("train") or ())
    config.variables.update(variables)
    return config


def check_is_a_config(config: object, taker: str) -> None:
    if not isinstance(config, Config):
        raise UserError(f"{taker} takes what load_config returns, not a {type(config).__name__}.")


def _value_at(values: object, dotted_key: str) -> object:
    """Returns a key's value, or None if it is not given."""
    for part in dotted_key.split("."):
        values = values.get(part) if isinstance(values, dict) else None
    return values


def _first_hidden_key(value: object, key: str = "") -> str | None:
    """The first key that holds the placeholder which a run's config.yaml has in place of a secret."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for name, inner in items:
            if found := _first_hidden_key(inner, f"{key}.{name}".lstrip(".")):
                return found
        return None
    may_hold_secrets = any(part in MAY_HOLD_SECRETS for part in key.split("."))
    if may_hold_secrets and isinstance(value, str) and HIDDEN in value:
        return key
    return None


def validate(section: type[SectionT], values: object) -> SectionT:
    """Builds a section from a mapping of its keys. Raises UserError, which names each key at fault."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        algo = values.get("algo") if isinstance(values, dict) else None
        method = str(algo.get("name")) if isinstance(algo, dict) else "ppo"
        raise UserError(_explain(error, list(leaf_keys(section)), method)) from None


def _read(path: Path) -> DictConfig:
    if not path.is_file():
        raise UserError(f"Config file '{path}' does not exist.{nearest_path(path)} Settings are written key=value.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(
            f"Config file '{path}' is over the limit of {MAX_FILE_BYTES} bytes. "
            "If it is a data file, give it as data.train=FILE or data.input=FILE."
        )
    try:
        config = OmegaConf.load(path)
    except (yaml.YAMLError, UnicodeError, RecursionError, OSError) as error:
        raise UserError(f"Config file '{path}' is not valid YAML in UTF-8: {one_line(error)}") from None
    if not isinstance(config, DictConfig):
        raise UserError(f"Config file '{path}' must hold a mapping of keys, not a list.")
    return config


def _merge(merged: DictConfig, later: DictConfig) -> None:
    _drop_what_cannot_merge(merged, later)
    merged.merge_with(later)


def _drop_what_cannot_merge(merged: DictConfig, later: DictConfig) -> None:
    """A list and a mapping, as of rewards or of data sets, cannot be merged, so the later one wins."""
    earlier = dict(merged.items_ex(resolve=False))
    for key, value in later.items_ex(resolve=False):
        if isinstance(value, DictConfig) and isinstance(inner := earlier.get(key), DictConfig):
            _drop_what_cannot_merge(inner, value)
        elif key in earlier and OmegaConf.is_config(value) and type(value) is not type(earlier[key]):
            del merged[key]


def _override(merged: DictConfig, key: str, value: object) -> None:
    parts = key.split(".")
    if key in ("reward", "data.train", "data.eval"):  # each may be a list or a mapping
        _merge(merged, OmegaConf.create({key: value} if key == "reward" else {"data": {parts[1]: value}}))
        return
    for depth, part in enumerate(parts[1:], 1):
        outer = ".".join(parts[:depth])
        if not part.isdigit() and OmegaConf.is_list(OmegaConf.select(merged, outer, throw_on_resolution_failure=False)):
            raise UserError(f"{key}: {outer} is a list. Give it whole, or name an item, as in {outer}.0.{part}.")
    OmegaConf.update(merged, key, value)


def _parse_override(override: str) -> tuple[str, object]:
    key, equals, text = override.partition("=")
    key = key.strip().lstrip("+-")
    if not equals or not key:
        raise UserError(f"'{override}' is not of the form key=value.")
    if _is_literal_text(key, text):
        return key, text
    try:
        parsed = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{key}: cannot read the value as YAML: {first_line(error)}") from None
    assert isinstance(parsed, dict)
    return key, parsed["value"]


def _is_literal_text(key: str, text: str) -> bool:
    """Whether to take an override as typed and not as YAML, so that a path such as 007 or `a: b` survives."""
    info = leaf_keys().get(key)
    types = list(types_in(info.annotation)) if info else []
    if str not in types:
        return False
    if text in ("null", "") or text.startswith(('"', "'")):
        return False
    takes_collections = any(get_origin(candidate) in (tuple, dict) for candidate in types)
    return not (takes_collections and text.startswith(("[", "{")))


def _with_dependent_defaults(given: Mapping[KeyT, object]) -> dict[object, object]:
    """Adds the defaults that follow from other keys: the algorithm's preset, the group size and the learning rate."""
    values: dict[object, object] = {"model": {}, "data": {}}
    for name, value in given.items():
        if value is not None or name not in Config.model_fields:  # a section left empty in YAML means its defaults
            values[name] = value

    get = partial(_value_at, values)

    def set_default(section_name: str, key: str, default: object) -> None:
        section = values.setdefault(section_name, {})
        if isinstance(section, dict):  # anything else is a mistake, which validation reports
            section.setdefault(key, default)

    if isinstance(algo := values.get("algo"), dict) and algo.get("name") == "reward-model":  # as its command is spelt
        algo["name"] = "reward_model"
    for key, default in PRESETS.get(str(get("algo.name")), {}).items():
        set_default("algo", key, default)
    if get("algo.loss") == "simpo":  # its beta scales a mean over tokens, where DPO's scales a sum
        set_default("algo", "beta", 2.0)
    if get("algo.advantage") not in (None, *WITHOUT_GROUPS):
        set_default("rollout", "samples", 8)
    set_default("train", "lr", default_lr(str(get("algo.name")), bool(get("model.adapter") or get("model.lora.rank"))))
    return values


def _explain(error: ValidationError, keys: list[str], method: str) -> str:
    """One sentence for each key at fault. Unknown keys hide the other faults, which often follow from them."""
    unknown = []
    faults: dict[str, list[str]] = {}  # from the start of a sentence to what the value should have been, if anything
    for problem in error.errors():
        key = ".".join(part for part in problem["loc"] if isinstance(part, str))
        if problem["type"] in ("extra_forbidden", "invalid_key"):
            unknown += _unknown_keys(key, problem["input"], keys, method)
            continue
        key = next((leaf for leaf in keys if key.startswith(f"{leaf}.")), key)  # drops the branch of a union
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        given = repr(problem["input"])
        if key.rpartition(".")[2] in (*MAY_HOLD_SECRETS, "reward", "env") or isinstance(problem["input"], dict):
            given = HIDDEN
        if problem["type"] == "missing":
            faults.setdefault(f"{key} is required", [])
        elif problem["type"] == "value_error":
            faults.setdefault(reason, [])
        elif problem["type"] == "model_type":
            inner = next(leaf for leaf in keys if leaf.startswith(f"{key}."))
            faults.setdefault(f"{key} is a section of keys such as {inner}, but was given {given}", [])
        elif problem["type"] != "too_short" or not faults:  # a list with a bad item is also reported as too short
            faults.setdefault(f"{key} is {given}, but", []).append(reason)
    if unknown:
        return " ".join(unknown[:_MOST_UNKNOWN_KEYS])
    sentences = [f"{start} {', or '.join(expected)}".strip() + "." for start, expected in faults.items()]
    return " ".join(sentences)


def _explain_set(invalid: InvalidSet) -> str:
    keys = list(invalid.section.model_fields)
    unknown = [str(problem["loc"][0]) for problem in invalid.error.errors() if problem["type"] == "extra_forbidden"]
    if unknown:
        return f"Unknown key '{unknown[0]}'.{nearest(unknown[0], keys)}"
    return _explain(invalid.error, keys, "ppo")


def _unknown_keys(key: str, value: object, keys: list[str], method: str) -> list[str]:
    """Names the key, or each key inside an unknown section, and the valid key that was probably meant."""
    if key in keys:
        return [f"In a config file, '{key}' is written as nested keys, without the dot."]
    if isinstance(value, dict) and value and not is_known_elsewhere(key):
        return [line for name, inner in value.items() for line in _unknown_keys(f"{key}.{name}", inner, keys, method)]
    return [f"Unknown key '{key}'.{hint(key, keys, method)}"]
