"""Checkpoints, stops and resumes, in one process."""

import json
import math
import os
import random
import resource
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import tiny
import torch
import transformers
from comparing import outcome
from processes import run
from shortcuts import wide

from rlhf import Trainer, UserError, load_config
from rlhf.checkpoint import store as checkpoint
from rlhf.tracking.folder import checkpoints

STATEFUL = ("algo.kl_coef=0.1", "algo.kl_target=0.05", "algo.kl_horizon=30", "train.minibatches=2", "train.warmup=3")


def noisy(completion_ids):
    return [reward + random.random() + torch.rand(1).item() for reward in tiny.varied(completion_ids)]


def fit(trainer, seed=0):
    random.seed(seed), torch.manual_seed(seed)
    trainer.fit()
    return trainer.output


@pytest.mark.parametrize(
    "layout",
    [
        *("train.zero_stage=0 model.dtype=float32", wide("train.zero_stage=0 model.dtype=bfloat16")),
        *("train.zero_stage=2 model.dtype=bfloat16", wide("train.zero_stage=2 model.dtype=float32")),
        *("train.zero_stage=3 model.dtype=float32", wide("train.zero_stage=3 model.dtype=bfloat16")),
        *(wide(f"train.zero_stage=1 model.dtype={dtype}") for dtype in ("float32", "bfloat16")),
        wide("train.zero_stage=3 model.lora.rank=4 train.offload_optimizer=true"),
        "train.zero_stage=2 train.offload_optimizer=true critic.path={model} critic.warmup=2",
        wide("rollout.engine=vllm data.eval=builtin:reviews-eval eval.every=1 eval.max_tokens=2"),
        "rollout.engine=vllm model.lora.rank=4 critic.path={model}",
    ],
)
def test_an_extended_run_is_bit_equal_to_an_unbroken_one(make_trainer, model_folder, layout):
    settings = (*STATEFUL, *layout.format(model=model_folder()).split())
    unbroken = fit(make_trainer(*settings, "train.steps=4", reward=noisy, model="llama-tied"))
    short = fit(make_trainer(*settings, reward=noisy, model="llama-tied"))
    fit(make_trainer(*settings, "train.steps=4", f"output={short}", reward=noisy, model="llama-tied"), seed=1)
    assert outcome(short) == outcome(unbroken)


