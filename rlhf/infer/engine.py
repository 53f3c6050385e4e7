"""What every generation engine offers."""

from collections.abc import Sequence
from typing import Any, Protocol

from rlhf.config.schema import SamplingConfig
from rlhf.types import Request, Sampling, Trajectory

_DECODE_CONTEXT = 4


class Engine(Protocol):
    """Built asleep. It generates after `wake_weights` and `wake_cache`, in that order, until `sleep`."""

    name: str
    max_length: int | None
    closed: bool

    def wake_weights(self) -> None: ...

    def wake_cache(self) -> None: ...

    def generate(self, requests: Sequence[Request]) -> list[Trajectory]: ...

    def sleep(self) -> None: ...

    def close(self) -> None: ...


def sampling_of(config: SamplingConfig, eos_ids: tuple[int, ...]) -> Sampling:
    values = config.model_dump(include=set(SamplingConfig.model_fields))
    values["top_k"] = max(config.top_k, 0)  # vLLM's users write -1 for none
    return Sampling(**values, eos_ids=eos_ids)


def response_text(tokenizer: Any, trajectory: Trajectory, stop: Sequence[str]) -> str:
    """The continuation, without special tokens, the end token or the stop string."""
    ids = trajectory.response_ids[:-1] if trajectory.finish == "eos" else trajectory.response_ids
    text = decode_after(tokenizer, trajectory.prompt_ids, ids, skip_special_tokens=True)
    return text[: min((text.index(string) for string in stop if string in text), default=None)]


def decode_after(tokenizer: Any, prompt_ids: list[int], ids: list[int], skip_special_tokens: bool) -> str:
    """Decoded alone, a continuation would lose its leading space with SentencePiece."""
    options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
    context = prompt_ids[-_DECODE_CONTEXT:]
    before, whole = tokenizer.decode(context, **options), tokenizer.decode(context + ids, **options)
    return whole.removeprefix(before) if whole.startswith(before) else tokenizer.decode(ids, **options)
