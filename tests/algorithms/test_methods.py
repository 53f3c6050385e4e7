"""SFT, the reward model, DPO and distillation: against plain formulas, against TRL, and on two ranks."""

import json
import math
from pathlib import Path

import datasets
import families
import pictures
import pytest
import supervised
import tiny
import torch
import transformers
from comparing import assert_same_gradient, outcome
from processes import ROOT, ranks, run
from shortcuts import wide
from watching import record_batches, record_gradients, record_results

from rlhf import Trainer, UserError, load_config
from rlhf.jobs.score import score
from rlhf.learner import heads
from rlhf.types import trajectories_of

CLASSIFIER = {"auto_class": transformers.AutoModelForSequenceClassification, "num_labels": 1}
TEACHER = {"seed": 1, "hidden_size": 96}
METHODS = ["sft", "reward_model", "dpo", "ipo"]


def case(name, model_folder):
    """The method, its settings, the model that it starts from, and that model's loss."""
    if name == "sft":
        return name, [], (model := tiny.model()), supervised.sft_loss(model)
    if name == "reward_model":
        model = tiny.model(**CLASSIFIER)
        return name, [f"model.path={model_folder(**CLASSIFIER)}"], model, supervised.reward_model_loss(model)
    if name in ("simpo", "orpo"):
        loss = supervised.loss_without_a_reference(model := tiny.model(), 0.3, name)
        return "dpo", [f"algo.loss={name}", "algo.beta=0.3"], model, loss
    kind = "ipo" if name == "ipo" else "sigmoid"
    settings = [f"algo.loss={kind}", "algo.beta=0.3", f"reference.path={model_folder(seed=1)}"]
    return "dpo", settings, (model := tiny.model()), supervised.dpo_loss(model, tiny.model(seed=1), 0.3, kind)


def grad_norm(model):
    return torch.cat([each.grad.flatten() for each in model.parameters()]).norm().item()


@pytest.mark.parametrize("budget", [4096, 30])
@pytest.mark.parametrize("name", [*METHODS, "simpo", "orpo"])
def test_the_loss_and_gradient_are_the_plain_formulas(make_supervised, model_folder, name, budget):
    method, settings, model, loss = case(name, model_folder)
    trainer = make_supervised(
        method,
        *settings,
        "train.steps=1",
        f"train.micro_batch_tokens={budget}",
        eval_data=supervised.COMPLETIONS if name == "sft" else supervised.PAIRS,
    )
    gradients, metrics = record_gradients(trainer), trainer.fit()
    loss.backward()
    before = tiny.read_lines(trainer.output / "evals/metrics.jsonl")[0]
    assert [metrics["train/loss"], before["eval/loss"]] == pytest.approx([loss.item()] * 2, rel=1e-4)
    assert metrics["eval/loss"] < before["eval/loss"] and ("eval/accuracy" in metrics) == (name != "sft")
    assert_same_gradient(gradients[0], model, atol=2e-5)


