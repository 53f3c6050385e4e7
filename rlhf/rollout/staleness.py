"""How old a step's tokens are. Step s trains the weights of version s - 1, whose tokens are 0 steps old."""

from dataclasses import replace

from rlhf.dist.ranks import Ranks
from rlhf.errors import SyncError
from rlhf.types import Batch


def with_staleness_across_ranks(batch: Batch, max_staleness: int, ranks: Ranks) -> Batch:
    """Adds the staleness metrics. Raises `SyncError` if any token is over the bound, or of unknown weights."""
    trajectories = [sample.trajectory for group in batch.groups for sample in group.samples]
    has_unknown_weights = any(None in trajectory.versions for trajectory in trajectories)
    ages = [] if has_unknown_weights else [age for each in trajectories for age in each.staleness(batch.step)]
    if ranks.all_reduce_any(has_unknown_weights or any(not 0 <= age <= max_staleness for age in ages)):
        raise SyncError(
            f"The samples of step {batch.step} came from stale weights, since a predictor was left enabled. "
            "Call its disable(), or generate inside infer_guard."
        )
    mean, oldest = ranks.all_reduce_objects((sum(ages), len(ages), max(ages, default=0)), _mean_and_max)
    return replace(batch, metrics=batch.metrics | {"rollout/staleness_mean": mean, "rollout/staleness_max": oldest})


def _mean_and_max(by_rank: list[tuple[int, int, int]]) -> tuple[float, int]:
    totals, counts, oldest = zip(*by_rank, strict=True)
    return sum(totals) / sum(counts), max(oldest)
