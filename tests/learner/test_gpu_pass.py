"""What the training pass must get right on a GPU. Each test follows the device, so a CPU rehearses it."""

import copy

import peft
import pytest
import tiny
import torch
from watching import no_waiting, record_results

from rlhf.distributed.ranks import ALONE
from rlhf.learner import heads
from rlhf.learner.compiling import compile_pass_across_ranks
from rlhf.learner.layers import any_length_compiles_once
from rlhf.learner.packing import shared_pack
from rlhf.learner.policy_model import PolicyModel
from rlhf.learner.trial import choose_pass_across_ranks
from rlhf.models.float32_head import use_float32_head

pytestmark = pytest.mark.gpu


def relative_error(ours, exact):
    return ((ours.float() - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize(
    "variant",
    ["plain", "window", "lora", "float32 head", pytest.param("compiled", marks=pytest.mark.wide)],
)
def test_the_bfloat16_pass_has_the_gradient_of_a_plain_float32_one(variant, monkeypatch):
    """On a GPU this is the variable-length attention kernel."""
    monkeypatch.setitem(heads.CHUNK_LOGITS, tiny.DEVICE.type, 7 * tiny.VOCABULARY)
    model = tiny.model("mistral", sliding_window=5) if variant == "window" else tiny.model("llama-tied")
    if variant == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear")).eval()
        tiny.perturb(model)
    plain = copy.deepcopy(model.bfloat16()).float()
    if variant == "float32 head":
        use_float32_head(model)
    policy_model, samples = PolicyModel(model), tiny.random_trajectories(1, gaps=True)
    choose_pass_across_ranks(policy_model, "policy", 64, ALONE)
    if variant == "compiled":
        compile_pass_across_ranks(policy_model, "policy", 64, 0.7, ranks=ALONE)
    assert policy_model.fast_paths.packed and policy_model.fast_paths.compiled_layers == (variant == "compiled")
    expected = torch.cat([tiny.plain_logprobs(plain, sample, 0.7) for sample in samples])
    advantages = torch.randn(len(expected))
    with any_length_compiles_once():
        logprobs = policy_model(shared_pack(samples, tiny.DEVICE), 0.7).logprobs.cpu()
        ((logprobs + expected) @ advantages).backward()
    ours, exact = (torch.cat([p.grad.flatten() for p in m.parameters() if p.requires_grad]) for m in (model, plain))
    assert relative_error(logprobs, expected) < 0.005 and relative_error(ours, exact) < 0.04


@pytest.mark.parametrize(
    ("width", "vocabulary", "chunks"), [(8, 32, 600), (4096, 9000, 2)], ids=["many chunks", "a head summed in pieces"]
)
def test_the_heads_gradient_is_summed_over_chunks_in_float32(monkeypatch, width, vocabulary, chunks):
    """Over 600 like chunks, a sum in bfloat16 stops growing at 256 of them."""
    monkeypatch.setitem(heads.CHUNK_LOGITS, tiny.DEVICE.type, vocabulary)
    torch.manual_seed(0)
    linear = torch.nn.Linear(width, vocabulary, device=tiny.DEVICE, dtype=torch.bfloat16)
    exact, hidden = copy.deepcopy(linear).float(), torch.randn(1, width).to(linear.weight).repeat(chunks, 1)
    heads.ChunkedHead(linear, None)(hidden, tiny.ids([3] * chunks), 1.0)[0].sum().backward()
    exact(hidden.float()).log_softmax(-1)[:, 3].sum().backward()
    for ours, theirs in zip(linear.parameters(), exact.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 0.01
        assert relative_error(ours.grad[-8:], theirs.grad[-8:]) < 0.01  # the target's row would drown these


@pytest.mark.parametrize("engine", ["hf", "vllm"])
def test_a_float32_head_brings_engine_and_trainer_closer(make_trainer, tmp_path, engine):
    """Logits far from zero, as GPT-2's are, lose most in bfloat16. A shift of them all changes no probability."""
    model = tiny.model()
    with torch.no_grad():
        model.lm_head.weight += 4 * torch.randn(1, 64).to(model.device)
    model.save_pretrained(tmp_path / "shifted")
    tiny.tokenizer().save_pretrained(tmp_path / "shifted")
    exact, errors = model.bfloat16().float(), {}
    for in_float32 in (False, True):
        settings = (f"rollout.engine={engine}", "model.dtype=bfloat16", f"model.float32_head={in_float32}")
        trainer = make_trainer(*settings, f"model.path={tmp_path}/shifted", "train.steps=1", "train.lr=0")
        minibatches = record_results(trainer.run.algorithm, "prepare")
        trainer.fit()
        experience = minibatches[0][0].experiences
        expected = torch.cat([tiny.plain_logprobs(exact, each.sample.trajectory) for each in experience])
        of_engine = torch.tensor([logprob for each in experience for logprob in each.sample.trajectory.logprobs])
        of_trainer = torch.cat([each.scores.old.logprobs for each in experience])
        errors[in_float32] = torch.stack([(each - expected).abs().mean() for each in (of_engine, of_trainer)])
    assert (errors[True] < errors[False] / 3).all()


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_the_host_never_waits_for_the_device_inside_the_pass(make_trainer, algorithm):
    settings = ("model.dtype=bfloat16", "algo.kl_coef=0.1", "train.micro_batch_tokens=40", "train.zero_stage=0")
    trainer = make_trainer(f"algo.name={algorithm}", *settings)
    policy, passes = trainer.run.models.policy, []

    def watched(*args, usual=policy.forward_backward):
        with no_waiting():
            passes.append(usual(*args))
        return passes[-1]

    policy.forward_backward = watched
    assert trainer.fit()["policy/grad_norm"] > 0 and len(passes) == 2
