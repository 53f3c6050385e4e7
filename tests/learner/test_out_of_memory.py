"""A pass that runs out of memory is tried again with less, and gives the same gradient."""

import itertools

import pytest
import running_out
import tiny
import torch
from comparing import assert_same_steps
from processes import ranks, run
from running_out import LAYOUTS, PLACES, SETTINGS, fail_in
from shortcuts import wide

from rlhf import Learner, UserError


def likelihood(rows, outputs):
    return -outputs.logprobs.sum()


@pytest.mark.parametrize("options", [LAYOUTS[0], wide(LAYOUTS[1]), *LAYOUTS[2:4], *map(wide, LAYOUTS[4:])], ids=str)
@pytest.mark.parametrize("place", PLACES)
def test_the_update_is_the_same_wherever_memory_runs_out(place, options):
    running_out.check(place, options)


@pytest.mark.wide
@pytest.mark.ranks(2)
def test_no_rank_hangs_when_another_runs_out():
    assert run(*ranks(2), "tests/running_out.py").count("All agree.") == 2


@pytest.mark.parametrize("place", [wide("forward"), "backward"])
def test_a_run_logs_the_same_and_keeps_the_smaller_size_when_it_resumes(make_trainer, capsys, place):
    settings = ("algo.name=ppo", "algo.kl_coef=0.1", "model.dtype=float32", "rollout.prompts=6")
    usual, cramped = make_trainer(*settings), make_trainer(*settings)
    passes = itertools.count()
    # The second failure comes after the loss has added up some metrics.
    fail_in(cramped.model, place, lambda _: torch.is_grad_enabled() == (place == "forward") and next(passes) in (0, 2))
    usual.fit(), cramped.fit()
    assert "ran out of memory. From now on it runs with train.micro_batch_tokens=" in capsys.readouterr().out
    assert_same_steps(cramped.output, usual.output)
    for ours, theirs in zip(*(tiny.read_lines(t.output / "metrics.jsonl") for t in (cramped, usual)), strict=True):
        assert ours["value/loss"] == pytest.approx(theirs["value/loss"], rel=1e-3)

    smaller = cramped.run.models.policy.settings.memory.micro_batch_tokens
    cramped.close()
    resumed = make_trainer(*settings, f"output={cramped.output}", "train.steps=3")
    assert resumed.run.models.policy.settings.memory.micro_batch_tokens == smaller < 200


def test_a_sample_that_does_not_fit_alone_is_recomputed_then_offloaded_then_refused():
    learner, trajectories = Learner.from_model(tiny.model(), tiny.tokenizer()), tiny.random_trajectories(0, (1,))
    hook = fail_in(learner.model, "backward", lambda _: not learner.settings.memory.offload_activations)
    learner.forward_backward(trajectories, likelihood)
    assert learner.settings.memory.gradient_checkpointing and learner.settings.memory.micro_batch_tokens == 4096
    learner.optim_step(SETTINGS)
    hook.remove()
    fail_in(learner.model, "forward", lambda _: True)
    with pytest.raises(UserError, match="ran out of memory on a single sample"):
        learner.forward_backward(trajectories, likelihood)


def test_the_loss_of_earlier_calls_gradient_is_never_silent():
    learner, trajectories = Learner.from_model(tiny.model(), tiny.tokenizer()), tiny.random_trajectories(0)
    learner.forward_backward(trajectories[:1], likelihood)
    gradient = learner.model.lm_head.weight.grad.clone()
    passes = itertools.count()
    hook = fail_in(learner.model, "forward", lambda _: next(passes) == 0)
    learner.forward(trajectories)  # a pass without gradients loses nothing
    assert learner.settings.memory.micro_batch_tokens < 4096
    assert torch.equal(learner.model.lm_head.weight.grad, gradient)
    hook.remove()
    fail_in(learner.model, "backward", lambda _: True)
    with pytest.raises(torch.OutOfMemoryError, match="Make them all again"):
        learner.forward_backward(trajectories, likelihood)
    with pytest.raises(UserError, match="no gradient"):
        learner.optim_step(SETTINGS)
