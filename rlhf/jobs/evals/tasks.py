"""The kinds of evaluation. Each turns a row into questions for the engine, and the answers into the row's detail."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rlhf.config.datasets import training_paths
from rlhf.config.schema import Config
from rlhf.data.chats import as_chat
from rlhf.data.choices import labelled_choices, right_choice
from rlhf.data.columns import Row, column, first_column, parse_row, raw_rows
from rlhf.data.documents import COLOSSAL
from rlhf.data.prompts import fitted_prompts, refuse_images, shortened, text_of
from rlhf.data.text import check_characters
from rlhf.errors import UserError
from rlhf.inference.interface import ScoreRequest
from rlhf.jobs.batch.chunks import Item, Result
from rlhf.jobs.batch.inputs import Prompter
from rlhf.jobs.evals.likelihood import continuation, loss_over, spaced, windows
from rlhf.types import Group, Messages, Prompt


@dataclass(frozen=True)
class Question:
    finish: Callable[[list[list[float]], Group | None], Result]
    scored: list[ScoreRequest] = field(default_factory=list)
    prompt: Prompt | None = None  # to generate from
    greedy_tokens: int = 0  # in place of the job's own sampling


class Tasks:
    def __init__(self, config: Config, prompter: Prompter, needs_answers: bool, needs_prompts: bool) -> None:
        self._config, self._prompter, self._tokenizer = config, prompter, prompter.tokenizer
        self._needs_answers, self._needs_prompts, task = needs_answers, needs_prompts, config.task
        pool = raw_rows(training_paths(config) or config.data.input, config.data)
        self._shots = [self._example(*pair) for pair in itertools.islice(pool, task.shots and task.shots + 1)]
        if len(self._shots) < task.shots + bool(task.shots and not config.data.train):
            raise UserError(f"task.shots is {task.shots}, and there are too few rows to take the examples from.")

    def question(self, item: Item) -> Question | None:
        """Returns a row's question, or None for a row that `data.overlong` drops."""
        if COLOSSAL in item.row:
            return self._colossal(item)
        kind = self._config.task.kind
        if kind == "perplexity":
            return self._perplexity(_text(item))
        row = parse_row(
            item.place,
            item.row,
            self._config.data,
            self._needs_answers or kind == "choice",
            kind != "choice",
            self._needs_prompts,
        )
        if (
            self._shots
            and self._prompter.reader
            and any(asked.images for asked in (row, *(shot for shot, _ in self._shots)))
        ):
            raise UserError(f"{row.place}: task.shots does not apply to rows with images. Set task.shots=0.")
        versions = self._with_shots(row)
        if kind == "generate":
            prompt = self._prompter.prompt(self._first_that_fits(versions, self._prompter.prompt_tokens))
            return Question(_graded, prompt=prompt) if prompt else None
        if kind == "choice":
            choices, right = _choices(row)
            scored = self._fitted(versions, choices)
            return Question(lambda logprobs, _: _chosen(logprobs, choices, right), scored) if scored else None
        scored = self._fitted(versions, _targets(row))
        return Question(lambda logprobs, _: _losses(logprobs), scored) if scored else None

    def _example(self, place: str, raw: dict[str, Any]) -> tuple[Row, str]:
        kind = self._config.task.kind
        if kind == "perplexity" or COLOSSAL in raw:
            raise UserError("task.shots does not apply to perplexity, nor to a ColossalEval file, which has its own.")
        row = parse_row(place, raw, self._config.data, needs_answer=kind != "loss", shows_choices=kind != "choice")
        if kind == "choice":
            choices, right = _choices(row)
            return row, choices[right]
        return row, _targets(row)[0] if kind == "loss" else str(row.answer)

    def _with_shots(self, row: Row) -> list[Row]:
        """Yields the prompt with all the examples first, then with one fewer each time.

        A row is never its own example.
        """
        shots = [shot for shot in self._shots if shot[0].content != row.content][: self._config.task.shots]
        if any(type(shot.content) is not type(row.content) for shot, _ in shots):
            raise UserError(f"{row.place}: the prompt and its examples must be all strings or all chats.")
        return [row._replace(content=_after(shots[:count], row.content)) for count in reversed(range(len(shots) + 1))]

    def _first_that_fits(self, versions: Sequence[Row], limit: int) -> Row:
        """Or else the last, which `data.overlong` then deals with."""
        dropping = self._config.data.model_copy(update={"overlong": "drop"})
        fitting = (row for row in versions[:-1] if fitted_prompts([row], self._tokenizer, dropping, limit)[0][0])
        return next(fitting, versions[-1])

    def _fitted(self, versions: Sequence[Row], answers: Sequence[str], adds_space: bool = True) -> list[ScoreRequest]:
        limit = self._prompter.max_length - 1  # vLLM must have room to sample a token
        check_characters(versions[0].place, "an answer", "".join(answers))
        if versions[0].images and self._prompter.reader:
            return self._after_images(versions[0], answers, limit)
        for row in versions:
            refuse_images(row)
            context = shortened(self._tokenizer, text_of(row, self._tokenizer, self._config.data), limit)
            is_chat = not isinstance(row.content, str)
            scored = [
                continuation(self._tokenizer, context, spaced(context, a, is_chat or not adds_space), is_chat)
                for a in answers
            ]
            if (excess := max(len(text.ids) for text in scored) - limit) <= 0:
                return scored
        if self._config.data.overlong == "error":
            raise UserError(
                f"{row.place}: with its answer the prompt is {excess} tokens over the limit (data.max_prompt_tokens)."
            )
        can_cut = self._config.data.overlong == "truncate" and all(text.start > excess for text in scored)
        return [ScoreRequest(text.ids[excess:], text.start - excess) for text in scored] if can_cut else []

    def _after_images(self, row: Row, answers: Sequence[str], limit: int) -> list[ScoreRequest]:
        longest = max(len(self._tokenizer.encode(answer, add_special_tokens=False)) for answer in answers)
        prompt = self._prompter.prompt(row, max(limit - longest, 1))
        if prompt is None:
            return []
        scored = (continuation(self._tokenizer, prompt.text, answer, is_templated=True) for answer in answers)
        return [text._replace(images=prompt.images) for text in scored]

    def _perplexity(self, text: str) -> Question:
        def finish(logprobs: list[list[float]], _: Any) -> Result:
            size = len(text.encode(errors="replace"))
            return {"logprob": sum(map(sum, logprobs)), "tokens": sum(map(len, logprobs)), "bytes": size}

        return Question(finish, windows(self._tokenizer, text, self._prompter.window - 2))

    def _colossal(self, item: Item) -> Question | None:
        sample, settings = item.row, item.row[COLOSSAL]["settings"]
        row = parse_row(item.place, sample, self._config.data, needs_answer=False)
        if settings.get("calculate_overall_loss", settings.get("pretrain")):
            plain = self._config.data.model_copy(update={"chat": False})
            whole = self._perplexity(str(parse_row(item.place, sample, plain, needs_answer=False).content))
            return replace(whole, finish=lambda logprobs, _: _overall(whole.finish(logprobs, None)))
        header, *examples = settings.get("few_shot_data") or [None]
        texts = [
            "\n\n".join([header, *examples[:n], sample.get("input", "")])
            for n in reversed(range(len(examples) + 1))
            if header is not None
        ]
        versions = [row._replace(content=as_chat(t) if self._config.data.chat else t) for t in texts] or [row]
        asked = int(settings.get("max_new_tokens") or self._config.rollout.max_tokens)
        new_tokens = min(asked, self._prompter.max_length - 1)
        room = min(self._prompter.max_length - new_tokens, self._prompter.prompt_tokens)
        row = self._first_that_fits(versions, room)
        prompt, classes = self._prompter.prompt(row, room), [str(name) for name in settings.get("all_classes") or ()]
        targets = _targets(row) if settings.get("calculate_loss") else []
        scored = self._fitted([row], [*classes, *targets], adds_space=False) if classes or targets else []
        if prompt is None or len(scored) < len(classes) + len(targets):
            return None

        def finish(logprobs: list[list[float]], group: Group | None) -> Result:
            assert group
            result: Result = {"output": group.samples[0].text, "finish": [group.samples[0].trajectory.finish]}
            if classes:
                totals = list(map(sum, logprobs[: len(classes)]))
                result["logits_over_choices"] = dict(zip(classes, totals, strict=True))
                if (target := str(sample.get("target"))) in classes:
                    right = classes.index(target)
                    result |= {
                        "loss_over_choices": loss_over(totals, right),
                        "correct": totals.index(max(totals)) == right,
                    }
            return result | (_losses(logprobs[len(classes) :]) if targets else {})

        return Question(finish, scored, prompt, new_tokens)


