"""The packed, shared and chunked pass against the model's own, one sequence at a time."""

import copy
from itertools import pairwise

import peft
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from rlhf.distributed.ranks import ALONE
from rlhf.learner import attention, attention_cpu, attention_gpu, heads
from rlhf.learner.packing import Segment, Segments, padded_pack, shared_pack, split_into_micro_batches
from rlhf.learner.policy_model import PolicyModel
from rlhf.learner.trial import choose_pass_across_ranks

CPU = torch.device("cpu")
MODELS = {
    **{name: (name, {}) for name in tiny.ARCHITECTURES},
    "sliding window": ("mistral", {"sliding_window": 5}),
    "scaled logits": ("cohere", {"logit_scale": 0.3}),
    "soft-capped logits": (
        "gemma2",
        {"final_logit_softcapping": 1.5, "attn_logit_softcapping": 0.1, "attn_implementation": "eager"},
    ),
    "head with a bias": ("phi", {}),
}


@pytest.mark.parametrize("budget", [1000, 16], ids=["one pack", "groups split"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("name", MODELS)
def test_packed_gradients_equal_plain_ones(name, lora, budget, monkeypatch):
    monkeypatch.setitem(heads.CHUNK_LOGITS, tiny.DEVICE.type, 3 * tiny.VOCABULARY)
    monkeypatch.setitem(heads.BLOCK_LOGITS, tiny.DEVICE.type, 2 * tiny.VOCABULARY)
    model = tiny.model(MODELS[name][0], **MODELS[name][1])
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear")).eval()
        tiny.perturb(model)
    plain, policy_model, samples = copy.deepcopy(model), PolicyModel(model), tiny.random_trajectories(1, gaps=True)
    choose_pass_across_ranks(policy_model, "policy", 64, ALONE)
    assert policy_model.fast_paths.packed
    advantages = {id(sample): torch.randn(sample.action_count) for sample in samples}
    for sample in samples:
        (tiny.plain_logprobs(plain, sample, 0.7) * advantages[id(sample)]).sum().backward()
    batches = split_into_micro_batches(samples, budget, shares_prompts=True)
    assert any(len({tuple(s.prompt_ids) for s in (a[-1], b[0])}) == 1 for a, b in pairwise(batches)) == (budget < 1000)
    for batch in batches:
        logprobs = policy_model(shared_pack(batch, tiny.DEVICE), 0.7).logprobs.cpu()
        (logprobs @ torch.cat([advantages[id(sample)] for sample in batch])).backward()
    ours, theirs = ({n: p.grad for n, p in m.named_parameters() if p.requires_grad} for m in (model, plain))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=5e-5)


@pytest.mark.parametrize("layout", [shared_pack, padded_pack])
def test_entropy_and_values_equal_plain_ones(layout):
    model, head, samples = tiny.model(), heads.ValueHead(64, pools=True).to(tiny.DEVICE), tiny.random_trajectories(2)
    tiny.perturb(head, 1.0)
    policy_model = PolicyModel(model, head)
    choose_pass_across_ranks(policy_model, "policy", 64, ALONE)
    assert policy_model.fast_paths.packed
    pack = layout(samples, tiny.DEVICE)
    for t, (_, entropy, raw, values, *_) in zip(samples, policy_model(pack, 0.7).split(samples), strict=True):
        output = model(tiny.ids([t.prompt_ids + t.response_ids]), output_hidden_states=True)
        before_action = slice(len(t.prompt_ids) - 1, -1)
        expected = torch.distributions.Categorical(logits=output.logits[0, before_action] / 0.7).entropy()
        torch.testing.assert_close(entropy, expected.cpu())
        torch.testing.assert_close(raw.cpu(), tiny.plain_logprobs(model, t))
        states = output.hidden_states[-1][0, before_action]
        means = torch.stack([states[: count + 1].mean(0) for count in range(len(states))])
        expected = states @ head.weight[0] / 8 + means @ head.pooled_weight[0] + head.bias
        torch.testing.assert_close(values, expected.cpu(), rtol=1e-4, atol=1e-4)


@given(st.integers(), st.lists(st.integers(1, 5), min_size=1, max_size=5), st.integers(1, 80), st.booleans())
def test_packs_hold_every_sample_once_within_the_budget(seed, group_sizes, budget, shared):
    samples = tiny.random_trajectories(seed, group_sizes, gaps=True)
    batches = split_into_micro_batches(samples, budget, shared)
    assert [sample for batch in batches for sample in batch] == samples
    for batch in batches:
        pack = (shared_pack if shared else padded_pack)(batch, CPU)
        assert pack.input_ids.numel() <= budget or len(batch) == 1
        expected = [
            (t.response_ids[i], (t.prompt_ids + t.response_ids)[len(t.prompt_ids) + i - 1], len(t.prompt_ids) + i - 1)
            for t in batch
            for i in range(len(t.response_ids))
            if t.action_mask[i]
        ]
        columns = pack.targets, pack.input_ids.flatten()[pack.sources], pack.position_ids.flatten()[pack.sources]
        assert list(zip(*(column.tolist() for column in columns), strict=True)) == expected


@given(st.integers(), st.integers(20, 80))
def test_a_group_within_the_budget_is_not_cut(seed, budget):
    samples = tiny.random_trajectories(seed, [3] * 4)
    homes = [
        number
        for number, batch in enumerate(split_into_micro_batches(samples, budget, shares_prompts=True))
        for _ in batch
    ]
    for start in range(0, 12, 3):
        fits = shared_pack(samples[start : start + 3], CPU).input_ids.numel() <= budget
        assert (homes[start] == homes[start + 2]) == fits


@pytest.mark.parametrize("key_bias", [0, 300], ids=["usual", "huge scores, as in Qwen2's first layer"])
def test_attention_in_bfloat16_is_as_exact_as_its_inputs(key_bias):
    torch.manual_seed(0)
    segments = Segments(Segment(200, None), Segment(150, 0), Segment(1, 0), Segment(30, None))
    query, key, value, direction = (2 * torch.randn(1, heads, 381, 32) for heads in (6, 2, 2, 6))
    given = [tensor.bfloat16() for tensor in (query, key + key_bias, value)]
    results = []
    for dtype, window in ((torch.bfloat16, None), (torch.float32, 349)):  # a window takes the plain, masked path
        inputs = [tensor.to(dtype).detach().requires_grad_() for tensor in given]
        output = attention.segment_attention(None, *inputs, None, segments, sliding_window=window)[0]
        results.append([output, *torch.autograd.grad(output, inputs[1:], direction.transpose(1, 2).to(dtype))])
    for ours, exact in zip(*results, strict=True):
        assert (ours - exact).norm() < 0.02 * exact.norm()


def masked_attention(query, key, value, segments, scale):
    """With one mask for the whole row: a token sees its segment up to itself, and all of that segment's prefix."""
    segment_of = torch.repeat_interleave(torch.tensor([segment.length for segment in segments]))
    prefix_of = torch.tensor([-1 if segment.prefix is None else segment.prefix for segment in segments])[segment_of]
    mask = (segment_of[:, None] == segment_of).tril() | (prefix_of[:, None] == segment_of)
    return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True).transpose(1, 2)


