"""What the server asks of the ranks. Rank 0 makes these from requests that it has checked, and sends them to all."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from rlhf.learner.optimizers import OptimizerSettings
from rlhf.models.multi_lora import LoraSettings
from rlhf.serve.losses import Loss
from rlhf.serve.store import StatePath
from rlhf.types import Request

Metadata = dict[str, str] | None  # the user's own


class Datum(NamedTuple):
    tokens: list[int]
    targets: list[int]  # one for each token
    inputs: dict[str, Tensor]  # of the loss, each with a number for each token


@dataclass(frozen=True)
class CreateClient:
    client: str
    lora: LoraSettings
    seed: int
    metadata: Metadata
    state: StatePath | None = None  # to start from
    with_optimizer: bool = False


@dataclass(frozen=True)
class Pass:
    """A forward pass, and perhaps a backward one. It gives each datum's log-probabilities, and the loss."""

    owner: str  # a training client, or a sampler
    data: list[Datum]
    loss: Loss | None = None
    backward: bool = False


@dataclass(frozen=True)
class OptimStep:
    client: str
    settings: OptimizerSettings


@dataclass(frozen=True)
class Save:
    client: str
    path: StatePath
    overwrite: bool
    ttl_seconds: int | None
    metadata: Metadata


@dataclass(frozen=True)
class CreateSampler:
    """Takes a snapshot of a training client's adapter, or of a saved one. With neither, it samples the base model."""

    sampler: str
    source: str | StatePath | None


@dataclass(frozen=True)
class Sample:
    sampler: str
    requests: list[Request]
    rank: int  # of the sampler's adapter


@dataclass(frozen=True)
class Delete:
    path: StatePath


@dataclass(frozen=True)
class Free:
    owners: list[str]  # training clients and samplers


Job = CreateClient | Pass | OptimStep | Save | CreateSampler | Sample | Delete | Free


@dataclass
class Round:
    """What every rank does next, in this order. Each job has a number, under which its result is reported."""

    slot_rank: int  # the engine must have slots of at least this rank
    jobs: dict[int, Job] = field(default_factory=dict)  # the quick ones, which run one after another
    passes: dict[int, Pass] = field(default_factory=dict)  # which run as one batch
    samples: dict[int, Sample] = field(default_factory=dict)  # which join those that are running
    advances: bool = False  # the engine then works for a token
