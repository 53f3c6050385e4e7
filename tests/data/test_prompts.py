"""Folders, compressed files, and the row formats that people have."""

import bz2
import functools
import gzip
import json
import lzma
import os

import pyarrow
import pytest
import tiny
import tokenizers
from datasets import Dataset, DatasetDict
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet
from test_data import load
from transformers import PreTrainedTokenizerFast

from rlhf import UserError
from rlhf.config.schema import DataConfig
from rlhf.data import parallel
from rlhf.data.choices import labelled_choices, right_choice
from rlhf.data.folders import TEST, TRAIN, VALIDATION, chosen_sources
from rlhf.data.prompt_set import build_prompts
from rlhf.data.prompts import encode
from rlhf.data.tokenize import encode_all

USER = {"role": "user", "content": "Weather?"}
TOOLS = [{"type": "function", "function": {"name": "rain", "parameters": {"properties": {"city": {"type": "string"}}}}}]
WITH_TOOLS = "{{ tools | tojson if tools }}{% for m in messages %}{{ m | tojson(sort_keys=True) }}{% endfor %}"


def contents(*sources, **settings):
    return [row.content for row in load(*sources, needs_answer=False, **settings)]


def prompts_of(path, template=tiny.TEMPLATE, limit=1000, **settings):
    rows = load(path, needs_answer=False)
    return build_prompts(rows, tiny.tokenizer(template), DataConfig(**settings), limit, "data.train")


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        text = (name if name.endswith(".txt") else json.dumps({"prompt": name})).encode()
        (folder / name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)


@pytest.mark.parametrize(
    ("train", "held_out", "unread"),
    [
        (["more.jsonl.gz", "train.jsonl"], ["test.jsonl"], ["README.txt", "about.txt", "dataset_info.json"]),
        (["Train_2.jsonl", "latest.jsonl"], ["gsm-DEV.jsonl"], ["test.jsonl", "~$train.csv"]),
        (["data/train-00000-of-00001.jsonl"], ["data/test-00000-of-00001.jsonl"], ["LICENSE.txt"]),
        (["train/a.jsonl", "train/b.jsonl"], ["validation/a.jsonl"], ["images/a.jsonl"]),
        (["train.txt"], ["eval.txt"], ["notes.txt"]),
    ],
)
def test_a_folder_is_read_by_split_and_its_files_are_listed(tmp_path, capsys, train, held_out, unread):
    fill(tmp_path, train + held_out + unread)
    assert contents(tmp_path) == contents(*chosen_sources("data.train", [str(tmp_path)], [TRAIN])) == train
    assert f"reading {', '.join(train)} in" in capsys.readouterr().out
    assert contents(*chosen_sources("data.eval", [str(tmp_path)], [VALIDATION, TEST])) == held_out
    assert set(contents(f"{tmp_path}@all")) >= {*train, *held_out}


def test_a_saved_dictionary_of_splits(tmp_path):
    DatasetDict({name: Dataset.from_list([{"prompt": name}]) for name in ("train", "test")}).save_to_disk(tmp_path)
    assert contents(tmp_path, f"{tmp_path}@test", tmp_path / "test") == ["train", "test", "test"]


@pytest.mark.parametrize(
    ("names", "split", "message"),
    [
        (["test.jsonl", "val.jsonl"], "", "and no train"),
        (["train.jsonl"], "@test", "has no test split"),
        (["train_test.jsonl"], "", "fits the splits test and train"),
        (["README.txt"], "", "has no data files"),
    ],
)
def test_a_folder_with_no_clear_split_is_refused(tmp_path, names, split, message):
    fill(tmp_path, names)
    with pytest.raises(UserError, match=message):
        contents(f"{tmp_path}{split}")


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


def test_tools_reach_the_template_alike_from_every_kind_of_file(tmp_path, capsys):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "rain", "arguments": {"a": 1}}}]}
    other = [{"type": "function", "function": {"name": "sum", "parameters": {"properties": {"n": {"type": "int"}}}}}]
    rows = [
        {"messages": [USER, call, {"role": "tool", "content": "wet"}], "tools": TOOLS},
        {"messages": [USER], "tools": other},
        {"messages": [USER], "tools": None},
    ]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    as_json = {
        "messages": [row["messages"] for row in rows],
        "tools": pyarrow.array([json.dumps(row["tools"]) for row in rows], pyarrow.json_()),
    }
    parquet.write_table(pyarrow.table(as_json), tmp_path / "b.parquet")
    tiny.write_lines(tmp_path / "c.jsonl", rows)
    tiny.write_lines(tmp_path / "d.jsonl", [row | {"tools": json.dumps(row["tools"])} for row in rows])
    template = tiny.tokenizer(WITH_TOOLS).apply_chat_template
    expected = [template(row["messages"], tools=row["tools"], tokenize=False) for row in rows]
    for path in sorted(tmp_path.iterdir()):
        assert [prompt.text for prompt in prompts_of(path, WITH_TOOLS)] == expected, path.name
    assert not capsys.readouterr().out
    prompts_of(tmp_path / "c.jsonl")
    assert "c.jsonl:1: the chat template ignores the row's tools" in capsys.readouterr().out


