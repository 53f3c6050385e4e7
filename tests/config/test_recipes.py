"""The recipes for real hardware: each passes the planner, and runs with a tiny model in place of its own."""

import re

import pytest
import tiny
import transformers
from processes import ROOT

from rlhf import Trainer, load_config
from rlhf.cli.plan import plan_for

RECIPES = [path for path in sorted(ROOT.glob("configs/*.yaml")) if "rlhf plan" in path.read_text()]
# From the models' published configs: width, MLP width, layers, heads, key-value heads, vocabulary, whether tied.
SHAPES = {
    "Qwen/Qwen2.5-0.5B-Instruct": (896, 4864, 24, 14, 2, 151936, True),
    "Qwen/Qwen2.5-7B-Instruct": (3584, 18944, 28, 28, 4, 152064, False),
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B": (3584, 18944, 28, 28, 4, 152064, False),
    "Qwen/Qwen3-30B-A3B": (2048, 6144, 48, 32, 4, 151936, False),
    "Skywork/Skywork-Reward-V2-Qwen3-1.7B": (2048, 6144, 28, 16, 8, 151936, True),
}
MORE = {
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B": {"max_position_embeddings": 131072},
    "Qwen/Qwen3-30B-A3B": {
        **{"model_type": "qwen3_moe", "head_dim": 128},
        **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    },
}
NAMES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)


def with_models(path, folder_of):
    config = load_config(path)
    named = {"model.path": config.model.path, "critic.path": config.critic.path, "reward.model": config.reward[0].model}
    return [f"{key}={folder_of(key, name)}" for key, name in named.items() if name]


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_fits_the_hardware_that_it_names_and_runs(path, model_folder, tmp_path):
    def shape(_, name):
        sizes = {"model_type": "qwen2", **dict(zip(NAMES, SHAPES[name], strict=True))} | MORE.get(name, {})
        transformers.AutoConfig.for_model(**sizes).save_pretrained(tmp_path / name)
        return tmp_path / name

    def small(key, _):
        scorer = {"auto_class": transformers.AutoModelForSequenceClassification, "num_labels": 1}
        return model_folder("qwen2", **(scorer if key == "reward.model" else {}))

    gpus, memory = map(int, re.search(r"--gpus (\d+) --gpu-memory (\d+)", path.read_text()).groups())
    assert plan_for(load_config(path, with_models(path, shape)), gpus, memory, None)[1].fits
    rows = tiny.write_lines(tmp_path / "rows.jsonl", [{"question": "2 + 2?", "answer": "4"}])
    words = [
        f"data.train={rows}",
        f"data.eval={rows}",
        f"output={tmp_path}/run",
        "wandb.mode=disabled",
        "train.steps=1",
        "train.sequence_parallel=1",
    ]
    words += ["rollout.engine=hf", "rollout.tensor_parallel=1", "rollout.prompts=2", "rollout.max_tokens=6"]
    with Trainer(load_config(path, with_models(path, small) + words)) as trainer:
        assert trainer.fit()["step"] == 1 and "at full size" in path.read_text()
