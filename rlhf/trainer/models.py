"""The policy, critic and reference of a run."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from rlhf.config.schema import Config
from rlhf.dist.shards import gathered
from rlhf.models.float32_head import use_float32_head
from rlhf.models.load import load_model, load_model_config
from rlhf.models.lora import add_lora, load_adapter
from rlhf.train.heads import ValueHead
from rlhf.train.learner import Learner, Scorer, Setting
from rlhf.train.network import Network
from rlhf.train.state import spread_masters
from rlhf.train.zero import loading_sharded
from rlhf.types import Sample


@dataclass(frozen=True)
class Models:
    policy: Learner
    critic: Learner | None  # None for GRPO, and for a value head on the policy
    reference: Scorer | None  # the policy itself, where switching its adapter off gives the starting model

    @property
    def learners(self) -> dict[str, Learner]:
        return {"policy": self.policy} | ({"critic": self.critic} if self.critic else {})

    def reference_logprobs(self, samples: Sequence[Sample], temperature: float) -> list[Tensor]:
        assert self.reference
        with self.policy.network.model.disable_adapter() if self.reference is self.policy else nullcontext():
            return [outputs.logprobs for outputs in self.reference.score(samples, temperature)]


def load_policy(config: Config, setting: Setting, trainable: bool = True) -> Any:
    with loading_sharded(setting.deepspeed()):
        model = _load(AutoModelForCausalLM, "model.path", config.model.path, config, setting)
        if config.model.adapter:
            model = load_adapter(model, config.model.adapter, trainable, config.model.lora.alpha)
        else:
            model = _with_new_adapter(model, config, "CAUSAL_LM")
    if config.model.float32_head:
        use_float32_head(model)
    return model


def build_models(config: Config, model: Any, setting: Setting) -> Models:
    head = _value_head(model) if config.algo.advantage == "gae" and not config.critic.path else None
    # Adam moves every weight by about the rate, so a value moves by about the rate times the width.
    head_lr = config.critic.lr or (1 / head.weight.numel() if head else 0.0)
    policy = Learner(Network(model, head, config.critic.detach), "policy", setting, config.train.lr, head_lr)
    critic = None
    if config.critic.path:
        lr = config.critic.lr or config.train.lr
        critic = Learner(_load_critic(config, config.critic.path, setting), "critic", setting, lr, lr)
    for learner in filter(None, (policy, critic)) if setting.dtype == torch.bfloat16 else ():
        spread_masters(learner, config.seed)
    if not config.algo.kl_coef:
        return Models(policy, critic, None)
    if config.reference.path:
        with loading_sharded(setting.deepspeed()):
            frozen = _load(AutoModelForCausalLM, "reference.path", config.reference.path, config, setting)
        if config.model.float32_head:
            use_float32_head(frozen)
    elif config.model.lora.rank:
        return Models(policy, critic, policy)
    else:
        frozen = load_policy(config, setting, trainable=False)
    return Models(policy, critic, Scorer(Network(frozen.requires_grad_(False)), "reference", setting))


def _load(auto_class: Any, key: str, path: str, config: Config, setting: Setting) -> Any:
    return load_model(auto_class, key, path, setting.dtype, config.model.trust_remote_code)


def _with_new_adapter(model: Any, config: Config, task_type: str | None) -> Any:
    torch.manual_seed(config.seed)  # here, since loading draws from the generator under ZeRO-3 alone
    return add_lora(model, config.model.lora, task_type) if config.model.lora.rank else model


def _load_critic(config: Config, path: str, setting: Setting) -> Network:
    """A reward model's head becomes the value head. Any other starts at zero."""
    saved = load_model_config("critic.path", path, config.model.trust_remote_code)
    scores = saved.num_labels == 1 and any(n.endswith("ForSequenceClassification") for n in saved.architectures or [])
    with loading_sharded(setting.deepspeed()):
        model = _load(AutoModelForSequenceClassification if scores else AutoModel, "critic.path", path, config, setting)
        head = _value_head(model)
        if scores:
            with gathered(model.score.parameters()):
                head.load_state_dict(model.score.state_dict(), strict=False)
        return Network(_with_new_adapter(model.base_model, config, None), head)


def _value_head(model: Any) -> ValueHead:
    output = model.get_output_embeddings()
    width = model.config.get_text_config().hidden_size if output is None else output.in_features
    return ValueHead(width).to(model.dtype)