@pytest.mark.parametrize("name", METHODS)
def test_the_loss_and_gradient_are_trls(make_supervised, model_folder, tmp_path, name):
    import trl

    method, settings, model, _ = case(name, model_folder)
    tokenizer, options = tiny.tokenizer(), {"use_cpu": not tiny.ON_GPU, "bf16": False, "report_to": "none"}
    tokenizer.pad_token, options["gradient_checkpointing"] = tokenizer.eos_token, False
    rows = datasets.Dataset.from_list(supervised.COMPLETIONS if name == "sft" else supervised.PAIRS)
    given = {"model": model, "processing_class": tokenizer, "train_dataset": rows}
    if name == "sft":
        theirs = trl.SFTTrainer(**given, args=trl.SFTConfig(str(tmp_path), **options))
    elif name == "reward_model":
        theirs = trl.RewardTrainer(**given, args=trl.RewardConfig(str(tmp_path), **options))
    else:
        arguments = trl.DPOConfig(str(tmp_path), **options, beta=0.3, loss_type="ipo" if name == "ipo" else "sigmoid")
        theirs = trl.DPOTrainer(**given, ref_model=tiny.model(seed=1), args=arguments)
    batch = theirs.data_collator(list(theirs.train_dataset))
    loss = theirs.compute_loss(theirs.model.eval(), {key: value.to(tiny.DEVICE) for key, value in batch.items()})
    loss.backward()
    ours = make_supervised(method, *settings, "train.steps=1")
    gradients = record_gradients(ours)
    assert ours.fit()["train/loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_same_gradient(gradients[0], model, atol=2e-5)


@pytest.mark.parametrize(("beside", "temperature"), [("distill", 1.0), ("distill", 0.7), ("grpo", 1.0)])
def test_distillation_is_the_reverse_kl_over_the_vocabulary(
    make_trainer, model_folder, monkeypatch, beside, temperature
):
    monkeypatch.setitem(heads.CHUNK_LOGITS, tiny.DEVICE.type, 8 * 7 * tiny.VOCABULARY)
    settings = [f"algo.name={beside}", f"teacher.path={model_folder(**TEACHER)}", f"rollout.temperature={temperature}"]
    settings += ["algo.distill_coef=0.5", "train.steps=1", "train.micro_batch_tokens=60"]
    trainer = make_trainer(*settings, reward=tiny.varied if beside == "grpo" else None, eval_data=tiny.PROMPTS)
    batches, gradients, model = record_batches(trainer), record_gradients(trainer), tiny.model()
    metrics = trainer.fit()
    trajectories = trajectories_of(sample for group in batches[0].groups for sample in group.samples)
    kl = supervised.teacher_kl(model, tiny.model(**TEACHER), trajectories, temperature)
    (0.5 * kl).backward()
    for group in batches[0].groups if beside == "grpo" else ():
        rewards, tokens = (
            torch.tensor([each.reward for each in group.samples]),
            sum(each.action_count for each in trajectories),
        )
        for sample, advantage in zip(group.samples, (rewards - rewards.mean()) / (rewards.std() + 1e-6), strict=True):
            (-advantage * tiny.plain_logprobs(model, sample.trajectory).sum() / tokens).backward()
    assert metrics["kl/teacher"] == pytest.approx(kl.item(), rel=1e-4) and metrics["eval/kl/teacher"] > 0
    assert ("reward/mean" in metrics) == (beside == "grpo") == ("eval/loss" not in metrics)
    assert_same_gradient(gradients[0], model)


def test_the_distillation_loss_is_trls():
    from trl.experimental.gkd import GKDTrainer

    student, teacher = torch.randn(2, 1, 9, 40, generator=torch.Generator().manual_seed(0))
    student.requires_grad_()
    theirs = GKDTrainer.generalized_jsd_loss(student, teacher, labels=torch.zeros(1, 9), beta=1.0, temperature=0.7)
    ours = heads.full_statistics(student[0], torch.zeros(9, dtype=torch.long), 0.7, None, teacher[0])[3].mean()
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, student)] for loss in (ours, theirs)))


