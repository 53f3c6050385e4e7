"""The nouns that pass between the layers."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:  # so that reading data, and saying what is wrong with it, need not wait for torch
    from torch import Tensor

Messages = list[dict[str, Any]]
Metrics = dict[str, float]
Finish = Literal["eos", "stop", "length"]
MAX_REWARD = 3.4e38  # advantages are float32


@dataclass(frozen=True)
class Prompt:
    row: str  # the file and line, for the rollout log and for errors
    content: str | Messages
    text: str  # as the model sees it, after the chat template
    ids: list[int]
    columns: dict[str, Any]
    answer: Any = None
    source: str | None = None  # the data set that the row says it is from
    tools: list[dict[str, Any]] | None = None  # the row's own, for the chat template


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    stop: tuple[str, ...] = ()
    eos_ids: tuple[int, ...] = ()

    def with_any_length(self) -> Sampling:
        return replace(self, max_tokens=0)

    @property
    def is_plain_softmax(self) -> bool:
        """Whether tokens are drawn from softmax(logits / temperature), which the trainer can reproduce exactly.

        If so, engines report log-probabilities under that distribution. If not, they report the model's own, at
        temperature 1 over the whole vocabulary, and never a figure renormalised over the tokens kept.
        """
        return self.temperature > 0 and (self.top_p, self.top_k, self.repetition_penalty) == (1, 0, 1)


@dataclass(frozen=True)
class Request:
    prompt_ids: list[int]
    sampling: Sampling
    seed: int
    logprobs: bool = False


@dataclass(frozen=True)
class Trajectory:
    """What the engine sampled, in token ids that are never decoded and encoded again."""

    prompt_ids: list[int]
    response_ids: list[int]
    action_mask: list[bool]  # over response_ids: which tokens the policy chose
    logprobs: list[float]  # the engine's, one for each action, if they were asked for
    finish: Finish
    version: int | None = None  # of the weights that sampled it


@dataclass(eq=False)
class Sample:
    """A trajectory and what a step works out about it. Each tensor has one entry for each action."""

    trajectory: Trajectory
    index: int  # among the step's samples on all ranks
    text: str = ""
    raw_text: str = ""  # with the special tokens
    turns: Messages = field(default_factory=list)  # of an episode in an environment
    rewards: dict[str, float | None] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)  # what the rewards report beside their scores
    failed: list[str] = field(default_factory=list)  # the sources that failed on it, which leaves it unscored
    reward: float | None = None
    replica: int = 0  # of the engine that sampled it
    is_checked: bool = False  # it goes through the trainer even with nothing to learn, to measure the gap
    old_logprobs: Tensor | None = None
    mismatch: Tensor | None = None  # the trainer's log-probabilities before the update, less the engine's
    reference_logprobs: Tensor | None = None
    values: Tensor | None = None
    advantages: Tensor | None = None
    returns: Tensor | None = None

    @property
    def final_text(self) -> str:
        return self.turns[-1]["content"] if self.turns else self.text

    @property
    def actions(self) -> int:
        return sum(self.trajectory.action_mask)


@dataclass(frozen=True)
class Group:
    """The samples of one prompt. A group stays on one rank."""

    prompt: Prompt
    samples: list[Sample]


SEGMENT_ATTENTION = "rlhf_segments"  # its name among transformers' attention functions
# What the guard can move to host memory, in the order in which it is worth moving.
OFFLOADABLE = ("optimizer", "other models", "policy")


@dataclass(frozen=True)
class Layout:
    """How a run is fitted into memory. It changes nothing of what is computed, but for rounding."""

    zero_stage: int
    micro_batch_tokens: int
    gradient_checkpointing: bool = False
    offload_optimizer: bool = False  # DeepSpeed keeps it on the host throughout
    offloaded: tuple[str, ...] = ()  # of OFFLOADABLE, while generating
    cache_bytes: int = 0  # for vLLM's keys and values, on each rank
