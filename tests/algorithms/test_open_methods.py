"""GDPO, score centering, KTO, the teachers and the user's own functions, each against a plain formula."""

import numpy as np
import peft
import pytest
import supervised
import tiny
import torch
from comparing import assert_same_gradient, outcome
from hypothesis import given
from hypothesis import strategies as st
from shortcuts import wide
from uneven import UNEVEN
from watching import record_batches, record_gradients

from rlhf import UserError, load_config
from rlhf.algorithms import advantages, losses
from rlhf.algorithms.user_functions import UserLoss
from rlhf.types import samples_of, trajectories_of

GRPO = ("algo.name=grpo", "train.steps=1")
FUNCTIONS = """
import torch

def everything(logprobs, entropy, reference_logprobs, teacher_logprobs, sampler_logprobs, rewards_by_name, row,
               token_ids, reward, unused=3):
    assert rewards_by_name == {"varied": reward} and row["answer"] == "4" and "prompt" in row
    weights = reference_logprobs - 2 * teacher_logprobs + sampler_logprobs + token_ids / 100 + reward
    return weights * logprobs - entropy

def by_token(rewards, rewards_by_name, entropy, old_logprobs, reference_logprobs, token_ids, row):
    assert torch.equal(rewards, rewards_by_name["varied"]) and row["answer"] == "4"
    return [r * h + old - ref for r, h, old, ref in zip(rewards, entropy, old_logprobs, reference_logprobs)]

def hinge(chosen_logprobs, rejected_logprobs, reference_chosen_logprobs, rejected_entropy, beta, row):
    return beta * (rejected_logprobs.sum() - (chosen_logprobs - reference_chosen_logprobs).sum()) * row["margin"]

def terse(logp, old, a): return -a * (logp - old).exp()
def misnamed(logprobs, ref_logprobs, advantages): return logprobs
def extra(logprobs, old_logprobs, advantages, entropyy): return logprobs
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    return tmp_path / "mine.py"


def first_step(trainer):
    batches, gradients = record_batches(trainer), record_gradients(trainer)
    metrics = trainer.fit()
    return batches[0].groups, gradients[0], metrics


def distributions(model, trajectory, prompt_ids=None):
    prompt_ids = prompt_ids or trajectory.prompt_ids
    logits = model(tiny.ids([prompt_ids + trajectory.response_ids])).logits[0, len(prompt_ids) - 1 : -1]
    return torch.distributions.Categorical(logits=logits.cpu())


def test_gdpo_normalizes_each_reward_and_then_the_step(make_trainer):
    def long(completion_ids):
        return [100.0 * (len(ids) > 8) for ids in completion_ids]

    weights = "reward=[{weight: 1, isolate: false}, {weight: 0.5, isolate: false}]"
    trainer = make_trainer(*GRPO, "algo.advantage=gdpo", weights, reward=[tiny.varied, long])
    trainer.fit()
    records = tiny.read_lines(trainer.output / "rollouts/step-1.jsonl")
    rewards = np.array([[record["rewards"][name] for name in ("varied", "long")] for record in records]).reshape(
        3, 4, 2
    )
    summed = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-6) @ [1, 0.5]
    expected = (summed - summed.mean()) / summed.std(ddof=1)
    assert rewards[..., 1].std(1).any()
    assert [record["advantage"] for record in records] == pytest.approx(expected.flatten(), abs=1e-4)


def test_maxrl_refuses_a_negative_reward_whose_mean_would_turn_the_sign():
    assert advantages.maxrl([1, 0, None, 0, 0]) == pytest.approx([3, -1, 0, -1, -1], abs=1e-4)
    with pytest.raises(UserError, match="no reward may be negative"):
        advantages.maxrl([-1, 0])


@given(st.integers(0, 1000), st.sampled_from([None, 1.2]), st.sampled_from([3, 8]))
def test_a_centered_score_has_no_mean_gradient_under_a_sampler_that_differs(seed, cap, k):
    """The sampler's tail is a multiple of the policy's, which is where the top-k estimate is exact."""
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(8, generator=generator, dtype=torch.float64).requires_grad_()
    noise = torch.randn(8, generator=generator) * (torch.arange(8) < k)
    p, q = logits.log_softmax(0), (logits.detach() + noise).log_softmax(0)

    def weigh(log_ratio):
        return log_ratio.exp().clamp(max=cap) if cap else torch.ones_like(log_ratio)

    centered = losses.centered_score(p, q, p[:k].expand(8, k), q[:k].expand(8, k), weigh)
    assert torch.autograd.grad(q.exp() @ centered, logits, retain_graph=True)[0].abs().max() < 1e-6
    assert cap or torch.autograd.grad(q.exp() @ p, logits)[0].abs().max() > 1e-3


@pytest.mark.parametrize("settings", ["rollout.engine=hf", "rollout.engine=vllm rollout.top_k=5"])
def test_score_centering_trains_on_what_the_engine_recorded(make_trainer, settings):
    words = (
        *GRPO,
        "algo.loss=score_centering",
        "algo.centering_tokens=8",
        "algo.importance_cap=null",
        "train.epochs=2",
    )
    trainer = make_trainer(*words, *settings.split(), "train.micro_batch_tokens=40")
    learner, weights = trainer.run.models.policy, []
    batches, gradients, step = record_batches(trainer), record_gradients(trainer), learner.optim_step
    learner.optim_step = lambda update: (
        weights.append({k: v.clone() for k, v in learner.model.state_dict().items()}) or step(update)
    )
    trainer.fit()
    policy, sampler, terms = tiny.model(), tiny.model(), []
    policy.load_state_dict(weights[1])  # the second update is off-policy
    for group in batches[0].groups:
        values = advantages.group_advantages([sample.reward for sample in group.samples])
        for trajectory, advantage in zip(trajectories_of(group.samples), values, strict=True):
            logp, logq = distributions(policy, trajectory).logits, distributions(sampler, trajectory).logits.detach()
            if "top_k" in settings:
                is_dropped = logq < logq.topk(5).values[:, -1:]
                logp, logq = (own.masked_fill(is_dropped, -1e9).log_softmax(1) for own in (logp, logq))
            in_top = torch.zeros_like(logq).scatter(1, logq.topk(8).indices, 1)
            tail = logp.exp().detach() * (1 - in_top)
            tail *= (logq.exp() * (1 - in_top)).sum(1, keepdim=True) / tail.sum(1, keepdim=True).clamp(min=1e-9)
            mean_score = ((logq.exp() * in_top + tail) * logp).sum(1)
            terms.append(-advantage * (logp[range(len(logp)), trajectory.response_ids] - mean_score))
    torch.cat(terms).mean().backward()
    assert_same_gradient(gradients[1], policy, atol=1e-5)


@pytest.mark.parametrize("engine", ["hf", wide("vllm")])
def test_score_centering_resumes_with_rollouts_in_flight(make_trainer, tmp_path, engine):
    words = (*UNEVEN, "algo.loss=score_centering", "train.steps=4", "checkpoint.every=2", f"rollout.engine={engine}")
    whole = make_trainer(*words)
    whole.fit()
    resumed = make_trainer(*words, f"resume={whole.output}/checkpoint-2")
    assert resumed.fit()["rollout/staleness_max"] > 0
    assert outcome(resumed.output)[1] == outcome(whole.output)[1]


@pytest.mark.parametrize(
    ("labels", "seeds"), [([True, False, True, False, False], (3, 0)), (["TRUE", "no", 1, "0", 0.0], (0, 3))]
)
def test_kto_is_the_papers_loss(make_supervised, model_folder, labels, seeds):
    """With the second pair of models the KL's estimate is negative, and counts as 0."""
    rows = [row | {"Label": label} for row, label in zip(supervised.COMPLETIONS, labels, strict=True)]
    words = ("algo.loss=kto", "algo.kto_weights=[1.5,1]", "train.steps=1", "data.shuffle=false")
    trainer = make_supervised(
        "dpo",
        *words,
        f"model.path={model_folder(seed=seeds[0])}",
        f"reference.path={model_folder(seed=seeds[1])}",
        "train.micro_batch_tokens=40",
        rows=rows,
    )
    _, gradient, metrics = first_step(trainer)
    model, reference = (tiny.model(seed=seed) for seed in seeds)

    def log_ratio(prompt, reply):
        own, other = (supervised.token_logprobs(each, prompt, reply).sum() for each in (model, reference))
        return own - other.detach()

    mismatched = [log_ratio(row["prompt"], rows[number - 1]["completion"]) for number, row in enumerate(rows)]
    kl, terms = torch.stack(mismatched).mean().detach().clamp(min=0), []
    for row, is_good in zip(rows, [True, False, True, False, False], strict=True):
        margin = 0.1 * (log_ratio(row["prompt"], row["completion"]) - kl)
        terms.append(1.5 * (1 - margin.sigmoid()) if is_good else 1 - (-margin).sigmoid())
    (loss := torch.stack(terms).mean()).backward()
    assert (kl > 0) == (seeds == (3, 0))
    assert [metrics["train/loss"], metrics["train/kl"]] == pytest.approx([loss.item(), kl.item()], rel=1e-3)
    assert_same_gradient(gradient, model, atol=1e-5)


