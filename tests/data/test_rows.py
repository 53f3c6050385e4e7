"""The row formats that people have."""

import pytest
import tiny
from reading import USER, load, prompts_of

from rlhf import UserError
from rlhf.data.builtin import builtin_rows
from rlhf.data.choices import labelled_choices, right_choice


def test_the_built_in_sums_are_right_and_held_out():
    def terms(row):
        return tuple(sorted(map(int, row["prompt"][0]["content"].removeprefix("What is ").rstrip("?").split("+"))))

    train, held_out = builtin_rows("builtin:addition"), builtin_rows("builtin:addition-eval")
    assert all(str(sum(terms(row))) == row["answer"] for row in train + held_out)
    assert len(held_out) == 200 and not set(map(terms, train)) & set(map(terms, held_out))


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
        ({"prompt": [{"role": "user", "content": [{"image_url": {"url": "a.png"}}]}]}, "refers to <image>"),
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
