"""Colocated runs with rollout.max_staleness above 0, in one process."""

import copy
import json
import os
import shutil
import signal
import threading
from dataclasses import replace

import pytest
import tiny
import torch
from comparing import outcome
from delays import Delayed
from shortcuts import wide
from uneven import UNEVEN, assert_each_prompt_once_within_the_bound, distinct_prompts
from watching import record_batches, record_results

from rlhf import Environment, Step, SyncError, Trainer, UserError, infer_guard, load_config
from rlhf.rollout.driver import EpisodeDriver
from rlhf.types import Prompt, Request, Sampling


class KeepsWeights:
    def __init__(self):
        self.models = []

    def on_step(self, trainer, metrics):
        self.models.append(copy.deepcopy(trainer.model.state_dict()))


class EndsAfter:
    def __init__(self, step):
        self.step = step

    def on_step(self, trainer, metrics):
        return trainer.step == self.step


@pytest.mark.parametrize("engine", ["hf", "vllm"])
def test_each_action_has_the_log_probability_of_the_weights_that_it_names(make_trainer, tmp_path, engine):
    kept = KeepsWeights()
    settings = (*UNEVEN, distinct_prompts(tmp_path), f"rollout.engine={engine}", "rollout.temperature=0.8")
    trainer = make_trainer(*settings, "train.lr=3e-3", callbacks=[kept])
    batches = record_batches(trainer)
    trainer.fit()
    assert_each_prompt_once_within_the_bound(trainer.output)

    models = [tiny.model() for _ in range(7)]
    for model, weights in zip(models[1:], kept.models, strict=True):
        model.load_state_dict(weights)
    paused = 0
    for batch, row in zip(batches, tiny.read_lines(trainer.output / "metrics.jsonl"), strict=True):
        trajectories = [sample.trajectory for group in batch.groups for sample in group.samples]
        for each in trajectories:
            by_version = {version: tiny.plain_logprobs(models[version], each, 0.8) for version in set(each.versions)}
            expected = [by_version[version][place].item() for place, version in enumerate(each.versions)]
            assert each.logprobs == pytest.approx(expected, abs=1e-4)
            assert each.versions == sorted(each.versions) and (each.finish == "eos" or len(each.response_ids) == 60)
            paused += len(by_version) > 1
        ages = [batch.step - 1 - version for each in trajectories for version in each.versions]
        assert (row["rollout/staleness_mean"], row["rollout/staleness_max"]) == (sum(ages) / len(ages), max(ages))
    assert paused >= 3
    assert max(row["sync/importance_max"] for row in tiny.read_lines(trainer.output / "metrics.jsonl")) > 1.2


@pytest.mark.parametrize("engine", ["hf", "vllm"])
def test_pauses_change_nothing_of_a_greedy_response_even_inside_a_stop_string(make_trainer, engine):
    def generated(predictor, stop, pauses):
        driver = EpisodeDriver(predictor, episodes={})
        sampling = Sampling(24, temperature=0, repetition_penalty=1.3, stop=stop)
        for number, prompt in enumerate(tiny.PROMPTS):
            request = Request(predictor.tokenizer.encode(prompt), sampling, seed=0)
            driver.start((number,), Prompt("row", prompt, prompt, request.prompt_ids, {}), request)
        samples = driver.step_episodes_across_replica()
        while len(samples) < len(tiny.PROMPTS):
            driver.step_engine()
            samples |= driver.step_episodes_across_replica()
            if pauses:
                driver.pause()
        return [samples[key] for key in sorted(samples)]

    with infer_guard(make_trainer(f"rollout.engine={engine}")) as predictor:
        whole = generated(predictor, (), pauses=False)
        assert generated(predictor, (), pauses=True) == whole
        pairs = [sample.text[at : at + 2] for sample in whole for at in range(2, 20)]
        stop = tuple(pair for pair in pairs if len(pair) == 2 and pair.isascii())[:2]
        stopped = generated(predictor, stop, pauses=False)
        assert "stop" in [sample.trajectory.finish for sample in stopped]
        assert generated(predictor, stop, pauses=True) == stopped


@pytest.mark.parametrize(
    "more",
    [
        "algo.name=ppo algo.kl_coef=0.1 train.minibatches=2",
        wide("rollout.engine=vllm data.eval=builtin:reviews-eval eval.every=2 eval.max_tokens=2"),
        wide("algo.name=dapo rollout.max_staleness=1"),
        wide("rollout.engine=vllm model.lora.rank=4 train.zero_stage=3 model.dtype=bfloat16"),
    ],
)
def test_a_run_stopped_in_the_middle_of_generation_ends_on_the_same_bits(make_trainer, more):
    def often_flat(completion_ids):
        return [float(len(ids) > 12) for ids in completion_ids]

    settings = (*UNEVEN, *more.split())
    unbroken = make_trainer(*settings, reward=often_flat)
    unbroken.fit()
    if "dapo" in more:
        assert any(row["rollout/refilled"] for row in outcome(unbroken.output)[0])

    stopped = make_trainer(*settings, reward=often_flat)
    engine, tokens = stopped.run.predictor.engine, []

    def advance(usual=engine.advance):
        if stopped.step >= 1:
            tokens.append(1)
        if len(tokens) == 6:
            os.kill(os.getpid(), signal.SIGTERM)
        return usual()

    engine.advance = advance
    with pytest.raises(SystemExit):
        stopped.fit()
    assert (stopped.output / f"checkpoint-{stopped.step}/resume/rollouts.0.safetensors").exists()
    make_trainer(*settings, f"output={stopped.output}", reward=often_flat).fit()
    assert outcome(stopped.output) == outcome(unbroken.output)