def test_the_bfloat16_kernel_is_exact_when_given_float32(monkeypatch):
    """bfloat16's own rounding would hide a small fault at the edge of a block."""
    monkeypatch.setattr(attention_cpu, "BLOCK_TOKENS", 4)
    torch.manual_seed(0)
    pack = shared_pack(tiny.random_trajectories(1), CPU)
    inputs = [torch.randn(1, heads, pack.input_ids.numel(), 8, requires_grad=True) for heads in (4, 2, 2)]
    ours = attention_cpu.BlockAttention.apply(*inputs, pack.segments, 0.3)
    plain = masked_attention(*inputs, pack.segments, 0.3)
    direction = torch.randn_like(plain)
    results = [[output, *torch.autograd.grad(output, inputs, direction)] for output in (ours, plain)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=5e-5)


def test_a_groups_prompt_is_run_once():
    samples = tiny.random_trajectories(0, [8])
    fed = sum(len(sample.response_ids) - 1 for sample in samples)
    assert shared_pack(samples, CPU).input_ids.numel() == len(samples[0].prompt_ids) + fed


@pytest.mark.parametrize("window", [None, 4])
def test_the_gpu_kernel_is_given_the_right_keys(monkeypatch, window):
    """With its documented meaning in place of the kernel, which runs only on a GPU."""

    def documented(q, k, v, q_ends, k_ends, max_q, max_k, scale, window_size, enable_gqa):
        outputs = []
        for (a, b), (c, d) in zip(pairwise(q_ends.tolist()), pairwise(k_ends.tolist()), strict=True):
            assert b - a <= max_q and d - c <= max_k
            behind = torch.arange(d - c)[-(b - a) :, None] - torch.arange(d - c)
            mask = (behind >= -window_size[1]) & ((behind <= window_size[0]) | (window_size[0] < 0))
            parts = (t.transpose(0, 1) for t in (q[a:b], k[c:d], v[c:d]))
            outputs.append(
                scaled_dot_product_attention(*parts, mask, scale=scale, enable_gqa=enable_gqa).transpose(0, 1)
            )
        return torch.cat(outputs)

    monkeypatch.setattr(attention_gpu, "varlen_attn", documented)
    pack = shared_pack(tiny.random_trajectories(4), CPU)
    tensors = [torch.randn(1, heads, pack.input_ids.numel(), 8) for heads in (4, 2, 2)]
    expected = attention.segment_attention(None, *tensors, None, pack.segments, scaling=0.3, sliding_window=window)[0]
    torch.testing.assert_close(attention_gpu.flash_attention(*tensors, pack.segments, 0.3, window), expected)


LEAKY = {
    "jamba": ({"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}, "cannot be run by segment"),
    "llama4_text": ({"attention_chunk_size": 8, "num_local_experts": 2}, "attention_chunk_size"),
}


@pytest.mark.parametrize("name", LEAKY)
def test_a_model_that_packing_would_change_is_found_in_bfloat16(name, capsys):
    options, cause = LEAKY[name]
    policy_model = PolicyModel(tiny.model(name, initializer_range=0.002, **options).bfloat16())
    choose_pass_across_ranks(policy_model, "policy", 64, ALONE)
    assert not policy_model.fast_paths.packed and cause in capsys.readouterr().out


@pytest.mark.parametrize("name", [*MODELS, "experts"])
def test_a_model_that_packs_exactly_passes_in_bfloat16(name):
    kind, options = MODELS.get(name, ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2}))
    policy_model = PolicyModel(tiny.model(kind, **options).bfloat16())
    choose_pass_across_ranks(policy_model, "policy", 64, ALONE)
    assert policy_model.fast_paths.packed
