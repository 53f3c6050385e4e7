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
    of_policy = [update for update in updates if update.role == "policy"]
    of_critic = [update for update in updates if update.role == "critic"]
    metrics: Metrics = {
        "policy/lr": of_policy[-1].lr if of_policy else 0.0,
        "policy/skipped_updates": sum(not math.isfinite(update.grad_norm) for update in updates),
    }
    if of_policy:
        metrics["policy/grad_norm"] = mean(update.grad_norm for update in of_policy)
    if of_critic:
        metrics["value/grad_norm"] = mean(update.grad_norm for update in of_critic)
    return metrics
