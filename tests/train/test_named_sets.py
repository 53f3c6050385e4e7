"""Several named data sets in one run, each with its own reward and environment."""

import json
from collections import Counter

import pytest
import tiny
import yaml
from judging import judge_server
from shortcuts import wide

from rlhf import Trainer, UserError, load_config
from rlhf.config.datasets import held_out_sets, training_sets, training_weights

CODE = """
from rlhf import Environment, Step

def length(completions, set_name, group_id, log_extra):
    log_extra("told", [f"{name} {group}" for name, group in zip(set_name, group_id)])
    return [len(str(text)) % 5 for text in completions]

def compute_score(solution_str, data_source, set_name):
    assert data_source in ("theirs", set_name)
    return 100 + sum(map(ord, solution_str)) % 7

class Twice(Environment):
    turns = 0
    def step(self, action):
        self.turns += 1
        return Step("?", reward=-10 - len(action) % 3, done=self.turns == 2)

class OnlyTheLast:
    def start(self, rows): self.last = [n for n, row in enumerate(rows) if row["set_name"] == "b"]
    def choose(self, count, size, random): return random.choices(self.last, k=count)
    def observe(self, index, rewards): assert min(rewards) >= 100
    def state_dict(self): return {}
    def load_state_dict(self, state): pass
"""


@pytest.fixture
def sets(tmp_path):
    (code := tmp_path / "mine.py").write_text(CODE)

    def rows(name, **columns):
        return str(
            tiny.write_lines(tmp_path / f"{name}.jsonl", [{"prompt": f"{name} {n}", **columns} for n in range(5)])
        )

    return {
        "a": {"path": rows("a"), "reward": {"fn": f"{code}:length"}, "weight": 2},
        "b": {"path": rows("b", data_source="theirs"), "reward": {"fn": f"{code}:compute_score"}},
        "c": {"path": rows("c"), "env": {"path": f"{code}:Twice", "turn_tokens": 3}},
    }


def run(make_trainer, sets, *more):
    settings = (f"data.train={json.dumps(sets)}", "algo.name=grpo", "rollout.prompts=4", "env.isolate=false")
    return make_trainer(*settings, *more, reward=None)


@pytest.mark.parametrize("more", [(), ("rollout.max_staleness=1", "reward.isolate=true"), wide(("algo.name=ppo",))])
def test_each_set_has_its_share_its_reward_and_its_curve(make_trainer, sets, more):
    held_out = {"b": sets["a"]["path"], "c": sets["c"]["path"], "other": sets["b"] | {"reward": sets["a"]["reward"]}}
    trainer = run(make_trainer, sets, f"data.eval={json.dumps(held_out)}", *more)
    metrics = trainer.fit()
    records = [one for step in (1, 2) for one in tiny.read_lines(trainer.output / f"rollouts/step-{step}.jsonl")]
    assert Counter(record["source"] for record in records) == {"a": 16, "b": 8, "c": 8}
    for record in records:
        name, low, high = {"a": ("length", 0, 4), "b": ("compute_score", 100, 106), "c": ("environment", -24, -20)}[
            record["source"]
        ]
        assert list(record["rewards"]) == [name] and low <= record["reward"] <= high
        assert record["prompt"].startswith(record["source"]) and ("turns" in record) == (name == "environment")
    told = Counter(record["extras"]["length/told"] for record in records if record["source"] == "a")
    assert list(told.values()) == [4] * 4 and all(key.startswith("a ") for key in told)
    assert metrics["sync/logprob_gap"] < 1e-4 and any(key.startswith("reward/source/") for key in metrics)
    evaluation = tiny.read_lines(trainer.output / "evals/metrics.jsonl")[-1]
    assert evaluation["eval/b/reward"] >= 100 and evaluation["eval/c/reward"] <= -20
    assert 0 <= evaluation["eval/other/reward"] <= 4


def test_an_asynchronous_run_resumes_exactly_and_refuses_other_sets(make_trainer, sets, tmp_path):
    del sets["c"]
    settings = ("rollout.max_staleness=1", "train.steps=3", "checkpoint.every=1", "checkpoint.keep=3")
    whole = run(make_trainer, sets, *settings)
    whole.fit()
    whole.close()
    with Trainer(
        load_config(whole.output / "config.yaml", [f"output={tmp_path}/b", f"resume={whole.output}/checkpoint-1"])
    ) as resumed:
        resumed.fit()
        assert tiny.read_lines(resumed.output / "rollouts/step-3.jsonl") == tiny.read_lines(
            whole.output / "rollouts/step-3.jsonl"
        )
    swapped = {"a": sets["a"] | {"reward": sets["b"]["reward"]}, "b": sets["b"] | {"reward": sets["a"]["reward"]}}
    for other, fact in ((swapped, "reward was"), (sets | {"a": sets["a"] | {"weight": 3}}, "data.weights was")):
        with pytest.raises(UserError, match=fact):
            run(make_trainer, other, *settings, f"output={whole.output}")


def test_a_resume_refuses_another_environment_of_a_set(make_trainer, sets):
    first = run(make_trainer, sets, "train.steps=1")
    first.fit()
    first.close()
    with run(make_trainer, sets, f"output={first.output}") as resumed:
        assert resumed.fit()["env/episodes"] == 4
    sets["c"]["env"]["turn_tokens"] = 2
    with pytest.raises(UserError, match="the sets' environments was"):
        run(make_trainer, sets, f"output={first.output}")


