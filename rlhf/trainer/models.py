"""The policy, critic and reference of a run."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from rlhf.config.schema import Config
from rlhf.dist import groups
from rlhf.models.load import load_model, load_model_config
from rlhf.models.lora import add_lora, load_adapter
from rlhf.train.heads import ValueHead
from rlhf.train.learner import Learner, Scorer
from rlhf.train.network import Network
from rlhf.types import Sample


@dataclass(frozen=True)
class Models:
    policy: Learner
    critic: Learner | None  # None for GRPO, and for a value head on the policy
    reference: Scorer | None  # the policy itself, where switching its adapter off gives the starting model

    def reference_logprobs(self, samples: Sequence[Sample], temperature: float) -> list[Tensor]:
        assert self.reference
        with self.policy.network.model.disable_adapter() if self.reference is self.policy else nullcontext():
            return [outputs.logprobs for outputs in self.reference.score(samples, temperature)]


def load_policy(config: Config, dtype: torch.dtype, trainable: bool = True) -> Any:
    model = load_model(AutoModelForCausalLM, "model.path", config.model.path, dtype, config.model.trust_remote_code)
    if config.model.adapter:
        return load_adapter(model, config.model.adapter, trainable)
    return add_lora(model, config.model.lora) if config.model.lora.rank else model


def build_models(config: Config, model: Any, dtype: torch.dtype, max_length: int) -> Models:
    def ready(network: Network, role: str) -> Network:
        network.to(groups.device()).choose_layout(role, max_length)
        return network

    train, has_value_head = config.train, config.algo.name == "ppo" and not config.critic.path
    head = _value_head(model)
    network = Network(model, head if has_value_head else None, config.critic.detach)
    # Adam moves every weight by about the rate, so a value moves by about the rate times the width.
    head_lr = config.critic.lr or 1 / head.weight.numel()
    policy = Learner(ready(network, "policy"), train, dtype, train.lr, head_lr)
    critic = None
    if config.critic.path:
        lr = config.critic.lr or train.lr
        critic = Learner(ready(_load_critic(config, config.critic.path, dtype), "critic"), train, dtype, lr, lr)
    if not config.algo.kl_coef:
        return Models(policy, critic, None)
    if config.reference.path:
        trust = config.model.trust_remote_code
        frozen = load_model(AutoModelForCausalLM, "reference.path", config.reference.path, dtype, trust)
    elif config.model.lora.rank:
        return Models(policy, critic, policy)
    else:
        frozen = load_policy(config, dtype, trainable=False)
    return Models(policy, critic, Scorer(ready(Network(frozen.requires_grad_(False)), "reference"), train))


def _load_critic(config: Config, path: str, dtype: torch.dtype) -> Network:
    """A reward model's head becomes the value head. Any other starts at zero."""
    trust = config.model.trust_remote_code
    saved = load_model_config("critic.path", path, trust)
    scores = saved.num_labels == 1 and any(n.endswith("ForSequenceClassification") for n in saved.architectures or [])
    model = load_model(AutoModelForSequenceClassification if scores else AutoModel, "critic.path", path, dtype, trust)
    trunk, head = model.base_model, _value_head(model)
    if scores:
        head.load_state_dict(model.score.state_dict(), strict=False)
    return Network(add_lora(trunk, config.model.lora, task_type=None) if config.model.lora.rank else trunk, head)


def _value_head(model: Any) -> ValueHead:
    output = model.get_output_embeddings()
    return ValueHead(model.config.get_text_config().hidden_size if output is None else output.in_features)
