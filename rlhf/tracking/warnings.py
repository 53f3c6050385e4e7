"""What a run's metrics say is going wrong, each with the key to change."""

import statistics
from collections.abc import Mapping, Sequence

from rlhf.config.schema import Config
from rlhf.types import Metrics

RECENT_STEPS = 5
_STEPS_WITHOUT_A_CALL = 3
_FLOAT32_GAP = 1e-4
_LONG_WAIT = 0.15  # of a step
NO_CALLS = (
    "the agent has made no call to the policy. Give its client the base_url and api_key that it is offered, and see "
    "that it does not hide their errors."
)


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
            limits = "env.turn_tokens, env.max_turns or rollout.max_tokens, or for an agent its calls' max_tokens"
        found["cut"] = f"{truncated:.0%} of the answers are cut off. Unless they are meant to be, raise {limits}."

    offered = [row["tools/calls_mean"] for row in recent if row.get("tools/calls_mean") is not None]
    if len(offered) >= _STEPS_WITHOUT_A_CALL and not any(offered):
        found["tools"] = (
            f"tools are offered, and no tool has been called in {len(offered)} steps. See in the rollouts what the "
            "policy writes. It may need an example in the prompt, a higher env.turn_tokens, or env.tool_syntax=json."
        )

    if has_no_calls(recent):
        found["no calls"] = NO_CALLS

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


def has_no_calls(rows: Sequence[Metrics]) -> bool:
    """Whether these steps played episodes in none of which the policy had a turn."""
    return bool(rows) and all(row.get("response/turns_mean") == 0 for row in rows)


def why_nothing_was_learned(rows: Sequence[Metrics], config: Config) -> tuple[str, bool] | None:
    """Returns the cause if no step updated the policy, and whether a run as short as this may have met it by chance."""
    if any(row.get("policy/updates", 1) for row in rows):  # earlier releases did not log it
        return None
    if any(row.get("policy/skipped_updates") for row in rows):
        cause = "the loss or its gradient was not finite."
        if size := max(abs(row.get(key) or 0) for row in rows for key in ("reward/min", "reward/max")):
            return f"{cause} The rewards reach {size:.3g}. If that is large, scale them with reward.weight.", False
        return f"{cause} Check the model's weights and model.dtype.", False
    if has_no_calls(rows):
        return NO_CALLS, False
    rows = [row for row in rows if row["step"] > config.critic.warmup]
    if not rows:
        return None
    if all("reward/mean" in row and "reward/max" not in row for row in rows):
        return "no sample got a reward. The rollouts show which reward or episode failed.", False
    if config.algo.mask_truncated and all(row.get("response/truncated") == 1 for row in rows):
        return "every answer was cut off, and algo.mask_truncated leaves those out. Raise rollout.max_tokens.", False
    cause = "the gradient was 0 in every step."
    if "reward/max" in rows[-1] and not config.algo.distill_coef:
        cause = (
            "the samples that were compared always had equal rewards. Check the reward against the rollouts, raise "
            "rollout.samples or rollout.temperature, or change the prompts' difficulty."
        )
    return cause, len(rows) < RECENT_STEPS


def suggestions(rows: Sequence[Metrics], settings: Mapping[str, str], has_experts: bool) -> list[str]:
    """The keys that are off by default, and that this run would gain from. `settings` has the config's JSON texts."""

    def is_off(key: str) -> bool:
        return settings.get(key, "false") == "false"

    found = []
    if has_experts and is_off("model.lora.experts") and settings.get("model.lora.rank", "0") != "0":
        found.append("LoRA leaves the experts, which are most of this model, frozen. Set model.lora.experts=true.")
    if not any("sync/logprob_gap" in row for row in rows):  # it does not sample
        return found
    is_stale = any(row.get("rollout/staleness_max") or row.get("kl/old") for row in rows)
    is_inexact = settings.get("model.dtype") == '"bfloat16"' or _mean(rows, "sync/logprob_gap") > _FLOAT32_GAP
    if has_experts and not any("sync/experts_differ" in row for row in rows) and (is_stale or is_inexact):
        found.append(
            "the sampler and the trainer may send a token to different experts, which can make such a run collapse. "
            "Set algo.replay_experts=true."
        )
    is_truncated = float(settings.get("rollout.top_p", 1)) < 1 or int(settings.get("rollout.top_k", 0)) > 0
    if is_truncated and is_off("algo.replay_mask"):
        found.append("top-p or top-k sampling biases the gradient. Set algo.replay_mask=true.")
    return found


def who_waits(rows: Sequence[Metrics]) -> str | None:
    """Says which side waits and what to change, in an asynchronous run or one with dedicated ranks."""
    rows = [row for row in rows if row.get("time/wait") is not None]
    rows = rows[3:] or rows[1:] or rows  # both sides wait in the first steps, while the run fills up
    if not rows:
        return None
    step = _mean(rows, "time/step")
    training, engines = _mean(rows, "time/wait") / step, min(_mean(rows, "time/engines_wait") / step, 1)
    if "time/engines_wait" not in rows[-1]:
        if training < _LONG_WAIT:
            return None
        return f"The run waits for its environment for {training:.0%} of a step. Raise rollout.max_staleness."

    found = f"The training ranks wait for {training:.0%} of a step, and the generating ranks for {engines:.0%}."
    if min(training, engines) >= _LONG_WAIT:
        return f"{found} They take turns, so raise rollout.max_staleness to let them overlap."
    if training >= _LONG_WAIT:
        return (
            f"{found} Generation is the slower side, so raise rollout.dedicated_ranks. If a few long answers or a slow "
            "environment are the cause, raise rollout.max_staleness."
        )
    if engines >= _LONG_WAIT:
        return (
            f"{found} Training is the slower side, so add ranks that train, or lower rollout.dedicated_ranks. "
            "With 0, every rank does both."
        )
    return f"{found} The two sides are balanced."


def _mean(rows: Sequence[Metrics], key: str) -> float:
    """The mean of a metric over the rows that have it, or 0 if none does."""
    values = [row[key] for row in rows if row.get(key) is not None]
    return statistics.fmean(values) if values else 0.0
