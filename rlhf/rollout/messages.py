"""What the training ranks and the generating ranks say to each other. A replica obeys its orders between two tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from rlhf.inference.interface import EnginePlan
from rlhf.rewards.environments import Wanted
from rlhf.rollout.scheduler import Assignment, GroupId, GroupProgress
from rlhf.types import Group, Metrics, Prompt, Trajectory

# Orders, from rank 0 to the first rank of each replica.


@dataclass(frozen=True)
class Setup:
    """The first order. The training ranks have read the data and planned the memory."""

    output: Path
    steps_done: int
    plan: EnginePlan
    prompt_limit: int
    wants_environments: Wanted  # whether the rewards read them


@dataclass(frozen=True)
class Load:
    """Pause, receive these tensors by broadcast, and score the probe. With no tensors, the weights are unchanged."""

    version: int
    edits: int
    tensors: Mapping[str, torch.dtype]  # by name, in the order of the broadcast
    probe: Sequence[Trajectory]


@dataclass(frozen=True)
class StartGroups:
    assignments: Sequence[Assignment]


@dataclass(frozen=True)
class Release:
    """A step has taken these groups, so a checkpoint no longer needs them."""

    group_ids: Sequence[GroupId]


@dataclass(frozen=True)
class Evaluate:
    sets: Mapping[str, Sequence[Prompt]]


@dataclass(frozen=True)
class InStep:
    """Between steps the run evaluates and saves, and an engine that is idle then is not waiting for training."""

    has_begun: bool  # false once it has ended


@dataclass(frozen=True)
class SendProgress:
    """Asks for the groups in flight, for a checkpoint."""


@dataclass(frozen=True)
class End:
    """The last order. The generating ranks return what the training ranks return, or raise what they raise."""

    steps_done: int = 0
    outcome: Metrics | BaseException | None = None


# Replies, from the first rank of a replica. Groups go to their own training ranks, and the others to rank 0.


@dataclass(frozen=True)
class Ready:
    max_length: int | None
    # The tensors that each sync must bring, with any adapter merged in. None if the replica keeps its weights.
    shapes: Mapping[str, tuple[int, ...]] | None


@dataclass(frozen=True)
class Loaded:
    replica: int
    probe_logprobs: list[float]
    max_logprob_gap: float
    without_tokens: list[GroupId]
    waited_seconds: float  # within steps since the last load, with no group to sample


@dataclass(frozen=True)
class Status:
    """Sent unasked, whenever it changes."""

    replica: int
    done: Sequence[GroupId]  # the groups that have ended since the last status
    requests: int  # in the engine


@dataclass(frozen=True)
class EndedGroup:
    """Sent to the training rank that scores the group, as soon as its last sample has ended."""

    group_id: GroupId
    group: Group


@dataclass(frozen=True)
class HeldOutGroups:
    """Every replica sends one to every training rank, even with no groups."""

    groups: Mapping[str, list[Group]]  # by the name of the held-out set


@dataclass(frozen=True)
class ProgressReply:
    groups: Mapping[GroupId, GroupProgress]


@dataclass(frozen=True)
class Failed:
    """The replica generates no more, but still obeys, so that the run can save before it ends."""

    error: BaseException
