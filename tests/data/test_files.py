import csv
import json

import pytest
import tiny
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from rlhf import UserError
from rlhf.config.schema import DataConfig
from rlhf.data.builtin import builtin_rows
from rlhf.data.columns import load_rows
from rlhf.data.prompt_set import build_prompts
from rlhf.data.prompts import encode, prompts_for_step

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


def load(*paths, needs_answer=True, **settings):
    config = DataConfig(train=[str(path) for path in paths], **settings)
    return load_rows(config.train, config, needs_answer)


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
        ("a.csv", 'prompt,answer\n"[{""role"": ""user""}]",1', "saved as text"),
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


def test_there_is_one_bos_and_a_prefill_is_continued():
    tokenizer, chat = tiny.tokenizer(), [{"role": "user", "content": "hi"}]
    for content, text in [
        ("hi", "<s>hi"),
        ("<s>hi", "<s>hi"),
        (chat, "<s>[user]hi</s>[assistant]"),
        ([*chat, {"role": "assistant", "content": "<think>"}], "<s>[user]hi</s>[assistant]<think>"),
    ]:
        assert tokenizer.decode(encode(tokenizer, content, "row")[1]) == text


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, r"no template\. Set data\.chat_template"),
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{{ messages[-1].content }}", "drops the 'system' message"),
    ],
)
def test_a_template_that_cannot_take_the_prompt_is_named(template, message):
    with pytest.raises(UserError, match=message):
        encode(
            tiny.tokenizer(template), [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "hi"}], ""
        )


def test_overlong_prompts(tmp_path, capsys):
    rows = load(tiny.write_lines(tmp_path / "a.jsonl", [{"prompt": "12"}, {"prompt": "123456"}]), needs_answer=False)

    def texts(overlong):
        return [p.text for p in build_prompts(rows, tiny.tokenizer(), DataConfig(train="x", overlong=overlong), 4, "d")]

    assert texts("drop") == ["12"] and "dropped 1 of 2" in capsys.readouterr().out
    assert texts("truncate") == ["12", "<s>456"]
    with pytest.raises(UserError, match=r"a\.jsonl:2: the prompt has 7 tokens"):
        texts("error")


@given(st.integers(1, 9), st.integers(1, 12), st.integers(0, 99))
def test_every_prompt_is_taken_once_in_each_pass(size, count, seed):
    taken = [p for step in range(1, size + 1) for p in prompts_for_step(range(size), step, count, seed)]
    assert all(sorted(taken[start : start + size]) == list(range(size)) for start in range(0, len(taken), size))


def test_the_built_in_sums_are_right_and_held_out():
    def terms(row):
        return tuple(sorted(map(int, row["prompt"][0]["content"].removeprefix("What is ").rstrip("?").split("+"))))

    train, held_out = builtin_rows("builtin:addition"), builtin_rows("builtin:addition-eval")
    assert all(str(sum(terms(row))) == row["answer"] for row in train + held_out)
    assert len(held_out) == 200 and not set(map(terms, train)) & set(map(terms, held_out))


def test_a_template_may_rewrite_a_message():
    tokenizer = tiny.tokenizer("{% for m in messages %}{{ m.content | upper }}{% endfor %}")
    assert encode(tokenizer, [{"role": "user", "content": "hi"}], "")[0] == "HI"


def test_files_with_different_columns_and_types_load_as_plain_values(tmp_path):
    Dataset.from_list([{"prompt": "a", "answer": 7, "tests": [[1, 2], [3]]}]).to_parquet(tmp_path / "1.parquet")
    Dataset.from_list([{"question": "b", "answer": "7"}]).to_parquet(tmp_path / "2.parquet")
    first, second = load(tmp_path)
    assert (first.answer, second.answer, first.columns["tests"]) == (7, "7", [[1, 2], [3]])


def test_a_preference_row_may_have_its_prompt_inside(tmp_path):
    user = {"role": "user", "content": "Sky?"}
    replies = [{"role": "assistant", "content": c} for c in ("blue", "black")]
    rows = [
        {"chosen": "The sky is blue.", "rejected": "The sky is black."},
        {"chosen": [user, replies[0]], "rejected": [user, replies[1]]},
    ]
    assert [row.content for row in load(tiny.write_lines(tmp_path / "a.jsonl", rows), needs_answer=False)] == [
        "The sky is",
        [user],
    ]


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
