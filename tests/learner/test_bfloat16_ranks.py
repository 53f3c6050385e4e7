"""Two ranks in bfloat16 against one plain float32 pass. The test runs this file under torchrun."""

import json
import os
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from processes import ranks, run
from safetensors.torch import load_file

from rlhf import Trainer, load_config
from rlhf.types import Trajectory

SETTINGS = "algo.name=grpo algo.importance_cap=null model.dtype=bfloat16 train.steps=1 train.max_grad_norm=0"
LAYOUTS = [f"train.zero_stage={stage} train.micro_batch_tokens=40" for stage in range(4)]


def train(words):
    """Keeps what the reward saw, from which the reference is worked out."""

    def reward(prompts, completion_ids):
        rewards = tiny.varied(completion_ids)
        seen[:] = zip(prompts, completion_ids, rewards, strict=True)
        return rewards

    seen = []
    with Trainer(load_config(None, words), reward=reward) as trainer:
        trainer.fit()
    (trainer.output / f"sampled-{os.environ['RANK']}.json").write_text(json.dumps(seen))


def saved_gradient(folder, names):
    """After one update, Adam's first moment is (1 - beta1) times the gradient."""
    parts = defaultdict(dict)
    for path in folder.glob("checkpoint-1/resume/policy.exp_avg.*.safetensors"):
        for key, tensor in load_file(path).items():
            name, _, start = key.rpartition("@")
            parts[name][int(start)] = tensor
    return torch.cat([part for name in names for _, part in sorted(parts[f"model.{name}"].items())]) / (1 - 0.9)


def plain_gradient(folder):
    model, tokenizer, groups = tiny.model().bfloat16().float(), tiny.tokenizer(), defaultdict(list)
    for rank in range(2):
        sampled = json.loads((folder / f"sampled-{rank}.json").read_text())
        assert sampled  # or one rank would have done all the work
        for prompt, ids, reward in sampled:
            groups[prompt].append((Trajectory(tokenizer.encode(prompt), ids, [True] * len(ids), [], "eos"), reward))
    terms = []
    for group in groups.values():
        rewards = np.array([reward for _, reward in group])
        for trajectory, reward in group:
            advantage = (reward - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)
            terms.append(-advantage * tiny.plain_logprobs(model, trajectory))
    torch.cat(terms).mean().backward()
    return {name: parameter.grad.flatten().cpu() for name, parameter in model.named_parameters()}


@pytest.mark.ranks(2)
@pytest.mark.wide
def test_two_ranks_in_bfloat16_have_the_gradient_of_a_plain_float32_pass(settings_for, tmp_path):
    folders = [tmp_path / f"zero-{stage}" for stage in range(len(LAYOUTS))]
    runs = [
        settings_for(*f"{SETTINGS} {layout} reward.isolate=false".split(), f"output={folder}")
        for layout, folder in zip(LAYOUTS, folders, strict=True)
    ]
    (tmp_path / "runs.json").write_text(json.dumps(runs))
    run(*ranks(2), __file__, tmp_path / "runs.json")
    for folder in folders:
        by_name = plain_gradient(folder)
        expected, ours = torch.cat(list(by_name.values())), saved_gradient(folder, by_name)
        assert (ours - expected).norm() < 0.04 * expected.norm(), folder.name
        assert ours @ expected / (expected @ expected) == pytest.approx(1, abs=0.01), folder.name


if __name__ == "__main__":
    for words in json.loads(Path(sys.argv[1]).read_text()):
        train(words)
    torch.distributed.destroy_process_group()
