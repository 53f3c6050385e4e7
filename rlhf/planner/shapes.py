"""The sizes that decide a run's memory, found without loading any weights."""

import copy
import json
import math
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import AutoModel

from rlhf.config.datasets import all_reward_configs, all_sets, holds_second_policy
from rlhf.config.schema import Config, LoraConfig
from rlhf.errors import UserError
from rlhf.inference.cache_shape import CacheShape, cache_shape
from rlhf.inference.shared_weights import why_not_shared
from rlhf.inference.vllm_options import engine_length
from rlhf.models.classifier import can_be_sharded
from rlhf.models.classifier_adapter import base_path
from rlhf.models.experts import expert_weights, has_experts, stacked_experts
from rlhf.models.files import files_of
from rlhf.models.load import load_model_config, policy_class
from rlhf.models.lora import target_layers
from rlhf.models.quantize import BYTES_PER_WEIGHT, is_4bit, quantization_of
from rlhf.models.vision import tower_parameters
from rlhf.types import Architecture, Model

_ASSUMED_ADAPTER_RANK = 64  # of an adapter whose config is not on this machine
_RECURRENCE_CHUNK_TOKENS, _RECURRENCE_COPIES = 64, 30
_PATCHES_A_TOKEN = 16  # as in Gemma 3 and SmolVLM. Qwen-VL merges 4.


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
    is_adapter: bool
    adapted_experts: int  # their weights, which each pass makes anew with the adapter merged in
    tower: int  # the parameters that only images and sound need
    tower_activations: int  # what the tower needs for each of an image's tokens: one layer's, or if trained, all
    chunked_activations: int  # the part of `layer_activations` that is in feed-forward layers which can run in chunks
    linear: int  # the parameters in linear layers, but for the head
    linear_sides: int  # the inputs and outputs of those layers, added up
    heads: int  # of attention
    needs_whole_sequences: str | None  # the part of the model that does, if any
    experts: int  # in a layer, or 0 if it has none that ranks can split
    layer_experts: int  # the parameters of one layer's experts
    routed_width: int  # the elements that a token sends to its experts
    quantized: int = 0  # how many of the parameters are in 4 bits

    def bytes(self, dtype: torch.dtype) -> float:
        return (self.parameters - self.quantized) * dtype.itemsize + self.quantized * BYTES_PER_WEIGHT

    @property
    def trained_in_matrices(self) -> int:
        return self.trained if self.is_adapter else min(self.linear, self.trained)

    def with_adapter(self, rank: int) -> "Shape":
        trained = rank * self.linear_sides
        return replace(self, parameters=self.parameters + trained, trained=trained, is_adapter=True)

    def in_4_bits(self) -> "Shape":
        return replace(self, quantized=self.linear)


@dataclass(frozen=True)
class Workload:
    """A run's models and lengths: all that the planner needs, apart from the machine."""

    config: Config
    dtype: torch.dtype
    policy: Shape
    critic: Shape | None
    reference: Shape | None
    shardable_reward_parameters: int  # of the reward models that ZeRO-3 shards
    whole_reward_parameters: int
    cache: CacheShape
    engine_length: int  # the context that the engine is started with
    small_engine_length: int
    prompt_tokens: int  # of the longest prompt
    max_length: int  # of a prompt with its response
    uses_vllm: bool
    has_experts: bool
    sharing_obstacle: str | None = None  # why vLLM cannot read the trainer's weights, whatever the memory plan
    has_agent: bool = False
    images: int = 0  # the most in one prompt
    teacher: Shape | None = None
    mean_example_tokens: float | None = None  # for a method that trains on a data set

    @property
    def has_4_bits(self) -> bool:
        return any(shape.quantized for shape in (*self.learners, self.reference, self.teacher) if shape)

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


