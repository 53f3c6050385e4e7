"""Reward sources that are code: the user's functions and the graders."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache
from importlib.util import find_spec

from rlhf.config.schema import RewardConfig
from rlhf.console import warn
from rlhf.data.columns import Row
from rlhf.dist.groups import local_world_size
from rlhf.errors import UserError
from rlhf.local_imports import code_used_by
from rlhf.rewards import conventions, graders
from rlhf.rewards.calls import Call, Function, Outcome
from rlhf.rewards.conventions import RewardBatch
from rlhf.rewards.final_answer import reasoning_opened_by
from rlhf.rewards.scores import Score, failed_scores, score_of_sample, scores_of_batch
from rlhf.rewards.workers import InProcess, Workers

_MOST_WORKERS = 8
_LIST_AS_TEXT = re.compile(r"\[['\"].*['\"]\]")


class RewardSource:
    name: str
    identity: str  # what a resumed run must find unchanged
    uses = ""  # and the same for what it depends on: local modules, or a tokenizer
    needs_answers = needs_tokens = False
    runs_aside = False  # in other processes, so that this one can go on to the next source

    def check(self, rows: Sequence[Row]) -> None:
        """Sees every row before it is scored."""

    def try_on(self, batch: RewardBatch) -> None:
        self(batch)

    def start(self, batch: RewardBatch) -> None:
        """May begin on one group in the background. The call that has its samples then takes up the results."""

    def __call__(self, batch: RewardBatch) -> list[Score]:
        raise NotImplementedError

    def close(self) -> None:
        pass


class FunctionReward(RewardSource):
    def __init__(self, function: str | Function, config: RewardConfig) -> None:
        self._config, self._columns, self.runs_aside = config, dict[str, None](), config.isolate
        cores = max((os.cpu_count() or 1) // local_world_size(), 1)
        count, timeout = config.workers or min(cores, _MOST_WORKERS), config.timeout
        self._runner = Workers(function, timeout, count) if config.isolate else InProcess(function, timeout)
        self._function = self._runner.description
        self._started: dict[int, Future[Outcome]] = {}
        self.name = config.name or self._function.name
        self.identity = self._function.identity
        self.uses = code_used_by(function)
        self._choose_convention()

    def _choose_convention(self) -> None:
        given = self._config.convention
        self._convention = conventions.convention_of(self._function) if given == "auto" else given
        self._is_per_sample = self._convention == "verl"
        self.needs_answers = conventions.needs_answers(self._convention, self._function)
        self.needs_tokens = "completion_ids" in self._function.required

    def check(self, rows: Sequence[Row]) -> None:
        self._columns |= dict.fromkeys(name for row in rows for name in row.columns)

    def _calls(self, batch: RewardBatch) -> list[Call]:
        return conventions.calls_for(self._convention, self._function, batch, list(self._columns), self._config.kwargs)

    def start(self, batch: RewardBatch) -> None:
        """Not for a function of a batch, which may compare its samples, nor an async one, which runs all at once."""
        if self._is_per_sample and isinstance(self._runner, Workers) and not self._function.is_async:
            indices = [sample.index for sample in batch.samples]
            self._started |= zip(indices, map(self._runner.start, self._calls(batch)), strict=True)

    def _outcomes(self, batch: RewardBatch) -> list[Outcome]:
        calls, started = self._calls(batch), self._started
        self._started = {}
        if not started:
            return self._runner.run(calls)
        assert isinstance(self._runner, Workers)
        pairs = zip(batch.samples, calls, strict=True)
        futures = [started.get(sample.index) or self._runner.start(call) for sample, call in pairs]
        return [future.result() for future in futures]

    def __call__(self, batch: RewardBatch) -> list[Score]:
        outcomes, rows = self._outcomes(batch), [prompt.row for prompt in batch.prompts]
        on_error = self._config.on_error
        if not self._is_per_sample:
            (outcome,) = outcomes
            if outcome.failure:
                return failed_scores(self.name, outcome.failure, rows, on_error)
            return scores_of_batch(self.name, outcome, rows)
        lost_rows = [row for outcome, row in zip(outcomes, rows, strict=True) if outcome.failure]
        first_failure = next((outcome.failure for outcome in outcomes if outcome.failure), None)
        lost = iter(failed_scores(self.name, first_failure, lost_rows, on_error) if first_failure else ())
        return [
            next(lost) if outcome.failure else score_of_sample(self.name, outcome.value, row)
            for outcome, row in zip(outcomes, rows, strict=True)
        ]

    def close(self) -> None:
        self._started = {}
        self._runner.close()


class GraderReward(FunctionReward):
    def __init__(self, config: RewardConfig) -> None:
        self._grader, self._has_warned = graders.GRADERS[str(config.fn)], False
        if config.fn == "math":
            _require_math_verify("reward.fn=math")
        isolate = config.isolate and config.fn in graders.MAY_HANG
        super().__init__(self._grader, config.model_copy(update={"isolate": isolate, "name": config.name or config.fn}))
        self.identity = " ".join(str(part) for part in (config.fn, config.pattern, config.free_tokens) if part)

    def _choose_convention(self) -> None:
        self._is_per_sample = True
        self.needs_answers, self.needs_tokens = "answer" in self._function.names, "tokens" in self._function.names

    def check(self, rows: Sequence[Row]) -> None:
        for row in rows if self.needs_answers else ():
            try:
                grader = graders.grader_for_source(row.source) if self._config.fn == "auto" else self._grader
                if grader in graders.NEED_MATH_VERIFY:
                    _require_math_verify(f"'{row.source}'")
                graders.check_answer(grader, row.answer)
            except UserError as error:
                raise UserError(f"{row.place}: reward.fn={self._config.fn} cannot grade this row: {error}.") from None
            if grader is graders.exact and isinstance(row.answer, str) and _LIST_AS_TEXT.fullmatch(row.answer):
                self._warn_of_a_list_as_text(row)

    def _warn_of_a_list_as_text(self, row: Row) -> None:
        if not self._has_warned:
            warn(
                f"{row.place}: the answer {row.answer!r:.60} is one text, which the response must equal. "
                "For a list of alternatives, save the data as JSON Lines or Parquet."
            )
        self._has_warned = True

    def _calls(self, batch: RewardBatch) -> list[Call]:
        calls = []
        for prompt, sample in batch.pairs:
            # A template may end the prompt inside the reasoning, which the response then has to close.
            opening = reasoning_opened_by(prompt.text) if self.needs_answers else ""
            offered = {
                "response": opening + sample.final_text,
                "tokens": sample.trajectory.action_count,
                "answer": prompt.answer,
            }
            offered |= {"source": prompt.source, "columns": prompt.columns}
            offered |= {"pattern": self._config.pattern, "free_tokens": self._config.free_tokens}
            calls.append(Call((), {name: offered[name] for name in self._function.names}))
        return calls


@cache
def _require_math_verify(who: str) -> None:
    if not find_spec("math_verify"):
        raise UserError(f"{who} needs math-verify. Install this package with its math extra")
