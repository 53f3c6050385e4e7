"""Reward functions in each tool's convention, reward models and reward servers."""

import asyncio
import functools
import json
import os
import re
import signal
import threading
import time

import httpx
import peft
import pytest
import tiny
import torch
import transformers
from processes import ROOT
from safetensors.torch import load_file, save_file

from rlhf import Step, UserError
from rlhf.config.schema import DataConfig, RewardConfig
from rlhf.data.columns import Row, load_rows
from rlhf.distributed.ranks import ALONE
from rlhf.rewards.combined import Rewards
from rlhf.rollout.records import records_of, summary_across_ranks
from rlhf.types import Group, Prompt, Sample, Trajectory

CHAT = [{"role": "user", "content": "19 + 4?"}]
TEXTS = ("23", "it is 22, I think", "", "x")
CLASSIFIER = transformers.AutoModelForSequenceClassification
CLIENT = httpx.AsyncClient


def scored(*sources, content="19 + 4 =", texts=TEXTS, answer="23", columns=None, place="d.jsonl:7", **options):
    """`options` are for functions that are given as such, which run in this process unless told otherwise."""
    configs = [RewardConfig(**source) for source in sources if isinstance(source, dict)]
    functions = [source for source in sources if callable(source)]
    rewards = Rewards(configs or [RewardConfig(**{"isolate": False} | options)], functions)
    row = Row(place, content, columns or {"gold": "23"}, answer)
    rewards.check([row])
    for classifier in rewards.with_models:
        classifier.load(torch.float32)
    samples = [Sample(Trajectory([0], [i], [True], [], "eos"), i, text, f"{text}</s>") for i, text in enumerate(texts)]
    group = Group(Prompt(row.place, content, "19 + 4 =", [0], row.columns, answer, row.source), samples)
    try:
        (group,) = rewards.score([group], "state")
    finally:
        rewards.close()
    return group


def score(*sources, **options):
    return [sample.reward for sample in scored(*sources, **options).samples]


@pytest.mark.parametrize("answer", [None, "", "many", "√2"])
def test_an_answer_that_cannot_be_graded_is_refused_at_the_start(answer):
    with pytest.raises(UserError, match=r"d\.jsonl:7"):
        score({"fn": "last_number"}, answer=answer)


@pytest.mark.parametrize("content", ["19 + 4 =", CHAT])
def test_a_function_is_called_as_trl_calls_it(content):
    calls = []
    score(lambda **kwargs: calls.append(kwargs) or [0, 0], content=content, texts=("a", "b"))
    completions = [text if isinstance(content, str) else [{"role": "assistant", "content": text}] for text in "ab"]
    expected = {"prompts": [content] * 2, "completions": completions, "completion_ids": [[0], [1]]}
    assert callable(calls[0].pop("log_metric")) and callable(calls[0].pop("log_extra"))
    assert calls == [expected | {"gold": ["23", "23"], "trainer_state": "state"}]


def test_sources_are_weighted_and_none_is_left_out(tmp_path):
    (tmp_path / "my rewards.py").write_text(
        "async def short(completions, gold):\n    return [None if not c else len(c) < 3 for c in completions]\n"
    )
    short = {"fn": f"{tmp_path}/my rewards.py:short", "weight": 0.5}
    assert score({"fn": "exact", "weight": 2}, short) == [2.5, 0, 0, 0.5]
    assert score(short) == [0.5, 0, None, 0.5]
    assert score({"fn": "tiny:varied", "isolate": False}) == pytest.approx([0, 1 / 17, 2 / 17, 3 / 17])
    assert score(functools.partial(lambda x: torch.tensor([x, torch.nan, 0, 0]), 1.0)) == [1, None, 0, 0]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda completions: [1.0], "'lambda' returned 1 values for 4 completions"),
        (lambda completions: 1.0, "for 4 completions"),
        (lambda completions: ["1"] * 4, r"returned '1' for d\.jsonl:7"),
        (lambda completions: [float("inf")] * 4, "not a finite number"),
        (lambda completions: 1 / 0, r"d\.jsonl:7.*ZeroDivisionError.*test_reward_sources\.py:\d+"),
        (lambda completions, golds: [], "needs the argument 'golds'.*Did you mean 'gold'"),
        ({"fn": "gsm8"}, "Did you mean 'gsm8k'"),
        ({"fn": "json:lods"}, "Did you mean 'loads'"),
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
        expected.append(model(tiny.ids([ids])).logits.item())
    assert score({"model": str(tmp_path), "input": mode}, content=CHAT) == pytest.approx(expected, abs=1e-5)


