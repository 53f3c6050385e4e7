"""Environments, tools and agents that fail, hang or return odd things."""

import asyncio
import itertools
import json
import random
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import hanging
import pytest
import tiny
import torch
from comparing import assert_same_gradient
from scripted import episodes_of, json_call, played, start
from shortcuts import wide
from watching import record_batches, record_gradients

from rlhf import Environment, Step, ToolEnvironment, UserError
from rlhf.envs.spec import EnvSpec

TOKENIZER = tiny.tokenizer()
QUICK = "env.timeout=0.9", "env.on_error=skip"
LATE = "did not answer within 0.9 s (env.timeout)"


def beside_an_innocent(episodes, turns=("a</s>",), innocents_turns=("a</s>",), **row):
    """The sample of the episode with this row. Another is started with it and one after it, and both must be whole."""
    started = time.monotonic()
    try:
        guilty = start(episodes, TOKENIZER, turns, **row)
        innocents = [start(episodes, TOKENIZER, itertools.cycle(innocents_turns), how="")]
        guilty.result(40)
        innocents.append(start(episodes, TOKENIZER, itertools.cycle(innocents_turns), how=""))
        for sample in (each.result(40) for each in innocents):
            assert sample.reward == 1 or sample.turns[1]["content"] == "fine"
    finally:
        episodes.close()
    assert time.monotonic() - started < 30
    return guilty.result()


@pytest.mark.parametrize(
    ("code", "how", "fault"),
    [
        *((hanging.Plain, how, LATE) for how in ("sleeps", "spins")),
        *((hanging.Async, how, LATE) for how in ("sleeps", "spins", "awaits")),
        *((code, "exits", "raised SystemExit: 3") for code in (hanging.Plain, hanging.Async, hanging.agent)),
        *((code, "is cancelled", "raised CancelledError") for code in (hanging.Plain, hanging.Async)),
        *((hanging.agent, how, LATE) for how in ("sleeps", "awaits")),
    ],
)
def test_a_hang_or_an_exit_fails_its_own_episode_which_is_closed(code, how, fault, tmp_path):
    given = {"agent": code} if code is hanging.agent else {"environment": code}
    sample = beside_an_innocent(episodes_of(TOKENIZER, *QUICK, **given), how=how, closed=str(tmp_path / "closed"))
    assert fault in sample.failure and sample.reward is None and not sample.trajectories
    assert (tmp_path / "closed").exists() == (code is not hanging.agent)


@pytest.mark.parametrize(("how", "fault"), [("freezes", LATE), ("crashes", "ended its process, with status 7")])
def test_a_worker_that_freezes_or_dies_is_replaced(how, fault):
    episodes = episodes_of(TOKENIZER, *QUICK, f"env.path={hanging.__file__}:Plain")
    guilty = start(episodes, TOKENIZER, ["a</s>"], how=how)
    assert fault in guilty.result(40).failure
    assert start(episodes, TOKENIZER, ["a</s>"], how="").result(40).reward == 1
    episodes.close()


def calling(how, tool="misbehave"):
    return [json_call(tool, json.dumps({"how": how})), "Done</s>"]


@pytest.mark.wide
def test_a_tool_that_freezes_its_worker_gives_an_observation_and_spares_the_others():
    episodes = episodes_of(TOKENIZER, "env.timeout=0.4", f"env.tools={hanging.__file__}:misbehave")
    sample = beside_an_innocent(episodes, calling("freezes"), calling(""))
    assert sample.turns[1]["content"] == "Error: no result within 0.4 s." and sample.tool_uses == (("misbehave", True),)


@pytest.mark.wide
def test_a_frozen_trainer_is_killed_with_a_message():
    program = (
        "import hanging, scripted, tiny\n"
        "episodes = scripted.episodes_of(tiny.tokenizer(), 'env.timeout=0.4', environment=hanging.Plain)\n"
        "scripted.start(episodes, tiny.tokenizer(), ['a</s>'], how='freezes').result()"
    )
    ended = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(hanging.__file__).parent, capture_output=True, text=True, timeout=60
    )
    assert ended.returncode == -9 and "(env.timeout)" in ended.stdout and "env.isolate=true" in ended.stdout


class WithItsOwnStep(ToolEnvironment):
    def __init__(self):
        super().__init__([hanging.misbehave])

    async def step(self, action):
        return (await super().step(action.strip()))._replace(reward=0.25)


