"""A run from the user's side: it learns, and leaves a folder that other tools open."""

import json
import math

import peft
import pytest
import tiny
import torch
import transformers

from rlhf import Trainer, UserError, load_config
from rlhf.dist.deepspeed_compat import gathered_model

IDS = tiny.ids([[0, 40, 50, 60, 70]])
PROMISED_METRICS = {
    *("step", "reward/mean", "reward/std", "reward/varied", "kl/ref", "kl/old", "policy/loss", "policy/entropy"),
    *("policy/grad_norm", "policy/lr", "policy/clip_fraction", "value/loss", "value/explained_variance"),
    *("response/tokens_mean", "response/truncated", "sync/logprob_gap", "sync/importance_max"),
    *("sync/importance_capped", "time/step", "time/switch", "time/generate", "time/reward", "time/train"),
    "memory/peak_gb",
}


def low_ids(completion_ids):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("algorithm", ["ppo", "ppo with a critic", "grpo"])
@pytest.mark.parametrize("engine", ["vllm", "hf"])
def test_it_learns(make_trainer, model_folder, engine, algorithm, lora):
    settings = [f"rollout.engine={engine}", f"algo.name={algorithm.split()[0]}", "train.steps=15", "rollout.samples=16"]
    settings += ["model.lora.rank=8", "train.lr=1e-2"] if lora else ["train.lr=5e-3"]
    settings += [f"critic.path={model_folder()}", "critic.lr=1e-3"] if "critic" in algorithm else []
    trainer = make_trainer(*settings, "rollout.max_tokens=2", "algo.kl_coef=0.001", reward=low_ids)

    def chance_of_a_low_id():
        logits = [trainer.model(tiny.ids([trainer.tokenizer.encode(p)])).logits[0, -1] for p in tiny.PROMPTS]
        return torch.stack(logits).softmax(-1)[:, :100].sum(-1).mean().item()

    before = chance_of_a_low_id()
    trainer.fit()
    assert chance_of_a_low_id() > before + (0.08 if lora else 0.3)  # LoRA leaves the random head as it is


def test_the_runs_folder(make_trainer, tmp_path, capfd):
    easy = tiny.write_lines(tmp_path / "easy.jsonl", [{"prompt": [{"role": "user", "content": "hi"}]}])
    held_out = (f"data.eval.easy={easy}", "data.eval.hard=builtin:reviews-eval", "eval.every=2", "eval.samples=2")
    trainer = make_trainer("rollout.engine=vllm", "train.steps=3", "algo.kl_coef=0.1", *held_out)
    trainer.fit()
    folder = trainer.output
    rows = tiny.read_lines(folder / "metrics.jsonl")
    assert [(row["step"], "eval/reward" in row) for row in rows] == [(1, False), (2, True), (3, True)]
    for row in rows:
        assert all(math.isfinite(row[key]) for key in PROMISED_METRICS)
        assert row["time/step"] >= sum(row[f"time/{part}"] for part in ("switch", "generate", "reward", "train"))
        samples = tiny.read_lines(folder / f"rollouts/step-{row['step']}.jsonl")
        assert row["reward/mean"] == pytest.approx(sum(sample["reward"] for sample in samples) / 12)
        assert all(sample["finish"] == "eos" or sample["tokens"] == 10 for sample in samples)
        assert set(samples[0]) >= {"row", "prompt", "response", "rewards", "advantage", "finish"}
    assert rows[0]["kl/ref"] == pytest.approx(0, abs=1e-5) != rows[-1]["kl/ref"]
    assert rows[-1]["eval/reward"] == pytest.approx((rows[-1]["eval/easy/reward"] + rows[-1]["eval/hard/reward"]) / 2)
    assert [row["step"] for row in tiny.read_lines(folder / "evals/metrics.jsonl")] == [0, 2, 3]
    assert len(tiny.read_lines(folder / "evals/step-0.jsonl")) == 2 * 65
    assert json.loads((folder / "run.json").read_text())["format"] == 3
    shown = capfd.readouterr()
    assert "Held-out reward" in shown.out and "INFO" not in shown.out + shown.err

    again = Trainer(load_config(folder / "config.yaml", [f"output={tmp_path}/again"]), reward=tiny.varied)
    again.fit()
    again.close()
    assert (again.output / "final/model.safetensors").read_bytes() == (folder / "final/model.safetensors").read_bytes()


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("lora", [0, 4])
@pytest.mark.parametrize("model", ["llama-tied", "gpt2"])
def test_final_opens_with_plain_transformers_or_peft(make_trainer, model, lora, stage):
    trainer = make_trainer(f"model.lora.rank={lora}", f"train.zero_stage={stage}", model=model)
    trainer.fit()
    final = trainer.output / "final"
    assert [path.name for path in final.glob("*.safetensors")] == [f"{'adapter_' * bool(lora)}model.safetensors"]
    opened = (peft.AutoPeftModelForCausalLM if lora else transformers.AutoModelForCausalLM).from_pretrained(final)
    opened.to(tiny.DEVICE)
    with gathered_model(trainer.model), torch.no_grad():
        torch.testing.assert_close(opened(IDS).logits, trainer.model(IDS).logits)
        assert (opened(IDS).logits - tiny.model(model)(IDS).logits).abs().max() > 0.01
    assert transformers.AutoTokenizer.from_pretrained(final).encode("ab") == tiny.tokenizer().encode("ab")


