"""Reward sources that are code: the user's functions, the graders, and a server."""

import math
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from rlhf.config.schema import RewardConfig
from rlhf.console import warn
from rlhf.data.columns import Row
from rlhf.dist.groups import local_world_size
from rlhf.errors import UserError, some
from rlhf.rewards import conventions, graders
from rlhf.rewards.calls import Call, Function, Outcome
from rlhf.rewards.conventions import Batch
from rlhf.rewards.server import ask_server
from rlhf.rewards.workers import InProcess, Workers
from rlhf.types import Sample

_MOST_WORKERS = 8


class Score(NamedTuple):
    value: float | None
    extras: Mapping[str, Any] = {}


class Source:
    name: str
    identity: str  # what a resumed run must find unchanged
    needs_answers = needs_tokens = False
    runs_aside = False  # in other processes, so that this one can go on to the next source

    def check(self, rows: Sequence[Row]) -> None:
        """Sees every row before it is scored."""

    def try_on(self, batch: Batch) -> None:
        self(batch)

    def start(self, batch: Batch) -> None:
        """May begin on one group in the background. The call that has its samples then takes up the results."""

    def __call__(self, batch: Batch) -> list[Score]:
        raise NotImplementedError

    def close(self) -> None:
        pass


class FunctionReward(Source):
    def __init__(self, function: str | Function, config: RewardConfig) -> None:
        self._config, self._columns, self.runs_aside = config, dict[str, None](), config.isolate
        cores = max((os.cpu_count() or 1) // local_world_size(), 1)
        count, timeout = config.workers or min(cores, _MOST_WORKERS), config.timeout
        self._runner = Workers(function, timeout, count) if config.isolate else InProcess(function, timeout)
        self._function = self._runner.description
        self._started: dict[Sample, Future[Outcome]] = {}
        self.name = config.name or self._function.name
        self.identity = self._function.identity + f" {config.kwargs}" * bool(config.kwargs)
        self._choose_convention()

    def _choose_convention(self) -> None:
        given = self._config.convention
        self._convention = conventions.convention_of(self._function) if given == "auto" else given
        self._is_per_sample = self._convention == "verl"
        self.needs_answers = conventions.needs_answers(self._convention, self._function)
        self.needs_tokens = "completion_ids" in self._function.required

    def check(self, rows: Sequence[Row]) -> None:
        self._columns |= dict.fromkeys(name for row in rows for name in row.columns)

    def _calls(self, batch: Batch) -> list[Call]:
        return conventions.calls_for(self._convention, self._function, batch, list(self._columns), self._config.kwargs)

    def start(self, batch: Batch) -> None:
        """Not for a function of a batch, which may compare its samples, nor an async one, which runs all at once."""
        if self._is_per_sample and isinstance(self._runner, Workers) and not self._function.is_async:
            self._started |= zip(batch.samples, map(self._runner.start, self._calls(batch)), strict=True)

    def _outcomes(self, batch: Batch) -> list[Outcome]:
        calls, started = self._calls(batch), self._started
        self._started = {}
        if not started:
            return self._runner.run(calls)
        assert isinstance(self._runner, Workers)
        pairs = zip(batch.samples, calls, strict=True)
        futures = [started.get(sample) or self._runner.start(call) for sample, call in pairs]
        return [future.result() for future in futures]

    def __call__(self, batch: Batch) -> list[Score]:
        outcomes, rows = self._outcomes(batch), [prompt.row for prompt in batch.prompts]
        if failed := [index for index, outcome in enumerate(outcomes) if outcome.failure]:
            place = rows[failed[0]] if self._is_per_sample else f"the batch of {some(list(dict.fromkeys(rows)))}"
            message = f"Reward '{self.name}', on {place}, {outcomes[failed[0]].failure}"
            if self._config.on_error == "stop":
                raise UserError(message)
            unscored = len(failed) if self._is_per_sample else len(rows)
            warn(f"{message} It leaves {unscored} unscored.", every_rank=True)
        if self._is_per_sample:
            return [self._score(outcome.value, row) for outcome, row in zip(outcomes, rows, strict=True)]
        return [Score(None)] * len(rows) if failed else self._scores(outcomes[0], rows)

    def _scores(self, outcome: Outcome, rows: Sequence[str]) -> list[Score]:
        values, logged = outcome.value, outcome.logged
        if isinstance(values, dict) and "rewards" in values:  # OpenRLHF's
            logged = logged | {"scores": values.get("scores")} | (values.get("extra_logs") or {})
            values = values["rewards"]
        if not isinstance(values, list) or len(values) != len(rows):
            got = f"{len(values)} values" if isinstance(values, list) else f"1 value, {values!r:.60},"
            raise UserError(f"Reward '{self.name}' returned {got} for {len(rows)} completions.")
        scores, logged = [], {name: value for name, value in logged.items() if value is not None}
        for index, (value, row) in enumerate(zip(values, rows, strict=True)):
            own = {k: v[index] if isinstance(v, list) and len(v) == len(rows) else v for k, v in logged.items()}
            score = self._score(value, row)
            scores.append(Score(score.value, own | dict(score.extras)))
        return scores

    def _score(self, given: Any, row: str) -> Score:
        extras = dict(given) if isinstance(given, dict) and "score" in given else {}
        value = extras.pop("score", given)
        if isinstance(value, list) and len(value) == 1:  # from a tensor of one column
            (value,) = value
        if value is not None and (not isinstance(value, float) or math.isinf(value)):
            wanted = "a finite number, None or a dict with 'score'"
            raise UserError(f"Reward '{self.name}' returned {given!r:.60} for {row}, not {wanted}.")
        return Score(None if value is None or math.isnan(value) else value, extras)

    def close(self) -> None:
        self._started = {}
        self._runner.close()


class ServerReward(FunctionReward):
    def __init__(self, config: RewardConfig) -> None:
        # Its own deadlines end each try, so the runner's has only to outlast them.
        timeout = (config.timeout + 10) * (config.retries + 1)
        runner = {"isolate": False, "name": config.name or "server", "timeout": timeout, "convention": "openrlhf"}
        ask = partial(ask_server, str(config.url), config.timeout, config.retries)
        super().__init__(ask, config.model_copy(update=runner))
        self.identity = "a server"  # whose address may change when a job is started again

    def _calls(self, batch: Batch) -> list[Call]:
        return [Call((conventions.openrlhf_lists(batch),), {})]


class GraderReward(FunctionReward):
    def __init__(self, config: RewardConfig) -> None:
        self._grader = graders.GRADERS[str(config.fn)]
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
                if grader is graders.math:
                    _require_math_verify(f"'{row.source}'")
                graders.check_answer(grader, row.answer)
            except UserError as error:
                raise UserError(f"{row.place}: reward.fn={self._config.fn} cannot grade this row: {error}.") from None

    def _calls(self, batch: Batch) -> list[Call]:
        calls = []
        for prompt, sample in batch.pairs:
            offered = {"response": sample.final_text, "tokens": sample.actions, "answer": prompt.answer}
            offered |= {"source": prompt.source, "columns": prompt.columns}
            offered |= {"pattern": self._config.pattern, "free_tokens": self._config.free_tokens}
            calls.append(Call((), {name: offered[name] for name in self._function.names}))
        return calls


def _require_math_verify(who: str) -> None:
    if not find_spec("math_verify"):
        raise UserError(f"{who} needs math-verify. Install this package with its math extra")
