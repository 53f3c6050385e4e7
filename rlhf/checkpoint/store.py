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

from rlhf.checkpoint import migrations
from rlhf.checkpoint.checksums import write_checksums
from rlhf.checkpoint.saved_rollouts import write_rollouts
from rlhf.config.schema import CheckpointConfig
from rlhf.distributed.deepspeed_compat import full_numel
from rlhf.distributed.ranks import Ranks
from rlhf.distributed.stop import raise_on_all_ranks
from rlhf.errors import UserError, first_line, nearest_path
from rlhf.learner.learner import Learner
from rlhf.learner.optimizers import OPTIMIZERS
from rlhf.learner.state import load_state, save_state
from rlhf.models.export import discard, export_across_ranks, exported_tensors, flush, try_saving, write_on_all_ranks
from rlhf.rollout.scheduler import SavedRollouts
from rlhf.tracking.folder import FORMAT_VERSION, RunFolder, checkpoints, read_versioned
from rlhf.types import MemoryPlan, Role

_STATE = "resume/state.json"


@dataclass(frozen=True)
class Progress:
    """A checkpoint's state.json. The position in the data, the schedule and the seeds all follow from `step`."""

    step: int
    algorithm: dict[str, Any]
    rng: list[dict[str, Any]]  # of each rank
    updates: dict[str, int]  # that each optimizer has made
    layout: dict[str, Any]  # the fields of the `MemoryPlan`
    wandb_id: str
    # For a branch, which may be started when the run's folder is gone. Format 4 had neither.
    experiment: dict[str, Any] = field(default_factory=dict)
    data_start: int = 0

    def memory_plan_for(self, ranks: int) -> MemoryPlan | None:
        return MemoryPlan(**self.layout) if ranks == len(self.rng) else None


@dataclass(frozen=True)
class RunState:
    """What one rank knows of the run after a whole step, beside its learners' state."""

    step: int
    algorithm: Mapping[str, object]  # with the state of any chooser, and the counts of skipped updates
    rng: dict[str, object]
    wandb_id: str
    rollouts: SavedRollouts | None  # in flight; the first rank has them all
    sampled_under: dict[str, object]


def save_checkpoint_on_all_ranks(
    folder: RunFolder, learners: Mapping[Role, Learner], state: RunState, ranks: Ranks
) -> Path:
    policy, run = learners["policy"], folder.description() if ranks.rank == 0 else {}
    saved = Progress(
        step=state.step,
        algorithm=dict(state.algorithm),
        rng=ranks.gather(state.rng),
        updates={role: learner.updates for role, learner in learners.items()},
        layout=asdict(policy.settings.memory),
        wandb_id=state.wandb_id,
        experiment=run.get("experiment", {}),
        data_start=run.get("data_start", 0),
    )

    def write_state(unfinished: Path) -> None:
        for learner in learners.values():
            save_state(learner, unfinished / "resume")
        if ranks.rank == 0:
            (unfinished / _STATE).write_text(json.dumps({"format": FORMAT_VERSION, **asdict(saved)}))
            if state.rollouts and state.rollouts.versions:
                write_rollouts(unfinished, state.rollouts, state.sampled_under)
            for log in folder.path.glob("metrics.jsonl"):  # after a power cut it must not be behind the checkpoint
                flush(log)

    path = folder.path / f"checkpoint-{saved.step}"
    export = partial(export_across_ranks, policy.model, policy.tokenizer)
    write_on_all_ranks(ranks, path, export, write_state, write_checksums)
    return path


def check_saving_across_ranks(folder: RunFolder, learners: Mapping[Role, Learner], ranks: Ranks) -> None:
    """Checks, before the first step, that the model can be saved, and that the disk holds a checkpoint and final/."""
    policy = learners["policy"]
    model, tokenizer = policy.model, policy.tokenizer
    exported = {id(tensor): full_numel(tensor) * tensor.element_size() for tensor in exported_tensors(model).values()}
    trained = sum(
        full_numel(parameter) for learner in learners.values() for _, parameter in learner.trained_parameters()
    )
    resume_bytes = 4 * (1 + len(OPTIMIZERS[policy.settings.optimizer].state_names)) * trained  # all in float32
    needed = 2 * sum(exported.values()) + resume_bytes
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
        inner = [checkpoint for checkpoint in checkpoints(path).values() if is_resumable(checkpoint)]
        hint = f"Did you mean '{inner[-1]}'?" if inner else "To start from its weights alone, give it as model.path."
        raise UserError(f"resume: '{path}' has no resume state. {hint}")
    return Progress(**{key: value for key, value in read_versioned(path / _STATE).items() if key != "format"})


def load_learners_on_all_ranks(path: Path, progress: Progress, learners: Mapping[Role, Learner], ranks: Ranks) -> None:
    with raise_on_all_ranks(ranks):
        for role, learner in learners.items():
            try:
                load_state(learner, path / "resume", progress.updates.get(role, 0), migrations.older_parameter_name)
            except (OSError, SafetensorError) as error:
                raise UserError(
                    f"'{path}' is damaged ({first_line(error)}). Remove it to use the one before."
                ) from None


def prune(folder: RunFolder, config: CheckpointConfig) -> None:
    """Thins out the older checkpoints, and points `best` at the best. Rank 0 calls it after a save has succeeded."""
    saved, best = checkpoints(folder.path), folder.best_step()
    for step in set(list(saved)[: -config.keep]) - {best}:
        discard(saved[step] if config.older == "delete" else saved[step] / "resume")
    for leftover in (*folder.path.glob(".checkpoint-*.partial"), *folder.path.glob(".checkpoint-*.old")):
        shutil.rmtree(leftover, ignore_errors=True)
    link = folder.path / "best"
    if link.is_symlink() or not link.exists():
        with suppress(OSError):  # some file systems have no links
            link.unlink(missing_ok=True)
            if best is not None:
                link.symlink_to(saved[best].name)
