"""Taking a run's folder, and deciding where in it to start."""

import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf.checkpoint.checksums import damage_in
from rlhf.checkpoint.experiment import Experiment
from rlhf.checkpoint.store import Progress, is_resumable, read_progress
from rlhf.config.schema import Config
from rlhf.distributed.ranks import Ranks
from rlhf.distributed.stop import raise_on_all_ranks
from rlhf.errors import UserError
from rlhf.tracking.folder import RunFolder, checkpoints, numbered, writing
from rlhf.utils.console import log, warn


@dataclass(frozen=True)
class ResumePoint:
    """The folder that a run writes to, and the checkpoint that it goes on from, if any."""

    output: Path
    checkpoint: Path | None
    progress: Progress | None
    description: dict[str, Any]  # for run.json

    @property
    def steps_done(self) -> int:
        return self.progress.step if self.progress else 0

    @property
    def data_start(self) -> int:
        """The steps that had been taken when the run began on its data. It is 0, unless a branch has other data."""
        return self.description["data_start"]

    @property
    def wandb_id(self) -> str:
        return self.description["wandb_id"]


def take_folder_across_ranks(config: Config, experiment: Experiment, ranks: Ranks) -> tuple[RunFolder, ResumePoint]:
    """Rank 0 decides, and holds the lock."""
    folder = start = None
    with raise_on_all_ranks(ranks):
        if ranks.rank == 0:
            if config.output:
                folder = RunFolder(Path(config.output).expanduser())
            else:
                folder = _default_folder(config, experiment)
            folder.lock()
            try:
                start = _start(folder, config, experiment)
                folder.describe(config, start.description)
            except UserError:
                folder.unlock()
                raise
    start = ranks.broadcast_object(start)
    assert start
    with raise_on_all_ranks(ranks):
        if not (start.output / "run.json").exists():
            raise UserError(f"output: rank {ranks.rank} cannot see '{start.output}'. All nodes must share it.")
    return folder or RunFolder(start.output), start


def latest_step(folder: RunFolder) -> int:
    return max((step for step, path in checkpoints(folder.path).items() if is_resumable(path)), default=0)


def _default_folder(config: Config, experiment: Experiment) -> RunFolder:
    """The first under runs/ that is free, or that holds an unfinished run of this experiment."""
    for folder in map(RunFolder, numbered(f"runs/{config.algo.name}")):
        if not folder.path.exists():
            break
        with suppress(UserError):  # it is damaged or in use, so the next is tried
            saved = folder.description()
            can_resume = config.resume != "never" and "experiment" in saved
            if (
                can_resume
                and latest_step(folder) < _steps(config, saved.get("data_start", 0))
                and not experiment.differences(folder)
            ):
                folder.lock()
                break
    return folder