def workload_of(
    config: Config,
    dtype: torch.dtype,
    prompt_tokens: int,
    assume_vllm: bool = False,
    architecture: Architecture | None = None,
) -> Workload:
    """`prompt_tokens` is the length of the longest prompt, or of the longest example.

    `assume_vllm` plans for a machine that has vLLM installed. `architecture` is that of a policy given as an object.
    """
    if config.trains_on_examples:  # a batch of examples takes what as many groups of one or two samples would
        sides = 2 if config.trains_on_pairs else 1
        keys = {"prompts": config.train.batch_size, "samples": sides, "max_tokens": prompt_tokens, "engine": "hf"}
        config, prompt_tokens = config.model_copy(update={"rollout": config.rollout.model_copy(update=keys)}), 0

    def skeleton(key: str, path: str, has_lm_head: bool = True) -> Model:
        trust = config.model.trust_remote_code
        given, revision = (architecture, config.model.revision) if key == "model.path" else (None, None)
        saved = copy.deepcopy(given) if given else load_model_config(key, path, trust, revision)
        auto_class = policy_class(saved, config.model.adapter) if has_lm_head else AutoModel
        with torch.device("meta"):
            return auto_class.from_config(saved, trust_remote_code=trust)

    policy = skeleton("model.path", config.model.path, has_lm_head=config.algo.name != "reward_model")
    lora = _lora_of(config)
    critic = reference = None
    if config.critic.path:
        critic = _shape(
            skeleton("critic.path", config.critic.path, has_lm_head=False), config.model.lora, config.model.train_vision
        )
    if config.reference.path:
        reference = _shape(skeleton("reference.path", config.reference.path), None)
    elif holds_second_policy(config):
        reference = _shape(policy, None)
    sources = all_reward_configs(config)
    reward_paths = [base_path(source.model) for source in sources if source.model]
    rewards = [skeleton("reward.model", path, has_lm_head=False) for path in reward_paths]
    shardable = [reward for reward in rewards if can_be_sharded(reward.config)]
    whole = [reward for reward in rewards if reward not in shardable]
    whole += [skeleton("reward.judge", path) for path in {source.local_judge for source in sources} if path]
    if config.reference.path and holds_second_policy(config):  # it judges, beside the reference
        shardable.append(policy)
    policy_shape = _shape(policy, lora, config.model.train_vision)
    if config.model.quantize:
        policy_shape = policy_shape.in_4_bits()
    if policy_shape.quantized and not lora.rank:
        raise UserError("A model in 4 bits is trained through an adapter (QLoRA). Set model.lora.rank, such as to 16.")
    engine = config.rollout.engine
    max_length = prompt_tokens + max(config.rollout.max_tokens, config.eval.max_tokens or 0)
    return Workload(
        config=config,
        dtype=dtype,
        policy=policy_shape,
        critic=critic,
        reference=reference,
        teacher=_shape(skeleton("teacher.path", files_of(config.teacher.path).path), None)
        if config.teacher.path
        else None,
        shardable_reward_parameters=sum(reward.num_parameters() for reward in shardable),
        whole_reward_parameters=sum(reward.num_parameters() for reward in whole),
        cache=cache_shape(policy.config, dtype),
        engine_length=engine_length(policy.config, config.rollout, max_length),
        small_engine_length=engine_length(policy.config, config.rollout, max_length, is_small=True),
        prompt_tokens=prompt_tokens,
        max_length=max_length,
        uses_vllm=engine == "vllm" or (engine == "auto" and (assume_vllm or find_spec("vllm") is not None)),
        has_experts=bool(expert_weights(policy)),
        sharing_obstacle=_sharing_obstacle(config, policy),
        has_agent=any(dataset.env.has_agent for dataset in all_sets(config)),
    )


def _sharing_obstacle(config: Config, policy: Model) -> str | None:
    if config.rollout.dedicated_ranks:
        return "rollout.dedicated_ranks puts the engine on other ranks"
    return why_not_shared(policy, config.rollout)


def _lora_of(config: Config) -> LoraConfig:
    if not config.model.adapter:
        return config.model.lora
    saved = Path(config.model.adapter, "adapter_config.json")
    adapter_config = json.loads(saved.read_bytes()) if saved.exists() else {}
    has_experts = bool(adapter_config.get("target_parameters"))
    return LoraConfig(rank=adapter_config.get("r", _ASSUMED_ADAPTER_RANK), experts=has_experts)