def _after(shots: Sequence[tuple[Row, str]], content: str | Messages) -> str | Messages:
    if isinstance(content, str):
        return "".join(f"{s.content}{spaced(str(s.content), answer, False)}\n\n" for s, answer in shots) + content
    turns = [m for s, answer in shots for m in (*as_chat(s.content), {"role": "assistant", "content": answer})]
    system = list(itertools.takewhile(lambda message: message["role"] == "system", content))
    return [*system, *(m for m in turns if m["role"] != "system"), *content[len(system) :]]


def _text(item: Item) -> str:
    text = first_column(item.row, ("text", "prompt"))
    if not isinstance(text, str) or not text.strip():
        raise UserError(
            f"{item.place}: perplexity needs a column 'text' that is not empty, among {', '.join(item.row)}."
        )
    check_characters(item.place, "the text", text)
    return text


def _choices(row: Row) -> tuple[list[str], int]:
    given, answer = column(row.columns, "choices"), row.answer
    if not (choices := labelled_choices(given)):
        raise UserError(f"{row.place}: 'choices' must be a list of two or more texts, and is {given!r:.60}.")
    if (right := right_choice(given, choices, answer)) is None:
        wanted = f"one of the choices, nor a label ({', '.join(choices)}), nor an index from 0"
        raise UserError(f"{row.place}: the answer {answer!r:.40} is neither {wanted}.")
    return list(choices.values()), right


