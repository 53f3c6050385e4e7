"""Reporting a run, from rank 0: files, wandb, the progress bar and the closing summary."""

import itertools
import math
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from rlhf.config.schema import Config
from rlhf.console import say, terminal, warn
from rlhf.dist import groups
from rlhf.track.folder import RunFolder
from rlhf.track.report import write_report
from rlhf.track.wandb_log import WandbLog
from rlhf.track.warnings import RECENT_STEPS, diagnose
from rlhf.types import Metrics

Records = Sequence[dict[str, Any]]
_SHOWN_ANSWERS, _SHOWN_CHARS, _PACE_STEPS = 3, 160, 10


class Tracker:
    """Picks up what the folder holds from before a resume."""

    def __init__(self, config: Config, folder: RunFolder, wandb_id: str) -> None:
        self._folder, self._steps, self._is_main = folder, config.train.steps, groups.rank() == 0
        self._history: list[dict[str, Any]] = folder.read_lines("metrics.jsonl") if self._is_main else []
        self._evaluations: list[dict[str, Any]] = folder.read_lines("evals/metrics.jsonl") if self._is_main else []
        self._start, self._steps_before = time.monotonic(), len(self._history)
        logs = self._is_main and config.wandb.mode != "disabled"
        self._wandb = WandbLog(config, folder.path, wandb_id) if logs else None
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
        self._bar.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        if self._wandb:
            self._wandb.finish(failed=error_type is not None)
        if self._is_main and self._history:
            self._warn()
        if self.finished and self._is_main:
            self._summarize()
        if self._is_main and self._history and error_type is None:
            write_report([self._folder.path], self._folder.path / "report.html")
            say(f"Report: {self._folder.path / 'report.html'}")

    def _warn(self) -> None:
        for kind, message in diagnose(self._history).items():
            if kind not in self._warned:
                self._warned.add(kind)
                warn(message)

    @property
    def latest(self) -> Metrics:
        return self._history[-1] if self._history else {}

    def steps_without_reward(self) -> tuple[int, int]:
        """How many of the last steps had no scored sample, and how many steps there are."""
        unscored = itertools.takewhile(lambda row: "reward/max" not in row, reversed(self._history))
        return len(list(unscored)), len(self._history)

    def has_evaluated(self, step: int) -> bool:
        return any(row["step"] == step for row in self._evaluations)

    def is_best(self, reward: float) -> bool:
        """Among the evaluations after step 0."""
        earlier = [
            row["eval/reward"] for row in self._evaluations if row["step"] and row.get("eval/reward") is not None
        ]
        return reward > max(earlier, default=-math.inf)

    def show_stopped(self, step: int, by_mistake: bool) -> None:
        if (saved := self._folder.path / f"checkpoint-{step}").exists():
            say(f"Stopped after step {step}, saved in {saved}. Run again to go on.")
            if by_mistake:
                say(f"If mending it changes the reward's code or a setting, add resume={saved} and a new output.")
        else:
            say("Stopped before the first step was done.")

    def log_step(self, step: int, metrics: Metrics, records: Records) -> None:
        if not self._is_main:
            return
        self._folder.write_lines(f"rollouts/step-{step}.jsonl", records)
        self._folder.write_lines("metrics.jsonl", [{"step": step, **metrics}], append=True)
        if self._wandb:
            self._wandb.log(step, metrics, "train", records)
        if metrics["reward/unscored"] and not any(earlier.get("reward/unscored") for earlier in self._history):
            warn(f"{metrics['reward/unscored']} of {len(records)} samples of step {step} got no reward.")
        self._history.append({"step": step, **metrics})
        if len(self._history) >= RECENT_STEPS:
            self._warn()
        recent = self._history[-_PACE_STEPS:]
        left = (self._steps - step) * sum(earlier.get("time/step") or 0 for earlier in recent) / len(recent)
        kl = f"  KL {metrics['kl/ref']:.2f}" if "kl/ref" in metrics else ""
        status = f"reward {metrics['reward/mean']:.3f}{kl}  {_duration(left)} left"
        self._bar.update(self._task, completed=step, description=status)
        if self._bar.disable:
            say(f"step {step}/{self._steps}  {status}")

    def show_evaluating(self) -> None:
        self._bar.update(self._task, description="evaluating")

    def log_evaluation(self, step: int, metrics: Metrics, records: Records) -> None:
        if not self._is_main:
            return
        self._folder.write_lines(f"evals/step-{step}.jsonl", records)
        if self.latest.get("step") == step:
            self._history[-1] |= metrics
            self._folder.write_lines("metrics.jsonl", self._history)
        self._evaluations.append({"step": step, **metrics})
        self._folder.write_lines("evals/metrics.jsonl", self._evaluations[-1:], append=True)
        if self._wandb:
            self._wandb.log(step, metrics, "eval", records)
        self._bar.update(self._task, description="")
        say(f"held-out reward {f'after step {step}' if step else 'before training'}: {metrics['eval/reward']:.3f}")

    def _summarize(self) -> None:
        if len(self._history) == self._steps_before:
            say(f"This run had reached step {self._steps} already. A larger train.steps extends it.")
            return
        first, last = self._history[0], self._history[-1]
        took, steps = _duration(time.monotonic() - self._start), len(self._history) - self._steps_before
        say(f"\nTrained {steps} step{'s' * (steps > 1)} in {took}. The model is in {self._folder.path / 'final'}")
        if (best := self._folder.best_step()) not in (None, last["step"]):
            say(f"The best by held-out reward is {self._folder.path}/checkpoint-{best}")
        start, end = (f"{_figure(row.get('reward/mean'))} at step {row['step']}" for row in (first, last))
        say(f"Training reward: {start}, {end}")
        gap = max(row.get("sync/logprob_gap") or 0 for row in self._history)
        say(f"Largest gap between engine and trainer: {gap:.1e}")
        if len(self._evaluations) < 2:
            return
        before, after = self._evaluations[0], self._evaluations[-1]
        early, late = (self._folder.read_lines(f"evals/step-{row['step']}.jsonl") for row in (before, after))
        stride = max(len(early) // _SHOWN_ANSWERS, 1)
        for old, new in list(zip(early, late, strict=False))[::stride][: _SHOWN_ANSWERS * (len(early) == len(late))]:
            prompt = old["prompt"] if isinstance(old["prompt"], str) else str(old["prompt"][-1]["content"])
            say(f"\n  {_shown(prompt)}\n    before: {_shown(old['response'])}\n    after:  {_shown(new['response'])}")
        kl = f", at a KL of {after['eval/kl']:.1f} nats a response" if "eval/kl" in after else ""
        start, end = (_figure(row.get("eval/reward")) for row in (before, after))
        say(f"\nHeld-out reward: {start} before, {end} after{kl}")


def _figure(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def _shown(text: str) -> str:
    """Quoted, so that control characters in a model's text cannot act on the terminal."""
    return repr(text[:_SHOWN_CHARS]) + ("..." if len(text) > _SHOWN_CHARS else "")


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
