"""Which engine starts, and why."""

from types import SimpleNamespace

import pytest
import tiny
import transformers

from rlhf import UserError, infer_guard
from rlhf.engines import select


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
