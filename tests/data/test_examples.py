"""Which tokens of an example are trained, for each kind of row and template."""

import json
import re
from collections import Counter
from pathlib import Path

import families
import pictures
import pytest
import tiny
import trl
from hypothesis import given
from hypothesis import strategies as st

from rlhf import UserError
from rlhf.data.order import mixed_indices

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
PUBLISHED = [
    pytest.param(path.stem, marks=() if path.stem in ("gptoss", "smolvlm", "qwen3") else pytest.mark.wide)
    for path in sorted(TEMPLATES.glob("*.jinja"))
    if "training" not in path.stem
]
CHAT = [
    {"role": "user", "content": "Q1"},
    {"role": "assistant", "content": "A1"},
    {"role": "user", "content": "Q2"},
    {"role": "assistant", "content": "A2"},
]
SHAREGPT = [{"from": "human" if each["role"] == "user" else "gpt", "value": each["content"]} for each in CHAT]
TRAINED_CHAT = "<s>[user]Q1</s>[assistant]«A1</s>»[user]Q2</s>[assistant]«A2</s>»"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "All of it"}, "<s>«All of it</s>»"),
        ({"Text": "Ends itself</s>"}, "<s>«Ends itself</s>»"),
        ({"prompt": "2+2=", "completion": "4"}, "<s>2+2=«4</s>»"),
        ({"prompt": "xa", "completion": "by"}, "<s>x«aby</s>»"),  # a and b make one token
        ({"Question": "Sum?", "Answer": 4}, "<s>Sum?« 4</s>»"),
        ({"instruction": "Add.", "input": "2, 2", "output": "4", "text": "unused"}, "<s>Add.\n\n2, 2« 4</s>»"),
        (
            {"instruction": "Q2", "input": "", "output": "A2", "history": [["Q1", "A1"]]},
            TRAINED_CHAT.replace("«A1</s>»", "A1</s>"),
        ),
        ({"instruction": "Add.", "context": "2, 2", "response": "4"}, "<s>Add.\n\n2, 2« 4</s>»"),
        ({"messages": CHAT}, TRAINED_CHAT),
        ({"messages": CHAT, "answer": "unused"}, TRAINED_CHAT),
        ({"messages": CHAT[:3], "response": "A2"}, TRAINED_CHAT.replace("«A1</s>»", "A1</s>")),
        (
            {"messages": [a | {"role": b} for a, b in zip(CHAT, ["User", "Assistant", "human", "model"], strict=True)]},
            TRAINED_CHAT,
        ),
        ({"prompt": "Q1", "messages": [*CHAT, {"role": "user", "content": "Bye"}]}, TRAINED_CHAT),
        ({"conversations": SHAREGPT}, TRAINED_CHAT),
        ({"system": "S", "conversations": SHAREGPT}, TRAINED_CHAT.replace("<s>", "<s>[system]S</s>")),
        ({"prompt": CHAT[:3], "completion": CHAT[3:]}, TRAINED_CHAT.replace("«A1</s>»", "A1</s>")),
        ({"prompt": CHAT[:2], "completion": "!"}, "<s>[user]Q1</s>[assistant]A1«!</s>»"),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]}, TRAINED_CHAT.replace("«A1</s>»", "A1</s>")),
        ({"messages": [CHAT[0], {"role": "assistant", "content": "x</s>y"}]}, "<s>[user]Q1</s>[assistant]«x</s>y</s>»"),
    ],
)
def test_only_a_reply_and_its_end_token_are_trained(read, row, expected):
    assert read([row]) == [expected]


def test_a_spreadsheet_and_a_text_file_are_read_too(read, tmp_path):
    (tmp_path / "a.csv").write_text("My examples\n\nPrompt;Completion\n2+2=;4\n;\n")
    (tmp_path / "a.txt").write_text("One\n\nTwo\n")
    assert read(str(tmp_path / "a.csv")) == ["<s>2+2=«4</s>»"]
    assert read(str(tmp_path / "a.txt")) == ["<s>«One</s>»", "<s>«Two</s>»"]


def trained_parts(texts):
    return [part.partition("»")[0] for text in texts for part in text.split("«")[1:]]


