"""Every preset against a plain rendering of its paper's formula, and against TRL where that has the same loss."""

import copy
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from comparing import assert_same_gradient
from processes import ROOT
from watching import record_batches, record_gradients

from rlhf import load_config
from rlhf.algorithms.experience import Experience, ModelScores, OldPolicy
from rlhf.algorithms.ppo_loss import PpoLoss, PpoMinibatch, Totals
from rlhf.algorithms.user_functions import policy_loss
from rlhf.learner.outputs import Outputs
from rlhf.types import Sample

MAX_TOKENS, BETA = 10, 0.2


def normalized(r):
    return (r - r.mean()) / (r.std(ddof=1) + 1e-6)


def clipped(ratio, advantage, low, high):
    return torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def token_mean(terms):
    return torch.cat(terms).mean()


def dr_grpo(batch):
    terms = [
        clipped(s.ratio, a, 0.2, 0.2)
        for g in batch
        for s, a in zip(g.samples, g.rewards - g.rewards.mean(), strict=True)
    ]
    return torch.cat(terms).sum() / (len(terms) * MAX_TOKENS)


def dapo(batch):
    terms = []
    for g in batch:
        penalties = np.array([min(0, (MAX_TOKENS - 2 - len(s.ratio)) / 2) for s in g.samples])
        terms += [
            clipped(s.ratio, a, 0.2, 0.28) for s, a in zip(g.samples, normalized(g.rewards + penalties), strict=True)
        ]
    return token_mean(terms)


def rloo(batch):
    terms = []
    for g in batch:
        rewards = g.rewards - BETA * np.array([(s.old - s.reference).sum().item() for s in g.samples])
        terms += [
            clipped(s.ratio.prod(), r - np.delete(rewards, i).mean(), 0.2, 0.2)
            for i, (s, r) in enumerate(zip(g.samples, rewards, strict=True))
        ]
    return torch.stack(terms).mean()


def reinforce_pp(batch):
    samples = [(s, r) for g in batch for s, r in zip(g.samples, g.rewards, strict=True)]
    returns = torch.stack([r - BETA * (s.old - s.reference)[t:].sum() for s, r in samples for t in range(len(s.old))])
    return clipped(
        torch.cat([s.ratio for s, _ in samples]), (returns - returns.mean()) / returns.std(correction=0), 0.2, 0.2
    ).mean()


def gspo(batch):
    pairs = [pair for g in batch for pair in zip(g.samples, normalized(g.rewards), strict=True)]
    return torch.stack([clipped(s.ratio.prod() ** (1 / len(s.ratio)), a, 3e-4, 4e-4) for s, a in pairs]).mean()


def cispo(batch):
    pairs = [pair for g in batch for pair in zip(g.samples, normalized(g.rewards), strict=True)]
    return token_mean([s.ratio.detach().clamp(max=1.1) * a * s.logprobs for s, a in pairs])


def mixed(batch):
    """GRPO with an entropy bonus, k2 in the loss, and cut responses masked."""
    pairs = [
        (s, a) for g in batch for s, a in zip(g.samples, normalized(g.rewards), strict=True) if s.finish != "length"
    ]
    return token_mean(
        [clipped(s.ratio, a, 0.2, 0.2) + 0.3 * s.entropy - BETA * (s.logprobs - s.reference) ** 2 / 2 for s, a in pairs]
    )


def own(batch):
    ranks = [(s, np.sign(r - g.rewards).mean()) for g in batch for s, r in zip(g.samples, g.rewards, strict=True)]
    return token_mean([4 * torch.sigmoid(s.ratio - 1) * a for s, a in ranks])


def with_advantages(batch, estimate=normalized):
    return [pair for g in batch for pair in zip(g.samples, estimate(g.rewards), strict=True)]


def sapo(batch):
    def gate(ratio, temperature):
        return 4 / temperature * torch.sigmoid(temperature * (ratio - 1))

    return torch.stack([(gate(s.ratio, 1 if a > 0 else 3) * a).mean() for s, a in with_advantages(batch)]).mean()


def dppo(batch):
    terms = []
    for s, a in with_advantages(batch):
        is_far = (s.logprobs.exp() - s.old.exp()).abs() > 0.002
        terms.append(s.ratio * a * ~(is_far & ((s.ratio > 1) if a > 0 else (s.ratio < 1))))
    return token_mean(terms)


