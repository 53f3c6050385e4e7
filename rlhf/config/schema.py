"""Every key, with its default and meaning."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):  # YAML reads `on` and `no` so, and Python would take them for 1 and 0
        raise PydanticCustomError("bool_as_number", "Input should be a number")
    return value


Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_bool)]
Integer = Annotated[int, BeforeValidator(_not_bool)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Beta = Annotated[Number, Field(ge=0, lt=1)]
AtLeastOne = Annotated[Integer, Field(ge=1)]
Count = Annotated[Integer, Field(ge=0)]
Strings = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Auto = Literal["auto"]
EngineName = Literal["auto", "vllm", "hf"]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )


class LoraConfig(Section):
    rank: Count = 0
    """0 trains all weights"""
    alpha: Positive | None = None
    """null is twice the rank"""
    targets: Strings = ("all-linear",)
    """module names, or all-linear"""


class ModelConfig(Section):
    path: str
    """hub id or folder"""
    tokenizer: str | None = None
    """null takes the model's"""
    trust_remote_code: bool = False
    """lets the policy, critic, reference and reward models run their own code"""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """auto is bfloat16 where the hardware has it"""
    adapter: str | None = None
    """a PEFT LoRA folder to go on training"""
    lora: LoraConfig = LoraConfig()

    @model_validator(mode="after")
    def _one_adapter(self) -> Self:
        if self.adapter and self.lora.rank:
            raise ValueError("model.adapter brings its own rank: set it or model.lora.rank, not both")
        return self


class CriticConfig(Section):
    path: str | None = None
    """PPO: the critic's own model; null puts a value head on the policy"""
    lr: Positive | None = None
    """null is 1 / width for a value head, and train.lr for a model"""
    warmup: Count = 0
    """steps in which only the critic trains"""
    detach: bool = True
    """false lets a value head's loss train the policy's trunk too"""


class ReferenceConfig(Section):
    path: str | None = None
    """null is the policy as it was at step 0"""


class DataConfig(Section):
    train: Strings = Field(min_length=1)
    """a file, folder or hub id, or a list of them"""
    eval: Strings | dict[str, Strings] | None = None
    """held-out prompts: the same, or a mapping of named sets"""
    prompt_key: str | None = None
    """null finds the usual column"""
    answer_key: str | None = None
    """the column that built-in graders check against; null finds the usual one"""
    chat: bool = False
    """true wraps each string as a user message"""
    chat_template: str | None = None
    """a Jinja template or its file; null takes the tokenizer's"""
    chat_template_kwargs: dict[str, Any] = {}
    """passed to the template"""
    max_prompt_tokens: AtLeastOne = 1024
    """lowered if the model's context would not hold the response too"""
    overlong: Literal["drop", "truncate", "error"] = "drop"
    """drop | truncate (keeps the end) | error"""
    shuffle: bool = True
    """a new order for each pass over the prompts"""


class RewardConfig(Section):
    fn: str | None = None
    """exact, gsm8k, last_number, file.py:name or package.module:name"""
    model: str | None = None
    """a sequence classifier"""
    input: Literal["auto", "chat", "text", "response"] = "auto"
    """what the classifier reads: chat | text | response; auto is chat where it has a template"""
    label: str | None = None
    """with several labels, the one whose probability is the reward"""
    weight: Number = 1.0
    """reward may be a list of sources; the reward is their weighted sum"""
    name: str | None = None
    """in the metrics; null takes the function's or model's"""
    on_error: Literal["stop", "skip"] = "stop"
    """when a function raises: stop | skip (its batch is unscored, and counted)"""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.fn is None) == (self.model is None):
            raise ValueError("each source needs exactly one of reward.fn and reward.model")
        return self


class SamplingConfig(Section):
    max_tokens: AtLeastOne = 256
    """new tokens in a response"""
    temperature: NonNegative = 1.0
    """the trainer's log-probabilities use it too"""
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    """1 keeps every token"""
    top_k: Annotated[Integer, Field(ge=-1)] = 0
    """0 keeps every token"""
    repetition_penalty: Positive = 1.0
    """1 is none"""
    stop: Strings = ()
    """strings that end a response"""

    @model_validator(mode="after")
    def _no_empty_stop(self) -> Self:
        if "" in self.stop:
            raise ValueError("a stop string is empty")
        return self


class EngineConfig(Section):
    engine: EngineName = "auto"
    """auto | vllm | hf"""
    tensor_parallel: AtLeastOne = 1
    """ranks that share one vLLM replica"""
    offload: Auto | bool = "auto"
    """move training state to the host while generating; auto does on a GPU"""
    max_logprob_gap: Auto | Positive = "auto"
    """the run stops past this; auto is 0.005 in float32, 0.15 in 16 bits, 0.5 quantized"""
    vllm: dict[str, Any] = {}
    """passed to vllm.LLM"""