ARC = {"text": ["ice", "steam"], "label": ["A", "B"]}
SHAREGPT = [{"from": "human", "value": "Weather?"}, {"from": "gpt", "value": "Wet."}]
SORRY = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Pick a lock\n\nAssistant:"


@pytest.mark.parametrize(
    ("row", "settings", "content", "answer"),
    [
        ({"instruction": "Add.", "input": "1 2", "output": "3"}, {}, "Add.\n\n1 2", None),
        ({"Instruction": "Add.", "Input": "1 2"}, {"prompt_key": "instruction"}, "Add.\n\n1 2", None),
        ({"instruction": "Sing.", "input": "", "output": "La"}, {"answer_key": "output"}, "Sing.", "La"),
        ({"instruction": "Weather?", "input": "", "system": "S"}, {}, [{"role": "system", "content": "S"}, USER], None),
        ({"conversations": SHAREGPT}, {}, [USER], "Wet."),
        ({"conversations": SHAREGPT[:1], "answer": "4"}, {}, [USER], "4"),
        ({"question": "Hot?", "choices": ARC, "answerKey": "B"}, {}, "Hot?\nA. ice\nB. steam", "B"),
        ({"question": "Hot?", "choices": ARC["text"], "answer": "steam"}, {}, "Hot?", "steam"),
        ({"chosen": f"{SORRY} I am sorry, but no", "rejected": f"{SORRY} I am sorry, but yes"}, {}, SORRY, None),
        (
            {"chosen": "Human: a Assistant: so b", "rejected": "Human: a Assistant: so c"},
            {},
            "Human: a Assistant:",
            None,
        ),
        ({"prompt": [{"role": "user", "content": [{"type": "text", "text": "Weather?"}]}]}, {}, [USER], None),
    ],
)
def test_common_formats_are_read_whole(tmp_path, row, settings, content, answer):
    (read,) = load(tiny.write_lines(tmp_path / "a.jsonl", [row]), needs_answer=False, **settings)
    assert (read.content, read.answer) == (content, answer)


@pytest.mark.parametrize(
    ("choices", "answer"),
    [
        (ARC, "B"),
        (ARC | {"label": ["1", "2"]}, "2"),
        ({"A": "ice", "B": "steam", "C": None}, "(b)"),
        ([{"label": "A", "text": "ice"}, {"label": "B", "text": "steam"}], "B"),
        *((["ice", "steam"], answer) for answer in ("B", 1, 1.0, "1", "steam")),
        (["B", "A"], "A"),
    ],
)
def test_the_right_choice_is_found(choices, answer):
    assert right_choice(choices, labelled_choices(choices), answer) == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}]}, "type 'image'"),
        ({"prompt": [{"role": "user", "content": [{"image_url": {"url": "a.png"}}]}]}, "type 'image_url'"),
        ({"prompt": "<image> What is it?", "images": ["a.png"]}, "refers to <image>"),
        ({"prompt": "cut \ud83d"}, "lone surrogate"),
        ({"prompt": [{"role": "user", "content": "cut \ud83d"}]}, "lone surrogate"),
        ({"prompt": [USER], "tools": '[{"name": '}, "tools column is not valid JSON"),
        ({"conversations": [{"from": "narrator", "value": "?"}]}, "narrator"),
    ],
)
def test_what_cannot_reach_the_model_is_refused_with_its_row(tmp_path, row, message):
    with pytest.raises(UserError, match=f"a.jsonl:2: .*{message}"):
        prompts_of(tiny.write_lines(tmp_path / "a.jsonl", [{"prompt": [USER]}, row]))


def test_a_huge_row_is_never_tokenized_whole(tmp_path, monkeypatch):
    path = tiny.write_lines(tmp_path / "a.jsonl", [{"prompt": "short"}, {"prompt": "x y " * 975_000 + "end"}])
    kind, lengths = type(tiny.tokenizer()), []

    def watched(self, text, *arguments, usual=kind._encode_plus, **options):
        lengths.extend(map(len, [text] if isinstance(text, str) else text))
        return usual(self, text, *arguments, **options)

    monkeypatch.setattr(kind, "_encode_plus", watched)
    assert [prompt.text for prompt in prompts_of(path, limit=8)] == ["short"]
    assert prompts_of(path, limit=8, overlong="truncate")[1].text == "<s>x y end"
    assert 0 < max(lengths) < 5000