def maxrl(batch):
    return token_mean(
        [clipped(s.ratio, a, 0.2, 0.2) for s, a in with_advantages(batch, lambda r: (r - r.mean()) / (r.mean() + 1e-6))]
    )


EXAMPLE = ROOT / "examples/new_algorithm.py"
PAPERS = {
    dr_grpo: "algo.name=dr_grpo",
    dapo: "algo.name=dapo",
    rloo: f"algo.name=rloo algo.kl_coef={BETA}",
    reinforce_pp: f"algo.name=reinforce_pp algo.kl_coef={BETA}",
    gspo: "algo.name=gspo",
    cispo: "algo.name=cispo algo.clip_high=0.1",
    mixed: f"algo.name=grpo algo.dual_clip=null algo.entropy_coef=0.3 "
    f"algo.kl_coef={BETA} algo.kl_estimator=k2 algo.mask_truncated=true",
    sapo: "algo.name=grpo algo.loss=sapo algo.aggregation=sequence algo.sapo_temperatures=[1,3]",
    dppo: "algo.name=grpo algo.loss=dppo algo.clip=0.002",
    maxrl: "algo.name=grpo algo.advantage=maxrl algo.dual_clip=null",
    own: f"algo.name=grpo algo.advantage={EXAMPLE}:by_rank algo.loss={EXAMPLE}:gated",
}


