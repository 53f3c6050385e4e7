"""Every kind of data file, whole and broken."""

import bz2
import csv
import gzip
import json
import lzma

import pyarrow
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from reading import contents, load

from rlhf import UserError

ROWS = [{"prompt": "Café, 1 + 6?", "answer": "007"}, {"prompt": "Twelve hundred?", "answer": "1,200"}]
FILES = {
    "a.jsonl": "\n\n".join(json.dumps(row) for row in ROWS),
    "a.json": json.dumps(ROWS, indent=1),
    "lines.json": "\n".join(json.dumps(row) for row in ROWS),
    "a.csv": 'prompt,answer\n"Café, 1 + 6?",007\nTwelve hundred?,"1,200"\n',
    "saved by a spreadsheet.CSV": "\ufeff;\r\n Question ;ANSWER\r\nCafé, 1 + 6?;007\r\n;\r\nTwelve hundred?;1,200\r\n",
    "titled.csv": (
        'sep=;\nSums, by question\n\nprompt;answer;\nCafé, 1 + 6?;007;\nprompt;answer;\nTwelve hundred?; "1,200"\n'
    ),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "lmflow.json": json.dumps(
        {"type": "text2text", "instances": [{"input": r["prompt"], "answer": r["answer"]} for r in ROWS]}
    ),
    "verl.jsonl": "\n".join(
        json.dumps({"prompt": r["prompt"], "reward_model": {"ground_truth": r["answer"]}}) for r in ROWS
    ),
    "openrlhf.jsonl": "\n".join(
        json.dumps({"input": r["prompt"], "label": r["answer"], "datasource": "toy"}) for r in ROWS
    ),
    "a.tsv": "prompt\tanswer\nCafé, 1 + 6?\t007\nTwelve hundred?\t1,200\n",
}


def as_dicts(rows):
    return [{"prompt": row.content, "answer": row.answer} for row in rows]


@pytest.mark.parametrize("name", FILES)
def test_text_formats_give_the_same_rows(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert as_dicts(load(tmp_path / name)) == ROWS == as_dicts(load(tmp_path))


def test_parquet_a_saved_dataset_and_plain_text(tmp_path):
    Dataset.from_list(ROWS).to_parquet(tmp_path / "a.parquet")
    Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    assert as_dicts(load(tmp_path / "a.parquet", tmp_path / "saved")) == ROWS * 2
    (tmp_path / "a.txt").write_bytes(b"one \r\n\r\ntwo")
    assert [row.content for row in load(tmp_path / "a.txt", needs_answer=False)] == ["one ", "two"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"promt": "x"}', "a.jsonl:1: no prompt column.*Did you mean 'promt'"),
        ("a.jsonl", '{"prompt": "x"}', "no answer column.*data.answer_key"),
        ("a.jsonl", '{"prompt": "x", "question": "y"}', "both fit. Set data.prompt_key"),
        ("a.jsonl", '{"prompt": "x", "answer": 1}\n\n{"prompt": " ", "answer": 1}', "a.jsonl:3: the prompt is empty"),
        ("a.jsonl", '{"prompt": "x", "answer": 1}\n{"prompt": ', "a.jsonl:2: not valid JSON"),
        ("a.jsonl", '{"prompt": [{"from": "human"}], "answer": 1}', "list of {role, content}"),
        ("a.jsonl", "\n", "has no rows"),
        pytest.param("a.jsonl", "[" * 40 + "]" * 40, "nested deeper", id="nested"),
        pytest.param("a.jsonl", "[" * 100_000, "nested deeper", id="very nested"),
        pytest.param("a.txt", "x" * 4_000_001, "over the limit", id="huge"),
        ("a.csv", "prompt,answer\nWhat is 1,200 + 1?,1201", "a.csv:2: the row has 3 cells"),
        ("a.csv", 'prompt,answer\n"open,1\nnext,2', "broken quoting"),
        ("a.csv", "prompt,answer\nCaf\udce9,1", "not UTF-8"),
        ("a.jsonl", '{"prompt": "x", "prompt": "y"}', "'prompt' twice"),
        ("a.csv", 'prompt,answer\n"[{""role"": ""user"", ""content"": ""Hi",1', "saved as text, and is cut off"),
        ("a.csv", 'prompt,answer\n"two\nlines",1\n,2', "a.csv:4: the prompt is empty"),
        pytest.param(
            "a.json", json.dumps([{"prompt": "x" * 4_000_001}]), "a.json:1: the row is over the limit", id="huge row"
        ),
        ("a.parquet", "junk", "Cannot read"),
        ("a.xlsx", "junk", "must end in"),
    ],
)
def test_a_broken_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content.encode(errors="surrogateescape"))
    with pytest.raises(UserError, match=message):
        load(tmp_path / name)


