"""Trainer with a model, a tokenizer, an adapter's config and data as objects."""

import asyncio
import copy
import linecache
import re
import runpy

import datasets
import families
import peft
import pytest
import supervised
import tiny
import torch
import transformers
from comparing import outcome
from processes import ROOT

from rlhf import Trainer, UserError, infer_guard, load_config
from rlhf.sandbox.local_imports import code_used_by


def config(tmp_path, method, *words):
    common = [f"algo.name={method}", f"output={tmp_path}/objects", "wandb.mode=disabled", "train.steps=2"]
    return load_config(None, [*common, *words])


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_objects_train_as_their_files_do_and_in_place(make_supervised, tmp_path, method):
    from_files = make_supervised(method)
    from_files.fit()
    rows = datasets.Dataset.from_list(supervised.COMPLETIONS if method == "sft" else supervised.PAIRS)
    settings, model = config(tmp_path, method, "train.lr=1e-3", "train.batch_size=5"), tiny.model()
    with Trainer(settings, model=model, tokenizer=tiny.tokenizer(), train_data=rows) as trainer:
        trainer.train()
        with infer_guard(trainer, engine="hf") as predictor:
            assert predictor.predict(tiny.PROMPTS, max_tokens=8, temperature=0) == tiny.greedy(model, tiny.tokenizer())
    assert trainer.model is model and outcome(trainer.output) == outcome(from_files.output)

    assert Trainer(settings, model=tiny.model(), tokenizer=tiny.tokenizer(), train_data=list(rows)).step == 2
    with pytest.raises(UserError, match=r"different experiment: model\.path was"):
        Trainer(settings, model=model, tokenizer=tiny.tokenizer(), train_data=rows)


def test_rl_from_objects_inside_a_running_event_loop(tmp_path):
    """A notebook's cells run inside one."""
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], use_rslora=True)

    async def length(completions, bonus):
        return [len(text) + extra for text, extra in zip(completions, bonus, strict=True)]

    async def cell():
        words = (
            "rollout.prompts=2",
            "rollout.max_tokens=8",
            "algo.kl_coef=0.1",
            "eval.every=1",
            "reward.isolate=false",
        )
        rows = [{"prompt": prompt, "bonus": 1} for prompt in tiny.PROMPTS]
        given = {
            "model": tiny.model(),
            "tokenizer": tiny.tokenizer(),
            "train_data": rows,
            "eval_data": {"one": rows[:1]},
        }
        with Trainer(
            config(tmp_path, "grpo", *words, "rollout.engine=vllm"), length, peft_config=lora, **given
        ) as trainer:
            return trainer, trainer.fit()

    trainer, metrics = asyncio.run(cell())
    assert metrics["policy/lr"] == 1e-5 and metrics["sync/logprob_gap"] < 1e-4 and "eval/one/reward" in metrics
    saved = peft.LoraConfig.from_pretrained(trainer.output / "final")
    assert (saved.r, saved.use_rslora, saved.target_modules) == (2, True, {"q_proj", "up_proj"})
    assert not trainer.run.models.beside_the_policy


def test_a_peft_model_is_its_own_reference_and_a_classifier_is_trained(tmp_path):
    model = peft.get_peft_model(tiny.model(), peft.LoraConfig(r=2, target_modules="all-linear"))
    tiny.perturb(model)
    given = {"tokenizer": tiny.tokenizer(), "train_data": supervised.PAIRS}
    Trainer(config(tmp_path, "dpo"), model=model, **given).fit()
    assert tiny.read_lines(tmp_path / "objects/metrics.jsonl")[0]["train/chosen_reward"] == 0
    scorer = tiny.model(auto_class=transformers.AutoModelForSequenceClassification, num_labels=1)
    before = scorer.score.weight.clone()
    Trainer(config(tmp_path, "reward_model", f"output={tmp_path}/scorer"), model=scorer, **given).fit()
    assert not torch.equal(scorer.score.weight, before)


def test_an_adapter_opens_whole_on_a_model_that_was_trained_and_resized_in_place(model_folder, tmp_path):
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(model_folder()), tiny.tokenizer()
    given = {"model": model, "tokenizer": tokenizer, "train_data": supervised.COMPLETIONS}
    Trainer(config(tmp_path, "sft", "train.lr=1e-2", f"output={tmp_path}/full"), **given).fit()
    model.resize_token_embeddings(model.config.vocab_size + 8)
    tokenizer.add_tokens([f"<new{number}>" for number in range(model.config.vocab_size - len(tokenizer))])
    trainer = Trainer(config(tmp_path, "sft", "train.lr=1e-2"), peft_config=peft.LoraConfig(r=2), **given)
    trainer.fit()
    reopened, ids = (
        peft.AutoPeftModelForCausalLM.from_pretrained(trainer.output / "final"),
        torch.tensor([[5, len(tokenizer) - 1]]),
    )
    torch.testing.assert_close(reopened(ids).logits, trainer.model(ids).logits)