@pytest.mark.parametrize("objective", PAPERS, ids=lambda function: function.__name__)
def test_a_preset_has_its_papers_loss_and_gradient_on_and_off_policy(make_trainer, model_folder, objective):
    settings = PAPERS[objective].split() + [f"reference.path={model_folder(seed=1)}"] * ("kl_coef" in PAPERS[objective])
    trainer = make_trainer(
        *settings, "train.steps=1", "train.epochs=2", "train.micro_batch_tokens=30", "rollout.temperature=0.8"
    )
    (steps, gradients), weights, step = (
        (record_batches(trainer), record_gradients(trainer)),
        [],
        trainer.run.models.policy.optim_step,
    )
    trainer.run.models.policy.optim_step = lambda update: (
        weights.append(copy.deepcopy(trainer.model.state_dict())) or step(update)
    )
    metrics = trainer.fit()

    policy, first, frozen, losses = tiny.model(), tiny.model(), tiny.model(seed=1), []

    def seen(t):
        logprobs, old, reference = (tiny.plain_logprobs(model, t, 0.8) for model in (policy, first, frozen))
        logits = policy(tiny.ids([t.prompt_ids + t.response_ids])).logits[0, len(t.prompt_ids) - 1 : -1].cpu() / 0.8
        return SimpleNamespace(
            logprobs=logprobs, old=old.detach(), reference=reference.detach(), ratio=(logprobs - old.detach()).exp(),
            entropy=torch.distributions.Categorical(logits=logits).entropy(), finish=t.finish,
        )  # fmt: skip

    for epoch in range(2):
        policy.load_state_dict(weights[epoch])
        policy.zero_grad()
        batch = [
            SimpleNamespace(
                samples=[seen(s.trajectory) for s in g.samples], rewards=np.array([s.reward for s in g.samples])
            )
            for g in steps[0].groups
        ]
        losses.append(-objective(batch))
        losses[-1].backward()
        assert_same_gradient(gradients[epoch], policy, atol=3e-5 if objective is rloo else 2e-6)
    assert metrics["policy/loss"] == pytest.approx(sum(losses).item() / 2, abs=1e-4)
    assert objective in (own, sapo) or metrics["policy/clip_fraction"] > 0


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("algo.name=grpo algo.kl_coef=0.1", {"loss_type": "dapo", "beta": 0.1, "delta": 3.0}),
        ("algo.name=grpo algo.aggregation=sequence", {"loss_type": "grpo", "delta": 3.0}),
        ("algo.name=dr_grpo", {"loss_type": "dr_grpo"}),
        (
            "algo.name=dapo algo.correction=sequence",
            {"loss_type": "dapo", "epsilon_high": 0.28, "vllm_importance_sampling_mode": "sequence_truncate"},
        ),
        (
            "algo.name=gspo algo.correction=sequence",  # TRL would average a response's token weights
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4}
            | {"vllm_importance_sampling_mode": "sequence_truncate"},
        ),
        ("algo.name=grpo algo.loss=sapo algo.aggregation=sequence", {"loss_type": "sapo"}),
        ("algo.name=cispo", {"loss_type": "cispo", "epsilon_high": 5.0}),
        ("algo.name=rloo algo.importance_cap=null", None),
    ],
)
def test_a_loss_equals_trls_on_the_same_batch(tmp_path, ours, theirs):
    import trl

    torch.manual_seed(0)
    samples, config = (
        tiny.random_trajectories(0),
        load_config(None, [*ours.split(), f"rollout.max_tokens={MAX_TOKENS}"]),
    )
    experience = []
    for trajectory in samples:
        old_logprobs, reference_logprobs, noise = -torch.rand(3, trajectory.action_count)
        scores = ModelScores(OldPolicy(old_logprobs, 2 * noise + 1), reference_logprobs)
        experience.append(Experience(Sample(trajectory, 0), scores, torch.randn(1).expand(trajectory.action_count)))
    old_logprobs, sampler_log_ratio = map(torch.cat, zip(*(each.scores.old for each in experience), strict=True))
    logprobs = (old_logprobs + torch.randn(len(old_logprobs))).requires_grad_()
    minibatch = PpoMinibatch("policy", 0, experience, Totals(len(samples), *[len(logprobs)] * 2), config.algo.kl_coef)
    ppo_loss = PpoLoss(config, policy_loss(config.algo.loss), engine_applies_temperature=True)
    loss = ppo_loss(minibatch, slice(None), Outputs(logprobs, *torch.zeros(6, len(logprobs))))

    def padded(flat):
        return torch.nn.utils.rnn.pad_sequence(
            flat.split([sample.action_count for sample in samples]), batch_first=True
        )

    mask, old = padded(torch.ones_like(logprobs)), padded(old_logprobs)
    inputs = dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), mask)
    inputs |= {
        "advantages": padded(torch.cat([each.advantages for each in experience]))[:, 0],
        "num_items_in_batch": mask.sum(),
        "old_logps": old.sum(1),
    }
    inputs |= {
        "old_per_token_logps": old,
        "ref_per_token_logps": padded(torch.cat([each.scores.reference_logprobs for each in experience])),
    }
    inputs["sampling_per_token_logps"] = old - padded(sampler_log_ratio)
    common = {"use_cpu": True, "bf16": False, "max_completion_length": MAX_TOKENS, "report_to": []}
    grpo = {
        "vllm_importance_sampling_mode": "token_truncate",
        "vllm_importance_sampling_clip_max": 2.0,
        "use_bias_correction_kl": False,
    }
    arguments = trl.GRPOConfig(tmp_path, **common, **(grpo | theirs)) if theirs else trl.RLOOConfig(tmp_path, **common)
    kind = trl.GRPOTrainer if theirs else trl.RLOOTrainer
    # The real trainer's loss, with the settings it would copy from its arguments, and our log-probabilities.
    peer = kind.__new__(kind)
    vars(peer).update(
        vars(arguments), args=arguments, use_vllm=True, aux_loss_enabled=False, current_gradient_accumulation_steps=1
    )
    vars(peer).update(
        epsilon_low=arguments.epsilon,
        epsilon_high=arguments.epsilon_high or arguments.epsilon,
        _entropy_bonus_enabled=False,
    )
    peer.model = SimpleNamespace(training=True)
    peer._metrics = defaultdict(lambda: defaultdict(list))  # noqa: SLF001
    peer.accelerator = SimpleNamespace(
        device="cpu",
        is_main_process=True,
        num_processes=1,
        gather=lambda x: x,
        reduce=lambda x, **_: x,
        sync_gradients=True,
    )
    peer._get_per_token_logps_and_entropies = lambda *_, **__: (padded(logprobs), mask, None)  # noqa: SLF001
    expected = peer.compute_loss(None, inputs)
    torch.testing.assert_close(
        [loss, *torch.autograd.grad(loss, logprobs)], [expected, *torch.autograd.grad(expected, logprobs)]
    )
