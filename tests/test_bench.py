"""The speed benchmark's options and kept results. Its measurements are too slow for here."""

import json
import sys
from pathlib import Path

import pytest


@pytest.fixture
def bench(monkeypatch, tmp_path, capsys):
    """Runs it and returns what it said. Each measurement's process is replaced by one step of 1 s, or 3 s for TRL."""
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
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
    assert "3.00x (target 2x)" in bench("--prompts mine.csv")


def test_kept_measurements_serve_only_the_same_prompts(bench):
    first = bench("--prompts mine.csv --shape 2,4,8")
    assert "mine.csv, 2 questions, 4 samples, 8 tokens" in first and "target" not in first
    assert bench("--prompts mine.csv --shape 2,4,8") == first
    Path("mine.csv").write_text("Question\nHow?\n")
    assert "differ in prompts." in bench("--prompts mine.csv --shape 2,4,8")
