"""The planner, DeepSpeed's settings, and what the switch and the pass hold."""

import json

import psutil
import pytest
import tiny
import torch
import transformers
from processes import run

from rlhf import UserError, infer_guard, load_config
from rlhf.cli.main import main
from rlhf.cli.plan import plan_for
from rlhf.dist.deepspeed_compat import full_numel
from rlhf.models import weights
from rlhf.plan.estimate import Machine
from rlhf.plan.shapes import workload_of
from rlhf.run import parts
from rlhf.types import OFFLOADABLE


@pytest.fixture(scope="module")
def seven_billion(tmp_path_factory):
    folder = tmp_path_factory.mktemp("7b")
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
    transformers.Qwen2Config(**sizes, num_attention_heads=28, num_key_value_heads=4).save_pretrained(folder)
    return [f"model.path={folder}", "algo.name=grpo", "rollout.max_tokens=1024", "rollout.prompts=128"]


def planned(words, gpus, memory, *more):
    return plan_for(load_config(None, [*words, "data.train=x", *more]), gpus, memory, None)[1]


def test_the_plan_follows_the_hardware(seven_billion):
    roomy, usual, tight = (planned(seven_billion, 8, memory) for memory in (400, 80, 32))
    assert roomy.fits and usual.fits and tight.fits
    assert (roomy.layout.zero_stage, roomy.layout.gradient_checkpointing, roomy.layout.offloaded) == (2, False, ())
    assert usual.phases["train"].device["optimizer"] == pytest.approx(7.616e9 * 12 / 8, rel=1e-3)
    assert (
        tight.layout.gradient_checkpointing
        and tight.layout.offloaded == OFFLOADABLE[: len(tight.layout.offloaded)] != ()
    )
    assert planned(seven_billion, 1, 80).layout.offload_optimizer
    assert not planned(seven_billion, 1, 24).fits and planned(seven_billion, 1, 40, "model.lora.rank=16").fits


def test_vllm_stays_awake_only_where_it_fits_beside_the_pass(seven_billion):
    lora = ("model.lora.rank=16", "rollout.prompts=32", "rollout.max_tokens=512", "data.max_prompt_tokens=200")
    roomy, tight = (planned(seven_billion, 1, memory, *lora) for memory in (85, 48))
    assert roomy.fits and roomy.engine_stays_awake and not roomy.layout.gradient_checkpointing
    assert roomy.phases["train"].device["engine"] == pytest.approx(2 * 7.66e9, rel=0.01)
    assert tight.fits and not tight.engine_stays_awake and "engine" not in tight.phases["train"].device
    assert not planned(seven_billion, 1, 85, *lora, "rollout.offload=true").engine_stays_awake


def test_the_plan_command_says_what_to_change(seven_billion, capsys):
    main(["plan", *seven_billion, "--gpus", "8", "--gpu-memory=80"])
    shown = capsys.readouterr().out
    assert all(word in shown for word in ("7,616M", "train ", "sync ", "generate ", "It fits with: train.zero_stage="))
    main(["plan", *seven_billion, "train.zero_stage=0", "--gpus", "8", "--gpu-memory", "80"])
    assert "This would fit: train.zero_stage=2" in capsys.readouterr().out
    main(["plan", *seven_billion, "--gpu-memory", "16"])
    assert "model.lora.rank=16" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["plan", *seven_billion, "--gpus", "0"])
    assert "--gpus" in capsys.readouterr().err


@pytest.mark.parametrize("lora", ["model.lora.rank=0", "model.lora.rank=4", "model.lora={rank: 2, targets: [q_proj]}"])
@pytest.mark.parametrize("model", ["llama-tied", "qwen3"])
def test_the_planner_counts_the_parameters_that_a_run_has(make_trainer, model, lora):
    trainer = make_trainer(lora, model=model)
    shape = workload_of(trainer.config, torch.float32, 8).policy
    assert shape.parameters == sum(p.numel() for p in trainer.model.parameters())
    assert shape.trained == sum(p.numel() for p in trainer.model.parameters() if p.requires_grad)


def test_a_run_that_will_not_fit_is_warned_and_takes_the_smallest_layout(
    make_trainer, model_folder, monkeypatch, capsys
):
    monkeypatch.setattr(parts, "machine_across_ranks", lambda ranks: Machine("cpu", 1, 1e8, 1e8))
    trainer = make_trainer(
        "train.micro_batch_tokens=500", f"model.path={model_folder(num_hidden_layers=8)}", "rollout.samples=32"
    )
    assert "not expected to fit" in capsys.readouterr().out and trainer.parts.layout.gradient_checkpointing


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


def test_a_sync_holds_one_bucket_and_with_lora_moves_the_adapter_alone(make_trainer, monkeypatch):
    monkeypatch.setattr(weights, "BUCKET_ELEMENTS", 5000)
    for lora in (0, 4):
        settings = ("train.zero_stage=3", f"model.lora.rank={lora}", "train.steps=3", *tiny.RUNTIME_ADAPTER)
        trainer = make_trainer("rollout.engine=vllm", *settings)
        engine, loads, gathered = trainer.parts.predictor.engine, [], []

        def watched(bucket, original=weights.gathered, gathered=gathered):
            bucket = list(bucket)
            gathered.append(sum(map(full_numel, bucket)))
            return original(bucket)

        with monkeypatch.context() as patch:
            patch.setattr(weights, "gathered", watched)
            patch.setattr(
                engine,
                "send_weights",
                lambda w, t=trainer, load=engine.send_weights, n=loads: n.append(t.step) or load(w),
            )
            trainer.fit()
        assert max(gathered) <= 5000 + max(map(full_numel, trainer.model.parameters()))
        assert set(loads) == ({0} if lora else {0, 1, 2})


def test_host_memory_is_flat_over_300_switches(make_trainer):
    trainer, sizes = make_trainer("rollout.engine=vllm", "train.zero_stage=2", "algo.kl_coef=0.1"), []
    trainer.fit()
    for _ in range(320):
        with infer_guard(trainer, offload_model=True) as predictor:
            predictor.predict(["x"], max_tokens=1)
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[20] < 0.03 * min(sizes[20], 1e9)  # what earlier tests left must not widen the margin


def test_holes_in_the_heap_are_given_back():
    program = """
import psutil, torch
from rlhf.launcher import HeapTrimmer, tune_process
tune_process()
trimmer, size = HeapTrimmer(), lambda: psutil.Process().memory_info().rss
for _ in range(3):
    trimmer.after_step()
before = size()
torch.ones(50_000_000)
assert size() > before + 150e6
trimmer.after_step()
assert size() < before + 20e6
"""
    run("-c", program)