def test_kto_splits_pairs_and_names_a_bad_label(make_supervised):
    assert len(make_supervised("dpo", "algo.loss=kto").run.task.train) == 2 * len(supervised.PAIRS)
    for row, message in (({}, "needs a column label"), ({"label": 3}, "must be true or false")):
        with pytest.raises(UserError, match=f"jsonl:1: .*{message}"):
            make_supervised("dpo", "algo.loss=kto", rows=[supervised.COMPLETIONS[0] | row])


@pytest.mark.parametrize("teacher", ["adapter", "hint", "hint in a chat"])
def test_an_adapter_and_the_hinted_policy_teach(make_trainer, model_folder, tmp_path, teacher):
    teachers, tokenizer = tiny.model(), tiny.tokenizer()
    rows = [{"prompt": prompt, "Solution": f"Try {len(prompt)}."} for prompt in tiny.PROMPTS]
    words = ["teacher.hint=solution", f"data.chat={'chat' in teacher}"]
    if teacher == "adapter":
        teachers = peft.get_peft_model(teachers, peft.LoraConfig(r=2, init_lora_weights=False)).eval()
        teachers.peft_config["default"].base_model_name_or_path = model_folder()
        teachers.save_pretrained(tmp_path / "adapter")
        words = [f"teacher.path={tmp_path}/adapter"]
    trainer = make_trainer("algo.name=distill", "train.steps=1", *words, reward=None, train_data=rows, eval_data=rows)
    groups, gradient, metrics = first_step(trainer)
    model, kls = tiny.model(), []
    for group in groups:
        hint, read = group.prompt.columns["Solution"], None
        if teacher == "hint":
            read = tokenizer.encode(f"{hint}\n\n{group.prompt.content}")
        elif teacher != "adapter":
            read = tokenizer.encode(f"[user]{group.prompt.content[0]['content']}\n\n{hint}</s>[assistant]")
        for trajectory in trajectories_of(group.samples):
            with torch.no_grad():
                target = distributions(teachers, trajectory, read)
            kls.append(torch.distributions.kl_divergence(distributions(model, trajectory), target))
    (kl := torch.cat(kls).mean()).backward()
    assert metrics["kl/teacher"] == pytest.approx(kl.item(), rel=1e-3) and kl > 1e-3 and metrics["eval/loss"] > 0
    assert_same_gradient(gradient, model)