def test_a_processor_brings_its_own_template_and_settings(tmp_path):
    processor = copy.deepcopy(families.processor("idefics3"))
    processor.chat_template, processor.tokenizer.chat_template = "{{ messages }}", None
    given = {"model": families.model("idefics3"), "tokenizer": processor, "train_data": supervised.COMPLETIONS}
    assert Trainer(config(tmp_path, "sft"), **given).tokenizer.chat_template == "{{ messages }}"
    with pytest.raises(UserError, match="does not apply to a processor that is given"):
        Trainer(config(tmp_path, "sft", "model.processor_kwargs={do_resize: false}"), **given)


def test_a_reward_model_does_not_pass_for_a_language_model(make_trainer, tmp_path, capsys):
    scorer = tiny.model(
        auto_class=transformers.AutoModelForSequenceClassification, num_labels=1, tie_word_embeddings=True
    )
    scorer.save_pretrained(tmp_path / "scorer")
    with pytest.raises(UserError, match=r"teacher\.path is a reward model"):
        make_trainer(f"teacher.path={tmp_path}/scorer", "algo.distill_coef=1")
    make_trainer(f"reference.path={tmp_path}/scorer", "algo.kl_coef=0.1")
    assert "reference.path is a reward model" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model": torch.nn.Linear(1, 1)}, "model must be a path"),
        ({"tokenizer": None}, "needs its tokenizer too"),
        ({"peft_config": peft.PromptTuningConfig()}, "must be peft's LoraConfig"),
        ({"train_data": iter(supervised.COMPLETIONS)}, "must be a datasets.Dataset"),
        ({"train_data": [{"text": "a"}, {"txet": "b"}]}, "<train_data>:2: sft needs"),
        ({"train_data": []}, "has no rows"),
        ({"reward": len}, "takes no reward"),
    ],
)
def test_a_wrong_object_is_named(tmp_path, given, message):
    usual = {"model": tiny.model(), "tokenizer": tiny.tokenizer(), "train_data": supervised.COMPLETIONS}
    with pytest.raises(UserError, match=message):
        Trainer(config(tmp_path, "sft"), **usual | given)


@pytest.mark.parametrize("method", ["GRPO", "SFT", "DPO"])
def test_the_manuals_ports_of_trls_quick_starts_run(method, model_folder, tmp_path, monkeypatch):
    diff = re.search(rf"### {method}\n.*?```diff\n(.*?)```", (ROOT / "docs/migrating.md").read_text(), re.DOTALL)[1]
    ported = "\n".join(line[1:] for line in diff.splitlines() if not line.startswith("-"))
    question, answer = [{"role": "user", "content": "2 + 2?"}], [{"role": "assistant", "content": "4"}]
    row = {
        "GRPO": {"prompt": question, "solution": "$4$"},
        "SFT": {"messages": question + answer},
        "DPO": {"chosen": question + answer, "rejected": [*question, {"role": "assistant", "content": "5"}]},
    }[method]
    small = ["train.steps=1", "wandb.mode=disabled", "model.dtype=float32"]
    small += ["rollout.engine=hf", "rollout.prompts=1", "rollout.max_tokens=4"] if method == "GRPO" else []
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.Dataset.from_list([row]))
    monkeypatch.setattr("rlhf.load_config", lambda keys: load_config(keys, small), raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ported.py").write_text(re.sub(r'"Qwen/[^"]+"', repr(model_folder()), ported))
    with runpy.run_path("ported.py")["trainer"] as trainer:
        assert trainer.step == 1 and trainer.config.algo.name == method.lower()


CELLS = """
SIGN, API_KEY, calls = 1, "a", 0
def size(text): return len(text)
def reward(completions):
    global calls
    calls += 1
    return [SIGN * size(text) for text in completions if API_KEY]
class Game:
    limit = 3
    def step(self, text): return size(text) < self.limit
"""


@pytest.mark.parametrize(
    ("cell", "changed"),
    [
        ("API_KEY = 'b'; reward(['a'])", []),
        ("SIGN = -1", ["reward"]),
        ("def size(text): return 2 * len(text)", ["reward", "Game"]),
        ("Game.limit = 4", ["Game"]),
    ],
)
@pytest.mark.parametrize("keeps_source", [True, False], ids=["a notebook", "the prompt"])
def test_an_edit_in_a_cell_makes_another_experiment(cell, changed, keeps_source, monkeypatch):
    names = {"__name__": "__main__"}

    def run(text, file):
        if keeps_source:
            monkeypatch.setitem(linecache.cache, file, (len(text), None, text.splitlines(keepends=True), file))
        exec(compile(text, file, "exec"), names)
        return {name: code_used_by(names[name]) for name in ("reward", "Game")}

    before, after = run(CELLS, "<cell 1>"), run(cell, "<cell 2>")
    assert [name for name in before if before[name] != after[name]] == changed
