"""The sizes that decide a run's memory, found without loading any weights."""

import json
import math
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from rlhf.config.schema import Config, LoraConfig
from rlhf.engines.vllm_options import cache_bytes_per_token, cache_heads, engine_length
from rlhf.models.load import load_model_config
from rlhf.types import Model

_ASSUMED_ADAPTER_RANK = 64  # of an adapter whose config is not on this machine


@dataclass(frozen=True)
class Shape:
    """The sizes of one model, in elements."""

    parameters: int
    trained: int  # how many of the parameters are trained
    largest_tensor: int
    layers: int
    width: int
    layer_activations: int  # what one layer keeps of each token for the backward pass
    vocabulary: int

    @property
    def is_adapter(self) -> bool:
        return 0 < self.trained < self.parameters


@dataclass(frozen=True)
class Workload:
    """A run's models and lengths: all that the planner needs, apart from the machine."""

    config: Config
    dtype: torch.dtype
    policy: Shape
    critic: Shape | None
    reference: Shape | None
    reward_parameters: int
    cache_bytes_per_token: int
    cache_heads: int  # of keys and values
    engine_length: int  # the context that the engine is started with
    prompt_tokens: int  # of the longest prompt
    max_length: int  # of a prompt with its response
    uses_vllm: bool
    has_agent: bool = False

    @property
    def learners(self) -> list[Shape]:
        return [self.policy, self.critic] if self.critic else [self.policy]

    def groups_per_replica(self, ranks: int) -> int:
        """The most that one engine has in flight. `ranks` counts the training ranks."""
        rollout = self.config.rollout
        in_flight = rollout.prompts * (1 + rollout.max_staleness) + rollout.extra_prompts
        return math.ceil(in_flight / (rollout.dedicated_ranks or ranks)) * rollout.tensor_parallel

    @property
    def group_tokens(self) -> int:
        """The most tokens in a packed group, which holds its prompt once. An agent may fill the context by itself."""
        if self.has_agent:
            return self.config.rollout.samples * self.max_length
        return self.prompt_tokens + self.config.rollout.samples * self.config.rollout.max_tokens


def workload_of(config: Config, dtype: torch.dtype, prompt_tokens: int, assume_vllm: bool = False) -> Workload:
    """`prompt_tokens` is the longest prompt's length. `assume_vllm` plans for a machine that has vLLM installed."""

    def skeleton(key: str, path: str, has_lm_head: bool = True) -> Model:
        auto_class = AutoModelForCausalLM if has_lm_head else AutoModel
        trust = config.model.trust_remote_code
        with torch.device("meta"):
            return auto_class.from_config(load_model_config(key, path, trust), trust_remote_code=trust)

    policy = skeleton("model.path", config.model.path)
    lora = _lora_of(config)
    critic = reference = None
    if config.critic.path:
        critic = _shape(skeleton("critic.path", config.critic.path, has_lm_head=False), config.model.lora)
    if config.algo.kl_coef and config.reference.path:
        reference = _shape(skeleton("reference.path", config.reference.path), None)
    elif config.algo.kl_coef and not config.model.lora.rank:  # a new adapter's reference is the policy without it
        reference = _shape(policy, None)
    rewards = [skeleton("reward.model", source.model, has_lm_head=False) for source in config.reward if source.model]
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
        has_agent=bool(config.env.agent),
    )


def _lora_of(config: Config) -> LoraConfig:
    if not config.model.adapter:
        return config.model.lora
    saved = Path(config.model.adapter, "adapter_config.json")
    adapter_config = json.loads(saved.read_bytes()) if saved.exists() else {}
    return LoraConfig(rank=adapter_config.get("r", _ASSUMED_ADAPTER_RANK))


def _shape(model: Model, lora: LoraConfig | None) -> Shape:
    """`lora` is None for a frozen model."""
    parameters = model.num_parameters()
    if lora is None:
        trained = 0
    elif lora.rank:
        trained = _adapter_parameters(model, lora)
        parameters += trained
    else:
        trained = parameters
    text = model.config.get_text_config()
    width = text.hidden_size
    mlp_width = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None) or 4 * width
    mlp_width *= getattr(text, "num_experts_per_tok", None) or 1
    return Shape(
        parameters=parameters,
        trained=trained,
        largest_tensor=max(parameter.numel() for parameter in model.parameters()),
        layers=text.num_hidden_layers,
        width=width,
        # Two norms keep three copies each and attention about three; the MLP keeps four of its own width.
        layer_activations=9 * width + 4 * mlp_width,
        vocabulary=text.vocab_size,
    )


def _adapter_parameters(model: Model, lora: LoraConfig) -> int:
    head = model.get_output_embeddings()
    total = 0
    for name, module in model.named_modules():
        is_linear = isinstance(module, nn.Linear | Conv1D) and module is not head
        if is_linear and (lora.targets == ("all-linear",) or name.endswith(lora.targets)):
            total += lora.rank * sum(module.weight.shape)
    return total
