"""What wandb gets."""

import json

import tiny

from rlhf import load_config
from rlhf.tracking.wandb_log import WandbLog


def history(folder):
    """An offline run's rows by step, read from wandb's own log: blocks of 32 KiB, holding records in parts."""
    from wandb.proto.wandb_internal_pb2 import Record

    rows = {}
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, place, whole = path.read_bytes(), 7, b""
        while place + 7 <= len(data):
            size, part = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
            whole, place = whole + data[place + 7 : place + 7 + size], place + 7 + size
            place += -place % 32768 if -place % 32768 < 7 else 0
            if part in (1, 4):
                record, whole = Record.FromString(whole), b""
                if row := {
                    item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item
                }:
                    rows.setdefault(row["step"], {}).update(row)
                if record.metric.glob_name:
                    assert (record.metric.glob_name, record.metric.step_metric) == ("*", "step")
    return rows


def test_wandb_has_every_metric_on_its_step_across_a_resume(make_trainer, tmp_path):
    settings = (
        "wandb.mode=offline",
        "data.eval=builtin:reviews-eval",
        "eval.every=2",
        "eval.max_tokens=1",
        f"output={tmp_path}/run",
    )
    for steps in (2, 3):
        make_trainer(*settings, f"train.steps={steps}").fit()
    logged = history(tmp_path / "run")
    assert list(logged) == [0, 1, 2, 3] and "eval/reward" in logged[0] and "eval/reward" not in logged[1]
    for row in tiny.read_lines(tmp_path / "run/metrics.jsonl"):
        assert {key: logged[row["step"]][key] for key in row if key != "step"} | {"step": row["step"]} == row
    assert logged[3]["samples._type"] == "table-file"


def test_wandb_keeps_the_steps_that_a_resume_repeats(tmp_path):
    """Its own process drops a row whose step is below the last, as it does online after a resume."""
    log = WandbLog(load_config(None, ["wandb.mode=offline"]), tmp_path, "abc")
    for step, attempt in [(1, 1), (2, 1), (3, 1), (2, 2), (3, 2), (4, 2)]:
        log.log(step, {"attempt": attempt}, "train", ())
    log.finish(failed=False)
    assert {step: row["attempt"] for step, row in history(tmp_path).items()} == {1: 1, 2: 2, 3: 2, 4: 2}


def test_losing_wandb_never_stops_training(make_trainer, monkeypatch, capsys):
    import wandb

    def lost(*_, **__):
        raise BrokenPipeError

    monkeypatch.setattr(wandb.Run, "log", lost)
    assert make_trainer("wandb.mode=offline").fit()["step"] == 2
    assert capsys.readouterr().out.count("wandb failed") == 1


def test_wandb_gets_metrics_config_and_samples_offline_with_no_account(make_trainer, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("WANDB_API_KEY", "WANDB_MODE", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    trainer = make_trainer("wandb.mode=auto", "data.eval=builtin:reviews-eval")
    last = trainer.fit()
    (run,) = trainer.output.glob("wandb/offline-run-*")
    log = next(run.glob("*.wandb")).read_bytes()
    assert all(text.encode() in log for text in ("reward/mean", "eval/reward", "max_logprob_gap"))
    assert repr(last["policy/grad_norm"]).encode() in log
    tables = [json.loads(path.read_text()) for path in run.glob("files/media/table/*.json")]
    assert {tuple(row[:2]) for table in tables for row in table["data"]} == {
        *((0, "eval"), (1, "train"), (2, "eval"), (2, "train"))
    }
