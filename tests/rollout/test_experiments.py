"""Mixtures, the chooser, rewards for tokens and turns, metrics by name, and pass@K."""

import itertools
import statistics
from collections import Counter

import pytest
import supervised
import tiny
import torch
from comparing import outcome
from processes import ROOT
from shortcuts import wide
from watching import record_batches, record_results

from rlhf import Environment, Step, UserError
from rlhf.algorithms import advantages
from rlhf.cli.main import main
from rlhf.rewards.scores import score_of_sample
from rlhf.types import Sample, Trajectory, is_zero_variance_group

CURRICULUM = f"data.chooser={ROOT}/examples/curriculum.py:Curriculum"


def test_a_mixture_is_drawn_by_its_weights_and_reported_by_its_sources(make_trainer, make_supervised, tmp_path):
    small = tiny.write_lines(tmp_path / "small.jsonl", supervised.COMPLETIONS[:1])
    large = tiny.write_lines(tmp_path / "large.jsonl", supervised.COMPLETIONS[1:])
    mixture = (f"data.train=[{small},{large}]", "data.weights=[3,1]")
    for trainer, name in (
        (make_trainer(*mixture, "rollout.prompts=4", "rollout.samples=1"), "reward"),
        (make_supervised("sft", *mixture, "train.batch_size=4"), "train/loss"),
    ):
        metrics, records = trainer.fit(), tiny.read_lines(trainer.output / "rollouts/step-2.jsonl")
        assert Counter(record["source"] for record in records) == {"small": 3, "large": 1}
        (of_large,) = (record for record in records if record["row"].startswith(large))
        assert metrics[f"{name}/source/large"] == pytest.approx(of_large[name.removeprefix("train/")])
    with pytest.raises(UserError, match="needs one for each of the 1 sources"):
        make_trainer("data.weights=[1,2]")


class Worst:
    """Chooses the rows with the lowest reward so far."""

    def __init__(self):
        self.seen = []

    def start(self, rows):
        self.prompts = [row["prompt"] for row in rows]

    def choose(self, count, size, rng):
        latest = dict(self.seen)
        return sorted(range(size), key=lambda number: latest.get(number, -1))[:count]

    def observe(self, number, rewards):
        self.seen.append([number, sum(rewards)])

    def state_dict(self):
        return self.seen

    def load_state_dict(self, state):
        self.seen = state


def test_a_chooser_sees_each_groups_rewards_and_gets_what_it_asks_for(make_trainer):
    chooser = Worst()
    trainer = make_trainer("rollout.prompts=2", "train.steps=3", chooser=chooser)
    batches = record_batches(trainer)
    trainer.fit()
    groups = [group for batch in batches for group in batch.groups]
    assert chooser.seen == [[tiny.PROMPTS.index(g.prompt.content), sum(s.reward for s in g.samples)] for g in groups]
    lowest = sorted(chooser.seen[:4], key=lambda pair: pair[1])[:2]
    assert [number for number, _ in chooser.seen] == [0, 1, 2, 3, *(number for number, _ in lowest)]
    assert chooser.prompts == tiny.PROMPTS


@pytest.mark.parametrize("more", [(), wide(("rollout.max_staleness=1",))])
def test_a_choosers_state_is_in_the_checkpoint(make_trainer, more):
    settings = ("rollout.prompts=2", "train.steps=5", "checkpoint.every=1", "checkpoint.keep=5", *more)
    whole = make_trainer(*settings, chooser=Worst)
    whole.fit()
    fork = make_trainer(*settings, f"resume={whole.output}/checkpoint-2", chooser=Worst)
    fork.fit()
    assert outcome(fork.output)[1] == outcome(whole.output)[1]


