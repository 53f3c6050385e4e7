"""What makes two runs the same experiment."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from rlhf.checkpoint import migrations
from rlhf.config.datasets import all_reward_configs, training_weights
from rlhf.config.keys import leaf_keys, mark_of, values_of
from rlhf.config.marks import UNCHANGED
from rlhf.config.presets import names_user_code
from rlhf.config.schema import Config
from rlhf.config.secrets import comparable
from rlhf.models.files import files_of, model_facts, model_identity
from rlhf.sandbox.loading import identity, import_named
from rlhf.sandbox.local_imports import code_used_by
from rlhf.tracking.folder import RunFolder
from rlhf.train.arguments import GivenModel
from rlhf.train.rl_task import RLTask
from rlhf.train.supervised_task import SupervisedTask

_ORDER = (
    "data.train",
    "data.weights",
    "data.shuffle",
    "train.batch_size",
    "rollout.prompts",
    "whether data.epochs is set",
)
_MODELS = ("model.path", "model.adapter", "critic.path", "reference.path", "teacher.path")


class Experiment:
    def __init__(self, config: Config, task: RLTask | SupervisedTask, given: GivenModel) -> None:
        self._config, self._task, self._given = config, task, given

    @cached_property
    def facts(self) -> dict[str, Any]:
        """Finding them reads all the models' files, so only the first rank asks."""
        config, task, given = self._config, self._task, self._given
        values = values_of(config)
        facts = {key: value for key, value in values.items() if mark_of(key, UNCHANGED) == UNCHANGED}
        facts |= {key: model_identity(values[key]) for key in _MODELS if values[key]}
        rewards = all_reward_configs(config)
        paths = {key: values[key] for key in _MODELS if not (key == "model.path" and given.model is not None)}
        if config.teacher.path and (teacher := files_of(config.teacher.path)).adapter:
            paths["the base of teacher.path"] = teacher.path
        paths |= {f"reward.model {number}": reward.model for number, reward in enumerate(rewards, start=1)}
        paths |= {f"reward.judge {number}": reward.local_judge for number, reward in enumerate(rewards, start=1)}
        for key, path in paths.items():
            facts |= model_facts(key, path, config.model.revision_of(path)) if path else {}
        facts["the tokenizer's end token"] = task.tokenizer.eos_token
        facts["data.train"], facts["data.weights"] = task.train.identity, training_weights(config)
        is_named = isinstance(config.data.train, dict)
        facts["the rows of each set"] = is_named and [*task.train.dataset_sizes.values()]
        facts["data.eval"] = {name or "rows": prompts.identity for name, prompts in task.eval.items()}
        facts |= {"peft_config": None} | given.identity()
        for key in ("algo.advantage", "algo.loss"):
            if names_user_code(values[key]):
                facts[key] = identity(import_named(key, values[key]))
                facts[f"what {key} uses"] = code_used_by(values[key])
        if isinstance(task, SupervisedTask):
            facts["whether data.epochs is set"] = config.data.epochs is not None  # which changes the batches
        else:
            facts |= self._facts_of_sampling(task)
        return json.loads(json.dumps(comparable(facts, config)))

    def _facts_of_sampling(self, task: RLTask) -> dict[str, object]:
        facts: dict[str, object] = dict.fromkeys(("env.path", "env.agent", "what the environment uses"))
        facts["data.chooser"] = task.chooser and task.chooser.identity
        facts["the sets' environments"] = task.episodes.identity_of_sets()
        if episodes := task.episodes.top_level:
            key, noun = ("env.path", "environment") if episodes.code.agent is None else ("env.agent", "agent")
            facts |= {key: episodes.identity, f"what the {noun} uses": episodes.uses}
        return {**facts, **task.rewards.identity()}

    def differences(self, folder: RunFolder) -> list[str]:
        """A phrase for each fact in which this experiment differs from the run that a folder holds."""
        saved = migrations.upgrade_experiment(folder, self.facts, self._config, self._task, self._changed)
        return self._phrases(self._changed(saved))

    def differences_of_base(self, saved: Mapping[str, object]) -> list[str]:
        """Returns the `differences` that are about the model which model.path names."""
        changed = self._changed(saved) if saved else {}
        return self._phrases({key: value for key, value in changed.items() if re.search("model.(path|revision)", key)})

    def has_order_of(self, saved: Mapping[str, object]) -> bool:
        """Whether a step takes the same rows here as in the experiment with the `saved` facts."""
        return not saved or self._changed(saved).keys().isdisjoint(_ORDER)

    def _phrases(self, changed: Mapping[str, object]) -> list[str]:
        return [
            f"{key} was {json.dumps(before)} and is now {json.dumps(self.facts[key])}"
            for key, before in changed.items()
        ]

    def _changed(self, saved: Mapping[str, object]) -> dict[str, object]:
        """The saved values of the facts that differ.

        A key that the saving version lacked counts as its default. Any other fact that it lacked is not compared.
        """
        keys = {key: info for key, info in leaf_keys().items() if not key.startswith("reward.")}
        before = {key: json.loads(json.dumps(info.default)) for key, info in keys.items()} | dict(saved)
        return {key: before[key] for key, now in self.facts.items() if before.get(key, now) != now}
