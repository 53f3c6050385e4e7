"""Episodes of several turns, and tools."""

import asyncio
import threading
import time

import pytest
import tiny
import torch
from comparing import assert_same_gradient
from processes import ROOT
from scripted import json_call, played
from watching import record_batches, record_gradients

from rlhf import Action, Environment, Step, Tool, ToolEnvironment, UserError

ADD = "env.tools=test_environments:add"
TURNS = ("data.chat=true", "data.max_prompt_tokens=40", "rollout.max_tokens=70", "env.turn_tokens=5", "env.max_turns=3")


class Counting(Environment):
    turns = 0

    async def step(self, action):
        self.turns += 1
        return Step(f"ab{self.turns}", reward=len(action) / 10, done=len(action) % 4 == 0)


@pytest.mark.parametrize("engine", ["vllm", "hf"])
def test_ppo_trains_on_every_turns_actions_and_steps_over_observations(make_trainer, engine):
    trainer = make_trainer(
        *TURNS, f"rollout.engine={engine}", "train.steps=1", "algo.gamma=0.9", reward=None, environment=Counting
    )
    steps, gradients = record_batches(trainer), record_gradients(trainer)
    metrics = trainer.fit()
    samples, policy, advantages = [sample for group in steps[0].groups for sample in group.samples], tiny.model(), []
    turns = [sum(turn["role"] == "assistant" for turn in sample.turns) for sample in samples]
    assert set(turns) >= {1, 3} and metrics["response/turns_mean"] == pytest.approx(sum(turns) / 12)
    logprobs = torch.cat([tiny.plain_logprobs(policy, sample.trajectory) for sample in samples])
    assert (logprobs - torch.tensor([p for sample in samples for p in sample.trajectory.logprobs])).abs().max() < 1e-4
    for sample, count in zip(samples, turns, strict=True):
        t = sample.trajectory
        observed = trainer.tokenizer.decode(
            [i for i, is_action in zip(t.response_ids, t.action_mask, strict=True) if not is_action]
        )
        assert observed.replace("</s>[user]", "[user]") == "".join(
            f"[user]ab{n}</s>[assistant]" for n in range(1, count)
        )
        assert sample.reward == pytest.approx(sum(len(turn["content"]) for turn in sample.turns[::2]) / 10)
        advantages += [
            sample.reward * (0.9 * 0.95) ** later for later in reversed(range(t.action_count))
        ]  # the values start at 0
    advantages = torch.tensor(advantages)
    (-(advantages - advantages.mean()) / advantages.std(correction=0) * logprobs).mean().backward()
    assert_same_gradient(gradients[0], policy)


def test_one_slow_episode_holds_up_no_other(make_trainer):
    class OneSlow(Environment):
        def step(self, action):
            with lock:
                calls.append(self)
                is_first = len(calls) == 1
            if len(calls) == 11 * 3 + 1:
                others_done.set()
            return Step("go", reward=others_done.wait(30) if is_first else 1)

    calls, lock, others_done = [], threading.Lock(), threading.Event()
    assert make_trainer(*TURNS, "train.steps=1", reward=None, environment=OneSlow).fit()["reward/min"] == 3


def add(a: int, b: int):
    """Adds.

    Args:
        a: one
        b: the other
    """
    time.sleep(60 * (a < 0))
    return a + b


@pytest.mark.parametrize(
    ("action", "observations"),
    [
        (
            'So <tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call><tool_call>{',
            ["3", "Error: the call is not valid JSON"],
        ),
        ('{"name": "add", "parameters": {"a": 1, "b": "x"}}', ["Error: TypeError: unsupported"]),
        ('[{"name": "ad"}, 7]', ["Error: there is no tool 'ad'. Did you mean 'add'?", "Error: a call is"]),
        ('{"name": "add", "arguments": {"a": -1, "b": 2}}', ["Error: no result within 0.2 s"]),
        ("It is {3}.", []),
    ],
)
def test_a_tools_result_its_error_and_a_malformed_call_are_observations(action, observations):
    step = asyncio.run(ToolEnvironment([add], timeout=0.2).step(action))
    assert step.done == (not observations)
    assert all(m["content"].startswith(text) for m, text in zip(step.observation, observations, strict=True))


