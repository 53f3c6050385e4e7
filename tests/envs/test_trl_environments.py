"""Environments and rewards as they are written for TRL."""

import threading

import pytest
import tiny
from scripted import episodes_of, json_call, played, start, tokenizer_of

from rlhf import Environment, Step, UserError

SOURCE = """
import threading

class Counter:
    def reset(self, target, **kwargs):
        self.value, self.target, self.lock = 0, target, threading.Lock()
        return f"!{target}"

    def get_reward(self):
        return self.target

class Other:
    def reset(self, **kwargs):
        self.target = 10

def reward(environments, **kwargs):
    return [each.target + 100 * isinstance(each, Counter) for each in environments]

def locks(environments):
    return [each.lock.locked() for each in environments]
"""
CHAT = "data.chat=true", "data.max_prompt_tokens=80", "train.steps=1", "algo.name=grpo", "rollout.prompts=2"


class Counter:
    def reset(self, target, **kwargs):
        self.value, self.target = 0, target
        return f" Reach {target}.</s>"

    def step(self, amount: int) -> dict:
        """Raises the counter.

        Args:
            amount: By how much.
        """
        self._check(amount)
        self.value = 10 * self.value + amount
        return {"value": self.value}

    def _check(self, amount):
        if amount < 0:
            raise ValueError("only upward")

    async def get_reward(self):
        return float(self.value == self.target)

    def close(self):
        self.is_closed = True


def test_methods_are_tools_which_run_in_order_and_messages_are_as_trl_gives_them():
    tokenizer = tokenizer_of("qwen3")
    episodes = episodes_of(tokenizer, environment=Counter, wanted="perhaps")
    calls = "".join(json_call("step", f'{{"amount": {amount}}}').removesuffix("</s>") for amount in (1, -1, 2))
    sample = start(episodes, tokenizer, [f"<think>Hm.</think>{calls}<|im_end|>", "Done<|im_end|>"], target=12).result(
        60
    )
    episodes.close()
    made = [{"type": "function", "function": {"name": "step", "arguments": {"amount": n}}} for n in (1, -1, 2)]
    results = "{'value': 1}", "{'error': 'only upward'}", "{'value': 12}"
    assert sample.turns == [
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": made},
        *({"role": "tool", "name": "step", "content": text} for text in results),
        {"role": "assistant", "content": "Done"},
    ]
    assert (sample.reward, sample.rewards["Counter"]) == (1, 1) and sample.environment.load().is_closed
    prompt = tokenizer.decode(sample.trajectory.prompt_ids)
    assert "hi Reach 12.</s>" in prompt and tiny.EOS not in sample.trajectory.prompt_ids
    assert prompt.count('"type": "function"') == 1


def test_an_environment_of_ours_needs_no_base_class():
    class Duck:
        def reset(self, example, **options):
            return "Go"

        def step(self, action):
            return Step(reward=2, done=True)

    assert played(tiny.tokenizer(), ["a</s>"], environment=Duck).reward == 2


@pytest.fixture
def code(tmp_path):
    (tmp_path / "envs.py").write_text(SOURCE)
    rows = [
        {"prompt": "Hi", "target": 3, "Environment": "count"},
        {"prompt": "Ho", "target": 4, "Environment": "Other "},
    ]
    data = tiny.write_lines(tmp_path / "mixed.jsonl", rows)
    return (
        tmp_path / "envs.py",
        f"data.train={data}",
        f"env.path.count={tmp_path}/envs.py:Counter",
        f"env.path.other={tmp_path}/envs.py:Other",
    )


def test_a_column_chooses_the_environment_and_a_reward_in_another_process_reads_it(make_trainer, code):
    file, *settings = code
    metrics = make_trainer(*CHAT, *settings, f"reward.fn={file}:reward", "reward.isolate=true", reward=None).fit()
    assert (metrics["reward/Counter"], metrics["reward/min"], metrics["reward/max"]) == (3, 10, 3 + 103)


def test_what_could_not_be_copied_for_a_reward_is_named(make_trainer, code):
    file, *settings = code
    with pytest.raises(UserError, match=r"lock could not be copied.*get_reward"):
        make_trainer(*CHAT, *settings, f"reward.fn={file}:locks", reward=None)


def test_a_reward_in_the_same_process_gets_the_environment_itself(make_trainer):
    class Holds(Environment):
        def reset(self, row):
            self.lock = threading.Lock()
            made.append(self)

        def step(self, action):
            return Step(done=True)

    made = []
    trainer = make_trainer(
        *CHAT, reward=lambda environments: [each in made for each in environments], environment=Holds
    )
    assert trainer.fit()["reward/min"] == 1


def test_a_row_that_names_no_environment_is_refused_at_the_start(make_trainer, tmp_path):
    data = tiny.write_lines(
        tmp_path / "rows.jsonl", [{"prompt": "Hi", "environment": name} for name in ("count", "cont")]
    )
    with pytest.raises(UserError, match=r"rows\.jsonl:2: the column 'environment' is 'cont'.*Did you mean 'count'"):
        make_trainer(*CHAT, f"data.train={data}", environment={"count": Counter})