def test_a_chooser_sees_each_rows_set(make_trainer, sets, tmp_path):
    chooser = f"data.chooser={tmp_path}/mine.py:OnlyTheLast"
    with pytest.raises(UserError, match=r"remove data\.train\.a\.weight"):
        run(make_trainer, sets, chooser)
    del sets["a"]["weight"]
    metrics = run(make_trainer, sets, chooser, "train.steps=1").fit()
    assert [key for key in metrics if key.startswith("reward/source/")] == ["reward/source/b"]


def test_a_sets_api_key_is_in_no_file_and_its_judges_reasons_are_in_the_report(make_trainer, sets):
    key = "opensesame-0123456789"
    with judge_server() as (url, requests):
        sets["a"]["reward"] = {"judge": url, "api_key": key, "rubric": "Long?"}
        trainer = run(make_trainer, sets, "train.steps=1")
        trainer.fit()
    assert requests[0]["key"] == f"Bearer {key}" and key not in repr(trainer.config)
    assert not [path for path in trainer.output.rglob("*") if path.is_file() and key.encode() in path.read_bytes()]
    assert "judge: It is &lt;b&gt;long" in (trainer.output / "report.html").read_text()


def test_rows_given_to_the_trainer_by_name_keep_their_sets_keys(make_trainer, make_supervised):
    rows = {"x": [{"prompt": "1 +"}], "y": [{"prompt": "2 +", "answer": "no"}]}
    trainer = make_trainer("data.train={y: {reward: {fn: exact}, weight: 2}}", "train.steps=1", train_data=rows)
    assert {"reward/exact", "reward/varied", "reward/source/x"} <= trainer.fit().keys()
    examples = {name: [{"prompt": name, "completion": " yes"}] for name in "xy"}
    assert "train/loss/source/y" in make_supervised("sft", train_data=examples).fit()


def test_what_a_set_leaves_out_comes_from_above():
    config = load_config(
        yaml.safe_load("""
        reward: {judge: "http://judge/v1", api_key: secret-of-one, rubric: Kind, on_error: lowest}
        env: {tools: [python], max_turns: 7}
        data:
          train:
            plain: a.jsonl
            rubric: {path: [b.jsonl, c.jsonl], reward: {rubric: Brief}, env: null, weight: 3}
            other: {path: d.jsonl, reward: {judge: "http://other/v1"}, env: {mcp: "http://tools/mcp"}}
            code: {path: e.jsonl, reward: [{fn: code}, {fn: length}]}
          eval: {rubric: f.jsonl, new: g.jsonl}
        """)
    )
    plain, rubric, other, code = training_sets(config)
    assert (plain.reward, plain.env) == (config.reward, config.env) and training_weights(config) == (1, 3, 1, 1)
    assert rubric.reward[0] == config.reward[0].model_copy(update={"rubric": "Brief"}) and not rubric.env.has_episodes
    assert (other.reward[0].api_key, other.reward[0].rubric, other.reward[0].on_error) == (None, None, "lowest")
    assert (other.env.tools, other.env.mcp, other.env.max_turns) == ((), ("http://tools/mcp",), 7)
    assert [(reward.timeout, reward.on_error) for reward in code.reward] == [(10, "lowest"), (60, "lowest")]
    assert [dataset.reward for dataset in held_out_sets(config)] == [rubric.reward, config.reward]


def test_the_command_line_changes_one_set_or_replaces_them_all():
    given = {"data": {"train": {"a": {"path": "a.jsonl"}, "b": "b.jsonl"}}}
    assert training_weights(load_config(given, ["data.train.a.weight=2"])) == (2, 1)
    assert load_config(given, ["data.train=c.jsonl"]).data.train == ("c.jsonl",)
    assert load_config(given, ["data.train=[c.jsonl]"]).data.train == ("c.jsonl",)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["data.train.a={path: a, wieght: 2}"], "data.train.a: Unknown key 'wieght'. Did you mean 'weight'"),
        (["data.train.a={path: a, reward: {fnn: x}}"], "data.train.a.reward: Unknown key 'fnn'"),
        (["data.train.a={path: a, weight: 0}"], "data.train.a: weight is 0"),
        (["data.train.a={path: a, env: {mcp: x, agent: y}}"], "env.agent and env.mcp are both set"),
        (["data.train={path: a}"], "'path' cannot be one"),
        (["data.train.a=a", "data.weights=[1]"], "its own weight"),
        (["data.eval.a={path: a, weight: 2}"], "evaluated whole"),
        (["data.train.a={path: a, reward: {fn: exact}}", "algo.name=sft"], "which sft does not use"),
    ],
)
def test_a_mistake_in_a_set_is_named(words, message):
    with pytest.raises(UserError, match=message):
        load_config(None, words)


def test_a_set_without_a_reward_or_a_path_is_named(make_trainer, sets):
    with pytest.raises(UserError, match=r"data\.train\.d: There is no reward"):
        run(make_trainer, sets | {"d": sets["a"]["path"]})
    with pytest.raises(UserError, match=r"data\.train\.d\.path is required"):
        run(make_trainer, sets | {"d": {"weight": 1}})
