"""The bound on staleness and the rule of one use for each prompt, under any order in which groups may finish."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf.rollout.schedule import RolloutSchedule, SavedRollouts, Ticket


def tickets(steps, prompts):
    return [Ticket(step, 0, slot, (step - 1) * prompts + slot) for step in steps for slot in range(prompts)]


@settings(max_examples=300)
@given(st.integers(1, 5), st.integers(0, 4), st.integers(1, 12), st.integers(0, 2), st.integers())
def test_every_prompt_is_trained_once_and_in_time(prompts, bound, steps, refills, seed):
    chance = random.Random(seed)
    schedule = RolloutSchedule(prompts, bound, steps, SavedRollouts(0, {}, {}))
    unfinished, first_version, done, trained, dropped, drawn = [], {}, set(), [], [], []

    def complete(step, count):
        while (chosen := schedule.choose(step, count)) is None:
            assert unfinished, "the step waits, though every group is done"
            for ticket in unfinished:
                if chance.random() < 0.3:
                    first_version.setdefault(ticket, step - 1)
            ticket = unfinished.pop(chance.choice([-1, chance.randrange(len(unfinished))]))  # the oldest are slowest
            first_version.setdefault(ticket, step - 1)
            done.add(ticket)
            schedule.mark_done([ticket])
        assert len(chosen) == count and done.issuperset(chosen)
        schedule.remove(chosen)
        done.difference_update(chosen)
        return chosen

    for step in range(1, steps + 1):
        if chance.random() < 0.3:  # a resume
            schedule = RolloutSchedule(prompts, bound, steps, schedule.saved())
            schedule.mark_done(done)
        schedule.restart_staleness([ticket for ticket in unfinished if ticket not in first_version], step - 1)
        new = tickets(schedule.steps_to_admit(step), prompts)
        schedule.admit(new, step - 1)
        unfinished += new
        assert len(unfinished) + len(done) == prompts * min(bound + 1, steps - step + 1)
        batch = complete(step, prompts)
        for refill in range(1, refills + 1):
            flat = [batch.pop() for _ in range(chance.randint(0, prompts))]
            new = [Ticket(step, refill, slot, 0) for slot in range(len(flat))]
            schedule.admit(new, step - 1)
            unfinished, drawn, dropped = unfinished + new, drawn + new, dropped + flat
            batch += complete(step, len(flat))
        assert all(step - 1 - first_version[ticket] <= bound for ticket in batch)
        trained += batch
    assert sorted(trained + dropped) == sorted(tickets(range(1, steps + 1), prompts) + drawn)


def test_a_slow_group_is_passed_over_until_its_last_chance_and_then_waited_for():
    schedule = RolloutSchedule(1, 2, 10, SavedRollouts(0, {}, {}))
    slow, *quick = tickets(range(1, 6), 1)
    chosen = []
    for step in (1, 2, 3):
        new = tickets(schedule.steps_to_admit(step), 1)
        schedule.admit(new, step - 1)
        schedule.mark_done(set(new) - {slow})
        chosen.append(schedule.choose(step, 1))
        schedule.remove(chosen[-1] or [])
    assert chosen == [quick[:1], quick[1:2], None]
    schedule.mark_done([slow])
    assert schedule.choose(3, 1) == [slow]
