"""Recognising the experiment of a run up to format 4, whose version had other defaults and read some rows wrongly."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from rlhf.config.schema import Config
from rlhf.console import warn
from rlhf.data.example_set import ExampleSet, content_of
from rlhf.data.example_tokens import length_of
from rlhf.data.prompt_set import PromptSet, digested_prompt
from rlhf.run.checks import eval_sources
from rlhf.run.example_inputs import ExampleInputs
from rlhf.run.inputs import Inputs
from rlhf.seeds import digest
from rlhf.track.folder import RunFolder

_PROMPT_TOKENS, _EXAMPLE_TOKENS = 1024, 2048
_DEFAULTS = {  # each as it was, and as it is
    "data.max_prompt_tokens": (_PROMPT_TOKENS, None),
    "data.max_tokens": (_EXAMPLE_TOKENS, None),
    "algo.replay_mask": (False, "auto"),
    "algo.replay_experts": (False, "auto"),
}


def upgraded(saved: Mapping[str, Any], now: Mapping[str, object]) -> dict[str, Any]:
    """A key that was at its default then, and is at its default now, is unchanged."""
    same = [key for key, (before, today) in _DEFAULTS.items() if (saved.get(key, before), now[key]) == (before, today)]
    return {**saved, **{key: now[key] for key in same}}


def upgraded_data(
    saved: Mapping[str, Any], now: Mapping[str, Any], config: Config, inputs: Inputs | ExampleInputs, folder: RunFolder
) -> dict[str, object]:
    """Today's identity of each data key whose rows are the run's, though this version makes other tokens of them."""
    under_old_limits = {
        "data.train": lambda: _identity(inputs.train, config),
        "data.eval": lambda: {name or "rows": _identity(rows, config) for name, rows in inputs.eval.items()},
    }
    sources = {
        "data.train": config.data.train,
        "data.eval": [each for own in eval_sources(config).values() for each in own],
    }
    same = {}
    for key, identity in under_old_limits.items():
        if saved[key] != now[key] and (saved[key] == identity() or _are_untouched(key, sources[key], folder)):
            warn(f"the files of {key} are unchanged, but this version reads more of them, or reads them otherwise.")
            same[key] = now[key]
    return same


def _identity(rows: PromptSet | ExampleSet, config: Config) -> str:
    """Without the rows that the old limit dropped."""
    if isinstance(rows, PromptSet):
        kept = [digested_prompt(prompt) for prompt in rows if len(prompt.ids) <= _PROMPT_TOKENS]
        return f"{len(kept)} prompts ({digest(kept)})"
    limit = _EXAMPLE_TOKENS + (config.algo.name == "reward_model")  # a reward model's action is no token
    examples = (rows[index] for index in range(len(rows)))
    kept = [
        content_of(each).encode() for each in examples if length_of([one.trajectories for one in each.samples]) <= limit
    ]
    return f"{len(kept)} examples ({digest(kept)})"


def _are_untouched(key: str, sources: Sequence[str], folder: RunFolder) -> bool:
    """Whether the run named these very sources, and none of their files has been written since."""
    described = folder.path / "config.yaml"
    if not described.is_file():
        return False
    named = _flat(yaml.safe_load(described.read_bytes()).get("data", {}).get(key.removeprefix("data.")))
    paths = [Path(source).expanduser() for source in sources]
    files = [file for path in paths for file in (path.rglob("*") if path.is_dir() else [path]) if file.exists()]
    return named == list(sources) and all(file.stat().st_mtime < described.stat().st_mtime for file in files)


def _flat(value: object) -> list[object]:
    if isinstance(value, dict | list):
        return [each for inner in (value.values() if isinstance(value, dict) else value) for each in _flat(inner)]
    return [] if value is None else [value]
