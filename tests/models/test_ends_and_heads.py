"""What a model's config leaves unsaid, or says wrongly: where a reply ends, and whether the head is tied."""

import json

import pytest
import tiny
import torch
import transformers
from processes import ranks, run
from watching import record_batches

from rlhf.types import trajectories_of


def always_says(token, folder, tokenizer):
    model = tiny.model(vocab_size=len(tokenizer))
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0], model.lm_head.weight[token, 0] = 100, 10
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("named_by", ["template", "teacher"])
def test_sampling_stops_at_an_end_token_that_the_models_config_lacks(make_trainer, tmp_path, named_by):
    tokenizer = tiny.tokenizer(
        tiny.TEMPLATE.replace("{{ eos_token }}", "<|end|>\n") if named_by == "template" else None
    )
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|end|>"]})
    end = tokenizer.convert_tokens_to_ids("<|end|>")
    words = [f"model.path={always_says(end, tmp_path / 'student', tokenizer)}", "train.steps=1", "algo.name=grpo"]
    if named_by == "teacher":
        teacher = always_says(end, tmp_path / "teacher", tokenizer)
        (teacher / "generation_config.json").write_text(json.dumps({"eos_token_id": end}))
    more = ["data.chat=true"] if named_by == "template" else [f"teacher.path={teacher}", "algo.distill_coef=0.1"]
    trainer = make_trainer(*words, *more)
    batches = record_batches(trainer)
    trainer.fit()
    sampled = trajectories_of(sample for group in batches[0].groups for sample in group.samples)
    assert {(*each.response_ids, each.finish) for each in sampled} == {(end, "eos")}
    assert end in transformers.GenerationConfig.from_pretrained(trainer.output / "final").eos_token_id


@pytest.mark.wide
def test_a_stored_head_is_kept_under_zero_3_though_the_config_ties_it(tmp_path):
    folder, model = tmp_path / "model", tiny.model()
    model.save_pretrained(folder), tiny.tokenizer().save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    rows = tiny.write_lines(tmp_path / "rows.jsonl", [{"text": "Some words"}] * 2)
    words = [f"model.path={folder}", f"data.train={rows}", f"output={tmp_path}/run", "wandb.mode=disabled"]
    run(
        *ranks(2),
        "-m",
        "rlhf",
        "sft",
        *words,
        "train.zero_stage=3",
        "train.steps=1",
        "train.lr=0",
        "model.dtype=float32",
    )
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/final")
    torch.testing.assert_close(saved.state_dict(), model.cpu().state_dict())
