"""The policy, critic, reference, teacher and reward models of a run."""

import copy
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import peft
import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForSequenceClassification

from rlhf.algorithms.distillation import Teacher
from rlhf.config.datasets import holds_second_policy, judges_itself
from rlhf.config.schema import Config
from rlhf.data.hints import Hints
from rlhf.data.special_tokens import also_end_at
from rlhf.distributed.deepspeed_compat import gathered
from rlhf.distributed.ranks import ALONE, Ranks
from rlhf.errors import UserError
from rlhf.inference.training_state import TrainingState
from rlhf.learner.adapter_reference import AdapterAsLoaded, AdapterOff
from rlhf.learner.heads import ChunkedHead, ValueHead
from rlhf.learner.learner import Learner
from rlhf.learner.outputs import LogprobModel
from rlhf.learner.policy_model import PolicyModel, Replay
from rlhf.learner.runner import LearnerSettings, ModelRunner
from rlhf.learner.zero import destroy_deepspeed, loading_sharded, start_deepspeed
from rlhf.models import classifier
from rlhf.models.experts import has_experts
from rlhf.models.files import files_of
from rlhf.models.finite import check_loaded_across_ranks
from rlhf.models.float32_head import use_float32_head
from rlhf.models.layers import base_model
from rlhf.models.load import load_model, load_model_config, policy_class, saved_end_ids
from rlhf.models.lora import add_lora, load_adapter, resize_for_adapter, with_adapter
from rlhf.models.quantize import is_quantized, prepare_quantized
from rlhf.models.vision import attach_processor, processor_of, tower_parameters
from rlhf.rewards.classifier import ClassifierReward
from rlhf.rewards.local_judge import LocalJudge
from rlhf.rollout.sampling import training_sampling
from rlhf.train.arguments import GivenModel
from rlhf.types import Model, Processor, Role, Tokenizer


@dataclass(frozen=True)
class Models:
    policy: Learner  # or the reward model that is trained
    critic: Learner | None  # None for GRPO, and for a value head on the policy
    reference: LogprobModel | None  # for a KL term, and for DPO
    teacher: Teacher | None
    starting_policy: LogprobModel | None  # the policy before training, where it is the reference or a judge

    @property
    def learners(self) -> dict[Role, Learner]:
        learners: dict[Role, Learner] = {"policy": self.policy}
        if self.critic:
            learners["critic"] = self.critic
        return learners

    @property
    def beside_the_policy(self) -> list[PolicyModel]:
        return [runner.policy_model for runner in self.runners if runner is not self.policy]

    @property
    def runners(self) -> list[ModelRunner]:
        models = (self.policy, self.critic, self.reference, self.teacher and self.teacher.model, self.starting_policy)
        return list(dict.fromkeys(model for model in models if isinstance(model, ModelRunner)))

    def training_state(self, config: Config, reward_models: Sequence[Model], version: int | None) -> TrainingState:
        """Returns what `infer_guard` sends to the engine, and what it may offload."""
        optimizers = [learner.optimizer for learner in self.learners.values()]
        others = [*self.beside_the_policy, *reward_models]
        weights, tokenizer = self.policy.weights(version), self.policy.tokenizer
        return TrainingState(weights, tokenizer, optimizers, others, config.data.chat_template_kwargs)


