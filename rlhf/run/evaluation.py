"""The policy on held-out prompts."""

from collections.abc import Mapping, Sequence

from rlhf.dist.ranks import Ranks
from rlhf.learner.interface import Scorer, score_samples
from rlhf.rollout.records import Record, broadcast_summary, gather_records, mean
from rlhf.types import Group, Metrics

_SHORT_NAMES = {"reward/mean": "reward", "kl/ref": "kl"}


def summarize_across_ranks(
    sets: Mapping[str, list[Group]], policy: Scorer, reference: Scorer | None, temperature: float, ranks: Ranks
) -> tuple[Metrics, list[Record]]:
    """Each named set's metrics, and their mean over the sets. With a `reference`, they include the KL to it."""
    metrics: Metrics = {}
    records, summaries = [], []
    for name, groups in sets.items():
        notes = _kl_of_each_sample(groups, policy, reference, temperature) if reference else None
        of_set = gather_records(groups, ranks, notes)
        summary = {_SHORT_NAMES.get(key, key): value for key, value in broadcast_summary(of_set, ranks).items()}
        summaries.append(summary)
        if name:
            metrics |= {f"eval/{name}/{key}": value for key, value in summary.items()}
            of_set = [{"set": name, **record} for record in of_set]
        records += of_set
    for key in summaries[0]:
        metrics[f"eval/{key}"] = mean(summary.get(key) for summary in summaries)
    return metrics, records


def _kl_of_each_sample(
    groups: Sequence[Group], policy: Scorer, reference: Scorer, temperature: float
) -> dict[int, dict[str, float]]:
    samples = [sample for group in groups for sample in group.samples]
    policy_outputs = score_samples(policy, samples, temperature)
    reference_outputs = score_samples(reference, samples, temperature)
    return {
        sample.index: {"kl": (own.logprobs - other.logprobs).sum().item()}
        for sample, own, other in zip(samples, policy_outputs, reference_outputs, strict=True)
    }
