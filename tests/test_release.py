"""Every public name, key, command and metric of a release still works, and its checkpoints resume.

released/2008524.json was written by running that commit, and is never made again.
"""

import inspect
import json
import shutil
from functools import reduce
from pathlib import Path

import pytest
import tiny

import rlhf
from rlhf import Trainer, load_config

TESTS = Path(__file__).parent
RELEASED = json.loads((TESTS / "released/2008524.json").read_text())


def parameters(function):
    return [
        [name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for name, each in inspect.signature(function).parameters.items()
    ]


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_public_name_takes_the_same_arguments(name):
    found, released = reduce(getattr, name.split("."), rlhf), RELEASED["names"][name]
    if released is None:  # an exception or a property
        assert isinstance(found, type | property)
        return
    now = parameters(found)
    assert [each for each in now if each in released] == released
    assert all(kind == "KEYWORD_ONLY" and default for _, kind, default in (e for e in now if e not in released))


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
    from rlhf.cli.main import main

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


def test_a_checkpoint_of_the_release_resumes(tmp_path, monkeypatch):
    shutil.copytree(TESTS / "fixtures/format-2", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    with Trainer(load_config("run/config.yaml", ["train.steps=3"])) as trainer:
        assert trainer.step == 2
        assert trainer.fit()["step"] == 3
