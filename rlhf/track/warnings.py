"""What a run's metrics say is going wrong, each with the key to change."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

RECENT_STEPS = 5


def diagnose(rows: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """By kind. They go by the mean of the last few steps, beside that of the first few."""

    def level(key: str, part: Sequence[Mapping[str, Any]] = rows[-RECENT_STEPS:]) -> float:
        return statistics.fmean([row[key] for row in part if row.get(key) is not None] or [0])

    found = {}
    if (flat := level("reward/flat_groups")) > 0.7:
        found["flat"] = (
            f"in {flat:.0%} of the groups the samples all got the same reward, so they teach nothing. "
            "Raise rollout.temperature or rollout.samples, set algo.refills, or change the prompts' difficulty."
        )
    if (cut := level("response/truncated")) > 0.5:
        limits = "env.turn_tokens, env.max_turns or " * bool(level("response/turns_mean")) + "rollout.max_tokens"
        found["cut"] = f"{cut:.0%} of the answers are cut off. Unless they are meant to be, raise {limits}."
    first, now = level("policy/entropy", rows[:RECENT_STEPS]), level("policy/entropy")
    if now < min(0.2 * first, 0.15):
        found["entropy"] = (
            f"entropy has collapsed, from {first:.2f} to {now:.2f} nats a token, so the policy hardly explores. "
            "Lower train.lr, or raise algo.clip_high or algo.entropy_coef."
        )
    earlier, kl = level("kl/ref", rows[-3 * RECENT_STEPS : -RECENT_STEPS]), level("kl/ref")
    if kl > 1.5 * earlier and kl > max(0.75 * level("response/tokens_mean"), 10):
        found["kl"] = (
            f"the KL to the reference is running away, at {kl:.0f} nats a response. "
            "Raise algo.kl_coef, set algo.kl_target, or lower train.lr."
        )
    return found
