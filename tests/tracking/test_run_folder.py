"""What a run writes in its folder, and what it leaves alone."""

import errno
import fcntl
import json
import math
import os

import pytest
import tiny

from rlhf import Trainer, UserError, load_config


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK], ids=["Lustre", "NFS"])
def test_a_file_system_without_locks_gets_one_warning(make_trainer, monkeypatch, capsys, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "lockf", refuse)
    assert make_trainer().fit()["step"] == 2
    assert capsys.readouterr().out.count("cannot lock files") == 1


PROMISED_METRICS = {
    *("step", "reward/mean", "reward/std", "reward/varied", "kl/ref", "kl/old", "policy/loss", "policy/entropy"),
    *("policy/grad_norm", "policy/lr", "policy/clip_fraction", "value/loss", "value/explained_variance"),
    *("response/tokens_mean", "response/truncated", "sync/logprob_gap", "sync/importance_max"),
    *("sync/importance_capped", "time/step", "time/switch", "time/generate", "time/reward", "time/train"),
    "memory/peak_gb",
}


def test_the_runs_folder(make_trainer, tmp_path, capfd):
    easy = tiny.write_lines(tmp_path / "easy.jsonl", [{"prompt": [{"role": "user", "content": "hi"}]}])
    held_out = (f"data.eval.easy={easy}", "data.eval.hard=builtin:reviews-eval", "eval.every=2", "eval.samples=2")
    trainer = make_trainer("rollout.engine=vllm", "train.steps=3", "algo.kl_coef=0.1", *held_out)
    trainer.fit()
    folder = trainer.output
    rows = tiny.read_lines(folder / "metrics.jsonl")
    assert [(row["step"], "eval/reward" in row) for row in rows] == [(1, False), (2, True), (3, True)]
    for row in rows:
        assert all(math.isfinite(row[key]) for key in PROMISED_METRICS)
        assert row["time/step"] >= sum(row[f"time/{part}"] for part in ("switch", "generate", "reward", "train"))
        samples = tiny.read_lines(folder / f"rollouts/step-{row['step']}.jsonl")
        assert row["reward/mean"] == pytest.approx(sum(sample["reward"] for sample in samples) / 12)
        assert all(sample["finish"] == "eos" or sample["tokens"] == 10 for sample in samples)
        assert set(samples[0]) >= {"row", "prompt", "response", "rewards", "advantage", "finish"}
    assert rows[0]["kl/ref"] == pytest.approx(0, abs=1e-5) != rows[-1]["kl/ref"]
    assert rows[-1]["eval/reward"] == pytest.approx((rows[-1]["eval/easy/reward"] + rows[-1]["eval/hard/reward"]) / 2)
    assert [row["step"] for row in tiny.read_lines(folder / "evals/metrics.jsonl")] == [0, 2, 3]
    assert len(tiny.read_lines(folder / "evals/step-0.jsonl")) == 2 * 65
    assert json.loads((folder / "run.json").read_text())["format"] == 5
    shown = capfd.readouterr()
    assert "Held-out reward" in shown.out and "INFO" not in shown.out + shown.err

    again = Trainer(load_config(folder / "config.yaml", [f"output={tmp_path}/again"]), reward=tiny.varied)
    again.fit()
    again.close()
    assert (again.output / "final/model.safetensors").read_bytes() == (folder / "final/model.safetensors").read_bytes()


def test_a_users_files_are_never_overwritten(make_trainer, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match=r"config\.yaml"):
        make_trainer(f"output={tmp_path}")
    assert (tmp_path / "config.yaml").read_text() == "mine"
