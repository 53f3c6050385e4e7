"""The learning rate's schedule and warm-up."""

import itertools

import tiny
from hypothesis import given
from hypothesis import strategies as st

from rlhf.train.schedule import lr_factor


@given(st.sampled_from(["constant", "linear", "cosine"]), st.integers(1, 60), st.integers(0, 10))
def test_a_schedule_never_rises_after_warm_up_and_wastes_no_update(schedule, decay, warmup):
    factors = [lr_factor(schedule, update, warmup + decay, warmup) for update in range(warmup + decay)]
    assert max(factors) == 1 and min(factors) > 0
    assert all(a >= b for a, b in itertools.pairwise(factors[warmup:]))
    assert schedule == "constant" or factors[-1] <= 1 / decay + 1e-9


def test_the_policys_warm_up_starts_when_it_does(make_trainer):
    trainer = make_trainer("critic.warmup=2", "train.warmup=2", "train.steps=5", "rollout.max_tokens=2")
    trainer.fit()
    assert [row["policy/lr"] for row in tiny.read_lines(trainer.output / "metrics.jsonl")] == [0, 0, 5e-4, 1e-3, 1e-3]
