"""Migrations: everything that opening the runs and batch jobs of an older format needs.

The stored files are never rewritten here. What they say is translated into today's terms as they are read.

1. No checkpoints. Such a run opens for `report` and `evaluate`, which read only its logs and final/.
2. Checkpoints, with no checksums. Its facts hold secrets, one text for each reward, and its own reading of the prompts.
3. Checksums, and the code that the rewards import.
4. The rollouts in flight. It had other default limits on length, no replay by default, and read some rows wrongly.
5. The current format.

A field that a format added has a default where it is declared, and a fact that a format lacks is not compared.
"""

import ast
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from rlhf.config.datasets import held_out_sets, training_paths
from rlhf.config.schema import Config, DataConfig, RewardConfig
from rlhf.config.secrets import comparable, without_credentials
from rlhf.data.chats import as_chat
from rlhf.data.columns import column, parse_row, raw_rows
from rlhf.data.documents import COLOSSAL
from rlhf.data.example_set import ExampleSet, content_of
from rlhf.data.example_tokens import length_of
from rlhf.data.folders import ENDINGS, is_saved_dataset
from rlhf.data.overlap import shared_words
from rlhf.data.parquet import parquet_batches
from rlhf.data.prompt_set import PromptSet, digested, digested_prompt
from rlhf.data.prompts import render
from rlhf.errors import UserError
from rlhf.learner.state import saved_names
from rlhf.models.load import load_policy_tokenizer
from rlhf.rewards.combined import Rewards
from rlhf.rewards.functions import FunctionReward
from rlhf.tracking.folder import RunFolder
from rlhf.train.rl_task import RLTask
from rlhf.train.supervised_task import SupervisedTask
from rlhf.types import Columns, Tokenizer
from rlhf.utils.console import warn
from rlhf.utils.seeds import digest

_PROMPT_TOKENS, _EXAMPLE_TOKENS = 1024, 2048  # the default limits up to format 4
_CHANGED_DEFAULTS = {  # each as it was up to format 4, and as it is
    "data.max_prompt_tokens": (_PROMPT_TOKENS, None),
    "data.max_tokens": (_EXAMPLE_TOKENS, None),
    "algo.replay_mask": (False, "auto"),
    "algo.replay_experts": (False, "auto"),
}


# What the rest of the package calls


def upgrade_experiment(
    folder: RunFolder,
    now: Mapping[str, Any],
    config: Config,
    task: RLTask | SupervisedTask,
    changed: Callable[[Mapping[str, object]], Mapping[str, object]],
) -> dict[str, Any]:
    """Returns the facts of the run in `folder`, in today's terms. `changed` gives those that differ from `now`."""
    description = folder.description()
    saved, version = description["experiment"], description["format"]
    if version > 4:
        return saved

    def only_the_data_differs() -> bool:  # only then is it worth reading the data again
        return set(changed(saved)) <= {"data.train", "data.eval"}

    for key, (before, today) in _CHANGED_DEFAULTS.items():
        if (saved.get(key, before), now[key]) == (before, today):
            saved[key] = today
    if version == 2 and isinstance(task, RLTask):
        rewards = _rewards_of_format_2(saved["reward"], task.rewards, config)
        saved = json.loads(json.dumps(comparable(saved, config) | rewards))
        if only_the_data_differs():
            saved |= _data_as_format_2_read_it(saved, now, config, task)
    if only_the_data_differs():
        saved |= _data_under_old_limits(saved, now, config, task, folder)
    return saved


def upgrade_job(record: Mapping[str, Any], config: Config, rewards: Rewards | None) -> dict[str, Any]:
    """Returns the facts in a batch job's hidden record, in today's terms."""
    saved = record["job"]
    if record["format"] == 2:
        of_rewards = _rewards_of_format_2(saved.get("reward", ()), rewards, config) if rewards else {}
        saved = comparable(saved, config) | of_rewards
    return without_credentials(saved)


