"""Which of a run's logged samples the report shows."""

import base64
import io
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from rlhf.errors import UserError
from rlhf.tracking.folder import LoggedSample, RunFolder
from rlhf.types import Columns, Messages, Metrics
from rlhf.utils.images import decoded, read_bytes

T = TypeVar("T")
_SHOWN_PROMPTS = 6
_SEARCHED_STEPS = 20  # at each end of a run, for training prompts that were answered at both
_SHOWN_CHARS = 2000
_SHOWN_PICTURES, _PICTURE_PIXELS = 4, 192  # of one prompt; on each side
_RANKED_STEPS, _EXTREMES = 5, 3  # the steps whose best and worst samples are shown, and how many of each
MOST_LISTED = 2000  # samples in the page's search
_MOST_SAMPLED_STEPS = 40
_MOST_READ = 2048  # samples of a step, so that the work of rank 0, which writes a live report, does not grow with it


@dataclass(frozen=True)
class _Turn:
    is_policys: bool
    speaker: str
    reasoning: str
    text: str
    calls: list[str]


def _turn_of(message: Columns) -> _Turn:
    is_policys = message.get("role") == "assistant"
    speaker = "policy" if is_policys else " ".join(str(message[key]) for key in ("role", "name") if message.get(key))
    text, reasoning = str(message.get("content") or ""), str(message.get("reasoning_content") or "")
    calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message.get("tool_calls") or ()]
    return _Turn(is_policys, speaker, "" if reasoning in text else reasoning, text, calls)


@dataclass(frozen=True)
class Answer:
    step: int
    sample: LoggedSample

    @property
    def turns(self) -> list[_Turn]:
        """Returns an episode's turns. The log is a file that the user may have edited."""
        logged = dict(self.sample).get("turns")
        return [_turn_of(turn) for turn in logged if isinstance(turn, dict)] if isinstance(logged, list) else []

    @property
    def pictures(self) -> list[str]:
        """Small copies of the prompt's images, as JPEG in base64. A file that has gone is left out."""
        paths, found = dict(self.sample).get("images"), []
        for path in paths[:_SHOWN_PICTURES] if isinstance(paths, list) else ():
            with suppress(UserError):
                picture, saved = decoded(read_bytes(str(path))), io.BytesIO()
                picture.thumbnail((_PICTURE_PIXELS, _PICTURE_PIXELS))
                picture.save(saved, "JPEG")
                found.append(base64.b64encode(saved.getvalue()).decode())
        return found

    @property
    def reasons(self) -> dict[str, str]:
        """Why each judge or grader gave its score, by its name."""
        extras = dict(self.sample).get("extras")
        logged = extras.items() if isinstance(extras, dict) else ()
        return {key.removesuffix("/reason"): str(reason) for key, reason in logged if key.endswith("/reason")}

    @property
    def figures(self) -> dict[str, float]:
        logged = dict(self.sample)
        return {name: value for name in ("reward", "loss") if isinstance(value := logged.get(name), int | float)}


def last_episode(folder: RunFolder, steps: Sequence[Metrics]) -> Answer | None:
    """The one with the most turns."""
    if not steps or "response/turns_mean" not in steps[-1]:
        return None
    step = int(steps[-1]["step"])
    answers = [Answer(step, sample) for sample in folder.read_samples(f"rollouts/step-{step}.jsonl", _MOST_READ)]
    return max(answers, key=lambda answer: len(answer.turns), default=None)


def answer_pairs(folder: RunFolder, kind: str, rows: Sequence[Metrics]) -> list[tuple[Answer, Answer]]:
    """The earliest and the latest answer to a few prompts that have both. `kind` is the folder rollouts or evals."""

    def first_answers(steps: Sequence[int]) -> dict[str, Answer]:
        answers: dict[str, Answer] = {}
        for step in steps:
            for sample in folder.read_samples(f"{kind}/step-{step}.jsonl", _MOST_READ):
                answers.setdefault(sample["row"], Answer(step, sample))
        return answers

    steps = [int(row["step"]) for row in rows]
    count = min(len(steps) // 2, _SEARCHED_STEPS if kind == "rollouts" else 1)
    early, late = first_answers(steps[:count]), first_answers(steps[::-1][:count])
    pairs = [(answer, late[row]) for row, answer in early.items() if row in late]
    stride = max(len(pairs) // _SHOWN_PROMPTS, 1)
    return pairs[::stride][:_SHOWN_PROMPTS]


def shown(content: str | Messages) -> str:
    if not isinstance(content, str):
        content = "\n".join(f"{message['role']}: {message.get('content')}" for message in content)
    return content[:_SHOWN_CHARS] + "…" if len(content) > _SHOWN_CHARS else content


def best_and_worst(folder: RunFolder, rows: Sequence[Metrics]) -> dict[int, list[tuple[Answer, Answer]]]:
    """Pairs some of the best and the worst samples, by reward or by loss, for a few steps with the last first."""
    found = {}
    for step in _spread([int(row["step"]) for row in rows], _RANKED_STEPS):
        answers = [Answer(step, sample) for sample in folder.read_samples(f"rollouts/step-{step}.jsonl", _MOST_READ)]
        ranked = [answer for answer in answers if answer.figures]
        ranked.sort(key=lambda entry: -entry.figures["reward"] if "reward" in entry.figures else entry.figures["loss"])
        count = min(_EXTREMES, len(ranked) // 2)
        if count:
            found[step] = list(zip(ranked[:count], ranked[::-1][:count], strict=True))
    return found


def listed(folder: RunFolder, rows: Sequence[Metrics], text: str | None) -> tuple[list[Answer], bool]:
    """The training samples for the page's search, the latest first, and whether they are all that there are.

    With `text`, they are those that contain it, from every step. Without, they are spread over the run.
    """
    steps = [int(row["step"]) for row in rows]
    chosen = steps[::-1] if text else _spread(steps, _MOST_SAMPLED_STEPS)
    found: list[Answer] = []
    is_all = len(chosen) == len(steps)
    for step in chosen:
        samples = folder.read_samples(f"rollouts/step-{step}.jsonl", None if text else _MOST_READ)
        if text:
            samples = [entry for entry in samples if text.casefold() in _words_of(entry).casefold()]
        room = MOST_LISTED - len(found) if text else MOST_LISTED // len(chosen)
        found += [Answer(step, sample) for sample in _spread(samples, room)[::-1]]
        is_all &= len(samples) <= room
    return found, is_all


def _words_of(sample: LoggedSample) -> str:
    prompt = sample["prompt"]
    words = [prompt] if isinstance(prompt, str) else [str(message.get("content")) for message in prompt]
    return "\n".join([sample["row"], *words, sample["response"], str(dict(sample).get("rejected") or "")])


def _spread(items: Sequence[T], most: int) -> list[T]:
    """Evenly spaced, from the last to the first."""
    if len(items) <= most:
        return list(items[::-1])
    return [items[-1 - number * (len(items) - 1) // max(most - 1, 1)] for number in range(most)]
