"""Scored groups as plain records, and the metrics that follow from those."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rlhf.distributed.ranks import Ranks
from rlhf.types import MAX_REWARD, Group, Metrics

Record = dict[str, Any]
_OURS = ("reward/", "eval/", "env/", "kl/", "time/", "sync/", "rollout/", "train/")  # others act on these metrics


def records_of(groups: Sequence[Group], notes: Mapping[int, Mapping[str, float]] | None = None) -> dict[int, Record]:
    """Returns a record for each sample, by its index. `notes` adds fields, by the same indices."""
    records = {}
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
            records[sample.index] = record
    return records


def gather_records(records: Mapping[int, Record], ranks: Ranks) -> list[Record]:
    """Returns all ranks' records in order, on rank 0. This is for held-out sets, which do not grow with the ranks."""
    gathered = {index: record for of_rank in ranks.gather(records) for index, record in of_rank.items()}
    return [gathered[index] for index in sorted(gathered)]


def summary_across_ranks(records: Collection[Record], ranks: Ranks) -> Metrics:
    """Returns the metrics of all ranks' records, on every rank. Only sums travel."""
    values: dict[tuple[str, str], list[float | None]] = defaultdict(list)
    for record in records:
        for kind, name, value in _figures_of(record):
            values[kind, name].append(value)
    own: dict[tuple[str, str, str], float] = {}
    for (kind, name), of_records in values.items():
        present = [value for value in of_records if value is not None]
        own["total", kind, name], own["count", kind, name] = math.fsum(present), len(present)
    sums = ranks.all_reduce_sums(own)

    def of_kind(wanted: str, is_mean: bool = True) -> Metrics:
        totals = {name: total for (part, kind, name), total in sums.items() if (part, kind) == ("total", wanted)}
        counts = {name: sums["count", wanted, name] for name in totals}
        return {name: totals[name] / (counts[name] or math.nan) if is_mean else int(totals[name]) for name in totals}

    metrics, counts = of_kind("mean") | of_kind("extra"), of_kind("count", is_mean=False)
    if not metrics:
        return {}
    metrics["reward/unscored"] = counts["unscored"]
    if not math.isnan(metrics["reward/mean"]):
        rewards = [record["reward"] for record in records if record["reward"] is not None]
        squares = math.fsum((reward - metrics["reward/mean"]) ** 2 for reward in rewards)
        lowest, highest = (
            sign * ranks.all_reduce_max(float(max((sign * reward for reward in rewards), default=-math.inf)))
            for sign in (-1, 1)
        )
        variance = ranks.all_reduce_sums({"squares": squares})["squares"] / counts["scored"] if lowest < highest else 0
        metrics |= {"reward/std": math.sqrt(variance), "reward/min": lowest, "reward/max": highest}
    if counts["episodes"]:
        metrics |= {"env/failed": counts["failed"], "env/episodes": counts["episodes"]}
    for prefix, calls in of_kind("calls", is_mean=False).items():  # over the episodes that were offered tools
        metrics[f"{prefix}/calls_mean"] = calls / counts["offered"]
        metrics[f"{prefix}/error_share"] = sums["total", "errors", prefix] / max(calls, 1)
    if "kl/ref" in metrics:  # the mean log-ratio of a few samples can fall below 0, which no KL does
        metrics["kl/ref"] = max(metrics["kl/ref"], 0.0)
    logged = of_kind("logged").items()
    return metrics | {name: value for name, value in logged if name not in metrics and not name.startswith(_OURS)}


def _figures_of(record: Record) -> Iterator[tuple[str, str, float | None]]:
    """Yields the kind, the name and the value of each figure that a sample adds to. None adds only the name."""
    reward, has_played = record["reward"], "failure" not in record
    means = {"reward/mean": reward} | {f"reward/{name}": value for name, value in record["rewards"].items()}
    if "source" in record:
        means[f"reward/source/{record['source']}"] = reward
    of_response = {"response/tokens_mean": record["tokens"], "response/truncated": record["finish"] == "length"}
    if "turns" in record:
        of_response |= {"response/turns_mean": _policy_turns(record), "response/forks_mean": record.get("forks", 0)}
    if "kl" in record:
        of_response["kl/ref"] = record["kl"]
    means |= {name: value if has_played else None for name, value in of_response.items()}
    yield from (("mean", name, value) for name, value in means.items())

    counts = {"scored": reward is not None, "unscored": reward is None, "failed": not has_played}
    counts |= {"episodes": "turns" in record, "offered": "tool_calls" in record}
    yield from (("count", name, value) for name, value in counts.items())
    for name, value in record.get("extras", {}).items():
        if isinstance(value, float) and abs(value) <= MAX_REWARD:
            yield "extra", f"reward/{name}", value
    yield from (("logged", name, value) for name, value in record.get("metrics", {}).items() if name != "step")
    if "tool_calls" in record:
        yield from (("calls", "tools", 0), ("errors", "tools", 0))
    for call in record.get("tool_calls", ()):
        for prefix in "tools", f"tools/{call['name']}":
            yield from (("calls", prefix, 1), ("errors", prefix, call["failed"]))


def _policy_turns(record: Record) -> int:
    return sum(turn["role"] == "assistant" for turn in record["turns"])


def mean(values: Iterable[float | None]) -> float:
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else float("nan")
