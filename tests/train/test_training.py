"""A run from the user's side: it learns, stops when it cannot, and frees what it held."""

import gc
import math
import weakref

import pytest
import tiny
import torch
from shortcuts import wide

from rlhf import Trainer, UserError, load_config


def low_ids(completion_ids):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]


@pytest.mark.parametrize(
    ("algorithm", "weights", "engine"),
    [
        *(wide("ppo", "full", "vllm"), wide("ppo", "full", "hf")),
        *(wide("ppo", "lora", "hf"), wide("ppo", "lora", "vllm")),
        *(("ppo with a critic", "full", "hf"), wide("ppo with a critic", "full", "vllm")),
        *(wide("ppo with a critic", "lora", "hf"), wide("ppo with a critic", "lora", "vllm")),
        *(("grpo", "full", "hf"), wide("grpo", "full", "vllm")),
        *(("grpo", "lora", "vllm"), wide("grpo", "lora", "hf")),
    ],
)
def test_it_learns(make_trainer, model_folder, algorithm, weights, engine):
    lora = weights == "lora"
    settings = [f"rollout.engine={engine}", f"algo.name={algorithm.split()[0]}", "train.steps=15", "rollout.samples=16"]
    settings += ["model.lora.rank=8", "train.lr=1e-2"] if lora else ["train.lr=5e-3"]
    settings += [f"critic.path={model_folder()}", "critic.lr=1e-3"] if "critic" in algorithm else []
    trainer = make_trainer(*settings, "rollout.max_tokens=2", "algo.kl_coef=0.001", reward=low_ids)

    def chance_of_a_low_id():
        logits = [trainer.model(tiny.ids([trainer.tokenizer.encode(p)])).logits[0, -1] for p in tiny.PROMPTS]
        return torch.stack(logits).softmax(-1)[:, :100].sum(-1).mean().item()

    before = chance_of_a_low_id()
    trainer.fit()
    assert chance_of_a_low_id() > before + (0.08 if lora else 0.3)  # LoRA leaves the random head as it is


def test_an_immediate_end_is_a_one_token_action(make_trainer, tmp_path):
    model = tiny.model()
    model.generation_config.eos_token_id = list(range(tiny.VOCABULARY))
    model.save_pretrained(tmp_path / "silent")
    tiny.tokenizer().save_pretrained(tmp_path / "silent")
    metrics = make_trainer(f"model.path={tmp_path}/silent", "rollout.engine=vllm").fit()
    assert (metrics["response/tokens_mean"], metrics["response/truncated"]) == (1, 0)
    assert math.isfinite(metrics["policy/loss"]) and metrics["policy/grad_norm"] > 0


@pytest.mark.wide
def test_two_trainers_in_one_process_and_a_dropped_one_is_freed(settings_for):
    from rlhf import Trainer, load_config

    engines = []
    for model in ("llama", "gpt2"):
        trainer = Trainer(load_config(None, settings_for("rollout.engine=vllm", model=model)), reward=tiny.varied)
        gc.collect()
        assert trainer.fit()["sync/logprob_gap"] < 1e-4
        engines.append(weakref.ref(trainer.run.predictor.engine))
    assert engines[0]() is None
    trainer.close()
    assert torch.distributed.is_initialized()


@pytest.mark.parametrize("stage", range(4))
def test_a_trainer_that_is_let_go_frees_its_weights_and_optimizer(settings_for, stage):
    with Trainer(load_config(None, settings_for(f"train.zero_stage={stage}", "reward.fn=length"))) as trainer:
        trainer.fit()
    held = [weakref.ref(trainer.run.models.policy.torch_optimizer), weakref.ref(next(trainer.model.parameters()))]
    del trainer
    gc.collect()
    gc.collect()
    assert [each() for each in held] == [None, None]


@pytest.mark.parametrize(
    ("value", "steps", "last", "cause"),
    [(lambda: math.nan, 9, 3, "None or NaN"), (lambda: 1 / 0, 9, 3, "keeps failing"), (lambda: None, 1, 1, "None or")],
)
def test_a_run_with_no_reward_stops_and_names_the_cause(make_trainer, capsys, value, steps, last, cause):
    settings = ("algo.name=grpo", f"train.steps={steps}", "reward.on_error=skip", "rollout.max_tokens=2")
    trainer = make_trainer(*settings, reward=lambda completions: [value() for _ in completions])
    with pytest.raises(UserError, match=f"No sample got a reward.*{cause}"):
        trainer.fit()
    assert trainer.step == last and "temperature" not in capsys.readouterr().out
    assert not (trainer.output / "final").exists()
