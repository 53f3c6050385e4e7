"""What a step does at its edges: warm-ups, flat groups, no reward at all, and callbacks that edit the weights."""

import math

import pytest
import tiny
import torch

from rlhf import UserError
from rlhf.dist.deepspeed_compat import gathered
from rlhf.objectives import losses
from rlhf.objectives.user_functions import group_advantage


def test_the_policys_warm_up_starts_when_it_does(make_trainer):
    trainer = make_trainer("critic.warmup=2", "train.warmup=2", "train.steps=5", "rollout.max_tokens=2")
    trainer.fit()
    assert [row["policy/lr"] for row in tiny.read_lines(trainer.output / "metrics.jsonl")] == [0, 0, 5e-4, 1e-3, 1e-3]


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


@pytest.mark.parametrize(
    ("value", "steps", "last", "cause"),
    [(lambda: math.nan, 9, 3, "None or NaN"), (lambda: 1 / 0, 9, 3, "keeps failing"), (lambda: None, 1, 1, "None or")],
)
def test_a_run_with_no_reward_stops_and_names_the_cause(make_trainer, capsys, value, steps, last, cause):
    settings = ("algo.name=grpo", f"train.steps={steps}", "reward.on_error=skip", "rollout.max_tokens=2")
    trainer = make_trainer(*settings, reward=lambda completions: [value() for _ in completions])
    with pytest.raises(UserError, match=f"No sample got a reward.*{cause}"):
        trainer.fit()
    assert trainer.step == last and "temperature" not in capsys.readouterr().out
    assert not (trainer.output / "final").exists()


@pytest.mark.parametrize(
    "layout",
    [
        "rollout.engine=vllm train.zero_stage=2",
        "train.zero_stage=3",
        "train.zero_stage=0 model.dtype=bfloat16",
        pytest.param("rollout.engine=vllm model.lora.rank=2", marks=pytest.mark.wide),
    ],
)
def test_weights_that_a_callback_edits_are_sent_and_stay(make_trainer, layout):
    class Editor:
        def on_evaluation(self, trainer, metrics):
            if trainer.step == 1:
                with gathered([weight], write=True):
                    weight.data.fill_(0.25)

    held_out = ("data.eval=builtin:reviews-eval", "eval.every=1", "eval.max_tokens=1")
    trainer = make_trainer(*layout.split(), *held_out, "train.lr=1e-6", callbacks=[Editor()])
    weight = trainer.model.get_submodule(
        next(n for n, _ in trainer.model.named_modules() if n.endswith(".norm"))
    ).weight
    assert trainer.fit()["sync/logprob_gap"] < (0.05 if "bfloat16" in layout else 1e-4)
    with gathered([weight]):
        assert (weight.float() - 0.25).abs().max() < 1e-2
