"""Muon and 8-bit AdamW: their libraries' steps, exact resumes, and the planner's figures."""

import json

import bitsandbytes
import pytest
import tiny
import torch
from comparing import assert_same_steps, outcome
from processes import ranks, run
from shortcuts import wide

from rlhf import Learner, OptimizerSettings, Trainer, UserError, load_config
from rlhf.cli.plan import plan_for
from rlhf.config.schema import TrainConfig
from rlhf.train.schedule import Schedule

SETTINGS = OptimizerSettings(lr=0.01, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1, max_grad_norm=0)


def train(learner, seed):
    learner.forward_backward(tiny.random_trajectories(seed), lambda rows, outputs: -outputs.logprobs.sum() / 10)
    gradients = [
        parameter.grad if parameter.grad is None else parameter.grad.clone() for parameter in learner.model.parameters()
    ]
    learner.optim_step(SETTINGS)
    return gradients


@pytest.mark.parametrize("name", ["muon", "adamw_8bit"])
def test_a_step_is_the_librarys_and_its_state_is_the_planners(model_folder, name):
    learner, plain = Learner.from_model(tiny.model(), tiny.tokenizer(), optimizer=name), tiny.model()
    shared, adams = {"lr": 0.01, "weight_decay": 0.1}, {"betas": (0.8, 0.9), "eps": 1e-3}
    optimizers = [bitsandbytes.optim.AdamW8bit(plain.parameters(), **shared, **adams)]
    if name == "muon":
        matrices = [each for key, each in plain.named_parameters() if key.endswith("proj.weight")]
        rest = [each for key, each in plain.named_parameters() if not key.endswith("proj.weight")]
        optimizers = [torch.optim.Muon(matrices, **shared, adjust_lr_fn="match_rms_adamw")]
        optimizers.append(torch.optim.AdamW(rest, **shared, **adams))
    for seed in range(3):
        for parameter, gradient in zip(plain.parameters(), train(learner, seed), strict=True):
            parameter.grad = gradient
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(learner.model.state_dict(), plain.state_dict(), rtol=0, atol=1e-6)

    states = [state.items() for state in learner.torch_optimizer.state.values()]
    held = sum(value.nbytes for state in states for key, value in state if key != "step" and "qmap" not in key)
    config = load_config(None, [f"model.path={model_folder()}", "model.dtype=float32", f"train.optimizer={name}"])
    assert plan_for(config, None, None, None)[1].phases["train"].device["optimizer"] == pytest.approx(held, rel=0.05)


@pytest.mark.parametrize(
    "words",
    [
        "train.optimizer=muon model.dtype=bfloat16",
        "train.optimizer=adamw_8bit train.zero_stage=2",
        wide("train.optimizer=muon model.lora.rank=4"),
        wide("train.optimizer=adamw_8bit"),
        wide("train.optimizer=adamw_8bit train.zero_stage=3 model.dtype=bfloat16"),
    ],
)
def test_a_ppo_run_resumes_on_the_same_bits(make_trainer, words):
    whole = make_trainer(*words.split(), "train.steps=3", "checkpoint.every=2")
    whole.fit()
    resumed = make_trainer(*words.split(), "train.steps=3", f"resume={whole.output}/checkpoint-2")
    resumed.fit()
    assert outcome(resumed.output)[1] == outcome(whole.output)[1]


def test_8_bit_state_moves_to_another_layout(tmp_path):
    first, second = (
        Learner.from_model(tiny.model(), tiny.tokenizer(), optimizer="adamw_8bit", zero_stage=n) for n in (2, 0)
    )
    train(first, 0), first.save(tmp_path / "saved"), second.load(tmp_path / "saved")
    before = first.model.lm_head.weight.detach().clone()
    train(first, 1), train(second, 1)
    moves = [learner.model.lm_head.weight - before for learner in (first, second)]
    assert (moves[0] - moves[1]).norm() < 0.05 * moves[0].norm()


def test_the_planner_gives_muon_whole_matrices(model_folder):
    words = [f"model.path={model_folder()}", "train.optimizer=muon"]
    assert plan_for(load_config(None, words), 8, 80, None)[1].memory.zero_stage == 0
    with pytest.raises(UserError, match="needs whole matrices"):
        plan_for(load_config(None, [*words, "train.zero_stage=2"]), 8, 80, None)


def test_eps_and_the_schedules_floor(make_supervised):
    schedule = Schedule(TrainConfig(steps=6, warmup=2, schedule="linear", min_lr_ratio=0.2), peak_lr=10)
    assert [schedule.lr(update) for update in range(7)] == pytest.approx([5, 10, 10, 8, 6, 4, 2])
    trainer = make_supervised("sft", "train.eps=1000", "train.steps=1")
    trainer.fit()
    assert 0 < (trainer.model.lm_head.weight - tiny.model().lm_head.weight).abs().max() < 1e-6


@pytest.mark.ranks(2)
@pytest.mark.wide
def test_two_ranks_take_one_ranks_steps_with_the_newer_methods(settings_for, model_folder, tmp_path):
    rows = [{"prompt": prompt, "completion": " a", "label": len(prompt) % 2, "hint": "So."} for prompt in tiny.PROMPTS]
    data = f"data.train={tiny.write_lines(tmp_path / 'labelled.jsonl', rows)}"
    common = [f"model.path={model_folder()}", "model.dtype=float32", "wandb.mode=disabled", "train.steps=2", data]
    runs = [
        settings_for("algo.name=grpo", "train.optimizer=muon", "algo.advantage=gdpo", "train.lr=1e-4"),
        settings_for(
            "algo.name=grpo",
            "train.optimizer=adamw_8bit",
            "algo.loss=score_centering",
            "train.zero_stage=3",
            "train.lr=1e-5",
        ),
        settings_for("algo.name=distill", "teacher.hint=hint", data, "train.zero_stage=3"),
        [*common, "algo.name=dpo", "algo.loss=kto", "train.batch_size=3", "train.lr=1e-3", f"output={tmp_path}/kto"],
    ]
    (tmp_path / "runs.json").write_text(json.dumps(runs))
    run(*ranks(2), "tests/method_runs.py", tmp_path / "runs.json")
    for number, words in enumerate(runs):
        config = load_config(None, [*words, f"output={tmp_path}/alone-{number}"])
        with Trainer(config, reward=tiny.varied if config.algo.name == "grpo" else None) as alone:
            last = alone.fit()
        folder = tmp_path / load_config(None, words).output
        if config.algo.name == "dpo":
            theirs = tiny.read_lines(folder / "metrics.jsonl")[-1]
            assert [theirs[key] for key in ("train/loss", "train/kl")] == pytest.approx(
                [last["train/loss"], last["train/kl"]], abs=1e-4
            )
        else:
            assert_same_steps(folder, alone.output)
