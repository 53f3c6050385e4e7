"""What every generation engine offers."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from rlhf.config.schema import SamplingConfig
from rlhf.dist import groups
from rlhf.dist.threads import one_thread_on_gpu
from rlhf.special_tokens import visible_ids
from rlhf.types import Layout, Request, Sample, Sampling, Trajectory

Finished = list[tuple[Hashable, Trajectory]]
_DECODE_CONTEXT = 4
_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
_MOST_PADDING = 0.15


class Scored(NamedTuple):
    ids: list[int]
    start: int = 1  # of the tokens whose log-probabilities are wanted


@dataclass(frozen=True)
class Needs:
    """What a training loop or a batch job knows in advance of how it will use its engine."""

    length: int = 0
    tempered_logprobs: bool = True
    layout: Layout | None = None
    samples: int = 0  # that one replica generates at a time; 0 is unknown
    may_stay_awake: bool = False  # its weights and cache fit on the device beside the training pass
    compiles_on_cpu: bool = False  # the run is long enough to repay it
    is_alone: bool = False  # on the device, so it never sleeps, and needs no more than `length`
    path: str | None = None  # from which it reads the weights itself


class Engine(Protocol):
    """Built asleep. It generates after `wake_weights` and `wake_cache`, in that order, until `sleep`."""

    name: str
    max_length: int | None
    closed: bool

    def wake_weights(self) -> None: ...

    def wake_cache(self) -> None: ...

    def submit(self, key: Hashable, request: Request) -> None: ...

    def advance(self) -> Finished:
        """Work for about one token, and return the requests that have ended."""

    def abort(self) -> None:
        """Drop every request that has not ended."""

    def score(self, texts: Sequence[Scored]) -> list[list[float]]:
        """The log-probabilities of given tokens, at temperature 1."""

    def sleep(self) -> None: ...

    def close(self) -> None: ...


def run_requests(
    engine: Engine, requests: Sequence[Request], between_tokens: Callable[[], None] = lambda: None
) -> list[Trajectory]:
    done: dict[Hashable, Trajectory] = {}
    try:
        for index, request in enumerate(requests):
            engine.submit(index, request)
        with one_thread_on_gpu():
            while len(done) < len(requests):
                between_tokens()
                done.update(engine.advance())
    finally:
        engine.abort()
    return [done[index] for index in range(len(requests))]


def like_lengths(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Batches of indices, the longest first, within a budget of tokens and with little padding."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        width, budget = lengths[batch[0]] if batch else 0, _BATCH_TOKENS[groups.device().type]
        is_ragged = lengths[index] < (1 - _MOST_PADDING) * width and width * len(batch) > budget / 8
        if is_ragged or (batch and width * (len(batch) + 1) > budget):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def sample_of(tokenizer: Any, trajectory: Trajectory, index: int, stop: Sequence[str]) -> Sample:
    raw = decode_after(tokenizer, trajectory.prompt_ids, trajectory.response_ids)
    return Sample(trajectory, index, response_text(tokenizer, trajectory, stop), raw)


def sampling_of(config: SamplingConfig, eos_ids: tuple[int, ...]) -> Sampling:
    values = config.model_dump(include=set(SamplingConfig.model_fields))
    values["top_k"] = max(config.top_k, 0)  # vLLM's users write -1 for none
    return Sampling(**values, eos_ids=eos_ids)


def response_text(tokenizer: Any, trajectory: Trajectory, stop: Sequence[str]) -> str:
    """The continuation, as rewards and outputs have it: without the token or the stop string that ended it."""
    ids = trajectory.response_ids[:-1] if trajectory.finish == "eos" else trajectory.response_ids
    text = visible_text(tokenizer, trajectory.prompt_ids, ids)
    return text[: min((text.index(string) for string in stop if string in text), default=None)]


def visible_text(tokenizer: Any, prompt_ids: list[int], ids: list[int]) -> str:
    return decode_after(tokenizer, visible_ids(tokenizer, prompt_ids[-_DECODE_CONTEXT:]), visible_ids(tokenizer, ids))


def decode_after(tokenizer: Any, prompt_ids: list[int], ids: list[int]) -> str:
    """Decoded alone, a continuation would lose its leading space with SentencePiece."""
    options = {"skip_special_tokens": False, "clean_up_tokenization_spaces": False}
    context = prompt_ids[-_DECODE_CONTEXT:]
    before, whole = tokenizer.decode(context, **options), tokenizer.decode(context + ids, **options)
    return whole.removeprefix(before) if whole.startswith(before) else tokenizer.decode(ids, **options)
