"""The nouns that pass between the layers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

if TYPE_CHECKING:  # so that reading data, and saying what is wrong with it, need not wait for torch
    from numpy import ndarray
    from peft import PeftModel
    from torch import Tensor
    from torch import dtype as torch_dtype
    from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

    Model: TypeAlias = PreTrainedModel | PeftModel
    Architecture: TypeAlias = PretrainedConfig  # a model's config.json, and not the config of a run
    Tokenizer: TypeAlias = PreTrainedTokenizerBase
    Processor: TypeAlias = ProcessorMixin  # it turns images into a model's inputs
else:
    Model = Architecture = Tokenizer = Processor = object

Columns = dict[str, Any]  # one row of the user's data
Messages = list[dict[str, Any]]
Metrics = dict[str, float]
Wish = bool | Literal["auto"]  # "auto" is true where that is possible, and True insists
Role = Literal["policy", "critic"]  # the models that a run trains
Target = Role | Literal["value_head"]  # what an update changes. A value head is a part of the policy's learner.
Finish = Literal["eos", "stop", "length"]
MAX_REWARD = 3.4e38  # advantages are float32


@dataclass(frozen=True)
class ImageFile:
    """An image that has been checked, and is read again when it is needed. Files with equal bytes are equal."""

    digest: str
    source: str | bytes = field(compare=False, repr=False)  # its path or, in a batch job, perhaps its bytes


@dataclass(frozen=True)
class Images:
    """The images of one prompt. Their tokens lie within the prompt's first `length`."""

    files: tuple[ImageFile, ...]
    length: int
    marked_ids: tuple[int, ...]  # those `length` tokens, with one marker in place of each image's tokens

    def with_markers(self, ids: list[int]) -> list[int]:
        """`ids` begin with the prompt. vLLM takes them in this form, and expands the markers by itself."""
        return [*self.marked_ids, *ids[self.length :]]


@dataclass(frozen=True)
class Prompt:
    row: str  # the file and line, for the rollout log and for errors
    content: str | Messages
    text: str  # as the model sees it, after the chat template
    ids: list[int]
    columns: Columns
    answer: Any = None
    source: str | None = None  # the data set that the row says it is from
    tools: list[dict[str, Any]] | None = None  # the row's own, for the chat template
    images: Images | None = None
    template_kwargs: Columns | None = None  # the row's own
    origin: str | None = None  # in a mixture, the name of the data set in data.train that it is from
    index: int = 0  # among the prompts of its set
    dataset: str = ""  # the config's key of its set, such as data.train.math, which decides its rewards and episodes
    is_held_out: bool = False

    @property
    def set_name(self) -> str | None:
        """The name of its set in data.train or data.eval. A source of a list has one from its file."""
        return "".join(self.dataset.split(".", 2)[2:]) or self.origin

    @property
    def logged_source(self) -> str | None:
        """The `source` of its samples in the logs. A named training set comes before what the row says."""
        return self.origin if self.dataset.startswith("data.train.") else self.source or self.origin


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    stop: tuple[str, ...] = ()
    eos_ids: tuple[int, ...] = ()
    records_experts: Wish = False
    records_mask: bool = False  # the tokens that top_p and top_k kept
    records_top: int = 0  # how many of the likeliest tokens, with their log-probabilities
    renormalizes: bool = False  # log-probabilities are over the tokens kept, though those are not recorded

    def without_max_tokens(self) -> Sampling:
        """Requests that are equal in this can be sampled in one batch."""
        return replace(self, max_tokens=0)

    @property
    def is_reproducible(self) -> bool:
        """Whether the trainer can compute the very distribution that tokens are drawn from.

        If so, engines report log-probabilities under that distribution. If not, they report the model's own, at
        temperature 1 over the whole vocabulary, and never a figure renormalised over the tokens kept.
        """
        knows_tokens_kept = self.records_mask or self.renormalizes or (self.top_p, self.top_k) == (1, 0)
        return self.temperature > 0 and knows_tokens_kept


@dataclass(frozen=True)
class Adapter:
    """One of several LoRA adapters on a base model. Its matrices lie end to end in one float32 tensor."""

    name: str  # adapters are compared by it, so other weights need another name
    rank: int = field(compare=False)
    scale: float = field(compare=False)
    layers: Mapping[str, tuple[int, int]] = field(compare=False, repr=False)  # the inputs and outputs of each, by name
    weights: Tensor = field(compare=False, repr=False)

    def matrices(self, dtype: torch_dtype | None = None) -> dict[str, tuple[Tensor, Tensor]]:
        """Returns each layer's A, which is (rank, inputs), and its B, which is (outputs, rank)."""
        sizes = [self.rank * width for widths in self.layers.values() for width in widths]
        parts = self.weights.to(dtype).split(sizes)
        pairs = zip(self.layers, parts[::2], parts[1::2], strict=True)
        return {name: (a.view(self.rank, -1), b.view(-1, self.rank)) for name, a, b in pairs}


