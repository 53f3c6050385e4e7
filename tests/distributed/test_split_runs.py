"""Whole runs under sequence and expert parallelism take the steps of one process, and leave its model."""

import json
from pathlib import Path

import families
import pytest
import supervised
import tiny
import transformers
from processes import ranks, run
from safetensors.torch import load_file

from rlhf import Trainer, load_config

SEQUENCES, EXPERTS = "train.sequence_parallel=2", "train.expert_parallel=2"
COMPARED = ("reward/mean", "policy/grad_norm", "value/grad_norm", "value/loss", "policy/entropy", "kl/ref")
COMPARED += ("kl/teacher", "train/loss", "train/accuracy")
LAYOUT_KEYS = ("train.sequence_parallel", "train.expert_parallel", "train.zero_stage", "rollout.tensor_parallel")


def run_on_ranks(count, runs, tmp_path):
    (tmp_path / "runs.json").write_text(json.dumps(runs))
    printed = run(*ranks(count), "tests/method_runs.py", tmp_path / "runs.json")
    assert "padded pass" not in printed


def run_alone(words, output):
    words = [word for word in words if not word.startswith((*LAYOUT_KEYS, "rollout.dedicated_ranks"))]
    config = load_config(None, [*words, f"output={output}"])
    with Trainer(config, reward=tiny.varied if config.algo.name in ("grpo", "ppo") else None) as trainer:
        trainer.fit()
    return Path(output)


def assert_same_run(folder, expected):
    for ours, theirs in zip(*(tiny.read_lines(each / "metrics.jsonl") for each in (folder, expected)), strict=True):
        assert ours.get("sync/logprob_gap", 0) < 1e-4
        for key in theirs.keys() & COMPARED:
            assert ours[key] == pytest.approx(theirs[key], rel=2e-3, abs=1e-6), (folder, ours["step"], key)
    ours, theirs = (
        {name: weight for path in each.glob("final/*model*.safetensors") for name, weight in load_file(path).items()}
        for each in (folder, expected)
    )
    assert ours.keys() == theirs.keys() != set()
    for name, weight in theirs.items():  # Adam moves a weight by about 1e-3 in a step, even if its gradient is noise
        assert (ours[name] - weight).abs().mean() < 5e-5 or name.endswith("k_proj.bias"), (folder, name)


def assert_all_as_alone(count, runs, tmp_path):
    runs = [[*words, f"output={tmp_path}/split-{number}"] for number, words in enumerate(runs)]
    run_on_ranks(count, runs, tmp_path)
    for number, words in enumerate(runs):
        assert_same_run(tmp_path / f"split-{number}", run_alone(words, tmp_path / f"alone-{number}"))


@pytest.fixture
def rl(settings_for):
    return lambda *words: settings_for("reward.isolate=false", "train.micro_batch_tokens=30", *words)


@pytest.mark.ranks(2)
@pytest.mark.wide
def test_every_method_and_model_splits_its_sequences(rl, model_folder, tmp_path):
    def on_examples(method, *words):
        return supervised.settings(method, model_folder(), tmp_path, "train.steps=2", SEQUENCES, *words)

    scorer = model_folder(seed=2, auto_class=transformers.AutoModelForSequenceClassification, num_labels=1)
    grpo = ("algo.name=grpo", "algo.kl_coef=0.1", SEQUENCES)
    runs = [
        rl("algo.kl_coef=0.1", SEQUENCES, f"critic.path={scorer}", "train.zero_stage=3", "train.minibatches=2"),
        rl("algo.kl_coef=0.1", SEQUENCES, "model.lora.rank=4", "rollout.prompts=1", "train.zero_stage=2"),
        rl(*grpo, "rollout.engine=vllm", "rollout.tensor_parallel=2", "model.lora.rank=4", "train.zero_stage=3"),
        rl(*grpo, "rollout.top_k=20", "algo.replay_mask=true", "rollout.repetition_penalty=1.2"),
        rl(*grpo, "algo.loss=score_centering", "algo.entropy_coef=0.01"),
        rl(*grpo, "env.agent=tests/forking.py:agent", "data.max_prompt_tokens=80", "rollout.max_tokens=30"),
        rl("algo.name=distill", f"teacher.path={model_folder(seed=3)}", SEQUENCES, "train.zero_stage=3"),
        # Not split: the second rank runs only fillers, whose loss reads fewer outputs than the first's.
        rl("algo.name=distill", f"teacher.path={model_folder(seed=3)}", "train.zero_stage=3", "rollout.prompts=1"),
        rl("algo.name=grpo", "algo.entropy_coef=0.01", "train.zero_stage=3", "rollout.prompts=1"),
        on_examples("sft", "train.zero_stage=1"),
        on_examples("dpo", "train.zero_stage=3"),
        on_examples("reward_model", "train.batch_size=1"),
    ]
    assert_all_as_alone(2, runs, tmp_path)