def _start(folder: RunFolder, config: Config, experiment: Experiment) -> ResumePoint:
    if foreign := folder.foreign_files():
        raise _refusal(folder, f"has a {foreign[0]} that is not a run's, and would be overwritten.")
    fork = None if config.resume in ("auto", "never") else Path(config.resume).expanduser()
    description: dict[str, Any] = {
        "experiment": experiment.facts,
        "wandb_id": secrets.token_hex(4),
        "forked_from": str(fork.resolve()) if fork else None,
    }
    saved, step = folder.description(), latest_step(folder)
    damaged: dict[Path, str] = {}
    # A start that failed before its first step does not count, so it may be tried again with other settings.
    holds_a_run = step or (folder.path / "final").exists() or folder.read_lines("metrics.jsonl")
    if holds_a_run:
        _check_same_run(folder, config, experiment, fork)
        step, damaged = _latest_whole(folder)
        last = max((number for number, path in checkpoints(folder.path).items() if path not in damaged), default=0)
        if step < last or (not step and (folder.path / "final").exists()):
            raise _refusal(folder, "holds a run whose last checkpoint, or its resume state, has been removed.")
        description |= {"wandb_id": saved["wandb_id"], "forked_from": saved["forked_from"]}
        if (folder.path / "final").exists():  # it stays as it is until the run ends again
            description["final_step"] = saved.get("final_step", saved["steps"])
        if not step and saved["forked_from"]:
            fork = Path(saved["forked_from"])

    if fork and not step and (fork / "resume").is_dir() and (damage := damage_in(fork)):
        raise UserError(f"resume: '{fork}' is damaged: {damage}. Name another checkpoint.")
    checkpoint = checkpoints(folder.path)[step] if step else fork
    progress = read_progress(checkpoint) if checkpoint else None
    data_start = saved.get("data_start", 0) if step else 0
    if fork and progress and not step:
        data_start = _branch(fork, progress, experiment)
    steps = _steps(config, data_start)
    description |= {"steps": steps, "data_start": data_start}
    if holds_a_run and saved["steps"] != steps and config.train.schedule != "constant":
        warn(f"train.steps was {saved['steps']}, so the {config.train.schedule} schedule jumps to its new curve.")
    # A finished run may be opened again, but a fork must have a step left to take.
    last_allowed = steps if step else steps - 1
    if progress and progress.step > last_allowed:
        raise UserError(
            f"train.steps is {steps}, but '{checkpoint}' is at step {progress.step} already. "
            "Raise train.steps to go on from it."
        )
    for path, damage in damaged.items():
        aside = next(name for name in numbered(f"{path}.damaged") if not name.exists())
        with writing(path):
            path.rename(aside)
        warn(f"'{path}' is damaged: {damage}. It is now '{aside.name}', and the run goes on from step {step}.")
    return ResumePoint(folder.path, checkpoint, progress, description)


def _steps(config: Config, data_start: int) -> int:
    """Epochs count from where the run began on its data."""
    return config.train.steps + (data_start if config.data.epochs else 0)


def _branch(fork: Path, progress: Progress, experiment: Experiment) -> int:
    """Checks a new branch from another run's checkpoint, and returns its `data_start`."""
    facts = progress.experiment or RunFolder(fork.resolve().parent).description().get("experiment", {})
    if (fork / "adapter_config.json").exists() and (changed := experiment.differences_of_base(facts)):
        raise UserError(f"resume: '{fork}' holds an adapter that was trained on another base: {'; '.join(changed)}.")
    if experiment.has_order_of(facts):
        return progress.data_start
    log("The data or its batches are not those of the checkpoint's run, so the branch starts at the first row.")
    return progress.step


def _check_same_run(folder: RunFolder, config: Config, experiment: Experiment, fork: Path | None) -> None:
    """Raises unless the command means to go on with the run that the folder holds."""
    saved = folder.description()
    if "experiment" not in saved:
        raise _refusal(folder, "already holds a run, from a version without checkpoints.")
    if config.resume == "never":
        raise _refusal(folder, "already holds a run, and resume is never.")
    if changed := experiment.differences(folder):
        advice = ""
        if step := latest_step(folder):
            advice = f". To continue that run with the new settings, also give resume={folder.path}/checkpoint-{step}"
        raise _refusal(folder, f"holds a different experiment: {'; '.join(changed)}.", advice)
    if fork and str(fork.resolve()) != saved["forked_from"]:
        raise _refusal(folder, f"already holds a run, which a fork from '{fork}' would overwrite.")


def _refusal(folder: RunFolder, why: str, advice: str = "") -> UserError:
    free = next(path for path in numbered(str(folder.path)) if not path.exists())
    return UserError(f"output: '{folder.path}' {why} Choose another, such as output={free}{advice}")


def _latest_whole(folder: RunFolder) -> tuple[int, dict[Path, str]]:
    """The step of the latest undamaged checkpoint, and what is wrong with each later checkpoint."""
    damaged: dict[Path, str] = {}
    for step, path in reversed(checkpoints(folder.path).items()):
        if (path / "resume").is_dir():
            if not (damage := damage_in(path)):
                return step, damaged
            damaged[path] = damage
    if damaged:
        path, damage = next(iter(damaged.items()))
        raise UserError(f"'{path}' is damaged: {damage}. No earlier checkpoint is whole, so choose another output.")
    return 0, damaged
