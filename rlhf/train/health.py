"""The checks that stop a run which has nothing to learn from."""

from rlhf.distributed.stop import raise_on_all_ranks
from rlhf.envs.episodes import NEARLY_ALL
from rlhf.errors import UserError
from rlhf.rollout.records import Record
from rlhf.tracking.tracker import Tracker
from rlhf.tracking.warnings import NO_CALLS, has_no_calls, why_nothing_was_learned
from rlhf.train.run import TrainingRun
from rlhf.types import Metrics
from rlhf.utils.console import warn

# A run ends once it has gone without any reward for both this many steps and this many prompts.
_UNSCORED_STEPS, _UNSCORED_PROMPTS = 3, 8


def check_step_across_ranks(run: TrainingRun, tracker: Tracker, metrics: Metrics, records: list[Record]) -> None:
    """Raises if the last few steps had no episodes, rewards or calls. Only the first rank has the history to tell."""
    episodes_failure = next((record["failure"] for record in records if "failure" in record), None)
    failed_reward = min((name for record in records for name in record.get("failed", ())), default=None)
    checks = [
        (_check_episodes, metrics.get("env/failed"), episodes_failure),
        (_check_rewards, "reward/mean" in metrics and "reward/max" not in metrics, failed_reward),
        (_check_agents_calls, metrics.get("response/turns_mean") == 0, None),
    ]
    for check, is_due, failure in checks:
        if is_due:
            failure = run.ranks.all_reduce_first(failure)
            with raise_on_all_ranks(run.ranks):
                if run.ranks.rank == 0:
                    check(run, tracker, failure)


def check_something_was_learned_across_ranks(run: TrainingRun, tracker: Tracker) -> None:
    """Keeps the starting weights from being written to `final/` as a trained model."""
    with raise_on_all_ranks(run.ranks):
        if tracker.history and (found := why_nothing_was_learned(tracker.history, run.config)):
            cause, may_be_chance = found
            if not may_be_chance:
                raise UserError(f"No step has updated the policy, so final/ is not written: {cause}")
            warn(f"no step has updated the policy, so final/ holds the starting weights: {cause}")


def _check_episodes(run: TrainingRun, tracker: Tracker, example: str | None) -> None:
    """Judges the share of failed episodes over whole steps, since those that fail are often the first to end."""
    steps = [row for row in tracker.history if "env/episodes" in row][-_UNSCORED_STEPS:]
    failed, total = sum(row["env/failed"] for row in steps), sum(row["env/episodes"] for row in steps)
    has_enough_steps = len(steps) == _UNSCORED_STEPS or run.step == run.config.train.steps
    if has_enough_steps and failed >= NEARLY_ALL * total:
        raise UserError(f"{failed:.0f} of the last {total:.0f} episodes have failed, so the run stops. {example or ''}")


def _check_rewards(run: TrainingRun, tracker: Tracker, failed: str | None) -> None:
    unscored, total = tracker.steps_without_reward()
    is_long = unscored >= _UNSCORED_STEPS and unscored * run.config.rollout.prompts >= _UNSCORED_PROMPTS
    if is_long or (unscored == total and run.step == run.config.train.steps):
        cause = f"'{failed}' keeps failing" if failed else "every reward was None or NaN"
        span = f"{unscored} steps in a row" if unscored > 1 else "the only step"
        raise UserError(
            f"No sample got a reward in {span}, so there is nothing to learn from: {cause}. "
            f"See {run.folder.path}/rollouts/step-{run.step}.jsonl"
        )


def _check_agents_calls(run: TrainingRun, tracker: Tracker, _: str | None) -> None:
    steps = tracker.history[-_UNSCORED_STEPS:]
    if len(steps) == _UNSCORED_STEPS and has_no_calls(steps):
        raise UserError(f"There was nothing to learn from in {len(steps)} steps in a row: {NO_CALLS}")
