"""What the batch jobs write: whole, typed as it came, and never on top of an edit."""

import datetime
import decimal
import math
from pathlib import Path

import pyarrow
import pytest
import tiny
from job_rows import ANSWERED, ROWS
from pyarrow import parquet

from rlhf import UserError, load_config
from rlhf.jobs import score as score_job
from rlhf.jobs.evaluate import evaluate
from rlhf.jobs.generate import generate
from rlhf.jobs.score import score

LENGTH = "reward.fn=length"
TYPED = pyarrow.table(
    {
        "prompt": ["a", "b", "c"],
        "blob": [b"\xff\x00", None, b""],
        "at": pyarrow.array([1_700_000_000_000_000_001, 2, None], pyarrow.timestamp("ns", "UTC")),
        "price": [decimal.Decimal("1.50"), None, decimal.Decimal("0.01")],
        "small": pyarrow.array([1, 2, 3], pyarrow.int8()),
        "nested": [{"day": datetime.date(2020, 1, 2)}, None, {"day": None}],
        "map": pyarrow.array([[("k", 1)], [], None], pyarrow.map_(pyarrow.string(), pyarrow.int32())),
        "ratio": [math.inf, 0.5, None],
    }
)


def test_columns_come_back_as_they_went_in(job_settings, tmp_path, capfd):
    parquet.write_table(TYPED, tmp_path / "typed.parquet")
    given = parquet.read_table(tmp_path / "typed.parquet")
    generate(load_config(None, job_settings("a.parquet", f"data.input={tmp_path}/typed.parquet")))
    assert parquet.read_table(tmp_path / "a.parquet").select(given.column_names).equals(given)
    parquet.write_table(given.append_column("responses", [[["x"], [], ["y", "zz"]]]), tmp_path / "answered.parquet")
    score(
        load_config(
            None, job_settings("b.parquet", f"data.input={tmp_path}/answered.parquet", LENGTH, "score.write=best")
        )
    )
    assert parquet.read_table(tmp_path / "b.parquet").select(given.column_names).equals(given.take([0, 2]))
    assert "written as text" not in capfd.readouterr().out
    generate(load_config(None, job_settings("c.jsonl", f"data.input={tmp_path}/typed.parquet")))
    row = tiny.read_lines(tmp_path / "c.jsonl")[0]
    assert (row["blob"], row["price"], row["nested"], row["map"]) == ("/wA=", "1.50", {"day": "2020-01-02"}, {"k": 1})
    assert "bytes in base64" in capfd.readouterr().out


EDITS = {
    "a line removed": lambda lines: lines[:1] + lines[2:],
    "two lines swapped": lambda lines: [lines[1], lines[0], *lines[2:]],
    "a value changed": lambda lines: [*lines[:-1], lines[-1].replace(b"Last", b"Lost")],
    "a line added": lambda lines: [*lines, b'{"note": "mine"}'],
    "another file": lambda _: [b'{"mine": 1}\n', b'{"mine": 2}'],
    "another file of one line": lambda _: [b'{"mine": 1}'],
}


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_output_is_refused_and_untouched(run_job, tmp_path, edit, has_checksums):
    run_job(score, "out.jsonl", LENGTH, rows=ANSWERED)
    path = tmp_path / "out.jsonl"
    path.write_bytes(content := b"".join(EDITS[edit](path.read_bytes().splitlines(keepends=True))))
    if not has_checksums:
        (tmp_path / ".out.jsonl.crc").unlink()
    with pytest.raises(UserError, match=r"is not as this job left it: line \d"):
        run_job(score, "out.jsonl", LENGTH, rows=ANSWERED)
    assert path.read_bytes() == content


@pytest.mark.parametrize("lost", [1, 5, 70])
def test_an_output_that_a_kill_cut_short_is_finished(run_job, tmp_path, lost):
    run_job(score, "out.jsonl", LENGTH, rows=ANSWERED)
    whole = (tmp_path / "out.jsonl").read_bytes()
    (tmp_path / "out.jsonl").write_bytes(whole[:-lost])
    for _ in range(2):
        run_job(score, "out.jsonl", LENGTH, rows=ANSWERED)
        assert (tmp_path / "out.jsonl").read_bytes() == whole


