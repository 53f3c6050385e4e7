"""Replaying the sampler's experts and its top-p mask, against plain references."""

import copy
from dataclasses import replace
from functools import partial

import families
import numpy
import pytest
import tiny
import torch
import transformers
from comparing import assert_same_gradient, outcome
from shortcuts import wide
from watching import record_batches, record_gradients

from rlhf import UserError, load_config
from rlhf.distributed.ranks import ALONE
from rlhf.learner import heads
from rlhf.learner.policy_model import PolicyModel, Replay
from rlhf.learner.trial import choose_pass_across_ranks
from rlhf.models.experts import UNKNOWN
from rlhf.tracking.report import write_report
from rlhf.types import trajectories_of

GRPO = ("algo.name=grpo", "train.zero_stage=0")
# Each family's weights for given experts, from the router's logits, as its paper has them.
WEIGHTS = {
    "mixtral": lambda logits, chosen: logits.gather(1, chosen).softmax(-1),
    "gpt_oss": lambda logits, chosen: logits.gather(1, chosen).softmax(-1),
    "qwen3_moe": lambda logits, chosen: logits.softmax(-1).gather(1, chosen),
    "deepseek_v3": lambda logits, chosen: 2.5 * torch.nn.functional.normalize(logits.sigmoid().gather(1, chosen), p=1),
}


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return f"model.path={families.save('mixtral', tmp_path_factory.mktemp('mixtral'))}"


def routers(model):
    named = model.named_modules()
    return {int(name.split(".")[2]): module for name, module in named if name.endswith(("mlp.gate", "mlp.router"))}


def own_choices(model, trajectory):
    """By layer, the experts of each input token."""
    found = {}
    hooks = [
        router.register_forward_hook(lambda _m, _i, output, layer=layer: found.update({layer: output[2].cpu()}))
        for layer, router in routers(model).items()
    ]
    model(tiny.ids([trajectory.prompt_ids + trajectory.response_ids[:-1]]))
    for hook in hooks:
        hook.remove()
    return found


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("name", WEIGHTS)
def test_forced_experts_give_the_gradient_of_a_router_that_chose_them(name, recomputes):
    model, generator = families.model(name).to(tiny.DEVICE), numpy.random.default_rng(0)
    plain, policy_model = copy.deepcopy(model), PolicyModel(model)
    choose_pass_across_ranks(policy_model, "policy", 64, ALONE)
    policy_model.replay, policy_model.gradient_checkpointing = Replay(experts=True), recomputes
    trajectories, of_prompts = [], {}
    for each in tiny.random_trajectories(1):
        experts = generator.random((len(each.prompt_ids + each.response_ids), 2, 4)).argsort()[..., :2]
        shared = experts[: len(each.prompt_ids)]
        shared[:] = of_prompts.setdefault(tuple(each.prompt_ids), shared)
        trajectories.append(replace(each, experts=experts))
    outputs = policy_model(policy_model.pack(trajectories, tiny.DEVICE), 1.0)
    outputs.logprobs.sum().backward()

    def forced(layer, trajectory, differs, _module, _inputs, output):
        chosen = torch.tensor(trajectory.experts[:, layer], device=tiny.DEVICE)
        differs.append([set(one) != set(other) for one, other in zip(chosen.tolist(), output[2].tolist(), strict=True)])
        return output[0], WEIGHTS[name](output[0], chosen), chosen

    shares = []
    for each in trajectories:
        differs = []
        hooks = [
            one.register_forward_hook(partial(forced, layer, each, differs)) for layer, one in routers(plain).items()
        ]
        tiny.plain_logprobs(plain, each).sum().backward()
        shares.append(torch.tensor(differs).float().mean(0)[len(each.prompt_ids) - 1 : -1])
        for hook in hooks:
            hook.remove()
    assert_same_gradient({key: each.grad for key, each in model.named_parameters()}, plain, prefix="", atol=2e-4)
    assert torch.equal(outputs.rerouted.cpu(), torch.cat(shares)) and 0.5 < outputs.rerouted.mean() < 1