def test_a_label_must_be_named_and_a_head_is_never_fresh(tmp_path, model_folder):
    model = tiny.model(auto_class=CLASSIFIER, id2label={0: "NEGATIVE", 1: "POSITIVE"})
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    source = {"model": str(tmp_path), "input": "response"}
    expected = model(tiny.ids([tiny.tokenizer().encode("23")])).logits.softmax(-1)[0, 1].item()
    assert score(source | {"label": "positive"})[0] == pytest.approx(expected, abs=1e-5)
    for wrong, message in [
        (source, r"NEGATIVE, POSITIVE\. Set reward\.label"),
        (source | {"label": "positiv"}, "Did you mean 'POSITIVE'"),
        ({"model": model_folder()}, "no trained head"),
        ({"model": model_folder(auto_class=transformers.AutoModel, num_labels=1)}, r"no weights for score\.weight"),
    ]:
        with pytest.raises(UserError, match=message):
            score(wrong)


def test_a_value_head_under_another_name_is_never_replaced_by_a_fresh_one(tmp_path):
    tiny.model(auto_class=CLASSIFIER, num_labels=1).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    tensors = {
        k.replace("score", "value_head"): v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"no weights for score\.weight"):
        score({"model": str(tmp_path)})


@pytest.mark.parametrize(
    ("source", "answer", "texts", "expected"),
    [
        (
            {"fn": "gsm8k_strict"},
            "So 1200.\n#### 1,200",
            ["#### 1200", "####$1,200.00 ok", "1200", "#### about 1200"],
            [1, 1, 0, 0],
        ),
        ({"fn": "math"}, r"\frac{1}{2}", [r"so \boxed{0.5}", "It is $1/2$.", r"\boxed{2}", ""], [1, 1, 0, 0]),
        ({"fn": "format", "pattern": r"<think>.*</think>\d+"}, None, ["<think>a\nb</think>7\n", "7"], [1, 0]),
        ({"fn": "length", "weight": 0.5}, None, ["x"], [-0.5]),
        ({"fn": "length", "free_tokens": 1}, None, ["x"], [0]),
    ],
)
def test_the_other_graders(source, answer, texts, expected):
    assert score(source, answer=answer, texts=texts) == expected


def test_a_data_source_picks_its_grader():
    group = scored(texts=["#### 23", "23"], columns={"data_source": "openai/gsm8k"})
    assert (
        summary_across_ranks(records_of([group]).values(), ALONE)["reward/source/openai/gsm8k"]
        == 0.5
        == group.samples[0].reward / 2
    )
    with pytest.raises(UserError, match="no built-in grader for the data source 'mine'"):
        scored(columns={"data_source": "mine"})


def test_reasoning_gym_brings_its_rows_and_its_grader():
    train, test = (
        load_rows([f"reasoning-gym:chain_sum{s}?size=30&min_digits=3"], DataConfig(), True) for s in ("", "@test")
    )
    assert len(train) == 30 and not {row.content for row in train} & {row.content for row in test}
    row = load_rows(["reasoning-gym:leg_counting?size=2"], DataConfig(), True)[0]
    texts = [f"so <answer>{row.answer}</answer>", row.answer, f"{row.answer}0"]
    assert score(texts=texts, answer=row.answer, columns=row.columns) == [1, 1, 0]