class RolloutConfig(SamplingConfig, EngineConfig):
    prompts: AtLeastOne = 32
    """a step, over all ranks"""
    samples: AtLeastOne = 1
    """a prompt; GRPO defaults to 8"""


class AlgoConfig(Section):
    name: Literal["ppo", "grpo"] = "ppo"
    """ppo | grpo; the launcher sets the default"""
    kl_coef: NonNegative = 0.0
    """weight of the KL to the reference; at 0 no reference is built"""
    kl_target: Positive | None = None
    """nats a response; when set, kl_coef adapts towards it"""
    kl_horizon: AtLeastOne = 10000
    """samples over which kl_coef adapts"""
    clip: Positive = 0.2
    """the ratio to the old policy is clipped to 1 +- this"""
    dual_clip: Annotated[Number, Field(gt=1)] | None = 3.0
    """bounds the ratio where the advantage is negative"""
    importance_cap: Annotated[Number, Field(ge=1)] | None = 2.0
    """cap on the weights that correct for the engine's mismatch; null turns them off"""
    gamma: Share = 1.0
    """PPO: discount"""
    lam: Share = 0.95
    """PPO: GAE lambda"""
    value_clip: Positive | None = 0.2
    """PPO: how far a value may move from the old one"""
    value_coef: Positive = 0.5
    """PPO with critic.detach=false: weight of the value loss beside the policy's"""


class TrainConfig(Section):
    steps: AtLeastOne = 100
    """each is one rollout and its updates"""
    lr: NonNegative = 1e-6
    """AdamW's; LoRA defaults to 1e-5"""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """constant | linear | cosine"""
    warmup: Count = 0
    """steps over which the learning rate rises"""
    weight_decay: NonNegative = 0.0
    """AdamW's"""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's"""
    max_grad_norm: NonNegative = 1.0
    """0 turns clipping off"""
    epochs: AtLeastOne = 1
    """passes over a step's samples"""
    minibatches: AtLeastOne = 1
    """updates a pass"""
    zero_stage: Literal["auto", 0, 1, 2, 3] = "auto"
    """auto is 0 for one rank in float32, else 2"""
    micro_batch_tokens: Auto | AtLeastOne = "auto"
    """tokens in one forward pass; auto is 2048 on CPU and 4096 on a GPU"""


class EvalConfig(Section):
    every: Count = 0
    """steps between evaluations; there is always one before and one after training"""
    samples: AtLeastOne = 1
    """a prompt"""
    temperature: NonNegative | None = None
    """0 is greedy; null is rollout.temperature"""
    max_tokens: AtLeastOne | None = None
    """null is rollout.max_tokens"""


class WandbConfig(Section):
    # YAML reads `off` as false.
    mode: Annotated[
        Literal["auto", "online", "offline", "disabled"],
        BeforeValidator(lambda mode: "disabled" if mode in (False, "off") else mode),
    ] = "auto"
    """auto (online when logged in, else offline) | online | offline | disabled"""
    project: str = "rlhf"
    entity: str | None = None
    name: str | None = None
    """null is the name of the run's folder"""
    group: str | None = None
    tags: Strings = ()


class Config(Section):
    output: str | None = None
    """the run's folder; null takes the first free one of runs/ALGO, runs/ALGO-2, ..."""
    seed: Count = 0
    """of the data order, sampling and new weights"""
    model: ModelConfig
    critic: CriticConfig = CriticConfig()
    reference: ReferenceConfig = ReferenceConfig()
    data: DataConfig
    reward: Annotated[
        tuple[RewardConfig, ...], BeforeValidator(lambda value: [value] if isinstance(value, dict) else value)
    ] = ()
    rollout: RolloutConfig = RolloutConfig()
    algo: AlgoConfig = AlgoConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    wandb: WandbConfig = WandbConfig()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        rollout, algo, train = self.rollout, self.algo, self.train
        grpo = algo.name == "grpo"
        mistakes = {
            "GRPO compares the samples of a prompt, so rollout.samples must be 2 or more": grpo and rollout.samples < 2,
            "GRPO has no critic: remove the critic keys or use PPO": grpo and self.critic != CriticConfig(),
            "training needs rollout.temperature above 0; eval.temperature may be 0": rollout.temperature == 0,
            "algo.kl_target needs algo.kl_coef above 0 to start from": algo.kl_target and not algo.kl_coef,
            "reference.path is unused while algo.kl_coef is 0": self.reference.path and not algo.kl_coef,
            "eval.every needs held-out prompts in data.eval": self.eval.every and not self.data.eval,
            "eval.samples above 1 would repeat one answer at eval.temperature 0": (
                self.eval.samples > 1 and self.eval.temperature == 0
            ),
            "train.minibatches is more than a step's samples (rollout.prompts x rollout.samples)": (
                train.minibatches > rollout.prompts * rollout.samples
            ),
        }
        for message, made in mistakes.items():
            if made:
                raise ValueError(message)
        return self
