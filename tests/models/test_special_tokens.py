"""The one rule for special tokens, from the prompt through the rewards to final/."""

import json

import pytest
import tiny
import torch
import transformers
from tokenizers import processors

from rlhf.data.prompts import encode
from rlhf.inference.text import response_text
from rlhf.jobs.evals.likelihood import continuation

ADDS = {"neither": "$A", "start": "<s> $A", "end": "$A </s>", "both": "<s> $A </s>"}


def tokenizer_that_adds(kind):
    tokenizer = tiny.tokenizer()
    special = [("<s>", tiny.BOS), ("</s>", tiny.EOS)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(ADDS[kind], special_tokens=special)
    return tokenizer


@pytest.mark.parametrize("kind", ADDS)
def test_a_prompt_gets_the_start_token_once_and_never_an_end_token(kind):
    tokenizer, start = tokenizer_that_adds(kind), "<s>" * (kind in ("start", "both"))
    assert tokenizer.decode(encode(tokenizer, "hi", "")[1]) == f"{start}hi"
    assert tokenizer.decode(encode(tokenizer, "<s>hi", "")[1]) == "<s>hi"
    assert (
        tokenizer.decode(encode(tokenizer, [{"role": "user", "content": "hi"}], "")[1]) == "<s>[user]hi</s>[assistant]"
    )
    assert tokenizer.decode(continuation(tokenizer, "hi", " you", False).ids) == f"{start}hi you"


def test_a_reward_sees_reasoning_tags_and_no_framing_token():
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens(
        {"additional_special_tokens": ["<think>", "</think>", "<|end|>"], "pad_token": "<pad>"}
    )
    ids = tokenizer.encode("<think>hm</think><pad>7<|end|>")
    assert response_text(tokenizer, tiny.Trajectory([0], ids, [], [], "eos"), ()) == "<think>hm</think>7"


@pytest.mark.parametrize(
    ("kind", "generation", "more"),
    [
        ("neither", {"eos_token_id": None, "temperature": 0.6}, "seed=0"),
        ("start", {"eos_token_id": [*range(100, 130)], "pad_token_id": -1}, "seed=0"),
        ("end", {"eos_token_id": 100, "top_p": 0.5}, "model.lora.rank=2"),
        ("both", {"eos_token_id": [*range(100, 130)], "_from_model_config": True}, "rollout.engine=vllm"),
    ],
)
def test_the_export_starts_and_ends_as_training_did(make_trainer, tmp_path, kind, generation, more):
    folder, seen = tmp_path / "model", []
    tiny.model().save_pretrained(folder)
    tokenizer_that_adds(kind).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(generation))
    listed = generation["eos_token_id"]
    ends = {tiny.EOS, *(listed if isinstance(listed, list) else [listed] if listed else [])}

    def watching(completions, completion_ids):
        seen.extend(zip(completions, completion_ids, strict=True))
        return tiny.varied(completion_ids)

    trainer = make_trainer(f"model.path={folder}", more, "train.steps=1", reward=watching)
    seen.clear()
    trainer.fit()
    for text, ids in seen:
        assert not ends & set(ids[:-1]) and (ids[-1] in ends or len(ids) == 10)
        assert text == trainer.tokenizer.decode([token for token in ids if token not in (*ends, tiny.BOS)])
    for saved in (trainer.output / "final", trainer.output / "checkpoint-1"):
        exported, prompt = transformers.AutoTokenizer.from_pretrained(saved), trainer.run.task.train[0]
        assert exported.encode(prompt.text) == prompt.ids and tiny.EOS not in prompt.ids
        config = transformers.AutoModelForCausalLM.from_pretrained(saved).generation_config
        if "lora" in more:  # transformers gives an adapter its base's
            config = transformers.GenerationConfig.from_pretrained(saved)
        assert set(torch.tensor(config.eos_token_id).flatten().tolist()) == ends