def chatml(name, eos="<|im_end|>"):
    tokenizer = tiny.tokenizer((TEMPLATES / f"{name}.jinja").read_text())
    tokenizer.add_special_tokens({"eos_token": eos, "extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    return tokenizer


@pytest.mark.parametrize("eos", ["<|im_end|>", "</s>"], ids=["a chat model", "a base model"])
def test_a_tool_call_is_trained_and_its_result_is_not(read, eos):
    call = {"type": "function", "function": {"name": "add", "arguments": json.dumps({"a": 1})}}
    chat = [
        CHAT[0],
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "RESULT"},
        CHAT[3],
    ]
    row = {"messages": chat, "tools": [{"type": "function", "function": {"name": "add", "description": "SCHEMA"}}]}
    (text,) = read([row], tokenizer=chatml("qwen2_5", eos))
    trained = trained_parts([text])
    assert trained == ['<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>', "A2<|im_end|>"]
    assert "SCHEMA" in text and "RESULT" in text
    with pytest.raises(UserError, match=r"rows\.jsonl:1: the chat template drops the assistant's tool calls"):
        read([row])


def test_a_template_that_drops_earlier_reasoning_has_each_turn_trained_as_it_would_be_written(read):
    chat = [each | {"reasoning_content": f"R{at}"} if at % 2 else each for at, each in enumerate(CHAT)]
    first, second = read([{"messages": chat}], tokenizer=chatml("qwen3"))
    assert first.endswith("assistant\n«<think>\nR1\n</think>\n\nA1<|im_end|>»")
    assert second.endswith("assistant\n«<think>\nR3\n</think>\n\nA2<|im_end|>»") and "R1" not in second


@pytest.mark.parametrize("template", PUBLISHED)
def test_in_every_published_template_each_reply_is_trained_once_and_nothing_else_is(read, template):
    tokenizer = tiny.tokenizer((TEMPLATES / f"{template}.jinja").read_text())
    call = {"type": "function", "function": {"name": "CALL", "arguments": {"a": 1}}}
    thought = {"thinking": "THOUGHT", "reasoning_content": "THOUGHT"}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]} | thought
    with_tool = [CHAT[0], calling, {"role": "tool", "name": "add", "content": "RESULT"}, CHAT[3]]
    for chat, replies in ((CHAT, ["A1", "A2"]), (with_tool, ["CALL", "A2"])):
        try:
            parts = trained_parts(read([{"messages": chat}], tokenizer=tokenizer, limit=9000))
        except UserError as error:
            assert chat is with_tool and re.search("template (refuses|drops)", str(error))  # it has no tools
            continue
        assert [set(re.findall("Q1|Q2|A1|A2|CALL|RESULT", part)) for part in parts] == [{each} for each in replies]


def test_a_template_that_moves_the_system_message_has_each_turn_trained_after_it(read):
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}{{ m.content }}]"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    row = {"messages": [{"role": "system", "content": "S"}, *CHAT]}
    assert read([row], tokenizer=tiny.tokenizer(template)) == ["[SQ1]«A1</s>»", "[Q1]A1</s>[SQ2]«A2</s>»"]


@pytest.mark.parametrize(
    ("opening", "expected"), [("", "«<think>R</think>A</s>»"), ("<think>", "<think>«R</think>A</s>»")]
)
def test_reasoning_is_trained_though_the_template_strips_it_from_finished_turns(read, opening, expected):
    template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}</s>{% endfor %}"
        f"{{{{ '[assistant]{opening}' if add_generation_prompt }}}}"
    )
    row = {"messages": [CHAT[0], {"role": "assistant", "content": "<think>R</think>A"}]}
    assert read([row], tokenizer=tiny.tokenizer(template)) == [f"[user]Q1</s>[assistant]{expected}"]


def test_what_a_row_holds_and_the_model_never_sees_is_named(read, capsys):
    read([{"messages": [CHAT[0], CHAT[1] | {"reasoning_content": "Hm"}]}])
    assert "1 of 1 rows of data.train are trained without their reasoning" in capsys.readouterr().out
    read([{"prompt": "a", "completion": "b", "System": text} for text in ("", "Be brief.")])
    assert "rows.jsonl:2: the column 'System' does not reach the model" in capsys.readouterr().out
    read([{"prompt": "a", "completion": "b", "system": "Be brief."}], "data.chat=true")
    assert "does not reach" not in capsys.readouterr().out
    read([{"instruction": "a", "input": "", "output": "b", "system": text} for text in ("Be brief.", "")])
    assert "rows.jsonl:2 is plain text. Set data.chat=true" in capsys.readouterr().out
    for method, is_named in ("dpo", True), ("reward_model", False):
        read([{"prompt": "a", "chosen": "b", "rejected": "c", "margin": 2}], f"algo.name={method}")
        assert ("not used: 'margin'" in capsys.readouterr().out) == is_named


def test_a_template_with_no_end_token_gets_one(read):
    plain = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    assert read([{"messages": CHAT[:2]}], tokenizer=tiny.tokenizer(plain)) == ["user: Q1\nassistant:« A1</s>»"]


OTHER = {"role": "assistant", "content": "B2"}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": CHAT[:3], "chosen": CHAT[3:], "rejected": [OTHER]},
        {"Prompt": CHAT[:3], "Chosen": "A2", "Rejected": "B2"},
        {"chosen": CHAT, "rejected": [*CHAT[:3], OTHER]},
        {"prompt": "Q2", "chosen": CHAT, "rejected": [*CHAT[:3], OTHER], "messages": CHAT},
        {"conversations": SHAREGPT[:3], "chosen": SHAREGPT[3], "rejected": {"from": "gpt", "value": "B2"}},
    ],
)
def test_every_way_to_write_a_pair_gives_the_same_tokens(read, row):
    expected = TRAINED_CHAT.replace("«A1</s>»", "A1</s>")
    assert read([row], method="dpo") == [expected, expected.replace("A2", "B2")]