def test_a_choosers_mistakes_are_named(make_trainer):
    assert make_trainer(CURRICULUM).fit()["step"] == 2
    with pytest.raises(UserError, match="has no choose"):
        make_trainer(chooser=object())
    with pytest.raises(UserError, match="dicts whose keys are strings"):
        make_trainer(chooser=type("IntKeys", (Worst,), {"state_dict": lambda self: {1: 2}}))
    with pytest.raises(UserError, match="must return 3 numbers of rows, from 0 to 3"):
        make_trainer(chooser=type("Outside", (Worst,), {"choose": lambda *_: [0, 1, 4]})).fit()


def by_token(completion_ids):
    return [{"score": len(ids) / 10, "token_rewards": [token % 3 for token in ids]} for ids in completion_ids]


def test_a_tokens_reward_is_earned_at_that_token(make_trainer):
    trainer = make_trainer(
        "algo.name=reinforce_pp", "algo.gamma=0.5", "reward.weight=2", "train.steps=1", reward=by_token
    )
    prepared = record_results(trainer.run.algorithm, "prepare")
    trainer.fit()
    for each in prepared[0][0].experiences:
        rewards = [2.0 * (token % 3) for token in each.sample.trajectory.response_ids]
        rewards[-1] += len(rewards) / 5
        returns = [sum(0.5**later * reward for later, reward in enumerate(rewards[at:])) for at in range(len(rewards))]
        assert each.returns.tolist() == pytest.approx(returns) and each.sample.reward == pytest.approx(sum(rewards))
    with pytest.raises(UserError, match=r"gave 1 token_rewards for a response with \d+ ids"):
        make_trainer(reward=lambda completions: [{"token_rewards": [1]} for _ in completions]).fit()


class TwoTurns(Environment):
    def reset(self, row):
        self.turns = 0

    def step(self, action):
        self.turns += 1
        return Step("ok", reward=len(action.encode()) % 5, done=self.turns == 2)


