"""The planner on today's models, against vLLM's own account of its cache."""

from types import SimpleNamespace

import families
import pytest
import tiny
import torch
import transformers
from shortcuts import wide

from rlhf import infer_guard, load_config
from rlhf.config.schema import EngineConfig
from rlhf.inference.cache_shape import cache_shape
from rlhf.inference.vllm_options import with_room_for_states
from rlhf.planner.choose import make_plan
from rlhf.planner.estimate import GB, Machine
from rlhf.planner.shapes import workload_of

THREE_TO_TWO = ["sliding_attention"] * 3 + ["full_attention"] * 2


@pytest.mark.parametrize(
    ("name", "layer_types"),
    [
        ("qwen3_5", ["linear_attention"] * 3 + ["full_attention"]),
        wide("granitemoehybrid", ["mamba"] * 3 + ["attention"] * 2),
        wide("lfm2", ["conv"] * 3 + ["full_attention"] * 2),
        wide("gemma3", THREE_TO_TWO),
        wide("deepseek_v3", None),
    ],
)
def test_the_shape_of_the_cache_is_vllms(name, layer_types):
    layers = {"layer_types": layer_types, "num_hidden_layers": len(layer_types)} if layer_types else {}
    model = families.model(name, **layers).to(tiny.DEVICE, torch.bfloat16)
    with infer_guard(SimpleNamespace(model=model, tokenizer=tiny.tokenizer()), engine="vllm") as predictor:
        groups = predictor.engine.llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_config.kv_cache_groups
    predictor.close()
    ours, size = cache_shape(model.config, torch.bfloat16), max(len(group.layer_names) for group in groups)
    recurrent = [group.kv_cache_spec for group in groups if "Mamba" in type(group.kv_cache_spec).__name__]
    (attention, *_) = (group.kv_cache_spec for group in groups if group.kv_cache_spec not in recurrent)
    assert (ours.recurrent_layers, ours.attention_layers) == (
        size * len(recurrent),
        size * (len(groups) - len(recurrent)),
    )
    assert ours.layer_bytes_per_token == attention.page_size_bytes // attention.block_size
    for spec in recurrent:
        assert spec.page_size_bytes <= ours.page_bytes <= 4 * spec.page_size_bytes


def test_vllm_is_never_asked_for_more_sequences_than_it_has_states_for():
    cache = cache_shape(transformers.Qwen3_5Config(), torch.bfloat16)
    arguments = {"max_num_seqs": 1024, "kv_cache_memory_bytes": 100 * cache.group_size * cache.page_bytes}
    assert with_room_for_states(arguments, EngineConfig(), cache)["max_num_seqs"] == 100
    assert (
        with_room_for_states(arguments, EngineConfig(), cache_shape(transformers.LlamaConfig(), torch.bfloat16))
        == arguments
    )


def test_the_plan_counts_states_towers_and_experts(make_trainer, tmp_path):
    folder = families.save("qwen3_5_moe", tmp_path / "model")
    for more in ([], ["model.lora.rank=4"], ["model.lora.rank=4", "model.lora.experts=true"]):
        trainer = make_trainer(f"model.path={folder}", *more)
        policy, parameters = workload_of(trainer.config, torch.float32, 64).policy, list(trainer.model.parameters())
        assert policy.parameters == sum(each.numel() for each in parameters)
        assert policy.trained == sum(each.numel() for each in parameters if each.requires_grad)

    transformers.Qwen3_5Config().save_pretrained(tmp_path / "large")
    config = load_config(
        None, [f"model.path={tmp_path}/large", "algo.name=grpo", "model.lora.rank=8", "rollout.max_tokens=8"]
    )
    work = workload_of(config, torch.bfloat16, 8, assume_vllm=True)
    state = 24 * 32 * 128 * 128 * 4  # its layers, heads, and their matrices in float32
    assert make_plan(work, Machine("cuda", 1, 200 * GB, 900 * GB)).memory.cache_bytes > 256 * state