def test_verl_and_openrlhf_functions_are_called_as_they_expect():
    calls, columns = [], {"data_source": "toy", "extra_info": {"index": 3}}

    def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
        calls.append((data_source, solution_str, ground_truth, extra_info, bonus))
        return {"23": 1.0, "x": True}.get(solution_str, {"score": 0, "acc": len(solution_str) > 0, "pred": "none"})

    def batched(data_sources, solution_strs, ground_truths, extra_infos):
        return list(map(compute_score, data_sources, solution_strs, ground_truths, extra_infos))

    def reward_func(queries, prompts, labels, **kwargs):
        right = [q[len(p) :] == f"{label}</s>" for q, p, label in zip(queries, prompts, labels, strict=True)]
        return {
            "rewards": torch.tensor(right).float(),
            "scores": torch.ones(4),
            "extra_logs": {"seen": torch.tensor(4.0)},
        }

    group = scored(compute_score, columns=columns, kwargs={"bonus": 2})
    assert [sample.reward for sample in group.samples] == score(batched, columns=columns) == [1, 0, 0, 1]
    assert calls[0] == ("toy", "23", "23", {"index": 3}, 2)
    assert (
        summary_across_ranks(records_of([group]).values(), ALONE)["reward/compute_score/acc"] == 0.5
    )  # of the two rows that have it
    metrics = summary_across_ranks(records_of([scored(reward_func)]).values(), ALONE)
    assert [metrics[f"reward/{name}"] for name in ("mean", "reward_func/scores", "reward_func/seen")] == [0.25, 1, 4]


@pytest.mark.parametrize("function", [lambda q, p, a: [], lambda *args: [], lambda completions, solution_str: []])
def test_an_ambiguous_signature_gets_a_message(function):
    with pytest.raises(UserError, match=r"does not show how to call it.*reward\.convention"):
        score(function)


def test_a_convention_can_be_named():
    assert score(lambda q, p, a: torch.ones(len(q), 1), convention="openrlhf") == [1] * 4


def test_trls_own_functions_give_what_they_give_directly(tmp_path):
    import trl.rewards

    texts = [r"<think>a</think> \boxed{23}", r"\boxed{23}", "<think>22", r"<think></think>\boxed{2}"]
    arguments = {"completions": [[{"role": "assistant", "content": text}] for text in texts], "solution": ["23"] * 4}
    arguments["completion_ids"] = [[0], [1], [2], [3]]
    made = [
        trl.rewards.get_soft_overlong_punishment(1, 1),
        trl.rewards.get_repetition_penalty_reward(1),
        trl.rewards.get_cosine_scaled_reward(4),
    ]
    named = ["accuracy_reward", "reasoning_accuracy_reward", "think_format_reward"]
    options = {"content": CHAT, "texts": texts, "columns": {"Solution ": "23"}}
    for function in (*made, *(getattr(trl.rewards, name) for name in named)):
        assert score(function, **options) == function(**arguments)
    assert score({"fn": "trl.rewards:accuracy_reward"}, **options) == [1, 1, 0, 0]


HOSTILE = """
import asyncio, os, signal, time

def busy(solution_str):
    while solution_str == "x":
        pass
    return 1

async def blocking(solution_str):
    return busy(solution_str)

async def waiting(solution_str):
    await asyncio.sleep(60 if solution_str == "x" else 0.7)
    return 1

def dying(solution_str):
    return 1 if solution_str != "x" else os._exit(3)

def batch(completions):
    return [busy(text) for text in completions]

def alarmed(solution_str):
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    signal.alarm(5)
    time.sleep(0.2)
    signal.alarm(0)
    return os.getpid()
"""


@pytest.fixture
def hostile(tmp_path):
    (tmp_path / "hostile.py").write_text(HOSTILE)
    return lambda name, **options: {"fn": f"{tmp_path}/hostile.py:{name}", "timeout": 1, "on_error": "skip"} | options


@pytest.mark.parametrize("name", ["busy", "blocking", "waiting", "dying"])
def test_a_per_sample_function_that_hangs_or_dies_loses_that_sample_alone(hostile, name, capsys):
    assert score(hostile(name)) == [1, 1, 1, None]
    assert "It leaves 1 unscored" in capsys.readouterr().out


def test_a_batch_function_is_stopped_and_never_split(hostile):
    assert score(hostile("batch")) == [None] * 4
    with pytest.raises(UserError, match=r"'busy', on d\.jsonl:7, was stopped after 1 s"):
        score(hostile("busy", on_error="stop"))