def test_in_a_group_a_turn_gets_no_credit_for_earlier_turns(make_trainer):
    settings = (
        "algo.name=dr_grpo",
        "env.turn_rewards=true",
        "env.turn_tokens=4",
        "rollout.max_tokens=20",
        "train.steps=1",
    )
    trainer = make_trainer(*settings, environment=TwoTurns, reward=lambda completions: [1.0] * len(completions))
    prepared = record_results(trainer.run.algorithm, "prepare")
    trainer.fit()
    for _, members in itertools.groupby(prepared[0][0].experiences, key=lambda each: each.sample.index // 4):
        group = list(members)
        earned = [[reward for _, reward in each.sample.placed_rewards] for each in group]
        for each, (first, second) in zip(group, earned, strict=True):
            length = each.sample.trajectory.action_mask.index(False)
            assert each.sample.reward == first + second + 1
            expected = [first + second - statistics.fmean(map(sum, earned))] * length
            expected += [second - statistics.fmean(own[1] for own in earned)] * (each.sample.action_count - length)
            assert each.advantages.tolist() == pytest.approx(expected)
    assert any(each.advantages[0] != each.advantages[-1] for each in prepared[0][0].experiences)


def test_a_reward_function_gives_a_reward_to_the_last_token_of_each_turn(make_trainer):
    def giving(*rewards):
        settings = ("algo.name=reinforce_pp", "env.turn_tokens=4", "rollout.max_tokens=20", "train.steps=1")
        return make_trainer(
            *settings, environment=TwoTurns, reward=lambda completions: [{"turn_rewards": rewards} for _ in completions]
        )

    trainer = giving(10, 200)
    prepared = record_results(trainer.run.algorithm, "prepare")
    trainer.fit()
    for each in prepared[0][0].experiences:
        first = each.sample.trajectory.action_mask.index(False)
        assert each.sample.placed_rewards == [(first - 1, 10), (each.sample.action_count - 1, 200)]
        assert (each.returns[first - 1] - each.returns[first]).item() == pytest.approx(10)
    with pytest.raises(UserError, match="gave 1 turn_rewards for a response with 2 turns"):
        giving(1).fit()


def test_a_reward_function_can_tell_the_policys_tokens_from_an_observations(make_trainer):
    def own_tokens(completion_ids, completion_mask):
        return [{"token_rewards": [float(is_action) for is_action in mask]} for mask in completion_mask]

    settings = ("algo.name=grpo", "env.turn_tokens=4", "rollout.max_tokens=20", "train.steps=1")
    metrics = make_trainer(*settings, environment=TwoTurns, reward=own_tokens).fit()
    assert metrics["reward/own_tokens"] == metrics["response/tokens_mean"] <= 8


def test_a_reward_in_one_part_at_the_end_is_plain_grpo():
    totals, lengths = [0.1, 0.7, None, 0.3], [3, 1, 2, 5]
    placed = [
        torch.tensor([0.0] * (n - 1) + [total or 0], dtype=torch.float64)
        for total, n in zip(totals, lengths, strict=True)
    ]
    found = advantages.by_stage(totals, placed, [[n - 1] for n in lengths], advantages.group_advantages)
    for own, expected, length in zip(found, advantages.group_advantages(totals), lengths, strict=True):
        assert own.tolist() == pytest.approx([expected] * length)


def test_metrics_by_name_and_pass_at_k_reach_the_log_and_the_report(make_trainer, tmp_path, capsys):
    def is_odd(completion_ids, log_metric):
        log_metric("judge/cost", 2.5)
        return [float(sum(ids) % 2) for ids in completion_ids]

    class Logs:
        def on_step(self, trainer, metrics):
            trainer.log({"twice": 2 * metrics["step"]})

    rows = [{"prompt": prompt, "data_source": f"set{at % 2}"} for at, prompt in enumerate(tiny.PROMPTS)]
    trainer = make_trainer("eval.samples=5", reward=is_odd, callbacks=[Logs()], train_data=rows, eval_data=rows)
    metrics, logged = trainer.fit(), tiny.read_lines(trainer.output / "metrics.jsonl")
    assert [(row["twice"], row["judge/cost"], row["reward/is_odd/judge/cost"]) for row in logged] == [
        (2, 2.5, 2.5),
        (4, 2.5, 2.5),
    ]
    rewards = [row["reward"] for row in tiny.read_lines(trainer.output / "evals/step-2.jsonl")]
    for k in (1, 2, 4, 5):
        subsets = (subset for at in range(0, 20, 5) for subset in itertools.combinations(rewards[at : at + 5], k))
        assert metrics[f"eval/pass@{k}"] == pytest.approx(statistics.fmean(map(any, subsets)))

    main(["report", str(trainer.output), "--search", "THE RIVER", "--output", str(tmp_path / "found.html")])
    page = (tmp_path / "found.html").read_text()
    for title in ("Reward on the data source set0", "The reward is_odd", "Held-out pass@4", "judge/cost", "twice"):
        assert f'alt="{title}"' in page
    samples = [row for step in (1, 2) for row in tiny.read_lines(trainer.output / f"rollouts/step-{step}.jsonl")]
    assert page.count('class="listed"') == sum(row["prompt"] == "The river was" for row in samples) > 0
    listed = page.count('class="listed"')
    assert f"found {listed} training samples with 'THE RIVER'" in capsys.readouterr().out
    best_then_worst = page.partition("The best and worst")[2].partition("</tr>\n</table>")[0]
    assert best_then_worst.index("reward 1.000") < best_then_worst.index("reward 0.000")


def test_equal_totals_are_flat_only_if_they_are_earned_at_the_same_turns():
    def sample(*placed):
        return Sample(Trajectory([1], [2], [True], [], "eos"), 0, reward=1.0, placed_rewards=placed)

    assert is_zero_variance_group([sample((3, 1.0), (5, 0.0)), sample((7, 1.0))])
    assert not is_zero_variance_group([sample((3, 1.0), (5, 0.0)), sample((3, 0.0), (5, 1.0))])


def test_a_misspelt_key_for_token_rewards_is_named(capsys):
    assert score_of_sample("mine", {"score": 1.0, "token_reward": [0.5]}, "rows:1").value == 1
    assert "Did you mean 'token_rewards'?" in capsys.readouterr().out
