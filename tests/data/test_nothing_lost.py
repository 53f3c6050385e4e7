"""Each field of a row is read once, handed to a reward, named as unused or refused, whatever the method."""

import json

import families
import numpy
import pandas
import pictures
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from reading import one_set, texts_of

from rlhf import UserError, load_config
from rlhf.data.example_set import build_examples
from rlhf.data.images import ImageReader
from rlhf.utils import images

SHOWS_ALL = (
    "{{ bos_token }}{{ 'quiet' if enable_thinking is false }}{% for m in messages %}[{{ m.role }}]"
    "{{ m.reasoning_content }}{{ m.content }}{% for call in m.tool_calls %}({{ call.function.name }}"
    "{{ call.function.arguments.a }}){% endfor %}</s>{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
)
CALL = {"name": "add", "arguments": '{"a": 1}'}


def chat(*words):
    """S is the system's, Q the user's, and any other the assistant's."""
    return [{"role": {"S": "system", "Q": "user"}.get(each[0], "assistant"), "content": each} for each in words]


def sharegpt(messages):
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    return [{"from": speakers[each["role"]], "value": each["content"]} for each in messages]


def in_parts(messages):
    return [{"role": each["role"].title(), "content": [{"type": "text", "text": each["content"]}]} for each in messages]


def words_of(messages):
    return [each["content"] for each in messages]


def alpaca(prompt):
    system, turns = words_of(prompt[: 1 - len(prompt) % 2]), words_of(prompt[1 - len(prompt) % 2 :])
    history = [list(pair) for pair in zip(turns[:-1:2], turns[1::2], strict=True)]
    return {"instruction": turns[-1], "input": "", "history": history, "system": "".join(system)}


def with_system_column(prompt, form):
    has_system = prompt[0]["role"] == "system"
    return {"prompt": form(prompt[has_system:]), "system": prompt[0]["content"] if has_system else None}


def transcript(messages):
    return "".join(
        f"\n\n{'Assistant' if each['role'] == 'assistant' else 'Human'}: {each['content']}" for each in messages
    )


# Each makes a row from the prompt's messages `p`, the replies `c` and `r`, and a form `f` of messages.
PROMPTS = [
    lambda p, c, r, f: {"prompt": f(p)},
    lambda p, c, r, f: {"Messages": f(p)},
    lambda p, c, r, f: with_system_column(p, f),
    lambda p, c, r, f: alpaca(p),
    lambda p, c, r, f: {"question": " ".join(words_of(p))},
]
COMPLETIONS = [
    *(lambda p, c, r, f, prompt=prompt: prompt(p, c, r, f) | {"output": c[0]["content"]} for prompt in PROMPTS),
    lambda p, c, r, f: {"conversations": f(p + c)},
    lambda p, c, r, f: {"prompt": p[-1]["content"], "messages": f(p + c)},
    lambda p, c, r, f: {"prompt": f(p), "completion": f(c)},
    lambda p, c, r, f: {"prompt": f(p), "completion": f(p + c)},
    lambda p, c, r, f: {"prompt": f(p[:-1]), "completion": f(p[-1:] + c)},
    lambda p, c, r, f: {"prompt": transcript(p), "completion": transcript(p + c)},
    lambda p, c, r, f: {"text": transcript(p + c)},
]
PAIRS = [
    *(lambda p, c, r, f, prompt=prompt: prompt(p, c, r, f) | {"chosen": f(c), "rejected": f(r)} for prompt in PROMPTS),
    lambda p, c, r, f: {"chosen": f(p + c), "rejected": f(p + r)},
    lambda p, c, r, f: {"prompt": p[-1]["content"], "chosen": f(p + c), "rejected": f(p + r)},
    lambda p, c, r, f: {"prompt": f(p), "chosen": f(p[-1:] + c), "rejected": f(p[-1:] + r)},
    lambda p, c, r, f: {"messages": f(p + c), "chosen": f(c), "rejected": f(r)},
    lambda p, c, r, f: {"chosen": transcript(p + c), "rejected": transcript(p + r)},
    lambda p, c, r, f: {"prompt": transcript(p), "chosen": transcript(p + c), "rejected": transcript(p + r)},
]
ROWS = {"grpo": PROMPTS, "sft": COMPLETIONS, "dpo": PAIRS, "reward_model": PAIRS}


