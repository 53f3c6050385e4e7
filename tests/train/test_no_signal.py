"""A step without a signal changes nothing, and a run does not claim what it has not learned."""

import pytest
import tiny
import torch
from shortcuts import wide

from rlhf import Environment, Step, UserError, load_config
from rlhf.distributed.deepspeed_compat import gathered_model
from rlhf.jobs.evals.sweep import find_checkpoints
from rlhf.tracking.folder import RunFolder


class KeepsWeights:
    def __init__(self):
        self.policy, self.value_head = [], []

    def on_step(self, trainer, metrics):
        models = trainer.run.models
        policy_model = (models.critic or models.policy).policy_model
        with gathered_model(trainer.model):
            self.policy.append(torch.cat([each.detach().flatten() for each in trainer.model.parameters()]))
        if policy_model.value_head is not None:
            with gathered_model(policy_model.value_head):
                self.value_head.append(policy_model.value_head.weight.detach().clone())


def idle_in_steps_2_and_3(completion_ids, trainer_state):
    same = {1: 0.5, 2: None}
    step = trainer_state.global_step
    return [same[step]] * len(completion_ids) if step in same else tiny.varied(completion_ids)


@pytest.mark.parametrize(
    ("settings", "stage"),
    [
        *(("algo.name=grpo", 0), ("algo.name=grpo train.minibatches=2", 3), ("algo.name=reinforce_pp", 1)),
        *(("algo.name=ppo", 0), ("critic.detach=false model.dtype=bfloat16", 2), ("critic.path={model}", 0)),
        *(wide("algo.name=grpo", 1), wide("algo.name=grpo", 2), wide("algo.name=ppo", 1), wide("algo.name=ppo", 3)),
    ],
)
def test_equal_or_missing_rewards_leave_the_policy_as_it_is(make_trainer, model_folder, settings, stage):
    kept = KeepsWeights()
    settings = (*settings.format(model=model_folder()).split(), f"train.zero_stage={stage}", "rollout.max_tokens=4")
    trainer = make_trainer(
        *settings, "train.steps=4", "train.weight_decay=0.1", reward=idle_in_steps_2_and_3, callbacks=[kept]
    )
    trainer.fit()
    assert [torch.equal(kept.policy[0], weights) for weights in kept.policy] == [True, True, True, False]
    rows = tiny.read_lines(trainer.output / "metrics.jsonl")
    assert [bool(row["policy/updates"]) for row in rows] == [True, False, False, True]
    assert all("sync/logprob_gap" in row for row in rows) and rows[1]["policy/entropy"] > 0
    if kept.value_head:  # equal rewards still teach the critic
        assert not torch.equal(*kept.value_head[:2]) and torch.equal(*kept.value_head[1:3])


@pytest.mark.parametrize("method", [wide("grpo"), "ppo"])
def test_a_resume_after_steps_without_an_update_is_exact(make_trainer, method):
    def final(*more):
        settings = (f"algo.name={method}", "train.steps=4", "rollout.max_tokens=4", *more)
        trainer = make_trainer(*settings, reward=idle_in_steps_2_and_3)
        trainer.fit()
        return trainer.output, (trainer.output / "final/model.safetensors").read_bytes()

    output, _ = final("train.steps=2")
    assert final(f"output={output}")[1] == final()[1]


def test_a_step_whose_episodes_all_fail_makes_no_update(make_trainer):
    class FailsInStep2(Environment):
        def step(self, action):
            return Step(reward=sum(map(ord, action)) / (trainer.step != 1), done=True)

    kept = KeepsWeights()
    settings = ("env.on_error=skip", "train.steps=3", "rollout.max_tokens=4")
    trainer = make_trainer(*settings, reward=None, environment=FailsInStep2, callbacks=[kept])
    trainer.fit()
    assert [torch.equal(kept.policy[0], weights) for weights in kept.policy] == [True, True, False]


def test_large_rewards_do_not_let_the_value_head_clip_the_policys_gradient_away(make_trainer):
    def change(scale):
        trainer = make_trainer(
            "train.steps=1", reward=lambda completion_ids: [scale * each for each in tiny.varied(completion_ids)]
        )
        trainer.fit()
        return (trainer.model.lm_head.weight - tiny.model().lm_head.weight).abs().mean().item()

    assert change(1e15) == pytest.approx(change(1), rel=0.1)


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ("train.steps=2", {"reward": lambda completions: [1e30 * n for n, _ in enumerate(completions)]}, "not finite"),
        ("train.steps=1", {"reward": None, "agent": lambda row: 1.0}, "no call to the policy"),
        ("train.steps=99", {"reward": None, "agent": lambda row: 1.0}, "3 steps in a row.*no call to the policy"),
        ("train.steps=5 algo.name=grpo", {"reward": lambda completions: [0] * len(completions)}, "equal rewards"),
    ],
)
def test_a_run_that_learned_nothing_ends_with_the_cause(make_trainer, tmp_path, settings, options, cause):
    for _ in range(2):  # the same command again must not pass either
        trainer = make_trainer(*settings.split(), f"output={tmp_path}/run", "rollout.max_tokens=2", **options)
        with pytest.raises(UserError, match=cause):
            trainer.fit()
    assert not (tmp_path / "run/final").exists()


def test_no_checkpoint_is_best_unless_it_beats_the_start(make_trainer, tmp_path, capsys):
    def falls(completion_ids, trainer_state):
        return [reward / 100 - trainer_state.global_step for reward in tiny.varied(completion_ids)]

    settings = (f"data.eval={tmp_path}/prompts.jsonl", "rollout.max_tokens=2")
    first = make_trainer(*settings, "train.steps=1", reward=falls)
    first.fit()
    branch = make_trainer(*settings, f"resume={first.output}/checkpoint-1", reward=falls)
    branch.fit()
    assert capsys.readouterr().out.count("No checkpoint beat the starting model's held-out reward") == 2
    for output in (first.output, branch.output):
        assert not (output / "best").is_symlink() and RunFolder(output).best_step() is None
        with pytest.raises(UserError, match="beat the starting model"):
            find_checkpoints(load_config(None, [f"model.path={output}", "task.sweep=best"]))


@pytest.mark.parametrize("sampling", ["eval.temperature=0", "rollout.top_k=3", "eval.temperature=1"])
def test_the_held_out_kl_is_an_estimate_of_the_kl_or_absent(make_trainer, tmp_path, capsys, sampling):
    settings = (f"data.eval={tmp_path}/prompts.jsonl", "algo.kl_coef=0.01", "train.steps=1", sampling)
    metrics = make_trainer(*settings).fit()
    assert ("eval/kl" in metrics) == ("a KL of" in capsys.readouterr().out) == (sampling == "eval.temperature=1")
    assert metrics.get("eval/kl", 0) >= 0
