"""Every key, with its default and meaning."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, model_validator
from pydantic_core import PydanticCustomError

from rlhf.config.presets import PER_TOKEN_ADVANTAGES
from rlhf.redact import HIDDEN

FREE_FORM = ("kwargs", "chat_template_kwargs", "vllm", "deepspeed")  # mappings whose keys are the user's own
MAY_HOLD_SECRETS = (*FREE_FORM, "url", "address")


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):  # YAML reads `on` and `no` so, and Python would take them for 1 and 0
        raise PydanticCustomError("bool_as_number", "Input should be a number")
    return value


def _resume_word(value: Any) -> Any:
    words = {"true": "auto", "auto": "auto", "false": "never", "never": "never", "off": "never", "no": "never"}
    return words.get(str(value).lower(), value)


Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_bool)]
Integer = Annotated[int, BeforeValidator(_not_bool)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Beta = Annotated[Number, Field(ge=0, lt=1)]
AtLeastOne = Annotated[Integer, Field(ge=1)]
Count = Annotated[Integer, Field(ge=0)]
Strings = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else () if value is None else value),
]
Auto = Literal["auto"]
EngineName = Literal["auto", "vllm", "hf", "deepspeed"]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        """A config is often printed, and these keys may hold credentials."""
        for name, value in super().__repr_args__():
            yield name, HIDDEN if value and name in MAY_HOLD_SECRETS else value


class LoraConfig(Section):
    rank: Count = 0
    """0 trains all weights"""
    alpha: Positive | None = None
    """null is twice the rank; a raw model.adapter needs it"""
    targets: Strings = ("all-linear",)
    """module names, or all-linear"""


class ModelConfig(Section):
    path: str = ""
    """hub id or folder; for evaluate also a run's folder"""
    tokenizer: str | None = None
    """null takes the model's"""
    trust_remote_code: bool = False
    """lets the policy, critic, reference and reward models run their own code"""
    dtype: Literal["auto", "bfloat16", "float32", "float16"] = "auto"
    """auto is bfloat16 where the hardware has it; float16 is for batch jobs"""
    float32_head: bool = False
    """Compute the logits in float32 in a 16-bit model, in the trainer and the engine alike."""
    adapter: str | None = None
    """a PEFT LoRA folder, or a .pt or .safetensors file; in training, it is what is trained"""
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
    train: Strings = ()
    """a file, folder or hub id, or a list of them; for evaluate, the few-shot examples"""
    input: Strings = ()
    """the same, for generate, score and evaluate"""
    keep: Strings | None = None
    """generate and score: the columns to write again; null is all"""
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
    """exact, gsm8k, gsm8k_strict, last_number, math, format, length, auto; file.py[:name] or package.module:name"""
    model: str | None = None
    """a sequence classifier"""
    url: Annotated[str, Field(pattern=r"^https?://[^\s/]+")] | None = None
    """a server that answers as OpenRLHF's do"""
    input: Literal["auto", "chat", "text", "response"] = "auto"
    """what the classifier reads: chat | text | response; auto is chat where it has a template"""
    label: str | None = None
    """with several labels, the one whose probability is the reward"""
    weight: Number = 1.0
    """reward may be a list of sources; the reward is their weighted sum"""
    name: str | None = None
    """in the metrics; null takes the function's or model's"""
    convention: Literal["auto", "trl", "verl", "verl_batch", "openrlhf"] = "auto"
    """how the function is called; auto goes by its signature"""
    kwargs: dict[str, Any] = {}
    """more keyword arguments for the function"""
    timeout: Positive = 60.0
    """seconds a call"""
    retries: Count = 4
    """of a request to the server"""
    batch_size: AtLeastOne = 16
    """The most samples in one request to the server."""
    on_error: Literal["stop", "skip"] = "stop"
    """when a call fails or times out: stop | skip (unscored, and counted)"""
    isolate: bool = True
    """false runs a function in the trainer's process, where it can keep state and cannot be stopped"""
    workers: AtLeastOne | None = None
    """On each rank: a per-sample function's processes (null is its cores, up to 8), or requests at a time (4)."""
    pattern: str | None = None
    """fn=format: a regular expression that the whole response must match"""
    free_tokens: Count = 0
    """fn=length: each token past these costs 1, times the weight"""

    @property
    def has_source(self) -> bool:
        return bool(self.fn or self.model or self.url)

    def without_source(self) -> Self:
        return self.model_copy(update=dict.fromkeys(("fn", "model", "url", "pattern")))

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(map(bool, (self.fn, self.model, self.url))) > 1:
            raise ValueError("a source takes one of reward.fn, reward.model and reward.url; list several sources")
        if (self.fn == "format") != (self.pattern is not None):
            raise ValueError("reward.fn=format and reward.pattern go together")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise ValueError(f"reward.pattern is not a regular expression: {error}") from None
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
    """auto | vllm | hf; deepspeed for batch jobs"""
    tensor_parallel: AtLeastOne = 1
    """ranks that share one vLLM replica"""
    offload: Auto | bool = "auto"
    """move training state to the host while generating; auto leaves in place whatever fits"""
    max_logprob_gap: Auto | Positive = "auto"
    """the run stops past this; auto is 0.005 in float32, 0.15 in 16 bits (0.4 for GPT-2), 0.5 quantized"""
    vllm: dict[str, Any] = {}
    """passed to vllm.LLM"""