def test_files_with_different_columns_and_types_load_as_plain_values(tmp_path):
    Dataset.from_list([{"prompt": "a", "answer": 7, "tests": [[1, 2], [3]]}]).to_parquet(tmp_path / "1.parquet")
    Dataset.from_list([{"question": "b", "answer": "7"}]).to_parquet(tmp_path / "2.parquet")
    first, second = load(tmp_path)
    assert (first.answer, second.answer, first.columns["tests"]) == (7, "7", [[1, 2], [3]])


CELLS = st.text("ab01,;\t|\"'\n é中", min_size=1).filter(lambda cell: cell.strip() and cell == cell.lstrip(" "))


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.booleans(),
)
def test_whatever_a_spreadsheet_writes_is_read_back(tmp_path_factory, rows, delimiter, encoding, has_title):
    path = tmp_path_factory.getbasetemp() / "données 1.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [["Our sums", ""], []] * has_title + [["Prompt", " answer"], *rows]
        )
    assert [(row.content, row.answer) for row in load(path)] == rows


@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=5), st.booleans())
def test_any_text_survives_json_lines(tmp_path_factory, texts, as_ascii):
    path = tmp_path_factory.getbasetemp() / "any.jsonl"
    path.write_bytes("\r\n".join(json.dumps({"prompt": text}, ensure_ascii=as_ascii) for text in texts).encode())
    assert [row.content for row in load(path, needs_answer=False)] == texts


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
@pytest.mark.parametrize("ending", ["gz", "bz2", "xz", "zst"])
def test_compressed_files(tmp_path, name, ending):
    text = {"a.jsonl": '{"prompt": "é"}', "a.json": '[\n{"prompt": "é"}\n]', "a.csv": "prompt;n\né;1"}[name]
    codecs = {"gz": gzip, "bz2": bz2, "xz": lzma}
    packed = codecs[ending].compress(text.encode()) if ending in codecs else pyarrow.compress(text.encode(), "zstd")
    (path := tmp_path / f"{name}.{ending}").write_bytes(packed)
    assert contents(path) == ["é"]
    path.write_bytes(bytes(packed)[:-9])
    with pytest.raises(UserError, match="Cannot read"):
        contents(path)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
def test_bytes_that_are_not_text_are_named(tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress(b'{"prompt": "x"}'))
    with pytest.raises(UserError, match=f"compressed with gzip. Rename it to '{name}.gz'"):
        contents(tmp_path / name)
    (tmp_path / name).write_bytes('{"prompt": "x"}\n\n{"prompt": "café"}'.encode("cp1252"))
    with pytest.raises(UserError, match=f"{name}:3: this is not UTF-8"):
        contents(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("prompt;answer\na;1.5\nb;1.200\nc;2.400", "t.csv:3: graders take the '.' of 1.200 for a decimal point"),
        ("prompt;answer\na;-1,250", "t.csv:2: graders take the ',' of -1,250 for a thousands separator"),
        ("prompt,answer\na,1\nTotal,1\n,\n", "t.csv:3 looks like a row of totals"),
        ("prompt,answer\nTotal,1.200\na,1", None),
        ("prompt;answer;price\na;0.125;1.200", None),
    ],
)
def test_what_a_spreadsheet_may_have_meant_otherwise_gets_one_warning(tmp_path, capsys, text, warning):
    (tmp_path / "t.csv").write_text(text)
    load(tmp_path / "t.csv")
    assert [warning in line for line in capsys.readouterr().out.splitlines()] == ([True] if warning else [])
