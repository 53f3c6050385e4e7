"""A user's own DeepSpeed settings are applied or refused."""

import json

import pytest
import transformers

from rlhf import UserError


def test_a_users_deepspeed_config_is_merged_in(make_trainer, tmp_path):
    zero = {"stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": 1234}
    zero |= {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    theirs = {"zero_optimization": zero, "bf16": {"enabled": "auto"}, "train_batch_size": "auto"}
    (tmp_path / "ds.json").write_text(json.dumps(theirs | {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}))
    trainer = make_trainer(f"train.deepspeed={tmp_path}/ds.json", "algo.kl_coef=0.1")
    engine = trainer.parts.models.policy.engine
    assert (engine.zero_optimization_stage(), engine.zero_prefetch_bucket_size(), engine.zero_cpu_offload()) == (
        3,
        1234,
        True,
    )
    expected = make_trainer("algo.kl_coef=0.1").fit()["policy/grad_norm"]
    assert trainer.fit()["policy/grad_norm"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train.deepspeed.optimizer.params.lr=0.1", "train.lr"),
        ("train.deepspeed.gradient_accumulation_steps=4", "train.minibatches"),
        ("train.deepspeed.bf16.enabled=true", "model.dtype"),
        ("train.deepspeed.zero_optimization.stage=3 train.zero_stage=2", "train.zero_stage is 2"),
        ("train.deepspeed.zero_optimization.overlap_com=true", "overlap_com"),
        ("train.deepspeed=missing.json", "does not exist"),
    ],
)
def test_a_deepspeed_setting_that_would_be_ignored_is_refused(make_trainer, words, message):
    with pytest.raises(UserError, match=message):
        make_trainer(*words.split())


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("tensor_parallel.autotp_size=2", "autotp_size to 2"),
        ("sequence_parallel_size=2", "data-parallel"),
        ("expert_parallel.enabled=true", "expert_parallel.enabled"),
        ("expert_parallel.autoep_size=2", "autoep_size to 2"),
        ("amp.enabled=true", "amp.enabled"),
        ("zero_optimization=3", "takes a mapping"),
        ("zero_optimization.reduce_bucket_size=big", "reduce_bucket_size"),
        ("activation_checkpointing=3", "train.deepspeed"),
    ],
)
def test_a_deepspeed_key_that_cannot_work_gets_one_line(make_trainer, monkeypatch, word, message):
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", None)
    with pytest.raises(UserError, match=message):
        make_trainer(f"train.deepspeed.{word}")


def test_asking_for_deepspeeds_own_cpu_optimizer_works(make_trainer):
    settings = (
        "train.zero_stage=2",
        "train.offload_optimizer=true",
        "train.deepspeed.zero_force_ds_cpu_optimizer=true",
    )
    assert make_trainer(*settings, "train.steps=1").fit()["policy/grad_norm"] > 0


def test_a_misspelt_deepspeed_key_gets_a_warning(make_trainer, capsys):
    make_trainer("train.deepspeed={zero_optimisation: {stage: 2}, steps_per_print: 9, comms_logger: {enabled: false}}")
    (warning,) = [line for line in capsys.readouterr().out.splitlines() if "will ignore" in line]
    assert "'zero_optimisation'" in warning and "Did you mean 'zero_optimization'?" in warning