@dataclass(frozen=True)
class Request:
    prompt_ids: list[int]
    sampling: Sampling
    seed: int
    logprobs: bool = False
    priority: int = 0  # an engine that reorders its waiting requests takes those with the lowest first
    images: Images | None = None
    adapter: Adapter | None = None  # on top of the engine's weights, for this request alone


@dataclass(frozen=True)
class Trajectory:
    """What the engine sampled, in token ids that are never decoded and encoded again."""

    prompt_ids: list[int]
    response_ids: list[int]
    action_mask: list[bool]  # over response_ids: which tokens the policy chose
    logprobs: list[float]  # the engine's, one for each action, if they were asked for
    finish: Finish
    versions: list[int | None] = field(default_factory=list)  # for each action, that of the weights which sampled it
    # Neighbours with the same number are laid out as one tree, in which any prefix that they share runs once. With
    # None, only an equal prompt is shared.
    tree: int | None = None
    joins_previous: bool = False  # it must be in the same micro-batch as the trajectory before it
    images: Images | None = None
    # The experts that the sampler chose, as (tokens, layers, experts for each token). It may end before the tokens do.
    experts: ndarray | None = field(default=None, compare=False)
    sampling_masks: list[ndarray] = field(
        default_factory=list, compare=False
    )  # for each action, those it was drawn from
    # For each action, the sampler's likeliest tokens. Each has two float32 rows: the ids and the log-probabilities.
    top_tokens: list[ndarray] = field(default_factory=list, compare=False)
    loss_weights: list[float] = field(default_factory=list)  # of an example's actions, unless all are 1
    teacher_states: Tensor | None = field(default=None, compare=False)  # (actions, width): what its head is given
    adapter: Adapter | None = None  # for a `MultiLoraLearner`
    # A token to score after each token of the prompt and the response but the last. These then count as the actions.
    targets: list[int] = field(default_factory=list)

    @property
    def action_count(self) -> int:
        return len(self.targets) or sum(self.action_mask)

    def followed_by(self, later: Trajectory) -> Trajectory:
        """`later` was sampled with this trajectory's prompt and response as its prompt."""
        return replace(
            self,
            response_ids=self.response_ids + later.response_ids,
            action_mask=self.action_mask + later.action_mask,
            logprobs=self.logprobs + later.logprobs,
            finish=later.finish,
            versions=self.versions + later.versions,
            experts=_experts_in_turn(self.experts, later.experts),
            sampling_masks=self.sampling_masks + later.sampling_masks,
            top_tokens=self.top_tokens + later.top_tokens,
            loss_weights=self.loss_weights + later.loss_weights,
        )

    def first_tokens(self, count: int, finish: Finish) -> Trajectory:
        """Returns the trajectory with the response cut after `count` tokens, which must all be actions."""
        return replace(
            self,
            response_ids=self.response_ids[:count],
            action_mask=self.action_mask[:count],
            logprobs=self.logprobs[:count],
            finish=finish,
            versions=self.versions[:count],
            sampling_masks=self.sampling_masks[:count],
            top_tokens=self.top_tokens[:count],
        )

    def with_observation(self, ids: list[int]) -> Trajectory:
        """Followed by tokens that the policy did not choose."""
        return replace(self, response_ids=self.response_ids + ids, action_mask=self.action_mask + [False] * len(ids))

    def staleness(self, step: int) -> list[int]:
        """Returns, for each action, by how many steps its weights are older than those that `step` trains."""
        return [step - 1 - version for version in self.versions if version is not None]


def _experts_in_turn(earlier: ndarray | None, later: ndarray | None) -> ndarray | None:
    """`later` read the earlier tokens again. What counts for those is how they were routed when they were sampled."""
    if earlier is None or later is None:
        return later
    joined = later.copy()
    joined[: len(earlier)] = earlier
    return joined


class ToolUse(NamedTuple):
    """One call of a tool by the policy."""

    name: str
    has_failed: bool


