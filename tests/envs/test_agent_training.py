"""Runs whose episodes are an agent's, on real engines, against the plain gradient."""

import json
import statistics

import forking  # noqa: F401  (so that it runs in this process)
import openai
import pytest
import tiny
import torch
from comparing import assert_same_gradient
from watching import record_batches, record_gradients

from rlhf import UserError
from rlhf.jobs.evaluate import evaluate

AGENT = ("data.max_prompt_tokens=96", "rollout.max_tokens=30", "env.agent=forking:agent")


def plain_logprobs(policy, sample):
    return torch.cat([tiny.plain_logprobs(policy, each) for each in sample.trajectories])


def assert_trained_as_sampled(policy, samples):
    for sample in samples:
        sampled = torch.tensor([logprob for each in sample.trajectories for logprob in each.logprobs])
        assert len(sampled) == sample.extras["agent/tokens"]
        assert (plain_logprobs(policy, sample) - sampled).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("engine", "algorithm", "budget"),
    [
        ("vllm", "grpo", 4096),
        ("hf", "grpo", 48),
        ("hf", "rloo", 48),
        pytest.param("vllm", "rloo", 4096, marks=pytest.mark.wide),
    ],
)
def test_an_episode_is_one_sample_however_it_forks(make_trainer, engine, algorithm, budget):
    settings = f"rollout.engine={engine}", f"algo.name={algorithm}", f"train.micro_batch_tokens={budget}"
    loss = "algo.aggregation=sequence", "algo.kl_coef=0", "train.steps=1"
    trainer = make_trainer(*AGENT, *settings, *loss, reward=None)
    steps, gradients = record_batches(trainer), record_gradients(trainer)
    metrics, policy, loss = trainer.fit(), tiny.model(), 0
    samples = [sample for group in steps[0].groups for sample in group.samples]
    assert_trained_as_sampled(policy, samples)
    assert metrics["response/tokens_mean"] == pytest.approx(metrics["reward/agent/tokens"])
    assert metrics["response/turns_mean"] == 5 and 3 <= metrics["response/forks_mean"] < 4
    for group in steps[0].groups:
        rewards = [sample.reward for sample in group.samples]
        for sample in group.samples:
            centered, logprobs = sample.reward - statistics.fmean(rewards), plain_logprobs(policy, sample)
            if algorithm == "grpo":
                loss -= centered / (statistics.stdev(rewards) + 1e-6) * logprobs.mean()
            else:
                loss -= centered * 4 / 3 * logprobs.sum()
    (loss / len(samples)).backward()
    assert_same_gradient(gradients[0], policy)


def test_under_ppo_each_fork_ends_in_the_episodes_reward(make_trainer):
    trainer = make_trainer(*AGENT, "train.steps=1", "train.micro_batch_tokens=48", "algo.gamma=0.9", reward=None)
    steps, gradients = record_batches(trainer), record_gradients(trainer)
    trainer.fit()
    samples, policy = [sample for group in steps[0].groups for sample in group.samples], tiny.model()
    advantages = torch.tensor(
        [
            sample.reward * (0.9 * 0.95) ** later  # the values start at 0
            for sample in samples
            for each in sample.trajectories
            for later in reversed(range(each.action_count))
        ]
    )
    logprobs = torch.cat([plain_logprobs(policy, sample) for sample in samples])
    (-(advantages - advantages.mean()) / advantages.std(correction=0) * logprobs).mean().backward()
    assert_same_gradient(gradients[0], policy)


@pytest.mark.wide
def test_asynchronous_episodes_outlive_updates_and_a_checkpoint_keeps_their_forks(make_trainer, tmp_path):
    rows = tiny.write_lines(tmp_path / "held.jsonl", [{"prompt": "Why?"}])
    settings = *AGENT, "algo.name=grpo", "rollout.max_staleness=2", "train.steps=4", f"output={tmp_path}/run"
    settings += (
        "rollout.engine=vllm",
        f"data.eval={rows}",
        "eval.every=2",
        "checkpoint.every=1",
        "env.max_concurrent=30",
    )

    class StopsWithWholeEpisodesInFlight:
        def on_step(self, trainer, metrics):
            for progress in trainer.run.rollout.state().progress.values():
                in_flight.extend(progress.values())
            return bool(in_flight)

    in_flight = []
    with make_trainer(*settings, reward=None, callbacks=[StopsWithWholeEpisodesInFlight()]) as first:
        first.fit()
    trainer = make_trainer(*settings, reward=None)
    steps = record_batches(trainer)
    trainer.fit()
    samples = [sample for batch in steps for group in batch.groups for sample in group.samples]
    assert all(sample.action_count == sample.extras["agent/tokens"] for sample in samples)
    assert 0 < max(batch.metrics["rollout/staleness_max"] for batch in steps) <= 2

    def ids_of(sample):
        return [
            (each.prompt_ids, each.response_ids, each.action_mask, each.versions, each.tree)
            for each in sample.trajectories
        ]

    assert in_flight and all(ids_of(sample) in map(ids_of, samples) for sample in in_flight)


def test_rows_need_no_prompt_and_an_agent_may_leave_the_reward_to_the_sources(make_trainer, tmp_path):
    def agent(row, base_url, api_key):
        assert "prompt" not in row
        if row["n"]:
            client = openai.OpenAI(base_url=base_url, api_key=api_key)
            client.chat.completions.create(model="any", messages=[{"role": "user", "content": str(row["n"])}])

    def turns(completions, n):
        return [len(completion) + each for completion, each in zip(completions, n, strict=True)]

    rows = tiny.write_lines(tmp_path / "numbers.jsonl", [{"n": n} for n in range(3)])
    metrics = make_trainer(f"data.train={rows}", "data.max_prompt_tokens=80", reward=turns, agent=agent).fit()
    assert metrics["response/turns_mean"] == pytest.approx(2 / 3) and metrics["reward/max"] == 3


@pytest.mark.wide
def test_evaluate_plays_an_agent_in_a_worker(run_job, tmp_path):
    agent = tmp_path / "agent.py"
    agent.write_text(
        "import openai\n"
        "def agent(row, base_url, api_key):\n"
        "    chat = [{'role': 'user', 'content': row['prompt']}]\n"
        "    openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions.create(model='m', messages=chat)\n"
        "    return 1 / row['n']\n"
    )
    rows = [{"prompt": prompt, "n": n} for n, prompt in enumerate(tiny.PROMPTS[:3])]
    with pytest.raises(UserError, match=r"The agent, on .*jsonl:1, raised ZeroDivisionError"):
        run_job(evaluate, "results", f"env.agent={agent}", rows=rows)
    (result,) = run_job(evaluate, "results", f"env.agent={agent}", "env.on_error=skip", rows=rows)
    assert (result["reward"], result["failed"]) == (0.75, 1)
    details = tiny.read_lines(tmp_path / "results" / f"{result['checkpoint']}.jsonl")
    chats = [
        tiny.tokenizer().apply_chat_template(
            [{"role": "user", "content": row["prompt"]}], add_generation_prompt=True, tokenize=False
        )
        for row in rows
    ]
    expected = tiny.greedy(tiny.model(), tiny.tokenizer(), [chat.removeprefix("<s>") for chat in chats[1:]])
    assert [detail["turns"][0][0]["content"] for detail in details[1:]] == expected
    assert "ZeroDivisionError" in json.dumps(details[0]["failures"])
