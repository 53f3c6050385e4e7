"""A secret is planted in each place that can hold one, and looked for in everything that is written or printed."""

import base64
import json
import os

import pytest
import tiny
from processes import finish, start

from rlhf import Environment, Step, UserError, load_config
from rlhf.config import secrets
from rlhf.config.secrets import as_yaml, comparable, shown, without_credentials
from rlhf.jobs.evaluate import evaluate
from rlhf.jobs.score import score
from rlhf.utils.redact import redacted, without_known_secrets

REWARD = """
def judge(completion_ids, api_key, **others):
    return [{"score": sum(ids) % 7, "reply": f"asked with {api_key}"} for ids in completion_ids]

def failing(completions, api_key, **others):
    raise RuntimeError(f"401 for the key {api_key}")
"""
ENVIRONMENT = """
from rlhf import Environment, Step

class Once(Environment):
    def __init__(self, **options):
        pass

    def step(self, action):
        return Step(done=True)
"""


def planted(tmp_path, url, mark):
    (tmp_path / "judge.py").write_text(REWARD)
    (tmp_path / "once.py").write_text(ENVIRONMENT)
    kwargs = {
        "api_key": f"{mark}-key",
        "headers": {"Authorization": f"Bearer {mark}-header"},
        "x": "${oc.env:MY_TOKEN}",
    }
    rewards = [
        {"url": url.replace("//", f"//user:{mark}-password@") + f"?key={mark}-query", "retries": 0, "timeout": 30},
        {"fn": f"{tmp_path}/judge.py:judge", "kwargs": kwargs},
    ]
    return [
        f"reward={json.dumps(rewards)}",
        f"env.path={tmp_path}/once.py:Once",
        f"env.kwargs.database=postgres://me:{mark}-database@host/db",
        f"data.chat_template_kwargs.password={mark}-template",
    ]


