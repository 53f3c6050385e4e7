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
            learner = learners[minibatch.role]
            outputs = learner.forward_backward(minibatch.trajectories, partial(objective.loss, minibatch))
            objective.check_before_update(minibatch, outputs)
            updates.append(learner.step(minibatch.update))
    source.publish(learners["policy"].weights(version=step))
    metrics, records = objective.finish_step()
    return StepReport(metrics | _optimizer_metrics(updates) | clock.metrics("step"), records)


def _optimizer_metrics(updates: Sequence[Update]) -> Metrics:
    policy_updates = [update for update in updates if update.role == "policy"]
    critic_updates = [update for update in updates if update.role == "critic"]
    metrics: Metrics = {
        "policy/lr": policy_updates[-1].lr if policy_updates else 0.0,
        "policy/skipped_updates": sum(not math.isfinite(update.grad_norm) for update in updates),
    }
    if policy_updates:
        metrics["policy/grad_norm"] = mean(update.grad_norm for update in policy_updates)
    if critic_updates:
        metrics["value/grad_norm"] = mean(update.grad_norm for update in critic_updates)
    return metrics
