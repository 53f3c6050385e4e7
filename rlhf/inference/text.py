"""Decoding a trajectory's token ids into the text that rewards and outputs have."""

from collections.abc import Sequence

from rlhf.data.special_tokens import visible_ids
from rlhf.types import Sample, Tokenizer, Trajectory

_DECODE_CONTEXT = 4  # tokens of the prompt that are decoded along with a continuation


def sample_of(tokenizer: Tokenizer, trajectory: Trajectory, index: int, stop: Sequence[str]) -> Sample:
    raw = decode_after(tokenizer, trajectory.prompt_ids, trajectory.response_ids)
    return Sample(trajectory, index, response_text(tokenizer, trajectory, stop), raw)


def response_text(tokenizer: Tokenizer, trajectory: Trajectory, stop: Sequence[str]) -> str:
    """The continuation, as rewards and outputs have it: without the token or the stop string that ended it."""
    ids = trajectory.response_ids[:-1] if trajectory.finish == "eos" else trajectory.response_ids
    text = visible_text(tokenizer, trajectory.prompt_ids, ids)
    stop_positions = [text.index(string) for string in stop if string in text]
    return text[: min(stop_positions, default=len(text))]


def visible_text(tokenizer: Tokenizer, prompt_ids: list[int], ids: list[int]) -> str:
    return decode_after(tokenizer, visible_ids(tokenizer, prompt_ids[-_DECODE_CONTEXT:]), visible_ids(tokenizer, ids))


def decode_after(tokenizer: Tokenizer, prompt_ids: list[int], ids: list[int]) -> str:
    """Decoded alone, a continuation would lose its leading space with SentencePiece."""
    options = {"skip_special_tokens": False, "clean_up_tokenization_spaces": False}
    context = prompt_ids[-_DECODE_CONTEXT:]
    before, whole = tokenizer.decode(context, **options), tokenizer.decode(context + ids, **options)
    return whole.removeprefix(before) if whole.startswith(before) else tokenizer.decode(ids, **options)