def load_policy(
    config: Config,
    given: GivenModel,
    dtype: torch.dtype,
    processor: Processor | None,
    sharded_over: Ranks = ALONE,
    trainable: bool = True,
    device: torch.device | None = None,
) -> Model:
    """`processor` is None unless the run has images. A model that was given as an object is trained in place.

    With `device`, a checkpoint goes there a tensor at a time, and is never whole in host memory.
    """
    is_reward_model = config.algo.name == "reward_model"
    if given.model is not None:
        model = _cast(given.model if trainable else copy.deepcopy(given.model), dtype)
        check_loaded_across_ranks(model, "model", config.model.path, sharded_over)
    elif is_reward_model:
        model = _load_classifier(config, dtype, sharded_over)
    else:
        model = _load_language_model(config, dtype, sharded_over, device)
    if is_reward_model:
        classifier.check_head(model, "model.path")
    attach_processor(model, processor)
    _end_where_the_teacher_does(model, config)

    task_type = "SEQ_CLS" if is_reward_model else "CAUSAL_LM"
    if config.model.adapter:
        model = load_adapter(model, config.model.adapter, trainable, config.model.lora.alpha, sharded_over)
        _freeze_tower_unless_asked(model, config)
    elif given.peft_config:
        model = _with_given_adapter(model, given.peft_config, config, task_type)
    elif not isinstance(model, peft.PeftModel):
        model = _with_new_adapter(model, config, task_type)
    if config.model.revision and isinstance(model, peft.PeftModel):
        model.active_peft_config.revision = config.model.revision  # so that the saved adapter names its exact base
    has_adapter_to_save = isinstance(model, peft.PeftModel) and not is_reward_model
    if has_adapter_to_save and given.model is not None and _was_resized(model, config):
        model.brings_embeddings = True  # its base's checkpoint does not have them
    if config.model.float32_head:
        use_float32_head(model)
    return model


def load_policy_shapes(config: Config, dtype: torch.dtype, processor: Processor | None) -> Model:
    """The policy with no weights and no adapter, for a rank that only passes its tensors on to vLLM."""
    model = _load_language_model(config, dtype, ALONE, torch.device("meta"))
    _end_where_the_teacher_does(model, config)
    model.tie_weights()  # a tensor that the checkpoint stores twice is tied only if its values can be compared
    if config.model.adapter:
        resize_for_adapter(model, config.model.adapter)
    if config.model.float32_head:
        use_float32_head(model)
    return attach_processor(model, processor)


def _end_where_the_teacher_does(model: Model, config: Config) -> None:
    """A student learns to write the teacher's end token, which its own config may not list."""
    if path := config.teacher.path:
        base = load_model_config("teacher.path", files_of(path).path, config.model.trust_remote_code)
        also_end_at(model, saved_end_ids(path, base))


def _load_language_model(config: Config, dtype: torch.dtype, sharded_over: Ranks, device: torch.device | None) -> Model:
    key, path, trust = "model.path", config.model.path, config.model.trust_remote_code
    revision = config.model.revision
    auto_class = policy_class(load_model_config(key, path, trust, revision), config.model.adapter)
    return load_model(
        auto_class, key, path, dtype, trust, (), sharded_over, revision, config.model.quantize, device_map=device
    )


def _was_resized(model: Model, config: Config) -> bool:
    if not base_model(model).name_or_path:  # it was not loaded from anywhere, so there is nothing to ask the hub for
        return False
    try:
        saved = load_model_config("model", config.model.path, config.model.trust_remote_code, config.model.revision)
    except UserError:  # its checkpoint is gone
        return False
    return saved.get_text_config().vocab_size != model.config.get_text_config().vocab_size


def load_policy_for_learner(
    config: Config, given: GivenModel, settings: LearnerSettings, processor: Processor | None, trainable: bool = True
) -> Model:
    with loading_sharded(settings.deepspeed_config()):
        return load_policy(config, given, settings.dtype, processor, settings.mesh.shards, trainable)


