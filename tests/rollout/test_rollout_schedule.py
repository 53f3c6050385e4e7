"""The bound on staleness and the rule of one use for each prompt, under any order in which groups may finish."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.rollout.scheduler import GroupId, RolloutSchedule, SavedRollouts


def group_ids(steps, prompts):
    return [GroupId(step, 0, slot, (step - 1) * prompts + slot) for step in steps for slot in range(prompts)]


@settings(max_examples=300)
@given(st.integers(1, 5), st.integers(0, 4), st.integers(1, 12), st.integers(0, 2), st.booleans(), st.integers())
def test_every_prompt_is_trained_once_and_in_time(prompts, bound, steps, refills, ahead, seed):
    chance, ahead = random.Random(seed), ahead and bound > 0 and not refills
    schedule = RolloutSchedule(prompts, bound, steps, SavedRollouts(0, {}, {}), ahead)
    unfinished, first_version, done, trained, dropped, drawn = [], {}, set(), [], [], []

    def complete(step, count):
        while (chosen := schedule.choose(step, count)) is None:
            assert unfinished, "the step waits, though every group is done"
            for group_id in unfinished:
                if chance.random() < 0.3:
                    first_version.setdefault(group_id, step - 1)
            group_id = unfinished.pop(chance.choice([-1, chance.randrange(len(unfinished))]))  # the oldest are slowest
            first_version.setdefault(group_id, step - 1)
            done.add(group_id)
            schedule.mark_done([group_id])
        assert len(chosen) == count and done.issuperset(chosen)
        schedule.remove(chosen)
        done.difference_update(chosen)
        return chosen

    for step in range(1, steps + 1):
        if chance.random() < 0.3:  # a resume
            schedule = RolloutSchedule(prompts, bound, steps, schedule.saved(), ahead)
            schedule.mark_done(done)
        schedule.restart_staleness([group_id for group_id in unfinished if group_id not in first_version], step - 1)
        new = group_ids(schedule.steps_to_admit(step), prompts)
        schedule.admit(new, step - 1)
        unfinished += new
        assert len(unfinished) + len(done) == prompts * min(bound + 1, steps - step + 1)
        done_before = set(done)
        batch = complete(step, prompts)
        assert done_before.issuperset(batch) or not ahead or step == 1
        for refill in range(1, refills + 1):
            flat = [batch.pop() for _ in range(chance.randint(0, prompts))]
            new = [GroupId(step, refill, slot, 0) for slot in range(len(flat))]
            schedule.admit(new, step - 1)
            unfinished, drawn, dropped = unfinished + new, drawn + new, dropped + flat
            batch += complete(step, len(flat))
        assert all(step - 1 - first_version[group_id] <= bound for group_id in batch)
        trained += batch
    assert sorted(trained + dropped) == sorted(group_ids(range(1, steps + 1), prompts) + drawn)


def test_a_slow_group_is_passed_over_until_its_last_chance_and_then_waited_for():
    schedule = RolloutSchedule(1, 2, 10, SavedRollouts(0, {}, {}))
    slow, *quick = group_ids(range(1, 6), 1)
    chosen = []
    for step in (1, 2, 3):
        new = group_ids(schedule.steps_to_admit(step), 1)
        schedule.admit(new, step - 1)
        schedule.mark_done(set(new) - {slow})
        chosen.append(schedule.choose(step, 1))
        schedule.remove(chosen[-1] or [])
    assert chosen == [quick[:1], quick[1:2], None]
    schedule.mark_done([slow])
    assert schedule.choose(3, 1) == [slow]
