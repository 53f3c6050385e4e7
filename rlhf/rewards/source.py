"""The base class of reward sources, and the sources that are code: the user's functions and the built-in graders."""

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
from rlhf.rewards.environments import Wanted
from rlhf.rewards.final_answer import reasoning_opened_by
from rlhf.rewards.gold import texts_in_a_saved_list
from rlhf.rewards.scores import Score, failed_scores, refuse_misspelt_parts, score_of_sample, scores_of_batch
from rlhf.rewards.workers import InProcess, Workers

_MAX_DEFAULT_WORKERS = 8
_PLACE_IN_A_TABLE = re.compile(r"(?i)\.[ct]sv(?:\.\w+)?:\d+$")


class RewardSource:
    """One term of the reward: a function, a built-in grader, a model or a server."""

    name: str
    identity: str  # what a resumed run must find unchanged
    uses = ""  # the identity of what the source depends on, such as local modules or a tokenizer
    needs_answers = False  # whether each row must have a gold answer
    needs_tokens = False  # whether each sample must have its token ids, and not only its text
    wants_environments: Wanted = "no"
    runs_in_other_processes = False  # if so, the trainer's process can meanwhile go on to the next source

    def check(self, rows: Sequence[Row]) -> None:
        """Look at rows before they are scored, and raise UserError for any that cannot be."""

    def try_on(self, batch: RewardBatch) -> None:
        """Raise, on a made-up batch, the errors that scoring would raise later."""
        refuse_misspelt_parts(self.name, self(batch))

    def start(self, batch: RewardBatch) -> None:
        """Optionally begin to score one group in the background. The next call of the source collects the results."""

    def __call__(self, batch: RewardBatch) -> list[Score]:
        """A score for each sample."""
        raise NotImplementedError

    def close(self) -> None:
        """Cancel any work in progress, and end any processes. The source can still be called afterwards."""


class FunctionReward(RewardSource):
    """A user's function, called as TRL, verl or OpenRLHF would call it."""

    def __init__(self, function: str | Function, config: RewardConfig) -> None:
        self._config = config
        self._runner: Workers | InProcess
        if config.isolate:
            self._runner = Workers(function, config.timeout, config.workers or _default_worker_count())
        else:
            self._runner = InProcess(function, config.timeout)
        self._function = self._runner.function_info
        self._columns: dict[str, None] = {}  # an ordered set of the names of all the columns seen
        self._started: dict[int, Future[Outcome]] = {}  # by the sample's index
        self.name = config.name or self._function.name
        self.identity = self._function.identity
        self.uses = code_used_by(function)
        self.runs_in_other_processes = config.isolate
        self._choose_convention()

    def _choose_convention(self) -> None:
        configured = self._config.convention
        self._convention = conventions.convention_of(self._function) if configured == "auto" else configured
        self._is_per_sample = self._convention == "verl"
        self.needs_answers = conventions.needs_answers(self._convention, self._function)
        self.needs_tokens = "completion_ids" in self._function.required
        if self._convention == "trl" and "environments" in self._function.parameters:
            self.wants_environments = "yes"
        elif self._convention == "trl" and self._function.takes_any_keyword:
            self.wants_environments = "perhaps"

    def check(self, rows: Sequence[Row]) -> None:
        self._columns |= dict.fromkeys(name for row in rows for name in row.columns)

    def _calls(self, batch: RewardBatch) -> list[Call]:
        return conventions.calls_for(self._convention, self._function, batch, list(self._columns), self._config.kwargs)

    def start(self, batch: RewardBatch) -> None:
        # A function of a batch may compare its samples, and an async function runs all its calls at once anyway.
        if self._is_per_sample and isinstance(self._runner, Workers) and not self._function.is_async:
            for sample, call in zip(batch.samples, self._calls(batch), strict=True):
                self._started[sample.index] = self._runner.start(call)

    def _outcomes(self, batch: RewardBatch) -> list[Outcome]:
        calls = self._calls(batch)
        started, self._started = self._started, {}
        if not started:
            return self._runner.run(calls)
        assert isinstance(self._runner, Workers)
        futures = [
            started[sample.index] if sample.index in started else self._runner.start(call)
            for sample, call in zip(batch.samples, calls, strict=True)
        ]
        return [future.result() for future in futures]

    def __call__(self, batch: RewardBatch) -> list[Score]:
        outcomes = self._outcomes(batch)
        places = [prompt.row for prompt in batch.prompts]
        if self._is_per_sample:
            return self._scores_of_samples(outcomes, places)
        (outcome,) = outcomes
        if outcome.failure:
            return failed_scores(self.name, outcome.failure, places, self._config.on_error)
        return scores_of_batch(self.name, outcome, places)

    def _scores_of_samples(self, outcomes: Sequence[Outcome], places: Sequence[str]) -> list[Score]:
        """All the failures are reported together, in one message that gives the cause of the first."""
        failures = {index: outcome.failure for index, outcome in enumerate(outcomes) if outcome.failure}
        failed: dict[int, Score] = {}
        if failures:
            first_failure = failures[min(failures)]
            failed_places = [places[index] for index in failures]
            scores = failed_scores(self.name, first_failure, failed_places, self._config.on_error)
            failed = dict(zip(failures, scores, strict=True))
        return [
            failed[index] if index in failed else score_of_sample(self.name, outcome.value, place)
            for index, (outcome, place) in enumerate(zip(outcomes, places, strict=True))
        ]

    def close(self) -> None:
        self._started = {}
        self._runner.close()


