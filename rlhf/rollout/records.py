"""Scored groups as plain records, and the metrics that follow from those."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rlhf.distributed.ranks import Ranks
from rlhf.types import MAX_REWARD, Group, Metrics

Record = dict[str, Any]
_OURS = ("reward/", "eval/", "env/", "kl/", "time/", "sync/", "rollout/", "train/")  # others act on these metrics


def gather_records(
    groups: Sequence[Group], ranks: Ranks, notes: Mapping[int, Mapping[str, float]] | None = None
) -> list[Record]:
    """Returns a record for each sample of any rank, in the step's order. Only rank 0, which logs them, gets any.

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
                "tokens": sample.action_count,
            }
            optional = {
                "source": group.prompt.logged_source,
                "metrics": sample.metrics,
                "images": [file.source for file in group.prompt.images.files] if group.prompt.images else None,
                "extras": sample.extras,
                "failed": sample.failed,
                "failure": sample.failure,
                "forks": len(sample.forks),
            }
            record |= {key: value for key, value in optional.items() if value}
            if sample.has_episode or sample.turns:
                record["turns"] = sample.turns
            if sample.tool_uses is not None:
                record["tool_calls"] = [{"name": name, "failed": has_failed} for name, has_failed in sample.tool_uses]
            record |= (notes or {}).get(sample.index, {})
            records.append((sample.index, record))
    numbered = (pair for of_rank in ranks.gather(records) for pair in of_rank)
    return [record for _, record in sorted(numbered, key=lambda pair: pair[0])]


def broadcast_summary(records: Sequence[Record], ranks: Ranks) -> Metrics:
    """Every rank calls this with what `gather_records` gave it, and gets the same metrics."""
    return ranks.broadcast_object(_summarize(records) if records else {})


def _summarize(records: Sequence[Record]) -> Metrics:
    rewards = [record["reward"] for record in records if record["reward"] is not None]
    played = [record for record in records if "failure" not in record]
    metrics = {
        "reward/mean": mean(rewards),
        "reward/unscored": len(records) - len(rewards),
        "response/tokens_mean": mean(record["tokens"] for record in played),
        "response/truncated": mean(record["finish"] == "length" for record in played),
    }
    if rewards:
        metrics |= {"reward/std": statistics.pstdev(rewards), "reward/min": min(rewards), "reward/max": max(rewards)}
    for name in dict.fromkeys(name for record in records for name in record["rewards"]):
        metrics[f"reward/{name}"] = mean(record["rewards"].get(name) for record in records)
    for name in dict.fromkeys(name for record in records for name in record.get("extras", ())):
        values = [record.get("extras", {}).get(name) for record in records]
        if numbers := [value for value in values if isinstance(value, float) and abs(value) <= MAX_REWARD]:
            metrics[f"reward/{name}"] = mean(numbers)
    for source in dict.fromkeys(record["source"] for record in records if "source" in record):
        of_source = [record for record in records if record.get("source") == source]
        metrics[f"reward/source/{source}"] = mean(record["reward"] for record in of_source)
    if any("turns" in record for record in records):
        episodes = [record for record in played if "turns" in record]
        metrics["env/failed"] = len(records) - len(played)
        metrics["env/episodes"] = sum("turns" in record for record in records)
        metrics["response/turns_mean"] = mean(_policy_turns(record) for record in episodes)
        metrics["response/forks_mean"] = mean(record.get("forks", 0) for record in episodes)
        metrics |= _tool_metrics([record for record in records if "tool_calls" in record])
    if any("kl" in record for record in records):
        # The mean log-ratio of a few samples can fall below 0, which no KL does.
        metrics["kl/ref"] = max(mean(record.get("kl") for record in played), 0.0)
    logged_names = dict.fromkeys(name for record in records for name in record.get("metrics", ()) if name != "step")
    logged = {name: mean(record.get("metrics", {}).get(name) for record in records) for name in logged_names}
    return metrics | {
        name: value for name, value in logged.items() if name not in metrics and not name.startswith(_OURS)
    }


def _tool_metrics(offered: Sequence[Record]) -> Metrics:
    """Returns the metrics of all tools together, and of each that was called, over the episodes that were offered
    tools.
    """
    calls = [call for record in offered for call in record["tool_calls"]]
    by_prefix = {"tools": calls} if offered else {}
    for call in calls:
        by_prefix.setdefault(f"tools/{call['name']}", []).append(call)
    metrics = {}
    for prefix, own in by_prefix.items():
        metrics[f"{prefix}/calls_mean"] = len(own) / len(offered)
        metrics[f"{prefix}/error_share"] = sum(call["failed"] for call in own) / max(len(own), 1)
    return metrics


def _policy_turns(record: Record) -> int:
    return sum(turn["role"] == "assistant" for turn in record["turns"])


def mean(values: Iterable[float | None]) -> float:
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else float("nan")
