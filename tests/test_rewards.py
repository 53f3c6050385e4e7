import functools

import pytest
import tiny
import torch
import transformers

from rlhf import UserError
from rlhf.config.schema import RewardConfig
from rlhf.data.columns import Row
from rlhf.rewards import graders
from rlhf.rewards.combined import Rewards
from rlhf.types import Group, Prompt, Sample, Trajectory

CHAT = [{"role": "user", "content": "19 + 4?"}]
TEXTS = ("23", "it is 22, I think", "", "x")
CLASSIFIER = transformers.AutoModelForSequenceClassification


def score(*sources, content="19 + 4 =", texts=TEXTS, answer="23"):
    sources = [RewardConfig(**source) if isinstance(source, dict) else source for source in sources]
    rewards = Rewards(sources, [Row("d.jsonl:7", content, {"gold": "23"}, answer)], trust_remote_code=False)
    for classifier in rewards.classifiers:
        classifier.load(torch.float32)
    samples = [Sample(Trajectory([0], [i], [True], [], "eos"), i, text) for i, text in enumerate(texts)]
    rewards.score([Group(Prompt("d.jsonl:7", content, "19 + 4 =", [0], {"gold": "23"}, answer), samples)], "state")
    return [sample.reward for sample in samples]


@pytest.mark.parametrize("grader", [graders.gsm8k, graders.last_number])
@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        *((text, 1200, 1) for text in ("$1,200.00", "It is 1200.", r"\boxed{1200}", "1100+100=1200", "7-1200")),
        *((text, "1200", 0) for text in ("12000", "-1200", "-$1,200", "1200.5", "1200 or 7", "no number", "")),
        ("so -3", "1 - 4 = -3\n#### -3", 1),
        ("about .5", 0.5, 1),
        ("1,2,3", 3, 1),
    ],
)
def test_number_graders(grader, response, answer, expected):
    assert grader(response, answer) == expected


def test_gsm8k_prefers_a_marked_answer():
    assert graders.gsm8k("#### 5 after 3 tries", 5) == graders.gsm8k(r"\boxed{5} after 3 tries", 5) == 1


@pytest.mark.parametrize("answer", [None, "", "many", "1/2"])
def test_an_answer_that_cannot_be_graded_is_refused_at_the_start(answer):
    with pytest.raises(UserError, match=r"d\.jsonl:7"):
        score({"fn": "last_number"}, answer=answer)


@pytest.mark.parametrize("content", ["19 + 4 =", CHAT])
def test_a_function_is_called_as_trl_calls_it(content):
    calls = []
    score(lambda **kwargs: calls.append(kwargs) or [0, 0], content=content, texts=("a", "b"))
    completions = [text if isinstance(content, str) else [{"role": "assistant", "content": text}] for text in "ab"]
    expected = {"prompts": [content] * 2, "completions": completions, "completion_ids": [[0], [1]]}
    assert calls == [expected | {"gold": ["23", "23"], "trainer_state": "state"}]


def test_sources_are_weighted_and_none_is_left_out(tmp_path):
    (tmp_path / "my rewards.py").write_text(
        "async def short(completions, gold):\n    return [None if not c else len(c) < 3 for c in completions]\n"
    )
    short = {"fn": f"{tmp_path}/my rewards.py:short", "weight": 0.5}
    assert score({"fn": "exact", "weight": 2}, short) == [2.5, 0, 0, 0.5]
    assert score(short) == [0.5, 0, None, 0.5]
    assert score({"fn": "tiny:varied"}) == pytest.approx([0, 1 / 17, 2 / 17, 3 / 17])
    assert score(functools.partial(lambda x: torch.tensor([x, torch.nan, 0, 0]), 1.0)) == [1, None, 0, 0]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda completions: [1.0], "'lambda' returned 1 values for 4 completions"),
        (lambda completions: 1.0, "for 4 completions"),
        (lambda completions: ["1"] * 4, r"returned '1' for d\.jsonl:7"),
        (lambda completions: [float("inf")] * 4, "not a finite number"),
        (lambda completions: 1 / 0, r"d\.jsonl:7.*ZeroDivisionError.*test_rewards\.py:\d+"),
        (lambda completions, golds: [], "needs the argument 'golds'.*Did you mean 'gold'"),
        ({"fn": "gsm8"}, "Did you mean 'gsm8k'"),
        ({"fn": "tiny:varyed"}, "Did you mean 'varied'"),
        ({"fn": "nowhere.py:f"}, "does not exist"),
        ({"fn": "no.such.module:f"}, "ModuleNotFoundError"),
    ],
)
def test_a_faulty_function_is_named(source, message):
    with pytest.raises(UserError, match=message):
        score(source)


def test_on_error_skip_leaves_the_batch_unscored_and_says_so(tmp_path, capsys):
    (tmp_path / "broken.py").write_text("def f(completions):\n    raise KeyError('oops')\n")
    assert score({"fn": f"{tmp_path}/broken.py:f", "on_error": "skip"}) == [None] * 4
    assert "KeyError: 'oops'" in capsys.readouterr().out


@pytest.mark.parametrize("pad", [None, tiny.EOS])
@pytest.mark.parametrize("mode", ["auto", "text", "response"])
def test_a_reward_model_gives_the_score_of_a_direct_call(tmp_path, mode, pad):
    model = tiny.model(auto_class=CLASSIFIER, num_labels=1, pad_token_id=pad)
    tokenizer = tiny.tokenizer("{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}", [("2", "3")])
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    expected = []
    for text in TEXTS:
        ids = tokenizer.encode("19 + 4 =" + text if mode == "text" else text)
        if mode == "auto":
            ids = tokenizer.apply_chat_template([*CHAT, {"role": "assistant", "content": text}])["input_ids"]
        expected.append(model(torch.tensor([ids])).logits.item())
    assert score({"model": str(tmp_path), "input": mode}, content=CHAT) == pytest.approx(expected, abs=1e-5)


def test_a_label_must_be_named_and_a_head_is_never_fresh(tmp_path, model_folder):
    model = tiny.model(auto_class=CLASSIFIER, id2label={0: "NEGATIVE", 1: "POSITIVE"})
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    source = {"model": str(tmp_path), "input": "response"}
    expected = model(torch.tensor([tiny.tokenizer().encode("23")])).logits.softmax(-1)[0, 1].item()
    assert score(source | {"label": "positive"})[0] == pytest.approx(expected, abs=1e-5)
    for wrong, message in [
        (source, r"NEGATIVE, POSITIVE\. Set reward\.label"),
        (source | {"label": "positiv"}, "Did you mean 'POSITIVE'"),
        ({"model": model_folder()}, "no trained head"),
        ({"model": model_folder(auto_class=transformers.AutoModel, num_labels=1)}, r"no weights for score\.weight"),
    ]:
        with pytest.raises(UserError, match=message):
            score(wrong)
