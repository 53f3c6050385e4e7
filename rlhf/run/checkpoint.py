"""Checkpoints: a model that `from_pretrained` opens, with everything else that the run needs under `resume/`."""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from rlhf.config.schema import CheckpointConfig
from rlhf.dist.deepspeed_compat import full_numel
from rlhf.dist.ranks import Ranks
from rlhf.dist.stop import raise_on_all_ranks
from rlhf.errors import UserError, first_line, nearest_path
from rlhf.learner.state import load_state, save_state, updates_done
from rlhf.models.export import discard, export_across_ranks, exported_tensors, flush, try_saving, write_on_all_ranks
from rlhf.rollout.schedule import SavedRollouts
from rlhf.run.checksums import write_checksums
from rlhf.run.models import Models
from rlhf.run.saved_rollouts import write_rollouts
from rlhf.track.folder import FORMAT_VERSION, RunFolder, checkpoints, read_versioned
from rlhf.types import Layout, Tokenizer

_STATE = "resume/state.json"
_STATE_BYTES_A_WEIGHT = 12  # its float32 copy and Adam's two moments


@dataclass(frozen=True)
class Progress:
    """The position in the data, the schedule and the sampling seeds all follow from `step`."""

    step: int
    algorithm: dict[str, Any]
    rng: list[dict[str, Any]]  # of each rank
    updates: dict[str, int]  # that each optimizer has made
    layout: dict[str, Any]
    wandb_id: str
    # For a branch, which may be started when the run's folder is gone. Format 4 had neither.
    experiment: dict[str, Any] = field(default_factory=dict)
    data_start: int = 0

    def layout_for(self, ranks: int) -> Layout | None:
        return Layout(**self.layout) if ranks == len(self.rng) else None


@dataclass(frozen=True)
class RunState:
    """What one rank knows of the run after a whole step, beside its learners' state."""

    step: int
    objective: Mapping[str, object]  # with the state of any chooser
    rng: dict[str, object]
    layout: Layout
    wandb_id: str
    rollouts: SavedRollouts | None  # in flight; the first rank has them all
    sampled_under: dict[str, object]


def save_checkpoint_on_all_ranks(
    folder: RunFolder, models: Models, tokenizer: Tokenizer, state: RunState, ranks: Ranks
) -> Path:
    learners, run = models.learners.items(), folder.description() if ranks.rank == 0 else {}
    saved = Progress(
        step=state.step,
        algorithm={**state.objective, "skips_in_a_row": {role: each.skips_in_a_row for role, each in learners}},
        rng=ranks.gather(state.rng),
        updates={role: ranks.all_reduce_objects(updates_done(each), max) for role, each in learners},
        layout=asdict(state.layout),
        wandb_id=state.wandb_id,
        experiment=run.get("experiment", {}),
        data_start=run.get("data_start", 0),
    )

    def write_state(unfinished: Path) -> None:
        (unfinished / "resume").mkdir(exist_ok=True)  # without parents: every rank must see rank 0's folder
        for role, learner in models.learners.items():
            save_state(learner, unfinished / "resume", role)
        if ranks.rank == 0:
            (unfinished / _STATE).write_text(json.dumps({"format": FORMAT_VERSION, **asdict(saved)}))
            if state.rollouts and state.rollouts.versions:
                write_rollouts(unfinished, state.rollouts, state.sampled_under)
            for log in folder.path.glob("metrics.jsonl"):  # after a power cut it must not be behind the checkpoint
                flush(log)

    path = folder.path / f"checkpoint-{saved.step}"
    export = partial(export_across_ranks, models.policy.network.model, tokenizer)
    write_on_all_ranks(ranks, path, export, write_state, write_checksums)
    return path


def check_saving_across_ranks(folder: RunFolder, models: Models, tokenizer: Tokenizer, ranks: Ranks) -> None:
    """Before the first step. The disk must hold one checkpoint and the final model."""
    model = models.policy.network.model
    exported = {id(tensor): full_numel(tensor) * tensor.element_size() for tensor in exported_tensors(model).values()}
    trained = sum(
        full_numel(p) for each in models.learners.values() for p in each.network.parameters() if p.requires_grad
    )
    needed = 2 * sum(exported.values()) + _STATE_BYTES_A_WEIGHT * trained
    with raise_on_all_ranks(ranks):
        if ranks.rank == 0:
            try_saving(model, tokenizer, folder.path)
            disk = shutil.disk_usage(folder.path)
            if disk.total and disk.free < needed:  # some network file systems report no size
                raise UserError(
                    f"output: a checkpoint and the final model need {needed / 1e9:.3g} GB, and the disk of "
                    f"'{folder.path}' has {disk.free / 1e9:.3g} GB free."
                )


def is_resumable(path: Path) -> bool:
    return (path / _STATE).is_file()


def read_progress(path: Path) -> Progress:
    if not path.is_dir():
        raise UserError(f"resume: '{path}' is not auto, never or a checkpoint's folder.{nearest_path(path)}")
    if not is_resumable(path):
        inner = [each for each in checkpoints(path).values() if is_resumable(each)]
        hint = f"Did you mean '{inner[-1]}'?" if inner else "To start from its weights alone, give it as model.path."
        raise UserError(f"resume: '{path}' has no resume state. {hint}")
    return Progress(**{key: value for key, value in read_versioned(path / _STATE).items() if key != "format"})


def load_learners_on_all_ranks(path: Path, progress: Progress, models: Models, ranks: Ranks) -> None:
    with raise_on_all_ranks(ranks):
        for role, learner in models.learners.items():
            learner.skips_in_a_row = progress.algorithm["skips_in_a_row"].get(role, 0)
            try:
                load_state(learner, path / "resume", role, progress.updates.get(role, 0))
            except (OSError, SafetensorError) as error:
                raise UserError(
                    f"'{path}' is damaged ({first_line(error)}). Remove it to use the one before."
                ) from None


def prune(folder: RunFolder, config: CheckpointConfig) -> None:
    """On rank 0, and only after a save has succeeded."""
    saved, best = checkpoints(folder.path), folder.best_step()
    for step in set(list(saved)[: -config.keep]) - {best}:
        discard(saved[step] if config.older == "delete" else saved[step] / "resume")
    for leftover in (*folder.path.glob(".checkpoint-*.partial"), *folder.path.glob(".checkpoint-*.old")):
        shutil.rmtree(leftover, ignore_errors=True)
    link = folder.path / "best"
    if best is not None and (link.is_symlink() or not link.exists()):
        with suppress(OSError):  # some file systems have no links
            link.unlink(missing_ok=True)
            link.symlink_to(saved[best].name)
