"""The policy on held-out data."""

import math
from collections.abc import Mapping, Sequence

from rlhf.algorithms.distillation import Teacher
from rlhf.algorithms.supervised import Supervised
from rlhf.config.schema import Config
from rlhf.data.example_set import ExampleSet
from rlhf.distributed.ranks import Ranks
from rlhf.learner.outputs import LogprobModel, forward_samples
from rlhf.rollout.dataset import ExampleLoader
from rlhf.rollout.interface import RolloutWorker
from rlhf.rollout.records import Record, gather_records, mean, records_of, summary_across_ranks
from rlhf.rollout.sampling import eval_sampling
from rlhf.train.models import Models
from rlhf.types import Group, Metrics, Prompt, Sample, Sampling, samples_of
from rlhf.utils.pass_at_k import pass_at_k

Results = tuple[Metrics, list[Record]]
_SHORT_NAMES = {"reward/mean": "reward", "kl/ref": "kl"}
_TAUGHT_AT_ONCE = 256  # samples, whose teacher's hidden states are held


def evaluate_samples_across_ranks(
    config: Config,
    rollout: RolloutWorker,
    models: Models,
    sampling: Sampling,
    ranks: Ranks,
    sets: Mapping[str, Sequence[Prompt]],
    steps_done: int,
) -> Results:
    may_differ_from_reference = steps_done > 0 or config.reference.path is not None
    sampling = eval_sampling(config, sampling)
    reference = models.reference if may_differ_from_reference and _draws_from_the_policy(sampling) else None
    temperature = sampling.temperature or 1.0
    by_set = {}
    for name, groups in rollout.held_out(sets, steps_done).items():
        samples = samples_of(groups)
        notes = _kl_of_each_sample(samples, models.policy, reference, temperature) if reference else None
        own = records_of(groups, notes)
        summary = {
            _SHORT_NAMES.get(key, key): value for key, value in summary_across_ranks(own.values(), ranks).items()
        }
        records = gather_records(own, ranks)
        summary |= ranks.broadcast_object(_pass_rates(records, config))
        if models.teacher and config.algo.distill_coef:
            summary["kl/teacher"] = _all_reduce_teacher_kl(groups, models.policy, models.teacher, temperature, ranks)
        if config.algo.advantage == "none" and "reward/max" not in summary:
            summary = {key: value for key, value in summary.items() if not key.startswith("reward")}
            summary["loss"] = summary["kl/teacher"]
        by_set[name] = summary, records
    return _of_all_sets(by_set)


def evaluate_examples_across_ranks(
    loader: ExampleLoader, algorithm: Supervised, policy: LogprobModel, sets: Mapping[str, ExampleSet], steps_done: int
) -> Results:
    return _of_all_sets(
        {
            name: algorithm.evaluate_across_ranks(loader.batches_across_ranks(examples), policy)
            for name, examples in sets.items()
        }
    )


def _of_all_sets(by_set: Mapping[str, Results]) -> Results:
    """Each named set's metrics, and their mean over the sets."""
    metrics: Metrics = {}
    records = []
    for name, (summary, of_set) in by_set.items():
        if name:
            metrics |= {f"eval/{name}/{key}": value for key, value in summary.items()}
            of_set = [{"set": name, **record} for record in of_set]
        records += of_set
    summaries = [summary for summary, _ in by_set.values()]
    for key in summaries[0]:
        metrics[f"eval/{key}"] = mean(summary.get(key) for summary in summaries)
    return metrics, records


def _pass_rates(records: Sequence[Record], config: Config) -> Metrics:
    """`records` has each prompt's samples together. An unscored one is left out."""
    rewards, count, least = [record["reward"] for record in records], config.eval.samples, config.eval.pass_reward
    if least is None and not set(rewards) <= {0, 1, None}:
        return {}
    by_prompt = []
    for start in range(0, len(rewards), count):
        scored = [reward for reward in rewards[start : start + count] if reward is not None]
        right = sum(reward >= (1 if least is None else least) for reward in scored)
        by_prompt.append(pass_at_k(count, len(scored), right))
    return {
        f"pass@{k}": mean(rates.get(k) for rates in by_prompt)
        for k in sorted({k for rates in by_prompt for k in rates})
    }


def _draws_from_the_policy(sampling: Sampling) -> bool:
    """Whether samples follow the policy's own distribution. Only then is their mean log-ratio an estimate of the KL."""
    return sampling.temperature > 0 and sampling.top_p == 1 and sampling.top_k <= 0 and sampling.repetition_penalty == 1


def _kl_of_each_sample(
    samples: Sequence[Sample], policy: LogprobModel, reference: LogprobModel, temperature: float
) -> dict[int, dict[str, float]]:
    policy_outputs = forward_samples(policy, samples, temperature)
    reference_outputs = forward_samples(reference, samples, temperature)
    return {
        sample.index: {"kl": (own.logprobs - other.logprobs).sum().item()}
        for sample, own, other in zip(samples, policy_outputs, reference_outputs, strict=True)
    }


def _all_reduce_teacher_kl(
    groups: Sequence[Group], policy: LogprobModel, teacher: Teacher, temperature: float, ranks: Ranks
) -> float:
    total, samples = 0.0, samples_of(groups)
    singly = [Group(group.prompt, [sample]) for group in groups for sample in group.samples]
    for start in range(0, ranks.all_reduce_max(len(samples)), _TAUGHT_AT_ONCE):
        taught = teacher.with_states_across_ranks(singly[start : start + _TAUGHT_AT_ONCE])
        total += sum(outputs.teacher_kl.sum().item() for outputs in forward_samples(policy, taught, temperature))
    sums = ranks.all_reduce_sums({"kl": total, "tokens": sum(sample.action_count for sample in samples)})
    return sums["kl"] / sums["tokens"] if sums["tokens"] else math.nan
