"""What the matrix of families leaves out about vision-language models."""

import base64
import io
import re
from unittest.mock import patch

import families
import pictures
import pytest
import tiny
import torch
import transformers
from comparing import outcome
from PIL import Image
from shortcuts import wide

from rlhf import UserError, load_config
from rlhf.jobs.evaluate import evaluate
from rlhf.jobs.generate import generate
from rlhf.jobs.score import score
from rlhf.models.vision import tower_parameters
from rlhf.train import models


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return families.save("qwen2_5_vl", tmp_path_factory.mktemp("model"))


def test_a_groups_images_are_encoded_once_and_the_report_shows_them(make_trainer, folder, tmp_path):
    data = pictures.write_rows(tmp_path)
    settings = (f"data.train={data}", "rollout.prompts=4", "algo.name=grpo", "algo.entropy_coef=0.01")
    trainer, encoded = make_trainer(f"model.path={folder}", *settings), []
    trainer.model.model.visual.register_forward_pre_hook(
        lambda *call: encoded.append(len(call[2]["grid_thw"])), with_kwargs=True
    )
    trainer.fit()
    assert encoded == [4] * 4  # in each of two steps, once to sample and once to train
    shown = re.findall(r'class="picture"[^>]*base64,([^"]+)', (trainer.output / "report.html").read_text())
    assert {Image.open(io.BytesIO(base64.b64decode(each))).size for each in shown} == {(64, 48), (40, 100), (120, 70)}


@pytest.mark.parametrize("more", [(), wide(("model.lora.rank=2", "train.zero_stage=3"))])
def test_a_tower_is_trained_when_asked_and_vllm_forgets_its_old_features(make_trainer, folder, tmp_path, more):
    settings = (f"data.train={pictures.write_rows(tmp_path)}", "rollout.prompts=4", "rollout.engine=vllm", *more)
    trainer = make_trainer(
        f"model.path={folder}", *settings, "model.train_vision=true", "train.lr=1e-2", "algo.kl_coef=0.1"
    )
    assert trainer.fit()["sync/logprob_gap"] < 1e-4
    if not more:
        before = tower_parameters(transformers.AutoModelForImageTextToText.from_pretrained(folder))
        assert not any(torch.equal(each.cpu(), before[name]) for name, each in tower_parameters(trainer.model).items())


def test_asynchronous_ppo_with_images_and_a_critic_resumes_exactly(make_trainer, folder, tmp_path):
    settings = (f"model.path={folder}", f"critic.path={folder}", f"data.train={pictures.write_rows(tmp_path)}")
    settings += (
        "rollout.max_staleness=1",
        "train.steps=3",
        "rollout.max_tokens=20",
        "checkpoint.every=1",
        "checkpoint.keep=3",
    )
    whole = make_trainer(*settings)
    whole.fit()
    fork = make_trainer(*settings, f"resume={whole.output}/checkpoint-1")
    fork.fit()
    assert outcome(fork.output)[1] == outcome(whole.output)[1]


@pytest.mark.parametrize("engine", ["hf", wide("vllm")])
def test_the_batch_jobs_see_each_rows_own_images(job_settings, folder, tmp_path, engine):
    source, processor = pictures.write_rows(tmp_path), families.processor("qwen2_5_vl")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder).to(tiny.DEVICE)

    def run(job, output, *more):
        settings = (f"model.path={folder}", f"data.input={source}", f"rollout.engine={engine}", "task.chunk=4", *more)
        job(load_config(None, job_settings(output, *settings)))
        return tiny.read_lines(next((tmp_path / output).glob("model*.jsonl")) if job is evaluate else tmp_path / output)

    answers, losses = run(generate, "answers.jsonl"), run(evaluate, "losses", "task.kind=loss")
    for number in (0, 1):  # the same words, and two images
        parts = [
            {"type": "image", "image": Image.open(tmp_path / f"{number}.png")},
            {"type": "text", "text": pictures.QUESTION},
        ]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([{"role": "user", "content": parts}], **options).to(tiny.DEVICE)
        new = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist()
        assert answers[number]["responses"] == [
            processor.decode(new[:-1] if 100 <= new[-1] < 112 else new, skip_special_tokens=True)
        ]
        expected = -model(**inputs).logits[0, -1].log_softmax(-1)[processor.tokenizer.convert_tokens_to_ids("4")]
        assert losses[number]["loss"] == [pytest.approx(expected.item(), abs=1e-4)]
    assert answers[0]["responses"] != answers[1]["responses"]
    if engine == "hf":
        graded = run(evaluate, "graded", "reward.fn=exact")
        assert [row["responses"] for row in graded] == [row["responses"] for row in answers]
        assert len(run(score, "scored.jsonl", f"data.input={tmp_path}/answers.jsonl", "reward.fn=exact")) == 4


def test_images_that_cannot_reach_the_model_are_refused_or_named(make_trainer, folder, tmp_path, capsys):
    with pytest.raises(UserError, match=r"pictures\.jsonl:3: the prompt refers to <image>"):
        make_trainer(f"data.train={pictures.write_rows(tmp_path)}")
    with pytest.raises(UserError, match="no setting 'patch_sise'"):
        make_trainer(
            f"model.path={folder}", f"data.train={tmp_path}/pictures.jsonl", "model.processor_kwargs.patch_sise=8"
        )
    with pytest.raises(UserError, match="no image reaches the model"):
        make_trainer(f"model.path={folder}", "model.train_vision=true")
    containers = tiny.write_lines(tmp_path / "tasks.jsonl", [{"prompt": "Fix it", "image": "python:3.11"}])
    assert make_trainer(f"model.path={folder}", f"data.train={containers}", "data.images=false").fit()["step"] == 2
    assert "does not reach" not in capsys.readouterr().out


@pytest.mark.parametrize("rank", [0, 2])
def test_a_qwen3_5_run_from_before_its_tower_was_kept_goes_on(make_trainer, tmp_path, rank):
    """Format 2 opened a multimodal checkpoint as the text-only class."""
    settings = (f"model.path={families.save('qwen3_5', tmp_path / 'model')}", f"model.lora.rank={rank}")
    with patch.object(models, "policy_class", lambda *_: transformers.AutoModelForCausalLM):
        old = make_trainer(*settings, "checkpoint.every=1")
        expected = old.fit()
    resumed = make_trainer(*settings, f"resume={old.output}/checkpoint-1")
    assert type(resumed.model) is not type(old.model) or rank
    assert resumed.fit()["policy/grad_norm"] == pytest.approx(expected["policy/grad_norm"], rel=1e-4)
    if rank:
        assert make_trainer(settings[0], f"model.adapter={old.output}/final").fit()["step"] == 2
