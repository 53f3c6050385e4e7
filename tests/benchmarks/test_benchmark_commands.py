"""The speed benchmark's options and kept results, and `make gpu`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from processes import ROOT


@pytest.fixture
def bench(monkeypatch, tmp_path, capsys):
    """Runs it and returns what it said. Each measurement's process is replaced by one step of 1 s, or 3 s for TRL."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.chdir(tmp_path)
    import speed

    def measured(command, **_):
        job = json.loads(command[-1])
        step = dict.fromkeys(
            ("step", "switch", "generate", "train", "floor", "tokens"), 1 if job["side"] == "ours" else 3
        )
        facts = dict.fromkeys(("peak_gb", "cache_bytes", "threads", "dtype", "flops"), 1)
        Path(job["result"]).write_text(json.dumps({"steps": [step] * job["steps"], **facts}))
        return speed.subprocess.CompletedProcess(command, 0)

    def run(words):
        with monkeypatch.context() as patch:
            patch.setattr(speed.subprocess, "run", measured)
            patch.setattr(sys, "argv", ["speed.py", "--workloads=short", *words.split()])
            try:
                speed.main()
            except SystemExit as stop:
                return f"refused: {stop.code} {capsys.readouterr().err}"
        return capsys.readouterr().out

    Path("mine.csv").write_text("Question\nWhy?\n")
    return run


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--workloads short,shrot", "'shrot' is not one of short, long"),
        ("--shipped shrot", "'shrot' is not one of"),
        ("--shape 2x4x8", "as in 4,8,64"),
        ("--shape 2,1,8", "at least 2 samples"),
        ("--shape 2,4,8 --workloads addition", "its recipe's shape"),
        ("--steps 0", "above 0"),
        ("--prompts nope.csv", "does not exist"),
        ("--prompts mine.csv --workloads long", "Set --answer-key, or leave `long` out"),
    ],
)
def test_a_mistake_is_named_and_can_be_corrected(bench, words, cause):
    said = bench(words)
    assert said.startswith("refused") and cause in said
    assert "3.00x (target 2.5x)" in bench("--prompts mine.csv")


def test_kept_measurements_serve_only_the_same_prompts(bench):
    first = bench("--prompts mine.csv --shape 2,4,8")
    assert "mine.csv, 2 questions, 4 samples, 8 tokens" in first and "target" not in first
    assert bench("--prompts mine.csv --shape 2,4,8") == first
    Path("mine.csv").write_text("Question\nHow?\n")
    assert "differ in prompts." in bench("--prompts mine.csv --shape 2,4,8")


def make_gpu(*words, status=0, minutes=8):
    command = ["make", "gpu", f"PYTHON={sys.executable}", *words]
    variables = {name: value for name, value in os.environ.items() if name != "LOCAL_RANK"}  # a ZeRO-3 test sets it
    ran = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=60 * minutes)
    assert (ran.returncode != 0) == bool(status), ran.stdout + ran.stderr
    return ran.stdout + ran.stderr


@pytest.mark.wide
def test_make_gpu_reports_each_failure_and_goes_on(tmp_path):
    assert "'chek' is not one of features, check" in make_gpu("PARTS=chek", status=1)
    assert "cannot make the folder" in make_gpu("ARGS=--output README.md/sub", status=1)
    assert "cannot run this project: No module named" in make_gpu(f"GPU_PYTHON={sys.executable} -S", status=1)
    make_gpu("PARTS=trl-7b check", f"ARGS=--output {tmp_path} --minutes 0.01", status=1)
    report = (tmp_path / "report.md").read_text()
    assert "### trl-7b: FAILED" in report and "Run that part first" in report
    assert "### check: FAILED" in report and "stopped after 0.01 minutes" in report and "0 of 2 parts passed" in report


@pytest.mark.wide
def test_features_gives_a_table_with_the_logs_of_the_jobs_that_failed(tmp_path, monkeypatch):
    assert "--jobs: 'stf' is not one of" in make_gpu("PARTS=features", "ARGS=--jobs=stf", status=1)
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "no such level")
    make_gpu("PARTS=features", f"ARGS=--jobs=sft,grpo-lora --output {tmp_path}", status=1)
    report = (tmp_path / "report.md").read_text()
    assert re.search(r"sft +ok .* 3 steps", report) and re.search(r"grpo-lora +FAILED", report)
    assert "the end of features/grpo-lora/output.log" in report and "features/sft/" not in report


@pytest.mark.wide
def test_make_gpu_rehearsed_whole(tmp_path):
    make_gpu(f"ARGS=--tiny --output {tmp_path}", minutes=60)
    report = (tmp_path / "report.md").read_text()
    assert "13 of 13 parts passed" in report and report.count("as fast as TRL") == 2 and "A rehearsal" in report
