"""The policy on held-out prompts."""

from collections.abc import Mapping

from rlhf.rollout.records import Record, gather_records, mean, summarize_for_all_ranks
from rlhf.trainer.models import Models
from rlhf.types import Group, Metrics, Sampling

_SHORT_NAMES = {"reward/mean": "reward", "kl/ref": "kl"}


def measure(
    batches: Mapping[str, list[Group]], models: Models, sampling: Sampling, with_kl: bool
) -> tuple[Metrics, list[Record]]:
    """Each named set's metrics, and their mean over the sets."""
    metrics: Metrics = {}
    records, summaries = [], []
    for name, batch in batches.items():
        if with_kl and models.reference:
            samples, temperature = [sample for group in batch for sample in group.samples], sampling.temperature or 1.0
            policy = models.policy.score(samples, temperature)
            reference = models.reference_logprobs(samples, temperature)
            for sample, outputs, logprobs in zip(samples, policy, reference, strict=True):
                sample.old_logprobs, sample.reference_logprobs = outputs.logprobs, logprobs
        own = gather_records(batch)
        summaries.append({_SHORT_NAMES.get(key, key): value for key, value in summarize_for_all_ranks(own).items()})
        if name:
            metrics |= {f"eval/{name}/{key}": value for key, value in summaries[-1].items()}
        records += [{"set": name, **record} if name else record for record in own]
    return metrics | {f"eval/{key}": mean(each.get(key) for each in summaries) for key in summaries[0]}, records