def test_a_pair_of_whole_texts_parts_where_the_reply_begins(read):
    row = {"chosen": "Human: Hi Assistant: I agree", "rejected": "Human: Hi Assistant: I refuse"}
    assert read([row], method="dpo")[1] == "<s>Human: Hi Assistant:« I refuse</s>»"


def test_rows_that_teach_nothing_are_counted_and_named(read, capsys):
    empty = [
        {"messages": CHAT[:1]},
        {"prompt": "a", "completion": ""},
        {"text": " "},
        {"prompt": "a", "completion": None},
    ]
    assert len(read([{"text": "a"}, *empty, {"text": "x" * 50}], limit=20)) == 1
    said = capsys.readouterr().out
    assert "4 of 6 rows of data.train are left out for having nothing to train on" in said and "rows.jsonl:5." in said
    assert "1 of 6 rows of data.train are dropped for being over 20 tokens" in said
    with pytest.raises(UserError, match=r"No example of data\.train is left\. 4 of 4"):
        read(empty)
    for method in ("dpo", "reward_model"):
        with pytest.raises(UserError, match=r"No example .* identical: .*rows\.jsonl:1"):
            read([{"prompt": "a", "chosen": "c", "rejected": "c"}], method=method)


@pytest.mark.parametrize(
    ("method", "row", "cause"),
    [
        ("sft", {"prompt": "a", "completoin": "b"}, "Did you mean 'completoin'"),
        ("sft", {"messages": [{"speaker": "a"}]}, "list of {role, content} messages"),
        ("sft", {"messages": [*CHAT, {"role": "asistant", "content": "a"}]}, "Did you mean 'assistant'"),
        ("sft", {"text": "x" * 9000}, "over the 100 tokens"),
        ("dpo", {"prompt": "a", "chosen": "b"}, "no 'rejected'"),
        ("dpo", {"chosen": CHAT[1:2], "rejected": [OTHER]}, "add a prompt column"),
        (
            "reward_model",
            {"prompt": "a", "chosen": "b", "rejected": "c", "margin": "1,5"},
            "margin must be a finite number",
        ),
    ],
)
def test_a_bad_row_is_named(read, method, row, cause):
    with pytest.raises(UserError, match=f"rows.jsonl:1: .*{cause}"):
        read([row], "data.overlong=error", method=method, limit=100)


def test_truncating_cuts_the_prompts_start_before_the_replys_end(read):
    rows = [{"prompt": "0123456789", "completion": reply} for reply in ("xy", "uvwxyz!?")]
    assert read(rows, "data.overlong=truncate", limit=10) == ["<s>456789«xy</s>»", "<s>6789«uvwxy»"]
    huge = {"prompt": "0123456789" * 999, "completion": "uvwxyz!?" * 999}
    assert read([huge], "data.overlong=truncate", limit=10) == ["<s>6789«uvwxy»"]


def test_sft_and_dpo_take_images(make_supervised, tmp_path):
    folder = families.save("idefics3", tmp_path / "model")
    pictures.write_rows(tmp_path)
    rows = [
        {"prompt": pictures.QUESTION, "image": f"{at}.png", "chosen": "A cat", "rejected": "A dog"} for at in (0, 1)
    ]
    trainer = make_supervised("sft", f"model.path={folder}", "train.batch_size=2", "data.shuffle=false", rows=rows)
    trainer.fit()
    inputs = families.processor("idefics3")(
        text=f"<s>[user]<image>{pictures.QUESTION}</s>[assistant]A cat</s>",
        images=[pictures.picture(1)],
        add_special_tokens=False,
        return_tensors="pt",
    )
    labels = inputs["input_ids"].clone()
    labels[:, :-6] = -100
    first, second = (row["loss"] for row in tiny.read_lines(trainer.output / "rollouts/step-1.jsonl"))
    assert first != second == pytest.approx(families.model("idefics3")(**inputs, labels=labels).loss.item(), rel=1e-4)
    assert make_supervised("dpo", f"model.path={folder}", rows=rows).fit()["train/loss"] < 0.69
    with pytest.raises(UserError, match="the column 'file_name' holds an image"):
        make_supervised("sft", f"model.path={folder}", rows=[{"prompt": "a", "completion": "b", "file_name": "0.PNG"}])


@given(st.lists(st.tuples(st.integers(1, 9), st.floats(0.01, 5)), min_size=1, max_size=4), st.integers(1, 9))
def test_each_source_of_a_mixture_has_its_share_at_every_step(sources, count):
    sizes, weights = zip(*sources, strict=True)
    owners = [number for number, size in enumerate(sizes) for _ in range(size)]
    drawn = []
    for step in range(1, 8):
        drawn += mixed_indices(sizes, weights, step, count, 0)
        by_source = Counter(owners[index] for index in drawn)
        assert all(abs(by_source[at] - len(drawn) * weight / sum(weights)) < 1.6 for at, weight in enumerate(weights))
    assert drawn == mixed_indices(sizes, weights, 1, 7 * count, 0)
    for source, size in enumerate(sizes):
        own = [index for index in drawn if owners[index] == source]
        assert len(set(own[:size])) == len(own[:size])