def build_models(
    config: Config,
    given: GivenModel,
    model: Model,
    tokenizer: Tokenizer,
    settings: LearnerSettings,
    pools_values: bool = False,
) -> Models:
    """Puts the policy under DeepSpeed, and loads the other models that the method needs."""
    processor, replay = processor_of(model), _replay(config, model)
    first_weights = other_reference = teacher = teacher_head = None
    if holds_second_policy(config):  # first, while a given model can still be copied
        first_weights = load_policy_for_learner(config, given, settings, processor, trainable=False)
        first_weights.requires_grad_(False)
    if config.reference.path:
        other_reference = _load_frozen("reference.path", config.reference.path, config, settings, processor)
    if config.teacher.path:
        teacher, teacher_head = _load_teacher(config, config.teacher.path, settings, processor)

    has_value_head = config.algo.advantage == "gae" and not config.critic.path and not config.trains_on_examples
    policy_model = PolicyModel(
        model,
        _value_head(model, pools_values) if has_value_head else None,
        detach_values=config.critic.detach,
        replay=replay,
        teacher_head=teacher_head,
    )
    policy = Learner(policy_model, tokenizer, "policy", settings)
    critic = None
    if config.critic.path:
        critic = Learner(_load_critic(config, config.critic.path, settings, processor), tokenizer, "critic", settings)

    def runner_of(frozen: Model, role: str) -> ModelRunner:  # it chooses its own experts
        return ModelRunner(PolicyModel(frozen, replay=replay._replace(experts=False)), role, settings)

    starting_policy: LogprobModel | None = None
    if first_weights is not None:
        starting_policy = runner_of(first_weights, "reference")
    elif (config.needs_reference and not config.reference.path) or judges_itself(config):
        starts_as_base = not (config.model.adapter or isinstance(given.model, peft.PeftModel))
        lora = given.peft_config
        changes_base = lora and (lora.bias != "none" or lora.init_lora_weights is not True)
        starting_policy = AdapterOff(policy) if starts_as_base and not changes_base else AdapterAsLoaded(policy)
    reference = starting_policy if config.needs_reference else None
    if other_reference is not None:
        reference = runner_of(other_reference, "reference")
    hints = Hints(config.teacher.hint, tokenizer, config.data.chat_template_kwargs) if config.teacher.hint else None
    if hints and not teacher:
        teacher = policy
        _check_plain_head(policy, "teacher.hint", config.model.path)
    return Models(policy, critic, reference, Teacher(teacher, hints) if teacher else None, starting_policy)


def _replay(config: Config, model: Model) -> Replay:
    if config.trains_on_examples:
        return Replay()
    follows_sampler = training_sampling(config, eos_ids=()).is_reproducible
    penalty = config.rollout.repetition_penalty if follows_sampler else 1.0
    return Replay(has_experts(model) and config.algo.replay_experts, penalty)


def load_reward_model(reward: ClassifierReward | LocalJudge, settings: LearnerSettings) -> None:
    if settings.mesh.shards.size == 1 or isinstance(reward, LocalJudge) or not reward.can_be_sharded:
        reward.load(settings.dtype)
        return
    with loading_sharded(settings.deepspeed_config()):
        reward.load_shards_across_ranks(settings.dtype, settings.mesh.shards)
    engine = start_deepspeed(reward.model, None, settings.deepspeed_config())
    weakref.finalize(reward, destroy_deepspeed, engine).atexit = False


def _load_teacher(
    config: Config, path: str, settings: LearnerSettings, processor: Processor | None
) -> tuple[ModelRunner, Callable[[Tensor], Tensor]]:
    """Returns the teacher, which gives hidden states, and its head, which the policy's pass applies to them."""
    model = _load_frozen("teacher.path", path, config, settings, processor)
    teacher = ModelRunner(PolicyModel(model), "teacher", settings)
    head = _check_plain_head(teacher, "teacher.path", path)
    if settings.memory.zero_stage == 3:  # it runs inside another model's pass, where ZeRO-3 would not gather it
        with gathered(head.parameters()):
            whole = nn.Linear(1, 1, bias=head.bias is not None)
            for name, parameter in head.named_parameters():
                setattr(whole, name, nn.Parameter(parameter.detach().clone(), requires_grad=False))
        head = ChunkedHead(whole, model.config.get_text_config(), config.model.float32_head)
    return teacher, head.logits


def _check_plain_head(runner: ModelRunner, key: str, path: str) -> ChunkedHead:
    head = runner.policy_model.head
    if head is None or not runner.policy_model.fast_paths.chunked_head:
        raise UserError(f"{key}: the head of '{path}' is not a plain linear layer, which distilling needs.")
    return head


