"""What a run's metrics say is going wrong, each with the key to change."""

import statistics
from collections.abc import Sequence

from rlhf.types import Metrics

RECENT_STEPS = 5


def diagnose(rows: Sequence[Metrics]) -> dict[str, str]:
    """Warnings by kind, from the steps' metrics. Each rests on a mean over the last few steps, not on one step."""
    recent = rows[-RECENT_STEPS:]
    found = {}

    flat = _mean(recent, "reward/flat_groups")
    if flat > 0.7:
        found["flat"] = (
            f"in {flat:.0%} of the groups the samples all got the same reward, so they teach nothing. "
            "Raise rollout.temperature or rollout.samples, set algo.refills, or change the prompts' difficulty."
        )

    truncated = _mean(recent, "response/truncated")
    if truncated > 0.5:
        limits = "rollout.max_tokens"
        if _mean(recent, "response/turns_mean"):
            limits = "env.turn_tokens, env.max_turns or rollout.max_tokens"
        found["cut"] = f"{truncated:.0%} of the answers are cut off. Unless they are meant to be, raise {limits}."

    first_entropy = _mean(rows[:RECENT_STEPS], "policy/entropy")
    entropy = _mean(recent, "policy/entropy")
    if entropy < min(0.2 * first_entropy, 0.15):
        found["entropy"] = (
            f"entropy has collapsed, from {first_entropy:.2f} to {entropy:.2f} nats a token, so the policy hardly "
            "explores. Lower train.lr, or raise algo.clip_high or algo.entropy_coef."
        )

    earlier_kl = _mean(rows[-3 * RECENT_STEPS : -RECENT_STEPS], "kl/ref")
    kl = _mean(recent, "kl/ref")
    if kl > 1.5 * earlier_kl and kl > max(0.75 * _mean(recent, "response/tokens_mean"), 10):
        found["kl"] = (
            f"the KL to the reference is running away, at {kl:.0f} nats a response. "
            "Raise algo.kl_coef, set algo.kl_target, or lower train.lr."
        )
    return found


def _mean(rows: Sequence[Metrics], key: str) -> float:
    """The mean of a metric over the rows that have it, or 0 if none does."""
    values = [row[key] for row in rows if row.get(key) is not None]
    return statistics.fmean(values) if values else 0.0
