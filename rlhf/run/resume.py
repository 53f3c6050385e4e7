"""Taking a run's folder, and deciding where in it to start."""

import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf.config.schema import Config
from rlhf.console import warn
from rlhf.dist.ranks import Ranks
from rlhf.dist.stop import raise_on_all_ranks
from rlhf.errors import UserError
from rlhf.run.checkpoint import Progress, is_resumable, read_progress
from rlhf.run.checksums import damage_in
from rlhf.run.experiment import Experiment
from rlhf.track.folder import RunFolder, checkpoints, numbered, writing


@dataclass(frozen=True)
class Start:
    output: Path
    checkpoint: Path | None
    progress: Progress | None
    description: dict[str, Any]  # for run.json

    @property
    def wandb_id(self) -> str:
        return self.description["wandb_id"]


def take_folder_across_ranks(config: Config, experiment: Experiment, ranks: Ranks) -> tuple[RunFolder, Start]:
    """Rank 0 decides, and holds the lock."""
    folder = start = None
    with raise_on_all_ranks(ranks):
        if ranks.rank == 0:
            given = config.output and RunFolder(Path(config.output).expanduser())
            folder = given or _default_folder(config, experiment)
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
    for folder in map(RunFolder, numbered(f"runs/{config.algo.name}")):
        if not folder.path.exists():
            break
        with suppress(UserError):
            saved = folder.description()
            is_open = config.resume != "never" and "experiment" in saved and latest_step(folder) < config.train.steps
            if is_open and not experiment.differences(saved):
                folder.lock()
                break
    return folder


def _start(folder: RunFolder, config: Config, experiment: Experiment) -> Start:
    def refuse(why: str, how: str = "") -> UserError:
        free = next(path for path in numbered(str(folder.path)) if not path.exists())
        return UserError(f"output: '{folder.path}' {why} Choose another, such as output={free}{how and '.'}{how}")

    if foreign := folder.foreign_files():
        raise refuse(f"has a {foreign[0]} that is not a run's, and would be overwritten.")
    fork = None if config.resume in ("auto", "never") else Path(config.resume).expanduser()
    saved, step = folder.description(), latest_step(folder)
    description = {"experiment": experiment.facts, "wandb_id": secrets.token_hex(4), "steps": config.train.steps}
    description["forked_from"] = fork and str(fork.resolve())
    damaged: dict[Path, str] = {}
    # A start that failed before its first step may be tried again with other settings.
    if step or (folder.path / "final").exists() or folder.read_lines("metrics.jsonl"):
        if config.resume == "never" or "experiment" not in saved:
            why = "and resume is never" if "experiment" in saved else "from a version without checkpoints"
            raise refuse(f"already holds a run, {why}.")
        if changed := experiment.differences(saved):
            how = f" To go on from it with the change, give resume={folder.path}/checkpoint-{step} too." * bool(step)
            raise refuse(f"holds a different experiment: {'; '.join(changed)}.", how)
        if fork and description["forked_from"] != saved["forked_from"]:
            raise refuse(f"already holds a run, which a fork from '{fork}' would overwrite.")
        step, damaged = _latest_whole(folder)
        last = max((number for number, path in checkpoints(folder.path).items() if path not in damaged), default=0)
        if step < last or (not step and (folder.path / "final").exists()):
            raise refuse("holds a run whose last checkpoint, or its resume state, has been removed.")
        if saved["steps"] != config.train.steps and config.train.schedule != "constant":
            warn(f"train.steps was {saved['steps']}, so the {config.train.schedule} schedule jumps to its new curve.")
        description |= {key: saved[key] for key in ("wandb_id", "forked_from")}
        if not step and saved["forked_from"]:
            fork = Path(saved["forked_from"])
    checkpoint = checkpoints(folder.path)[step] if step else fork
    if fork and not step and (fork / "resume").is_dir() and (damage := damage_in(fork)):
        raise UserError(f"resume: '{fork}' is damaged: {damage}. Name another checkpoint.")
    progress = read_progress(checkpoint) if checkpoint else None
    if progress and progress.step >= config.train.steps + bool(step):
        raise UserError(f"train.steps is {config.train.steps}, but '{checkpoint}' is at step {progress.step} already.")
    for path, damage in damaged.items():
        aside = next(each for each in numbered(f"{path}.damaged") if not each.exists())
        with writing(path):
            path.rename(aside)
        warn(f"'{path}' is damaged: {damage}. It is now '{aside.name}', and the run goes on from step {step}.")
    return Start(folder.path, checkpoint, progress, description)


def _latest_whole(folder: RunFolder) -> tuple[int, dict[Path, str]]:
    """Its step, and what is wrong with each later one."""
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
