"""QLoRA. The reference is a plain model that holds the values which transformers dequantizes."""

import json

import families
import peft
import pytest
import supervised
import tiny
import torch
import transformers
from comparing import assert_same_steps, outcome
from job_rows import ROWS
from shortcuts import wide

from rlhf import Trainer, UserError, load_config
from rlhf.inference import vllm_compat
from rlhf.jobs.generate import generate
from rlhf.models.quantize import nf4, quantized_layers

LORA, NF4 = "model.lora.rank=4", "model.quantize=nf4"


def in_4_bits(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4(torch.float32))


@pytest.fixture(scope="module")
def folders(model_folder, tmp_path_factory):
    """A checkpoint in 4 bits, and a plain one with the values that it stands for."""
    quantized, plain = tmp_path_factory.mktemp("4bit"), tmp_path_factory.mktemp("dequantized")
    in_4_bits(model_folder()).save_pretrained(quantized)
    model = tiny.model()
    model.load_state_dict(in_4_bits(model_folder()).dequantize().state_dict())
    assert not torch.allclose(model.model.layers[0].mlp.up_proj.weight, tiny.model().model.layers[0].mlp.up_proj.weight)
    model.save_pretrained(plain)
    for folder in (quantized, plain):
        tiny.tokenizer().save_pretrained(folder)
    return quantized, plain


@pytest.mark.parametrize(
    "more",
    [
        ("rollout.engine=hf", "algo.name=ppo", "train.zero_stage=2", "rollout.offload=true"),
        wide(("rollout.engine=vllm", "rollout.share_weights=false")),
        pytest.param(
            ("rollout.engine=vllm", "rollout.share_weights=true"), marks=pytest.mark.cpu_only("it is float32")
        ),
    ],
    ids=["hf", "vllm-copy", "vllm-shared"],
)
def test_rl_takes_the_steps_of_lora_on_the_dequantized_model(make_trainer, folders, more):
    settings = (LORA, "algo.name=grpo", "algo.kl_coef=0.1", *more)
    plain = make_trainer(*settings, f"model.path={folders[1]}")
    plain.fit(), plain.close()
    trainer = make_trainer(*settings, NF4)
    trainer.fit()
    assert len(quantized_layers(trainer.model)) == 14
    assert_same_steps(trainer.output, plain.output)
    if "rollout.share_weights=true" in more:
        held = {
            p.untyped_storage().data_ptr(): p
            for p in vllm_compat.model_of(trainer.run.predictor.engine.llm).parameters()
        }
        own = [
            p
            for address, p in held.items()
            if address not in {p.untyped_storage().data_ptr() for p in trainer.model.parameters()}
        ]
        assert sum(p.untyped_storage().nbytes() for p in own) < 100


@pytest.mark.parametrize("method", ["sft", "dpo", "reward_model"])
@pytest.mark.parametrize("is_saved", [False, True], ids=["by the key", "saved in 4 bits"])
def test_the_other_methods_do_too(make_supervised, folders, method, is_saved):
    plain = make_supervised(method, LORA, f"model.path={folders[1]}")
    trainer = make_supervised(method, LORA, f"model.path={folders[0]}" if is_saved else NF4)
    expected, actual = plain.fit(), trainer.fit()
    for key in ("train/loss", "policy/grad_norm"):
        assert actual[key] == pytest.approx(expected[key], rel=1e-3)
    if method == "reward_model":  # which is saved whole, in the values that were trained
        saved = [
            transformers.AutoModelForSequenceClassification.from_pretrained(t.output / "final")
            for t in (trainer, plain)
        ]
        torch.testing.assert_close(saved[0].state_dict(), saved[1].state_dict(), rtol=0, atol=1e-4)


@pytest.mark.wide
def test_a_checkpoint_and_an_object_in_4_bits_need_no_key(make_trainer, settings_for, model_folder, folders):
    by_key, saved = make_trainer(LORA, NF4), make_trainer(LORA, f"model.path={folders[0]}", "rollout.engine=vllm")
    by_key.fit(), saved.fit()
    assert tiny.read_lines(saved.output / "metrics.jsonl")[-1]["sync/logprob_gap"] < 1e-4
    fixed = tiny.random_trajectories(0)[0]
    with saved.model.disable_adapter(), by_key.model.disable_adapter():
        assert torch.equal(tiny.plain_logprobs(saved.model, fixed), tiny.plain_logprobs(by_key.model, fixed))
    model = peft.prepare_model_for_kbit_training(in_4_bits(model_folder()))
    with Trainer(
        load_config(None, settings_for(LORA, "reward.isolate=false")), reward=tiny.varied, model=model
    ) as given:
        given.fit()
    assert_same_steps(given.output, by_key.output)


