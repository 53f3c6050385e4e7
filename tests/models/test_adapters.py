"""More architectures, adapters as users save them, and the examples in other tools' styles."""

import peft
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from processes import ROOT
from safetensors.torch import save_file
from watching import record_batches

from rlhf import UserError
from rlhf.models.lora import load_adapter
from rlhf.models.raw_adapter import layer_named

IDS = tiny.ids([[0, 40, 50, 60, 70]])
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


@pytest.mark.parametrize("lora", [0, 4], ids=["full", "lora"])
@pytest.mark.parametrize("name", MORE)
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


@pytest.mark.parametrize("style", ["trl", "verl", "openrlhf"])
def test_another_tools_files_train_with_only_their_paths(make_trainer, style):
    folder = ROOT / "examples" / style
    metrics = make_trainer(
        f"data.train={folder}/prompts.jsonl", f"reward.fn={folder}/rewards.py", "reward.isolate=true", reward=None
    ).fit()
    own = {"trl": "names_the_capital", "verl": "compute_score/acc", "openrlhf": "reward_func/characters"}[style]
    assert f"reward/{own}" in metrics and metrics["reward/unscored"] == 0


def adapted(**options):
    model = peft.get_peft_model(
        tiny.model(), peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | options)
    )
    tiny.perturb(model)
    return model.eval()


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_a_raw_adapter_gives_pefts_logits(tmp_path, name):
    model, path = adapted(rank_pattern={"k_proj": 2}), tmp_path / name
    tensors = {f"module.{key}": value for key, value in model.state_dict().items() if "lora_" in key}
    save_file(tensors, path) if name.endswith("safetensors") else torch.save({"state_dict": tensors, "step": 3}, path)
    torch.testing.assert_close(load_adapter(tiny.model(), str(path), False, alpha=12)(IDS).logits, model(IDS).logits)
    with pytest.raises(UserError, match=r"Set model\.lora\.alpha"):
        load_adapter(tiny.model(), str(path), False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: t | {"model.layers.9.mlp.up_proj.lora_A.weight": torch.ones(4, 64)},
            r"no place for model\.layers\.9",
        ),
        (lambda t: dict(list(t.items())[1:]), "with no partner"),
        (lambda t: {key: value[:, :3] for key, value in t.items()}, "where the model takes"),
        (lambda t: {"x": tiny.Trajectory}, "not a file of plain tensors"),
        (lambda t: {}, "holds no tensors"),
    ],
)
def test_a_raw_adapter_is_placed_whole_or_refused(tmp_path, change, message):
    torch.save(change(peft.get_peft_model_state_dict(adapted())), tmp_path / "a.pt")
    with pytest.raises(UserError, match=message):
        load_adapter(tiny.model(), str(tmp_path / "a.pt"), False, alpha=12)


@given(
    st.lists(st.sampled_from(["module.", "_orig_mod."]), max_size=2),
    st.sampled_from(["base_model.model.model.", "base_model.model.", "model.model.", "model.", ""]),
    st.integers(0, 11),
    st.sampled_from(["self_attn.q_proj", "mlp.up_proj"]),
)
def test_every_spelling_of_a_key_finds_its_layer(wrappers, prefix, layer, module):
    layers = {f"model.layers.{n}.{name}" for n in range(12) for name in ("self_attn.q_proj", "mlp.up_proj")} | {
        "lm_head"
    }
    assert (
        layer_named(f"{''.join(wrappers)}{prefix}layers.{layer}.{module}", layers) == f"model.layers.{layer}.{module}"
    )


def test_an_empty_adapter_and_one_on_a_tied_head_are_refused(tmp_path, make_trainer):
    model = adapted()
    model.save_pretrained(tmp_path)
    save_file(
        {key: torch.empty(0) for key in peft.get_peft_model_state_dict(model)}, tmp_path / "adapter_model.safetensors"
    )
    with pytest.raises(UserError, match=f"'{tmp_path}' has empty tensors"):
        load_adapter(tiny.model(), str(tmp_path), False)
    with pytest.raises(UserError, match="tied"):
        make_trainer("model.lora.rank=2", "model.lora.targets=lm_head", model="llama-tied")


@pytest.mark.parametrize("engine", ["vllm", "hf"])
def test_ids_past_the_tokenizer_two_ends_and_a_stop_string_are_trained_as_sampled(make_trainer, engine):
    trainer = make_trainer(f"rollout.engine={engine}", "rollout.samples=32", "rollout.stop=[e,t,o]", "train.steps=1")
    batches = record_batches(trainer)
    assert trainer.fit()["sync/logprob_gap"] < 1e-4  # which a text that was encoded again could not meet
    seen = [sample for group in batches[0].groups for sample in group.samples]
    assert any(max(sample.trajectory.response_ids) >= len(trainer.tokenizer) for sample in seen)
    assert len({s.trajectory.response_ids[-1] for s in seen if s.trajectory.finish == "eos"}) > 1
    stopped = [sample for sample in seen if sample.trajectory.finish == "stop"]
    assert stopped and all(s.raw_text[-1] in "eto" and not set("eto") & set(s.text) for s in stopped)