def assert_nowhere(folder, printed):
    written = {str(path): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    for name, content in (written | {"the terminal": printed.encode()}).items():
        assert b"PLANTED" not in content and base64.b64encode(b"user:PLANTED") not in content, name
    return written


def test_a_run_writes_and_prints_no_secret(settings_for, reward_server, tmp_path):
    source, script, _ = reward_server
    script += ['{"rewards": [1, 0]}'] * 2 + [401]
    words = settings_for(*planted(tmp_path, source["url"], "PLANTED"), "rollout.prompts=1", "rollout.samples=2")
    words += [f"output={tmp_path}/run", "wandb.mode=offline", "train.deepspeed.comet.api_key=PLANTED-comet"]
    variables = {"MY_TOKEN": "PLANTED-variable", "HF_TOKEN": "PLANTED-hub"}
    printed = finish(start("-m", "rlhf", "grpo", *words, variables=variables), status=2)
    assert "answered 401" in printed
    printed += finish(start("-m", "rlhf", "report", tmp_path / "run"))
    names = " ".join(assert_nowhere(tmp_path / "run", printed))
    assert all(name in names for name in ("report.html", "config.yaml", "run.json", ".wandb", "step-1.jsonl"))


def test_only_the_credentials_may_change(make_trainer, reward_server, tmp_path, monkeypatch, capfd):
    source, script, _ = reward_server
    script += ['{"rewards": [1, 0]}'] * 20
    small = ("rollout.prompts=1", "rollout.samples=2", f"output={tmp_path}/run")

    def trainer(mark, *more):
        monkeypatch.setenv("MY_TOKEN", f"{mark}-variable")
        return make_trainer(*planted(tmp_path, source["url"], mark), *small, *more, reward=None)

    trainer("PLANTED", "train.steps=1").fit()
    assert trainer("PLANTED2").fit()["step"] == 2
    for change, message in {
        "reward.1.kwargs.scale=2": r"reward\.kwargs was",
        f"reward.0.url={source['url']}/other": r"reward\.url was",
        "env.kwargs.database=postgres://me:PLANTED@elsewhere/db": r"env\.kwargs was",
        f"reward.1.fn={tmp_path}/judge.py:failing": "401 for the key <hidden>",
    }.items():
        with pytest.raises(UserError, match=message) as refusal:
            trainer("PLANTED3", change)
        assert "PLANTED" not in str(refusal.value)
    assert_nowhere(tmp_path / "run", "".join(capfd.readouterr()))


@pytest.mark.parametrize(
    "word",
    [
        "reward.url=ftp://user:PLANTED@host",
        "reward.kwargs=[PLANTED]",
        "reward.kwarg.api_key=PLANTED",
        "reward=http://host/?key=PLANTED",
    ],
)
def test_a_mistake_beside_a_secret_does_not_echo_it(word):
    with pytest.raises(UserError) as refusal:
        load_config(None, [word])
    assert "PLANTED" not in str(refusal.value)


def test_a_written_config_asks_for_what_was_left_out_and_keeps_references(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "PLANTED-variable")
    config = load_config(None, ["reward.kwargs.api_key=${oc.env:JUDGE_KEY}", "reward.kwargs.eos_token=</s>"])
    (tmp_path / "a.yaml").write_text(as_yaml(config))
    assert load_config(tmp_path / "a.yaml").reward == config.reward
    assert comparable(config.model_dump(), config)["reward"][0]["kwargs"] == {"eos_token": "</s>"}
    others = load_config(None, ["rollout.vllm.hf_token=PLANTED", "ray.address=ray://a:PLANTED@host"])
    (tmp_path / "b.yaml").write_text(as_yaml(others))
    assert_nowhere(tmp_path, repr(config) + repr(others))
    with pytest.raises(UserError, match=r"rollout\.vllm\.hf_token holds a secret"):
        load_config(tmp_path / "b.yaml")


def test_a_batch_job_writes_no_secret(reward_server, tmp_path, capfd):
    source, script, _ = reward_server
    script += ['{"rewards": [1]}'] * 4
    rows = tiny.write_lines(tmp_path / "in.jsonl", [{"prompt": "a", "response": "b"}])
    words = [f"data.input={rows}", f"output={tmp_path}/out/a.jsonl"]
    for mark in ("PLANTED", "PLANTED2"):
        score(load_config(None, [*words, f"reward.url={source['url']}?token={mark}"]))
    with pytest.raises(UserError, match=r"reward\.url was .*/reward.* and is now .*/reward2"):
        score(load_config(None, [*words, f"reward.url={source['url']}2?token=PLANTED"]))
    assert_nowhere(tmp_path / "out", "".join(capfd.readouterr()))


@pytest.mark.parametrize(
    "kwargs",
    [
        {"api_key_judge": "PLANTED"},
        {"PGPASSWORD": "PLANTED"},
        {"token_for_search": "PLANTED-0123456789"},
        {"clientSecrets2": {"judge": ["PLANTED"]}},
        {"dsn": "host=db password=PLANTED dbname=kept"},
        {"dsn": "host=db password = 'two PLANTED' dbname=kept"},
        {"store": "AccountName=kept;AccountKey=PLANTED+a/b==;EndpointSuffix=net"},
        {"odbc": "Server=kept;Pwd=two PLANTED;"},
        {"jdbc": "jdbc:sqlserver://kept;user=me;password=PLANTED"},
        {"mysql": "me:PLANTED@tcp(kept:3306)/db"},
        {"options": '{"model": "kept", "api_key": "PLANTED"}'},
        {"command": "serve --api-key PLANTED --name kept"},
        {"command": ["serve", "--api-key", "PLANTED", "kept"]},
        {"header": "X-Api-Key: PLANTED-0123456789"},
    ],
    ids=lambda kwargs: next(iter(kwargs)),
)
def test_a_credential_is_found_by_its_name_or_inside_a_text(kwargs):
    config = load_config({"env": {"kwargs": kwargs}})
    facts = comparable({"env.kwargs": kwargs}, config)
    for text in (as_yaml(config), str(shown(config)), str(facts)):
        assert "PLANTED" not in text and ("kept" in text) == ("kept" in str(kwargs))
    rotated = json.loads(json.dumps(kwargs).replace("PLANTED", "PLANTED2"))
    assert facts == without_credentials(facts) == comparable({"env.kwargs": rotated}, config)
    assert "PLANTED" not in redacted(f"could not connect with {kwargs}")


def test_what_is_no_credential_stays(monkeypatch, tmp_path):
    kwargs = {"max_tokens": 4096, "token_budget": 4096, "api_key_env": "JUDGE_KEY", "key_points": "three of them"}
    kwargs |= {"hf_tokenizer": "Qwen/Qwen2.5-0.5B", "prompt": "Write key=value pairs. The password: is a word."}
    assert shown(load_config({"env": {"kwargs": kwargs}}))["env"]["kwargs"] == kwargs
    load_config(None, ["reward.kwargs.key=answer", "reward.kwargs.password=7319"])
    sample = {"response": "The answer is 273190, from ssh://git@host."}
    assert without_known_secrets([sample, "PIN 7319"]) == [sample, "PIN <hidden>"]
    monkeypatch.setenv("DB", "PLANTED-in-a-text")
    config = load_config({"env": {"kwargs": {"dsn": "host=db password=${oc.env:DB}"}}})
    (tmp_path / "a.yaml").write_text(as_yaml(config))
    assert load_config(tmp_path / "a.yaml").env == config.env


class Quotes(Environment):
    def __init__(self, **options):
        self.options = options

    def reset(self, row):
        self.fails = row["prompt"].startswith("The river")

    def step(self, action):
        if self.fails:
            raise RuntimeError(f"401 for {os.environ['OPENAI_API_KEY']}")
        return Step(self.options["api_key"], reward=len(action))


def test_a_secret_that_an_episode_quotes_is_not_logged(make_trainer, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("OPENAI_API_KEY", "PLANTED-never-in-a-config")
    settings = ("env.kwargs.api_key=PLANTED-k", "env.max_turns=2", "env.turn_tokens=2", "rollout.max_tokens=30")
    settings += (f"data.eval={tmp_path}/prompts.jsonl", "env.on_error=skip", "rollout.prompts=4", "train.steps=1")
    trainer = make_trainer(*settings, environment=Quotes)
    trainer.fit()
    written = assert_nowhere(trainer.output, "".join(capfd.readouterr()))
    for name in ("rollouts/step-1.jsonl", "evals/step-0.jsonl"):
        text = written[str(trainer.output / name)]
        assert b'"content": "<hidden>"' in text and b"401 for <hidden>" in text


def test_evaluate_hides_a_secret_that_only_the_worker_has_loaded(run_job, tmp_path, capfd):
    code = ENVIRONMENT.replace("Step(done=True)", "Step(os.environ['SEARCH_TOKEN'], reward=1)")
    (tmp_path / "loads.py").write_text(f"import os\nos.environ['SEARCH_TOKEN'] = 'PLANTED-dotenv'\n{code}")
    settings = (f"env.path={tmp_path}/loads.py:Once", "env.max_turns=2", "env.turn_tokens=2", "rollout.max_tokens=30")
    run_job(evaluate, "out", *settings, rows=[{"prompt": "a"}])
    assert b"<hidden>" in b"".join(assert_nowhere(tmp_path / "out", "".join(capfd.readouterr())).values())


def test_a_run_resumes_although_it_stored_a_credential_that_is_now_recognised(make_trainer, tmp_path, monkeypatch):
    def reward(completion_ids, **_):
        return tiny.varied(completion_ids)

    settings = ("reward.kwargs.api_key_judge=PLANTED", "reward.kwargs.dsn=host=db password=PLANTED")
    settings += (f"output={tmp_path}/run",)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(secrets, "_with_other_credentials_masked", lambda values, _: values)
        make_trainer(*settings, "train.steps=1", reward=reward).fit()
    assert "PLANTED" in (tmp_path / "run/run.json").read_text()
    assert make_trainer(*settings, reward=reward).fit()["step"] == 2
    rewritten = "".join((tmp_path / "run" / name).read_text() for name in ("run.json", "config.yaml", "report.html"))
    assert_nowhere(tmp_path / "run/checkpoint-2", rewritten)
