"""The last release's documented examples run, and its keys, commands and metrics are still there.

The files in released/ were made from those commits, and are never made again.
"""

import json
import re
import runpy
from functools import reduce
from pathlib import Path

import pytest
import tiny

from rlhf import InferEvalModel, Trainer, infer_guard, load_config
from rlhf.cli.main import main

TESTS = Path(__file__).parent
RELEASED = json.loads((TESTS / "released/2008524.json").read_text())
EXAMPLES = dict(re.findall(r"## (.*)\n\n```python\n((?s:.*?))```", (TESTS / "released/b772812.md").read_text()))
CHAT = ("data.chat=true", "data.max_prompt_tokens=90", "rollout.max_tokens=30", "train.steps=1")


@pytest.fixture
def example(clone, monkeypatch):
    """Runs an example as a script in a checkout, with the names that its page takes as given. Returns its names."""

    def ran(name, **given):
        monkeypatch.chdir(clone)
        monkeypatch.setenv("WANDB_MODE", "disabled")
        Path("example.py").write_text(EXAMPLES[name])
        return runpy.run_path("example.py", {"Trainer": Trainer, "infer_guard": infer_guard, **given}, "__main__")

    return ran


@pytest.mark.wide  # today's pages have the same two, which tests/cli runs
@pytest.mark.parametrize(("name", "steps"), [("README 1", 2), ("python 1", 4)])
def test_the_releases_scripts(example, name, steps):
    with example(name)["trainer"] as trainer:
        assert trainer.step == steps and (trainer.output / "final").is_dir()


def test_the_releases_guard(example, settings_for, model_folder):
    model = f"model.path={model_folder(max_position_embeddings=2048)}"
    config = load_config(None, settings_for(model, "reward.fn=length", "train.steps=1", "rollout.max_tokens=60"))
    with example("asynchronous 1", config=config)["trainer"] as trainer:
        ids = tiny.ids([tiny.tokenizer().encode("Once upon a time")])
        made = example("switch 1", trainer=trainer, InferEvalModel=InferEvalModel, input_ids=ids, mask=ids >= 0)
    assert made["texts"] == tiny.greedy(trainer.model, trainer.tokenizer, ["Once upon a time"], 32)
    assert made["ids"].tolist() == trainer.model.generate(ids, max_new_tokens=32).tolist()


def test_the_releases_rewards_environment_and_callback(example, make_trainer):
    callback = example("python 2")["GoodEnough"]()
    assert (
        make_trainer(reward=example("rewards 1")["mentions_answer"], callbacks=[callback]).fit()["embedding_norm"] > 0
    )
    rewards = [example("rewards 2")[name] for name in ("no_commas", "short_turns")]
    environment = example("environments 1")["TryAgain"]
    metrics = make_trainer(*CHAT, "env.turn_tokens=3", reward=rewards, environment=environment).fit()
    assert metrics["reward/short_turns"] < 0 and {"reward/no_commas", "reward/environment"} <= set(metrics)


def test_the_releases_agent(example, make_trainer, tmp_path):
    rows = tiny.write_lines(
        tmp_path / "questions.jsonl", [{"question": "Why?", "answer": ""}, {"question": "So?", "answer": "~" * 40}]
    )
    settings = (*CHAT, f"data.train={rows}", "rollout.prompts=2")
    assert make_trainer(*settings, reward=None, agent=example("agents 1")["agent"]).fit()["reward/mean"] == 0.5


@pytest.mark.parametrize("preset", RELEASED["defaults"])
def test_every_key_has_the_same_default_or_the_changelog_names_it(preset):
    values = load_config(None, [f"algo.name={preset}", "reward.fn=exact"]).model_dump(mode="json")
    values["reward"] = values["reward"][0]
    released = RELEASED["defaults"]["ppo"] | RELEASED["defaults"][preset]  # the others list only what differs
    changed = {key for key, value in released.items() if reduce(dict.get, key.split("."), values) != value}
    assert changed == {"data.max_prompt_tokens"}
    assert all(f"`{key}={released[key]}`" in (TESTS.parent / "CHANGELOG.md").read_text() for key in changed)


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_is_reached_as_the_launch_scripts_reach_it(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([command, "--no-such-flag"])
    assert "Unknown command" not in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main([f"{command}x"])
    assert f"Did you mean '{command}'" in capsys.readouterr().err


@pytest.mark.parametrize("settings", RELEASED["metrics"])
def test_a_run_logs_every_metric(make_trainer, model_folder, settings):
    trainer = make_trainer(*settings.format(model=model_folder()).split())
    trainer.fit()
    logged = {name for row in tiny.read_lines(trainer.output / "metrics.jsonl") for name in row}
    assert logged >= set(RELEASED["metrics"][settings])


def test_a_wheel_gets_every_file_that_is_not_python():
    package = TESTS.parent / "rlhf"
    files = [path for path in package.rglob("*") if path.is_file() and path.suffix not in (".py", ".pyc")]
    setup = (TESTS.parent / "setup.py").read_text()
    assert files and [path for path in files if f'"{path.relative_to(package)}"' not in setup] == []