def test_a_run_moves_through_every_zero_stage(make_trainer, tmp_path):
    for steps, stage in enumerate([0, 3, 1, 2, 0], start=1):
        moved = make_trainer(*STATEFUL, f"train.steps={steps}", f"train.zero_stage={stage}", f"output={tmp_path}/moved")
        moved.fit()
    unbroken = make_trainer(*STATEFUL, "train.steps=5")
    unbroken.fit()
    torch.testing.assert_close(moved.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.cpu_only("a GPU's default kernels do not repeat to the bit")
@pytest.mark.parametrize("kills", [2, wide(4)])
@pytest.mark.wide
def test_kills_at_random_moments(kills):
    """Every other kill comes during a save."""
    assert f"{kills} of {kills} resumed runs equal" in run("benchmarks/kill_resume.py", f"--kills={kills}")


@pytest.mark.parametrize("engine", [wide("hf"), "vllm"])
def test_a_signal_in_any_phase_saves_the_last_whole_step(make_trainer, engine):
    settings = (
        *STATEFUL,
        f"rollout.engine={engine}",
        "train.steps=3",
        "data.eval=builtin:reviews-eval",
        "eval.every=1",
        "eval.max_tokens=2",
    )
    expected = outcome(fit(make_trainer(*settings, reward=noisy)))
    phases = {  # what is interrupted once step 1 is done, and the step that is then saved
        "generation": (lambda t: (t.run.predictor.engine, "advance"), False, 1),
        "reward": (lambda t: (t.run.task.rewards, "score"), False, 1),
        "backward pass": (lambda t: (t.run.models.policy.engine, "backward"), False, 1),
        "update": (lambda t: (t.run.models.policy, "optim_step"), False, 2),
        "evaluation": (lambda t: (t.run.predictor.engine, "advance"), True, 1),
    }
    for number, (phase, (find, in_evaluation, saved)) in enumerate(
        list(phases.items())[: 1 if engine == "vllm" else None]
    ):
        trainer, sent = make_trainer(*settings, "train.micro_batch_tokens=auto", reward=noisy), []
        (owner, name), kind = find(trainer), [signal.SIGTERM, signal.SIGINT][number % 2]

        def signalled(
            *args, original=getattr(owner, name), trainer=trainer, kind=kind, sent=sent, early=in_evaluation, **options
        ):
            if trainer.step == 1 and not sent and (early or (trainer.output / "evals/step-1.jsonl").exists()):
                sent.append(kind)
                os.kill(os.getpid(), kind)
            return original(*args, **options)

        setattr(owner, name, signalled)
        with pytest.raises(KeyboardInterrupt if kind == signal.SIGINT else SystemExit):
            fit(trainer)
        saved += phase == "backward pass"  # its one pack is the last, so the update follows with no check between
        assert max(checkpoints(trainer.output)) == trainer.step == saved, phase
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and not (trainer.output / "final").exists()
        assert outcome(fit(make_trainer(*settings, f"output={trainer.output}", reward=noisy), seed=1)) == expected, (
            phase
        )


def test_the_time_limit_abandons_a_training_pass(make_trainer, capsys, monkeypatch):
    settings = ("train.steps=3", "train.micro_batch_tokens=20", "train.zero_stage=2")
    trainer = make_trainer(*settings, "train.max_minutes=60")
    backward = trainer.run.models.policy.engine.backward

    def slow(*args, **options):
        if trainer.step:
            monkeypatch.setattr("rlhf.distributed.stop.time", SimpleNamespace(monotonic=lambda: math.inf))
        return backward(*args, **options)

    trainer.run.models.policy.engine.backward = slow
    assert trainer.fit()["step"] == 1 and "Stopped after step 1" in capsys.readouterr().out
    monkeypatch.undo()
    assert outcome(fit(make_trainer(*settings, f"output={trainer.output}"))) == outcome(fit(make_trainer(*settings)))


def test_a_failing_reward_loses_no_step(make_trainer):
    trainer = make_trainer(
        "train.steps=5",
        reward=lambda completion_ids, trainer_state: [1 / (3 - trainer_state.global_step)] * len(completion_ids),
    )
    with pytest.raises(UserError, match="ZeroDivisionError"):
        trainer.fit()
    assert list(checkpoints(trainer.output)) == [3]


@pytest.mark.parametrize("limit", [2_000, 200_000])
def test_a_full_disk_leaves_the_last_checkpoint_whole(make_trainer, monkeypatch, limit):
    """A limit on the size of a file makes the system refuse writes as a full disk does."""
    settings = ("train.steps=4", "checkpoint.every=2", "checkpoint.keep=1", "checkpoint.older=delete")
    trainer, before = make_trainer(*settings), resource.getrlimit(resource.RLIMIT_FSIZE)

    def on_a_full_disk(*args, save=checkpoint.save_checkpoint_on_all_ranks):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]) if trainer.step == 4 else before)
        try:
            return save(*args)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"Could not write .*checkpoint-4.*too large"):
        patch.setattr(checkpoint, "save_checkpoint_on_all_ranks", on_a_full_disk)
        trainer.fit()
    assert [path.name for path in trainer.output.glob("*checkpoint*")] == ["checkpoint-2"]
    assert outcome(fit(make_trainer(*settings, f"output={trainer.output}"))) == outcome(fit(make_trainer(*settings)))


@pytest.mark.parametrize("older", ["weights", "delete"])
def test_the_newest_and_the_best_are_kept(make_trainer, older):
    def peaks_at_3(completion_ids, trainer_state):
        return [reward / 100 - abs(trainer_state.global_step - 3) for reward in tiny.varied(completion_ids)]

    settings = ("train.steps=10", "checkpoint.every=2", f"checkpoint.older={older}", "model.lora.rank=2")
    folder = fit(
        make_trainer(
            *settings, "data.eval=builtin:reviews-eval", "eval.every=3", "eval.max_tokens=1", reward=peaks_at_3
        )
    )
    saved = checkpoints(folder)
    assert list(saved) == ([2, 3, 4, 6, 8, 10] if older == "weights" else [3, 8, 10])
    assert [step for step, path in saved.items() if (path / "resume").exists()] == [3, 8, 10]
    assert (folder / "best").resolve() == saved[3].resolve()
    peft.AutoPeftModelForCausalLM.from_pretrained(next(iter(saved.values())))
    assert (saved[10] / "adapter_model.safetensors").read_bytes() == outcome(folder)[1]


