"""The policy, critic and reference of a run."""

from dataclasses import dataclass

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from rlhf.config.schema import Config
from rlhf.dist.deepspeed_compat import gathered
from rlhf.dist.ranks import ALONE, Ranks
from rlhf.learner.deepspeed import AdapterOff, DeepSpeedLearner, LearnerSettings, PackedScorer
from rlhf.learner.heads import ValueHead
from rlhf.learner.interface import Role
from rlhf.learner.network import Network
from rlhf.learner.schedule import Schedule
from rlhf.learner.state import spread_masters
from rlhf.learner.zero import loading_sharded
from rlhf.models.float32_head import use_float32_head
from rlhf.models.load import load_model, load_model_config
from rlhf.models.lora import add_lora, load_adapter
from rlhf.types import Model


@dataclass(frozen=True)
class Models:
    policy: DeepSpeedLearner
    critic: DeepSpeedLearner | None  # None for GRPO, and for a value head on the policy
    reference: PackedScorer | AdapterOff | None  # None without a KL term

    @property
    def learners(self) -> dict[Role, DeepSpeedLearner]:
        learners: dict[Role, DeepSpeedLearner] = {"policy": self.policy}
        if self.critic:
            learners["critic"] = self.critic
        return learners

    @property
    def beside_the_policy(self) -> list[Network]:
        return [each.network for each in (self.critic, self.reference) if isinstance(each, PackedScorer)]


def load_policy(config: Config, dtype: torch.dtype, sharded_over: Ranks = ALONE, trainable: bool = True) -> Model:
    key, path, trust = "model.path", config.model.path, config.model.trust_remote_code
    model = load_model(AutoModelForCausalLM, key, path, dtype, trust, sharded_over=sharded_over)
    if config.model.adapter:
        model = load_adapter(model, config.model.adapter, trainable, config.model.lora.alpha, sharded_over)
    else:
        model = _with_new_adapter(model, config, "CAUSAL_LM")
    if config.model.float32_head:
        use_float32_head(model)
    return model


def load_policy_for_learner(config: Config, settings: LearnerSettings, trainable: bool = True) -> Model:
    with loading_sharded(settings.deepspeed_config()):
        return load_policy(config, settings.dtype, settings.sharded_over, trainable)


def build_models(config: Config, model: Model, settings: LearnerSettings) -> Models:
    head = _value_head(model) if config.algo.advantage == "gae" and not config.critic.path else None
    # Adam moves every weight by about the rate, so a value moves by about the rate times the width.
    head_lr = config.critic.lr or (1 / head.weight.numel() if head else 0.0)
    network = Network(model, head, config.critic.detach)
    schedule = Schedule(config.train, config.train.lr, idle_steps=config.critic.warmup)
    policy = DeepSpeedLearner(network, "policy", settings, schedule, Schedule(config.train, head_lr))
    critic = None
    if config.critic.path:
        network = _load_critic(config, config.critic.path, settings)
        schedule = Schedule(config.train, config.critic.lr or config.train.lr)
        critic = DeepSpeedLearner(network, "critic", settings, schedule, schedule)
    if settings.dtype == torch.bfloat16:
        for learner in filter(None, (policy, critic)):
            spread_masters(learner, config.seed)
    return Models(policy, critic, _reference(config, policy, settings))


def _reference(config: Config, policy: DeepSpeedLearner, settings: LearnerSettings) -> PackedScorer | AdapterOff | None:
    if not config.algo.kl_coef:
        return None
    if config.reference.path:
        with loading_sharded(settings.deepspeed_config()):
            frozen = _load(AutoModelForCausalLM, "reference.path", config.reference.path, config, settings)
        if config.model.float32_head:
            use_float32_head(frozen)
    elif config.model.lora.rank:
        return AdapterOff(policy)
    else:
        frozen = load_policy_for_learner(config, settings, trainable=False)
    return PackedScorer(Network(frozen.requires_grad_(False)), "reference", settings)


def _load(auto_class: type, key: str, path: str, config: Config, settings: LearnerSettings) -> Model:
    return load_model(
        auto_class, key, path, settings.dtype, config.model.trust_remote_code, sharded_over=settings.sharded_over
    )


def _with_new_adapter(model: Model, config: Config, task_type: str | None) -> Model:
    torch.manual_seed(config.seed)  # here, since loading draws from the generator under ZeRO-3 alone
    return add_lora(model, config.model.lora, task_type) if config.model.lora.rank else model


def _load_critic(config: Config, path: str, settings: LearnerSettings) -> Network:
    """A reward model's head becomes the value head. Any other starts at zero."""
    saved = load_model_config("critic.path", path, config.model.trust_remote_code)
    scores = saved.num_labels == 1 and any(n.endswith("ForSequenceClassification") for n in saved.architectures or [])
    with loading_sharded(settings.deepspeed_config()):
        model = _load(
            AutoModelForSequenceClassification if scores else AutoModel, "critic.path", path, config, settings
        )
        head = _value_head(model)
        if scores:
            with gathered(model.score.parameters()):
                head.load_state_dict(model.score.state_dict(), strict=False)
        return Network(_with_new_adapter(model.base_model, config, None), head)


def _value_head(model: Model) -> ValueHead:
    output = model.get_output_embeddings()
    width = model.config.get_text_config().hidden_size if output is None else output.in_features
    return ValueHead(width).to(model.dtype)
