"""The rewards that are code: the user's functions, and the built-in graders."""

import asyncio
import copy
import re
from collections.abc import Sequence
from functools import cache, partial
from importlib.util import find_spec

from rlhf.config.schema import RewardConfig
from rlhf.data.columns import Row
from rlhf.errors import UserError
from rlhf.rewards import conventions, graders
from rlhf.rewards.calls import Call, Function, FunctionInfo, Outcome, RewardFunction, timed_out
from rlhf.rewards.conventions import RewardBatch
from rlhf.rewards.final_answer import reasoning_opened_by
from rlhf.rewards.gold import texts_in_a_saved_list
from rlhf.rewards.retries import with_retries
from rlhf.rewards.reward import PendingScores, Reward
from rlhf.rewards.scores import Score, failed_scores, score_of_sample, scores_of_batch
from rlhf.sandbox.background import BackgroundLoop
from rlhf.sandbox.calls import Failure
from rlhf.sandbox.local_imports import code_used_by
from rlhf.sandbox.supervisor import Supervisor, SupervisorSettings, cores_per_rank
from rlhf.utils.console import user_prints, warn

_DEFAULT_WORKERS = 8  # for a plain function of one sample
_DEFAULT_ASYNC_CALLS = 256
_PATIENCE_SECONDS = 0.1
_PLACE_IN_A_TABLE = re.compile(r"(?i)\.[ct]sv(?:\.\w+)?:\d+$")


class FunctionReward(Reward):
    """A user's function, called as TRL, verl or OpenRLHF would call it."""

    reads_any_column = True

    def __init__(self, function: str | Function, config: RewardConfig) -> None:
        self.config = config
        self.uses = code_used_by(function)
        settings = SupervisorSettings(
            "reward function",
            "reward",
            config.timeout,
            config.isolate,
            max_workers=config.workers or _DEFAULT_WORKERS,
            patience_seconds=_PATIENCE_SECONDS,
        )
        service = partial(RewardFunction, function, config.timeout, seeds=config.isolate)
        named_code = function if isinstance(function, str) else ""  # an object is copied, and not read from its file
        self._supervisor = Supervisor(service, settings, code_hash=partial(code_used_by, named_code))
        self._function: FunctionInfo = self._supervisor.description
        self._columns: dict[str, None] = {}  # an ordered set of the names of all the columns seen
        self.name, self.identity = config.name or self._function.name, self._function.identity
        self._choose_convention()
        if config.per_group or (config.isolate and self._is_per_sample):
            self.samples_per_start = 1
        if config.isolate:
            self.is_slow = "yes" if self._function.is_async or config.per_group else "perhaps"
        self._loop, self._free_calls = BackgroundLoop(), asyncio.Semaphore(self._calls_at_once())

    def _calls_at_once(self) -> int:
        if self.config.workers:
            return self.config.workers
        if self._function.is_async:
            return _DEFAULT_ASYNC_CALLS
        return _DEFAULT_WORKERS if self._is_per_sample else 1  # a function of a batch may hold a large model

    def _choose_convention(self) -> None:
        configured = self.config.convention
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
        return conventions.calls_for(self._convention, self._function, batch, list(self._columns), self.config.kwargs)

    def start(self, batch: RewardBatch) -> PendingScores:
        calls = self._calls(batch)
        if self._supervisor.in_process:
            return lambda: self._scores(batch, self._outcomes_in_process(calls))
        outcomes = self._loop.submit(self._outcomes(calls))
        return lambda: self._scores(batch, outcomes.result())

    def close(self) -> None:
        self._loop.close()
        self._supervisor.close()
        self._free_calls = asyncio.Semaphore(self._calls_at_once())  # the old one is bound to the old loop

    def _outcomes_in_process(self, calls: list[Call]) -> list[Outcome]:
        """Calls the function while the trainer waits, since it may use the trainer's model and random generators."""
        assert self._supervisor.in_process
        calls = copy.deepcopy(calls)  # so that a function which edits its arguments cannot change what is trained on
        with user_prints():
            if self._function.is_async:
                return self._loop.submit(self._outcomes(calls)).result()
            return [self._supervisor.in_process.service.call(call) for call in calls]

    async def _outcomes(self, calls: Sequence[Call]) -> list[Outcome]:
        return await asyncio.gather(*map(self._outcome, calls))

    async def _outcome(self, call: Call) -> Outcome:
        async with self._free_calls:
            try:
                if self._function.is_async:
                    return await with_retries(lambda _: self._supervisor.call("call_async", call), self.config.retries)
                return await self._supervisor.call("call", call, alone=True)
            except Failure as failure:
                return Outcome(failure=timed_out(self.config.timeout) if failure.is_timeout else str(failure))

    def _scores(self, batch: RewardBatch, outcomes: Sequence[Outcome]) -> list[Score]:
        places = [prompt.row for prompt in batch.prompts]
        if not self._is_per_sample:
            (outcome,) = outcomes
            if outcome.failure:
                return failed_scores(self.name, outcome.failure, places, self.config.on_error)
            return scores_of_batch(self.name, outcome, places)
        scores = []
        for outcome, place in zip(outcomes, places, strict=True):
            if outcome.failure:
                scores += failed_scores(self.name, outcome.failure, [place], self.config.on_error)
            else:
                scores.append(score_of_sample(self.name, outcome.value, place))
        return scores


class GraderReward(FunctionReward):
    """A built-in grader, called once for each sample."""

    reads_any_column, checks_every_row = False, True

    def __init__(self, config: RewardConfig) -> None:
        self._grader = graders.GRADERS[str(config.fn)]
        self._has_warned = False
        if config.fn == "math":
            _require_math_verify("reward.fn=math")
        keys = {
            "name": config.name or config.fn,
            "isolate": config.isolate and config.fn in graders.MAY_HANG,
            "workers": config.workers or min(cores_per_rank(), _DEFAULT_WORKERS),  # a grader computes, and never waits
        }
        super().__init__(self._grader, config.model_copy(update=keys))
        self.is_slow = "no"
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
                grader = graders.grader_for_source(row.source) if self.config.fn == "auto" else self._grader
                if grader in graders.NEED_MATH_VERIFY:
                    _require_math_verify(f"'{row.source}'")
                graders.check_answer(grader, self._gold(row.answer, row.place))
            except UserError as error:
                raise UserError(f"{row.place}: reward.fn={self.config.fn} cannot grade this row: {error}.") from None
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
                "pattern": self.config.pattern,
                "free_tokens": self.config.free_tokens,
            }
            calls.append(Call((), {name: offered[name] for name in self._function.parameters}))
        return calls


@cache
def _require_math_verify(needed_by: str) -> None:
    if not find_spec("math_verify"):
        raise UserError(f"{needed_by} needs math-verify. Install this package with its math extra")
