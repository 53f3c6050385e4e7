"""More architectures than the other tests use."""

import pytest
from shortcuts import wide

from rlhf import UserError

TWO_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
MORE = {
    "mistral": {"sliding_window": 16},
    "gemma2": {
        "sliding_window": 16,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 2.0,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 8,
    },
    "phi3": TWO_HEADS,
    "gpt_neox": TWO_HEADS,
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
}


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        *(("mistral", 0), wide("mistral", 4)),
        *(("gemma2", 0), wide("gemma2", 4)),
        *(("phi3", 0), ("phi3", 4)),  # its projections are fused
        *(("gpt_neox", 0), wide("gpt_neox", 4)),
        *(("qwen3_moe", 0), ("qwen3_moe", 4)),
    ],
)
def test_more_architectures_train_with_the_engine_agreeing(make_trainer, model_folder, name, lora):
    settings = (
        f"model.path={model_folder(name, **MORE[name])}",
        f"model.lora.rank={lora}",
        "train.lr=3e-3",
        "rollout.prompts=4",
    )
    if name == "gpt_neox":
        with pytest.raises(UserError, match="only by rewriting transformers' own class"):
            make_trainer(*settings, "rollout.engine=vllm")
    for engine in ("auto" if name == "gpt_neox" else "vllm", "hf"):
        trainer = make_trainer(*settings, f"rollout.engine={engine}")
        metrics = trainer.fit()
        assert trainer.parts.models.policy.network.shares_prompts and metrics["policy/grad_norm"] > 0
        assert metrics["sync/logprob_gap"] < 1e-4
