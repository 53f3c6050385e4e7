"""Which engine starts, and why."""

from types import SimpleNamespace

import pytest
import tiny
import transformers

from rlhf import UserError, infer_guard
from rlhf.engines import select
from rlhf.engines.vllm import VllmEngine
from rlhf.engines.vllm_sync import WeightSync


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


def test_auto_leaves_vllm_for_good_if_the_first_sync_fails(make_trainer, monkeypatch, capsys):
    monkeypatch.setattr(WeightSync, "push", lambda *_, **__: None)
    trainer = make_trainer("rollout.engine=auto", "rollout.offload=true")
    vllm = trainer.parts.predictor.engine
    assert trainer.fit()["sync/logprob_gap"] < 1e-4
    assert "Engine: hf after all, since the first sync to vLLM failed" in capsys.readouterr().out
    assert isinstance(vllm, VllmEngine) and vllm.is_closed and trainer.parts.predictor.engine_name == "hf"


def test_vllm_leaves_transformers_own_class_as_it_was():
    before = transformers.Olmo2Model.__bases__, dict(vars(transformers.Olmo2Model))
    with infer_guard(
        SimpleNamespace(model=tiny.model("olmo2"), tokenizer=tiny.tokenizer()), engine="vllm"
    ) as predictor:
        assert transformers.Olmo2Model.__bases__ == before[0]
        assert all(vars(transformers.Olmo2Model).get(name) is before[1].get(name) for name in ("__init__", "__call__"))
    predictor.close()
