"""Advantages, losses and schedules against values worked out by hand or from their definitions."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf.learner.schedule import lr_factor
from rlhf.objectives import advantages, losses

t = torch.tensor


def test_group_advantages():
    assert advantages.group_advantages([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert advantages.group_advantages([3, None, 1]) == pytest.approx([0.5**0.5, 0, -(0.5**0.5)], abs=1e-5)


@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1] * 3, [1, 1, None, 1], [None, 2], [None, None]])
def test_a_flat_group_gives_exactly_zero(rewards):
    assert advantages.group_advantages(rewards) == [0] * len(rewards)


def test_gae_by_hand():
    rewards = advantages.token_rewards(1.0, t([0.5, -1.0, 2.0]), kl_coef=0.1)
    assert rewards.tolist() == pytest.approx([-0.05, 0.1, 0.8])
    advantage, returns = advantages.gae(rewards, t([0.2, 0.4, 0.5]), gamma=0.9, lam=0.5)
    assert advantage.tolist() == pytest.approx([0.23825, 0.285, 0.3])  # from the deltas 0.11, 0.15, 0.3
    assert returns.tolist() == pytest.approx([0.43825, 0.685, 0.8])


@given(st.lists(st.tuples(st.floats(-2, 2), st.floats(-2, 2)), min_size=1, max_size=12), st.floats(0, 1))
def test_returns_at_lambda_one_are_the_discounted_rewards(steps, gamma):
    rewards, values = zip(*steps, strict=True)
    expected = [sum(gamma**k * reward for k, reward in enumerate(rewards[i:])) for i in range(len(steps))]
    assert advantages.gae(t(rewards), t(values), gamma, 1.0)[1].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient", "clipped"),
    [
        (1.0, 2, -2.0, -2.0, False),
        (1.5, 2, -2.4, 0, True),
        (0.5, 2, -1.0, -1.0, False),
        (0.5, -2, 1.6, 0, True),
        (1.5, -2, 3.0, 3.0, False),
        (5.0, -2, 6.0, 0, False),  # the dual clip
    ],
)
def test_policy_loss(ratio, advantage, loss, gradient, clipped):
    logprob = t([math.log(ratio) - 3], requires_grad=True)
    actual, was_clipped = losses.token_clip(logprob, t([-3.0]), t([float(advantage)]), [1], losses.Clip(0.2, 0.2, 3))
    actual.backward()
    assert (actual.item(), logprob.grad.item()) == pytest.approx((loss, gradient), abs=1e-5)
    assert was_clipped.item() == clipped


def test_value_loss_takes_the_worse_of_clipped_and_unclipped():
    loss = losses.value_loss(t([1.0, 1.0, 0.1]), t([0.0, 0.0, 0.0]), t([1.0, -1.0, 1.0]), clip=0.2)
    assert loss.tolist() == pytest.approx([0.32, 2.0, 0.405])


def test_k3_averages_to_the_kl():
    p, q = t([0.7, 0.2, 0.1]), t([0.3, 0.3, 0.4])
    assert (p * losses.k3(p.log(), q.log())).sum() == pytest.approx((p * (p / q).log()).sum())


def test_importance_weights_are_capped():
    assert losses.importance_weights(t([0.5, 1.0, 8.0]).log(), 2.0).tolist() == pytest.approx([0.5, 1, 2])


@given(st.sampled_from(["constant", "linear", "cosine"]), st.integers(1, 60), st.integers(0, 10))
def test_a_schedule_never_rises_after_warm_up_and_wastes_no_update(schedule, decay, warmup):
    factors = [lr_factor(schedule, update, warmup + decay, warmup) for update in range(warmup + decay)]
    assert max(factors) == 1 and min(factors) > 0
    assert all(a >= b for a, b in itertools.pairwise(factors[warmup:]))
    assert schedule == "constant" or factors[-1] <= 1 / decay + 1e-9


def test_the_kl_controller():
    adapted = [advantages.adapted_kl_coef(0.1, kl, target=5, samples=50, horizon=100) for kl in (0, 5, 5.5, 50)]
    assert adapted == pytest.approx([0.09, 0.1, 0.105, 0.11])
