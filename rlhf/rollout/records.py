"""Scored groups as plain records, and the metrics that follow from those."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rlhf.dist.ranks import Ranks
from rlhf.types import MAX_REWARD, Group, Metrics

Record = dict[str, Any]


def gather_records(
    groups: Sequence[Group], ranks: Ranks, notes: Mapping[int, Mapping[str, float]] | None = None
) -> list[Record]:
    """On rank 0, which logs them, one for each sample of any rank, in the step's order. The others get none.

    `notes` adds fields, by the samples' indices.
    """
    records = []
    for group in groups:
        for sample in group.samples:
            record: Record = {
                "row": group.prompt.row,
                "prompt": group.prompt.content,
                "response": sample.text,
                "reward": sample.reward,
                "rewards": sample.rewards,
                "finish": sample.trajectory.finish,
                "tokens": sample.trajectory.action_count,
            }
            optional = {
                "source": group.prompt.source,
                "extras": sample.extras,
                "turns": sample.turns,
                "failed": sample.failed,
            }
            record |= {key: value for key, value in optional.items() if value}
            record |= (notes or {}).get(sample.index, {})
            records.append((sample.index, record))
    numbered = (pair for of_rank in ranks.gather(records) for pair in of_rank)
    return [record for _, record in sorted(numbered, key=lambda pair: pair[0])]


def broadcast_summary(records: Sequence[Record], ranks: Ranks) -> Metrics:
    """Every rank calls this with what `gather_records` gave it, and gets the same metrics."""
    return ranks.broadcast_object(_summarize(records) if records else {})


def _summarize(records: Sequence[Record]) -> Metrics:
    rewards = [record["reward"] for record in records if record["reward"] is not None]
    metrics = {
        "reward/mean": mean(rewards),
        "reward/unscored": len(records) - len(rewards),
        "response/tokens_mean": mean(record["tokens"] for record in records),
        "response/truncated": mean(record["finish"] == "length" for record in records),
    }
    if rewards:
        metrics |= {"reward/std": statistics.pstdev(rewards), "reward/min": min(rewards), "reward/max": max(rewards)}
    for name in records[0]["rewards"]:
        metrics[f"reward/{name}"] = mean(record["rewards"][name] for record in records)
    for name in dict.fromkeys(name for record in records for name in record.get("extras", ())):
        values = [record.get("extras", {}).get(name) for record in records]
        if numbers := [value for value in values if isinstance(value, float) and abs(value) <= MAX_REWARD]:
            metrics[f"reward/{name}"] = mean(numbers)
    for source in dict.fromkeys(record["source"] for record in records if "source" in record):
        of_source = [record for record in records if record.get("source") == source]
        metrics[f"reward/source/{source}"] = mean(record["reward"] for record in of_source)
    if "turns" in records[0]:
        metrics["response/turns_mean"] = mean(_policy_turns(record) for record in records)
    if "kl" in records[0]:
        metrics["kl/ref"] = mean(record["kl"] for record in records)
    return metrics


def _policy_turns(record: Record) -> int:
    return sum(turn["role"] == "assistant" for turn in record["turns"])


def mean(values: Iterable[float | None]) -> float:
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else float("nan")
