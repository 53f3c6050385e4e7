"""Configs and the command line."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from processes import ROOT

from rlhf import UserError, load_config
from rlhf.cli.main import main
from rlhf.config.keys import leaf_keys
from rlhf.data.columns import load_rows

MINIMAL = {"model": {"path": "m"}, "data": {"train": "d.jsonl"}}


@pytest.mark.parametrize(
    "path", [*sorted(ROOT.glob("configs/*.yaml")), ROOT / "rlhf/cli/demo.yaml"], ids=lambda p: p.name
)
def test_every_recipe_loads_with_its_data(path):
    config = load_config(path)
    built_in = [source for source in config.data.train + (config.data.eval or ()) if source.startswith("builtin:")]
    assert config.reward and (load_rows(built_in, config.data, needs_answer=False) or "full size" in path.read_text())


def test_overrides_as_people_type_them():
    words = ["+train.lr=1e-6", "--seed=3", "wandb.mode=off", "output=my runs/a=b: c", "wandb.name=007"]
    words += ["rollout.offload=off", "data.train=[a.csv,b.csv]", "rollout.stop=###"]
    config = load_config(MINIMAL, [*words, "rollout.vllm.enforce_eager=true", "train.zero_stage=2"])
    assert (config.train.lr, config.seed, config.wandb.mode) == (1e-6, 3, "disabled")
    assert (config.output, config.wandb.name, config.rollout.offload) == ("my runs/a=b: c", "007", False)
    assert (config.data.train, config.rollout.stop) == (("a.csv", "b.csv"), ("###",))
    assert (config.rollout.vllm, config.train.zero_stage) == ({"enforce_eager": True}, 2)


@given(st.text("ab /=:#,.-0é[{", min_size=1))
def test_a_path_stays_as_typed(path):
    assert load_config(MINIMAL, [f"model.path={path}"]).model.path == path


def test_later_sources_win_and_defaults_follow_the_algorithm(tmp_path):
    (tmp_path / "a.yaml").write_text("reward: {fn: exact}\ntrain:\n  lr: 3e-5\n  steps: 7\neval:\n")
    (tmp_path / "b.yaml").write_text("reward: [{fn: gsm8k}, {model: rm}]\ntrain: {steps: 9}\nalgo: {name: grpo}\n")
    config = load_config([MINIMAL, tmp_path / "a.yaml", tmp_path / "b.yaml"], ["reward.1.weight=0.5"])
    assert (config.train.lr, config.train.steps, config.rollout.samples) == (3e-5, 9, 8)
    assert [(source.fn, source.weight) for source in config.reward] == [("gsm8k", 1), (None, 0.5)]


def test_an_override_moves_between_one_reward_and_several():
    one, several = "reward={fn: math}", "reward=[{fn: exact}, {fn: length}]"
    assert [source.fn for source in load_config(MINIMAL, [one, several]).reward] == ["exact", "length"]
    assert [source.fn for source in load_config(MINIMAL, [several, one]).reward] == ["math"]
    with pytest.raises(UserError, match=r"reward is a list.* reward\.0\.fn"):
        load_config(MINIMAL, [several, "reward.fn=math"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {steps: 1", "not valid YAML"),
        ("seed: 1\nseed: 2", "duplicate key"),
        ("- a", "mapping"),
        ("train.steps: 3", "nested keys"),
        ("trainer: {steps: 3}", "Did you mean 'train.steps'"),
        ("model: gpt2", "model.path"),
    ],
)
def test_a_broken_config_file_is_named(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config([MINIMAL, tmp_path / "c.yaml"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train.stpes=3", "Unknown key 'train.stpes'. Did you mean 'train.steps'?"),
        ("train.learning_rate=3", "Did you mean 'train.lr'?"),
        ("lr=3", "Did you mean 'train.lr'?"),
        ("reward.lable=a", "Did you mean 'reward.label'?"),
        ("rollout.engine=vllm rollout.vllm.enforce_eagre=true", "Did you mean 'enforce_eager'?"),
        ("checkpoint.evry=3", "Did you mean 'checkpoint.every'?"),
        ("train.steps=many", "train.steps is 'many'"),
        ("train.steps=true", "train.steps is True"),
        ("--train.steps 2", "Write it as train.steps=VALUE"),
        ("train.steps", "Settings are written key=value"),
        ("rollout.engine=vlm", "should be 'auto', 'vllm', 'hf' or"),
        ("train.lr=nan", "train.lr"),
        ("algo.name=grpo rollout.samples=1", "rollout.samples must be 2 or more"),
        ("rollout.temperature=0", "rollout.temperature above 0"),
        ("rollout.max_tokens=128", "context of 128"),
        ("rollout.tensor_parallel=2", "must divide the number of processes"),
        ("reward=null", "There is no reward"),
        ("{root}/configs/ppo_sentimnt.yaml", "Did you mean '{root}/configs/ppo_sentiment.yaml'?"),
        ("data.train={tmp}/prompt.jsonl", "Did you mean '{tmp}/prompts.jsonl'?"),
        ("data.eval=builtin:adition", "Did you mean 'builtin:addition'?"),
        ("data.prompt_key=promt", "Did you mean 'prompt'?"),
        ("data.answer_key=anser", "Did you mean 'answer'?"),
        ("data.chat_template=chatml", "neither a file nor a template"),
        ("model.path={model}x", "Did you mean '{model}'?"),
        ("model.path={tmp}", "no config.json"),
        ("critic.path={model}x", "critic.path"),
        ("model.adapter={tmp}", "not a PEFT folder"),
        ("output={tmp}/prompts.jsonl", "output: cannot write"),
    ],
)
def test_a_mistake_is_one_message_before_any_model_loads(
    settings_for, model_folder, tmp_path, capsys, monkeypatch, words, message
):
    places = {"root": ROOT, "tmp": tmp_path, "model": model_folder()}
    arguments = settings_for("reward.fn=exact", *words.format(**places).split())
    capsys.readouterr()
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", None)
    with pytest.raises(SystemExit) as stop:
        main(["ppo", *arguments])
    (line,) = capsys.readouterr().err.strip().splitlines()
    assert stop.value.code == 2 and line.startswith("rlhf: error: ") and message.format(**places) in line


def test_a_misspelt_lora_target_is_named(make_trainer):
    with pytest.raises(UserError, match="Did you mean 'v_proj'"):
        make_trainer("model.lora.rank=4", "model.lora.targets=[q_proj,v_prj]")


def test_the_version(capsys):
    main(["--version"])
    assert re.fullmatch(r"rlhf-hybrid \d+\.\d+\.\d+\n", capsys.readouterr().out)


def test_help_lists_every_key_and_imports_nothing_heavy():
    heavy = "{'torch', 'vllm', 'deepspeed', 'ray', 'wandb'}"
    code = "import sys; from rlhf.cli.main import main; main(['ppo', '--help'])\n"
    code += f"assert not {heavy} & set(sys.modules)"
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert all(f"  {key}=" in shown for key in leaf_keys()) and "train.steps=100" in shown
