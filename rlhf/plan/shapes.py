"""The sizes that decide a run's memory, found without loading any weights."""

import json
import math
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from rlhf.config.schema import Config, LoraConfig
from rlhf.engines.vllm_options import cache_bytes_per_token, cache_heads, engine_length
from rlhf.models.load import load_model_config
from rlhf.types import Model


@dataclass(frozen=True)
class Shape:
    parameters: int
    trained: int
    largest: int  # elements of the largest tensor
    layers: int
    width: int
    kept: int  # elements that a layer keeps of each token for the backward pass
    vocabulary: int

    @property
    def is_adapter(self) -> bool:
        return 0 < self.trained < self.parameters


@dataclass(frozen=True)
class Workload:
    config: Config
    dtype: torch.dtype
    policy: Shape
    critic: Shape | None
    reference: Shape | None
    reward_parameters: int
    cache_bytes_per_token: int
    cache_heads: int
    engine_length: int
    prompt_tokens: int  # of the longest prompt
    max_length: int  # of a prompt with its response
    uses_vllm: bool

    @property
    def learners(self) -> list[Shape]:
        return [self.policy, *([self.critic] if self.critic else [])]

    def groups_a_replica(self, ranks: int) -> int:
        rollout = self.config.rollout
        return math.ceil((rollout.prompts + rollout.extra_prompts) / ranks) * rollout.tensor_parallel

    @property
    def group_tokens(self) -> int:
        return self.prompt_tokens + self.config.rollout.samples * self.config.rollout.max_tokens


def workload_of(config: Config, dtype: torch.dtype, prompt_tokens: int, assume_vllm: bool = False) -> Workload:
    def model(key: str, path: str, auto_class: Any = AutoModelForCausalLM) -> Any:
        trust = config.model.trust_remote_code
        with torch.device("meta"):
            return auto_class.from_config(load_model_config(key, path, trust), trust_remote_code=trust)

    policy, lora, critic, reference = model("model.path", config.model.path), _lora_of(config), None, None
    if config.critic.path:
        critic = _shape(model("critic.path", config.critic.path, AutoModel), config.model.lora)
    if config.algo.kl_coef and (config.reference.path or not config.model.lora.rank):
        reference = _shape(model("reference.path", config.reference.path) if config.reference.path else policy, None)
    rewards = [model("reward.model", source.model, AutoModel) for source in config.reward if source.model]
    engine = config.rollout.engine
    max_length = prompt_tokens + max(config.rollout.max_tokens, config.eval.max_tokens or 0)
    return Workload(
        config=config,
        dtype=dtype,
        policy=_shape(policy, lora),
        critic=critic,
        reference=reference,
        reward_parameters=sum(reward.num_parameters() for reward in rewards),
        cache_bytes_per_token=cache_bytes_per_token(policy.config, dtype),
        cache_heads=cache_heads(policy.config),
        engine_length=engine_length(policy.config, config.rollout, max_length),
        prompt_tokens=prompt_tokens,
        max_length=max_length,
        uses_vllm=engine == "vllm" or (engine == "auto" and (assume_vllm or find_spec("vllm") is not None)),
    )


def _lora_of(config: Config) -> LoraConfig:
    if not config.model.adapter:
        return config.model.lora
    saved = Path(config.model.adapter, "adapter_config.json")
    return LoraConfig(rank=json.loads(saved.read_bytes()).get("r", 64) if saved.exists() else 64)


def _shape(model: Model, lora: LoraConfig | None) -> Shape:
    """`lora` is None for a frozen model."""
    text, head = model.config.get_text_config(), model.get_output_embeddings()
    linears = {n: m.weight for n, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D) and m is not head}
    parameters = trained = model.num_parameters()
    if lora is None:
        trained = 0
    elif lora.rank:
        everywhere = lora.targets == ("all-linear",)
        trained = lora.rank * sum(sum(w.shape) for n, w in linears.items() if everywhere or n.endswith(lora.targets))
        parameters += trained
    layers, width = text.num_hidden_layers, text.hidden_size
    inner = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None) or 4 * width
    inner *= getattr(text, "num_experts_per_tok", None) or 1
    largest = max(parameter.numel() for parameter in model.parameters())
    # Two norms keep three copies each and attention about three; the MLP keeps four of its own width.
    return Shape(parameters, trained, largest, layers, width, 9 * width + 4 * inner, text.vocab_size)