def test_workers_run_side_by_side_may_set_alarms_and_end_with_the_run(hostile):
    processes = set(score(hostile("alarmed", workers=2, timeout=30), texts=["a"] * 12))
    assert len(processes) == 2 and os.getpid() not in processes
    for process in processes:
        with pytest.raises(ProcessLookupError):
            os.kill(int(process), signal.SIGCONT)


def test_async_calls_run_at_the_same_time():
    meeting = asyncio.Barrier(4)

    async def compute_score(solution_str):
        return await meeting.wait()

    assert sorted(score(compute_score, timeout=5)) == [0, 1, 2, 3]


def test_a_closure_is_copied_to_a_worker_or_the_way_out_is_named():
    bonus, lock = 2, threading.Lock()
    assert score(lambda completions: [bonus] * 4, isolate=True) == [2] * 4
    with pytest.raises(UserError, match=r"reward\.isolate=false"):
        score(lambda completions: [lock.locked()] * 4, isolate=True)


def test_a_server_is_asked_again_a_bounded_number_of_times(reward_server):
    source, script, requests = reward_server
    script += [503, "drip", '{"rewards": [1, 0, null, 0.5]}']
    assert score(source) == [1, 0, None, 0.5]
    assert requests == 3 * [
        {"query": [f"19 + 4 ={text}</s>" for text in TEXTS], "prompts": ["19 + 4 ="] * 4, "labels": ["23"] * 4}
    ]
    script += [500, 500, 404]
    assert score(source | {"retries": 1, "on_error": "skip"}) == [None] * 4
    with pytest.raises(UserError, match="answered 404 Not Found, on try 1"):
        score(source)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ("drip", "no whole reply within 0.5 s"),
        ("<html>", "not JSON"),
        ("[]", "not JSON"),
        ('{"rewards": [1]}', "not 4 numbers"),
        ('{"rewards": "1234"}', "not 4 numbers"),
    ],
)
def test_a_servers_failure_is_never_a_zero(reward_server, reply, message):
    reward_server[1].append(reply)
    with pytest.raises(UserError, match=message):
        score(reward_server[0] | {"retries": 0})


def test_every_reward_is_tried_before_a_model_loads(make_trainer, monkeypatch):
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", None)
    with pytest.raises(UserError, match=r"prompts\.jsonl:1.*KeyError: 'gold'.*a trial"):
        make_trainer(reward=[tiny.varied, lambda completions, **columns: columns["gold"]])


NOTES_ITS_CALLS = """
import random

def compute_score(solution_str, **_):
    with open({log!r}, "a") as log:
        log.write("x")
    return len(solution_str) + random.random()
"""


def test_a_group_is_scored_while_others_generate_and_gets_the_same_rewards(make_trainer, tmp_path, monkeypatch):
    log = tmp_path / "calls"
    (tmp_path / "notes.py").write_text(NOTES_ITS_CALLS.format(log=str(log)))
    settings = (f"reward.fn={tmp_path}/notes.py", "reward.isolate=true", "rollout.max_tokens=60", "train.steps=1")
    trainer, scored_meanwhile = make_trainer(*settings, "algo.name=grpo", reward=None), []
    log.write_text("")
    advance, ended = trainer.run.predictor.engine.advance, []

    def waits_before_the_last():
        ended.extend(finished := advance())
        if finished and len(ended) == 12:
            deadline = time.monotonic() + 30
            while not log.read_text() and time.monotonic() < deadline:
                time.sleep(0.05)
            scored_meanwhile.append(len(log.read_text()))
        return finished

    monkeypatch.setattr(trainer.run.predictor.engine, "advance", waits_before_the_last)
    trainer.fit()
    assert 0 < scored_meanwhile[0] < 12 == len(log.read_text())
    late = make_trainer(*settings, "algo.name=grpo", reward=None)
    for reward, _ in late.run.task.rewards.terms.values():
        reward.samples_per_start = None
    late.fit()
    early_rows, late_rows = (tiny.read_lines(each.output / "rollouts/step-1.jsonl") for each in (trainer, late))
    assert early_rows == late_rows