@pytest.mark.parametrize("method", ROWS)
@settings(max_examples=120, deadline=None)
@given(data=st.data())
def test_each_piece_of_a_row_is_in_the_tokens_exactly_once(tmp_path_factory, method, data):
    draw, tails = data.draw, st.text(" ,;\"'\né{}x", max_size=4)
    names = ["S0"] * draw(st.booleans()) + ["Q1", "A1", "Q2", "A2", "Q3"][: draw(st.sampled_from([1, 3, 5]))]
    prompt, chosen, rejected = (chat(*(f"{name}{draw(tails)}." for name in each)) for each in (names, ["C9"], ["R9"]))
    form = draw(st.sampled_from([list, sharegpt, in_parts, json.dumps]))
    row = draw(st.sampled_from(ROWS[method]))(
        prompt, chosen, rejected, lambda messages: form(messages) if messages else None
    )
    path = tmp_path_factory.getbasetemp() / f"row.{draw(st.sampled_from(['jsonl', 'csv', 'parquet']))}"
    table = pandas.DataFrame([row])
    savers = {".csv": table.to_csv, ".parquet": table.to_parquet}
    savers[path.suffix](path, index=False) if path.suffix in savers else tiny.write_lines(path, [row])

    texts = texts_of(path, "data.chat=true" if "instruction" in row else "seed=0", method=method, tokenizer=TOKENIZER)
    replies = {"grpo": [[]], "sft": [chosen]}.get(method, [chosen, rejected])
    for text, reply in zip(texts, replies, strict=True):
        unmarked = text.replace("«", "").replace("»", "").encode("ascii", "ignore")
        pieces = [piece.encode("ascii", "ignore") for piece in words_of(prompt + reply)]
        assert [unmarked.count(piece) for piece in pieces] == [1] * len(pieces), (row, text)
        assert sorted(pieces, key=unmarked.index) == pieces
        assert method in ("grpo", "reward_model") or "9" in text.rpartition("«")[2]


TOKENIZER = tiny.tokenizer(SHOWS_ALL)


@pytest.mark.parametrize("method", ["dpo", "reward_model", "grpo"])
def test_a_pair_never_loses_its_prompt(read, method):
    sides = {"chosen": "It is 4", "rejected": "It is 5"}
    with pytest.raises(UserError, match=r"data\.prompt_key=user_message"):
        read([{"user_message": "2+2?", **sides}], method=method)
    with pytest.raises(UserError, match=r"rows\.jsonl:2: the prompt is empty"):
        read([{"prompt": "2+2?", **sides}, {"prompt": None, **sides}], method=method)
    assert read([{"user_message": "2+2?", **sides}], "data.prompt_key=user_message", method=method)[0].startswith(
        "<s>2+2?"
    )


@pytest.mark.parametrize(
    "fields",
    [{"weight": 0}, {"reasoning_content": "Hm"}, {"tool_calls": [{"function": CALL}]}, {"function_call": CALL}],
)
def test_a_sharegpt_turn_has_the_fields_of_a_message(read, fields):
    plain = chat("Q1", "A1", "Q2", "A2")
    rows = [{"messages": [turns[0], turns[1] | fields, *turns[2:]]} for turns in (plain, sharegpt(plain))]
    first, second, without = read([*rows, {"messages": plain}], tokenizer=TOKENIZER)
    assert first == second != without
    assert ("(add1)" in first) == ("weight" not in fields and "reasoning_content" not in fields)


@pytest.mark.parametrize(
    "flag",
    [
        *({name: False} for name in ("loss", "train", "training", "trainable", "Train")),
        *({"masked": True}, {"loss_scale": 0}, {"step_loss_mask": 0}, {"weight": "0"}, {"loss": "False"}),
    ],
)
def test_a_flag_keeps_a_turn_from_being_trained(read, flag):
    messages = chat("Q1", "A1", "Q2", "A2")
    messages[1] |= flag
    assert read([{"messages": messages}]) == ["<s>[user]Q1</s>[assistant]A1</s>[user]Q2</s>[assistant]«A2</s>»"]


