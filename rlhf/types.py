"""The nouns that pass between the layers."""

from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

Messages = list[dict[str, Any]]
Metrics = dict[str, float]
Finish = Literal["eos", "stop", "length"]


@dataclass(frozen=True)
class Prompt:
    row: str  # the file and line, for the rollout log and for errors
    content: str | Messages
    text: str  # as the model sees it, after the chat template
    ids: list[int]
    columns: dict[str, Any]
    answer: Any = None


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    stop: tuple[str, ...] = ()
    eos_ids: tuple[int, ...] = ()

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
    rewards: dict[str, float | None] = field(default_factory=dict)
    reward: float | None = None
    old_logprobs: Tensor | None = None
    mismatch: Tensor | None = None  # the trainer's log-probabilities before the update, less the engine's
    reference_logprobs: Tensor | None = None
    values: Tensor | None = None
    advantages: Tensor | None = None
    returns: Tensor | None = None

    @property
    def actions(self) -> int:
        return sum(self.trajectory.action_mask)


@dataclass(frozen=True)
class Group:
    """The samples of one prompt. A group stays on one rank."""

    prompt: Prompt
    samples: list[Sample]
