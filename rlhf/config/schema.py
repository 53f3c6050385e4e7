"""Every key, with its default and its help line.

A key's docstring is shown by `rlhf --help` and in docs/configuration.md, so it must make sense with nothing around it.
A validator's message ends without a full stop, which `load.py` adds.
The marks of `marks.py` say which methods use a key, and whether it may change on a resume.
"""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, model_validator
from pydantic_core import PydanticCustomError

from rlhf.config.marks import (
    ALL_METHODS,
    BY_CONTENT,
    DPO,
    LANGUAGE_MODELS,
    MAY_CHANGE,
    RL,
    RL_AND_DPO,
    SAMPLING,
    SUPERVISED,
)
from rlhf.config.presets import DPO_LOSSES, ON_EXAMPLES, WITHOUT_GROUPS, names_user_code
from rlhf.utils.redact import HIDDEN

# Mappings whose keys are the user's own.
FREE_FORM = ("kwargs", "chat_template_kwargs", "processor_kwargs", "vllm", "deepspeed")
MAY_HOLD_SECRETS = (*FREE_FORM, "url", "address", "api_key", "judge", "mcp", "openenv")
JUDGE_KEYS = ("judge_model", "api_key", "rubric", "compare")
PROGRAM_SECONDS = 10.0  # the default reward.timeout of reward.fn=code
USUAL_PROMPT_TOKENS = 1024  # what is planned for where the prompts cannot be read beforehand
_FLOAT32_MAX = 3.4e38


def _not_bool(value: object) -> object:
    if isinstance(value, bool):  # YAML reads `on` and `no` as booleans, which would pass for 1 and 0
        raise PydanticCustomError("bool_as_number", "Input should be a number")
    return value


def _resume_word(value: object) -> object:
    """Accepts the usual ways to say yes and no. Any other value is the path of a checkpoint."""
    words = {"true": "auto", "auto": "auto", "false": "never", "never": "never", "off": "never", "no": "never"}
    return words.get(str(value).lower(), value)


def _as_strings(value: object) -> object:
    if value is None:
        return ()
    return [value] if isinstance(value, str) else value


def _as_reward_list(value: object) -> object:
    return [value] if isinstance(value, dict) else value


