"""The matrix of model families. `make families` runs all of it, and docs/scaling.md has its table."""

import copy
import functools
import itertools
import json
import os
from pathlib import Path

import families
import peft
import pictures
import pytest
import tiny
import torch
import transformers
from safetensors import safe_open
from watching import record_batches, record_gradients

from rlhf import infer_guard
from rlhf.models.vision import tower_parameters
from rlhf.types import trajectories_of

IN_EVERY_TEST_RUN = {
    ("qwen3_5_moe", "full", "hf", "images"),
    ("gemma3", "full", "vllm", "images"),
    ("mixtral", "lora", "vllm", "text"),
    ("deepseek_v3", "full", "hf", "text"),
    ("granitemoehybrid", "full", "hf", "text"),
}


def cells():
    for cell in itertools.product(families.FAMILIES, ("full", "lora"), ("vllm", "hf"), ("text", "images")):
        if cell[-1] == "text" or cell[0] in families.WITH_IMAGES:
            yield pytest.param(*cell, marks=[] if cell in IN_EVERY_TEST_RUN else [pytest.mark.wide])


@pytest.fixture(scope="module")
def family_folder(tmp_path_factory):
    return functools.cache(lambda name: families.save(name, tmp_path_factory.mktemp(name)))


def tensor_shapes(folder):
    with safe_open(Path(folder, "model.safetensors"), "pt") as saved:
        return {name: saved.get_slice(name).get_shape() for name in saved.offset_keys()}


@pytest.mark.parametrize(("name", "weights", "engine", "data"), list(cells()))
def test_a_family_trains(make_trainer, family_folder, tmp_path, capsys, name, weights, engine, data):
    folder, family = family_folder(name), families.FAMILIES[name]
    dtype = family.vllm_dtype if engine == "vllm" else "float32"
    is_exact, has_experts = dtype == "float32", any("experts" in key for key in family.text)
    settings = [f"model.path={folder}", f"model.dtype={dtype}", "algo.name=grpo"]
    falls_back = engine == "vllm" and data == "images" and name in families.TWO_WAY and not tiny.ON_GPU
    settings.append("rollout.engine=auto" if falls_back else f"rollout.engine={engine}")
    settings += ["algo.importance_cap=null", "train.zero_stage=0", "train.lr=3e-3", "rollout.prompts=4"]
    if weights == "lora":
        settings += ["model.lora.rank=4", "train.lr=1.5e-2", f"model.lora.experts={has_experts}"]
    if data == "images":
        settings.append(f"data.train={pictures.write_rows(tmp_path)}")
    before_step_2 = []

    class Snapshot:
        def on_step(self, trainer, metrics):
            if trainer.step == 1:  # an adapter is no longer zero by now
                before_step_2.append(copy.deepcopy(trainer.model.state_dict()))

    trainer = make_trainer(*settings, callbacks=[Snapshot()])
    batches, gradients = record_batches(trainer), record_gradients(trainer)
    trainer.fit()
    policy_model, metrics = trainer.run.models.policy.policy_model, tiny.read_lines(trainer.output / "metrics.jsonl")
    with infer_guard(trainer) as predictor:
        assert predictor.engine_name == ("hf" if falls_back else engine)
        assert falls_back == ("cannot let an image's tokens attend" in capsys.readouterr().out)
        route = "adapter" if getattr(predictor.engine, "adapter_rank", 0) else "merged"
    assert policy_model.fast_paths.packed and policy_model.fast_paths.chunked_head

    # The sync, after an update that would have shown had it been left out.
    assert all(step["sync/logprob_gap"] < (1e-4 if is_exact else 0.03) for step in metrics)
    groups = batches[1].groups
    original = getattr(transformers, json.loads(Path(folder, "config.json").read_text())["architectures"][0])
    plain = original.from_pretrained(folder, attn_implementation="eager").to(tiny.DEVICE)
    logprobs = functools.partial(pictures.plain_logprobs, processor=families.processor(name) if family.tower else None)
    with torch.no_grad():
        stale = [
            logprobs(plain, g.prompt, s.trajectory) - torch.tensor(s.trajectory.logprobs)
            for g in groups
            for s in g.samples
        ]
    assert torch.cat(stale).abs().mean() > (0.01 if is_exact else 0.06)

    # final/ is the class that went in, laid out alike, with its processor and the trained weights.
    final = trainer.output / "final"
    if weights == "lora":
        plain = peft.PeftModel.from_pretrained(plain, final, is_trainable=True).eval()
    else:
        assert json.loads((final / "config.json").read_text())["architectures"] == [original.__name__]
        assert tensor_shapes(final) == tensor_shapes(folder)
        plain = original.from_pretrained(final, attn_implementation="eager", dtype=torch.float32).to(tiny.DEVICE)
    trained = {key for key, parameter in trainer.model.named_parameters() if parameter.requires_grad}
    for key in trained:
        assert torch.equal(plain.get_parameter(key), trainer.model.get_parameter(key).float()), key
    assert not any(parameter.requires_grad for parameter in tower_parameters(trainer.model).values())
    assert has_experts == any(".experts." in key for key in trained)
    if family.tower:
        assert type(transformers.AutoProcessor.from_pretrained(final)) is type(families.processor(name))

    # The gradient of the second step, by GRPO's formula on the model's own forward pass.
    plain.load_state_dict(before_step_2[0])
    tokens = sum(each.action_count for group in groups for each in trajectories_of(group.samples))
    for group in groups:
        rewards = torch.tensor([sample.reward for sample in group.samples])
        for sample, advantage in zip(group.samples, (rewards - rewards.mean()) / (rewards.std() + 1e-6), strict=True):
            (-advantage * logprobs(plain, group.prompt, sample.trajectory).sum() / tokens).backward()
    ours = torch.cat([gradients[1][f"model.{key}"].flatten().float() for key in trained])
    theirs = torch.cat([plain.get_parameter(key).grad.flatten() for key in trained])
    assert (ours - theirs).norm() < (1e-3 if is_exact else 0.25) * theirs.norm()

    if results := os.environ.get("FAMILY_RESULTS"):
        with open(results, "a") as file:
            print(
                json.dumps(
                    {"cell": [name, weights, engine, data], "dtype": dtype, "route": route, "falls_back": falls_back}
                ),
                file=file,
            )