@pytest.mark.parametrize(
    ("environment", "tool", "how", "observation"),
    [
        (WithItsOwnStep, "misbehave", "sleeps", "Error: no result within 0.4 s."),
        (WithItsOwnStep(), "misbehave", "is cancelled", "Error: CancelledError: "),
        (ToolEnvironment([hanging.misbehave_async]), "misbehave_async", "sleeps", "Error: no result within 0.4 s."),
        (ToolEnvironment([hanging.misbehave_async]), "misbehave_async", "exits", "Error: SystemExit: 3"),
    ],
)
def test_a_tools_hang_or_exit_is_an_observation(environment, tool, how, observation):
    sample = played(TOKENIZER, calling(how, tool), "env.timeout=0.4", environment=environment)
    assert [turn["content"] for turn in sample.turns[1:]] == [observation, "Done"] and sample.tool_uses == (
        (tool, True),
    )


def circular():
    items = [1]
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("result", "observation"),
    [
        (lambda: {"city": "東京"}, '{"city": "東京"}'),
        (lambda: {(1, 2): 3}, "{(1, 2): 3}"),
        (circular, "[1, [...]]"),
        (lambda: 2**20000, "Error: ValueError: Exceeds the limit (4300 digits)"),
        (lambda: "a\ud800", "a?"),
        (lambda: None, "null"),
        (lambda: {}[2**20000], "Error: KeyError: (its message cannot"),
        (lambda: next(iter(())), "Error: StopIteration"),
        (lambda: type("Unprintable", (), {"__str__": lambda _: 1 / 0})(), "Error: ZeroDivisionError"),
    ],
)
def test_an_odd_result_is_an_observation(result, observation):
    def odd():
        """Gives something odd."""
        return result()

    sample = played(TOKENIZER, [json_call("odd"), "Done</s>"], environment=ToolEnvironment([odd]))
    assert sample.turns[1]["content"].startswith(observation) and sample.turns[2]["content"] == "Done"


TURNS = "data.chat=true", "data.max_prompt_tokens=90", "rollout.max_tokens=30", "env.turn_tokens=5", "algo.name=grpo"


class Counted(Environment):
    def __init__(self, log, fails):
        self.log, self.fails = log, fails

    def reset(self, row):
        self.log.append("reset")

    def step(self, action):
        if self.fails(action):
            raise OSError("the sandbox is down")
        return Step(reward=sum(map(ord, action)) % 5, done=True)

    async def close(self):
        self.log.append("close")


def test_a_failed_episode_is_unscored_counted_and_out_of_the_baseline(make_trainer, capsys):
    log, seen = [], []

    def reward(completions):
        seen.append(len(completions))
        return [0.0] * len(completions)

    environment = partial(Counted, log, lambda action: sum(map(ord, action)) % 3 == 0)
    settings = "env.on_error=skip", "train.steps=1", "algo.aggregation=token", "env.max_concurrent=3"
    trainer = make_trainer(*TURNS, *settings, reward=reward, environment=environment)
    steps, gradients = record_batches(trainer), record_gradients(trainer)
    metrics, policy, loss = trainer.fit(), tiny.model(), 0
    assert 0 < metrics["env/failed"] == metrics["reward/unscored"] == 12 - seen[-1]
    assert max(itertools.accumulate(1 if event == "reset" else -1 for event in log)) == 3 and log.count("close") == 13
    assert capsys.readouterr().out.count("the sandbox is down") == 1
    whole = [[sample for sample in group.samples if not sample.failure] for group in steps[0].groups]
    for samples in (group for group in whole if len(group) > 1):
        rewards = torch.tensor([sample.reward for sample in samples])
        for sample, advantage in zip(samples, (rewards - rewards.mean()) / (rewards.std() + 1e-6), strict=True):
            loss -= advantage * tiny.plain_logprobs(policy, sample.trajectory).sum()
    (loss / sum(sample.action_count for samples in whole for sample in samples)).backward()
    assert_same_gradient(gradients[0], policy)


def test_a_retry_starts_a_new_environment(make_trainer):
    log, steps = [], itertools.count()
    environment = partial(Counted, log, lambda _: next(steps) < 2)
    metrics = make_trainer(*TURNS, "env.on_error=retry", "train.steps=1", reward=None, environment=environment).fit()
    assert metrics["env/failed"] == 0 and log.count("reset") == log.count("close") == 1 + 12 + 2


@pytest.mark.parametrize("settings", ["algo.name=ppo", "rollout.max_staleness=1 algo.kl_coef=0.1"])
def test_a_run_stops_when_nearly_all_episodes_fail(make_trainer, settings):
    log, steps = [], itertools.count()
    environment = partial(Counted, log, lambda _: next(steps) % 20 != 19)
    trainer = make_trainer(
        *TURNS, *settings.split(), "env.on_error=skip", "train.steps=9", reward=None, environment=environment
    )
    with pytest.raises(UserError, match=r"3\d of the last 36 episodes have failed.*the sandbox is down"):
        trainer.fit()
    assert trainer.step == 3 and log.count("reset") == log.count("close")
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())


