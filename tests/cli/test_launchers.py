"""The launchers and the examples, as users run them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from processes import ROOT, ranks, run


@pytest.mark.wide  # the README's commands run on vLLM under torchrun too
def test_the_launcher_under_torchrun_on_vllm(settings_for, tmp_path):
    settings = settings_for("reward.fn=varied_reward:varied", "rollout.engine=vllm", "data.eval=builtin:reviews-eval")
    printed = run(*ranks(1), "launch/ppo.py", *settings, f"output={tmp_path}/launched")
    assert printed.count("Engine: vllm") == printed.count("Held-out reward") == 1
    assert (tmp_path / "launched/final/model.safetensors").exists()


def test_a_mistake_is_printed_once_under_torchrun(settings_for):
    assert run(*ranks(2), "launch/ppo.py", *settings_for("train.stpes=1"), status=None).count("'train.steps'?") == 1


@pytest.mark.wide
def test_the_reward_function_example(settings_for, tmp_path):
    run("examples/custom_reward.py", *settings_for("data.eval=null", f"output={tmp_path}/example"))
    assert "reward/brevity" in tiny.read_lines(tmp_path / "example/metrics.jsonl")[0]


@pytest.mark.wide
def test_the_own_loop_example(model_folder):
    printed = run("examples/own_loop.py", model_folder())
    assert "Engine: vllm" in printed and printed.count("round ") == 3


@pytest.mark.wide
@pytest.mark.cpu_only("both nodes would take the first GPU")
def test_the_slurm_example_starts_a_job_on_each_node(settings_for, tmp_path):
    """Slurm's two commands are stand-ins. torchrun and the job are real."""
    overrides = {"scontrol": "echo localhost; sleep 0.2; echo other", "srun": 'shift; "$@" & "$@" && wait $!'}
    for name, script in overrides.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "n[1-2]", "SLURM_NNODES": "2", "SLURM_GPUS_PER_NODE": "1", "SLURM_JOB_ID": "7"}
    slurm |= {"PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}", "PET_LOCAL_ADDR": "127.0.0.1"}
    words = settings_for("reward.fn=length", f"output={tmp_path}/run")
    subprocess.run(["bash", ROOT / "examples/slurm.sh", *words], env=os.environ | slurm, check=True, timeout=400)
    assert len(list(tmp_path.glob("run/checkpoint-2/resume/policy.weights.*"))) == 2


def test_holes_in_the_heap_are_given_back():
    program = """
import psutil, torch
from rlhf.utils.launcher import HeapTrimmer, tune_process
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