@pytest.mark.ranks(2)
@pytest.mark.wide
def test_two_ranks_take_the_same_steps(model_folder, settings_for, tmp_path):
    runs, expected = [], []
    for name, stage in zip(METHODS, (3, 3, 2, 3), strict=True):
        method, settings, model, loss = case(name, model_folder)
        loss.backward()
        runs.append(supervised.settings(method, model_folder(), tmp_path, *settings, "train.micro_batch_tokens=70"))
        runs[-1].append(f"train.zero_stage={stage}")
        expected.append((loss.item(), grad_norm(model)))
    runs.append([*settings_for("algo.name=distill", f"teacher.path={model_folder(**TEACHER)}"), "train.zero_stage=3"])
    runs.append(
        [
            *supervised.settings("reward_model", model_folder(), tmp_path, "model.lora.rank=2", "train.batch_size=1"),
            "train.zero_stage=3",
        ]
    )
    folder = families.save("qwen3_5_moe", tmp_path / "experts")
    with_images = (
        "algo.name=grpo",
        f"model.path={folder}",
        f"data.train={pictures.write_rows(tmp_path)}",
        "rollout.prompts=4",
    )
    with_images += (
        "train.micro_batch_tokens=80",
        "algo.replay_experts=true",
        "data.chooser=examples/curriculum.py:Curriculum",
    )
    runs.append([*settings_for(*with_images, "model.lora.rank=2", "model.lora.experts=true"), "train.zero_stage=3"])
    runs.append([*settings_for(*with_images, "model.train_vision=true"), "train.zero_stage=2"])
    (tmp_path / "runs.json").write_text(json.dumps(runs))
    run(*ranks(2), ROOT / "tests/method_runs.py", tmp_path / "runs.json")

    for number, words in enumerate(runs):
        config = load_config(None, words)
        rows = tiny.read_lines(Path(config.output, "metrics.jsonl"))
        if number < len(expected):
            assert (rows[0]["train/loss"], rows[0]["policy/grad_norm"]) == pytest.approx(expected[number], rel=1e-3)
        alone = load_config(None, [*words[:-1], f"output={config.output}-alone"])
        with Trainer(alone, reward=tiny.varied if config.algo.name == "grpo" else None) as trainer:
            metrics = trainer.fit()
        for key in {"policy/grad_norm"} | (metrics.keys() & {"train/loss", "kl/teacher", "reward/mean"}):
            assert rows[-1][key] == pytest.approx(metrics[key], rel=2e-3), (words, key)


def test_a_pairs_prompt_runs_once_and_lora_holds_no_second_model(make_supervised):
    rows = [{"prompt": tiny.PROMPTS[-1], "chosen": "yes", "rejected": "no"}]
    first = make_supervised("dpo", "model.lora.rank=2", "train.batch_size=1", "train.lr=1e-2", rows=rows)
    packs = record_results(first.run.models.policy.policy_model, "pack")
    assert first.fit()["train/loss"] < 0.69
    assert {pack.input_ids.numel() for pack in packs} == {len(first.tokenizer.encode(tiny.PROMPTS[-1] + "yesno"))}
    second = make_supervised("dpo", f"model.adapter={first.output}/final", "train.batch_size=1", rows=rows)
    second.fit()
    losses = [row["train/loss"] for row in tiny.read_lines(second.output / "metrics.jsonl")]
    assert losses[0] == pytest.approx(math.log(2)) and losses[1] < 0.69  # its reference is the adapter as it came
    assert not first.run.models.beside_the_policy and not second.run.models.beside_the_policy


@pytest.mark.parametrize(("chat", "rank"), [(False, 0), (True, 2), wide(True, 0), wide(False, 2)])
def test_a_reward_model_scores_as_it_did_in_training_and_serves_ppo(make_supervised, make_trainer, run_job, chat, rank):
    trainer = make_supervised(
        "reward_model", f"data.chat={chat}", f"model.lora.rank={rank}", eval_data=supervised.PAIRS
    )
    trainer.fit()
    final, logged = trainer.output / "final", tiny.read_lines(trainer.output / "evals/step-2.jsonl")
    expected = [row[f"{side}_reward"] for row in logged for side in ("chosen", "rejected")]
    scored = run_job(score, "scores.jsonl", f"reward.model={final}", rows=supervised.PAIRS)
    assert [value for row in scored for value in row["scores"]] == pytest.approx(expected, abs=1e-5)

    model = transformers.AutoModelForSequenceClassification.from_pretrained(final).to(tiny.DEVICE)
    tokenizer, row = transformers.AutoTokenizer.from_pretrained(final), supervised.PAIRS[0]
    texts = [f"<s>{row['prompt']}{row[side]}</s>" for side in ("chosen", "rejected")]
    if chat:
        texts = [f"<s>[user]{row['prompt']}</s>[assistant]{row[side]}</s>" for side in ("chosen", "rejected")]
    inputs = tokenizer(texts, add_special_tokens=False, padding=True, return_tensors="pt").to(tiny.DEVICE)
    assert model(**inputs).logits[:, 0].tolist() == pytest.approx(expected[:2], abs=1e-5)

    ppo = make_trainer(f"reward.model={final}", f"critic.path={final}", reward=None)
    assert torch.equal(ppo.run.models.critic.policy_model.value_head.weight, model.score.weight)
    assert ppo.fit()["value/loss"] > 0