class RolloutConfig(SamplingConfig, EngineConfig):
    prompts: AtLeastOne = 32
    """a step, over all ranks"""
    samples: AtLeastOne = 1
    """a prompt; an algorithm that compares them defaults to 8"""
    extra_prompts: Count = 0
    """groups started beyond rollout.prompts; the rollout ends when that many are done"""
    deepspeed: dict[str, Any] = {}
    """engine=deepspeed: passed to init_inference"""


class EnvConfig(Section):
    path: str | None = None
    """an Environment class, as file.py:name or package.module:name"""
    kwargs: dict[str, Any] = {}
    """for its constructor"""
    tools: Strings = ()
    """in place of env.path: functions, each as file.py:name, that the policy may call"""
    max_turns: AtLeastOne = 4
    """of the policy; rollout.max_tokens bounds the whole episode"""
    turn_tokens: AtLeastOne | None = None
    """the most in one turn"""
    timeout: Positive = 60.0
    """seconds for a tool, or for the environment's reset or step"""


class AlgoConfig(Section):
    name: Literal["ppo", "grpo", "dr_grpo", "dapo", "rloo", "reinforce_pp", "gspo", "cispo"] = "ppo"
    """ppo | grpo | dr_grpo | dapo | rloo | reinforce_pp | gspo | cispo: a preset for the keys below"""
    advantage: str = "gae"
    """gae (with a critic) | returns | group | centered | leave_one_out | file.py:name"""
    loss: str = "clip"
    """clip | sequence_clip | gspo | cispo | file.py:name"""
    aggregation: Literal["token", "sequence", "constant"] = "token"
    """token (a mean over tokens) | sequence (of each sample's mean) | constant (by samples x max_tokens)"""
    kl_coef: NonNegative = 0.0
    """weight of the KL to the reference; at 0 no reference is built"""
    kl_in: Literal["reward", "loss"] = "reward"
    """reward | loss"""
    kl_estimator: Literal["k1", "k2", "k3"] = "k1"
    """k1 | k2 | k3"""
    kl_target: Positive | None = None
    """nats a response; when set, kl_coef adapts towards it"""
    kl_horizon: AtLeastOne = 10000
    """samples over which kl_coef adapts"""
    clip: Positive = 0.2
    """the ratio to the old policy is clipped to 1 +- this"""
    clip_high: Positive | None = None
    """in place of algo.clip above 1"""
    dual_clip: Annotated[Number, Field(gt=1)] | None = 3.0
    """bounds the ratio where the advantage is negative"""
    importance_cap: Annotated[Number, Field(ge=1)] | None = 2.0
    """cap on the weights that correct for the engine's mismatch; null turns them off"""
    correction: Literal["token", "sequence"] = "token"
    """token | sequence: what each such weight is for"""
    entropy_coef: Number = 0.0
    """weight of the entropy bonus"""
    refills: Count = 0
    """dynamic sampling: how often a flat group is replaced by a new prompt's"""
    overlong_share: Share = 0.0
    """the last part of rollout.max_tokens, over which a penalty rises from 0"""
    overlong_penalty: NonNegative = 1.0
    """at rollout.max_tokens"""
    mask_truncated: bool = False
    """leave responses that were cut off out of the loss"""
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
    max_minutes: Positive | None = None
    """then save and stop; the same command goes on"""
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
    """this and the next three are set by the memory planner when auto"""
    micro_batch_tokens: Auto | AtLeastOne = "auto"
    """tokens in one forward pass"""
    gradient_checkpointing: Auto | bool = "auto"
    """compute activations again in the backward pass"""
    offload_optimizer: Auto | bool = "auto"
    """keep the optimizer in host memory, and update there"""
    compile: Auto | bool = "auto"
    """Run the training pass through torch.compile: true, false, or auto, which does if the run is long enough."""
    deepspeed: dict[str, Any] | str = {}
    """a DeepSpeed config, or its JSON file, merged over ours"""


class CheckpointConfig(Section):
    every: Count = 50
    """steps; there is also one at the end, on a stop, and at each best evaluation"""
    keep: AtLeastOne = 2
    """the newest ones, which stay whole, as does the best"""
    older: Literal["weights", "delete"] = "weights"
    """weights (they lose only their resume state) | delete"""


