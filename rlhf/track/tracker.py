"""Reporting a run, from rank 0: files, wandb, the progress bar and the closing summary."""

import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from rlhf.config.schema import Config
from rlhf.console import say, terminal, warn
from rlhf.dist import groups
from rlhf.track.folder import RunFolder
from rlhf.track.wandb_log import WandbLog
from rlhf.types import Metrics

Records = Sequence[dict[str, Any]]
_SHOWN_ANSWERS, _SHOWN_CHARS, _PACE_STEPS = 3, 160, 10


class Tracker:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._folder, self._steps, self._is_main = folder, config.train.steps, groups.rank() == 0
        self._history: list[Metrics] = []
        self._evaluations: list[tuple[Metrics, Records]] = []  # the first and the latest
        self._start = time.monotonic()
        self._wandb = WandbLog(config, folder.path) if self._is_main and config.wandb.mode != "disabled" else None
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
        self._task = self._bar.add_task("", total=self._steps)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        if self._wandb:
            self._wandb.finish(failed=error_type is not None)
        if error_type is None and self._is_main:
            self._summarize()

    def log_step(self, step: int, metrics: Metrics, records: Records) -> None:
        if not self._is_main:
            return
        self._folder.write_lines(f"rollouts/step-{step}.jsonl", records)
        self._folder.write_lines("metrics.jsonl", [{"step": step, **metrics}], append=True)
        if self._wandb:
            self._wandb.log(step, metrics, "train", records)
        if metrics["reward/unscored"] and not any(earlier["reward/unscored"] for earlier in self._history):
            warn(f"{metrics['reward/unscored']} of {len(records)} samples of step {step} got no reward.")
        self._history.append(metrics)
        recent = self._history[-_PACE_STEPS:]
        left = (self._steps - step) * sum(earlier["time/step"] for earlier in recent) / len(recent)
        kl = f"  KL {metrics['kl/ref']:.2f}" if "kl/ref" in metrics else ""
        status = f"reward {metrics['reward/mean']:.3f}{kl}  {_duration(left)} left"
        self._bar.update(self._task, completed=step, description=status)
        if self._bar.disable:
            say(f"step {step}/{self._steps}  {status}")
        if "eval/reward" in metrics:
            say(f"held-out reward after step {step}: {metrics['eval/reward']:.3f}")

    def show_evaluating(self) -> None:
        self._bar.update(self._task, description="evaluating")

    def log_evaluation(self, step: int, metrics: Metrics, records: Records) -> None:
        if not self._is_main:
            return
        self._folder.write_lines(f"evals/step-{step}.jsonl", records)
        self._folder.write_lines("evals/metrics.jsonl", [{"step": step, **metrics}], append=step > 0)
        if self._wandb:
            self._wandb.log(step, metrics, "eval", records)
        self._evaluations[1:] = [(metrics, records)]
        self._bar.update(self._task, description="")
        if step == 0:
            say(f"held-out reward before training: {metrics['eval/reward']:.3f}")

    def _summarize(self) -> None:
        first, last = self._history[0], self._history[-1]
        took = _duration(time.monotonic() - self._start)
        say(f"\nTrained {self._steps} steps in {took}. The model is in {self._folder.path / 'final'}")
        say(f"Training reward: {first['reward/mean']:.3f} at the first step, {last['reward/mean']:.3f} at the last")
        say(f"Largest gap between engine and trainer: {max(m['sync/logprob_gap'] for m in self._history):.1e}")
        if all(m["reward/std"] == 0 or m.get("reward/flat_groups") == 1 for m in self._history if "reward/std" in m):
            warn(
                "in every step, the samples of a prompt all got the same reward, which leaves little or nothing to "
                f"learn from. {last['response/truncated']:.0%} of the last step's were cut off by rollout.max_tokens."
            )
        if not self._evaluations:
            return
        (before, early), (after, late) = self._evaluations
        stride = max(len(early) // _SHOWN_ANSWERS, 1)
        for old, new in list(zip(early, late, strict=True))[::stride][:_SHOWN_ANSWERS]:
            prompt = old["prompt"] if isinstance(old["prompt"], str) else str(old["prompt"][-1]["content"])
            say(f"\n  {_shown(prompt)}\n    before: {_shown(old['response'])}\n    after:  {_shown(new['response'])}")
        kl = f", at a KL of {after['eval/kl']:.1f} nats a response" if "eval/kl" in after else ""
        say(f"\nHeld-out reward: {before['eval/reward']:.3f} before, {after['eval/reward']:.3f} after{kl}")


def _shown(text: str) -> str:
    """Quoted, so that control characters in a model's text cannot act on the terminal."""
    return repr(text[:_SHOWN_CHARS]) + ("..." if len(text) > _SHOWN_CHARS else "")


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
