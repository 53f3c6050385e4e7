"""Rows as the model will read them, with the trained tokens marked, for the terminal and the report."""

from itertools import groupby

from rlhf.data.example_set import ExampleSet
from rlhf.data.prompt_set import PromptSet
from rlhf.types import Tokenizer, Trajectory

_ROWS = 4
_CHARS = 400  # of a stretch of tokens that are all trained, or all not
_STRETCHES = 12


def previews(rows: ExampleSet | PromptSet, tokenizer: Tokenizer, is_scored: bool) -> list[dict[str, str]]:
    """The first row, and a few from across the set. With `is_scored`, what is trained is a score after the text."""
    found = []
    for index in sorted({number * len(rows) // _ROWS for number in range(_ROWS)}):
        if isinstance(rows, PromptSet):
            prompt = rows[index]
            found.append({"row": prompt.row, "text": f"{_text(tokenizer, prompt.ids)}«the sampled response»"})
            continue
        example, lines = rows[index], []
        labels = ("chosen:   ", "rejected: ") if len(example.samples) == 2 else ("",)
        for label, sample in zip(labels, example.samples, strict=True):
            for trajectory in sample.trajectories[:_ROWS]:
                lines.append(
                    label
                    + (
                        f"{_text(tokenizer, trajectory.prompt_ids)}«the score»"
                        if is_scored
                        else marked(tokenizer, trajectory)
                    )
                )
        found.append({"row": example.prompt.row, "text": "\n".join(lines)})
    return found


def marked(tokenizer: Tokenizer, trajectory: Trajectory) -> str:
    """Returns a trajectory's text on one line, with the trained tokens in «»."""
    is_trained = [False] * len(trajectory.prompt_ids) + trajectory.action_mask
    tokens = zip(trajectory.prompt_ids + trajectory.response_ids, is_trained, strict=True)
    stretches, before = [], list[int]()
    for trains, stretch in groupby(tokens, key=lambda pair: pair[1]):
        ids = [token for token, _ in stretch]
        text = _text(tokenizer, ids, before)
        stretches.append(f"«{text}»" if trains else text)
        before = ids
    if len(stretches) > _STRETCHES:
        stretches[_STRETCHES - 2 : -2] = [" […] "]
    return "".join(stretches)


def _text(tokenizer: Tokenizer, ids: list[int], before: list[int] | None = None) -> str:
    context = before[-1:] if before else []  # SentencePiece drops the space with which a text begins
    text = tokenizer.decode(context + ids).removeprefix(tokenizer.decode(context))
    if len(text) > _CHARS:
        text = f"{text[: _CHARS // 2]} […] {text[-_CHARS // 2 :]}"
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
