"""Groups are scored as they end, in every mode."""

import asyncio
import json
import random
import time
from pathlib import Path

import pytest
import tiny
from comparing import outcome
from uneven import UNEVEN, distinct_prompts

from rlhf import UserError


def noting_calls(log):
    """A reward of one sample that adds a line to `log` for each call."""

    async def reward(solution_str):
        with log.open("a") as file:
            file.write("call\n")
        return len(solution_str) + random.random()

    return reward


def test_groups_that_a_later_step_takes_are_scored_during_training(make_trainer, tmp_path):
    log, seen = tmp_path / "calls", []

    class WaitsForTheLaterGroups:
        def on_step(self, trainer, metrics):
            deadline = time.monotonic() + 30
            while len(log.read_text().split()) < 3 * samples and time.monotonic() < deadline:
                time.sleep(0.02)
            seen.append(len(log.read_text().split()))
            return True

    # With answers of one token, the groups of three steps end together.
    settings = (*UNEVEN, "rollout.max_tokens=1", "reward.isolate=true")
    trainer = make_trainer(*settings, reward=noting_calls(log), callbacks=[WaitsForTheLaterGroups()])
    samples = trainer.config.rollout.prompts * trainer.config.rollout.samples
    log.write_text("")
    trainer.fit()
    assert seen == [3 * samples]


def test_a_slow_reward_starts_a_step_before_its_groups_are_trained_on(make_trainer, tmp_path):
    trainer = make_trainer(
        *UNEVEN, distinct_prompts(tmp_path), "reward.isolate=true", reward=noting_calls(tmp_path / "c")
    )
    scorer, ended_in, steps_early = trainer.run.rollout._scorer, {}, []  # noqa: SLF001
    submit, take = scorer.submit, scorer.take_across_ranks

    def noting_submit(group_id, group):
        ended_in[group_id] = trainer.step + 1
        submit(group_id, group)

    def noting_take(group_indices, step, round_number):
        steps_early.extend(step - ended_in[group_id] for group_id in group_indices if step > 1)
        return take(group_indices, step, round_number)

    scorer.submit, scorer.take_across_ranks = noting_submit, noting_take
    trainer.fit()
    assert min(steps_early) == 1


@pytest.mark.wide
def test_a_resumed_run_scores_its_groups_in_flight_again_to_the_same_bits(make_trainer, tmp_path):
    class EndsEarly:
        def on_step(self, trainer, metrics):
            return trainer.step == 2

    settings, reward = (*UNEVEN, distinct_prompts(tmp_path), "reward.isolate=true"), noting_calls(tmp_path / "calls")
    unbroken, stopped = (
        make_trainer(*settings, reward=reward),
        make_trainer(*settings, reward=reward, callbacks=[EndsEarly()]),
    )
    unbroken.fit(), stopped.fit()
    make_trainer(*settings, f"output={stopped.output}", reward=reward).fit()
    assert outcome(stopped.output) == outcome(unbroken.output)


@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.parametrize(("per_group", "size"), [(False, 12), (True, 4)])
def test_a_function_of_a_batch_is_split_only_if_asked(make_trainer, staleness, per_group, size):
    def reward(completion_ids, prompts):
        return [{"score": value, "size": len(prompts)} for value in tiny.varied(completion_ids)]

    trainer = make_trainer(f"rollout.max_staleness={staleness}", f"reward.per_group={per_group}", reward=reward)
    assert trainer.fit()["reward/reward/size"] == size


def test_a_server_gets_full_requests_and_each_sample_its_own_reward(make_trainer, reward_server):
    source, script, requests = reward_server

    def lengths(request):
        pairs = zip(request["query"], request["prompts"], strict=True)
        return json.dumps({"rewards": [len(query) - len(prompt) for query, prompt in pairs]})

    script += [lengths] * 20
    settings = ("rollout.prompts=5", "rollout.samples=2", "reward.batch_size=4", "train.steps=1")
    trainer = make_trainer(*settings, f"reward.url={source['url']}", reward=None)
    requests.clear()
    trainer.fit()
    assert sorted(len(request["query"]) for request in requests) == [2, 4, 4]
    rows = [row for row in tiny.read_lines(trainer.output / "rollouts/step-1.jsonl") if row["finish"] == "length"]
    assert rows and all(row["reward"] == len(row["response"]) for row in rows if "<s>" not in row["response"])


def test_an_async_function_has_a_limit_on_its_calls(make_trainer):
    running, most = set(), []

    async def reward(solution_str):
        running.add(asyncio.current_task())
        await asyncio.sleep(0.05)
        most.append(len(running))
        running.discard(asyncio.current_task())
        return len(solution_str)

    make_trainer("reward.workers=3", "train.steps=1", reward=reward).fit()
    assert max(most) == 3


@pytest.mark.parametrize(("error", "calls"), [(ConnectionResetError, 2), (KeyError, 1)])
def test_an_async_function_is_called_again_only_after_a_failure_that_may_pass(make_trainer, error, calls):
    made = []

    async def reward(completions):
        made.append(completions)
        try:
            raise error
        except error as cause:
            raise RuntimeError("the judge failed") from cause

    with pytest.raises(UserError, match="the judge failed"):
        make_trainer("reward.retries=1", reward=reward)
    assert len(made) == calls


def test_an_edit_to_the_rewards_file_never_reaches_a_running_job(make_trainer, tmp_path):
    file = Path(tmp_path, "slow.py")
    file.write_text("import time\n\ndef f(solution_str):\n    time.sleep(0.15)\n    return len(solution_str)\n")
    trainer = make_trainer(
        f"reward.fn={file}", "reward.isolate=true", "rollout.samples=1", "train.steps=1", reward=None
    )
    file.write_text("def f(solution_str):\n    return -1\n")
    assert trainer.fit()["reward/min"] >= 0