@pytest.mark.parametrize("flag", [{"label": False}, {"kto_tag": False}, {"Label": "FALSE"}, {"weight": 0}])
def test_a_flag_keeps_a_row_from_being_trained(read, flag, capsys):
    rows = [{"prompt": "a", "completion": "1"} | flag, {"prompt": "a", "completion": "2"}]
    assert read(rows) == ["<s>a«2</s>»"]
    assert "1 of 2 rows of data.train are left out since a column" in capsys.readouterr().out


@pytest.mark.parametrize("flag", [{"skip": True}, {"learn_from": "no"}, {"weight": -1}, {"loss": 2.3}])
def test_a_flag_that_is_not_understood_is_refused_until_it_is_ignored(read, flag):
    (name,), rows = flag, [{"messages": [*chat("Q"), chat("A")[0] | flag]}]
    with pytest.raises(UserError, match=f"data.ignore={name}"):
        read(rows)
    assert read(rows, f"data.ignore={name}") == ["<s>[user]Q</s>[assistant]«A</s>»"]


def test_a_weight_scales_the_gradient_of_its_turn(make_supervised, model_folder):
    from comparing import assert_same_gradient
    from watching import record_gradients

    messages = chat("Q1", "A1", "Q2", "A2", "Q3", "A3")
    messages[3]["weight"] = 0.1
    trainer = make_supervised(
        "sft", "train.batch_size=1", "train.steps=1", "train.zero_stage=0", rows=[{"messages": messages}]
    )
    gradients, plain = record_gradients(trainer), tiny.model().to(tiny.DEVICE)
    trainer.fit()
    ids = tiny.ids([tiny.tokenizer().apply_chat_template(messages)["input_ids"]])
    losses = torch.nn.functional.cross_entropy(plain(ids).logits[0, :-1], ids[0, 1:], reduction="none")
    ends = (ids[0, 1:] == tiny.EOS).nonzero()[1::2, 0]
    (
        sum(weight * losses[end - 2 : end + 1].sum() for weight, end in zip((1, 0.1, 1), ends, strict=True)) / 9
    ).backward()
    assert_same_gradient(gradients[0], plain)


