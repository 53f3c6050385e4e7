"""Reporting a run, from rank 0: files, the trackers, the progress bar and the closing summary."""

import itertools
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from rlhf.config.schema import Config
from rlhf.distributed import groups
from rlhf.errors import UserError, nearest
from rlhf.tracking.folder import RunFolder, Selection
from rlhf.tracking.report import write_report
from rlhf.tracking.services import Records, Services
from rlhf.tracking.warnings import RECENT_STEPS, diagnose, who_waits
from rlhf.types import Metrics
from rlhf.utils.console import counted, log, terminal, warn
from rlhf.utils.redact import without_known_secrets

_HEADLINES = {"reward/mean": "reward", "train/loss": "loss", "train/accuracy": "accuracy", "kl/teacher": "teacher KL"}
_HELD_OUT_HEADLINES = {"eval/reward": "reward", "eval/loss": "loss", "eval/accuracy": "accuracy"}
_SHOWN_ANSWERS = 3  # in the closing summary
_SHOWN_CHARS = 160
_REFRESH_SECONDS = 30  # of a live report, at least
_REPORT_SHARE = 0.02  # of the run's time, at most, goes into that
_PACE_STEPS = 10  # the time left is estimated from so many recent steps


class Tracker:
    """Logs a run's steps and evaluations, after those that the folder holds from before a resume.

    Every rank has a tracker, and only that of rank 0 does anything.
    """

    def __init__(self, config: Config, folder: RunFolder, wandb_id: str) -> None:
        self._folder = folder
        self._steps = config.train.steps
        self._length_key = "data.epochs" if config.data.epochs else "train.steps"
        self._samples = not config.trains_on_examples
        self._step_samples = config.rollout.prompts * config.rollout.samples
        self._is_main = groups.rank() == 0
        self._history = folder.read_lines("metrics.jsonl") if self._is_main else []
        self._evaluations = folder.read_lines("evals/metrics.jsonl") if self._is_main else []
        self._start = time.monotonic()
        self._steps_before = len(self._history)
        first_step = int(self.latest["step"]) + 1 if self.latest else 0
        self._services = Services(config, folder.path, wandb_id, first_step) if self._is_main else None
        self._selection = Selection.of(config)
        self._report_is_due = 0.0
        self._warned: set[str] = set()
        self.finished = False
        self._bar = Progress(
            TextColumn(config.algo.name.upper()),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=terminal(),
            disable=not (self._is_main and terminal().is_terminal),
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", total=self._steps, completed=int(self.latest.get("step", 0)))

    def __enter__(self) -> Self:
        self._refresh_report()
        self._bar.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        if self._services:
            self._services.finish(failed=error_type is not None)
        if self._is_main and self._history:
            self._warn_of_new_problems()
        if self.finished and self._is_main:
            self._summarize()
        if self._is_main and self._history and error_type is None:
            write_report([self._folder.path], self._folder.path / "report.html")
            log(f"Report: {self._folder.path / 'report.html'}")
        elif self._is_main:  # so that it stops reloading
            with suppress(Exception):
                write_report([self._folder.path], self._folder.path / "report.html")

    def _refresh_report(self) -> None:
        started = time.monotonic()
        if self._is_main and started >= self._report_is_due:
            with suppress(Exception):  # it must never cost a step. The report at the run's end shows any error.
                write_report([self._folder.path], self._folder.path / "report.html", None, _REFRESH_SECONDS)
            self._report_is_due = started + max(_REFRESH_SECONDS, (time.monotonic() - started) / _REPORT_SHARE)

    def _warn_of_new_problems(self) -> None:
        for kind, message in diagnose(self._history).items():
            if kind not in self._warned:
                self._warned.add(kind)
                warn(message)

    @property
    def latest(self) -> Metrics:
        return self._history[-1] if self._history else {}

    @property
    def history(self) -> Sequence[Metrics]:
        """The metrics of every step so far."""
        return self._history

    def steps_without_reward(self) -> tuple[int, int]:
        """How many of the last steps had no scored sample, and how many steps have been logged."""
        unscored = itertools.takewhile(lambda row: "reward/max" not in row, reversed(self._history))
        return len(list(unscored)), len(self._history)

    def has_evaluated(self, step: int) -> bool:
        return any(row["step"] == step for row in self._evaluations)

    def is_best(self, evaluation: Metrics) -> bool:
        """Whether it beats every evaluation so far, that of the start included."""
        metric, score = self._selection.metric, self._selection.score
        if metric and metric not in evaluation and not any(metric in row for row in self._evaluations):
            known = f"{nearest(metric, evaluation)} There are {', '.join(evaluation)}."
            if "pass@" in metric:
                known += " pass@K needs eval.samples, and eval.pass_reward unless every reward is 0 or 1."
            raise UserError(f"checkpoint.best_metric: the evaluation has no '{metric}'.{known}")
        return score(evaluation) > max(map(score, self._evaluations), default=-math.inf)

    def show_stopped(self, step: int, by_mistake: bool) -> None:
        """`by_mistake` says that an error stopped the run, and not a signal or the time limit."""
        saved = self._folder.path / f"checkpoint-{step}"
        if saved.exists():
            log(f"Stopped after step {step}, saved in {saved}. Run again to go on.")
            if by_mistake:
                log(f"If fixing the error changes your code or a setting, add resume={saved} and a new output.")
        else:
            log("Stopped before the first step was done.")

    def log_step(self, step: int, metrics: Metrics, records: Records) -> None:
        """`records` are this rank's own, of which the trackers show a few."""
        if not self._services:
            return
        self._services.log(step, metrics, "train", without_known_secrets(records))
        self._folder.write_lines("metrics.jsonl", [{"step": step, **metrics}], append=True)
        if metrics.get("reward/unscored") and not any(earlier.get("reward/unscored") for earlier in self._history):
            warn(
                f"{metrics['reward/unscored']} of {counted(self._step_samples, 'sample')} of step {step} got no reward."
            )
        self._history.append({"step": step, **metrics})
        if len(self._history) >= RECENT_STEPS:
            self._warn_of_new_problems()
        recent = self._history[-_PACE_STEPS:]
        seconds_left = (self._steps - step) * sum(row.get("time/step") or 0 for row in recent) / len(recent)
        kl = f"  KL {metrics['kl/ref']:.2f}" if "kl/ref" in metrics else ""
        figures = "  ".join(f"{title} {_figure(metrics[key])}" for key, title in _HEADLINES.items() if key in metrics)
        status = f"{figures}{kl}  {_duration(seconds_left)} left"
        self._bar.update(self._task, completed=step, description=status)
        if self._bar.disable:
            log(f"step {step}/{self._steps}  {status}")
        self._refresh_report()

    def show_evaluating(self) -> None:
        self._bar.update(self._task, description="evaluating")

    def log_evaluation(self, step: int, metrics: Metrics, records: Records) -> None:
        if not self._services:
            return
        records = without_known_secrets(records)
        self._folder.write_lines(f"evals/step-{step}.jsonl", records)
        self._services.log(step, metrics, "eval", records)
        if self.latest.get("step") == step:
            self._history[-1] |= metrics
            self._folder.write_lines("metrics.jsonl", self._history)
        self._evaluations.append({"step": step, **metrics})
        self._folder.write_lines("evals/metrics.jsonl", self._evaluations[-1:], append=True)
        self._bar.update(self._task, description="")
        when = f"after step {step}" if step else "before training"
        for key, title in _HELD_OUT_HEADLINES.items():
            if key in metrics:
                log(f"held-out {title} {when}: {metrics[key]:.3f}")

    def add_metrics(self, step: int, metrics: Mapping[str, float], to_evaluation: bool) -> None:
        """Adds the metrics that a callback has logged, after the step or its evaluation was."""
        if not self._is_main or not metrics:
            return
        logs = {"metrics.jsonl": self._history, "evals/metrics.jsonl": self._evaluations if to_evaluation else []}
        for name, rows in logs.items():
            if rows and rows[-1]["step"] == step:
                rows[-1] |= metrics
                self._folder.replace_last_line(name, rows[-1])
        if self._services:
            self._services.log(step, dict(metrics), "train")

    def _summarize(self) -> None:
        steps = len(self._history) - self._steps_before
        if steps == 0:
            log(f"This run had reached step {self._steps} already. A larger {self._length_key} extends it.")
            return
        first, last = self._history[0], self._history[-1]
        took = _duration(time.monotonic() - self._start)
        log(f"\nTrained {counted(steps, 'step')} in {took}. The model is in {self._folder.path / 'final'}")
        best = self._folder.best_step()
        measure = self._selection.metric_in(self._evaluations[-1] if self._evaluations else {}).removeprefix("eval/")
        if best is None and self._evaluations:
            log(f"No checkpoint beat the starting model's held-out {measure}, so none is marked as best.")
        elif best not in (None, last["step"]):
            log(f"The best by held-out {measure} is {self._folder.path}/checkpoint-{best}")
        ends = [first] if first is last else [first, last]
        for key, title in _HEADLINES.items():
            if key in last:
                figures = ", ".join(f"{_figure(row.get(key))} at step {row['step']}" for row in ends)
                log(f"Training {title}: {figures}")
        if self._samples:
            gap = max(row.get("sync/logprob_gap") or 0 for row in self._history)
            log(f"Largest gap between engine and trainer: {gap:.1e}")
        if advice := who_waits(self._history):
            log(advice)
        if len(self._evaluations) >= 2:
            self._compare_evaluations(self._evaluations[0], self._evaluations[-1])

    def _compare_evaluations(self, before: Metrics, after: Metrics) -> None:
        early = self._folder.read_samples(f"evals/step-{before['step']}.jsonl")
        late = self._folder.read_samples(f"evals/step-{after['step']}.jsonl")
        if self._samples and len(early) == len(late):  # otherwise the lines are not answers to the same prompts
            stride = max(len(early) // _SHOWN_ANSWERS, 1)
            for old, new in list(zip(early, late, strict=True))[::stride][:_SHOWN_ANSWERS]:
                prompt = old["prompt"] if isinstance(old["prompt"], str) else str(old["prompt"][-1]["content"])
                log(f"\n  {_quoted(prompt)}")
                log(f"    before: {_quoted(old['response'])}")
                log(f"    after:  {_quoted(new['response'])}")
        kl = f", at a KL of {after['eval/kl']:.1f} nats a response" if "eval/kl" in after else ""
        log("")
        for key, title in _HELD_OUT_HEADLINES.items():
            if key in after:
                log(f"Held-out {title}: {_figure(before.get(key))} before, {_figure(after.get(key))} after{kl}")


def _figure(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def _quoted(text: str) -> str:
    """Quoted, so that control characters in a model's text cannot act on the terminal."""
    return repr(text[:_SHOWN_CHARS]) + ("..." if len(text) > _SHOWN_CHARS else "")


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