class GraderReward(FunctionReward):
    """A built-in grader, called once for each sample."""

    def __init__(self, config: RewardConfig) -> None:
        self._grader = graders.GRADERS[str(config.fn)]
        self._has_warned = False
        if config.fn == "math":
            _require_math_verify("reward.fn=math")
        isolate = config.isolate and config.fn in graders.MAY_HANG
        super().__init__(self._grader, config.model_copy(update={"isolate": isolate, "name": config.name or config.fn}))
        self.identity = " ".join(str(part) for part in (config.fn, config.pattern, config.free_tokens) if part)

    def _choose_convention(self) -> None:
        self._is_per_sample = True
        self.needs_answers = "answer" in self._function.parameters
        self.needs_tokens = "tokens" in self._function.parameters

    def check(self, rows: Sequence[Row]) -> None:
        if not self.needs_answers:
            return
        for row in rows:
            try:
                grader = graders.grader_for_source(row.source) if self._config.fn == "auto" else self._grader
                if grader in graders.NEED_MATH_VERIFY:
                    _require_math_verify(f"'{row.source}'")
                graders.check_answer(grader, self._gold(row.answer, row.place))
            except UserError as error:
                raise UserError(f"{row.place}: reward.fn={self._config.fn} cannot grade this row: {error}.") from None
            if grader is graders.exact and texts_in_a_saved_list(self._gold(row.answer, row.place)):
                self._warn_of_a_list_as_text(row)

    def _gold(self, answer: object, place: str) -> object:
        """A CSV cell can hold a list of alternatives only as text. `exact` takes that text itself too."""
        alternatives = texts_in_a_saved_list(answer) if _PLACE_IN_A_TABLE.search(place) else []
        if alternatives and self._grader is graders.exact:
            return [answer, *alternatives]
        return alternatives or answer

    def _warn_of_a_list_as_text(self, row: Row) -> None:
        if not self._has_warned:
            warn(
                f"{row.place}: the answer {row.answer!r:.60} is one text, which the response must equal. "
                "For a list of alternatives, save it as a list, and not as a text."
            )
        self._has_warned = True

    def _calls(self, batch: RewardBatch) -> list[Call]:
        calls = []
        for prompt, sample in batch.pairs:
            # A template may end the prompt inside the reasoning, which the response then has to close.
            opening = reasoning_opened_by(prompt.text) if self.needs_answers else ""
            offered = {
                "response": opening + sample.final_text,
                "tokens": sample.action_count,
                "answer": self._gold(prompt.answer, prompt.row),
                "source": prompt.source,
                "columns": prompt.columns,
                "pattern": self._config.pattern,
                "free_tokens": self._config.free_tokens,
            }
            calls.append(Call((), {name: offered[name] for name in self._function.parameters}))
        return calls


def _default_worker_count() -> int:
    cores_per_rank = max((os.cpu_count() or 1) // local_world_size(), 1)
    return min(cores_per_rank, _MAX_DEFAULT_WORKERS)


@cache
def _require_math_verify(needed_by: str) -> None:
    if not find_spec("math_verify"):
        raise UserError(f"{needed_by} needs math-verify. Install this package with its math extra")
