"""The launchers and examples, as processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

ROOT = Path(__file__).parent.parent
COMMON = ("reward.fn=tiny:varied", "train.micro_batch_tokens=40", "algo.kl_coef=0.1", "data.eval=builtin:reviews-eval")


def run(*command):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    return subprocess.run(
        [sys.executable, *command], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=400
    )


def torchrun(ranks, *command):
    return run(
        "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", *command
    )


@pytest.mark.parametrize(
    ("algorithm", "engine", "ranks", "layout"),
    [
        ("ppo", "vllm", 2, ["train.zero_stage=3", "rollout.tensor_parallel=2", "rollout.offload=true"]),
        ("grpo", "vllm", 2, ["model.lora.rank=4"]),
        ("ppo", "hf", 1, []),
        ("grpo", "hf", 2, ["train.zero_stage=3", "rollout.prompts=1"]),
    ],
)
def test_a_launcher_under_torchrun_takes_the_steps_of_one_process(
    settings_for, make_trainer, tmp_path, algorithm, engine, ranks, layout
):
    settings = (*COMMON, f"rollout.engine={engine}", *layout)
    done = torchrun(ranks, f"launch/{algorithm}.py", *settings_for(*settings, f"output={tmp_path}/launched"))
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(f"Engine: {engine}") == done.stdout.count("Held-out reward") == 1
    assert any((tmp_path / "launched/final").glob("*.safetensors"))
    alone = make_trainer(*settings, f"algo.name={algorithm}", "rollout.tensor_parallel=1", "train.zero_stage=0")
    alone.fit()
    rows = zip(
        *(tiny.read_lines(folder / "metrics.jsonl") for folder in (tmp_path / "launched", alone.output)), strict=True
    )
    for launched, expected in rows:
        assert launched["sync/logprob_gap"] < 1e-4
        for key in ("reward/mean", "policy/grad_norm", "policy/entropy", "response/tokens_mean"):
            assert launched[key] == pytest.approx(expected[key], rel=1e-3), key


def test_a_mistake_is_printed_once_under_torchrun(settings_for):
    done = torchrun(2, "launch/ppo.py", *settings_for("train.stpes=1"))
    assert done.returncode != 0 and (done.stdout + done.stderr).count("Did you mean 'train.steps'?") == 1


def test_collectives_span_the_replica_inside_the_guard_and_the_world_outside(tmp_path):
    (tmp_path / "ranks.py").write_text(
        """
import contextlib, types, tiny, torch, rlhf

def seen():
    rank = torch.distributed.get_rank()
    return rlhf.dist.all_reduce(torch.ones(1)).item(), rlhf.dist.broadcast(torch.tensor([rank])).item() == rank

loop = types.SimpleNamespace(model=tiny.model(), tokenizer=tiny.tokenizer())
with contextlib.suppress(ZeroDivisionError), rlhf.infer_guard(loop, engine="hf"):
    assert seen() == (1, True)
    1 / 0
assert seen() == (2, torch.distributed.get_rank() == 0)
torch.distributed.destroy_process_group()
"""
    )
    done = torchrun(2, str(tmp_path / "ranks.py"))
    assert done.returncode == 0, done.stderr


def test_the_reward_function_example(settings_for, tmp_path):
    done = run("examples/custom_reward.py", *settings_for("data.eval=null", f"output={tmp_path}/example"))
    assert done.returncode == 0, done.stderr
    assert "reward/brevity" in tiny.read_lines(tmp_path / "example/metrics.jsonl")[0]


def test_the_own_loop_example(model_folder):
    done = run("examples/own_loop.py", model_folder())
    assert done.returncode == 0, done.stderr
    assert "Engine: vllm" in done.stdout and done.stdout.count("round ") == 3