@pytest.mark.parametrize("method", ["sft", "reward_model", "dpo"])
def test_a_run_over_epochs_goes_on_exactly(make_supervised, tmp_path, method):
    def fitted(*more):
        trainer = make_supervised(method, "train.steps=100", "train.batch_size=2", *more)
        trainer.fit()
        return trainer

    whole = fitted("data.epochs=2")
    seen = [
        row["row"][-1] for step in range(1, 7) for row in tiny.read_lines(whole.output / f"rollouts/step-{step}.jsonl")
    ]
    assert whole.step == 6 and sorted(seen[:5]) == sorted(seen[5:]) == list("12345") and seen[:5] != seen[5:]
    first = fitted("data.epochs=0.5", f"output={tmp_path}/parts")
    assert first.step == 2
    with Trainer(load_config(first.output / "config.yaml", ["data.epochs=2"])) as resumed:
        resumed.fit()
    assert outcome(resumed.output) == outcome(whole.output)


def test_a_teacher_with_another_vocabulary_is_refused(make_trainer, model_folder, tmp_path):
    tiny.model().save_pretrained(tmp_path / "teacher")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<think>"])
    for other in (tiny.tokenizer(merges=[("b", "a")]), tokenizer):
        other.save_pretrained(tmp_path / "teacher")
        with pytest.raises(UserError, match=r"teacher\.path: .* another vocabulary"):
            make_trainer("algo.name=distill", f"teacher.path={tmp_path}/teacher", reward=None)
    with pytest.raises(UserError, match="smaller vocabulary"):
        make_trainer("algo.name=distill", f"teacher.path={model_folder(vocab_size=260)}", reward=None)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("algo.name=grpo algo.beta=0.04", "algo.beta is not used by grpo. Did you mean 'algo.kl_coef'"),
        ("algo.name=grpo algo.beta=0.1", "Did you mean 'algo.kl_coef'"),
        ("algo.name=ppo train.batch_size=8", "Did you mean 'rollout.prompts'"),
        ("algo.name=dpo algo.kl_coef=0.1", "Did you mean 'algo.beta'"),
        ("algo.name=dpo beta=0.1", "Did you mean 'algo.beta'"),
        ("algo.name=dpo algo.loss=clip", "must be sigmoid, ipo"),
        ("algo.name=sft train.epochs=3", "Did you mean 'data.epochs'"),
        ("algo.name=sft batch_size=3", "Did you mean 'train.batch_size'"),
        ("algo.name=sft reward.fn=exact", "reward.fn is not used by sft"),
        ("algo.name=sft reference.path=a", "reference.path is not used by sft"),
        ("algo.name=sft data.epochs=1 train.steps=5", "both set the run's length"),
        ("algo.name=distill", "teacher.path is required"),
        ("algo.name=distill teacher.path=a algo.clip=0.1", "not used by distill"),
        ("algo.name=grpo teacher.path=a", "unused while algo.distill_coef is 0"),
    ],
)
def test_a_key_that_the_method_does_not_use_is_refused(words, message):
    with pytest.raises(UserError, match=message):
        load_config(None, words.split())