def upgrade_data_settings(data: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Drops the old default prompt limit from a run's data keys. Nobody chose it, so no row is left out for it."""
    is_old_default = version <= 4 and data.get("max_prompt_tokens") == _PROMPT_TOKENS
    return {key: value for key, value in data.items() if not (is_old_default and key == "max_prompt_tokens")}


def value_head_pools(config: Config, checkpoint: Path | None) -> bool:
    """Settles critic.pooling. A run keeps the value head that it has, which up to format 4 never pooled."""
    if config.critic.pooling != "auto":
        return bool(config.critic.pooling)
    names = saved_names(checkpoint / "resume", "policy") if checkpoint else set()
    return "value_head.pooled_weight" in names or "value_head.weight" not in names


def has_checksums(version: int) -> bool:
    return version > 2


def older_parameter_name(name: str) -> str:
    """Returns a parameter's name in format 2, which trained a multimodal Qwen3.5 as its text-only class."""
    return name.replace(".language_model.", ".")


# Format 2


def _rewards_of_format_2(saved: Sequence[str], rewards: Rewards, config: Config) -> dict[str, object]:
    """Returns the identity of `rewards` if format 2 would have recorded them as `saved`, and else what `saved` says."""
    terms = list(rewards.terms.values())
    if rewards.has_given_functions:  # they all took the first config that named no reward of its own
        shared = next((keys for keys in rewards.given_configs if not keys.has_source), RewardConfig())
        terms = [(reward, shared) for reward, _ in terms]
    expected: dict[str, list[object]] = {
        "reward": [f"{keys.weight:g} x {reward.identity}" for reward, keys in terms],
        "reward.kwargs": [keys.kwargs if type(reward) is FunctionReward else {} for reward, keys in terms],
    }
    pairs = [(text, {}) if text in expected["reward"] else _name_and_kwargs(text) for text in saved]
    recorded = {"reward": [name for name, _ in pairs], "reward.kwargs": [kwargs for _, kwargs in pairs]}
    is_same = comparable(recorded, config) == comparable(expected, config)
    return comparable(rewards.identity() if is_same else recorded, config)


def _name_and_kwargs(text: str) -> tuple[str, dict[str, object]]:
    """Parses a reward as format 2 wrote it, which is `WEIGHT x NAME {KWARGS}`."""
    name, _, rest = text.partition(" {")
    with suppress(ValueError, SyntaxError):
        return name, ast.literal_eval("{" + rest)
    return name, {}


def _data_as_format_2_read_it(
    saved: Mapping[str, object], now: Mapping[str, object], config: Config, task: RLTask
) -> dict[str, object]:
    """Today's identity of each data key whose files, read as format 2 read them, are the ones that it recorded."""

    def identity(sources: Sequence[str]) -> str:
        without_adapter = config.model_copy(update={"model": config.model.model_copy(update={"adapter": None})})
        tokenizer = load_policy_tokenizer(without_adapter, [config.model.path])
        rows = list(_digested_rows(sources, tokenizer, config.data, task.prompt_limit))
        return f"{len(rows)} prompts ({digest(rows)})"

    read_as_before = {
        "data.train": lambda: identity(training_paths(config)),
        "data.eval": lambda: {dataset.name or "rows": identity(dataset.paths) for dataset in held_out_sets(config)},
    }
    same = {}
    for key, read in read_as_before.items():
        with suppress(UserError):  # then that version could not have read these files
            if saved[key] != now[key] and saved[key] == read():
                warn(f"the files of {key} are unchanged, but this version makes other prompts of them, and uses those.")
                same[key] = now[key]
    return same


def _digested_rows(sources: Sequence[str], tokenizer: Tokenizer, config: DataConfig, limit: int) -> Iterator[bytes]:
    for place, row in _rows(sources, config):
        parsed = parse_row(place, row, config.model_copy(update={"chat": False}), shows_choices=False)
        key, content = parsed.key, row[parsed.key] if parsed.key else parsed.content
        if key is None and COLOSSAL not in row and isinstance(content, str):
            content = shared_words(column(row, "chosen"), column(row, "rejected"))
        if not (isinstance(content, str) or (isinstance(content, list) and all("role" in turn for turn in content))):
            raise UserError(f"{place}: format 2 had no such prompts.")
        content = as_chat(content) if config.chat else content
        text = render(tokenizer, content, place, config.chat_template_kwargs)
        has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        ids = tokenizer.encode(text, add_special_tokens=isinstance(content, str) and not has_bos)
        if len(ids) > limit:
            if config.overlong == "drop":
                continue
            bos = ids[:1] if ids[0] == tokenizer.bos_token_id and limit > 1 else []
            ids = bos + ids[len(bos) - limit :]
        yield digested(ids, {name: value for name, value in row.items() if not name == key == "prompt"})


def _rows(sources: Sequence[str], config: DataConfig) -> Iterator[tuple[str, Columns]]:
    """A folder gave every uncompressed file in it, whatever its name. Parquet's maps and JSON were not decoded."""
    for source in sources:
        folder, names = Path(source).expanduser(), [source]
        if folder.is_dir() and not is_saved_dataset(folder):
            paths = [p for p in sorted(folder.iterdir()) if p.suffix.lower() in ENDINGS and not p.name.startswith(".")]
            names = [str(path) for path in paths if path.stat().st_size]
        for name in names:
            if name.lower().endswith(".parquet"):
                yield from (
                    (name, row) for batch in parquet_batches(Path(name).expanduser()) for row in batch.to_pylist()
                )
            else:
                yield from raw_rows([name], config)


# Formats 2 to 4


def _data_under_old_limits(
    saved: Mapping[str, Any], now: Mapping[str, Any], config: Config, task: RLTask | SupervisedTask, folder: RunFolder
) -> dict[str, object]:
    """Today's identity of each data key whose rows are the run's, though this version makes other tokens of them."""
    under_old_limits = {
        "data.train": lambda: _identity(task.train, config),
        "data.eval": lambda: {name or "rows": _identity(rows, config) for name, rows in task.eval.items()},
    }
    sources = {
        "data.train": training_paths(config),
        "data.eval": [path for dataset in held_out_sets(config) for path in dataset.paths],
    }
    same = {}
    for key, identity in under_old_limits.items():
        if saved[key] != now[key] and (saved[key] == identity() or _are_untouched(key, sources[key], folder)):
            warn(f"the files of {key} are unchanged, but this version reads more of them, or reads them otherwise.")
            same[key] = now[key]
    return same


def _identity(rows: PromptSet | ExampleSet, config: Config) -> str:
    """Returns the data's identity without the rows that the old limit dropped."""
    if isinstance(rows, PromptSet):
        kept = [digested_prompt(prompt) for prompt in rows if len(prompt.ids) <= _PROMPT_TOKENS]
        return f"{len(kept)} prompts ({digest(kept)})"
    limit = _EXAMPLE_TOKENS + (config.algo.name == "reward_model")  # a reward model's action is no token
    examples = (rows[index] for index in range(len(rows)))
    kept = [
        content_of(example).encode()
        for example in examples
        if length_of([one.trajectories for one in example.samples]) <= limit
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
        return [leaf for inner in (value.values() if isinstance(value, dict) else value) for leaf in _flat(inner)]
    return [] if value is None else [value]