def test_what_was_sampled_stays_though_the_template_would_rewrite_it():
    template = tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.content.split('</think>')[-1] }}")
    tokenizer = tiny.tokenizer("{% for t in tools or [] %}[tool {{ t.function.name }}]{% endfor %}" + template)
    call = tokenizer.encode(
        '</think><tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</s>', add_special_tokens=False
    )
    first = [*tokenizer.convert_tokens_to_ids(["a", "b"]), *call]  # where ab is one token
    trajectory = played(tokenizer, [first, [50, tiny.EOS]], ADD).trajectory
    assert tokenizer.decode(trajectory.prompt_ids) == "[tool add]<s>[user]hi</s>[assistant]"
    assert trajectory.response_ids == [
        *first,
        *tokenizer.encode("[tool]3</s>[assistant]", add_special_tokens=False),
        50,
        tiny.EOS,
    ]
    bounded = played(tiny.tokenizer(), [first] * 9, ADD, "env.max_turns=9", max_tokens=170).trajectory
    assert "You can call these tools" in tokenizer.decode(bounded.prompt_ids)  # this template knows of none
    assert (bounded.finish, sum(bounded.action_mask), bounded.action_mask[-1]) == ("length", 2 * len(first), True)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda *_: 1 / 0, "raised ZeroDivisionError"),
        (lambda *_: "text", "not Step"),
        (lambda *_: time.sleep(9), r"env\.timeout"),
    ],
)
def test_a_faulty_environment_is_named(make_trainer, step, message):
    with pytest.raises(UserError, match=rf"prompts\.jsonl:\d.*{message}"):
        make_trainer(*TURNS, "env.timeout=0.1", environment=type("Faulty", (Environment,), {"step": step})).fit()


def test_the_examples_are_short_and_run(make_trainer):
    metrics = make_trainer(
        *TURNS, "data.max_prompt_tokens=58", f"env.path={ROOT}/examples/new_environment.py:Guessing", reward=None
    ).fit()
    assert metrics["response/turns_mean"] > 1 and "reward/environment" in metrics
    assert all(
        len((ROOT / f"examples/new_{name}.py").read_text().splitlines()) < 40 for name in ("algorithm", "environment")
    )


def test_rewards_and_environments_get_the_prompts_column_by_its_own_name(make_trainer, tmp_path):
    seen = []

    class Reads(Environment):
        def reset(self, row):
            seen.extend([row["Question"], row["question"]])

        def step(self, action):
            return Step(done=True)

    def reward(completions, question):
        seen.extend(question)
        return [0.0] * len(completions)

    rows = tiny.write_lines(tmp_path / "asked.jsonl", [{"Question": "Why?"}])
    make_trainer(f"data.train={rows}", "data.chat=true", reward=reward, environment=Reads)
    assert seen == ["Why?"] * 6


SEARCH = {"name": "search", "description": "Searches.", "parameters": {"type": "object", "properties": {}}}


def test_an_action_is_its_text_and_has_its_tool_calls():
    class Reads(Environment):
        tools = ({"type": "function", "function": SEARCH},)

        def step(self, action):
            seen.append(action)
            return Step(done=True)

    seen, call = [], json_call("search", '{"for": "tea"}')
    played(tiny.tokenizer(), [call], environment=Reads)
    (action,) = seen
    assert isinstance(action, Action) and action == action.text == call.removesuffix("</s>")
    assert [(each.name, each.arguments) for each in action.tool_calls] == [("search", {"for": "tea"})]


def test_a_tool_is_a_schema_and_a_call():
    environment = ToolEnvironment([Tool(SEARCH, lambda **arguments: sorted(arguments)), add])
    sample = played(tiny.tokenizer(), [json_call("search", '{"for": "tea"}'), "Done</s>"], environment=environment)
    assert sample.turns[1]["content"] == '["for"]' and "Searches." in tiny.tokenizer().decode(
        sample.trajectory.prompt_ids
    )
    with pytest.raises(UserError, match="needs a schema with a name"):
        ToolEnvironment([Tool({}, print)])
