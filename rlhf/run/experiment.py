"""What makes two runs the same experiment."""

import json
from collections.abc import Mapping
from typing import Any

from rlhf.config.keys import leaf_keys, values_of
from rlhf.config.schema import Config
from rlhf.config.secrets import comparable
from rlhf.local_imports import code_used_by
from rlhf.models.load import model_identity
from rlhf.run import format_2
from rlhf.run.inputs import Inputs
from rlhf.user_code import identity, import_named

# Length, layout and logging. The data's paths too: their rows are compared instead, so that files may move.
_FREE = (
    *("output", "resume", "checkpoint.", "eval.", "wandb.", "ray.", "data.train", "data.eval", "data.chat_template"),
    *("model.dtype", "model.trust_remote_code", "train.steps", "train.max_minutes", "train.zero_stage"),
    *("train.micro_batch_tokens", "train.gradient_checkpointing", "train.offload_optimizer", "train.deepspeed"),
    *("rollout.engine", "rollout.tensor_parallel", "rollout.offload", "rollout.max_logprob_gap", "rollout.vllm"),
    *("data.input", "data.keep", "rollout.deepspeed", "generate.", "score.", "task.", "env.timeout", "env.tools"),
    *("cluster.", "model.float32_head", "train.compile"),
)
_MODELS = ("model.path", "model.adapter", "critic.path", "reference.path")


class Experiment:
    def __init__(self, config: Config, inputs: Inputs) -> None:
        self._config, self._inputs = config, inputs
        values = values_of(config)
        facts = {key: value for key, value in values.items() if not key.startswith(_FREE)}
        facts |= {key: model_identity(values[key]) for key in _MODELS if values[key]}
        facts["data.train"] = inputs.train.identity
        facts["data.eval"] = {name or "rows": prompts.identity for name, prompts in inputs.eval.items()}
        facts["env.path"] = inputs.episodes and inputs.episodes.identity
        facts["what the environment uses"] = inputs.episodes and inputs.episodes.uses
        for key in ("algo.advantage", "algo.loss"):
            if "." in values[key] or ":" in values[key]:
                facts[key] = identity(import_named(key, values[key]))
                facts[f"what {key} uses"] = code_used_by(values[key])
        self.facts = json.loads(json.dumps(comparable(facts | inputs.rewards.identity(), config)))

    def differences(self, description: Mapping[str, Any]) -> list[str]:
        """From the run that this run.json describes."""
        saved = description["experiment"]
        if description["format"] == 2:
            saved = format_2.upgraded(saved, self._config, self._inputs)
            if set(self._changed(saved)) <= {"data.train", "data.eval"}:  # only then is it worth reading them again
                saved |= format_2.upgraded_data(saved, self.facts, self._config, self._inputs)
        return [
            f"{k} was {json.dumps(v)} and is now {json.dumps(self.facts[k])}" for k, v in self._changed(saved).items()
        ]

    def _changed(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """A key that the saving version lacked counts as its default. Any other fact that it lacked is not compared."""
        keys = {key: info for key, info in leaf_keys().items() if not key.startswith("reward.")}
        before = {key: json.loads(json.dumps(info.default)) for key, info in keys.items()} | dict(saved)
        return {key: before[key] for key, now in self.facts.items() if before.get(key, now) != now}
