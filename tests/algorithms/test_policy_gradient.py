"""Whole steps of the trainer against a plain rendering of PPO and GRPO, which shares no code with it."""

import copy
import math

import numpy as np
import pytest
import tiny
import torch
import transformers
from comparing import assert_same_gradient
from watching import record_batches, record_gradients


def one_flat_group_and_one_unscored(completion_ids):
    return [*tiny.varied(completion_ids[:3]), None, *[0.35] * 4, *tiny.varied(completion_ids[8:])][
        : len(completion_ids)
    ]


@pytest.mark.parametrize("budget", [2048, 20], ids=["one pack", "groups split"])
@pytest.mark.parametrize("kl_coef", [0, 0.3])
def test_grpo_step(make_trainer, model_folder, kl_coef, budget):
    reference = [f"algo.kl_coef={kl_coef}", f"reference.path={model_folder(seed=1)}"] if kl_coef else []
    settings = ("algo.name=grpo", "train.steps=1", "rollout.temperature=0.7", f"train.micro_batch_tokens={budget}")
    trainer = make_trainer(*settings, *reference, reward=one_flat_group_and_one_unscored)
    steps, gradients = (record_batches(trainer), record_gradients(trainer))
    metrics = trainer.fit()

    policy, frozen, terms, kls = tiny.model(), tiny.model(seed=1), [], []
    for group in steps[0].groups:
        scored = np.array([sample.reward for sample in group.samples if sample.reward is not None])
        for sample in group.samples:
            advantage = 0 if sample.reward is None else (sample.reward - scored.mean()) / (scored.std(ddof=1) + 1e-6)
            logprobs = tiny.plain_logprobs(policy, sample.trajectory, 0.7)
            log_ratio = tiny.plain_logprobs(frozen, sample.trajectory, 0.7).detach() - logprobs
            terms.append(
                -advantage * (logprobs - logprobs.detach()).exp() + kl_coef * (log_ratio.exp() - log_ratio - 1)
            )
            kls.append(-log_ratio.sum().item())
    loss = torch.cat(terms).mean()
    loss.backward()
    assert len({len(term) for term in terms}) > 1
    assert_same_gradient(gradients[0], policy)
    assert metrics["policy/loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert metrics["policy/grad_norm"] == pytest.approx(
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1).item(), rel=1e-4
    )
    assert metrics.get("kl/ref") == (pytest.approx(np.mean(kls), abs=1e-4) if kl_coef else None)
    assert (metrics["reward/unscored"], metrics["reward/flat_groups"]) == (1, pytest.approx(1 / 3))


