"""Staleness: how far off-policy a step's tokens are. Step s trains version s - 1, whose tokens are 0 steps old."""

from dataclasses import replace

from rlhf.distributed.ranks import Ranks
from rlhf.errors import SyncError
from rlhf.types import Batch, trajectories_of
from rlhf.utils.console import counted


def with_staleness_across_ranks(batch: Batch, max_staleness: int, ranks: Ranks) -> Batch:
    """Adds the staleness metrics. Raises `SyncError` if any token is over the bound, or of unknown weights."""
    trajectories = trajectories_of(sample for group in batch.groups for sample in group.samples)
    if ranks.all_reduce_any(any(None in trajectory.versions for trajectory in trajectories)):
        raise SyncError(
            f"The samples of step {batch.step} came from stale weights, since a predictor was left enabled. "
            "Call its disable(), or generate inside infer_guard."
        )
    ages = [age for trajectory in trajectories for age in trajectory.staleness(batch.step)]
    sums = ranks.all_reduce_sums({"ages": sum(ages), "tokens": len(ages)})
    mean, oldest = sums["ages"] / max(sums["tokens"], 1), ranks.all_reduce_max(max(ages, default=0))
    if oldest > max_staleness:
        raise SyncError(
            f"Step {batch.step} has tokens from stale weights, which are {counted(oldest, 'step')} old. "
            f"rollout.max_staleness allows {max_staleness}, so the engine has missed a sync."
        )
    return replace(batch, metrics=batch.metrics | {"rollout/staleness_mean": mean, "rollout/staleness_max": oldest})