def _targets(row: Row) -> list[str]:
    given = row.answer if (named := column(row.columns, "target")) is None else named
    targets = given if isinstance(given, list) else [given]
    if not targets or not all(isinstance(target, str | int | float) and str(target) for target in targets):
        raise UserError(f"{row.place}: 'target' must be a text or a list of them, and is {given!r:.60}.")
    return list(map(str, targets))


def _graded(_: Any, group: Group | None) -> Result:
    assert group
    detail: Result = {
        "responses": [sample.text for sample in group.samples],
        "finish": [sample.trajectory.finish for sample in group.samples],
        "scores": [sample.reward for sample in group.samples],
    }
    if group.samples[0].has_episode:
        detail["turns"] = [sample.turns for sample in group.samples]
        detail["failures"] = [sample.failure for sample in group.samples]
    return detail


def _chosen(logprobs: list[list[float]], choices: list[str], right: int) -> Result:
    totals = list(map(sum, logprobs))
    per_character = [total / len(choice) for total, choice in zip(totals, choices, strict=True)]
    picked = totals.index(max(totals))
    result = {"logprobs": totals, "prediction": picked, "answer": right, "correct": picked == right}
    return result | {
        "correct_normalized": per_character.index(max(per_character)) == right,
        "loss_over_choices": loss_over(totals, right),
    }


def _losses(logprobs: list[list[float]]) -> Result:
    sums = [-math.fsum(row) for row in logprobs]
    return {
        "loss": [total / len(row) for total, row in zip(sums, logprobs, strict=True)],
        "loss_sum": sums,
        "token_num": list(map(len, logprobs)),
    }


def _overall(text: Result) -> Result:
    return text | {
        "loss": [-text["logprob"] / text["tokens"]],
        "loss_sum": [-text["logprob"]],
        "token_num": [text["tokens"]],
        "byte_num": [text["bytes"]],
    }