@pytest.mark.parametrize(
    "more", [("model.dtype=bfloat16",), wide(("rollout.engine=vllm", "rollout.share_weights=true"))]
)
def test_it_resumes_exactly_and_leaves_an_ordinary_adapter(make_trainer, model_folder, more):
    unbroken, stopped = make_trainer(LORA, NF4, *more, "train.steps=3"), make_trainer(LORA, NF4, *more, "train.steps=1")
    unbroken.fit(), stopped.fit(), stopped.close()
    make_trainer(LORA, NF4, *more, "train.steps=3", f"output={stopped.output}").fit()
    assert outcome(stopped.output) == outcome(unbroken.output)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(unbroken.output / "final")
    assert not quantized_layers(adapted) and adapted.model.model.layers[0].mlp.up_proj.lora_B.default.weight.any()
    with pytest.raises(UserError, match=r'model.quantize was "nf4"'):
        make_trainer(LORA, *more, "train.steps=4", f"output={stopped.output}")


@pytest.mark.parametrize("engine", ["hf", wide("vllm")])
def test_a_batch_job_puts_the_adapter_on_the_base_that_it_was_trained_on(make_trainer, run_job, folders, engine):
    trainer = make_trainer(LORA, NF4)
    trainer.fit()
    more = (f"model.adapter={trainer.output / 'final'}", f"rollout.engine={engine}")
    expected = tiny.greedy(trainer.model, trainer.tokenizer, [row["prompt"] for row in ROWS])
    assert [row["responses"][0] for row in run_job(generate, "nf4.jsonl", *more)] == expected
    saved = run_job(generate, "saved.jsonl", *more, f"model.path={folders[0]}")
    assert [row["responses"][0] for row in saved] == expected
    if engine == "hf":
        assert [
            row["responses"][0] for row in run_job(generate, "plain.jsonl", *more, "model.quantize=null")
        ] != expected


def test_an_adapter_that_must_be_merged_is_merged_into_the_dequantized_values(make_trainer):
    trainer = make_trainer(LORA, NF4, "rollout.engine=vllm", model="gpt2")
    assert trainer.fit()["sync/logprob_gap"] < 1e-4 and not trainer.run.predictor.engine.adapter_rank


@pytest.mark.wide
@pytest.mark.parametrize("family", ["qwen3_moe", "gemma3"])
def test_a_model_that_transformers_converts_as_it_loads(make_trainer, tmp_path, family):
    families.save(family, tmp_path / family)
    trainer = make_trainer(LORA, NF4, "rollout.engine=vllm", f"model.path={tmp_path / family}")
    assert trainer.fit()["sync/logprob_gap"] < 1e-3 and quantized_layers(trainer.model)


def test_mistakes_are_named(make_trainer, model_folder, folders, tmp_path):
    config = json.loads((folders[0] / "config.json").read_text()) | {"quantization_config": {"quant_method": "gptq"}}
    (tmp_path / "gptq").mkdir()
    (tmp_path / "gptq/config.json").write_text(json.dumps(config))
    for words, message in [
        ((NF4,), "Set model.lora.rank"),
        ((f"model.path={folders[0]}",), "Set model.lora.rank"),
        ((NF4, LORA, "train.zero_stage=3"), "ZeRO-3 cannot shard"),
        ((LORA, f"model.path={tmp_path / 'gptq'}"), "not to 4 bits by bitsandbytes"),
        ((LORA, "model.quantize=int8"), "nf4"),
    ]:
        with pytest.raises(UserError, match=message):
            make_trainer(*words)
    with pytest.raises(UserError, match="applies as a model loads"):
        Trainer(load_config(None, supervised.settings("sft", model_folder(), tmp_path, NF4, LORA)), model=tiny.model())
