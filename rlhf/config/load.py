"""From YAML files and key=value words to a validated config."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from rlhf.config.keys import leaf_keys, types_in
from rlhf.config.presets import PER_TOKEN_ADVANTAGES, PRESETS
from rlhf.config.schema import MAY_HOLD_SECRETS, Config, Section
from rlhf.config.secrets import remember_secrets, variables_in
from rlhf.errors import UserError, first_line, nearest, nearest_path, one_line
from rlhf.redact import HIDDEN

Source = str | os.PathLike[str] | Mapping[str, Any]
S = TypeVar("S", bound=Section)

MAX_FILE_BYTES = 1 << 20
_CALLED_ELSEWHERE = {
    "train.lr": ("learning_rate",),
    "train.steps": ("max_steps", "num_steps", "total_steps"),
    "rollout.prompts": ("batch_size", "train_batch_size", "rollout_batch_size"),
    "rollout.samples": ("n", "num_generations", "n_samples_per_prompt", "group_size"),
    "rollout.max_tokens": ("max_new_tokens", "max_completion_length", "max_response_length"),
    "algo.kl_coef": ("beta", "kl", "init_kl_coef"),
    "data.eval": ("test", "val", "valid", "validation", "val_files"),
    "checkpoint.every": ("save_steps", "save_freq"),
    "output": ("output_dir",),
}


def load_config(sources: Source | Sequence[Source] | None = None, overrides: Sequence[str] = ()) -> Config:
    """Merge YAML files or mappings, later ones winning, then `key=value` overrides. Raises UserError."""
    if isinstance(sources, str | os.PathLike | Mapping):
        sources = [sources]
    merged = OmegaConf.create()
    try:
        for source in sources or []:
            _merge(merged, OmegaConf.create(dict(source)) if isinstance(source, Mapping) else _read(Path(source)))
        for override in [overrides] if isinstance(overrides, str) else overrides:
            _override(merged, *_parse_override(override))
        values = cast(dict[str, Any], OmegaConf.to_container(merged, resolve=True))
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key or 'config'}: {first_line(error)}") from None
    variables = variables_in(OmegaConf.to_container(merged))
    remember_secrets(values, variables)
    if key := _left_out(values):
        raise UserError(f"{key} holds a secret, which was left out of this file. Give it again, as {key}=VALUE.")
    config = validate(Config, _with_dependent_defaults(values))
    config.variables.update(variables)
    return config


def _left_out(value: Any, key: str = "") -> str | None:
    """The first key at which a run's config.yaml has no value."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return next(filter(None, (_left_out(inner, f"{key}.{name}".lstrip(".")) for name, inner in items)), None)
    return key if isinstance(value, str) and HIDDEN in value and set(key.split(".")) & {*MAY_HOLD_SECRETS} else None


def validate(section: type[S], values: Mapping[str, Any]) -> S:
    try:
        return section.model_validate(values)
    except ValidationError as error:
        raise UserError(_explain(error, list(leaf_keys(section)))) from None