@pytest.mark.parametrize("method", ROWS)
@pytest.mark.parametrize("column", [{"enable_thinking": False}, {"chat_template_kwargs": '{"enable_thinking": false}'}])
def test_a_rows_settings_reach_the_template(read, method, column):
    row = {"prompt": chat("Q"), "chosen": chat("C"), "rejected": chat("R")}
    texts = read([row | column, row], method=method, tokenizer=TOKENIZER)
    assert ["quiet" in text for text in texts] == [True] * (len(texts) // 2) + [False] * (len(texts) // 2)


def test_a_template_that_drops_a_part_is_refused_by_every_method(read):
    template = tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    sides = {"chosen": chat("C"), "rejected": chat("R")}
    called = [*chat("Q"), {"role": "assistant", "content": "", "function_call": CALL}, {"role": "tool", "content": "2"}]
    for method in ROWS:
        with pytest.raises(UserError, match="drops the 'system' message"):
            read([{"prompt": chat("S", "Q"), **sides}], method=method, tokenizer=tiny.tokenizer(template))
        with pytest.raises(UserError, match="drops the assistant's tool calls"):
            read([{"prompt": called, **sides}], method=method)


def test_what_is_not_used_is_named_once(read, capsys):
    row = {"messages": [*chat("Q"), chat("A")[0] | {"author": "x"}], "id": 1, "notes": "", "enable_thinking": True}
    read([row, row | {"topic": "sums"}, row])
    said = capsys.readouterr().out
    assert [said.count(f"'{name}'") for name in ("id", "topic", "author", "enable_thinking", "notes")] == [
        1,
        1,
        1,
        1,
        0,
    ]
    read([row], "data.ignore=[ID, author, enable_thinking]")
    assert not capsys.readouterr().out


def test_a_column_is_not_named_where_a_reward_gets_it(make_trainer, tmp_path, capsys):
    rows = tiny.write_lines(tmp_path / "rows.jsonl", [{"prompt": "a", "answer": "1", "topic": "sums"}])
    make_trainer(f"data.train={rows}")
    assert "'topic'" not in capsys.readouterr().out
    make_trainer(f"data.train={rows}", "reward.fn=exact", reward=None)
    assert "these columns are not used: 'topic'." in capsys.readouterr().out


@pytest.mark.parametrize("end", ["</s>", "</s>\n"])
def test_a_reply_that_holds_its_end_token_ends_once(read, end):
    rows = [{"text": f"A{end}"}, {"prompt": "Q", "completion": f"A{end}"}, {"messages": chat("Q", f"A{end}")}]
    assert read(rows) == ["<s>«A</s>»", "<s>Q«A</s>»", "<s>[user]Q</s>[assistant]«A</s>»"]
    for prompt in ("Q", chat("Q")):
        plain, ended = ([{"prompt": prompt, "chosen": f"C{each}", "rejected": f"R{each}"}] for each in ("", end))
        assert all(read(plain, method=each) == read(ended, method=each) for each in ("dpo", "reward_model"))


@pytest.mark.parametrize("empty", [None, "", " ", float("nan"), []])
def test_an_empty_side_is_refused_as_a_missing_one_is(read, empty):
    with pytest.raises(UserError, match=r"rows\.jsonl:1: .* has no 'chosen'"):
        read([{"prompt": "Q", "chosen": empty, "rejected": "R"}], method="dpo")


def test_a_pair_with_a_silent_reply_is_left_out(read, capsys):
    good = {"prompt": chat("Q"), "chosen": chat("C"), "rejected": chat("R")}
    empty = [good | {"chosen": [{"role": "assistant", "content": ""}]}, good | {"rejected": ""}]
    assert len(read([good, *empty], method="dpo")) == 2
    assert "2 of 3 rows of data.train are left out for having nothing" in capsys.readouterr().out


def test_a_spreadsheet_keeps_the_spaces_that_a_cell_begins_with(read, tmp_path):
    pandas.DataFrame({"prompt": ["is", "def f():\n"], "completion": [" Paris", "    return 1"]}).to_csv(
        tmp_path / "a.csv", index=False
    )
    assert read(tmp_path / "a.csv") == ["<s>is« Paris</s>»", "<s>def f():\n«    return 1</s>»"]
    (tmp_path / "typed.csv").write_text('prompt, completion\n2+2=, 4\n1+1=, " 2, or two"\n')
    assert read(tmp_path / "typed.csv") == ["<s>2+2=«4</s>»", "<s>1+1=« 2, or two</s>»"]


def test_a_missing_prompt_is_never_passed_over(read, capsys):
    read([{"chosen": "Yes", "rejected": "No"}], method="dpo")
    assert "rows.jsonl:1: the pair has no prompt" in capsys.readouterr().out
    with pytest.raises(UserError, match="the prompt is empty"):
        read([{"prompt": [{"role": "user", "content": ""}]}], method="grpo")


def test_a_prompts_roles_are_read_as_an_examples_are(read):
    typed = [{"role": role, "content": "x"} for role in ("User", "gpt", "human", "Assistant")]
    assert read([{"prompt": typed}], method="grpo") == ["<s>[user]x</s>[assistant]x</s>[user]x</s>[assistant]x"]


@pytest.fixture
def read_images(tmp_path):
    pictures.write_rows(tmp_path)
    processor = families.processor("idefics3")

    def names(row, method="sft"):
        config, source = load_config(None, [f"algo.name={method}"]), tiny.write_lines(tmp_path / "a.jsonl", [row])
        reader = ImageReader(lambda: processor, config.data)
        examples = build_examples(one_set(source), "data.train", config, processor.tokenizer, 2000, [tiny.EOS], reader)
        return [file.source.rpartition("/")[2] for file in examples[0].prompt.images.files]

    return names


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [chat("Q")[0] | {"images": ["0.png"]}, *chat("A")]},
        {"messages": chat("Q", "A"), "image_paths": ["0.png"]},
        {"prompt": "Q", "completion": "A", "img": "0.png"},
        {"image": "0.png", "text": "A caption"},
        {"messages": chat("Q", "A"), "images": [], "image": "0.png"},
    ],
)
def test_an_image_is_read_wherever_the_row_has_it(read_images, row):
    assert read_images(row) == ["0.png"]