def _wandb_mode(value: object) -> object:
    return "disabled" if value in (False, "off") else value  # YAML reads `off` as false


Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_bool)]
Integer = Annotated[int, BeforeValidator(_not_bool)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Beta = Annotated[Number, Field(ge=0, lt=1)]
AtLeastOne = Annotated[Integer, Field(ge=1)]
Count = Annotated[Integer, Field(ge=0)]
Strings = Annotated[tuple[str, ...], BeforeValidator(_as_strings)]
NamedSets = dict[str, Strings | dict[str, Any]]  # `datasets.py` checks each set's own keys
Url = Annotated[str, Field(pattern=r"^https?://[^\s/]+")]
Auto = Literal["auto"]
EngineName = Literal["auto", "vllm", "hf", "deepspeed"]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    def __repr_args__(self) -> Iterator[tuple[str | None, object]]:
        """Hides the keys that may hold credentials, since a config is often printed."""
        for name, value in super().__repr_args__():
            is_a_set_with_keys = name in ("train", "eval") and isinstance(value, dict)
            is_hidden = value and (name in MAY_HOLD_SECRETS or is_a_set_with_keys)
            yield name, HIDDEN if is_hidden else value


class LoraConfig(Section):
    rank: Count = 0
    """Rank of a new LoRA adapter, which is trained in place of the model's weights. With 0, all weights are trained."""
    alpha: Positive | None = None
    """LoRA's alpha, which scales the adapter's update by alpha / rank. The default is twice the rank. It is required
    when model.adapter is a file of tensors."""
    targets: Strings = ("all-linear",)
    """Names of the modules that get a LoRA adapter. The name all-linear stands for every linear layer but the output
    head."""
    experts: bool = False
    """Give the experts of a mixture of experts LoRA adapters too, one for each expert. By default they are frozen."""


class ModelConfig(Section):
    path: str = ""
    """Hub id or folder of the policy model. For the evaluate command, it may also be a training run's folder."""
    revision: Annotated[str | None, BY_CONTENT] = None
    """Branch, tag or commit of model.path on the hub, for the model and its tokenizer. The default is the main
    branch."""
    tokenizer: str | None = None
    """Hub id or folder of the policy's tokenizer. The default is the tokenizer saved with model.adapter, or else with
    model.path."""
    trust_remote_code: Annotated[bool, MAY_CHANGE] = False
    """Allow the policy, critic, reference and reward models to run the code that comes with them."""
    dtype: Annotated[Literal["auto", "bfloat16", "float32", "float16"], MAY_CHANGE] = "auto"
    """Precision of the models: bfloat16, float32, or float16, which is for batch jobs only. With auto, it is bfloat16
    where the hardware supports that, and float32 elsewhere."""
    quantize: Literal["nf4"] | None = None
    """With nf4, hold the policy's linear layers in 4 bits, and train a LoRA adapter on them (QLoRA). A checkpoint that
    bitsandbytes has quantized already needs no key."""
    float32_head: Annotated[bool, LANGUAGE_MODELS, MAY_CHANGE] = False
    """Compute a 16-bit model's logits in float32, in both the trainer and the generation engine."""
    adapter: str | None = None
    """A saved LoRA adapter to put on the model, as a PEFT folder or as a .pt or .safetensors file. In training, only
    this adapter is trained."""
    lora: LoraConfig = LoraConfig()
    train_vision: Annotated[bool, LANGUAGE_MODELS] = False
    """Train a vision-language model's vision tower and projector too, or with LoRA give them adapters. By default they
    are frozen."""
    processor_kwargs: Annotated[dict[str, object], LANGUAGE_MODELS] = {}
    """Settings for the processor of a vision-language model, such as do_image_splitting. They are saved with the
    trained model."""

    def revision_of(self, path: str) -> str | None:
        """model.revision if `path` is model.path, and otherwise None. This is not a public interface."""
        return self.revision if path == self.path else None

    @model_validator(mode="after")
    def _check_revision(self) -> Self:
        if self.revision and os.path.exists(self.path):
            raise ValueError(f"model.revision is for a model on the hub, but '{self.path}' is a folder. Remove it")
        return self

    @model_validator(mode="after")
    def _check_adapter(self) -> Self:
        if self.adapter and self.lora.rank:
            raise ValueError(
                "model.adapter and model.lora.rank are both set, but a saved adapter already has a rank. "
                "Remove model.lora.rank to use the saved adapter, or model.adapter to train a new one"
            )
        if self.lora.experts and not self.lora.rank:
            raise ValueError("model.lora.experts is for a new adapter. Set model.lora.rank, or remove it")
        return self


class CriticConfig(Section):
    path: str | None = None
    """Hub id or folder of a separate critic model for PPO. By default, the critic is a value head on the policy."""
    lr: Positive | None = None
    """Learning rate of PPO's critic. The default is 2 / hidden size for a value head, or half that without pooling,
    and train.lr for a separate model."""
    pooling: Auto | bool = "auto"
    """Let PPO's value head read the mean of the response's hidden states so far, beside the latest: true, false or
    auto. With auto it does, unless the run resumes from a checkpoint whose head does not."""
    warmup: Count = 0
    """Steps at the start of a PPO run in which only the critic is trained."""
    detach: bool = True
    """Keep the gradient of PPO's value head out of the policy. With false, the value loss also trains the layers that
    the two share."""


class ReferenceConfig(Section):
    path: str | None = None
    """Hub id or folder of the reference model, for the KL penalty or for dpo. The default is the policy as it was
    before training."""


class TeacherConfig(Section):
    path: str | None = None
    """Hub id or folder of the model to distil from, or the folder of a LoRA adapter, which names its base. It must have
    the policy's tokenizer."""
    hint: str | None = None
    """A column whose text the teacher reads with the prompt, and the student does not. Without teacher.path, the
    teacher is the policy itself (self-distillation)."""


class DataConfig(Section):
    train: Annotated[Strings | NamedSets, BY_CONTENT] = ()
    """Training prompts or examples, as a file, a folder or a hub id, or a list of them. A mapping gives named sets,
    each such a value, or the keys path, weight, reward and env. The evaluate command takes its few-shot examples from
    here."""
    input: Annotated[Strings, MAY_CHANGE] = ()
    """Input rows for the generate, score and evaluate commands, as a file, a folder or a hub id, or a list of them."""
    keep: Annotated[Strings | None, MAY_CHANGE] = None
    """Input columns that the generate and score commands copy to their output. By default, all are copied."""
    eval: Annotated[Strings | NamedSets | None, BY_CONTENT] = None
    """Held-out rows that are evaluated during training, as a file, a folder or a hub id, or a list of them. A
    mapping gives named sets, as in data.train. Each has the reward and the env of the training set of its name, unless
    it has its own."""
    prompt_key: str | None = None
    """Column that holds the prompt. By default, common names such as prompt and question are tried."""
    answer_key: str | None = None
    """Column that holds the gold answer for the built-in graders, or the completion for sft. By default, common names
    such as answer are tried."""
    ignore: Annotated[Strings, BY_CONTENT] = ()
    """Columns, and fields of messages, that are neither read nor named as unused. A reward still gets such a column."""
    chat: bool = False
    """Wrap each plain-text prompt as a user message, so that the chat template is applied to it."""
    chat_template: Annotated[str | None, BY_CONTENT] = None
    """A Jinja chat template, or the path of a file that holds one. The default is the tokenizer's template."""
    chat_template_kwargs: Annotated[dict[str, Any], BY_CONTENT] = {}
    """Extra variables to pass to the chat template. A row's own take their place."""
    max_prompt_tokens: Annotated[AtLeastOne | None, SAMPLING] = None
    """Maximum length of a prompt, in tokens. By default, and at most, it is what the model's context holds beside the
    response."""
    max_tokens: Annotated[Annotated[Integer, Field(ge=4)] | None, SUPERVISED] = None
    """Maximum length of a whole example for sft, reward-model and dpo, in tokens. By default, and at most, it is the
    model's context."""
    overlong: Literal["drop", "truncate", "error"] = "drop"
    """What to do with a prompt that is longer than data.max_prompt_tokens: drop leaves it out, truncate keeps its end,
    and error stops the job. The same applies to an example that is longer than data.max_tokens."""
    epochs: Annotated[Positive | None, MAY_CHANGE] = None
    """Passes over the data, in place of train.steps. In RL, a pass takes rows / rollout.prompts steps."""
    weights: tuple[Positive, ...] | None = None
    """A number for each data set of data.train, in proportion to which rows are drawn from it. By default, every row is
    drawn equally often."""
    chooser: Annotated[str | None, SAMPLING, BY_CONTENT] = None
    """A class of your own that chooses each step's prompts from past rewards, as file.py:name or
    package.module:name."""
    shuffle: bool = True
    """Shuffle the training prompts anew for each pass over them."""
    images: bool = True
    """Give the rows' images to a model that reads images. With false, a column named image or images is like any other
    column."""
    fetch_images: Annotated[bool, LANGUAGE_MODELS, BY_CONTENT] = False
    """Download the images that rows give as http or https addresses. By default, such a row is an error."""


class RewardConfig(Section):
    fn: str | None = None
    """A reward function of your own, as file.py, file.py:name or package.module:name, or a built-in grader. The graders
    are exact, gsm8k, gsm8k_strict, last_number, math, format, length, code, which runs the response against the row's
    tests in a sandbox, and auto, which chooses by each row's data source."""
    model: str | None = None
    """Hub id or folder of a reward model, which must be a sequence classifier."""
    url: Url | None = None
    """Address of a reward server that follows OpenRLHF's protocol."""
    judge: str | None = None
    """A language model that judges the responses: the base URL of an OpenAI-compatible server, a model's hub id or
    folder, or self, which is the policy as it was before training."""
    judge_model: str | None = None
    """Name of the model to ask the judge's server for."""
    api_key: str | None = None
    """API key of the judge's server."""
    rubric: str | None = None
    """What the judge is to look for. A row's rubric column takes its place."""
    compare: bool = False
    """Have the judge rank a group's samples against each other in training. By default, and on held-out rows, it grades
    each sample by itself."""
    input: Literal["auto", "chat", "text", "response"] = "auto"
    """What the reward model reads: chat (the conversation, in that model's chat template), text (the prompt and the
    response) or response (the response alone). With auto, it is chat if the model has a chat template, and text if
    not."""
    label: str | None = None
    """The label whose probability is the reward, for a reward model that has several labels."""
    weight: Number = 1.0
    """Weight of this reward. When reward is a list, a sample's reward is their weighted sum."""
    name: str | None = None
    """Name of this reward in the metrics. The default is the name of the function or the model."""
    convention: Literal["auto", "trl", "verl", "verl_batch", "openrlhf"] = "auto"
    """Calling convention of the reward function: trl, verl, verl_batch or openrlhf. With auto, it is inferred from the
    function's signature."""
    kwargs: dict[str, Any] = {}
    """Extra keyword arguments to pass to the reward function, or extra fields of a request to the judge's server."""
    timeout: Positive = 60.0
    """Seconds allowed for one call of the reward function, or for one request to a server. For reward.fn=code it
    bounds one program, and the default is 10."""
    retries: Count = 4
    """Times that a failed request to the server of a reward or a judge is sent again. An async reward function is
    called again as often if it raises a connection error, or an HTTP error of status 408, 429 or 5xx."""
    batch_size: AtLeastOne = 16
    """Maximum number of samples in one request to the reward server."""
    on_error: Literal["stop", "skip", "lowest"] = "stop"
    """What to do when a reward call fails or times out: stop ends the job, skip leaves the call's samples unscored,
    and lowest gives each the lowest reward of its group, so that failing never pays."""
    isolate: bool = True
    """Run the reward function in worker processes. With false, it runs in the trainer's process, where it can keep
    state but can be timed out only if it is async."""
    workers: AtLeastOne | None = None
    """Reward calls that each rank runs at once. The default is 8 processes for a per-sample function, 1 for a function
    of a batch, 256 calls for an async function, 4 requests for a reward server, 64 for a judge's, and a program for
    each core."""
    per_group: bool = False
    """In training, call a function of a batch on each group as it ends, while other groups generate. By default, it is
    called once on all of a rank's groups. A per-sample function always starts as its group ends."""
    pattern: str | None = None
    """A regular expression that the whole response must match, for reward.fn=format."""
    free_tokens: Count = 0
    """Response tokens that cost nothing under reward.fn=length. Each further token lowers the reward by
    reward.weight."""

    @property
    def has_source(self) -> bool:
        return bool(self.fn or self.model or self.url or self.judge)

    @property
    def judge_is_a_server(self) -> bool:
        return bool(self.judge and self.judge.lower().startswith(("http://", "https://")))

    @property
    def local_judge(self) -> str | None:
        """The path of a judge that is a model of its own."""
        return None if self.judge == "self" or self.judge_is_a_server else self.judge

    def without_source(self) -> Self:
        sources = ("fn", "model", "url", "pattern", "judge", *JUDGE_KEYS)
        return self.model_copy(update={key: RewardConfig.model_fields[key].default for key in sources})

    def keys_not_at_default(self) -> dict[str, Any]:
        keys = self.model_dump(exclude_defaults=True)
        if self.fn == "code" and self.timeout == PROGRAM_SECONDS:
            del keys["timeout"]
        return keys

    @model_validator(mode="before")
    @classmethod
    def _give_programs_less_time(cls, values: object) -> object:
        is_code = isinstance(values, dict) and values.get("fn") == "code"
        return {"timeout": PROGRAM_SECONDS, **values} if isinstance(values, dict) and is_code else values

    @model_validator(mode="after")
    def _check_judge(self) -> Self:
        if not self.has_source:  # the named sets take these keys
            return self
        if self.local_judge and re.match(r"[\w.-]+:\d+(/|$)", self.local_judge):
            raise ValueError("reward.judge looks like a server's address. Begin it with http:// or https://")
        for key in JUDGE_KEYS:
            if getattr(self, key) and not self.judge:
                raise ValueError(f"reward.{key} is used only by a judge. Set reward.judge, or remove it")
        for key in ("judge_model", "api_key", "kwargs"):
            if getattr(self, key) and self.judge and not self.judge_is_a_server:
                raise ValueError(f"reward.{key} is for a judge's server, but reward.judge is not a URL. Remove it")
        return self

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        sources = [source for source in (self.fn, self.model, self.url, self.judge) if source]
        if len(sources) > 1:
            raise ValueError(
                "A reward source takes only one of reward.fn, reward.model, reward.url and reward.judge. "
                "To use several sources, make reward a list"
            )
        return self

    @model_validator(mode="after")
    def _check_pattern(self) -> Self:
        if self.pattern is None:
            if self.fn == "format":
                raise ValueError("reward.fn=format has nothing to match. Set reward.pattern to a regular expression")
            return self
        if self.fn != "format":
            raise ValueError("reward.pattern is used only by the format grader. Set reward.fn=format, or remove it")
        try:
            re.compile(self.pattern)
        except re.error as error:
            raise ValueError(f"reward.pattern is not a regular expression: {error}") from None
        return self


class SamplingConfig(Section):
    max_tokens: AtLeastOne = 256
    """Maximum length of a response, in tokens."""
    temperature: NonNegative = 1.0
    """Sampling temperature, at which the trainer also computes its log-probabilities. Training needs a value above 0;
    in a batch job, 0 is greedy decoding."""
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    """Sample only from the likeliest tokens whose probabilities add up to this value. With 1, every token is kept."""
    top_k: Annotated[Integer, Field(ge=-1)] = 0
    """Sample only from this many of the likeliest tokens. With 0 or -1, every token is kept."""
    repetition_penalty: Positive = 1.0
    """Penalty on sampling a token that is already in the prompt or the response. With 1, there is no penalty."""
    stop: Strings = ()
    """Strings that end a response when they are generated."""

    @model_validator(mode="after")
    def _check_stop_strings(self) -> Self:
        if "" in self.stop:
            raise ValueError("A stop string is empty, and would match every response. Remove it from rollout.stop")
        return self


class EngineConfig(Section):
    engine: Annotated[EngineName, MAY_CHANGE] = "auto"
    """The generation engine: vllm, hf (transformers), or deepspeed, which is for batch jobs only. With auto, it is vllm
    where vLLM can run the model, and hf elsewhere."""
    tensor_parallel: Annotated[AtLeastOne, MAY_CHANGE] = 1
    """Ranks that share one copy of the model in vLLM, by tensor parallelism."""
    offload: Annotated[Auto | bool, MAY_CHANGE] = "auto"
    """Move the training state to host memory while the engine generates: true, false or auto. With auto, whatever fits
    stays on the device."""
    share_weights: Annotated[Auto | bool, MAY_CHANGE] = "auto"
    """Let vLLM read the trainer's own weights, in place of a copy: true, false or auto. With auto, a run shares them
    where that is possible, and either no slower or needed to fit. With true, a run that cannot is refused."""
    max_logprob_gap: Annotated[Auto | Positive, MAY_CHANGE] = "auto"
    """Largest mean difference between the engine's and the trainer's log-probabilities before the run stops. With auto,
    it is 0.005 in float32, 0.15 in 16 bits (0.4 for GPT-2), and 0.5 for a quantized engine."""
    vllm: Annotated[dict[str, Any], MAY_CHANGE] = {}
    """Extra keyword arguments to pass to vllm.LLM."""


class RolloutConfig(SamplingConfig, EngineConfig):
    prompts: AtLeastOne = 32
    """Prompts sampled in each step, summed over all ranks."""
    samples: AtLeastOne = 1
    """Responses sampled for each prompt. The default is 8 for an algorithm that compares a prompt's responses, such as
    GRPO."""
    extra_prompts: Count = 0
    """Prompts started in each step on top of rollout.prompts, so that the slowest need not be waited for. Only the
    first rollout.prompts to finish are kept, which favours short responses."""
    max_staleness: Annotated[Count, Field(le=64)] = 0
    """How many steps old the weights that sampled a token may be when it is trained on, up to 64. Above 0, training
    is off-policy: unfinished responses pause for an update and go on after it. With 0, training is on-policy."""
    dedicated_ranks: Annotated[Count, MAY_CHANGE] = 0
    """Number of ranks that only generate, while the others only train. They are the highest-numbered ranks. With 0,
    every rank does both in turn."""
    deepspeed: Annotated[dict[str, Any], MAY_CHANGE] = {}
    """Extra keyword arguments to pass to deepspeed.init_inference, for rollout.engine=deepspeed."""


class EnvConfig(Section):
    path: str | dict[str, str] | None = None
    """An Environment class that answers the policy between its turns, or a class as TRL's environment_factory takes it,
    as file.py:name or package.module:name. Given a mapping of these, each row's environment column chooses."""
    agent: Annotated[str | None, BY_CONTENT] = None
    """An agent of your own, which calls the policy through an OpenAI-compatible endpoint, as file.py:name or
    package.module:name. It takes the place of env.path."""
    kwargs: dict[str, Any] = {}
    """Keyword arguments to pass to the constructor of the environment, or to the agent. For env.openenv they go to
    reset, and for env.verifiers they are that library's config of the environment."""
    tools: Annotated[Strings, BY_CONTENT] = ()
    """Functions that the policy may call as tools, each as file.py:name or package.module:name, or python, which runs
    the policy's code in a sandbox. They take the place of env.path."""
    mcp: Annotated[Strings, BY_CONTENT] = ()
    """MCP servers whose tools the policy may call, beside any env.tools. Each is a URL, or a command as one string."""
    verifiers: str | None = None
    """A taskset of the verifiers library, which plays and scores the episodes. It brings its own rows."""
    openenv: Annotated[Url | None, BY_CONTENT] = None
    """Address of an OpenEnv server. With no data, each row is a seed for its reset."""
    max_images: Count = 0
    """Images that one episode may show a vision-language model. By default, as many as a row of the data has."""
    max_turns: AtLeastOne = 4
    """Maximum number of turns that the policy takes in an environment. All turns and observations together must also
    fit in rollout.max_tokens. It does not bind an agent."""
    turn_tokens: AtLeastOne | None = None
    """Maximum length of one turn of the policy, in tokens. By default, a turn may use all that is left of
    rollout.max_tokens."""
    timeout: Annotated[Positive, MAY_CHANGE] = 60.0
    """Seconds allowed for one call of a tool or of an environment's method, and for an agent between two of its calls
    to the policy."""
    on_error: Annotated[Literal["stop", "skip", "retry"], MAY_CHANGE] = "stop"
    """What to do when an environment or an agent raises or times out: stop the run, skip the episode and leave it
    unscored, or retry it and then skip it."""
    retries: Annotated[AtLeastOne, MAY_CHANGE] = 2
    """How many more times a failed episode is started when env.on_error is retry."""
    max_concurrent: Annotated[AtLeastOne | None, MAY_CHANGE] = None
    """Maximum number of episodes that run at once on each replica of the engine. By default there is no limit."""
    isolate: Annotated[bool | Auto, MAY_CHANGE] = "auto"
    """Whether environments, tools and agents run in a worker process, which is replaced if it freezes. With auto they
    do, unless the program has imported them itself."""
    turn_rewards: Annotated[bool, RL] = False
    """Credit the reward of each of an environment's steps to the turn that earned it. By default, the rewards are
    summed and given to the whole episode."""
    tool_syntax: Literal["auto", "json"] = "auto"
    """How tools are offered and called. With auto it is as the model's chat template has it. With json they are
    described in words, and called in JSON between tool_call tags."""

    @property
    def has_episodes(self) -> bool:
        return bool(self.path or self.tools or self.mcp or self.openenv or self.has_agent)

    @property
    def has_agent(self) -> bool:
        return bool(self.agent or self.verifiers)

    @property
    def brings_rows(self) -> bool:
        return bool(self.verifiers or self.openenv)

    @model_validator(mode="after")
    def _check_environment(self) -> Self:
        if self.path and self.tools:
            raise ValueError("A run has only one environment, so set env.path or env.tools, not both")
        if self.agent and (self.path or self.tools):
            raise ValueError("An agent brings its own tools, so set env.agent without env.path and env.tools")
        given = [key for key in ("path", "agent", "verifiers", "openenv", "mcp", "tools") if getattr(self, key)]
        if len(given) > 1 and given != ["mcp", "tools"]:
            raise ValueError(
                f"env.{given[0]} and env.{given[1]} are both set, but an episode has one environment. "
                "To train on both, give each a named set in data.train"
            )
        return self


class AlgoConfig(Section):
    name: Annotated[
        Literal[
            "ppo",
            "grpo",
            "dr_grpo",
            "dapo",
            "rloo",
            "reinforce_pp",
            "gspo",
            "cispo",
            "distill",
            "sft",
            "reward_model",
            "dpo",
        ],
        ALL_METHODS,
    ] = "ppo"
    """The method, which sets the defaults of the other algo keys: ppo, grpo, dr_grpo, dapo, rloo, reinforce_pp, gspo,
    cispo, distill, sft, reward_model or dpo."""
    advantage: str = "gae"
    """The advantage estimator: gae (PPO, with a critic), returns (REINFORCE++), group (GRPO), centered (Dr. GRPO),
    leave_one_out (RLOO), gdpo, maxrl, or your own function as file.py:name."""
    loss: Annotated[str, RL_AND_DPO] = "clip"
    """The policy loss: clip (PPO's clipped surrogate), sequence_clip (the same, with one ratio for a whole response),
    gspo, cispo, dppo, sapo, score_centering, or your own function as file.py:name. For dpo it is sigmoid, the default
    there, ipo, simpo, orpo, kto or your own."""
    beta: Annotated[Positive, DPO] = 0.1
    """DPO's beta. The higher it is, the closer the policy stays to the reference model. For simpo, where the default is
    2, it scales the rewards, and for orpo it weighs the odds-ratio term."""
    simpo_margin: Annotated[NonNegative, DPO] = 0.5
    """Margin by which algo.loss=simpo wants the chosen reply's reward to exceed the rejected one's."""
    kto_weights: Annotated[tuple[NonNegative, NonNegative], DPO] = (1.0, 1.0)
    """Weights of the desirable and of the undesirable rows in algo.loss=kto."""
    sapo_temperatures: tuple[Positive, Positive] = (1.0, 1.05)
    """Temperatures of the gate of algo.loss=sapo, for positive and for negative advantages."""
    centering_tokens: Annotated[AtLeastOne, Field(le=256)] = 32
    """How many of the sampler's likeliest tokens algo.loss=score_centering records at each position, up to 256."""
    distill_coef: Annotated[NonNegative, SAMPLING] = 0.0
    """Weight in the loss of the reverse KL to the teacher, beside the reward. For distill, the default is 1."""
    aggregation: Annotated[Literal["token", "sequence", "constant"], SAMPLING] = "token"
    """How the tokens' losses are averaged: token takes the mean over all tokens, sequence takes the mean of each
    sample's mean, and constant divides their sum by samples x rollout.max_tokens."""
    kl_coef: NonNegative = 0.0
    """Weight of the KL penalty between the policy and the reference model. With 0, no reference model is loaded."""
    kl_in: Literal["reward", "loss"] = "reward"
    """Where the KL penalty is applied: reward subtracts it from the reward, and loss adds it to the loss."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k1"
    """Estimator of the KL penalty at each token. With d = log policy - log reference, k1 is d, k2 is d^2 / 2, and k3 is
    exp(-d) - 1 + d."""
    kl_target: Positive | None = None
    """Target KL to the reference model, in nats per response. When it is set, algo.kl_coef adapts after each step to
    approach it."""
    kl_horizon: AtLeastOne = 10000
    """Samples over which algo.kl_coef changes by at most 20% as it adapts to algo.kl_target."""
    clip: Positive = 0.2
    """PPO's epsilon: the probability ratio of the new policy to the old is clipped to the range from 1 - epsilon to 1 +
    epsilon. For dppo it bounds the change in a token's probability."""
    clip_high: Positive | None = None
    """A separate epsilon for the upper bound of the probability ratio, as in DAPO. The default is algo.clip."""
    dual_clip: Annotated[Number, Field(gt=1)] | None = 3.0
    """Upper bound on the probability ratio where the advantage is negative, as in dual-clip PPO. With null, there is no
    such bound."""
    importance_cap: Annotated[Annotated[Number, Field(ge=1)] | None, SAMPLING] = 2.0
    """Cap on the importance weights that correct for the difference between the trainer's and the engine's
    probabilities. With null, no correction is made."""
    importance_mask: Annotated[bool, SAMPLING] = False
    """Give weight 0 to a token whose importance weight is over algo.importance_cap, in place of capping the weight."""
    correction: Literal["token", "sequence"] = "token"
    """Whether the importance weights that correct for the engine's probabilities are computed for each token (token) or
    for each whole response (sequence)."""
    replay_experts: Annotated[bool | Literal["auto"], SAMPLING] = "auto"
    """Train a mixture of experts with the experts that the sampler chose for each token, and not with those that the
    trainer would choose. auto does so wherever the engine can record them, and true insists."""
    replay_mask: Annotated[bool | Literal["auto"], SAMPLING] = "auto"
    """Train on the set of tokens that rollout.top_p or rollout.top_k left the sampler to draw from. auto does so
    whenever one of them is set. With false, the gradient of such sampling is biased."""
    entropy_coef: Annotated[Number, SAMPLING] = 0.0
    """Weight of the entropy bonus in the loss."""
    refills: Count = 0
    """Rounds of DAPO's dynamic sampling allowed in each step. Each round replaces the prompts whose responses all got
    the same reward with new prompts."""
    overlong_share: Share = 0.0
    """Fraction of rollout.max_tokens, at its end, over which DAPO's length penalty rises from 0 to
    algo.overlong_penalty. With 0, there is no length penalty."""
    overlong_penalty: NonNegative = 1.0
    """Amount subtracted from the reward of a response that reaches rollout.max_tokens, when algo.overlong_share is
    above 0."""
    mask_truncated: Annotated[bool, SAMPLING] = False
    """Leave responses that were cut off at the length limit out of the loss."""
    gamma: Share = 1.0
    """Discount factor from one token to the next, for algo.advantage=gae and algo.advantage=returns."""
    lam: Share = 0.95
    """The lambda of generalized advantage estimation, for algo.advantage=gae."""
    value_clip: Positive | None = 0.2
    """Distance from the critic's old prediction at which PPO's value loss clips the new one. With null, the value loss
    is not clipped."""
    value_coef: Positive = 0.5
    """Weight of PPO's value loss beside the policy loss, for a value head with critic.detach=false."""


class TrainConfig(Section):
    steps: Annotated[AtLeastOne, MAY_CHANGE] = 100
    """Steps to train for. In RL, each step samples one batch of responses, and makes train.epochs x
    train.minibatches updates on it. In sft, reward-model and dpo, each step is one update."""
    batch_size: Annotated[AtLeastOne, SUPERVISED] = 32
    """Examples or pairs in each step of sft, reward-model and dpo, summed over all ranks."""
    max_minutes: Annotated[Positive | None, MAY_CHANGE] = None
    """Minutes after which the run saves a checkpoint and stops. Running the same command again resumes it."""
    lr: NonNegative = 1e-6
    """Peak learning rate of the policy. The default is 2e-5 for sft, and 1e-5 for reward-model and distill. With
    LoRA, each default is ten times as high."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate changes after the warm-up: constant holds it, and linear and cosine decay it towards
    train.min_lr_ratio at the end of the run."""
    min_lr_ratio: Share = 0.0
    """Share of the peak learning rate at which a linear or cosine schedule ends."""
    warmup: Count = 0
    """Steps over which the learning rate rises linearly to its peak."""
    optimizer: Literal["adamw", "adamw_8bit", "muon"] = "adamw"
    """The optimizer of the policy and the critic: adamw; adamw_8bit, whose state is a quarter of the size; or muon,
    which leaves all but the hidden layers' matrices to AdamW, and runs only at ZeRO stage 0."""
    weight_decay: NonNegative = 0.0
    """Weight decay of the optimizer."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """Decay rates of the optimizer's first and second moments."""
    eps: Positive = 1e-8
    """AdamW's epsilon, which is added to the root of the second moment."""
    max_grad_norm: NonNegative = 1.0
    """Norm to which the gradient is clipped. With 0, it is not clipped."""
    epochs: Annotated[AtLeastOne, SAMPLING] = 1
    """Passes over each step's samples."""
    minibatches: Annotated[AtLeastOne, SAMPLING] = 1
    """Minibatches into which each step's samples are split. Each gives one optimizer update in each epoch."""
    zero_stage: Annotated[Literal["auto", 0, 1, 2, 3], MAY_CHANGE] = "auto"
    """DeepSpeed's ZeRO stage: 0, 1, 2 or 3. With auto, the memory planner chooses it."""
    micro_batch_tokens: Annotated[Auto | AtLeastOne, MAY_CHANGE] = "auto"
    """Tokens in one forward pass on one rank, which changes memory use and speed but not the gradient. With auto, the
    memory planner chooses the number."""
    gradient_checkpointing: Annotated[Auto | bool, MAY_CHANGE] = "auto"
    """Save memory by computing activations again in the backward pass: true, false or auto. With auto, the memory
    planner decides."""
    offload_activations: Annotated[Auto | bool, MAY_CHANGE] = "auto"
    """For long samples, keep the layers' inputs in host memory and run the feed-forward layers in chunks: true, false
    or auto. It includes gradient checkpointing. With auto, the memory planner decides."""
    sequence_parallel: Annotated[Auto | AtLeastOne, MAY_CHANGE] = "auto"
    """Ranks that split each sequence, and so share its activations. It must divide the ranks and the attention heads.
    With auto, it is 1 unless one sequence would not fit otherwise."""
    expert_parallel: Annotated[Auto | AtLeastOne, MAY_CHANGE] = 1
    """Ranks that split the experts of a mixture of experts, under ZeRO-3. It must divide the ranks and the experts.
    With auto, it is the largest such number that divides 8, or 1 where the experts cannot be split."""
    offload_optimizer: Annotated[Auto | bool, MAY_CHANGE] = "auto"
    """Keep the optimizer's state in host memory, and run its updates there: true, false or auto. With auto, the memory
    planner decides."""
    compile: Annotated[Auto | bool, MAY_CHANGE] = "auto"
    """Run the training pass through torch.compile: true, false or auto. With auto, it is compiled if the run is long
    enough to repay the time that compiling takes."""
    deepspeed: Annotated[dict[str, Any] | str, MAY_CHANGE] = {}
    """A DeepSpeed config, or the path of its JSON file, to merge over the config that rlhf builds."""

    @property
    def updates_per_step(self) -> int:
        return self.epochs * self.minibatches


class CheckpointConfig(Section):
    every: Count = 50
    """Steps between checkpoints, or 0 for no periodic ones. A checkpoint is also saved at the end, when the run is
    stopped, and at each new best evaluation."""
    keep: AtLeastOne = 2
    """Number of the newest checkpoints that are kept whole, so that a run can resume from them. The best checkpoint is
    also kept whole."""
    older: Literal["weights", "delete"] = "weights"
    """What happens to checkpoints beyond checkpoint.keep: weights keeps their weights and removes their resume state,
    and delete removes them entirely."""
    best_metric: str | None = None
    """The held-out metric that decides which checkpoint is best, such as eval/pass@4. The default is eval/reward, or
    eval/loss for a method that has no reward."""
    best_is: Literal["auto", "highest", "lowest"] = "auto"
    """Which value of checkpoint.best_metric is best: highest, lowest or auto. With auto, it is the lowest of a loss or
    a KL, and the highest of anything else."""


class RayConfig(Section):
    workers: Count = 0
    """Ray workers to run the job on. With 0, Ray is not used."""
    address: str | None = None
    """Address of the Ray cluster to join. By default, Ray is started on this machine."""


class ClusterConfig(Section):
    timeout: Annotated[Number, Field(ge=1, le=30 * 86400)] = 86400.0
    """Seconds that a rank waits for a busy rank before the job fails, in every process group. It may be from 1 to
    2,592,000 (30 days)."""
    peer_timeout: Annotated[Number, Field(ge=6, le=86400)] = 30.0
    """Seconds for which another host may be out of reach before the job stops. It may be from 6 to 86,400."""


class EvalConfig(Section):
    every: Annotated[Count, ALL_METHODS] = 0
    """Steps between evaluations on data.eval, or 0 for no periodic ones. The held-out prompts are always evaluated
    before and after training."""
    samples: AtLeastOne = 1
    """Responses sampled for each held-out prompt."""
    temperature: NonNegative | None = None
    """Sampling temperature for the held-out prompts, where 0 is greedy decoding. The default is rollout.temperature."""
    max_tokens: AtLeastOne | None = None
    """Maximum length of a response to a held-out prompt, in tokens. The default is rollout.max_tokens."""
    pass_reward: Number | None = None
    """Reward from which a held-out response counts as right in eval/pass@K. By default, pass@K is logged only if every
    reward is 0 or 1."""


class GenerateConfig(Section):
    strip_think: bool = False
    """Remove everything up to and including the last </think> from each response that the generate command writes. The
    whole text is kept in the column raw_responses."""
    parse: Literal["json", "python"] | None = None
    """Parse each response of the generate command as json or as a python literal, and write the values to the column
    parsed."""


class ScoreConfig(Section):
    write: Literal["scores", "best", "pairs"] = "scores"
    """What the score command writes for each row: scores adds the reward of every response, best also picks the best
    response, and pairs picks a chosen and a rejected response."""


class TaskConfig(Section):
    kind: Literal["generate", "choice", "loss", "perplexity"] = "generate"
    """What the evaluate command measures: generate (the rewards of sampled responses), choice (multiple-choice
    accuracy, by likelihood), loss (on the gold answers) or perplexity (of whole texts)."""
    shots: Count = 0
    """Few-shot examples that the evaluate command puts before each prompt. Fewer are used where they would not fit."""
    sweep: str = "all"
    """Which checkpoints the evaluate command measures when model.path is a run's folder: all, latest, best, or those
    whose names match a glob."""
    category_key: str | None = None
    """Column by which the evaluate command breaks its results down. By default, common names such as category and
    subject are tried."""
    chunk: AtLeastOne | None = None
    """Rows that each copy of the engine processes between writes, in the generate, score and evaluate commands. The
    default is enough rows for 256 samples on a CPU, or 8192 on a GPU."""


class ExportConfig(Section):
    hub: Annotated[str, Field(pattern=r"^[\w.-]+/[\w.-]+$")] | None = None
    """Repository on the Hugging Face hub, as org/name, to which the export command uploads the model."""
    private: bool = True
    """Make that repository private, if the export command has to create it."""


class ServeConfig(Section):
    host: str = "127.0.0.1"
    """Address on which the serve command listens. With the default, only this machine can reach it."""
    port: Annotated[Count, Field(le=65535)] = 8000
    """Port on which the serve command listens. With 0, a free one is taken, and printed."""
    api_key: str | None = None
    """Key that clients must send, which starts with tml-. By default, a new one is made and printed."""
    context: Annotated[Integer, Field(ge=8)] | None = None
    """Maximum length of a datum, or of a prompt with its response, in tokens. The default is 8192, or the model's
    context if that is shorter."""
    adapter_slots: Annotated[AtLeastOne, Field(le=64)] = 8
    """Adapters that vLLM samples from at once, up to 64. Requests for others wait for a slot."""
    session_timeout: Positive = 300.0
    """Seconds of silence after which a client counts as gone, and its adapters are freed. The SDK reports every 10."""

    @model_validator(mode="after")
    def _check_key(self) -> Self:
        if self.api_key is not None and not re.fullmatch(r"tml-[!-~]{4,}", self.api_key):
            raise ValueError(
                "serve.api_key must be tml- and then at least 4 ASCII characters without spaces, or the SDK refuses it"
            )
        return self


class LogConfig(Section):
    to: Annotated[tuple[Literal["wandb", "tensorboard", "mlflow"], ...], BeforeValidator(_as_strings)] = ("wandb",)
    """The trackers that get the metrics, beside the run's folder: any of wandb, tensorboard and mlflow."""


class WandbConfig(Section):
    mode: Annotated[Literal["auto", "online", "offline", "disabled"], BeforeValidator(_wandb_mode)] = "auto"
    """How to log to Weights & Biases: online, offline or disabled. With auto, WANDB_MODE decides if it is set;
    otherwise logging is online if you are logged in, and offline if not."""
    project: str = "rlhf"
    """The Weights & Biases project, or the MLflow experiment, to log to."""
    entity: str | None = None
    """The Weights & Biases user or team that owns the project. The default is your account's default entity."""
    name: str | None = None
    """Name of the run in Weights & Biases and in MLflow. The default is the name of the run's folder."""
    group: str | None = None
    """The Weights & Biases group to put the run in."""
    tags: Strings = ()
    """Tags to give the run in Weights & Biases."""


class Config(Section):
    output: Annotated[str | None, MAY_CHANGE] = None
    """Where the results go: a folder for training, evaluate, export and serve, or a file for generate and score. In
    training, the default is runs/ALGO or runs/ALGO-N, where ALGO is algo.name. For serve it is runs/serve."""
    resume: Annotated[str, BeforeValidator(_resume_word), MAY_CHANGE] = "auto"
    """How training treats an earlier run in the output folder. With auto, it resumes from the latest checkpoint. With
    never, an earlier run is an error. The path of a checkpoint starts a new run from that checkpoint."""
    seed: Count = 0
    """Seed of the order of the prompts, of sampling, and of newly initialized weights."""
    model: ModelConfig = ModelConfig()
    critic: Annotated[CriticConfig, RL] = CriticConfig()
    reference: Annotated[ReferenceConfig, RL_AND_DPO] = ReferenceConfig()
    teacher: Annotated[TeacherConfig, SAMPLING] = TeacherConfig()
    data: DataConfig = DataConfig()
    reward: Annotated[tuple[RewardConfig, ...], BeforeValidator(_as_reward_list), SAMPLING] = ()
    rollout: Annotated[RolloutConfig, SAMPLING] = RolloutConfig()
    env: Annotated[EnvConfig, SAMPLING] = EnvConfig()
    algo: Annotated[AlgoConfig, RL] = AlgoConfig()
    train: TrainConfig = TrainConfig()
    checkpoint: Annotated[CheckpointConfig, MAY_CHANGE] = CheckpointConfig()
    eval: Annotated[EvalConfig, SAMPLING, MAY_CHANGE] = EvalConfig()
    generate: Annotated[GenerateConfig, MAY_CHANGE] = GenerateConfig()
    score: Annotated[ScoreConfig, MAY_CHANGE] = ScoreConfig()
    task: Annotated[TaskConfig, MAY_CHANGE] = TaskConfig()
    export: Annotated[ExportConfig, MAY_CHANGE] = ExportConfig()
    serve: Annotated[ServeConfig, MAY_CHANGE] = ServeConfig()
    log: Annotated[LogConfig, MAY_CHANGE] = LogConfig()
    wandb: Annotated[WandbConfig, MAY_CHANGE] = WandbConfig()
    ray: Annotated[RayConfig, MAY_CHANGE] = RayConfig()
    cluster: Annotated[ClusterConfig, MAY_CHANGE] = ClusterConfig()
    _variables: dict[str, str] = PrivateAttr(default_factory=dict)
    _given: set[str] = PrivateAttr(default_factory=set)
    _asked: frozenset[str] = PrivateAttr(default=frozenset())

    @property
    def asked(self) -> frozenset[str]:
        """The arguments that the user's loss and advantage functions take. This is not a public interface."""
        return self._asked

    def with_asked(self, names: Iterable[str]) -> Self:
        config = self.model_copy()
        config._asked = frozenset(names)  # noqa: SLF001
        return config

    @property
    def has_teacher(self) -> bool:
        return bool(self.teacher.path or self.teacher.hint)

    @property
    def has_user_functions(self) -> bool:
        return names_user_code(self.algo.loss) or names_user_code(self.algo.advantage)

    @property
    def trains_on_pairs(self) -> bool:
        return self.algo.name in ("reward_model", "dpo") and self.algo.loss != "kto"

    @property
    def given(self) -> set[str]:
        """The keys of the section train that the user set. This is not a public interface."""
        return self._given

    @property
    def trains_on_examples(self) -> bool:
        """Whether the method trains on a data set, and not on samples. This is not a public interface."""
        return self.algo.name in ON_EXAMPLES

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that this config's values came from. This is not a public interface."""
        return self._variables

    @property
    def replays_mask(self) -> bool:
        return bool(self.algo.replay_mask) and (self.rollout.top_p < 1 or self.rollout.top_k > 0)

    @property
    def needs_reference(self) -> bool:
        """Whether the method needs a reference model. This is not a public interface."""
        is_in_the_loss = self.algo.name == "dpo" and self.algo.loss in ("sigmoid", "ipo", "kto")
        return bool(self.algo.kl_coef) or is_in_the_loss or any(name.startswith("reference") for name in self.asked)

    @model_validator(mode="after")
    def _check_group_size(self) -> Self:
        compares_samples = self.algo.advantage not in WITHOUT_GROUPS or self.algo.refills > 0
        if compares_samples and self.rollout.samples < 2:
            raise ValueError(f"{self.algo.name} compares the samples of a prompt, so rollout.samples must be 2 or more")
        return self

    @model_validator(mode="after")
    def _check_critic(self) -> Self:
        if self.critic.path and self.critic.pooling is True:
            raise ValueError("critic.pooling is for a value head on the policy. Remove it, or critic.path")
        if self.algo.advantage != "gae" and self.critic != CriticConfig():
            raise ValueError(
                f"The critic keys are set, but algo.advantage={self.algo.advantage} has no critic. "
                "Remove the critic keys, or set algo.advantage=gae, as in PPO"
            )
        return self

    @model_validator(mode="after")
    def _check_kl(self) -> Self:
        algo = self.algo
        if algo.kl_in == "loss" and algo.kl_estimator == "k1":
            raise ValueError(
                "algo.kl_estimator=k1 has no gradient on average, so it cannot serve algo.kl_in=loss. "
                "Set algo.kl_estimator to k2 or k3"
            )
        if algo.kl_target and not algo.kl_coef:
            raise ValueError(
                "algo.kl_target adapts algo.kl_coef by scaling it, but that is 0. Set algo.kl_coef above 0"
            )
        may_be_used = algo.kl_coef or algo.name in (*ON_EXAMPLES, "distill") or self.has_user_functions
        if self.reference.path and not may_be_used:
            raise ValueError(
                "reference.path is unused while algo.kl_coef is 0. Set algo.kl_coef above 0, or remove reference.path"
            )
        return self

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        algo = self.algo
        if self.data.epochs and self.train.steps != TrainConfig().steps:
            raise ValueError(
                "data.epochs and train.steps both set the run's length. Remove train.steps, or set data.epochs=null"
            )
        if self.trains_on_examples:
            return self
        if algo.distill_coef and not self.has_teacher:
            raise ValueError(
                "teacher.path is required to distil. Set it to the teacher's folder or its id on the hub, or set "
                "teacher.hint for self-distillation"
            )
        if self.has_teacher and not (algo.distill_coef or self.has_user_functions):
            key = "teacher.path" if self.teacher.path else "teacher.hint"
            raise ValueError(f"{key} is unused while algo.distill_coef is 0. Set algo.distill_coef above 0")
        if algo.advantage == "none" and not algo.distill_coef:
            raise ValueError("algo.advantage=none leaves nothing to learn from, unless algo.distill_coef is above 0")
        if self.data.chooser and (self.data.weights or self.rollout.extra_prompts):
            other = "data.weights" if self.data.weights else "rollout.extra_prompts"
            raise ValueError(f"data.chooser chooses every prompt, so remove {other}")
        return self

    @model_validator(mode="after")
    def _check_loss(self) -> Self:
        algo, rollout = self.algo, self.rollout
        if algo.name == "dpo" and algo.loss not in DPO_LOSSES and not names_user_code(algo.loss):
            raise ValueError(
                f"algo.loss is '{algo.loss}', but for dpo it must be {', '.join(DPO_LOSSES)} or file.py:name"
            )
        if not self.trains_on_examples and algo.loss in DPO_LOSSES:
            raise ValueError(f"algo.loss={algo.loss} learns from preferences. Run it with `rlhf dpo`")
        owners = {"simpo_margin": "simpo", "kto_weights": "kto", "sapo_temperatures": "sapo"}
        for key, loss in (owners | {"centering_tokens": "score_centering"}).items():
            if algo.loss != loss and getattr(algo, key) != AlgoConfig.model_fields[key].default:
                raise ValueError(f"algo.{key} is used only by algo.loss={loss}. Set that, or remove it")
        if algo.loss == "kto" and self.train.batch_size < 2:
            raise ValueError("kto sets each prompt with another row's reply, so train.batch_size must be 2 or more")
        if algo.loss in ("dppo", "score_centering") and algo.correction == "sequence":
            raise ValueError(f"algo.loss={algo.loss} corrects each token by itself. Remove algo.correction=sequence")
        if algo.loss == "score_centering" and not algo.replay_mask and (rollout.top_p < 1 or rollout.top_k > 0):
            raise ValueError("Score centering needs the distribution that was sampled. Remove algo.replay_mask=false")
        return self

    @model_validator(mode="after")
    def _check_mask_replay(self) -> Self:
        rollout = self.rollout
        if self.algo.replay_mask is True and rollout.top_p == 1 and rollout.top_k <= 0:
            raise ValueError(
                "algo.replay_mask has nothing to replay, since sampling keeps every token. "
                "Set rollout.top_p or rollout.top_k, or remove it"
            )
        return self

    @model_validator(mode="after")
    def _check_optimizer(self) -> Self:
        if max(self.train.lr, self.critic.lr or 0) > _FLOAT32_MAX:
            raise ValueError(
                "train.lr and critic.lr must fit in float32, or the first update leaves weights that are not finite"
            )
        if self.train.min_lr_ratio and self.train.schedule == "constant":
            raise ValueError("train.min_lr_ratio is where a decay ends. Set train.schedule to linear or cosine")
        if self.train.offload_optimizer is True and self.train.zero_stage == 0:
            raise ValueError(
                "train.offload_optimizer needs train.zero_stage 1 or above, since stage 0 cannot offload. "
                "Raise train.zero_stage, or set train.offload_optimizer=false"
            )
        return self

    @model_validator(mode="after")
    def _check_activations(self) -> Self:
        if self.train.offload_activations is True and self.train.gradient_checkpointing is False:
            raise ValueError(
                "train.offload_activations offloads what gradient checkpointing keeps, which is turned off. "
                "Remove train.gradient_checkpointing=false"
            )
        return self

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        engine = self.rollout.engine
        if self.rollout.deepspeed and engine != "deepspeed":
            raise ValueError(
                f"rollout.deepspeed is unused while rollout.engine is {engine}. "
                "Set rollout.engine=deepspeed, or remove rollout.deepspeed"
            )
        if self.model.float32_head and engine == "deepspeed":
            raise ValueError(
                "model.float32_head needs rollout.engine=vllm or hf, since DeepSpeed's engine replaces the head"
            )
        return self

    @model_validator(mode="after")
    def _check_asynchrony(self) -> Self:
        rollout, algo = self.rollout, self.algo
        if rollout.extra_prompts and (rollout.max_staleness or rollout.dedicated_ranks):
            key = "rollout.max_staleness" if rollout.max_staleness else "rollout.dedicated_ranks"
            raise ValueError(
                f"rollout.extra_prompts drops the slowest prompts, and a run with {key} keeps every prompt. "
                "Set one of the two to 0"
            )
        if algo.importance_cap is None and (rollout.max_staleness or algo.importance_mask):
            key = "rollout.max_staleness" if rollout.max_staleness else "algo.importance_mask"
            raise ValueError(
                f"{key} needs importance weights, which algo.importance_cap=null turns off. "
                "Set algo.importance_cap to a number, such as 2"
            )
        if rollout.dedicated_ranks % rollout.tensor_parallel:
            raise ValueError(
                f"rollout.tensor_parallel={rollout.tensor_parallel} must divide rollout.dedicated_ranks, which is "
                f"{rollout.dedicated_ranks}, since each copy of the engine takes that many generating ranks"
            )
        if 0 < self.ray.workers <= rollout.dedicated_ranks:
            raise ValueError(
                f"rollout.dedicated_ranks={rollout.dedicated_ranks} leaves none of ray.workers={self.ray.workers} to "
                "train. Raise ray.workers, or lower rollout.dedicated_ranks"
            )
        return self

    @model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        if self.eval.samples > 1 and self.eval.temperature == 0:
            raise ValueError(
                "eval.samples above 1 would repeat one answer at eval.temperature 0. "
                "Set eval.samples=1, or raise eval.temperature"
            )
        return self

    @model_validator(mode="after")
    def _check_minibatches(self) -> Self:
        samples = self.rollout.prompts * self.rollout.samples
        if self.train.minibatches > samples:
            raise ValueError(
                "train.minibatches is more than a step's samples (rollout.prompts x rollout.samples), "
                f"so a minibatch would be empty. Set train.minibatches to {samples} or less"
            )
        return self