def test_another_experiment_in_the_same_folder_is_refused_and_shown(make_trainer, model_folder, tmp_path):
    folder = fit(make_trainer())
    before = outcome(folder), (folder / "config.yaml").read_text()
    other_rows = tiny.write_lines(tmp_path / "other.jsonl", [{"prompt": p, "answer": "5"} for p in tiny.PROMPTS])
    for change, message in {
        "train.lr=0.5": r"train\.lr was 0\.001 and is now 0\.5",
        "seed=1": "seed was 0 and is now 1",
        f"data.train={other_rows}": r"data\.train was \"4 prompts",
        f"model.path={model_folder(seed=1)}": r"model\.path was",
        "resume=never": "resume is never",
        f"resume={folder}/checkpoint-2": "would overwrite",
        "train.steps=1": "at step 2 already",
    }.items():
        with pytest.raises(UserError, match=message):
            make_trainer(f"output={folder}", change)
    with pytest.raises(UserError, match=r"reward was .*varied.* and is now .*noisy"):
        make_trainer(f"output={folder}", reward=noisy)
    assert (outcome(folder), (folder / "config.yaml").read_text()) == before
    moved = shutil.copy(tmp_path / "prompts.jsonl", tmp_path / "moved.jsonl")
    assert make_trainer(f"output={folder}", f"data.train={moved}", "checkpoint.keep=5").fit()["step"] == 2
    assert outcome(folder) == before[0]


def test_a_fork_goes_on_with_other_settings(make_trainer, tmp_path):
    parent = fit(make_trainer("train.steps=4", "checkpoint.every=2"))
    same = fit(make_trainer("train.steps=4", f"resume={parent}/checkpoint-2"))
    assert outcome(same) == (outcome(parent)[0][2:], outcome(parent)[1])
    still = ("train.lr=0", f"resume={parent}/checkpoint-2", f"output={tmp_path}/still")
    for steps in (3, 4):  # the same command resumes the fork itself
        fit(make_trainer(*still, f"train.steps={steps}"))
    assert outcome(tmp_path / "still")[1] == (parent / "checkpoint-2/model.safetensors").read_bytes()
    with pytest.raises(UserError, match="do not fit this run"):
        make_trainer("train.steps=4", f"resume={parent}/checkpoint-2", "model.lora.rank=2")
    with pytest.raises(UserError, match=r"Did you mean .*checkpoint-4"):
        make_trainer(f"resume={parent}")


def test_a_branch_with_other_data_starts_at_its_first_row(make_supervised, make_trainer, tmp_path):
    def rows(name, count):
        return [{"prompt": f"{name}{number}", "completion": "x"} for number in range(count)]

    def prompts(folder, steps):
        return [row["prompt"] for step in steps for row in tiny.read_lines(folder / f"rollouts/step-{step}.jsonl")]

    parent = fit(make_supervised("sft", "train.steps=4", rows=rows("old", 8)))
    words = [f"model.path={parent}/final", "algo.name=sft", "wandb.mode=disabled", "train.batch_size=10"]
    words += [f"data.train={tiny.write_lines(tmp_path / 'new.jsonl', rows('new', 50))}", f"output={tmp_path}/branch"]
    for epochs in (0.4, 1):  # the same command resumes the branch
        with Trainer(load_config(None, [*words, f"resume={parent}/checkpoint-4", f"data.epochs={epochs}"])) as branch:
            metrics = branch.fit()
    assert (metrics["step"], metrics["train/epoch"]) == (9, 1)
    assert sorted(prompts(branch.output, range(5, 10))) == sorted(row["prompt"] for row in rows("new", 50))

    parent = fit(make_trainer())
    words = [f"data.train={tmp_path}/new.jsonl", "data.shuffle=false", "train.steps=3"]
    assert prompts(fit(make_trainer(*words, f"resume={parent}/checkpoint-2")), [3])[0] == "new0"


