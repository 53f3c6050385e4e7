"""What every generation engine offers."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from rlhf.inference.shared_weights import SharedWeights
from rlhf.types import Images, MemoryPlan, ModelFiles, PolicyWeights, Request, Trajectory, Wish

Finished = list[tuple[Hashable, Trajectory]]  # each with the key that its request was submitted under
Offload = Callable[[], AbstractContextManager[object]]  # keeps something in host memory for the length of a block


class ScoreRequest(NamedTuple):
    ids: list[int]
    start: int = 1  # the first token whose log-probability is wanted
    images: Images | None = None


@dataclass(frozen=True)
class EnginePlan:
    """What a training run or a batch job knows in advance of how it will use its engine."""

    length: int = 0  # the tokens in the longest prompt with its response
    tempered_logprobs: bool = True  # whether log-probabilities are wanted after the temperature is applied
    memory: MemoryPlan | None = None
    samples: int = 0  # how many one replica generates at a time, or 0 if that is unknown
    may_stay_awake: bool = False  # the engine's weights and cache fit on the device beside the training pass
    compiles_on_cpu: bool = False  # the run is long enough to repay the time that compiling takes
    is_batch_job: bool = False  # then the engine never sleeps, and needs only `length` tokens
    files: ModelFiles | None = None  # a saved model for the engine to read by itself, in place of being sent weights
    images: int = 0  # the most in one prompt
    records_experts: Wish = False
    records_mask: bool = False
    records_top: int = 0
    shares_weights: bool = False  # vLLM is to read the trainer's own tensors
    adapter_slots: int = 0  # how many of the requests' own adapters vLLM holds at once
    adapter_rank: int = 0  # the largest that those may have


class Engine(Protocol):
    """One replica of the policy. It starts asleep, and generates between `load` and `sleep`.

    Under tensor parallelism, all the ranks of a replica must make the same calls in the same order.
    """

    name: str
    copies_weights: bool  # false if it generates with the very model that it is given
    shared: SharedWeights | None  # the trainer's tensors, if it runs a model of its own on them
    max_length: int | None
    max_logprob_gap: float  # the largest mean difference from the model's log-probabilities that rounding can explain
    is_closed: bool

    def load(self, weights: PolicyWeights, offload_model: Offload = nullcontext) -> None:
        """Wake, take these weights, and verify that they arrived. Raises `SyncError` if they did not.

        An engine that copies the weights enters `offload_model` before it allocates its cache, and exits in `sleep`.
        """

    def submit(self, key: Hashable, request: Request) -> None:
        """Queue a request. `advance` returns its trajectory under `key`."""

    def advance(self) -> Finished:
        """Work for about one token, and return the requests that have ended."""

    def pause(self) -> Finished:
        """Drop every request that has not ended, and return the tokens so far of those that have any."""

    def abort(self) -> None:
        """Drop every request that has not ended."""

    def score(self, texts: Sequence[ScoreRequest]) -> list[list[float]]:
        """Returns, for each text, the log-probabilities of its tokens from `start` on, at temperature 1.

        No request may be running.
        """

    def sleep(self) -> None:
        """Give the device's memory back, until the next `load`."""

    def close(self) -> None:
        """Free the engine for good."""