@pytest.mark.ranks(2)
@pytest.mark.wide
def test_split_experts_sync_replay_and_export_under_the_models_own_names(rl, tmp_path):
    folder = families.save("qwen3_moe", tmp_path / "moe")
    grpo = ("algo.name=grpo", "algo.kl_coef=0.1", f"model.path={folder}", EXPERTS)
    runs = [
        rl(*grpo, SEQUENCES, "algo.replay_experts=true", "train.gradient_checkpointing=true"),
        rl(*grpo, "rollout.engine=vllm", "rollout.tensor_parallel=2", "rollout.offload=true"),
        rl(*grpo, "rollout.engine=vllm", "model.lora.rank=4"),
        rl(*grpo, "algo.name=ppo", "train.offload_optimizer=true", "rollout.prompts=1"),
        rl(*grpo, f"model.path={families.save('gpt_oss', tmp_path / 'biased')}"),
        supervised.settings("dpo", folder, tmp_path, "train.steps=2", EXPERTS),
    ]
    assert_all_as_alone(2, runs, tmp_path)


@pytest.mark.ranks(4)
@pytest.mark.wide
def test_a_checkpoint_moves_between_layouts(rl, tmp_path):
    words = rl("algo.name=grpo", f"model.path={families.save('qwen3_moe', tmp_path / 'moe')}")
    moved = tmp_path / "moved"
    run_alone([*words, "train.steps=1"], moved)
    layouts = [(EXPERTS, SEQUENCES), ("train.expert_parallel=4",), (SEQUENCES, "train.zero_stage=2"), (EXPERTS,)]
    runs = [[*words, *layout, f"train.steps={steps}", f"output={moved}"] for steps, layout in enumerate(layouts, 2)]
    run_on_ranks(4, runs, tmp_path)
    run_alone([*words, "train.steps=6"], moved)
    assert_same_run(moved, run_alone([*words, "train.steps=6"], tmp_path / "unbroken"))


@pytest.mark.ranks(3)
@pytest.mark.wide
def test_both_go_with_asynchronous_rollouts(rl, tmp_path):
    """The probe compares the engine with the trainer after each sync, so stale or misplaced experts would show."""
    words = rl("algo.name=grpo", f"model.path={families.save('qwen3_moe', tmp_path / 'moe')}", "rollout.engine=vllm")
    words += [EXPERTS, SEQUENCES, "train.steps=3", "train.lr=1e-2", "rollout.max_staleness=1"]
    run_on_ranks(2, [[*words, f"output={tmp_path}/colocated"]], tmp_path)
    run_on_ranks(3, [[*words, "rollout.dedicated_ranks=1", f"output={tmp_path}/dedicated"]], tmp_path)
    for name in "colocated", "dedicated":
        rows = tiny.read_lines(tmp_path / name / "metrics.jsonl")
        assert len(rows) == 3 and all(row["sync/logprob_gap"] < 1e-4 < row["policy/grad_norm"] for row in rows)