def test_another_model_is_refused_however_it_differs(make_trainer, tmp_path):
    folder, model = tmp_path / "base", tiny.model(intermediate_size=2048)
    model.save_pretrained(folder), tiny.tokenizer().save_pretrained(folder)
    words = (f"model.path={folder}", "model.lora.rank=2", "train.steps=3")
    run = fit(make_trainer(*words, "train.steps=1"))
    weights = (folder / "model.safetensors").read_bytes()
    early = len(weights) - (1 << 20) - 100
    edits = {
        "config.json": ((folder / "config.json").read_bytes().replace(b"10000.0", b"20000.0"), r"config\.json of"),
        "generation_config.json": (b'{"eos_token_id": [1, 7]}', "end tokens of"),
        "model.safetensors": (weights[:early] + bytes(8) + weights[early + 8 :], "weights of"),
    }
    for name, (edited, message) in edits.items():
        original = (folder / name).read_bytes()
        (folder / name).write_bytes(edited)
        with pytest.raises(UserError, match=f"different experiment: .*{message} model.path was"):
            make_trainer(*words, f"output={run}")
        with pytest.raises(UserError, match=f"trained on another base: .*{message} model.path was"):
            make_trainer(*words, f"resume={run}/checkpoint-1")
        (folder / name).write_bytes(original)
    moved = shutil.copytree(folder, tmp_path / "moved")
    assert make_trainer(*words, f"model.path={moved}", f"output={run}").step == 1


def test_a_format_4_run_resumes_with_todays_defaults(in_copy_of, capsys):
    """That version dropped a long row of its training data, and trained on a flagged row of its held-out data."""
    in_copy_of("format-4-defaults")
    config = json.loads(Path("model/config.json").read_text()) | {"max_position_embeddings": 4096}
    Path("model/config.json").write_text(json.dumps(config))
    rows = [{"prompt": "x" * length, "completion": "y"} for length in (1, 2, 2100)]
    tiny.write_lines(Path("train.jsonl"), rows)
    words = ["algo.name=sft", "model.path=model", "data.train=train.jsonl", "data.eval=held_out.jsonl", "output=run"]
    words += ["model.lora.rank=1", "train.batch_size=1", "train.steps=2", "wandb.mode=disabled"]
    os.utime("run/config.yaml", (1, 1))
    with pytest.raises(UserError, match=r"data\.eval was"):  # its file may have been edited since
        Trainer(load_config(None, words))
    os.utime("held_out.jsonl", (0, 0))
    for _ in range(2):
        with Trainer(load_config(None, words)) as trainer:
            assert trainer.step and trainer.fit()["step"] == 2
    assert "the files of data.train are unchanged" in capsys.readouterr().out