def _shape(model: Model, lora: LoraConfig | None, trains_tower: bool = False) -> Shape:
    """`lora` is None for a frozen model."""
    parameters, text = model.num_parameters(), model.config.get_text_config()
    tower = sum(parameter.numel() for parameter in tower_parameters(model).values())
    experts = list(expert_weights(model).values()) if lora and lora.experts else []
    if lora is None:
        trained = 0
    elif lora.rank:
        trained = lora.rank * sum(
            sum(layer.weight.shape) for layer in target_layers(model, lora, trains_tower).values()
        )
        trained += lora.rank * sum(len(weight) * sum(weight.shape[1:]) for weight in experts)
        parameters += trained
    else:
        trained = parameters if trains_tower else parameters - tower
    linear, stacked = target_layers(model, LoraConfig(), with_tower=True), stacked_experts(model)
    skipped = quantization_of(model.config).get("llm_int8_skip_modules") or ()
    quantized = [layer for name, layer in linear.items() if not any(word in name for word in skipped)]
    return Shape(
        parameters=parameters,
        trained=trained,
        largest_tensor=max(parameter.numel() for parameter in model.parameters()),
        layers=text.num_hidden_layers,
        width=text.hidden_size,
        layer_activations=_layer_activations(text),
        vocabulary=0 if model.get_output_embeddings() is None else text.vocab_size,
        is_adapter=bool(lora and lora.rank),
        adapted_experts=sum(weight.numel() for weight in experts),
        tower=tower,
        tower_activations=_tower_activations(model.config, trains_tower) if tower else 0,
        chunked_activations=0 if has_experts(model) else 4 * _mlp_width(text),
        linear=sum(layer.weight.numel() for layer in linear.values()),
        linear_sides=sum(sum(layer.weight.shape) for layer in linear.values()),
        heads=getattr(text, "num_attention_heads", 1),
        needs_whole_sequences=_part_that_needs_whole_sequences(model),
        experts=math.gcd(*(len(next(module.parameters())) for module in stacked)),
        layer_experts=max((sum(weight.numel() for weight in module.parameters()) for module in stacked), default=0),
        routed_width=_active_experts(text) * text.hidden_size,
        quantized=sum(layer.weight.numel() for layer in quantized) if is_4bit(model.config) else 0,
    )


def _part_that_needs_whole_sequences(model: Model) -> str | None:
    if cache_shape(model.config, torch.float32).recurrent_layers:
        return "recurrent layers"
    kinds = " ".join(str(getattr(module, "rope_type", "")) for module in model.modules())
    return "rotary frequencies, which follow the length," if "dynamic" in kinds or "longrope" in kinds else None


def _active_experts(text: Architecture) -> int:
    sizes = text.to_dict()
    return sizes.get("num_experts_per_tok") or sizes.get("top_k_experts") or 0


def _mlp_width(text: Architecture) -> int:
    of_an_expert = text.to_dict().get("moe_intermediate_size")
    return of_an_expert or getattr(text, "intermediate_size", None) or 4 * text.hidden_size


def _layer_activations(text: Architecture) -> int:
    """The mean over the layers. Two norms and attention keep three copies each; an MLP keeps four of its width."""
    sizes, width, mlp_width = text.to_dict(), text.hidden_size, _mlp_width(text)
    active, mlp = _active_experts(text), 4 * mlp_width
    if active and (sizes.get("enable_moe_block") is not False):
        shared_width = sizes.get("shared_expert_intermediate_size") or sizes.get("shared_intermediate_size") or 0
        shared_width += (sizes.get("n_shared_experts") or 0) * mlp_width
        mlp = (
            active * (mlp + 2 * width) + 4 * shared_width
        )  # each chosen expert gets a copy of the token, and gives one
    cache = cache_shape(text, torch.float32)
    # A recurrence keeps its state once in each chunk of tokens, and float32 copies of its inputs.
    recurrence = cache.layer_state_bytes // _RECURRENCE_CHUNK_TOKENS + _RECURRENCE_COPIES * width
    return 9 * width + mlp + recurrence * min(cache.recurrent_layers, text.num_hidden_layers) // text.num_hidden_layers


def _tower_activations(config: Architecture, is_trained: bool) -> int:
    sizes = config.vision_config.to_dict() if getattr(config, "vision_config", None) else {}
    width = sizes.get("embed_dim") or sizes.get("hidden_size") or 0
    layers = (sizes.get("num_hidden_layers") or sizes.get("depth") or 1) if is_trained else 1
    return _PATCHES_A_TOKEN * layers * (9 * width + 2 * (sizes.get("intermediate_size") or 4 * width))
