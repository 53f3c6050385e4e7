"""The train-inference mismatch: a check before each update that the samples came from the weights being trained."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from rlhf.algorithms.experience import OldPolicy
from rlhf.algorithms.losses import importance_weights
from rlhf.config.schema import Config
from rlhf.distributed.ranks import Ranks
from rlhf.distributed.stop import raise_on_all_ranks
from rlhf.errors import UserError
from rlhf.inference.probe import check_mismatch
from rlhf.models.finite import NOT_FINITE_OUTPUT
from rlhf.types import Batch, Metrics, Sample


def check_mismatch_across_ranks(
    seen: Sequence[tuple[Sample, OldPolicy]], batch: Batch, config: Config, ranks: Ranks
) -> Metrics:
    """Raises `SyncError` if the trainer's log-probabilities are too far from any replica's."""
    with raise_on_all_ranks(ranks):
        if any(old.logprobs.isnan().any() for _, old in seen):
            raise UserError(f"Step {batch.step}: {NOT_FINITE_OUTPUT}")

    log_ratios = torch.cat([torch.empty(0), *(old.sampler_log_ratio for _, old in seen)])
    weights = importance_weights(log_ratios)
    capped = (weights > (config.algo.importance_cap or math.inf)).sum().item()
    sums = ranks.all_reduce_sums({"tokens": len(log_ratios), "gap": log_ratios.abs().sum().item(), "capped": capped})
    if not sums["tokens"]:  # every episode has failed
        return {}
    metrics = {
        "sync/importance_max": ranks.all_reduce_max(weights.max().item() if len(weights) else 0.0),
        "sync/importance_capped": sums["capped"] / sums["tokens"],
    }
    if config.rollout.max_staleness and batch.step > 1:  # off-policy tokens must differ, so a probe is used
        return metrics

    # Each replica by itself, since one mean over all of them would dilute a stale one's gap.
    gap_and_tokens: dict[int, Tensor] = defaultdict(lambda: torch.zeros(2))
    for sample, old in seen:
        if len(old.logprobs):
            gap_and_tokens[sample.replica] += torch.tensor([old.sampler_log_ratio.abs().sum(), len(old.logprobs)])
    own = {replica: pair.tolist() for replica, pair in gap_and_tokens.items()}
    gap, replica = ranks.all_reduce_objects(own, _largest_mismatch)
    has_replicas = (config.rollout.dedicated_ranks or ranks.size) > config.rollout.tensor_parallel
    which = f" on replica {replica}" if has_replicas else ""
    check_mismatch(gap, batch.max_logprob_gap, f"at step {batch.step}{which}, before its update")
    return {"sync/logprob_gap": sums["gap"] / sums["tokens"]} | metrics


def _largest_mismatch(by_rank: list[dict[int, list[float]]]) -> tuple[float, int]:
    """Returns the largest mean mismatch and its replica, from each rank's summed mismatch and tokens by replica."""
    gaps = []
    for replica in {replica for part in by_rank for replica in part}:
        total, tokens = map(sum, zip(*(part[replica] for part in by_rank if replica in part), strict=True))
        gaps.append((math.inf if math.isnan(total) else total / tokens, replica))
    return max(gaps)
