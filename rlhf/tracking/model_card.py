"""The model card of an export, which says only what the run's folder records."""

import json
import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from huggingface_hub import ModelCardData

from rlhf.config.keys import values_of
from rlhf.config.methods import uses
from rlhf.config.presets import PRESETS
from rlhf.config.schema import MAY_HOLD_SECRETS, Config, RewardConfig
from rlhf.tracking.folder import RunFolder
from rlhf.utils.console import counted

_SECTIONS = ("seed", "model", "critic", "reference", "teacher", "data", "reward", "rollout", "env", "algo", "train")
_ALWAYS_SHOWN = ("algo.name", "algo.advantage", "algo.loss", "train.lr", "train.batch_size", "rollout.prompts")
_PRIVATE = (*MAY_HOLD_SECRETS, "chat_template")  # a private server's address is no secret to its owner, but is here
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_PATH = re.compile(r"(?:~|\.\.?)?/[^\s:]*/(?=[^/\s])")


def model_card(name: str, run: RunFolder | None, step: int | None, base: str | None, is_merged: bool) -> str:
    """The README.md of the model that `run` had after `step`. With no run, only the `base` of an adapter is known."""
    settings = run.settings() if run else {}
    base = json.loads(settings["model.path"]) if run else base
    method = json.loads(settings["algo.name"]) if run else None
    header = ModelCardData(
        base_model=base if base and _is_on_the_hub(base) else None,
        library_name="transformers",
        pipeline_tag="text-classification" if method == "reward_model" else "text-generation",
        tags=[method] if method else None,
    )
    parts = [f"---\n{header.to_yaml()}\n---", f"# {_code(name)}"]
    if run and method and step is not None:
        parts.append(
            f"This model is {_code(_public(base))}, trained by {method} for {counted(step, 'step')} with rlhf."
        )
        if origin := run.description().get("forked_from"):
            parts.append(f"It went on from another run's {_code(_public(origin))}. The settings below hold from there.")
        if weights := run.description().get("reward_weights"):
            terms = (f"{_code(_public(term))} with the weight {weight:g}" for term, weight in weights.items())
            parts.append(f"It was rewarded by {', and '.join(terms)}.")
    else:
        parts.append("No record of this model's training was found beside it.")
    if is_merged:
        in_4_bits = settings.get("model.quantize", "null") != "null"
        parts.append(f"A LoRA adapter is merged into {'the dequantized 4-bit' if in_4_bits else 'the'} base's weights.")
    if run and method and step is not None:
        parts += ["## Held-out results", _results(run, step), "## Data and settings", _settings(settings, method)]
    return "\n\n".join(parts) + "\n"


def _results(run: RunFolder, step: int) -> str:
    by_step = {row["step"]: row for row in run.read_lines("evals/metrics.jsonl")}
    if step not in by_step:
        return "These weights were not evaluated on held-out data."
    steps = sorted({min(by_step), step})
    rows = [["Metric", *(f"At step {number}" for number in steps)], ["---"] * (1 + len(steps))]
    for key in by_step[step]:
        if key.startswith("eval/") and by_step[step][key] is not None:
            values = (by_step[number].get(key) for number in steps)
            rows.append([_code(key), *("" if value is None else f"{value:.4g}" for value in values)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _settings(settings: Mapping[str, str], method: str) -> str:
    """The keys that decide what is trained, where they are not at their defaults."""
    defaults: dict[str, Any] = values_of(Config()) | {"reward": []}
    defaults |= {f"algo.{key}": value for key, value in PRESETS[method].items()}
    lines = []
    for key, text in settings.items():
        parts, value = key.split("."), json.loads(text)
        of_reward = RewardConfig.model_fields.get(parts[-1]) if parts[0] == "reward" else None
        default = json.loads(json.dumps(of_reward.default)) if of_reward else defaults.get(key)
        if parts[0] in (*_SECTIONS, "eval") and uses(method, key) and (value != default or key in _ALWAYS_SHOWN):
            is_private = any(part in _PRIVATE for part in parts) and value != "self"
            lines.append(f"{key}: {'(not shown)' if is_private else json.dumps(_public(value), ensure_ascii=False)}")
    return "\n".join(f"    {' '.join(line.split())}" for line in lines)  # indented, it is code, whatever it holds


def _public(value: Any) -> Any:
    """A value without the folders of this machine."""
    if isinstance(value, list):
        return list(map(_public, value))
    if isinstance(value, dict):
        return {key: "(not shown)" if key in _PRIVATE else _public(inner) for key, inner in value.items()}
    return PurePath(value).name if isinstance(value, str) and _PATH.match(value) else value


def _is_on_the_hub(model: str) -> bool:
    """A folder such as runs/sft has the same form as an id, but the hub's cache has only real ones."""
    from huggingface_hub import constants

    cached = Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
    return bool(_HUB_ID.fullmatch(model)) and cached.exists() and not Path(model).exists()


def _code(text: object) -> str:
    return "`" + re.sub(r"[`|\s]", " ", str(text)) + "`"
