"""model.revision, on a hub cache that holds two commits of one model."""

import json

import huggingface_hub
import pytest
import tiny
import torch

from rlhf import UserError, load_config
from rlhf.jobs.evaluate import evaluate
from rlhf.jobs.generate import generate

MAIN, OLD = "a" * 40, "b" * 40
AT_OLD = ("model.path=some/model", "model.revision=v1")


@pytest.fixture
def old_model(tmp_path, monkeypatch):
    """The model at the tag v1. That of the main branch has another shape, and a tokenizer with another template."""
    repository = tmp_path / "hub/models--some--model"
    (repository / "refs").mkdir(parents=True)
    models = {MAIN: tiny.model(num_hidden_layers=1), OLD: tiny.model(seed=1)}
    for name, commit in (("main", MAIN), ("v1", OLD)):
        models[commit].save_pretrained(repository / "snapshots" / commit)
        tiny.tokenizer(template=tiny.TEMPLATE + name).save_pretrained(repository / "snapshots" / commit)
        (repository / "refs" / name).write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return models[OLD]


def test_training_takes_the_revisions_weights_and_tokenizer_and_a_resume_keeps_to_it(make_trainer, old_model):
    trainer = make_trainer(*AT_OLD, "algo.kl_coef=0.1", "train.lr=0", "train.steps=1")
    trainer.fit()
    torch.testing.assert_close(trainer.model.state_dict(), old_model.state_dict())
    assert trainer.tokenizer.chat_template.endswith("v1")
    with pytest.raises(UserError, match=r'model\.revision chooses, was "b+" and is now "a+"'):
        make_trainer("model.path=some/model", "algo.kl_coef=0.1", "train.lr=0", f"output={trainer.output}")


def test_an_adapter_names_the_revision_of_its_base(make_trainer, run_job, old_model):
    trainer = make_trainer(*AT_OLD, "model.lora.rank=2")
    trainer.fit()
    assert json.loads((trainer.output / "final/adapter_config.json").read_text())["revision"] == "v1"
    (result,) = run_job(
        evaluate, "results", f"model.path={trainer.output}", "task.kind=perplexity", rows=[{"text": "ab c"}]
    )
    assert "error" not in result and result["byte_perplexity"] > 1


@pytest.mark.parametrize("engine", ["hf", "vllm"])
def test_a_batch_job_generates_from_the_revision(run_job, old_model, engine):
    rows = run_job(
        generate, "out.jsonl", *AT_OLD, f"rollout.engine={engine}", rows=[{"prompt": p} for p in tiny.PROMPTS]
    )
    assert [row["responses"][0] for row in rows] == tiny.greedy(old_model, tiny.tokenizer())


def test_a_revision_that_cannot_apply_is_named(make_trainer, old_model, model_folder):
    with pytest.raises(UserError, match=r"did not load from the hub at model\.revision 'v2'"):
        make_trainer("model.path=some/model", "model.revision=v2")
    with pytest.raises(UserError, match=r"model\.revision is for a model on the hub"):
        load_config(None, [f"model.path={model_folder()}", "model.revision=v1"])
    assert load_config(None, ["model.revision=1234567"]).model.revision == "1234567"
    assert load_config(None, ["model.revision=1.10"]).model.revision == "1.10"
    assert load_config(None, ["model.revision=012e345"]).model.revision == "012e345"
