"""reward.fn=code: running a response's program against its row's tests, in the sandbox."""

import json
import socket
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from rlhf.config.schema import RewardConfig
from rlhf.data.columns import Row
from rlhf.errors import UserError
from rlhf.rewards.code_tests import COLUMNS, Assertions, Cases, program_of, tests_of
from rlhf.rewards.conventions import RewardBatch
from rlhf.rewards.reward import PendingScores, Reward
from rlhf.rewards.scores import Score, failed_scores
from rlhf.sandbox import bubblewrap
from rlhf.sandbox.supervisor import cores_per_rank

_REASON_CHARS = 400


class Verdict(NamedTuple):
    share: float = 0.0  # of the tests that passed
    reason: str = ""  # why the first of the others failed
    fault: str | None = None  # of the row or the sandbox, and not of the program


class CodeReward(Reward):
    """Gives 1 if the program passes all of its row's tests. One that hangs, crashes or exits early gets 0."""

    identity = "code"
    own_columns, checks_every_row = COLUMNS, True
    samples_per_start = 1
    is_slow = "perhaps"

    def __init__(self, config: RewardConfig) -> None:
        bubblewrap.require_sandbox("reward.fn=code")
        self.name, self._config = config.name or "code", config
        self._pool = self._new_pool()

    def _new_pool(self) -> ThreadPoolExecutor:
        """A program for each core, since the time of one that waits for a core would run out all the same."""
        return ThreadPoolExecutor(self._config.workers or cores_per_rank())

    def check(self, rows: Sequence[Row]) -> None:
        for row in rows:
            try:
                tests_of(row.content, row.columns)
            except UserError as error:
                raise UserError(f"{row.place}: reward.fn=code cannot grade this row: {error}.") from None

    def start(self, batch: RewardBatch) -> PendingScores:
        verdicts: list[Future[Verdict]] = []
        for prompt, samples in ((group.prompt, group.samples) for group in batch.groups()):
            tests = tests_of(prompt.content, prompt.columns)
            starter = tests.starter if isinstance(tests, Assertions) else ""
            programs = [tuple(program_of(prompt, sample.final_text, starter)) for sample in samples]
            runs = {
                program: self._pool.submit(run_tests, program, tests, self._config.timeout) for program in set(programs)
            }
            verdicts += [runs[program] for program in programs]
        places = [prompt.row for prompt in batch.prompts]
        return lambda: [self._score(verdict.result(), place) for verdict, place in zip(verdicts, places, strict=True)]

    def _score(self, verdict: Verdict, place: str) -> Score:
        if verdict.fault:
            return failed_scores(self.name, f"failed: {verdict.fault}", [place], self._config.on_error)[0]
        reason = {"reason": verdict.reason[:_REASON_CHARS].encode(errors="replace").decode()} if verdict.reason else {}
        return Score(float(verdict.share == 1), {"passed": verdict.share, **reason})

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._pool = self._new_pool()


def run_tests(program: Sequence[str], tests: Assertions | Cases, seconds: float) -> Verdict:
    if isinstance(tests, Cases):
        return _run_cases("".join(program), tests, seconds)
    of_tests, of_program = socket.socketpair()
    with (
        of_tests,
        of_program,
        bubblewrap.start("program_side", json.dumps(program), descriptors=[of_program.fileno()]),
        bubblewrap.start("tests_side", json.dumps(tests._asdict()), descriptors=[of_tests.fileno()]) as running_tests,
    ):
        of_program.close()  # so that the tests see the line end when the program does
        finished = running_tests.wait(seconds)
    if finished.status is None:
        return Verdict(reason=_out_of_time(seconds))
    if finished.status or not finished.output:
        return Verdict(fault=f"its tests ended with status {finished.status}: {finished.errors.strip()[-300:]}")
    return Verdict(**json.loads(finished.output))


def _run_cases(program: str, cases: Cases, seconds: float) -> Verdict:
    """Runs the program once for each input. White space around a line does not count."""
    passed, reasons = 0, []
    for number, (given, expected) in enumerate(zip(cases.inputs, cases.outputs, strict=True), start=1):
        finished = bubblewrap.run_script(program, seconds, stdin=given)
        if finished.status is None:  # the other cases would likely cost as much time
            return Verdict(passed / len(cases.inputs), _out_of_time(seconds))
        if finished.status:
            reasons.append(f"case {number} ended with status {finished.status}: {finished.errors.strip()[-200:]}")
        elif _lines(finished.output) != _lines(expected):
            reasons.append(f"case {number} printed {finished.output!r:.100}, and not {expected!r:.100}")
        else:
            passed += 1
    return Verdict(passed / len(cases.inputs), "".join(reasons[:1]))


def _lines(output: str) -> list[str]:
    return [line.strip() for line in output.strip().splitlines()]


def _out_of_time(seconds: float) -> str:
    return f"the program was stopped after {seconds:g} s (reward.timeout)"
