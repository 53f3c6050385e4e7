"""Advantages and losses against values worked out by hand or from their definitions."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf.algorithms import advantages, losses
from rlhf.algorithms.user_functions import group_advantage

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


def test_the_kl_controller():
    adapted = [advantages.adapted_kl_coef(0.1, kl, target=5, samples=50, horizon=100) for kl in (0, 5, 5.5, 50)]
    assert adapted == pytest.approx([0.09, 0.1, 0.105, 0.11])


def test_a_custom_advantage_is_asked_about_flat_groups_too(tmp_path, make_trainer):
    (tmp_path / "a.py").write_text("def raw(r):\n    return r\n\ndef scaled(r):\n    return (r - r.mean()) / r.std()\n")
    assert group_advantage(f"{tmp_path}/a.py:raw")([1.0, None, 1.0]) == [1, 0, 1]
    assert group_advantage(f"{tmp_path}/a.py:scaled")([1.0, 1.0]) == [0, 0]
    settings = ("algo.name=grpo", f"algo.advantage={tmp_path}/a.py:raw", "train.steps=1")
    assert make_trainer(*settings, reward=lambda completions: [1] * len(completions)).fit()["policy/grad_norm"] > 0


@pytest.mark.parametrize(("name", "length_factor"), [("gspo", 1), ("sequence_clip", 3)])
def test_each_tokens_weight_reaches_that_token(name, length_factor):
    logprobs, weights = torch.tensor([-1.0, -2.0, -3.0], requires_grad=True), torch.tensor([0.5, 1.0, 2.0])
    loss, _ = losses.POLICY_LOSSES[name](logprobs, logprobs.detach(), torch.ones(3), [3], losses.Clip(0.2, 0.2))
    (loss * weights).sum().backward()
    torch.testing.assert_close(logprobs.grad, -length_factor * weights)
