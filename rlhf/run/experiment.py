"""What makes two runs the same experiment."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from rlhf.config.keys import leaf_keys, values_of
from rlhf.config.schema import HOW_EPISODES_RUN, Config
from rlhf.config.secrets import comparable
from rlhf.local_imports import code_used_by
from rlhf.models.files import model_facts, model_identity
from rlhf.run import format_2, format_4
from rlhf.run.example_inputs import ExampleInputs
from rlhf.run.inputs import Inputs
from rlhf.run.objects import Objects
from rlhf.track.folder import RunFolder
from rlhf.user_code import identity, import_named

# The keys that may change when a run resumes. A name that ends in a dot stands for a whole section.
_FREE = (
    # Its length, saving and logging.
    *("output", "resume", "train.steps", "data.epochs", "train.max_minutes", "checkpoint.", "eval.", "wandb."),
    # Its layout, and what changes only the rounding.
    *("ray.", "cluster.", "model.dtype", "model.float32_head", "model.trust_remote_code"),
    *HOW_EPISODES_RUN,
    *("train.zero_stage", "train.micro_batch_tokens", "train.gradient_checkpointing", "train.offload_optimizer"),
    *("train.deepspeed", "train.compile"),
    "rollout.dedicated_ranks",
    *("rollout.engine", "rollout.tensor_parallel", "rollout.offload", "rollout.max_logprob_gap", "rollout.vllm"),
    # Paths, whose contents are compared instead, so that files may move.
    *(
        "data.train",
        "data.eval",
        "data.chat_template",
        "data.fetch_images",
        "data.ignore",
        "model.revision",
        "env.tools",
        "env.agent",
        "data.chooser",
    ),
    # The keys of the batch jobs.
    *("data.input", "data.keep", "rollout.deepspeed", "generate.", "score.", "task."),
)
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
    def __init__(self, config: Config, inputs: Inputs | ExampleInputs, objects: Objects) -> None:
        self._config, self._inputs, self._objects = config, inputs, objects

    @cached_property
    def facts(self) -> dict[str, Any]:
        """Finding them reads all the models' files, so only the first rank asks."""
        config, inputs, objects = self._config, self._inputs, self._objects
        values = values_of(config)
        facts = {key: value for key, value in values.items() if not key.startswith(_FREE)}
        facts |= {key: model_identity(values[key]) for key in _MODELS if values[key]}
        paths = {key: values[key] for key in _MODELS if not (key == "model.path" and objects.model is not None)}
        paths |= {f"reward.model {number}": each.model for number, each in enumerate(config.reward, start=1)}
        for key, path in paths.items():
            facts |= model_facts(key, path, config.model.revision_of(path)) if path else {}
        facts["the tokenizer's end token"] = inputs.tokenizer.eos_token
        facts["data.train"] = inputs.train.identity
        facts["data.eval"] = {name or "rows": prompts.identity for name, prompts in inputs.eval.items()}
        facts |= {"peft_config": None} | objects.identity()
        if isinstance(inputs, ExampleInputs):
            facts["whether data.epochs is set"] = config.data.epochs is not None  # which changes the batches
        else:
            facts |= self._facts_of_sampling(inputs)
        return json.loads(json.dumps(comparable(facts, config)))

    def _facts_of_sampling(self, inputs: Inputs) -> dict[str, object]:
        values = values_of(self._config)
        facts: dict[str, object] = dict.fromkeys(("env.path", "env.agent", "what the environment uses"))
        facts["data.chooser"] = inputs.chooser and inputs.chooser.identity
        if episodes := inputs.episodes:
            key, noun = ("env.path", "environment") if episodes.code.agent is None else ("env.agent", "agent")
            facts |= {key: episodes.identity, f"what the {noun} uses": episodes.uses}
        for key in ("algo.advantage", "algo.loss"):
            names_user_code = "." in values[key] or ":" in values[key]
            if names_user_code:
                facts[key] = identity(import_named(key, values[key]))
                facts[f"what {key} uses"] = code_used_by(values[key])
        return {**facts, **inputs.rewards.identity()}

    def differences(self, folder: RunFolder) -> list[str]:
        """A phrase for each fact in which this experiment differs from the run that a folder holds."""
        description = folder.description()
        saved = description["experiment"]
        if description["format"] <= 4:
            saved = format_4.upgraded(saved, self.facts)
        if description["format"] == 2 and isinstance(self._inputs, Inputs):
            saved = format_2.upgraded(saved, self._config, self._inputs)
            if set(self._changed(saved)) <= {"data.train", "data.eval"}:  # only then is it worth reading them again
                saved |= format_2.upgraded_data(saved, self.facts, self._config, self._inputs)
        if description["format"] <= 4 and set(self._changed(saved)) <= {"data.train", "data.eval"}:
            saved |= format_4.upgraded_data(saved, self.facts, self._config, self._inputs, folder)
        return self._phrases(self._changed(saved))

    def differences_of_base(self, saved: Mapping[str, object]) -> list[str]:
        """Those of `differences` that are about the model which model.path names."""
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
