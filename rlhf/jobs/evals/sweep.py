"""The checkpoints to evaluate, in a run of ours or of transformers' Trainer."""

import json
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PureWindowsPath
from typing import Any

from omegaconf import OmegaConf

from rlhf.config.schema import Config
from rlhf.errors import UserError, first_few
from rlhf.models.files import files_of
from rlhf.tracking.folder import RunFolder, checkpoints
from rlhf.types import ModelFiles


@dataclass(frozen=True)
class Checkpoint:
    name: str
    step: int | None
    weights: ModelFiles


def find_checkpoints(config: Config) -> list[Checkpoint]:
    path, sweep = config.model.path, config.task.sweep
    if not path:
        raise UserError("model.path is required: a model, or a run's folder.")
    run = Path(path).expanduser()
    found = checkpoints(run)
    if not found and (run / "run.json").exists() and (run / "final").is_dir():  # format 1, or its checkpoints removed
        steps = [int(row["step"]) for row in RunFolder(run).read_lines("metrics.jsonl")]
        found = {max(steps, default=0): run / "final"}
    if not found:
        number = run.resolve().name.removeprefix("checkpoint-")
        adapter, revision = config.model.adapter, config.model.revision
        weights = ModelFiles(path, adapter, revision) if adapter or revision else _weights(run, path)
        return [Checkpoint(run.name or run.resolve().name, int(number) if number.isdecimal() else None, weights)]
    if config.model.adapter:
        raise UserError(f"model.adapter goes with one model, and '{path}' is a run's folder.")
    if sweep in ("latest", "best"):
        steps = [max(found) if sweep == "latest" else _best_step(run, found)]
    else:
        steps = [step for step, folder in found.items() if sweep == "all" or fnmatch(folder.name, sweep)]
    if not steps:
        raise UserError(
            f"task.sweep: '{sweep}' matches none of {first_few([folder.name for folder in found.values()])}."
        )
    return [Checkpoint(found[step].name, step, _weights(found[step], str(found[step]))) for step in steps]


def with_last_weights(config: Config) -> Config:
    """The config of a job on one model. A run's folder stands for its last weights, and an adapter gets its base."""
    folder = Path(config.model.path).expanduser()
    if config.model.adapter or not config.model.path or (folder / "config.json").exists():
        return config
    if (folder / "run.json").exists():
        folder = [folder / "final", *checkpoints(folder).values()][-1]
    elif not (folder / "adapter_config.json").exists():
        return config
    weights = _weights(folder, str(folder))
    keys = {"path": weights.path, "adapter": weights.adapter, "revision": weights.revision}
    return config.model_copy(update={"model": config.model.model_copy(update=keys)})


def _weights(folder: Path, path: str) -> ModelFiles:
    """An adapter that names no base, and is not a run's, then fails to load, and is named."""
    files = files_of(path)
    if not files.adapter and (folder / "adapter_config.json").exists() and (folder.parent / "run.json").exists():
        return ModelFiles(OmegaConf.load(folder.parent / "config.yaml").model.path, path)
    return files


def _best_step(run: Path, found: dict[int, Path]) -> int:
    if (run / "run.json").exists():
        best = RunFolder(run).best_step()
        if best is None and RunFolder(run).read_lines("evals/metrics.jsonl"):
            raise UserError(f"task.sweep=best: no checkpoint in '{run}' beat the starting model. Use all or latest.")
    else:
        states = [path for folder in (*found.values(), run) if (path := folder / "trainer_state.json").exists()]
        try:
            newest: Any = max(
                (json.loads(path.read_bytes()) for path in states), key=lambda s: s.get("global_step", 0), default={}
            )
        except ValueError as error:
            raise UserError(f"task.sweep=best: a trainer_state.json in '{run}' is damaged: {error}") from None
        name = PureWindowsPath(newest.get("best_model_checkpoint") or "").name  # as it was where the run was made
        best = next((step for step, folder in found.items() if folder.name == name), None)
    if best is None:
        raise UserError(f"task.sweep=best: '{run}' names no best checkpoint that is still there. Use all or latest.")
    return best