def _load_frozen(key: str, path: str, config: Config, settings: LearnerSettings, processor: Processor | None) -> Model:
    files, trust, shards = files_of(path), config.model.trust_remote_code, settings.mesh.shards
    auto_class = policy_class(load_model_config(key, files.path, trust, files.revision), files.adapter)
    with loading_sharded(settings.deepspeed_config()):
        model = load_model(auto_class, key, files.path, settings.dtype, trust, (), shards, files.revision)
        if files.adapter:
            model = load_adapter(model, files.adapter, trainable=False, sharded_over=shards)
    if config.model.float32_head:
        use_float32_head(model)
    return attach_processor(model.requires_grad_(False), processor)


def _load_classifier(config: Config, dtype: torch.dtype, sharded_over: Ranks) -> Model:
    """A language model gets a new head, and a reward model keeps its own."""
    key, path, trust = "model.path", config.model.path, config.model.trust_remote_code
    revision = config.model.revision
    has_head = classifier.is_saved_classifier(load_model_config(key, path, trust, revision))
    new = () if has_head else [classifier.HEAD]
    model = load_model(
        AutoModelForSequenceClassification,
        key,
        path,
        dtype,
        trust,
        new,
        sharded_over,
        revision,
        config.model.quantize,
        num_labels=1,
    )
    if new:
        classifier.start_head(model, config.seed)
    return model


def _load(auto_class: type, key: str, path: str, config: Config, settings: LearnerSettings) -> Model:
    return load_model(
        auto_class, key, path, settings.dtype, config.model.trust_remote_code, sharded_over=settings.mesh.shards
    )


def _cast(model: Model, dtype: torch.dtype) -> Model:
    """Casts a model's parameters in place. Its buffers, such as rotary frequencies, keep their precision."""
    for parameter in model.parameters():
        if not is_quantized(parameter):
            parameter.data, parameter.grad = parameter.data.to(dtype), None
    prepare_quantized(model, dtype)
    model.config.dtype = dtype
    return model.eval()


def _with_new_adapter(model: Model, config: Config, task_type: str | None) -> Model:
    torch.manual_seed(config.seed)  # here, since loading draws from the generator under ZeRO-3 alone
    if config.model.lora.rank:
        return add_lora(model, config.model.lora, task_type, config.model.train_vision)
    _freeze_tower_unless_asked(model, config)
    return model


def _with_given_adapter(model: Model, given: peft.LoraConfig, config: Config, task_type: str) -> Model:
    torch.manual_seed(config.seed)
    lora = copy.deepcopy(given)
    lora.task_type, lora.inference_mode = task_type, False
    if not config.model.train_vision and not lora.exclude_modules:
        lora.exclude_modules = {name.rpartition(".")[0] for name in tower_parameters(model)} or None
    return with_adapter(model, lora, "peft_config")


def _freeze_tower_unless_asked(model: Model, config: Config) -> None:
    """An adapter's own tensors in the tower stay trained, since only the trained ones are saved."""
    for name, parameter in tower_parameters(model).items():
        is_for_sound = "audio" in name  # no input ever reaches it
        if "lora_" not in name and (is_for_sound or not config.model.train_vision):
            parameter.requires_grad_(False)


def _load_critic(config: Config, path: str, settings: LearnerSettings, processor: Processor | None) -> PolicyModel:
    """A reward model's head becomes the value head. Any other starts at zero."""
    saved = load_model_config("critic.path", path, config.model.trust_remote_code)
    scores = saved.num_labels == 1 and classifier.is_saved_classifier(saved)
    with loading_sharded(settings.deepspeed_config()):
        model = _load(
            AutoModelForSequenceClassification if scores else AutoModel, "critic.path", path, config, settings
        )
        head = _value_head(model)
        if scores:
            with gathered(model.score.parameters()):
                head.load_state_dict(model.score.state_dict(), strict=False)
        trunk = _with_new_adapter(attach_processor(model.base_model, processor), config, None)
        return PolicyModel(trunk, head)


def _value_head(model: Model, pools: bool = False) -> ValueHead:
    output = model.get_output_embeddings()
    width = model.config.get_text_config().hidden_size if output is None else output.in_features
    return ValueHead(width, pools).to(model.dtype)