@pytest.mark.parametrize(
    "name", ["deepseek_v3", *map(wide, ["gemma4-moe", "granitemoehybrid", "qwen3_5_moe", "glm4_moe"])]
)
def test_the_hf_engine_records_the_experts_that_it_used(make_trainer, tmp_path, name):
    folder = families.save(name, tmp_path / "model")
    trainer = make_trainer(f"model.path={folder}", *GRPO, "train.lr=0", "train.steps=1")
    batches, metrics = record_batches(trainer), trainer.fit()
    assert metrics["sync/experts_differ"] == 0 and metrics["sync/logprob_gap"] < 1e-4
    for each in trajectories_of(sample for group in batches[0].groups for sample in group.samples):
        assert len(each.experts) == len(each.prompt_ids + each.response_ids) - 1 and (each.experts[:, 1] >= 0).all()
        if name == "deepseek_v3":
            assert (each.experts[:, 0] == UNKNOWN).all()  # its first layer is dense
            assert numpy.array_equal(numpy.sort(each.experts[:, 1]), own_choices(trainer.model, each)[1].sort().values)


@pytest.mark.wide
def test_stale_samples_keep_their_recordings_over_pauses_and_a_resume(make_trainer, mixtral, tmp_path):
    settings = (
        mixtral,
        *GRPO,
        "algo.replay_experts=true",
        "algo.replay_mask=true",
        "rollout.top_k=20",
        "train.lr=1e-2",
    )
    settings += ("rollout.max_staleness=2", "train.steps=4", "rollout.max_tokens=24", "algo.kl_coef=0.1")
    whole = make_trainer(*settings)
    whole.fit()
    shares = [row["sync/experts_differ"] for row in tiny.read_lines(whole.output / "metrics.jsonl")]
    assert shares[0] == 0 < max(shares)

    class StopsAtStep2:
        def on_step(self, trainer, metrics):
            trainer.run.stop.reason = 15 if trainer.step == 2 else 0

    with pytest.raises(SystemExit):
        make_trainer(*settings, f"output={tmp_path}/broken", callbacks=[StopsAtStep2()]).fit()
    make_trainer(*settings, f"output={tmp_path}/broken").fit()
    assert outcome(tmp_path / "broken") == outcome(whole.output)