@dataclass(frozen=True)
class Sample:
    """A response or an episode, with its text and, once it has been scored, its rewards."""

    trajectory: Trajectory  # of an episode with forks, the one that has its last turn
    index: int  # among the step's samples on all ranks
    text: str = ""
    raw_text: str = ""  # with the special tokens
    turns: Messages = field(default_factory=list)  # of an episode in an environment
    rewards: Mapping[str, float | None] = field(default_factory=dict)  # by the name of the reward
    extras: Mapping[str, object] = field(default_factory=dict)  # what the rewards report beside their scores
    failed: tuple[str, ...] = ()  # the rewards that failed on this sample, which leaves it unscored
    reward: float | None = None  # the weighted sum, or None for an unscored sample
    replica: int = 0  # the number of the engine that sampled it
    forks: tuple[Trajectory, ...] = ()  # an agent's other trajectories. No action is in two of them.
    own_prompt: str | Messages | None = None  # of an episode whose `reset` made or added to the prompt
    last_turn: str | None = None  # as the policy wrote it, where `turns` has it parsed
    counted_tokens: int | None = None  # against rollout.max_tokens, where that is not the whole response
    tool_uses: tuple[ToolUse, ...] | None = None  # None if no tools were offered
    failure: str | None = None  # why the episode failed, which leaves it unscored and without tokens
    # The parts of `reward` that belong to single actions, each after its action's number. The rest comes at the end.
    placed_rewards: Sequence[tuple[int, float]] = ()
    metrics: Mapping[str, float] = field(default_factory=dict)  # that a reward function has logged by name
    has_episode: bool = False  # it is from an environment or an agent
    environment: object = None  # a `FinishedEnvironment`, kept only until the rewards have read it

    @property
    def trajectories(self) -> list[Trajectory]:
        """The trajectories to train on. An episode that failed, or whose agent made no call, has none."""
        return [trajectory for trajectory in (*self.forks, self.trajectory) if trajectory.response_ids]

    @property
    def action_count(self) -> int:
        return sum(trajectory.action_count for trajectory in self.trajectories)

    def staleness(self, step: int) -> list[int]:
        return [age for trajectory in self.trajectories for age in trajectory.staleness(step)]

    @property
    def final_text(self) -> str:
        if self.last_turn is not None:
            return self.last_turn
        return self.turns[-1]["content"] if self.turns else self.text


def trajectories_of(samples: Iterable[Sample]) -> list[Trajectory]:
    return [trajectory for sample in samples for trajectory in sample.trajectories]


@dataclass(frozen=True)
class Group:
    """The samples of one prompt. A group is never split between ranks."""

    prompt: Prompt
    samples: list[Sample]

    def at_index(self, group_index: int) -> Group:
        """Returns the group with its samples numbered as those of a step's group of this index."""
        numbered = enumerate(self.samples, start=group_index * len(self.samples))
        return Group(self.prompt, [replace(sample, index=index) for index, sample in numbered])


def samples_of(groups: Iterable[Group]) -> list[Sample]:
    return [sample for group in groups for sample in group.samples]


def has_zero_variance(rewards: Sequence[float | None]) -> bool:
    """Whether a group's scored samples all have the same reward, so that comparing them teaches nothing."""
    return len({reward for reward in rewards if reward is not None}) < 2


def is_zero_variance_group(samples: Sequence[Sample]) -> bool:
    """Tells whether a group teaches nothing.

    Equal totals still teach if they are earned at different turns or tokens.
    """
    scored = [sample for sample in samples if sample.reward is not None]
    placed = {
        tuple((stage, reward) for stage, (_, reward) in enumerate(sorted(sample.placed_rewards)) if reward)
        for sample in scored
    }
    return has_zero_variance([sample.reward for sample in scored]) and len(placed) < 2


@dataclass(frozen=True)
class Batch:
    """A batch: this rank's share of the scored groups, or the examples, of one step."""

    step: int
    groups: list[Group]
    max_logprob_gap: float = 0.0  # how far the sampler's log-probabilities may lie from the trainer's, on average
    metrics: Metrics = field(default_factory=dict)  # what only the rollout worker knows, the same on every rank


@dataclass(frozen=True)
class ModelFiles:
    """A saved model, and perhaps a LoRA adapter to put on it."""

    path: str
    adapter: str | None = None
    revision: str | None = None  # of `path`, on the hub


@dataclass(frozen=True)
class PolicyWeights:
    """What an engine is to generate from."""

    model: Model
    # The number of steps that have trained the model. None means that the weights may have changed untracked, so an
    # engine reloads all of them.
    version: int | None = None
    edits: int = 0  # how often the weights were changed other than by the optimizer, frozen ones perhaps included
    overrides: Mapping[int, Tensor] | None = None  # values to use in place of the model's tensors, keyed by id(tensor)
    files: ModelFiles | None = None  # set by a batch job, whose model is in host memory or not read at all


SEGMENT_ATTENTION = "rlhf_segments"  # its name among transformers' attention functions
# What the guard can move to host memory, in the order in which it is worth moving.
OFFLOADABLE = ("optimizer", "other models", "policy")


@dataclass(frozen=True)
class MemoryPlan:
    """How a run is fitted into memory. It changes nothing of what is computed, but for rounding."""

    zero_stage: int
    micro_batch_tokens: int
    gradient_checkpointing: bool = False
    offload_optimizer: bool = False  # DeepSpeed keeps it on the host throughout
    offloaded: tuple[str, ...] = ()  # of OFFLOADABLE, while generating
    cache_bytes: int = 0  # for vLLM's keys and values, on each rank
    offload_activations: bool = False  # beside gradient checkpointing, which it implies
    shares_weights: bool = False  # vLLM reads the trainer's own tensors
    small_engine: bool = False  # vLLM takes smaller batches, and has no more context than the run needs
    sequence_parallel: int = 1  # the ranks that split each micro-batch, which then has that many times the tokens
    expert_parallel: int = 1  # the ranks that split each layer's experts
