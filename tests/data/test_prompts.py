"""From rows to token ids: templates, tools, length limits and worker processes."""

import functools
import json
import os

import pyarrow
import pytest
import tiny
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet
from reading import USER, load, prompts_of
from transformers import PreTrainedTokenizerFast

from rlhf import UserError
from rlhf.config.schema import DataConfig
from rlhf.data import parallel
from rlhf.data.order import indices_for_step
from rlhf.data.prompt_set import build_prompts
from rlhf.data.prompts import encode
from rlhf.data.tokenize import encode_all

TOOLS = [{"type": "function", "function": {"name": "rain", "parameters": {"properties": {"city": {"type": "string"}}}}}]
WITH_TOOLS = "{{ tools | tojson if tools }}{% for m in messages %}{{ m | tojson(sort_keys=True) }}{% endfor %}"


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
    prompts_of(tiny.write_lines(tmp_path / "c.jsonl", rows[1:]))
    assert "c.jsonl:1: the chat template ignores the row's tools" in capsys.readouterr().out


def test_a_huge_row_is_never_tokenized_whole(tmp_path):
    class Measures:
        def normalize(self, text):
            lengths.append(len(text.original))

    def texts(overlong):
        return [
            prompt.text for prompt in build_prompts(rows, tokenizer, DataConfig(overlong=overlong), 8, "data.train")
        ]

    path = tiny.write_lines(tmp_path / "a.jsonl", [{"prompt": "short"}, {"prompt": "x y " * 975_000 + "end"}])
    rows, tokenizer, lengths = load(path, needs_answer=False), tiny.tokenizer(), []
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Normalizer.custom(Measures())
    assert texts("drop") == ["short"]
    assert texts("truncate") == ["short", "<s>x y end"]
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
    for name in ("identity", "longest", "highest_token", "text_hashes", "shapes", "examples"):
        assert getattr(shared, name) == getattr(alone, name), name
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
    taken = [p for step in range(1, size + 1) for p in indices_for_step(size, step, count, seed)]
    assert all(sorted(taken[start : start + size]) == list(range(size)) for start in range(0, len(taken), size))


def test_a_template_may_rewrite_a_message():
    tokenizer = tiny.tokenizer("{% for m in messages %}{{ m.content | upper }}{% endfor %}")
    assert encode(tokenizer, [{"role": "user", "content": "hi"}], "")[0] == "HI"


def test_a_template_that_is_not_jinja_is_blamed_and_not_the_row(make_trainer, tmp_path):
    (tmp_path / "bad.jinja").write_text("{% for m in messages %}\n{{m.content}\n{% endfor %}")
    with pytest.raises(UserError, match=r"^The chat template is not valid Jinja, in its line 2"):
        make_trainer("data.chat=true", f"data.chat_template={tmp_path}/bad.jinja")
