"""Which engine starts, and why."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers

from rlhf import SyncError, UserError, infer_guard
from rlhf.distributed import groups
from rlhf.inference import select
from rlhf.inference.vllm_sync import WeightSync


def test_auto_says_which_engine_and_why_and_vllm_never_falls_back(capsys, monkeypatch):
    def started(model, engine):
        with infer_guard(SimpleNamespace(model=model, tokenizer=tiny.tokenizer()), engine=engine) as predictor:
            assert len(predictor.predict(["x"], max_tokens=2)) == 1
        predictor.close()
        return capsys.readouterr().out

    config = transformers.OpenAIGPTConfig(vocab_size=tiny.VOCABULARY, n_embd=32, n_layer=1, n_head=1)
    assert "Engine: vllm, since it is installed" in started(tiny.model(), "auto")
    assert "Engine: hf, since vLLM does not implement" in started(
        transformers.OpenAIGPTLMHeadModel(config).to(tiny.DEVICE), "auto"
    )
    with pytest.raises(UserError, match="is vllm, but vLLM does not implement"):
        started(transformers.OpenAIGPTLMHeadModel(config).to(tiny.DEVICE), "vllm")
    if not tiny.ON_GPU:  # the CPU kernels lack this head size
        assert "Engine: hf, since vLLM did not start" in started(tiny.model(head_dim=6), "auto")
    monkeypatch.setattr(select, "find_spec", lambda name: None)
    assert "Engine: hf, since vLLM is not installed" in started(tiny.model(), "auto")
    with pytest.raises(UserError, match="is vllm, but vLLM is not installed"):
        started(tiny.model(), "vllm")


def test_a_failed_sync_stops_the_run_under_auto_too(make_trainer, monkeypatch):
    monkeypatch.setattr(WeightSync, "push", lambda *_, **__: None)
    trainer = make_trainer("rollout.engine=auto", "rollout.offload=true")
    with pytest.raises(SyncError, match="after the sync"):
        trainer.fit()
    assert trainer.run.predictor.engine_name == "vllm" and trainer.model.lm_head.weight.numel()


@pytest.mark.parametrize("failure", [torch.OutOfMemoryError, NotImplementedError])
def test_on_a_gpu_only_a_model_that_vllm_lacks_falls_back(monkeypatch, failure):
    def fail(*_):
        raise failure("its reason")

    monkeypatch.setattr(select, "groups", SimpleNamespace(**vars(groups) | {"device": lambda: torch.device("cuda")}))
    monkeypatch.setattr(select, "built_for_device", lambda: "cuda")
    monkeypatch.setattr(select, "vllm_arguments", fail)
    with (
        pytest.raises(UserError, match="did not start: its reason")
        if failure is torch.OutOfMemoryError
        else nullcontext(),
        infer_guard(SimpleNamespace(model=tiny.model(), tokenizer=tiny.tokenizer())) as predictor,
    ):
        assert predictor.engine_name == "hf"


def test_vllm_leaves_transformers_own_class_as_it_was():
    before = transformers.Olmo2Model.__bases__, dict(vars(transformers.Olmo2Model))
    with infer_guard(
        SimpleNamespace(model=tiny.model("olmo2"), tokenizer=tiny.tokenizer()), engine="vllm"
    ) as predictor:
        assert transformers.Olmo2Model.__bases__ == before[0]
        assert all(vars(transformers.Olmo2Model).get(name) is before[1].get(name) for name in ("__init__", "__call__"))
    predictor.close()
