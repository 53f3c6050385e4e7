"""A user's own DeepSpeed settings are applied or refused."""

import functools
import json

import pytest
import torch
import transformers

from rlhf import UserError
from rlhf.config.schema import TrainConfig
from rlhf.learner.zero import check_config, user_config


def test_a_users_deepspeed_config_is_merged_in(make_trainer, tmp_path):
    zero = {"stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": 1234}
    zero |= {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    theirs = {"zero_optimization": zero, "bf16": {"enabled": "auto"}, "train_batch_size": "auto"}
    (tmp_path / "ds.json").write_text(json.dumps(theirs | {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}))
    trainer = make_trainer(f"train.deepspeed={tmp_path}/ds.json", "algo.kl_coef=0.1")
    engine = trainer.run.models.policy.engine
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
        ("sequence_parallel_size=2", "use train.sequence_parallel"),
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


def checked(settings):
    given = user_config(TrainConfig(deepspeed=settings), torch.float32)
    zero = {"stage": 2} | given.get("zero_optimization", {})
    check_config(given | {"train_batch_size": 1, "zero_optimization": zero})


@pytest.mark.parametrize(
    "key",
    [
        *("zero_optimisation.stage", "zero_optimization.offload_optimizer.pin_memroy", "data_types.grad_acum_dtype"),
        *("activation_checkpointing.partition_activation", "flops_profiler.profile_stpe", "aio.queue_dept"),
        *("timers.througput", "timers.throughput.synchronised", "checkpoint.tag_validaton", "comms_logger.verbos"),
        *("checkpoint.parallel_write.pipeline_stag", "bf16.enabeld", "fp16.enabeld", "optimizer.parms", "wandb.tem"),
        *("scheduler.typ", "tensor_parallel.autotp_sise", "pipeline.stagse", "torch_autocast.enabeld", "aio.other"),
    ],
)
def test_a_misspelt_deepspeed_key_is_refused_at_any_depth(key):
    settings = functools.reduce(lambda inner, name: {name: inner}, reversed(key.split(".")), 1)
    with pytest.raises(UserError, match=r"zero_optimisation|" + key.rpartition(".")[2]):
        checked(settings)


def test_deepspeeds_own_keys_pass_and_a_typo_gets_a_hint(make_trainer):
    settings = {
        "_comment": "from another project",
        "steps_per_print": 9,
        "activation_checkpointing": {"partition_activations": False, "number_checkpoints": 2},
        "flops_profiler": {"enabled": False, "profile_step": 3, "output_file": None},
        "fp16": {"enabled": False, "loss_scale_window": 1000, "hysteresis": 2, "initial_scale_power": 16},
        "checkpoint": {"tag_validation": "Warn", "parallel_write": {"pipeline_stage": False}},
        "autotuning": {"enabled": False, "fast": True},
        "torch_autocast": {"enabled": False, "dtype": "bfloat16"},
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": False}},
        "tensorboard": {"enabled": False, "job_name": "a"},
    }
    checked(settings)
    with pytest.raises(UserError, match=r"'data_types\.grad_acum_dtype'.*Did you mean 'grad_accum_dtype'"):
        make_trainer("train.deepspeed.data_types.grad_acum_dtype=fp32")
