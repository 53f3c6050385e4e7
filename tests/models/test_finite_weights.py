"""Weights that are not finite are never used or saved."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from rlhf import UserError
from rlhf.jobs.evaluate import evaluate
from rlhf.jobs.generate import generate


@pytest.fixture
def with_nan(model_folder, tmp_path):
    """In the row of a token that no prompt has, so that no output shows it."""
    folder = shutil.copytree(model_folder(), tmp_path / "nan")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][-1, 0] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    return f"model.path={folder}"


@pytest.mark.parametrize(("job", "engine"), [(generate, "hf"), (generate, "vllm"), (evaluate, "hf")])
def test_a_batch_job_refuses_weights_that_are_not_finite(run_job, with_nan, job, engine):
    with pytest.raises(UserError, match=r"not finite: model\.embed_tokens\.weight"):
        run_job(job, "out.jsonl", with_nan, f"rollout.engine={engine}", "reward.fn=length")


@pytest.mark.parametrize("stage", [0, 3])
def test_training_never_starts_from_or_saves_weights_that_are_not_finite(make_trainer, with_nan, stage):
    with pytest.raises(UserError, match=r"not finite: model\.embed_tokens\.weight"):
        make_trainer(with_nan, f"train.zero_stage={stage}")
    trainer = make_trainer("train.lr=3e38", "train.weight_decay=100", "train.steps=1", f"train.zero_stage={stage}")
    with pytest.raises(UserError, match="left the policy's weights not finite"):
        trainer.fit()
    assert not [*trainer.output.glob("final"), *trainer.output.glob("checkpoint-*")]


@pytest.mark.parametrize("engine", ["hf", "vllm"])
def test_an_overflow_is_not_taken_for_stale_weights(make_trainer, engine):
    with pytest.raises(UserError, match="must fit in float32"):
        make_trainer("train.lr=1e39")
    with pytest.raises(UserError, match="not finite"):
        make_trainer("train.lr=1e30", f"rollout.engine={engine}").fit()
