"""The loss on stale samples, for every preset, against plain formulas that share no code with the trainer."""

import copy

import pytest
import tiny
import torch
import transformers
from comparing import assert_same_gradient
from uneven import UNEVEN
from watching import record_batches, record_gradients


def third_step(make_trainer, *settings):
    """Its samples, the weights that it started from, and the gradients of its updates."""
    before = {}

    class Keeps:
        def on_step(self, trainer, metrics):
            if trainer.step == 2:
                gradients.clear()
                for role, learner in trainer.run.models.learners.items():
                    before[role] = copy.deepcopy(learner.policy_model.state_dict())
            return trainer.step == 3

    trainer = make_trainer(*UNEVEN, "train.lr=3e-3", "algo.importance_cap=1.2", *settings, callbacks=[Keeps()])
    batches, gradients = record_batches(trainer), record_gradients(trainer)
    metrics = trainer.fit()
    assert metrics["rollout/staleness_mean"] > 0.5 and 0.05 < metrics["sync/importance_capped"] < 0.6
    policy = tiny.model()
    policy.load_state_dict({name: before["policy"][f"model.{name}"] for name in policy.state_dict()})
    return batches[2].groups, policy, before.get("critic"), gradients


@pytest.mark.parametrize(
    "settings",
    [
        *(f"algo.name={name}" for name in ("grpo", "dr_grpo", "rloo", "reinforce_pp", "gspo", "cispo")),
        "algo.name=dapo algo.refills=0 algo.overlong_share=0",
        "algo.name=grpo algo.importance_mask=true",
        "algo.name=grpo algo.correction=sequence",
        "algo.name=grpo algo.kl_coef=0.3",
    ],
)
def test_each_token_is_weighted_by_the_old_policy_over_its_sampler(make_trainer, settings):
    groups, policy, _, (gradient,) = third_step(make_trainer, *settings.split())
    name = settings.split()[0].partition("=")[2]
    samples = [sample for group in groups for sample in group.samples]
    lengths = torch.tensor([len(sample.trajectory.response_ids) for sample in samples])
    rewards = torch.tensor([sample.reward for sample in samples]).view(-1, 2)

    advantages = rewards - rewards.mean(1, keepdim=True)
    if name == "rloo":
        advantages = rewards - rewards.flip(1)
    elif name == "reinforce_pp":
        returns = rewards.flatten().repeat_interleave(lengths)
        advantages = (rewards - returns.mean()) / returns.std(correction=0)
    elif name != "dr_grpo":
        advantages = advantages / (rewards.std(1, keepdim=True) + 1e-6)

    loss = 0
    for sample, advantage, length in zip(samples, advantages.flatten(), lengths, strict=True):
        logprobs = tiny.plain_logprobs(policy, sample.trajectory)
        ratio = (logprobs.detach() - torch.tensor(sample.trajectory.logprobs)).exp()
        if "sequence" in settings:
            ratio = ratio.prod()
        weight = ratio * (ratio <= 1.2) if "mask" in settings else ratio.clamp(max=1.2)
        terms = -advantage * logprobs  # in a step of one update, every surrogate has this gradient
        if "kl_coef" in settings:
            log_ratio = tiny.plain_logprobs(tiny.model(), sample.trajectory).detach() - logprobs
            terms = terms + 0.3 * (log_ratio.exp() - log_ratio - 1)
        denominators = {"dr_grpo": 6 * 60, "rloo": 6, "gspo": 6 * length}
        loss += (weight * terms).sum() / denominators.get(name, lengths.sum())
    loss.backward()
    assert_same_gradient(gradient, policy, atol=1e-5)


def test_ppo_clips_around_the_old_policy_and_its_critic_learns_v_trace_targets(make_trainer, model_folder):
    scorer = model_folder(seed=2, auto_class=transformers.AutoModelForSequenceClassification, num_labels=1)
    settings = ("algo.name=ppo", f"critic.path={scorer}", "algo.gamma=0.9", "algo.lam=0.8", "algo.clip=0.05")
    groups, policy, weights, gradients = third_step(make_trainer, *settings)
    critic = transformers.AutoModelForSequenceClassification.from_pretrained(scorer).to(tiny.DEVICE)
    bias = weights.pop("value_head.bias")
    critic.load_state_dict({name.replace("value_head", "score"): tensor for name, tensor in weights.items()})

    terms = []
    for sample in [sample for group in groups for sample in group.samples]:
        t, n = sample.trajectory, len(sample.trajectory.response_ids)
        hidden = critic.model(tiny.ids([t.prompt_ids + t.response_ids])).last_hidden_state
        values = (critic.score(hidden)[0, len(t.prompt_ids) - 1 : -1, 0] + bias).cpu()
        logprobs = tiny.plain_logprobs(policy, t)
        ratio = (logprobs.detach() - torch.tensor(t.logprobs)).exp()
        rho, old, rewards = ratio.clamp(max=1), [*values.tolist(), 0], [0] * (n - 1) + [sample.reward]
        deltas = [rewards[i] + 0.9 * old[i + 1] - old[i] for i in range(n)]
        # Equation 1 of Espeholt et al. (2018), with lambda.
        corrections = [sum(0.72 ** (j - i) * rho[i : j + 1].prod() * deltas[j] for j in range(i, n)) for i in range(n)]
        advantages = torch.tensor(deltas) + 0.72 * torch.tensor([*corrections[1:], 0])
        terms.append((logprobs, ratio, advantages, values, values.detach() + torch.tensor(corrections)))
    logprobs, ratio, advantages, values, targets = map(torch.cat, zip(*terms, strict=True))
    advantages = (advantages - advantages.mean()) / advantages.std(correction=0)
    # No token is clipped, though many lie further than algo.clip from their sampler.
    (-(ratio.clamp(max=1.2) * advantages * logprobs).mean() + 0.5 * ((values - targets) ** 2).mean()).backward()
    assert_same_gradient(gradients[0], policy, atol=1e-5)
    assert_same_gradient(gradients[1], critic.model, atol=1e-5)
