"""Images in episodes, against the model's own processor and forward pass."""

import base64
import io
import shutil
import sys

import anthropic
import families
import pictures
import pytest
import torch
import transformers
from processes import ROOT
from scripted import json_call, start
from shortcuts import wide

from rlhf import Environment, Step, UserError
from rlhf.algorithms.policy_gradient import PolicyGradient

SIZES = [(64, 48), (40, 100)]
LIMITS = ("algo.name=grpo", "rollout.prompts=4", "rollout.samples=2", "rollout.max_tokens=200", "env.turn_tokens=4")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return families.save("qwen2_5_vl", tmp_path_factory.mktemp("model"))


class Slides(Environment):
    """Shows a picture, says something, and shows another."""

    turn = 0

    def step(self, action):
        self.turn += 1
        image = {"type": "image", "image": pictures.picture(self.turn, SIZES[self.turn // 3])}
        content = "Go on." if self.turn == 2 else [{"type": "text", "text": "See <image>"}, image]
        return Step([{"role": "user", "content": content}], sum(map(ord, action)) % 7, done=self.turn == 4)


def agent(base_url, api_key):
    client, messages = anthropic.Anthropic(base_url=base_url, api_key=api_key), []
    for seed, size in enumerate(SIZES):
        pictures.picture(seed, size).save(saved := io.BytesIO(), "PNG")
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(saved.getvalue()).decode()}
        messages.append(
            {"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": "?"}]}
        )
        reply = client.messages.create(model="any", max_tokens=4, messages=messages).content
        messages.append({"role": "assistant", "content": reply})
    return sum(map(ord, reply[0].text)) % 7


def plain_logprobs(model, processor, trajectory):
    """The processor expands the markers of the episode's text by itself, and must give the episode's ids."""
    ids, files = trajectory.prompt_ids + trajectory.response_ids, trajectory.images.files
    images = [
        transformers.image_utils.load_image(f.source)
        if isinstance(f.source, str)
        else pictures.Image.open(io.BytesIO(f.source))
        for f in files
    ]
    marked = trajectory.images.with_markers(ids)
    marker = processor.image_token_id
    inputs = processor(text=[processor.image_token * len(files)], images=images, return_tensors="pt")
    sizes = iter(inputs["image_grid_thw"].prod(1) // processor.image_processor.merge_size**2)
    assert ids == [each for token in marked for each in [token] * (int(next(sizes)) if token == marker else 1)]
    fed = torch.tensor([ids])
    logits = model(
        fed,
        pixel_values=inputs["pixel_values"],
        image_grid_thw=inputs["image_grid_thw"],
        mm_token_type_ids=(fed == marker).long(),
    ).logits
    logprobs = logits[0, :-1].log_softmax(-1).gather(1, fed[0, 1:, None])[len(trajectory.prompt_ids) - 1 :, 0]
    return logprobs[torch.tensor(trajectory.action_mask)].tolist()


@pytest.mark.parametrize(
    ("engine", "kind"), [("hf", "environment"), wide("hf", "agent"), wide("vllm", "environment"), wide("vllm", "agent")]
)
def test_an_episode_is_sampled_and_trained_with_its_images(make_trainer, folder, tmp_path, monkeypatch, engine, kind):
    def prepare(self, batch, usual=PolicyGradient.prepare):
        samples.extend(sample for group in batch.groups for sample in group.samples)
        return usual(self, batch)

    samples = []
    monkeypatch.setattr(PolicyGradient, "prepare", prepare)
    settings = (f"model.path={folder}", f"data.train={pictures.write_rows(tmp_path)}", f"rollout.engine={engine}")
    given = {"agent": agent} if kind == "agent" else {"environment": Slides}
    more = ("env.max_images=4", "train.steps=1", "data.max_prompt_tokens=200")
    metrics = make_trainer(*settings, *LIMITS, *more, reward=None, **given).fit()
    assert metrics["sync/logprob_gap"] < 1e-4 and metrics["policy/updates"] == 1
    counts = {len(sample.trajectory.images.files) for sample in samples}
    assert counts == ({2} if kind == "agent" else {2, 3, 4})  # the rows have none, one or two of their own
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    for trajectory in (one for sample in samples for one in sample.trajectories if one.images):
        assert trajectory.logprobs == pytest.approx(plain_logprobs(model, processor, trajectory), abs=1e-4)


@pytest.mark.wide
def test_a_tools_image_follows_the_rows_own(make_trainer, folder, tmp_path):
    folder = shutil.copytree(folder, tmp_path / "longer")  # the tools' schemas need a longer context
    (folder / "config.json").write_text((folder / "config.json").read_text().replace(": 512", ": 2048"))
    settings = (f"model.path={folder}", f"data.train={pictures.write_rows(tmp_path)}", "env.max_images=3")
    trainer = make_trainer(*settings, f"env.mcp={sys.executable} {ROOT}/tests/others/mcp_tools.py")
    task, tokenizer, end = trainer.run.task, trainer.tokenizer, trainer.tokenizer.eos_token
    turns = [json_call("draw").replace("</s>", end), f"Red{end}"]
    sample = start(task.episodes.top_level, tokenizer, turns, prompt=task.train[0]).result(60)
    assert [len(trajectory.images.files) for trajectory in sample.trajectories] == [1, 2]
    assert (
        sample.trajectory.images.files[0] == task.train[0].images.files[0] and sample.turns[1]["content"] == "<image>"
    )


def test_an_image_past_the_limit_names_the_key(make_trainer, folder):
    with pytest.raises(UserError, match=r"image number 2, and may have 1.*env.max_images"):
        make_trainer(f"model.path={folder}", "data.chat=true", *LIMITS, "env.max_images=1", environment=Slides).fit()
    with pytest.raises(UserError, match=r"env.max_images needs a vision-language model"):
        make_trainer("env.max_images=1", environment=Slides)
