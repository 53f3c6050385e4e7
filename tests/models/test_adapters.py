"""LoRA adapters, as users save them."""

import peft
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from tiny import greedy

from rlhf import UserError
from rlhf.jobs.generate import generate
from rlhf.models.lora import load_adapter
from rlhf.models.raw_adapter import layer_named

IDS = tiny.ids([[0, 40, 50, 60, 70]])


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


def test_a_misspelt_lora_target_is_named(make_trainer):
    with pytest.raises(UserError, match="Did you mean 'v_proj'"):
        make_trainer("model.lora.rank=4", "model.lora.targets=[q_proj,v_prj]")


IDS = tiny.ids([[0, 40, 50, 60, 70]])


def test_training_from_an_adapter_starts_at_zero_kl(make_trainer, tmp_path):
    adapted = peft.get_peft_model(tiny.model(), peft.LoraConfig(r=4, use_rslora=True, target_modules="all-linear"))
    tiny.perturb(adapted)
    adapted.save_pretrained(tmp_path / "adapter")
    trainer = make_trainer(f"model.adapter={tmp_path}/adapter", "algo.kl_coef=0.1", "rollout.engine=vllm")
    torch.testing.assert_close(trainer.model(IDS).logits, adapted.eval()(IDS).logits)
    trainer.fit()
    steps = sorted(trainer.output.glob("rollouts/*"))
    first, second = (max(abs(row["kl"]) for row in tiny.read_lines(step)) for step in steps)
    assert first < 1e-4 < second
    with pytest.raises(UserError, match="does not fit"):
        make_trainer(f"model.adapter={tmp_path}/adapter", model="gpt2")


@pytest.mark.parametrize(
    ("name", "more"),
    [("llama", "rollout.engine=vllm"), ("llama-tied", "rollout.engine=hf"), ("llama", "train.zero_stage=3")],
)
def test_an_adapter_with_added_tokens_brings_its_tokenizer(model_folder, make_trainer, run_job, tmp_path, name, more):
    tokenizer, base = tiny.tokenizer(), transformers.AutoModelForCausalLM.from_pretrained(model_folder(name))
    tokenizer.add_tokens([*(f"<new {n}>" for n in range(20)), "upon"])
    base.resize_token_embeddings(len(tokenizer))
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"])).to(tiny.DEVICE).eval()
    tiny.perturb(model, 0.1)
    model.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    settings = (f"model.path={model_folder(name)}", more)
    trainer = make_trainer(*settings, f"model.adapter={tmp_path}/adapter", "train.lr=0", "train.steps=1")
    trainer.fit()
    assert len(tokenizer) - 1 in trainer.run.task.train[0].ids
    rows = [{"prompt": prompt} for prompt in tiny.PROMPTS]
    answered = run_job(generate, "out.jsonl", *settings, f"model.adapter={trainer.output}/final", rows=rows)
    assert [row["responses"][0] for row in answered] == greedy(model, tokenizer)