class RayConfig(Section):
    workers: Count = 0
    """above 0, the job runs on that many Ray workers"""
    address: str | None = None
    """of a Ray cluster; null starts a local Ray"""


class ClusterConfig(Section):
    timeout: Annotated[Number, Field(ge=1, le=30 * 86400)] = 86400.0
    """Seconds that a rank waits for a busy one, in every process group: from 1 to 2,592,000 (30 days)."""
    peer_timeout: Annotated[Number, Field(ge=6, le=86400)] = 30.0
    """Seconds for which another host may be out of reach before the job stops: from 6 to 86,400."""


class EvalConfig(Section):
    every: Count = 0
    """steps between evaluations; there is always one before and one after training"""
    samples: AtLeastOne = 1
    """a prompt"""
    temperature: NonNegative | None = None
    """0 is greedy; null is rollout.temperature"""
    max_tokens: AtLeastOne | None = None
    """null is rollout.max_tokens"""


class GenerateConfig(Section):
    strip_think: bool = False
    """cut everything through </think>; the whole text stays in raw_responses"""
    parse: Literal["json", "python"] | None = None
    """json | python: add each response as a value, under parsed"""


class ScoreConfig(Section):
    write: Literal["scores", "best", "pairs"] = "scores"
    """scores | best (of each row's responses) | pairs (chosen and rejected)"""


class TaskConfig(Section):
    kind: Literal["generate", "choice", "loss", "perplexity"] = "generate"
    """evaluate: generate | choice | loss | perplexity"""
    shots: Count = 0
    """examples before each prompt, as many as fit"""
    sweep: str = "all"
    """of a run's checkpoints: all | latest | best | a glob"""
    category_key: str | None = None
    """the column to split the results by; null finds the usual one"""
    chunk: AtLeastOne | None = None
    """rows that a replica of any batch job does between writes; null is 256 samples' worth, or 8192 on a GPU"""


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
    """a folder, or a file for generate and score; in training, null is runs/ALGO[-N]"""
    resume: Annotated[str, BeforeValidator(_resume_word)] = "auto"
    """auto | never | a checkpoint to fork from"""
    seed: Count = 0
    """of the data order, sampling and new weights"""
    model: ModelConfig = ModelConfig()
    critic: CriticConfig = CriticConfig()
    reference: ReferenceConfig = ReferenceConfig()
    data: DataConfig = DataConfig()
    reward: Annotated[
        tuple[RewardConfig, ...], BeforeValidator(lambda value: [value] if isinstance(value, dict) else value)
    ] = ()
    rollout: RolloutConfig = RolloutConfig()
    env: EnvConfig = EnvConfig()
    algo: AlgoConfig = AlgoConfig()
    train: TrainConfig = TrainConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    generate: GenerateConfig = GenerateConfig()
    score: ScoreConfig = ScoreConfig()
    task: TaskConfig = TaskConfig()
    wandb: WandbConfig = WandbConfig()
    ray: RayConfig = RayConfig()
    cluster: ClusterConfig = ClusterConfig()
    _variables: dict[str, str] = PrivateAttr(default_factory=dict)

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that this config's values came from. For the package's own use."""
        return self._variables

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        rollout, algo, train = self.rollout, self.algo, self.train
        compares = algo.advantage not in PER_TOKEN_ADVANTAGES or algo.refills
        mistakes = {
            f"{algo.name} compares the samples of a prompt, so rollout.samples must be 2 or more": (
                compares and rollout.samples < 2
            ),
            "only algo.advantage=gae, as in PPO, has a critic: remove the critic keys": (
                algo.advantage != "gae" and self.critic != CriticConfig()
            ),
            "algo.kl_estimator=k1 has no gradient on average, so algo.kl_in=loss needs k2 or k3": (
                algo.kl_in == "loss" and algo.kl_estimator == "k1"
            ),
            "train.lr and critic.lr must fit in float32, or the first update leaves weights that are not finite": (
                max(train.lr, self.critic.lr or 0) > 3.4e38
            ),
            "set env.path or env.tools, not both": self.env.path and self.env.tools,
            "rollout.deepspeed is unused unless rollout.engine is deepspeed": (
                rollout.deepspeed and rollout.engine != "deepspeed"
            ),
            "model.float32_head needs rollout.engine=vllm or hf, since DeepSpeed's engine replaces the head": (
                self.model.float32_head and rollout.engine == "deepspeed"
            ),
            "algo.kl_target needs algo.kl_coef above 0 to start from": algo.kl_target and not algo.kl_coef,
            "reference.path is unused while algo.kl_coef is 0": self.reference.path and not algo.kl_coef,
            "train.offload_optimizer needs train.zero_stage 1 or above": (
                train.offload_optimizer is True and train.zero_stage == 0
            ),
            "eval.every needs held-out prompts. Set data.eval, or eval.every=0": self.eval.every and not self.data.eval,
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