@pytest.mark.parametrize(("engine", "zero_stage", "penalty"), [("vllm", 0, 1.5), ("hf", 3, 1), ("hf", 0, 1.5)])
def test_the_gradient_is_that_of_the_distribution_that_was_sampled(
    make_trainer, monkeypatch, engine, zero_stage, penalty
):
    monkeypatch.setitem(heads.CHUNK_LOGITS, tiny.DEVICE.type, 8 * 7 * tiny.VOCABULARY)
    settings = (
        "rollout.top_p=0.6",
        "rollout.top_k=30",
        "rollout.temperature=0.7",
        f"rollout.repetition_penalty={penalty}",
    )
    settings += (f"rollout.engine={engine}",)
    trainer = make_trainer(*GRPO, *settings, "algo.entropy_coef=0.1", "train.steps=1", f"train.zero_stage={zero_stage}")
    plain, batches = tiny.model(), record_batches(trainer)
    gradients = record_gradients(trainer) if zero_stage == 0 else None
    metrics = trainer.fit()
    assert metrics["sync/logprob_gap"] < 1e-4
    tokens = sum(sample.action_count for group in batches[0].groups for sample in group.samples)
    for group in batches[0].groups:
        rewards = torch.tensor([sample.reward for sample in group.samples])
        for sample, advantage in zip(group.samples, (rewards - rewards.mean()) / (rewards.std() + 1e-6), strict=True):
            each = sample.trajectory
            logits = plain(tiny.ids([each.prompt_ids + each.response_ids])).logits[0, len(each.prompt_ids) - 1 : -1]
            penalise, ids = (
                transformers.RepetitionPenaltyLogitsProcessor(float(penalty)),
                each.prompt_ids + each.response_ids,
            )
            rows = enumerate(logits, start=len(each.prompt_ids))
            logits = torch.cat([penalise(tiny.ids([[*set(ids[:place])]]), row[None]) for place, row in rows])
            for row, token, kept in zip(logits / 0.7, each.response_ids, each.sampling_masks, strict=True):
                best = row.topk(30)
                before = best.values.softmax(-1).cumsum(0) - best.values.softmax(-1)
                nucleus = best.indices[before < 0.6]
                assert sorted(nucleus.tolist()) == kept.tolist()
                policy = torch.distributions.Categorical(logits=row[nucleus])
                logprob = policy.logits[nucleus.tolist().index(token)]
                ((-advantage * logprob - 0.1 * policy.entropy()) / tokens).backward(retain_graph=True)
    norm = torch.cat([each.grad.flatten() for each in plain.parameters()]).norm()
    assert metrics["policy/grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
    if gradients:
        assert_same_gradient(gradients[0], plain)


@pytest.mark.cpu_only("vLLM can record experts on a GPU")
def test_auto_takes_the_engine_that_can_record_and_says_so(make_trainer, mixtral, capsys):
    make_trainer(mixtral, "rollout.engine=auto", "algo.replay_experts=true")
    assert "Engine: hf, since vLLM records what algo.replay_experts" in capsys.readouterr().out
    with pytest.raises(UserError, match="only with its V2 model runner"):
        make_trainer(mixtral, "rollout.engine=vllm", "algo.replay_experts=true")
    metrics = make_trainer(mixtral, *GRPO, "rollout.engine=vllm", "train.steps=1").fit()
    assert "routing is not replayed" in capsys.readouterr().out and "sync/experts_differ" not in metrics


def test_routers_that_cannot_be_replayed_are_left_alone_unless_replay_is_insisted_on(make_trainer, tmp_path):
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.PhimoeConfig(vocab_size=tiny.VOCABULARY, num_key_value_heads=2, num_local_experts=4, **shape)
    transformers.PhimoeForCausalLM(config).save_pretrained(tmp_path / "phimoe")
    tiny.tokenizer().save_pretrained(tmp_path / "phimoe")
    settings = (f"model.path={tmp_path}/phimoe", *GRPO, "train.steps=1")
    assert "sync/experts_differ" not in make_trainer(*settings).fit()
    with pytest.raises(UserError, match="needs routers that take the top k"):
        make_trainer(*settings, "algo.replay_experts=true").fit()


def test_a_replay_that_would_do_nothing_is_refused(make_trainer):
    with pytest.raises(UserError, match="nothing to replay"):
        load_config(None, ["algo.replay_mask=true"])
    with pytest.raises(UserError, match="not a mixture"):
        make_trainer("algo.replay_experts=true")
    with pytest.raises(UserError, match="no stacked experts"):
        make_trainer("model.lora.rank=2", "model.lora.experts=true")


@pytest.mark.wide
def test_the_report_names_the_keys_that_a_run_would_gain_from(make_trainer, mixtral, tmp_path):
    def advice(*settings):
        trainer = make_trainer(*settings, "train.steps=1")
        trainer.fit()
        write_report([trainer.output], tmp_path / "report.html")
        page = (tmp_path / "report.html").read_text()
        return {
            key for key in ("algo.replay_experts", "algo.replay_mask", "model.lora.experts") if f"{key}=true" in page
        }

    settings = (mixtral, "model.dtype=bfloat16", "rollout.top_p=0.9", "model.lora.rank=2")
    assert advice(*settings, "algo.replay_experts=false", "algo.replay_mask=false") == {
        "algo.replay_experts",
        "algo.replay_mask",
        "model.lora.experts",
    }
    assert not advice(*settings, "model.lora.experts=true")
    assert not advice()