def test_a_failure_is_not_an_abstention():
    def fails(solution_str):
        return 1 / len(solution_str)

    def abstains(solution_str):
        return -1 if solution_str else None

    def constant(solution_str):
        return 2

    assert score(constant, fails, texts=("a", ""), on_error="skip") == [3, None]
    assert score(constant, abstains, texts=("a", ""), on_error="skip") == [1, 2]


def test_the_configs_keys_apply_to_functions_from_python():
    def one(completions, bonus=0):
        return [1 + bonus]

    def ten(completions):
        return [10]

    here = {"isolate": False}
    assert score(here | {"weight": 1}, here | {"weight": 0.5}, one, ten, texts=["a"]) == [6]
    assert score(here | {"fn": "exact", "weight": 2, "kwargs": {"bonus": 3}}, one, texts=["a"]) == [8]
    with pytest.raises(UserError, match="lists 2 rewards, and Trainer was given 3"):
        score(here, here, one, one, ten)


def test_a_reward_past_float32_is_said_plainly():
    with pytest.raises(UserError, match=r"1e\+308 for d\.jsonl:7, past the limit"):
        score(lambda completions: [1e308] * 4)


def test_a_server_is_left_alone_for_as_long_as_it_asks(reward_server):
    source, script, _ = reward_server
    script += [429, '{"rewards": 1.0}']
    began = time.monotonic()
    assert score(source, texts=["a"]) == [1] and time.monotonic() - began >= 1.5


def test_requests_are_bounded_and_several_run_at_a_time(reward_server, capsys):
    (source, script, requests), meeting = reward_server, threading.Barrier(3, timeout=20)
    texts, source = ["x" * n for n in range(6)], source | {"timeout": 30}
    expected = [len(f"19 + 4 ={text}</s>") for text in texts]

    def together(request):
        meeting.wait()
        return json.dumps({"rewards": list(map(len, request["query"]))})

    script += [together] * 3
    assert score(source | {"batch_size": 2}, texts=texts) == expected and len(requests) == 3
    script += [lambda request: json.dumps({"rewards": len(request["query"][0])})] * 7  # as OpenRLHF's own does
    assert score(source, texts=texts) == expected and "one at a time" in capsys.readouterr().out


@pytest.mark.parametrize("with_embeddings", [False, True])
def test_a_lora_classifier_scores_as_peft_does(model_folder, tmp_path, with_embeddings):
    base = CLASSIFIER.from_pretrained(model_folder(), num_labels=1)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=2)).to(tiny.DEVICE).eval()
    tiny.perturb(model, 0.1)
    if with_embeddings:
        model.get_input_embeddings().weight.data.mul_(2)
    model.save_pretrained(tmp_path, save_embedding_layers=with_embeddings)
    expected = [model(tiny.ids([tiny.tokenizer().encode(text)])).logits.item() for text in TEXTS]
    assert score({"model": str(tmp_path), "input": "response"}) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("style", ["trl", "verl", "openrlhf"])
def test_another_tools_files_train_with_only_their_paths(make_trainer, style):
    folder = ROOT / "examples" / style
    metrics = make_trainer(
        f"data.train={folder}/prompts.jsonl", f"reward.fn={folder}/rewards.py", "reward.isolate=true", reward=None
    ).fit()
    own = {"trl": "names_the_capital", "verl": "compute_score/acc", "openrlhf": "reward_func/characters"}[style]
    assert f"reward/{own}" in metrics and metrics["reward/unscored"] == 0


def test_every_convention_gets_the_rows_columns():
    def one(solution_str, tests):
        return solution_str in tests

    def with_the_rest(solution_str, ground_truth, **columns):
        return solution_str in columns["tests"] and ground_truth == "23"

    def with_defaults(solution_str, tests=(), hint="none"):
        return solution_str in tests and hint == "none"

    def batched(solution_strs, tests):
        return list(map(one, solution_strs, tests))

    def by_position(queries, prompts, labels, tests):
        return list(map(one, TEXTS, tests))

    columns = {"Tests": ["23", "x"], "hint": None, "ground_truth": "a column does not replace the answer"}
    for function in (one, with_the_rest, with_defaults, batched, by_position):
        assert score(function, columns=columns) == [1, 0, 0, 1]
    assert score(one, columns=columns, kwargs={"tests": [""]}) == [0, 0, 1, 0]
    with pytest.raises(UserError, match=r"needs the argument 'tests'.*Did you mean 'test'"):
        score(one, columns={"test": []})


