"""Evaluating from Python, graders by name, epochs in RL, the best checkpoint, the critic's head and the trackers."""

import pytest
import supervised
import tiny
import torch
from comparing import outcome
from job_rows import ROWS
from shortcuts import wide

import rlhf
from rlhf import UserError
from rlhf.tracking import tracker

HELD_OUT = [{"prompt": prompt, "answer": "4"} for prompt in ("So", "And then")]


class Echo(rlhf.Environment):
    def step(self, action):
        return rlhf.Step(reward=len(action), done=True)


@pytest.mark.parametrize("options", [{}, {"environment": Echo}], ids=["one turn", "episodes"])
def test_evaluate_gives_the_runs_own_figures_and_changes_nothing(make_trainer, options):
    class Evaluates:
        def on_step(self, trainer, metrics):
            seen.append(trainer.evaluate(HELD_OUT))

    seen, plain = [], make_trainer("algo.kl_coef=0.1", eval_data=HELD_OUT, **options)
    before, last = plain.evaluate(), plain.fit()
    logged = tiny.read_lines(plain.output / "evals/metrics.jsonl")
    assert before["eval/reward"] == logged[0]["eval/reward"] and len(logged) == 2
    watched = make_trainer("algo.kl_coef=0.1", callbacks=[Evaluates()], **options)
    watched.fit()
    assert options or outcome(watched.output)[1] == outcome(plain.output)[1]  # episodes' timing changes the rounding
    for metrics in (seen[-1], plain.evaluate(), watched.evaluate(HELD_OUT)):
        assert [metrics[key] for key in ("eval/reward", "eval/kl")] == pytest.approx(
            [last["eval/reward"], last["eval/kl"]], abs=1e-3
        )
    assert watched.evaluate({"mine": HELD_OUT})["eval/mine/reward"] == last["eval/reward"]
    with pytest.raises(UserError, match="needs rows"):
        watched.evaluate()


def test_evaluate_on_examples_follows_the_weights(make_supervised):
    trainer = make_supervised("sft")
    tiny.perturb(trainer.model)
    loss = trainer.evaluate(supervised.COMPLETIONS)["eval/loss"]
    assert loss == pytest.approx(supervised.sft_loss(trainer.model).item(), rel=1e-4)


def test_graders_by_name_stand_beside_functions(make_trainer):
    trainer = make_trainer("train.steps=1", reward=["gsm8k", tiny.varied, "length"])
    metrics = trainer.fit()
    assert metrics["reward/length"] < 0
    assert metrics["reward/mean"] == pytest.approx(
        sum(metrics[f"reward/{name}"] for name in ("gsm8k", "varied", "length"))
    )
    with pytest.raises(UserError, match="Did you mean 'gsm8k'"):
        make_trainer(reward="gsm8")


def test_the_batch_jobs_from_python(job_settings, tmp_path):
    answers = rlhf.generate(rlhf.load_config(None, job_settings("answers.jsonl")))
    scoring = {"data": {"input": str(answers)}, "reward": {"fn": "exact"}, "output": f"{tmp_path}/scores.jsonl"}
    assert len(tiny.read_lines(rlhf.score(rlhf.load_config(scoring)))) == len(ROWS)
    results = rlhf.evaluate(rlhf.load_config(None, job_settings("results", "reward.fn=length")))
    assert results == tiny.read_lines(tmp_path / "results/results.jsonl") and results[0]["rows"] == len(ROWS)
    with pytest.raises(UserError, match="what load_config returns"):
        rlhf.generate(scoring)


def test_epochs_set_the_length_of_an_rl_run_and_more_extend_it(make_trainer, tmp_path):
    words = "train.steps=100", f"output={tmp_path}/run"  # the default, and 4 rows in steps of 3
    assert make_trainer(*words, "data.epochs=1").fit()["step"] == 2
    assert make_trainer(*words, "data.epochs=2.25").fit()["step"] == 3


def test_the_best_checkpoint_follows_the_chosen_metric(make_trainer):
    def best_and_figures(*words):
        trainer = make_trainer(*words, "algo.kl_coef=0.1", "train.steps=3", "eval.every=1", eval_data=HELD_OUT)
        trainer.run.evaluate = lambda sets, step: ({"eval/reward": step, "eval/size": [5, 9, 1, 7][step]}, [])
        trainer.fit()
        return (trainer.output / "best").resolve().name

    assert best_and_figures("checkpoint.best_metric=size") == "checkpoint-1"
    assert best_and_figures("checkpoint.best_metric=eval/size", "checkpoint.best_is=lowest") == "checkpoint-2"
    with pytest.raises(UserError, match=r"no 'eval/sise'. Did you mean 'eval/size'"):
        best_and_figures("checkpoint.best_metric=sise")


@pytest.mark.parametrize("pools", [False, True])
def test_a_run_keeps_the_value_head_that_it_has(make_trainer, pools):
    first = make_trainer("checkpoint.every=1", *([] if pools else ["critic.pooling=false"]))
    first.fit()
    branch = make_trainer(f"resume={first.output}/checkpoint-1")
    branch.fit()
    heads = [trainer.run.models.policy.policy_model.value_head.state_dict() for trainer in (first, branch)]
    torch.testing.assert_close(*heads, rtol=0, atol=0)
    assert ("pooled_weight" in heads[1]) == pools


@pytest.mark.parametrize("service", ["tensorboard", wide("mlflow")])
def test_a_tracker_gets_every_metric_across_a_resume(make_trainer, tmp_path, monkeypatch, capsys, service):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    words = f"log.to={service}", f"output={tmp_path}/run", "reward.kwargs={api_key: sk-0123456789abcdef0123}"
    for steps in (2, 3):
        make_trainer(*words, f"train.steps={steps}", "eval.pass_reward=0.5", eval_data=HELD_OUT).fit()
    if service == "tensorboard":
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
        rewards, passes = events.Scalars("reward/mean"), events.Scalars("eval/pass@1")
    else:
        from mlflow import MlflowClient

        client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
        (run,) = client.search_runs([client.get_experiment_by_name("rlhf").experiment_id])
        rewards, passes = (client.get_metric_history(run.info.run_id, key) for key in ("reward/mean", "eval/pass_1"))
        assert run.info.status == "FINISHED" and run.data.params["train.lr"] == "0.001"
    expected = {row["step"]: row["reward/mean"] for row in tiny.read_lines(tmp_path / "run/metrics.jsonl")}
    assert {event.step: event.value for event in rewards} == pytest.approx(expected)
    assert [event.step for event in passes] == [0, 2, 3] and "failed" not in capsys.readouterr().out
    assert not any(b"sk-0123" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_the_report_reloads_while_the_run_is_live(make_trainer, monkeypatch):
    class Reads:
        def on_step(self, trainer, metrics):
            pages.append((trainer.output / "report.html").read_text())

    monkeypatch.setattr(tracker, "_REFRESH_SECONDS", 1e-9)
    monkeypatch.setattr(tracker, "_REPORT_SHARE", 1e9)
    pages, trainer = [], make_trainer(callbacks=[Reads()])
    trainer.fit()
    assert all('http-equiv="refresh"' in page and f"{step} of 2" in page for step, page in enumerate(pages, start=1))
    assert len(pages) == 2 and 'http-equiv="refresh"' not in (trainer.output / "report.html").read_text()