def test_a_step_does_not_wait_for_a_slow_environment(make_trainer, tmp_path):
    first_step_is_done = threading.Event()

    class OneIsSlow(Environment):
        def reset(self, row):
            self.is_slow = row["prompt"].startswith("0:")

        def step(self, action):
            assert not self.is_slow or first_step_is_done.wait(20)
            return Step("go", reward=len(action) / 10)

    class Releases:
        def on_step(self, trainer, metrics):
            first_step_is_done.set()

    settings = (*UNEVEN, distinct_prompts(tmp_path), "data.shuffle=false", "env.max_turns=2", "env.turn_tokens=8")
    trainer = make_trainer(*settings, "data.max_prompt_tokens=40", environment=OneIsSlow, callbacks=[Releases()])
    trainer.fit()
    assert_each_prompt_once_within_the_bound(trainer.output)
    assert not any(
        each["prompt"].startswith("0:") for each in tiny.read_lines(trainer.output / "rollouts/step-1.jsonl")
    )


def test_a_run_with_an_environment_resumes_with_every_prompt(make_trainer, tmp_path, capsys):
    settings = (*UNEVEN, distinct_prompts(tmp_path), "env.turn_tokens=8", "data.max_prompt_tokens=40")
    settings += (f"output={tmp_path}/episodes",)
    make_trainer(*settings, environment=Delayed, callbacks=[EndsAfter(2)]).fit()
    make_trainer(*settings, environment=Delayed).fit()
    assert_each_prompt_once_within_the_bound(tmp_path / "episodes")
    fork = (f"resume={tmp_path}/episodes/checkpoint-2", f"output={tmp_path}/fork", "env.max_turns=2")
    make_trainer(*settings, *fork, environment=Delayed)
    assert "env.max_turns has changed" in capsys.readouterr().out


def test_one_token_answers_still_give_a_probe_of_many_tokens(make_trainer):
    trainer = make_trainer(*UNEVEN, "rollout.max_tokens=1", "train.steps=1")
    scores = record_results(trainer.run.predictor.engine, "score")
    trainer.fit()
    assert sum(map(len, scores[0])) >= 16


def test_a_wrong_engine_is_found_among_stale_samples(make_trainer):
    trainer = make_trainer(*UNEVEN, "rollout.engine=vllm")
    engine = trainer.run.predictor.engine

    def load(weights, *rest, usual=engine.load):
        if weights.version:  # it takes other weights, which pass the checks of the transfer itself
            weights = replace(weights, model=tiny.model())
        usual(weights, *rest)

    engine.load = load
    with pytest.raises(SyncError, match="on the probe, with the weights after step 1"):
        trainer.fit()
    assert trainer.step == 1


def test_a_step_whose_groups_are_done_already_needs_no_sync(make_trainer):
    trainer = make_trainer(*UNEVEN, "rollout.max_tokens=1")
    loads = record_results(trainer.run.predictor.engine, "load")
    trainer.fit()
    assert [row["rollout/staleness_max"] for row in outcome(trainer.output)[0]] == [0, 1, 2, 0, 1, 2]
    assert len(loads) == 2


@pytest.mark.wide
def test_a_fork_keeps_the_rollouts_only_if_they_fit_it(make_trainer, tmp_path, capsys):
    settings = (*UNEVEN, distinct_prompts(tmp_path), "checkpoint.every=2", "checkpoint.keep=5")
    first = make_trainer(*settings)
    first.fit()
    fork = (*settings, f"resume={first.output}/checkpoint-2")
    same = make_trainer(*fork)
    same.fit()
    assert outcome(same.output)[1] == outcome(first.output)[1] and "dropped" not in capsys.readouterr().out
    assert make_trainer(*fork, "rollout.samples=3").fit()["step"] == 6
    assert "rollout.samples has changed, so the rollouts" in " ".join(capsys.readouterr().out.split())

    for name in ("final", "checkpoint-6"):
        shutil.rmtree(first.output / name)
    (first.output / "checkpoint-4/resume/rollouts.0.safetensors").unlink()
    assert make_trainer(*settings, f"output={first.output}").step == 2
    assert "rollouts.0.safetensors is missing" in capsys.readouterr().out


@pytest.mark.parametrize("number", [4, 5])
def test_a_stored_checkpoint_goes_on_with_its_rollouts(in_copy_of, tmp_path, number):
    in_copy_of(f"format-{number}")
    assert json.loads((tmp_path / "run/checkpoint-2/resume/state.json").read_text())["format"] == number
    weights = []
    old_head = ["critic.pooling=false"] if load_config("run/config.yaml").algo.name == "ppo" else []
    for words in (["output=run"], ["output=new", *old_head]):
        with Trainer(load_config("run/config.yaml", words)) as trainer:
            trainer.fit()
            weights.append(trainer.model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("rollout.max_staleness=-1", "rollout.max_staleness"),
        ("rollout.max_staleness=65", "rollout.max_staleness"),
        ("rollout.max_staleness=1 rollout.extra_prompts=1", "extra_prompts drops the slowest prompts"),
        ("rollout.max_staleness=1 algo.importance_cap=null", "needs importance weights"),
        ("rollout.dedicated_ranks=1", "leaves no rank to train, since the job has 1 rank"),
        ("rollout.dedicated_ranks=2 ray.workers=2", "leaves none of ray.workers=2"),
        ("rollout.dedicated_ranks=3 rollout.tensor_parallel=2", "must divide rollout.dedicated_ranks"),
    ],
)
def test_bad_settings_are_refused_before_a_model_is_looked_for(make_trainer, settings, message):
    with pytest.raises(UserError, match=message):
        make_trainer("model.path=./nowhere", *settings.split())