def test_the_episodes_under_way_are_closed_when_one_stops_the_run(make_trainer):
    log, steps = [], itertools.count()
    environment = partial(Counted, log, lambda _: next(steps) == 0 or time.sleep(5))
    with pytest.raises(UserError, match=r"the sandbox is down.*env\.on_error"):
        make_trainer(*TURNS, reward=None, environment=environment).fit()
    assert log.count("reset") == log.count("close") == 13


def test_a_run_of_a_release_that_was_given_our_tool_class_still_resumes():
    code = EnvSpec({None: partial(ToolEnvironment, [hanging.misbehave])})
    assert code.identity() == "ToolEnvironment (code c3845c8e)"


@pytest.mark.parametrize(
    ("methods", "fault"),
    [
        ({"step": lambda *_: Step(reward=torch.ones(2), done=True)}, "returned something unusable"),
        ({"reset": lambda *_: "a\ud800"}, "a prompt from reset that cannot be used"),
        ({"reset": lambda *_: 7}, "returned 7 from reset"),
    ],
)
def test_an_unusable_answer_fails_only_its_episode(methods, fault):
    assert fault in played(TOKENIZER, ["a</s>"], *QUICK, environment=type("Odd", (Environment,), methods)).failure


def test_arguments_that_are_nested_too_deep_are_a_malformed_call():
    call = json_call("misbehave", '{"how": ' + "[" * 600 + "]" * 600 + "}")
    sample = played(TOKENIZER, [call, "Done</s>"], environment=ToolEnvironment([hanging.misbehave]))
    assert "nested over 64 levels" in sample.turns[1]["content"]


def test_threads_that_hang_leave_room_for_later_ones():
    class Offloads(hanging.Plain):
        async def step(self, action):
            return Step(await asyncio.to_thread(hanging.misbehave, self.row["how"]), reward=1, done=True)

    episodes = episodes_of(TOKENIZER, *QUICK, environment=Offloads)
    hung = [start(episodes, TOKENIZER, ["a</s>"], how="sleeps") for _ in range(40)]
    assert all(LATE in each.result(30).failure for each in hung)
    assert start(episodes, TOKENIZER, ["a</s>"], how="").result(30).reward == 1
    episodes.close()


def test_a_worker_ends_as_a_program_does_and_never_restarts_on_edited_code(tmp_path):
    file = tmp_path / "logged.py"
    file.write_text(f"from hanging import Plain\nlog = open({str(tmp_path / 'log')!r}, 'w')\nlog.write('kept')\n")
    episodes = episodes_of(TOKENIZER, f"env.path={file}:Plain")
    episodes.close()
    assert (tmp_path / "log").read_text() == "kept"
    file.write_text("from hanging import Async as Plain\n")
    with pytest.raises(UserError, match="was edited during the run"):
        start(episodes, TOKENIZER, ["a</s>"], how="").result(30)
    episodes.close()


@pytest.mark.parametrize("staleness", [0, 1])
def test_an_environment_draws_new_random_numbers_at_each_step(make_trainer, staleness):
    class Draws(Environment):
        def step(self, action):
            drawn.append(random.random())
            return Step(reward=drawn[-1], done=True)

    drawn = []
    make_trainer(*TURNS, "train.steps=3", f"rollout.max_staleness={staleness}", reward=None, environment=Draws).fit()
    assert len(set(drawn)) == len(drawn) == 36


def test_an_endless_loop_is_ended_even_after_the_run():
    class Spins(Environment):
        def step(self, action):
            threads.append(threading.current_thread())
            hanging.misbehave("spins")

    threads = []
    assert LATE in played(TOKENIZER, ["a</s>"], *QUICK, environment=Spins).failure
    threads[0].join(20)
    assert not threads[0].is_alive()


@pytest.mark.parametrize(("how", "fault"), [wide("freezes", LATE), ("crashes", "ended its process, with status 7")])
def test_episodes_that_were_running_when_their_worker_was_lost_are_played_again(tmp_path, how, fault):
    (tmp_path / "slow.py").write_text(
        "import time, hanging\n"
        "class Slow(hanging.Plain):\n"
        "    def step(self, action):\n"
        "        time.sleep(0.1 if self.row['how'] else 0.3)\n"
        "        return super().step(action)\n"
    )
    episodes = episodes_of(TOKENIZER, *QUICK, f"env.path={tmp_path}/slow.py:Slow")
    assert fault in beside_an_innocent(episodes, itertools.repeat("a</s>"), how=how).failure