def test_a_loss_may_ask_for_all_that_is_known(make_trainer, model_folder, mine):
    others = f"reference.path={model_folder(seed=1)}", f"teacher.path={model_folder(seed=2)}"
    trainer = make_trainer(*GRPO, f"algo.loss={mine}:everything", *others, "train.micro_batch_tokens=30")
    groups, gradient, _ = first_step(trainer)
    model, terms = tiny.model(), []
    for sample in samples_of(groups):
        own = sample.trajectory
        logprobs, reference, teacher = (
            tiny.plain_logprobs(m, own) for m in (model, tiny.model(seed=1), tiny.model(seed=2))
        )
        weights = reference - 2 * teacher + logprobs + torch.tensor(own.response_ids) / 100 + sample.reward
        terms.append(weights.detach() * logprobs - distributions(model, own).entropy())
    torch.cat(terms).mean().backward()
    assert_same_gradient(gradient, model, atol=2e-5)


def test_an_advantage_may_ask_too_and_differ_by_token(make_trainer, mine):
    """It asks for the reference, which is so loaded with no KL term, and at the first step equals the policy."""
    groups, gradient, _ = first_step(make_trainer(*GRPO, f"algo.advantage={mine}:by_token"))
    model, terms = tiny.model(), []
    for sample in samples_of(groups):
        entropy = distributions(model, sample.trajectory).entropy().detach()
        terms.append(-sample.reward * entropy * tiny.plain_logprobs(model, sample.trajectory))
    torch.cat(terms).mean().backward()
    assert_same_gradient(gradient, model, atol=1e-5)


def test_dpo_takes_a_function_of_a_pair(make_supervised, mine):
    _, gradient, metrics = first_step(make_supervised("dpo", f"algo.loss={mine}:hinge", "train.steps=1"))
    model, terms = tiny.model(), []
    for row in supervised.PAIRS:
        chosen, rejected = (
            supervised.token_logprobs(model, row["prompt"], row[s]).sum() for s in ("chosen", "rejected")
        )
        terms.append(0.1 * (rejected - chosen + chosen.detach()) * row["margin"])
    (loss := torch.stack(terms).mean()).backward()
    assert metrics["train/loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_same_gradient(gradient, model, atol=1e-5)


def test_a_wrong_name_is_refused_with_the_list_before_any_model_loads(make_trainer, mine):
    for name, meant in (("misnamed", "reference_logprobs"), ("extra", "entropy")):
        with pytest.raises(UserError, match=f"Did you mean '{meant}'. They are logprobs, .*, row"):
            make_trainer(*GRPO, f"algo.loss={mine}:{name}", "model.path=./absent")
    with pytest.raises(UserError, match="asks for teacher_logprobs, so set teacher"):
        make_trainer(*GRPO, f"algo.loss={mine}:everything")
    known = {"logprobs": torch.ones(1), "old_logprobs": torch.ones(1), "advantages": torch.tensor([2.0])}
    assert UserLoss(f"{mine}:terse")(known) == -2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("algo.name=dpo algo.simpo_margin=1", "only by algo.loss=simpo"),
        ("algo.name=grpo algo.kto_weights=[1,2]", "only by algo.loss=kto"),
        ("algo.name=dpo algo.loss=kto train.batch_size=1", "2 or more"),
        ("algo.name=grpo teacher.hint=a", "teacher.hint is unused"),
        ("algo.name=grpo algo.loss=dppo algo.correction=sequence", "each token by itself"),
        ("train.min_lr_ratio=0.1", "linear or cosine"),
        ("data.epochs=1 train.steps=3", "both set the run's length"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(words, message):
    with pytest.raises(UserError, match=message):
        load_config(None, words.split())
