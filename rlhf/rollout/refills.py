"""DAPO's dynamic sampling: a flat group gives its slot in the step to a new prompt."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain

from rlhf.dist.ranks import Ranks
from rlhf.rollout.records import broadcast_summary, gather_records
from rlhf.rollout.task import Task
from rlhf.types import Batch, Group, is_flat_group

# Gives a scored group for each of these slots. Its second argument numbers the draws of the step from 0.
Draw = Callable[[list[int], int], Batch]


def draw_with_refills_across_ranks(draw_groups: Draw, task: Task, ranks: Ranks) -> Batch:
    config = task.config

    def draw(slots: list[int], refill: int) -> Batch:
        batch = draw_groups(slots, refill)
        task.tell_chooser_across_ranks(batch.groups, ranks)
        return batch

    def slot_of(group: Group) -> int:
        return group.samples[0].index // config.rollout.samples

    batch = draw(list(range(config.rollout.prompts)), 0)
    if not config.algo.refills:
        return batch
    first_draw = broadcast_summary(gather_records(batch.groups, ranks), ranks)
    groups, refilled = batch.groups, 0
    for refill in range(1, config.algo.refills + 1):
        own = [slot_of(group) for group in groups if is_flat_group(group.samples)]
        flat_slots = ranks.all_reduce_objects(own, lambda by_rank: sorted(chain(*by_rank)))
        if not flat_slots:
            break
        groups = [group for group in groups if slot_of(group) not in flat_slots] + draw(flat_slots, refill).groups
        refilled += len(flat_slots)
    # The rewards that are logged are the first draw's, since leaving out flat groups biases them.
    rewards = {name: value for name, value in first_draw.items() if name.startswith(("reward/", "env/"))}
    return replace(batch, groups=groups, metrics=batch.metrics | rewards | {"rollout/refilled": refilled})