def test_training_from_an_adapter_starts_at_zero_kl(make_trainer, tmp_path):
    adapted = peft.get_peft_model(tiny.model(), peft.LoraConfig(r=4, use_rslora=True, target_modules="all-linear"))
    tiny.perturb(adapted)
    adapted.save_pretrained(tmp_path / "adapter")
    trainer = make_trainer(f"model.adapter={tmp_path}/adapter", "algo.kl_coef=0.1", "rollout.engine=vllm")
    torch.testing.assert_close(trainer.model(IDS).logits, adapted.eval()(IDS).logits)
    trainer.fit()
    first, second = (row["kl/ref"] for row in tiny.read_lines(trainer.output / "metrics.jsonl"))
    assert first == pytest.approx(0, abs=1e-5) != second
    with pytest.raises(UserError, match="does not fit"):
        make_trainer(f"model.adapter={tmp_path}/adapter", model="gpt2")


def test_a_users_files_are_never_overwritten(make_trainer, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match=r"config\.yaml"):
        make_trainer(f"output={tmp_path}")
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_an_immediate_end_is_a_one_token_action(make_trainer, tmp_path):
    model = tiny.model()
    model.generation_config.eos_token_id = list(range(tiny.VOCABULARY))
    model.save_pretrained(tmp_path / "silent")
    tiny.tokenizer().save_pretrained(tmp_path / "silent")
    metrics = make_trainer(f"model.path={tmp_path}/silent", "rollout.engine=vllm").fit()
    assert (metrics["response/tokens_mean"], metrics["response/truncated"]) == (1, 0)
    assert math.isfinite(metrics["policy/loss"]) and metrics["policy/grad_norm"] > 0


def test_wandb_gets_metrics_config_and_samples_offline_with_no_account(make_trainer, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("WANDB_API_KEY", "WANDB_MODE", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    trainer = make_trainer("wandb.mode=auto", "data.eval=builtin:reviews-eval")
    last = trainer.fit()
    (run,) = trainer.output.glob("wandb/offline-run-*")
    log = next(run.glob("*.wandb")).read_bytes()
    assert all(text.encode() in log for text in ("reward/mean", "eval/reward", "max_logprob_gap"))
    assert repr(last["policy/grad_norm"]).encode() in log
    tables = [json.loads(path.read_text()) for path in run.glob("files/media/table/*.json")]
    assert {tuple(row[:2]) for table in tables for row in table["data"]} == {
        *((0, "eval"), (1, "train"), (2, "eval"), (2, "train"))
    }
