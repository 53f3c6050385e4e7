"""The policy, critic and reference of a run."""

from dataclasses import dataclass

import torch
from transformers import AutoModel, AutoModelForSequenceClassification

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
from rlhf.models.load import load_model, load_model_config, policy_class
from rlhf.models.lora import add_lora, load_adapter
from rlhf.models.vision import attach_processor, processor_of, tower_parameters
from rlhf.types import Model, Processor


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


def load_policy(
    config: Config, dtype: torch.dtype, processor: Processor | None, sharded_over: Ranks = ALONE, trainable: bool = True
) -> Model:
    """`processor` is None unless the run has images."""
    key, path, trust = "model.path", config.model.path, config.model.trust_remote_code
    auto_class = policy_class(load_model_config(key, path, trust), config.model.adapter)
    model = attach_processor(load_model(auto_class, key, path, dtype, trust, sharded_over=sharded_over), processor)
    if config.model.adapter:
        model = load_adapter(model, config.model.adapter, trainable, config.model.lora.alpha, sharded_over)
        _freeze_tower_unless_asked(model, config)
    else:
        model = _with_new_adapter(model, config, "CAUSAL_LM")
    if config.model.float32_head:
        use_float32_head(model)
    return model


def load_policy_for_learner(
    config: Config, settings: LearnerSettings, processor: Processor | None, trainable: bool = True
) -> Model:
    with loading_sharded(settings.deepspeed_config()):
        return load_policy(config, settings.dtype, processor, settings.sharded_over, trainable)


def build_models(config: Config, model: Model, settings: LearnerSettings) -> Models:
    head = _value_head(model) if config.algo.advantage == "gae" and not config.critic.path else None
    # Adam moves every weight by about the rate, so a value moves by about the rate times the width.
    head_lr = config.critic.lr or (1 / head.weight.numel() if head else 0.0)
    network = Network(model, head, config.critic.detach)
    network.replays_experts = config.algo.replay_experts
    schedule = Schedule(config.train, config.train.lr, idle_steps=config.critic.warmup)
    policy = DeepSpeedLearner(network, "policy", settings, schedule, Schedule(config.train, head_lr))
    critic = None
    if config.critic.path:
        network = _load_critic(config, config.critic.path, settings, processor_of(model))
        schedule = Schedule(config.train, config.critic.lr or config.train.lr)
        critic = DeepSpeedLearner(network, "critic", settings, schedule, schedule)
    if settings.dtype == torch.bfloat16:
        for learner in filter(None, (policy, critic)):
            spread_masters(learner, config.seed)
    return Models(policy, critic, _reference(config, policy, settings))


def _reference(config: Config, policy: DeepSpeedLearner, settings: LearnerSettings) -> PackedScorer | AdapterOff | None:
    if not config.algo.kl_coef:
        return None
    processor = processor_of(policy.network.model)
    if config.reference.path:
        frozen = _load_frozen("reference.path", config.reference.path, config, settings, processor)
    elif config.model.lora.rank:
        return AdapterOff(policy)
    else:
        frozen = load_policy_for_learner(config, settings, processor, trainable=False)
    return PackedScorer(Network(frozen.requires_grad_(False)), "reference", settings)


def _load_frozen(key: str, path: str, config: Config, settings: LearnerSettings, processor: Processor | None) -> Model:
    auto_class = policy_class(load_model_config(key, path, config.model.trust_remote_code))
    with loading_sharded(settings.deepspeed_config()):
        model = _load(auto_class, key, path, config, settings)
    if config.model.float32_head:
        use_float32_head(model)
    return attach_processor(model.requires_grad_(False), processor)


def _load(auto_class: type, key: str, path: str, config: Config, settings: LearnerSettings) -> Model:
    return load_model(
        auto_class, key, path, settings.dtype, config.model.trust_remote_code, sharded_over=settings.sharded_over
    )


def _with_new_adapter(model: Model, config: Config, task_type: str | None) -> Model:
    torch.manual_seed(config.seed)  # here, since loading draws from the generator under ZeRO-3 alone
    if config.model.lora.rank:
        return add_lora(model, config.model.lora, task_type, config.model.train_vision)
    _freeze_tower_unless_asked(model, config)
    return model


def _freeze_tower_unless_asked(model: Model, config: Config) -> None:
    """An adapter's own tensors in the tower stay trained, since only the trained ones are saved."""
    for name, parameter in tower_parameters(model).items():
        is_for_sound = "audio" in name  # no input ever reaches it
        if "lora_" not in name and (is_for_sound or not config.model.train_vision):
            parameter.requires_grad_(False)


def _load_critic(config: Config, path: str, settings: LearnerSettings, processor: Processor | None) -> Network:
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
        return Network(_with_new_adapter(attach_processor(model.base_model, processor), config, None), head)


def _value_head(model: Model) -> ValueHead:
    output = model.get_output_embeddings()
    width = model.config.get_text_config().hidden_size if output is None else output.in_features
    return ValueHead(width).to(model.dtype)
