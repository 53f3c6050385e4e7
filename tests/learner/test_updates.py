"""Updates are the same in every layout, and one that is not finite is skipped."""

import math

import pytest
import tiny
import torch
from safetensors.torch import load_file
from shortcuts import ZERO_STAGES

from rlhf import UserError
from rlhf.algorithms import losses
from rlhf.distributed.deepspeed_compat import gathered_model


@pytest.mark.parametrize("lora", [0, 4])
@pytest.mark.parametrize("stage", [0, 3])
def test_gradient_checkpointing_keeps_less_and_changes_nothing(make_trainer, stage, lora):
    def step(recomputes):
        settings = (
            f"train.zero_stage={stage}",
            f"model.lora.rank={lora}",
            f"train.gradient_checkpointing={recomputes}",
        )
        trainer, kept = make_trainer(*settings), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
            return trainer.fit()["policy/grad_norm"], sum(kept)

    (norm, kept), (recomputed_norm, less) = step(False), step(True)
    assert recomputed_norm == pytest.approx(norm, rel=1e-5) and less < kept / 2


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_every_zero_stage_gives_the_same_steps(make_trainer, algorithm):
    results = []
    for stage in range(4):
        settings = (f"algo.name={algorithm}", "train.minibatches=2", "train.micro_batch_tokens=40")
        metrics = make_trainer(*settings, f"train.zero_stage={stage}", model="llama-tied").fit()
        results.append([metrics[key] for key in ("reward/mean", "policy/grad_norm", "policy/entropy")])
    assert results[1:] == [pytest.approx(results[0], rel=1e-3)] * 3


@pytest.mark.parametrize("fault", ["loss", "gradient"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("stage", ZERO_STAGES)
def test_a_non_finite_loss_or_gradient_never_reaches_the_weights(make_trainer, monkeypatch, stage, dtype, fault):
    def spoiled(logprobs, *rest):
        loss, clipped = losses.token_clip(logprobs, *rest)
        if trainer.step != 1:
            return loss, clipped
        return loss + (math.inf if fault == "loss" else (logprobs - logprobs.detach()).sqrt()), clipped

    class KeepsWeights:
        def on_step(self, trainer, metrics):
            with gathered_model(trainer.model):
                weights.append(torch.cat([p.detach().flatten() for p in trainer.model.parameters()]))

    weights = []
    monkeypatch.setitem(losses.POLICY_LOSSES, "clip", spoiled)
    settings = ("algo.name=grpo", "train.steps=3", f"train.zero_stage={stage}", f"model.dtype={dtype}")
    trainer = make_trainer(*settings, callbacks=[KeepsWeights()])
    trainer.fit()
    assert torch.equal(weights[0], weights[1]) and not torch.equal(weights[1], weights[2])
    assert weights[2].isfinite().all()
    assert [row["policy/skipped_updates"] for row in tiny.read_lines(trainer.output / "metrics.jsonl")] == [0, 1, 0]


def test_a_run_that_only_skips_is_stopped(make_trainer):
    trainer = make_trainer("train.steps=9", reward=lambda completions: [1e30 * i for i in range(len(completions))])
    with pytest.raises(UserError, match="not finite in 3 updates"):
        trainer.fit()
    torch.testing.assert_close(trainer.model.state_dict(), tiny.model().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("stage", ZERO_STAGES)
def test_in_bfloat16_an_update_below_the_rounding_arrives_whole_on_average(make_trainer, model_folder, stage):
    def change(*settings):
        trainer = make_trainer("algo.name=grpo", "train.steps=1", f"train.zero_stage={stage}", *settings)
        trainer.fit()
        saved = load_file(trainer.output / "final/model.safetensors")
        return torch.cat(
            [(saved[name].float() - tensor.bfloat16().float()).flatten() for name, tensor in start.items()]
        )

    start = load_file(f"{model_folder()}/model.safetensors")
    assert not change("model.dtype=bfloat16", "train.lr=0").any()
    # Adam's first update moves a weight by the rate, which at 1e-2 is far above the rounding.
    direction, small = (change("model.dtype=bfloat16", f"train.lr={lr}") / lr for lr in (1e-2, 2e-5))
    assert small @ direction / (direction @ direction) == pytest.approx(1, abs=0.1)
