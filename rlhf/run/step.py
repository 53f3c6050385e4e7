"""One training step. Every method runs this same code, on the four interfaces."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from rlhf.learner.interface import Learner, Role, Update
from rlhf.objectives.interface import M, Objective, StepReport
from rlhf.rollout.interface import Source
from rlhf.rollout.records import mean
from rlhf.track.clock import Clock
from rlhf.types import Metrics


def train_step(step: int, source: Source, objective: Objective[M], learners: Mapping[Role, Learner]) -> StepReport:
    """All training ranks call this together."""
    clock, updates = Clock(), []
    batch = source.next_batch(step, clock)
    with clock.phase("train"):
        for minibatch in objective.prepare(batch):
            learner = learners["policy" if minibatch.role == "value_head" else minibatch.role]
            outputs = learner.forward_backward(minibatch.trajectories, partial(objective.loss, minibatch))
            objective.check_before_update(minibatch, outputs)
            apply = learner.step_value_head if minibatch.role == "value_head" else learner.step
            updates.append(apply(minibatch.update))
        for learner in learners.values():
            learner.check_finite(step)
    source.publish(learners["policy"].weights(version=step))
    metrics, records = objective.finish_step()
    return StepReport(metrics | _optimizer_metrics(updates) | clock.metrics("step"), records)


def _optimizer_metrics(updates: Sequence[Update]) -> Metrics:
    policy_updates = [update for update in updates if update.role == "policy"]
    critic_updates = [update for update in updates if update.role != "policy"]
    metrics: Metrics = {
        "policy/lr": policy_updates[-1].lr if policy_updates else 0.0,
        "policy/grad_norm": mean(update.grad_norm for update in policy_updates) if policy_updates else 0.0,
        "policy/updates": sum(0 < update.grad_norm < math.inf for update in policy_updates),
        "policy/skipped_updates": sum(not math.isfinite(update.grad_norm) for update in updates),
    }
    if critic_updates:
        metrics["value/grad_norm"] = mean(update.grad_norm for update in critic_updates)
    return metrics
