"""Models as they are really saved, and what must fail before the first step."""

import json
import shutil

import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from test_guard import greedy
from test_jobs import do as do
from test_jobs import words as words

from rlhf import Environment, UserError
from rlhf.jobs.evaluate import evaluate
from rlhf.jobs.generate import generate


@pytest.fixture
def with_nan(model_folder, tmp_path):
    """In the row of a token that no prompt has, so that no output shows it."""
    folder = shutil.copytree(model_folder(), tmp_path / "nan")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][-1, 0] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    return f"model.path={folder}"


@pytest.mark.parametrize(("job", "engine"), [(generate, "hf"), (generate, "vllm"), (evaluate, "hf")])
def test_a_batch_job_refuses_weights_that_are_not_finite(do, with_nan, job, engine):
    with pytest.raises(UserError, match=r"not finite: model\.embed_tokens\.weight"):
        do(job, "out.jsonl", with_nan, f"rollout.engine={engine}", "reward.fn=length")


@pytest.mark.parametrize("stage", [0, 3])
def test_training_never_starts_from_or_saves_weights_that_are_not_finite(make_trainer, with_nan, stage):
    with pytest.raises(UserError, match=r"not finite: model\.embed_tokens\.weight"):
        make_trainer(with_nan, f"train.zero_stage={stage}")
    trainer = make_trainer("train.lr=3e38", "train.weight_decay=100", "train.steps=1", f"train.zero_stage={stage}")
    with pytest.raises(UserError, match="left the policy's weights not finite"):
        trainer.fit()
    assert not [*trainer.output.glob("final"), *trainer.output.glob("checkpoint-*")]


@pytest.mark.parametrize("engine", ["hf", "vllm"])
def test_an_overflow_is_not_taken_for_stale_weights(make_trainer, engine):
    with pytest.raises(UserError, match="must fit in float32"):
        make_trainer("train.lr=1e39")
    with pytest.raises(UserError, match="not finite"):
        make_trainer("train.lr=1e30", f"rollout.engine={engine}").fit()


def test_a_save_that_cannot_work_stops_the_run_before_its_first_step(make_trainer, monkeypatch):
    trainer = make_trainer()
    trainer.tokenizer.init_kwargs["odd"] = {1j}
    with pytest.raises(UserError, match=r"could not be saved.*did not start"):
        trainer.fit()
    assert trainer.step == 0
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**9, 10**9, 1000))
    with pytest.raises(UserError, match="GB free"):
        make_trainer().fit()


def test_bad_gold_and_a_bad_template_are_found_before_a_model_loads(make_trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", None)
    (tmp_path / "a.csv").write_text("prompt;answer\n" + "a;1\n" * 600 + "b;#DIV/0!\n")
    for key in ("data.train", "data.eval"):
        with pytest.raises(UserError, match=r"a\.csv:602: .*spreadsheet's error"):
            make_trainer(f"{key}={tmp_path}/a.csv", "reward.fn=gsm8k", reward=None)
    forgetful = "data.chat_template={% for m in messages if m.role != 'assistant' %}{{ m.content }}{% endfor %}"
    with pytest.raises(UserError, match="drops earlier assistant turns"):
        make_trainer("data.chat=true", forgetful, environment=Environment)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("tensor_parallel.autotp_size=2", "autotp_size to 2"),
        ("sequence_parallel_size=2", "data-parallel"),
        ("amp.enabled=true", "amp.enabled"),
        ("zero_optimization=3", "takes a mapping"),
        ("zero_optimization.reduce_bucket_size=big", "reduce_bucket_size"),
        ("activation_checkpointing=3", "train.deepspeed"),
    ],
)
def test_a_deepspeed_key_that_cannot_work_gets_one_line(make_trainer, monkeypatch, word, message):
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", None)
    with pytest.raises(UserError, match=message):
        make_trainer(f"train.deepspeed.{word}")


def test_asking_for_deepspeeds_own_cpu_optimizer_works(make_trainer):
    settings = (
        "train.zero_stage=2",
        "train.offload_optimizer=true",
        "train.deepspeed.zero_force_ds_cpu_optimizer=true",
    )
    assert make_trainer(*settings, "train.steps=1").fit()["policy/grad_norm"] > 0


@pytest.mark.parametrize(
    ("name", "more"),
    [("llama", "rollout.engine=vllm"), ("llama-tied", "rollout.engine=hf"), ("llama", "train.zero_stage=3")],
)
def test_an_adapter_with_added_tokens_brings_its_tokenizer(model_folder, make_trainer, do, tmp_path, name, more):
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
    assert len(tokenizer) - 1 in trainer.parts.task.train[0].ids
    rows = [{"prompt": prompt} for prompt in tiny.PROMPTS]
    answered = do(generate, "out.jsonl", *settings, f"model.adapter={trainer.output}/final", rows=rows)
    assert [row["responses"][0] for row in answered] == greedy(model, tokenizer)


def test_a_negative_pad_token_in_the_config_saves(make_trainer, model_folder, tmp_path):
    folder = shutil.copytree(model_folder(), tmp_path / "model")
    (folder / "generation_config.json").unlink()
    loose = json.loads((folder / "config.json").read_text()) | {"pad_token_id": -1, "temperature": 0.5}
    (folder / "config.json").write_text(json.dumps(loose))
    trainer = make_trainer(f"model.path={folder}", "train.steps=1")
    trainer.fit()
    saved = transformers.AutoModelForCausalLM.from_pretrained(trainer.output / "final").generation_config
    assert (saved.pad_token_id, saved.temperature) == (None, 0.5)


def test_a_misspelt_deepspeed_key_gets_a_warning(make_trainer, capsys):
    make_trainer("train.deepspeed={zero_optimisation: {stage: 2}, steps_per_print: 9, comms_logger: {enabled: false}}")
    (warning,) = [line for line in capsys.readouterr().out.splitlines() if "will ignore" in line]
    assert "'zero_optimisation'" in warning and "Did you mean 'zero_optimization'?" in warning


def test_a_template_that_is_not_jinja_is_blamed_and_not_the_row(make_trainer, tmp_path):
    (tmp_path / "bad.jinja").write_text("{% for m in messages %}\n{{m.content}\n{% endfor %}")
    with pytest.raises(UserError, match=r"^The chat template is not valid Jinja, in its line 2"):
        make_trainer("data.chat=true", f"data.chat_template={tmp_path}/bad.jinja")