@given(st.lists(st.tuples(st.text("ab é<s>/", min_size=1).filter(str.strip), st.booleans()), min_size=1, max_size=6))
def test_prompts_read_in_batches_equal_those_read_one_by_one(tmp_path_factory, texts):
    given = [[{"role": "user", "content": text}] if is_chat else text for text, is_chat in texts]
    path = tiny.write_lines(tmp_path_factory.getbasetemp() / "b.jsonl", [{"prompt": content} for content in given])
    tokenizer = tiny.tokenizer()
    assert [(p.text, p.ids) for p in prompts_of(path)] == [encode(tokenizer, content, "") for content in given]


PIECES = st.lists(
    st.sampled_from(["<t>", "<t>x", "<strips>", "<word>", "<t", ">", " ", "\n", "a", "b", "ab"]), max_size=6
)


@functools.cache
def trained_tokenizer(kind):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = {
        "bytes": tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True),
        "spaces": tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
    }[kind]
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<unk>"], show_progress=False)
    backend.train_from_iterator(["ab a b\n <t> abab  x"], trainer)
    flags = {"<t>": {}, "<t>x": {}, "<strips>": {"lstrip": True, "rstrip": True}, "<word>": {"single_word": True}}
    backend.add_special_tokens([tokenizers.AddedToken(text, normalized=False, **more) for text, more in flags.items()])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@settings(max_examples=400)
@given(st.sampled_from(["bytes", "spaces"]), PIECES, st.lists(PIECES, min_size=2, max_size=4))
def test_a_shared_prefix_that_is_tokenized_once_gives_the_same_ids(kind, prefix, endings):
    tokenizer, texts = trained_tokenizer(kind), ["".join(prefix + ending) for ending in endings]
    assert encode_all(tokenizer, texts) == [tokenizer.encode(text, add_special_tokens=False) for text in texts]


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


def test_a_tokenizer_saved_with_truncation_and_padding_changes_no_prompt(tmp_path):
    rows, tokenizer = load(fill_with(tmp_path, ["a", "a much longer prompt"]), needs_answer=False), tiny.tokenizer()
    expected = [encode(tokenizer, row.content, "")[1] for row in rows]
    tokenizer.backend_tokenizer.enable_truncation(3)
    tokenizer.backend_tokenizer.enable_padding()
    assert [prompt.ids for prompt in build_prompts(rows, tokenizer, DataConfig(), 99, "data.train")] == expected


def fill_with(folder, prompts):
    return tiny.write_lines(folder / "many.jsonl", [{"prompt": prompt, "answer": "1"} for prompt in prompts])


@pytest.fixture
def forks_early(monkeypatch):
    monkeypatch.setattr(parallel, "BATCHES_BEFORE_FORKING", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})


def test_worker_processes_make_the_same_prompts(tmp_path, request):
    texts = [f"{n} " * (n % 9 + 1) for n in range(3000)]
    path = fill_with(tmp_path, [[USER | {"content": text}] if n % 7 == 6 else text for n, text in enumerate(texts)])
    alone = prompts_of(path, limit=40)
    request.getfixturevalue("forks_early")
    shared = prompts_of(path, limit=40)
    assert 1000 < len(shared) < 3000
    assert list(shared) == list(alone)
    assert vars(shared) | {"_buffer": None} == vars(alone) | {"_buffer": None}
    assert {pid for _, pid in parallel.with_results(lambda _: os.getpid(), range(4))} > {os.getpid()}


def test_a_worker_process_names_the_first_bad_row(tmp_path, forks_early):
    with pytest.raises(UserError, match=r"many.jsonl:601: the prompt holds .*surrogate"):
        prompts_of(fill_with(tmp_path, ["fine"] * 600 + ["\ud83d"] * 900))


def test_a_worker_process_that_is_killed_is_reported(forks_early):
    with pytest.raises(UserError, match="was killed"):
        list(parallel.with_results(lambda number: number and os._exit(1), range(4)))


@pytest.mark.parametrize("more", ["reward.fn=gsm8k", "seed=0", "env.path=rlhf:ToolEnvironment"])
def test_the_last_rows_gold_answer_is_checked(make_trainer, tmp_path, forks_early, more):
    rows = [{"prompt": "2+2", "answer": answer, "data_source": "gsm8k"} for answer in ["4"] * 600 + ["#DIV/0!"]]
    with pytest.raises(UserError, match=r"d.jsonl:601: .*spreadsheet's error"):
        make_trainer(f"data.train={tiny.write_lines(tmp_path / 'd.jsonl', rows)}", more, reward=None)


def test_one_folder_serves_for_training_and_evaluation(make_trainer, tmp_path, capsys):
    (tmp_path / "d").mkdir()
    fill(tmp_path / "d", ["train.jsonl", "test.jsonl"])
    inputs = make_trainer(f"data.train={tmp_path}/d", f"data.eval={tmp_path}/d").parts.task
    assert ([p.text for p in inputs.train], [p.text for p in inputs.held_out[""]]) == (["train.jsonl"], ["test.jsonl"])
    assert "leaving out test.jsonl" in capsys.readouterr().out