def _read(path: Path) -> DictConfig:
    if not path.is_file():
        raise UserError(f"Config file '{path}' does not exist.{nearest_path(path)} Settings are written key=value.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"Config file '{path}' is over the limit of {MAX_FILE_BYTES} bytes.")
    try:
        config = OmegaConf.load(path)
    except (yaml.YAMLError, UnicodeError, RecursionError, OSError) as error:
        raise UserError(f"Config file '{path}' is not valid YAML in UTF-8: {one_line(error)}") from None
    if not isinstance(config, DictConfig):
        raise UserError(f"Config file '{path}' must hold a mapping of keys, not a list.")
    return config


def _merge(merged: DictConfig, later: DictConfig) -> None:
    # One reward source and a list of them cannot be merged, so the later one wins.
    if "reward" in merged and "reward" in later and type(merged.reward) is not type(later.reward):
        del merged["reward"]
    merged.merge_with(later)


def _override(merged: DictConfig, key: str, value: Any) -> None:
    if key == "reward":
        return _merge(merged, OmegaConf.create({key: value}))
    parts = key.split(".")
    for depth, part in enumerate(parts[1:], 1):
        outer = ".".join(parts[:depth])
        if not part.isdigit() and OmegaConf.is_list(OmegaConf.select(merged, outer, throw_on_resolution_failure=False)):
            raise UserError(f"{key}: {outer} is a list. Give it whole, or name an item, as in {outer}.0.{part}.")
    OmegaConf.update(merged, key, value)


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    key = key.strip().lstrip("+-")
    if not equals or not key:
        raise UserError(f"'{override}' is not of the form key=value.")
    info = leaf_keys().get(key)
    types = list(types_in(info.annotation)) if info else []
    is_collection = text.startswith(("[", "{")) and any(t is Ellipsis or t is Any for t in types)
    if str in types and not is_collection and text not in ("null", "") and text[0] not in "\"'":
        return key, text  # a path such as 007 or `a: b` stays as typed
    try:
        return key, cast(dict[str, Any], OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"])))["value"]
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{key}: cannot read the value: {first_line(error)}") from None


def _with_dependent_defaults(values: dict[str, Any]) -> dict[str, Any]:
    # A section left empty in YAML means its defaults.
    values = {"model": {}, "data": {}} | {
        key: value for key, value in values.items() if value is not None or key not in Config.model_fields
    }

    def get(section: Any, key: str) -> Any:
        return section.get(key) if isinstance(section, dict) else None

    def set_default(section: str, key: str, value: Any) -> None:
        if isinstance(values.setdefault(section, {}), dict):
            values[section].setdefault(key, value)

    for key, value in PRESETS.get(str(get(values.get("algo"), "name")), {}).items():
        set_default("algo", key, value)
    if get(values.get("algo"), "advantage") not in (None, *PER_TOKEN_ADVANTAGES):
        set_default("rollout", "samples", 8)
    if get(values["model"], "adapter") or get(get(values["model"], "lora"), "rank"):
        set_default("train", "lr", 1e-5)
    return values


def _explain(error: ValidationError, keys: list[str]) -> str:
    """One sentence for each key at fault. Unknown keys hide the rest, which are often their consequence."""
    unknown, reasons = [], dict[str, list[str]]()
    for problem in error.errors():
        key = ".".join(part for part in problem["loc"] if isinstance(part, str))
        if problem["type"] in ("extra_forbidden", "invalid_key"):
            unknown.append(_unknown_key(key, problem["input"], keys))
            continue
        key = next((leaf for leaf in keys if key.startswith(f"{leaf}.")), key)  # drops the branch of a union
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        given = repr(problem["input"])
        if key.rpartition(".")[2] in (*MAY_HOLD_SECRETS, "reward") or isinstance(problem["input"], dict):
            given = HIDDEN
        if problem["type"] == "missing":
            reasons.setdefault(f"{key} is required", [])
        elif problem["type"] == "value_error":
            reasons.setdefault(reason, [])
        elif problem["type"] == "model_type":
            inner = next(leaf for leaf in keys if leaf.startswith(f"{key}."))
            reasons.setdefault(f"{key} is a section of keys such as {inner}, but was given {given}", [])
        elif problem["type"] != "too_short" or not reasons:
            reasons.setdefault(f"{key} is {given}, but", []).append(reason)
    return " ".join(unknown or [f"{what} {', or '.join(why)}".strip() + "." for what, why in reasons.items()])


def _unknown_key(key: str, value: Any, keys: list[str]) -> str:
    while isinstance(value, dict) and value:
        inner, value = next(iter(value.items()))
        key = f"{key}.{inner}"
    if key in keys:
        return f"In a config file, '{key}' is written as nested keys, without the dot."
    for ours, theirs in _CALLED_ELSEWHERE.items():
        if key.rpartition(".")[2] in theirs and ours in keys:
            return f"Unknown key '{key}'. Did you mean '{ours}'?"
    same_name = [leaf for leaf in keys if leaf.endswith("." + key.rpartition(".")[2])]
    hint = nearest(key, same_name) or nearest(key, keys) or (same_name and f" Did you mean '{same_name[-1]}'?")
    return f"Unknown key '{key}'.{hint or ' --help lists the keys.'}"