def test_a_finished_parquet_file_and_an_evaluation_are_checked_too(run_job, tmp_path):
    run_job(score, "out.parquet", LENGTH, rows=ANSWERED)
    parquet.write_table(TYPED, tmp_path / "out.parquet")
    with pytest.raises(UserError, match="not the file that the job wrote"):
        run_job(score, "out.parquet", LENGTH, rows=ANSWERED)
    run_job(evaluate, "e", "task.kind=choice")
    details = next(path for path in (tmp_path / "e").glob("*.jsonl") if path.name != "results.jsonl")
    details.write_bytes(details.read_bytes().partition(b"\n")[2])
    with pytest.raises(UserError, match="line 1 is not"):
        run_job(evaluate, "e", "task.kind=choice")


@pytest.mark.parametrize("rows", [ANSWERED[:3], ANSWERED[::-1]], ids=["shorter", "reordered"])
def test_an_input_that_changes_while_the_job_runs_stops_it(run_job, tmp_path, monkeypatch, rows):
    def then_changed(*arguments, usual=score_job.scan_input_across_ranks):
        found = usual(*arguments)
        tiny.write_lines(tmp_path / "in-out.jsonl", rows)
        return found

    with monkeypatch.context() as patch, pytest.raises(UserError, match="changed while the job ran"):
        patch.setattr(score_job, "scan_input_across_ranks", then_changed)
        run_job(score, "out.jsonl", LENGTH, rows=ANSWERED)
    assert [row["prompt"] for row in run_job(score, "out.jsonl", LENGTH, rows=ANSWERED)] == [
        r["prompt"] for r in ANSWERED
    ]


def test_another_tokenizer_is_another_job(run_job, tmp_path):
    tiny.tokenizer(merges=[("m", "i")]).save_pretrained(tmp_path / "other")
    run_job(score, "out.jsonl", LENGTH, rows=ANSWERED)
    with pytest.raises(UserError, match="the tokenizer was"):
        run_job(score, "out.jsonl", LENGTH, f"model.tokenizer={tmp_path}/other", rows=ANSWERED)


def test_a_column_that_the_job_writes_too_is_kept(run_job, capfd):
    (row,) = run_job(score, "out.jsonl", LENGTH, rows=[{"prompt": "p", "responses": ["ab c"], "scores": [9]}])
    assert (row["scores"], row["previous_scores"]) == ([-3], [9])
    assert "'scores' already. It is kept as 'previous_scores'" in capfd.readouterr().out


def test_each_response_says_why_it_ended(run_job, tmp_path, capfd):
    rows = run_job(generate, "out.jsonl", "rollout.max_tokens=2", "rollout.temperature=1", "rollout.samples=20")
    ends = [end for row in rows for end in row["finish"]]
    assert set(ends) == {"eos", "length"}
    assert f"{ends.count('length')} of 100 responses were cut off" in capfd.readouterr().out
    (result,) = run_job(evaluate, "e", "rollout.max_tokens=2", "rollout.temperature=1", "rollout.samples=20", LENGTH)
    assert (result["cut_off"], result["responses"]) == (ends.count("length"), 100)
    assert "responses were cut off" in capfd.readouterr().out
    run_job(score, "scored.jsonl", LENGTH, rows=rows)
    assert f"{ends.count('length')} of the responses had been cut off" in capfd.readouterr().out


def test_arc_rows_are_evaluated_as_plain_choices_are(run_job):
    arc = [
        {"question": row["prompt"], "choices": {"text": row["choices"], "label": [*"ABC"]}, "answerKey": "ABC"[n % 3]}
        for n, row in enumerate(ROWS)
    ]
    plain, labelled = (
        run_job(evaluate, "a", "task.kind=choice")[0],
        run_job(evaluate, "b", "task.kind=choice", rows=arc)[0],
    )
    assert labelled["loss_over_choices"] == plain["loss_over_choices"]


@pytest.mark.parametrize("name", ["format-2-reread", "format-3"])
def test_a_batch_job_of_an_earlier_release_goes_on(in_copy_of, name):
    in_copy_of(name)
    words = ["data.input=answers.jsonl", "reward.fn=keyed.py", "reward.kwargs={api_key: another-key, scale: 2}"]
    assert len(tiny.read_lines(Path("scored.jsonl"))) == 2
    score(load_config(None, [*words, "output=scored.jsonl", "reward.isolate=false"]))
    assert [row["scores"] for row in tiny.read_lines(Path("scored.jsonl"))] == [[2], [4], [6]]
