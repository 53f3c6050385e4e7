"""The command line: its help, and its message for each mistake."""

import re
import subprocess
import sys

import pytest
import transformers
from processes import ROOT

from rlhf.cli.main import main
from rlhf.config.keys import leaf_keys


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


def test_the_version(capsys):
    main(["--version"])
    assert re.fullmatch(r"rlhf-hybrid \d+\.\d+\.\d+\n", capsys.readouterr().out)


def test_help_lists_every_key_and_imports_nothing_heavy():
    heavy = "{'torch', 'vllm', 'deepspeed', 'ray', 'wandb'}"
    code = "import sys; from rlhf.cli.main import main; main(['ppo', '--help'])\n"
    code += f"assert not {heavy} & set(sys.modules)"
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert all(f"  {key}=" in shown for key in leaf_keys()) and "train.steps=100" in shown