def test_with_no_output_an_unfinished_run_is_taken_up(make_trainer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [["train.steps=1"], ["train.steps=2"], ["train.steps=2"], ["train.steps=3", "seed=1"]]
    assert [fit(make_trainer("output=null", *words)).name for words in runs] == ["ppo", "ppo", "ppo-2", "ppo-3"]


def test_wandb_keeps_its_id(make_trainer):
    folder = fit(make_trainer("wandb.mode=offline", "train.steps=1"))
    fit(make_trainer("wandb.mode=offline", f"output={folder}"))
    saved = json.loads((folder / "checkpoint-2/resume/state.json").read_text())
    assert {path.stem for path in folder.glob("wandb/offline-run-*/*.wandb")} == {f"run-{saved['wandb_id']}"}


def test_other_formats(make_trainer):
    folder = fit(make_trainer())
    (folder / "run.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="later version"):
        make_trainer(f"output={folder}")
    (folder / "run.json").write_text('{"format": 1}')  # as format 1 left it
    shutil.rmtree(folder / "checkpoint-2")
    with pytest.raises(UserError, match="without checkpoints"):
        make_trainer(f"output={folder}")
    assert load_config(folder / "config.yaml").train.steps == 2
    transformers.AutoModelForCausalLM.from_pretrained(folder / "final")


def test_format_2_resumes_where_its_prompts_are_now_read_differently(in_copy_of, capsys):
    """Its tokenizer adds an end token, its folder has a test split and a preference pair, and its reward has a key."""
    in_copy_of("format-2-reread")
    words = ["train.steps=2", "reward.0.kwargs.api_key=another-key"]
    with pytest.raises(UserError, match=r"reward\.kwargs was"):
        Trainer(load_config("run/config.yaml", [*words, "reward.0.kwargs.scale=3"]))
    Path("data/extra.jsonl").write_text('{"prompt": "New"}')
    with pytest.raises(UserError, match=r"data\.train was"):
        Trainer(load_config("run/config.yaml", words))
    Path("data/extra.jsonl").unlink()
    with Trainer(load_config("run/config.yaml", words)) as trainer:
        assert trainer.step == 1 and trainer.fit()["step"] == 2
    assert "makes other prompts of them" in capsys.readouterr().out
    assert not any(b"first-key" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    with Trainer(load_config("run/config.yaml", words)) as trainer:
        assert trainer.step == 2


@pytest.mark.parametrize("name", ["format-2", "format-3"])
def test_a_run_that_a_release_wrote_still_resumes(in_copy_of, name):
    in_copy_of(name)
    runs = ["output=run"], ["output=new", "critic.pooling=false"]  # the stored run keeps its value head
    folders = [fit(Trainer(load_config("run/config.yaml", ["train.steps=4", *words]))) for words in runs]
    resumed, unbroken = (
        transformers.AutoModelForCausalLM.from_pretrained(Path(f, "final")).state_dict() for f in folders
    )
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-4)
    assert [row["step"] for row in outcome(folders[0])[0]] == [1, 2, 3, 4]


def zeros_inside(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(min(1 << 16, path.stat().st_size // 4)))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("policy.weights.0.safetensors", zeros_inside),
        ("policy.exp_avg_sq.0.safetensors", Path.unlink),
        ("state.json", zeros_inside),
        ("checksums.0.json", Path.unlink),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(make_trainer, capsys, name, damage):
    settings = ("checkpoint.every=1", "rollout.max_tokens=3")
    folder = fit(make_trainer(*settings))
    expected = outcome(folder)
    damage(folder / "checkpoint-2/resume" / name)
    with pytest.raises(UserError, match="damaged"):
        make_trainer(*settings, f"resume={folder}/checkpoint-2", "train.steps=3")
    assert outcome(fit(make_trainer(*settings, f"output={folder}"))) == expected
    assert f"is damaged: resume/{name}" in capsys.readouterr().out and (folder / "checkpoint-2.damaged").is_dir()
    for step in (1, 2):
        damage(folder / f"checkpoint-{step}/resume" / name)
    with pytest.raises(UserError, match="No earlier checkpoint is whole"):
        make_trainer(*settings, f"output={folder}")


def test_a_damaged_log_never_blocks_a_resume(make_trainer, capsys):
    folder = fit(make_trainer())
    (folder / "metrics.jsonl").write_bytes(b'\x00\xff{"step\n[]\n{"step": 2}\n')
    assert make_trainer(f"output={folder}", "train.steps=3").fit()["step"] == 3
    assert "lines 1, 2 are left out" in capsys.readouterr().out


def test_an_edit_to_a_module_that_the_reward_imports_is_refused(make_trainer, tmp_path):
    (tmp_path / "my_scale.py").write_text("SCALE = 1\n")
    (tmp_path / "r.py").write_text("import my_scale\n\ndef f(solution_str):\n    return my_scale.SCALE\n")
    settings = (f"reward.fn={tmp_path}/r.py", "train.steps=1", f"output={tmp_path}/run")
    fit(make_trainer(*settings, reward=None))
    (tmp_path / "my_scale.py").write_text("SCALE = 1  # only a comment\n")
    assert make_trainer(*settings, reward=None).step == 1
    (tmp_path / "my_scale.py").write_text("SCALE = 2\n")
    with pytest.raises(UserError, match=r"what the rewards use was .*my_scale\.py"):
        make_trainer(*settings, reward=None)