@pytest.mark.parametrize("saved", ["['23', 'x']", '["23", "x"]', "['23' 'x']"])
def test_a_list_in_a_csv_cell_holds_alternatives(saved):
    assert score({"fn": "exact"}, answer=saved, texts=["23", "x", saved, "23x"], place="d.csv:7") == [1, 1, 1, 0]
    assert score({"fn": "exact"}, answer=saved, texts=["23", saved]) == [0, 1]  # JSON could have held a list


def test_misspelt_token_rewards_are_refused_in_the_trial():
    rewards = Rewards([RewardConfig(isolate=False)], [lambda solution_str: {"score": 0, "token_reward": [1.0]}])
    with pytest.raises(UserError, match=r"would not be trained on.*Did you mean 'token_rewards'"):
        rewards.try_on(Prompt("d.jsonl:7", "a", "a", [0], {}, None, None), 2, lambda text: [0], None)


@pytest.fixture
def answering(monkeypatch):
    """Makes a reward source whose server is a mock that gives each request to `reply`."""

    def source(reply, url="http://127.0.0.1/reward"):
        monkeypatch.setattr(httpx, "AsyncClient", functools.partial(CLIENT, transport=httpx.MockTransport(reply)))
        return {"url": url, "retries": 0, "timeout": 0.3}

    return source


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (400, b"labels must be numbers", '400 Bad Request, on try 1. It said: "labels must be numbers"'),
        (422, b'{"detail": "caf\\u00e9 is too long"}', "422 .*café is too long"),
        (503, b"out of\n\x1b\xff memory", "503 .*out of . memory"),
        (200, b'{"error": "no model is loaded"}', "not JSON with .*no model is loaded"),
        (500, b"x" * 10**6, r'said: "x{500}\.\.\."$'),
        (404, b"", r"404 Not Found, on try 1\.$"),
    ],
    ids=range(6),
)
def test_a_servers_reason_is_quoted(answering, status, body, message):
    with pytest.raises(UserError, match=message):
        score(answering(lambda request: httpx.Response(status, content=body)))


def test_a_reason_that_never_ends_keeps_its_status(answering):
    async def stalls():
        yield b"bad labels"
        await asyncio.sleep(60)

    with pytest.raises(UserError, match=r"400 Bad Request.*bad labels"):
        score(answering(lambda request: httpx.Response(400, content=stalls())))


def test_a_reason_that_echoes_the_request_shows_no_credential(answering):
    def echoes(request):
        return httpx.Response(401, json=[request.headers["authorization"], request.url.params["key"], "hunter22"])

    with pytest.raises(UserError, match=re.escape('["Basic <hidden>", "<hidden>", "<hidden>"]')):
        score(answering(echoes, "http://me:hunter22@127.0.0.1/reward?key=open-sesame"))


class MakesItsPrompt:
    def reset(self, row):
        return "From reset"

    def step(self, action):
        return Step(done=True)


def test_a_reward_model_reads_the_prompt_that_reset_made(make_trainer, tmp_path):
    model = tiny.model(auto_class=transformers.AutoModelForSequenceClassification, num_labels=1)
    model.save_pretrained(tmp_path / "judge"), tiny.tokenizer(None).save_pretrained(tmp_path / "judge")
    words = (f"reward.model={tmp_path}/judge", "train.steps=1", "env.isolate=false")
    trainer = make_trainer(*words, reward=None, environment=MakesItsPrompt)
    trainer.fit()
    row = tiny.read_lines(trainer.output / "rollouts/step-1.jsonl")[0]
    expected = model(tiny.ids([tiny.tokenizer().encode("From reset" + row["response"])])).logits.item()
    assert row["reward"] == pytest.approx(expected, abs=1e-4)
