"""Which groups a step keeps: flat ones are refilled, and the slowest are dropped."""

import random

import pytest
import tiny
import transformers

from rlhf.inference.owner import EngineOwner


def test_dynamic_sampling_refills_flat_groups_a_bounded_number_of_times(make_trainer):
    calls = []

    def flat_but_for_one(prompts, completion_ids):
        calls.append(len(prompts))
        return [
            r if prompt == tiny.PROMPTS[0] else 2.0
            for prompt, r in zip(prompts, tiny.varied(completion_ids), strict=True)
        ]

    trainer = make_trainer(
        "algo.name=dapo", "algo.refills=30", "rollout.prompts=4", "train.steps=1", reward=flat_but_for_one
    )
    metrics = trainer.fit()
    assert {row["prompt"] for row in tiny.read_lines(trainer.output / "rollouts/step-1.jsonl")} == {tiny.PROMPTS[0]}
    assert calls[1:3] == [16, 12] and metrics["rollout/refilled"] == sum(calls[2:]) / 4
    assert metrics["reward/flat_groups"] == 0 and metrics["reward/mean"] > 1.5  # of the first draw
    metrics = make_trainer("algo.name=dapo", "train.steps=1", reward=lambda completions: [1] * len(completions)).fit()
    assert (metrics["rollout/refilled"], metrics["reward/flat_groups"]) == (9, 1)


@pytest.mark.wide
def test_dynamic_sampling_switches_once_a_step(make_trainer, model_folder, monkeypatch):
    switches, draws = [], []

    def counted(self, *args, usual=EngineOwner.load):
        switches.append(trainer.step)
        return usual(self, *args)

    def flat(completions):
        draws.append(random.random())
        return [1] * len(completions)

    monkeypatch.setattr(EngineOwner, "load", counted)
    settings = ("algo.name=dapo", "rollout.engine=vllm", "rollout.offload=true")
    trainer = make_trainer(*settings, reward=flat)
    assert trainer.fit()["rollout/refilled"] == 9 and switches == [0, 1]
    assert len(set(draws[1:])) == 8  # leaving the guard did not rewind the reward's generator
    scorer = model_folder(auto_class=transformers.AutoModelForSequenceClassification, num_labels=1)
    trainer = make_trainer(*settings, f"reward.model={scorer}", reward=None)
    assert trainer.fit()["reward/unscored"] == 0


@pytest.mark.parametrize("engine", ["vllm", "hf"])
def test_long_tail_control_keeps_the_first_groups_to_finish(make_trainer, engine):
    def lengths(*settings):
        trainer = make_trainer(
            f"rollout.engine={engine}", "algo.name=grpo", "rollout.samples=2", "rollout.max_tokens=60", *settings
        )
        assert trainer.fit()["sync/logprob_gap"] < 1e-4
        return [row["tokens"] for row in tiny.read_lines(trainer.output / "rollouts/step-1.jsonl")]

    whole, cut = lengths(), lengths("rollout.extra_prompts=9")
    assert len(cut) == len(whole) == 6 and max(cut) < max(whole)
