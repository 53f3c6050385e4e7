"""One training step. Every method runs this same code."""

import math
from collections.abc import Sequence
from functools import partial

from rlhf.algorithms.interface import Algorithm, M, StepReport
from rlhf.rollout.interface import BatchLoader
from rlhf.rollout.records import mean
from rlhf.tracking.clock import Clock
from rlhf.train.updater import Update, Updater
from rlhf.types import Metrics


def train_step(step: int, rollout: BatchLoader, algorithm: Algorithm[M], updater: Updater) -> StepReport:
    """Samples and scores a batch, trains on it, and publishes the new weights. All training ranks call this."""
    clock, updates = Clock(), []
    batch = rollout.next_batch(step, clock)
    with clock.phase("train"):
        for minibatch in algorithm.prepare(batch):
            learner = updater.learner_of(minibatch.role)
            outputs = learner.forward_backward(minibatch.trajectories, partial(algorithm.loss, minibatch))
            algorithm.check_before_update(minibatch, outputs)
            updates.append(updater.optim_step(minibatch.role, minibatch.update))
        updater.check_finite(step)
    rollout.publish(updater.learner_of("policy").weights(version=step))
    metrics, records = algorithm.finish_step()
    return StepReport(metrics | _optimizer_metrics(updates) | clock.metrics("step"), records)


def _optimizer_metrics(updates: Sequence[Update]) -> Metrics:
    policy_updates = [update for update in updates if update.target == "policy"]
    critic_updates = [update for update in updates if update.target != "policy"]
    metrics: Metrics = {
        "policy/lr": policy_updates[-1].lr if policy_updates else 0.0,
        "policy/grad_norm": mean(update.grad_norm for update in policy_updates) if policy_updates else 0.0,
        "policy/updates": sum(0 < update.grad_norm < math.inf for update in policy_updates),
        "policy/skipped_updates": sum(not math.isfinite(update.grad_norm) for update in updates),
    }
    if critic_updates:
        metrics["value/grad_norm"] = mean(update.grad_norm for update in critic_updates)
    return metrics