def test_an_image_that_cannot_be_trained_on_is_refused(read_images):
    def shown(role, name):
        return [{"role": role, "content": [{"type": "image", "image": name}, {"type": "text", "text": "x"}]}]

    with pytest.raises(UserError, match="an image is in or after a reply"):
        read_images({"prompt": chat("Q"), "completion": shown("assistant", "0.png")})
    with pytest.raises(UserError, match="share their first messages, with any images"):
        read_images(
            {"chosen": shown("user", "0.png") + chat("C"), "rejected": shown("user", "1.png") + chat("R")}, "dpo"
        )


@pytest.mark.parametrize(("kind", "white"), [("<u2", 65535), (">u2", 65535), ("f4", 1), ("f4", 300), ("i4", 1 << 20)])
def test_a_deep_image_keeps_its_shades_or_is_refused_for_its_depth(tmp_path, kind, white):
    Image.fromarray((numpy.array([[0, 0.2, 1]]) * white).astype(kind)).save(tmp_path / "a.tif")
    if white in (1, 65535):
        assert numpy.asarray(images.decoded((tmp_path / "a.tif").read_bytes()))[0, :, 0].tolist() == [0, 51, 255]
    else:
        with pytest.raises(UserError, match="not known which value is white"):
            images.decoded((tmp_path / "a.tif").read_bytes())


def test_the_text_that_is_tokenized_grows_in_step_with_the_turns(read, monkeypatch):
    tokenizer, sizes = tiny.tokenizer(), []
    encode = tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **options: sizes.append(len(text)) or encode(text, **options), False
    )

    def characters(exchanges, limit):
        sizes.clear()
        rows = [{"messages": chat("Q", "A") * exchanges}, {"text": "x"}]
        texts = read(rows, tokenizer=tokenizer, limit=limit)
        assert texts[:-1] in ([], ["<s>" + "[user]Q</s>[assistant]«A</s>»" * exchanges])
        return sum(sizes)

    assert characters(100, limit=5000) < 11 * characters(10, limit=5000)
    assert characters(100, limit=500) < 3 * 100 * len("[user]Q</s>[assistant]A</s>")  # it is dropped at once


def test_by_default_the_limit_is_the_models_context(make_supervised, make_trainer, tmp_path, capsys):
    folder = tmp_path / "long"
    tiny.model(max_position_embeddings=4096).save_pretrained(folder), tiny.tokenizer().save_pretrained(folder)
    rows = [{"prompt": "x" * length, "completion": "y"} for length in (2100, 5000)]
    sft = make_supervised("sft", f"model.path={folder}", rows=rows)
    assert "1 of 2 rows of data.train are dropped for being over 4096" in capsys.readouterr().out
    assert sft.run.rollout.next_batch(1, None).groups[0].samples[0].trajectory.prompt_ids[2099:]
    grpo = make_trainer(f"model.path={folder}", f"data.train={tiny.write_lines(tmp_path / 'prompts.jsonl', rows)}")
    assert [len(prompt.ids) for prompt in grpo.run.task.train] == [2101]


def test_a_row_is_shown_before_the_first_step_and_in_the_report(make_supervised, make_trainer, capsys):
    trainer = make_supervised("dpo", rows=[{"prompt": chat("Q\x1b<b>"), "chosen": "C\n", "rejected": "R"}])
    expected = (
        "  chosen:   <s>[user]Q\\x1b<b></s>[assistant]«C\\n</s>»\n  rejected: <s>[user]Q\\x1b<b></s>[assistant]«R</s>»"
    )
    assert expected in capsys.readouterr().out
    trainer.fit()
    assert "Q\\x1b&lt;b&gt;&lt;/s&gt;[assistant]«R" in (trainer.output / "report.html").read_text()
    make_trainer()
    assert "«the sampled response»" in capsys.readouterr().out
