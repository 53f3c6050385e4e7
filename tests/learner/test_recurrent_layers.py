"""Convolutions and recurrences on a packed row, against the model's own pass over each sequence alone."""

import copy
import random

import families
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from shortcuts import wide

from rlhf.distributed.ranks import ALONE
from rlhf.learner import heads
from rlhf.learner.policy_model import PolicyModel
from rlhf.learner.trial import choose_pass_across_ranks
from rlhf.types import Trajectory


def forest(seed):
    """Deep trees, with segments both shorter than a convolution's reach and longer than a recurrence's chunk."""
    generator, trajectories = random.Random(seed), []

    def tokens():
        return [generator.randrange(2, 250) for _ in range(generator.choice([1, 1, 2, 3, 5, 20, 70]))]

    for tree in range(2):
        histories = [tokens()]
        for _ in range(4):
            prompt, response = generator.choice(histories), tokens()
            trajectories.append(Trajectory(prompt, response, [True] * len(response), [], "eos", tree=tree))
            histories.append(prompt + response[: generator.randint(0, len(response))] + tokens())
    return trajectories


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "granitemoehybrid", wide("gpt_oss")])
def test_prefix_trees_give_the_plain_gradient(name):
    model = families.model(name).to(tiny.DEVICE)
    plain, policy_model = copy.deepcopy(model), PolicyModel(model)
    choose_pass_across_ranks(policy_model, "policy", 512, ALONE)
    assert policy_model.fast_paths.packed

    @settings(max_examples=3)
    @given(st.integers(), st.booleans())
    def check(seed, recomputes):
        trajectories, policy_model.gradient_checkpointing = forest(seed), recomputes
        model.zero_grad()
        plain.zero_grad()
        ours = policy_model(policy_model.pack(trajectories, tiny.DEVICE), 1.0).logprobs.cpu()
        theirs = torch.cat([tiny.plain_logprobs(plain, each) for each in trajectories])
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
        direction = torch.randn_like(ours)
        (ours @ direction).backward()
        (theirs @ direction).backward()
        for (key, one), other in zip(model.named_parameters(), plain.parameters(), strict=True):
            if other.grad is not None:
                assert (one.grad - other.grad).norm() <= 2e-3 * other.grad.norm() + 1e-6, key

    check()


def test_a_padded_pass_makes_its_logits_in_chunks(monkeypatch, capsys):
    monkeypatch.setitem(heads.CHUNK_LOGITS, tiny.DEVICE.type, 3 * tiny.VOCABULARY)
    model = tiny.model("jamba", attn_layer_period=2, attn_layer_offset=1, num_experts=1, use_mamba_kernels=False)
    policy_model, samples = PolicyModel(model), tiny.random_trajectories(3)
    choose_pass_across_ranks(policy_model, "policy", 64, ALONE)  # Mamba 1's scan cannot start from a given state
    assert not policy_model.fast_paths.packed and "padded pass" in capsys.readouterr().out
    expected = torch.cat([tiny.plain_logprobs(model, sample) for sample in samples])
    model.lm_head.register_forward_hook(lambda *_: pytest.fail("all the logits were made at once"))
    torch.testing.assert_close(policy_model(policy_model.pack(samples, tiny.DEVICE), 1.0).logprobs.cpu(), expected)


def test_a_head_that_does_more_than_is_known_is_left_to_the_model(capsys):
    model, samples = tiny.model(), tiny.random_trajectories(3)
    model.lm_head.register_forward_hook(lambda _module, _inputs, logits: 2 * logits)
    policy_model = PolicyModel(model)
    choose_pass_across_ranks(policy_model, "policy", 64, ALONE)
    assert policy_model.fast_paths.packed and "all of a pass's logits at once" in capsys.readouterr().out
    expected = torch.cat([tiny.plain_logprobs(model, sample) for sample in samples])
    torch.testing.assert_close(policy_model(policy_model.pack(samples, tiny.DEVICE), 1.0).logprobs.cpu(), expected)