@pytest.mark.parametrize("budget", [2048, 20], ids=["one pack", "groups split"])
def test_ppo_step_with_a_critic_over_two_epochs(make_trainer, model_folder, budget):
    scorer = model_folder(seed=2, auto_class=transformers.AutoModelForSequenceClassification, num_labels=1)
    trainer = make_trainer(
        *("train.steps=1", "train.epochs=2", f"train.micro_batch_tokens={budget}", f"critic.path={scorer}"),
        *("algo.kl_coef=0.1", f"reference.path={model_folder(seed=1)}", "algo.gamma=0.9", "algo.lam=0.8"),
    )
    (steps, gradients), weights = (record_batches(trainer), record_gradients(trainer)), []
    step = trainer.run.models.critic.optim_step

    def keep_weights(update):
        norm = step(update)
        weights.append([copy.deepcopy(m.state_dict()) for m in (trainer.model, trainer.run.models.critic.policy_model)])
        return norm

    trainer.run.models.critic.optim_step = keep_weights
    metrics = trainer.fit()

    policy, frozen, samples = tiny.model(), tiny.model(seed=1), [s for group in steps[0].groups for s in group.samples]
    critic, bias = transformers.AutoModelForSequenceClassification.from_pretrained(scorer).to(tiny.DEVICE), 0

    def values_of(t):
        hidden = critic.model(tiny.ids([t.prompt_ids + t.response_ids])).last_hidden_state
        return (critic.score(hidden)[0, len(t.prompt_ids) - 1 : -1, 0] + bias).cpu()

    old, old_values, advantages = [], [], []
    with torch.no_grad():
        for sample in samples:
            logprobs, values = tiny.plain_logprobs(policy, sample.trajectory), values_of(sample.trajectory)
            rewards = -0.1 * (logprobs - tiny.plain_logprobs(frozen, sample.trajectory))
            rewards[-1] += sample.reward
            n = len(rewards)
            deltas = [rewards[i] + (0.9 * values[i + 1] if i + 1 < n else 0) - values[i] for i in range(n)]
            advantages += [sum((0.9 * 0.8) ** k * delta for k, delta in enumerate(deltas[i:])) for i in range(n)]
            old.append(logprobs)
            old_values.append(values)
    old, old_values, advantages = torch.cat(old), torch.cat(old_values), torch.stack(advantages)
    returns = advantages + old_values
    assert metrics["value/explained_variance"] == pytest.approx(1 - (advantages.var() / returns.var()).item(), abs=1e-4)
    advantages = (advantages - advantages.mean()) / advantages.std(correction=0)
    policy_losses, value_losses = [], []
    for epoch in range(2):
        ratio = (torch.cat([tiny.plain_logprobs(policy, s.trajectory) for s in samples]) - old).exp()
        algorithm = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        policy_losses.append(-torch.where(advantages < 0, algorithm.maximum(3 * advantages), algorithm).mean())
        values = torch.cat([values_of(s.trajectory) for s in samples])
        clipped = values.clamp(old_values - 0.2, old_values + 0.2)
        value_losses.append(0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2).mean())
        (policy_losses[-1] + value_losses[-1]).backward()
        assert_same_gradient(gradients[2 * epoch], policy)
        assert_same_gradient(gradients[2 * epoch + 1], critic.model)
        policy.zero_grad(), critic.zero_grad()
        policy.load_state_dict(weights[epoch][0])
        bias = weights[epoch][1].pop("value_head.bias")
        critic.load_state_dict({k.replace("value_head", "score"): v for k, v in weights[epoch][1].items()})
    assert metrics["policy/clip_fraction"] > 0.05
    assert metrics["policy/loss"] == pytest.approx(sum(policy_losses).item() / 2, abs=1e-5)
    assert metrics["value/loss"] == pytest.approx(sum(value_losses).item() / 2, abs=1e-5)


def test_importance_weights_scale_the_gradient(make_trainer, monkeypatch):
    def norm(shift):
        trainer = make_trainer("algo.name=grpo", "train.steps=1", "rollout.max_logprob_gap=10")
        advance = trainer.run.predictor.engine.advance

        def shifted():
            finished = advance()
            for _, trajectory in finished:
                trajectory.logprobs[:] = [logprob - shift for logprob in trajectory.logprobs]
            return finished

        monkeypatch.setattr(trainer.run.predictor.engine, "advance", shifted)
        return trainer.fit()["policy/grad_norm"]

    assert [norm(math.log(1.5)), norm(math.log(5))] == pytest.approx([1.5 * norm(0), 2 * norm(0)], rel=1e-4)


@pytest.mark.parametrize("critic", ["own model", "value head", "value head on the live trunk"])
def test_only_the_critic_trains_in_its_warm_up(make_trainer, model_folder, critic):
    settings = {"own model": f"critic.path={model_folder()}", "value head": "critic.detach=true"}
    trainer = make_trainer("critic.warmup=2", "critic.lr=1e-2", settings.get(critic, "critic.detach=false"))
    trainer.fit()
    torch.testing.assert_close(trainer.model.state_dict(), tiny.model().state_dict(), rtol=0, atol=0)
    assert (trainer.run.models.critic or trainer.run.models.policy).policy_model.value_head.weight.any()


def test_the_schedule_and_the_kl_coefficient_move(make_trainer):
    trainer = make_trainer(
        *("train.steps=4", "train.epochs=2", "train.minibatches=2", "train.schedule=cosine", "train.warmup=1"),
        *("algo.kl_coef=0.1", "algo.kl_target=1000", "algo.kl_horizon=24"),
    )
    trainer.fit()
    rows = tiny.read_lines(trainer.output / "metrics.jsonl")
    expected = [1e-3, *(1e-3 * (1 + math.cos(math.pi * update / 12)) / 2 for update in (3, 7, 11))]
    assert [row["policy/lr"] for row in rows] == pytest.approx(expected)
    assert trainer.run.models.policy.engine.get_lr()[0] == pytest.approx(expected[-1])
    assert [row["kl/coef"] for row in rows] == pytest.approx([0.1, 0.09, 0.081, 0.0729])
