"""What makes two runs the same experiment."""

import json
from collections.abc import Mapping
from typing import Any

from rlhf.config.keys import leaf_keys, values_of
from rlhf.config.schema import Config
from rlhf.models.load import model_identity
from rlhf.seeds import digest
from rlhf.trainer.inputs import Inputs
from rlhf.types import Prompt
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


def experiment_of(config: Config, inputs: Inputs) -> dict[str, Any]:
    values = values_of(config)
    experiment = {key: value for key, value in values.items() if not key.startswith(_FREE)}
    experiment |= {key: model_identity(values[key]) for key in _MODELS if values[key]}
    experiment["data.train"] = _rows_identity(inputs.train)
    experiment["data.eval"] = {name or "rows": _rows_identity(prompts) for name, prompts in inputs.eval.items()}
    experiment["env.path"] = inputs.episodes and inputs.episodes.identity
    for key in ("algo.advantage", "algo.loss"):
        if "." in values[key] or ":" in values[key]:
            experiment[key] = identity(import_named(key, values[key]))
    experiment["reward"] = inputs.rewards.identities
    return json.loads(json.dumps(experiment))


def differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A key that the saving version lacked counts as its default."""
    before = {key: json.loads(json.dumps(info.default)) for key, info in leaf_keys().items()} | dict(saved)
    return [f"{k} was {json.dumps(before[k])} and is now {json.dumps(v)}" for k, v in now.items() if before[k] != v]


def _rows_identity(prompts: list[Prompt]) -> str:
    rows = (json.dumps([p.ids, sorted(p.columns.items())], default=str).encode() for p in prompts)
    return f"{len(prompts)} prompts ({digest(rows)})"
