"""The learner by itself, through its public names, against plain torch."""

import copy
import re
from functools import partial

import peft
import pytest
import tiny
import torch
import transformers
from processes import ranks, run
from shortcuts import wide

from rlhf import Learner, OptimizerSettings, UserError, infer_guard
from rlhf.distributed.deepspeed_compat import gathered_model
from rlhf.learner.optimizers import OPTIMIZERS, OptimizerKind

# With a large eps the update follows the gradient's size, and not only its sign.
SETTINGS = OptimizerSettings(lr=0.05, betas=(0.8, 0.9), eps=0.1, weight_decay=0.1, max_grad_norm=0.7)
SGD = OptimizerKind(partial(torch.optim.SGD, momentum=0.9), ("momentum_buffer",))  # it counts no steps itself
LAYOUTS = [
    *({"zero_stage": stage} for stage in range(4)),
    *({"zero_stage": n, "offload_optimizer": True} for n in (2, 3)),
]


def likelihood(rows, outputs):
    return -outputs.logprobs.sum() / 10


def weights_of(learner):
    with gathered_model(learner.model):
        return copy.deepcopy({name: tensor.detach().clone() for name, tensor in learner.model.named_parameters()})


def learner_of(model=None, **options):
    return Learner.from_model(model or tiny.model(), tiny.tokenizer(), micro_batch_tokens=30, **options)


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_calls_add_up_until_the_optimizer_steps(options):
    learner, plain = learner_of(**options), tiny.model()
    adam = torch.optim.AdamW(plain.parameters(), lr=0.05, betas=(0.8, 0.9), eps=0.1, weight_decay=0.1)
    for step in range(2):
        batches = [tiny.random_trajectories(3 * step + number, gaps=True) for number in range(3)]
        for batch in (*batches, []):
            learner.forward_backward(batch, likelihood)
            learner.forward(batches[0])  # a pass without gradients in between changes nothing
            for trajectory in batch:
                (-tiny.plain_logprobs(plain, trajectory).sum() / 10).backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.7)
        adam.step(), adam.zero_grad()
        assert learner.optim_step(SETTINGS) == pytest.approx(norm.item(), rel=1e-4) and norm > 0.7
    torch.testing.assert_close(weights_of(learner), dict(plain.named_parameters()), rtol=0, atol=1e-5)


def test_forward_gives_the_models_log_probabilities_at_the_learners_temperature():
    trajectories = tiny.random_trajectories(0, gaps=True)
    for trajectory, outputs in zip(trajectories, learner_of(temperature=0.7).forward(trajectories), strict=True):
        torch.testing.assert_close(outputs.logprobs, tiny.plain_logprobs(tiny.model(), trajectory, 0.7).detach())


@pytest.mark.parametrize(
    ("saved_stage", "loaded_stage", "optimizer"),
    [(0, 0, OPTIMIZERS["adamw"]), (3, 2, OPTIMIZERS["adamw"]), (2, 0, SGD)],
    ids=["adamw", "adamw-zero", "sgd"],
)
def test_a_saved_learner_goes_on_as_it_would_have(tmp_path, monkeypatch, saved_stage, loaded_stage, optimizer):
    monkeypatch.setitem(OPTIMIZERS, "adamw", optimizer)

    def train(learner, seed):
        learner.forward_backward(tiny.random_trajectories(seed), likelihood)
        learner.optim_step(SETTINGS)

    first = learner_of(zero_stage=saved_stage)
    train(first, 0)
    first.save(tmp_path / "new/saved")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "new/saved").to(tiny.DEVICE)
    torch.testing.assert_close(dict(exported.named_parameters()), weights_of(first), rtol=0, atol=0)
    second = learner_of(tiny.model(seed=5), zero_stage=loaded_stage)
    second.load(tmp_path / "new/saved")
    train(first, 1), train(second, 1)
    torch.testing.assert_close(weights_of(second), weights_of(first), rtol=0, atol=1e-6)
    with pytest.raises(UserError, match="exists already"):
        first.save(tmp_path)
    with pytest.raises(UserError, match=r"not a folder that Learner\.save wrote"):
        second.load(tmp_path)


@pytest.mark.parametrize(("engine", "lora"), [("hf", False), ("vllm", False), wide("vllm", True)])
def test_the_guard_samples_from_the_learners_latest_weights(engine, lora):
    model = peft.get_peft_model(tiny.model(), peft.LoraConfig(r=4, task_type="CAUSAL_LM")) if lora else tiny.model()
    learner = learner_of(model, temperature=0.8)
    for seed in range(2):
        with infer_guard(learner, engine=engine, offload_model=True) as predictor:
            samples = predictor.sample(tiny.PROMPTS, max_tokens=6, temperature=0.8, seed=seed)
            texts = predictor.predict(tiny.PROMPTS, max_tokens=6, temperature=0.8, seed=seed)
            with pytest.raises(UserError, match="takes no top_p"):
                predictor.sample(tiny.PROMPTS, top_p=0.5)
        trajectories = [sample.trajectory for sample in samples]
        outputs = learner.forward_backward(trajectories, likelihood)
        sampled = [logprob for trajectory in trajectories for logprob in trajectory.logprobs]
        assert outputs.logprobs.tolist() == pytest.approx(sampled, abs=1e-4)
        assert texts == [sample.text for sample in samples] and predictor.engine_name == engine
        learner.optim_step(OptimizerSettings(lr=0.02))
    predictor.close()


def test_mistakes_are_named():
    learner = learner_of()
    with pytest.raises(UserError, match="Call forward_backward first"):
        learner.optim_step(SETTINGS)
    with pytest.raises(UserError, match="tensor of one number"):
        learner.forward_backward(tiny.random_trajectories(0), lambda rows, outputs: outputs.logprobs)
    for model, options, message in [
        (tiny.model().half(), {}, "bfloat16 or float32"),
        (None, {"optimizer": "sgd"}, "adamw"),
        (None, {"temperature": 0}, "above 0"),
    ]:
        with pytest.raises(UserError, match=message):
            learner_of(model, **options)


@pytest.mark.wide
@pytest.mark.ranks(2)
@pytest.mark.parametrize("launcher", [(), ranks(2)], ids=["one rank", "two ranks"])
def test_the_example_from_scratch_learns(model_folder, launcher):
    printed = run(*launcher, "examples/grpo_from_scratch.py", model_folder(), "--lr=1e-3")
    first, last = map(float, re.fullmatch(r"reward (\S+) (\S+)", printed.splitlines()[-1]).groups())
    assert "Engine: vllm" in printed and last > 2 * first
