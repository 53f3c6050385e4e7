"""Trajectories that share prefixes, laid out as trees, against the model's own pass over each by itself."""

import copy
import random
from dataclasses import replace

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf.distributed.ranks import ALONE
from rlhf.learner import attention, attention_gpu
from rlhf.learner.packing import path_to, shared_pack, spans_of, split_into_micro_batches
from rlhf.learner.policy_model import PolicyModel
from rlhf.learner.trial import choose_pass_across_ranks
from rlhf.types import Trajectory

CPU = torch.device("cpu")


def forest(seed, trees=2, size=7):
    """Each trajectory leaves an earlier one of its tree at any place, perhaps inside its prompt or at its very end."""
    generator, trajectories = random.Random(seed), []
    for tree in range(trees):
        texts = [[]]
        for _ in range(size):
            earlier = generator.choice(texts)
            ids = earlier[: generator.randint(0, len(earlier))]
            texts.append(ids := ids + generator.choices(range(2, 6), k=generator.randint(max(2 - len(ids), 0), 9)))
            cut = generator.randrange(1, len(ids))
            mask = [True] + [generator.random() < 0.7 for _ in ids[cut + 1 :]]
            trajectories.append(Trajectory(ids[:cut], ids[cut:], mask, [], "length", tree=tree))
    return trajectories


@given(st.integers(), st.integers(1, 60))
def test_each_prefix_is_in_the_pack_once_and_each_action_sees_its_own_past(seed, budget):
    trajectories = forest(seed)
    batches = split_into_micro_batches(trajectories, budget, shares_prompts=True)
    assert [each for batch in batches for each in batch] == trajectories
    for batch in batches:
        pack = shared_pack(batch, CPU)
        ids, spans, pasts = pack.input_ids[0].tolist(), spans_of(pack.segments), []
        for index, span in enumerate(spans):
            before = [token for seen in path_to(pack.segments, index)[:-1] for token in ids[spans[seen]]]
            pasts += [before + ids[span.start : place + 1] for place in range(span.start, span.stop)]
        texts = [(each.tree, each.prompt_ids + each.response_ids) for each in batch]
        assert len(ids) == len({(tree, *text[:end]) for tree, text in texts for end in range(1, len(text))})
        assert len(ids) <= budget or len(batch) == 1
        assert pack.position_ids[0].tolist() == [len(past) - 1 for past in pasts]
        assert [pasts[source] for source in pack.sources] == [
            each.prompt_ids + each.response_ids[:place]
            for each in batch
            for place, is_action in enumerate(each.action_mask)
            if is_action
        ]


@given(st.integers(), st.integers(1, 60), st.booleans())
def test_trajectories_that_must_stay_together_do(seed, budget, shares_prompts):
    trajectories = [replace(each, joins_previous=number % 7 not in (0, 3)) for number, each in enumerate(forest(seed))]
    assert not any(batch[0].joins_previous for batch in split_into_micro_batches(trajectories, budget, shares_prompts))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options", "dtype", "tolerance"),
    [
        ("llama", {}, torch.float32, 1e-4),
        ("llama", {}, torch.bfloat16, 0.04),
        ("mistral", {"sliding_window": 5}, torch.float32, 1e-4),
        ("mistral", {"sliding_window": 5}, torch.bfloat16, 0.04),
    ],
)
def test_gradients_equal_plain_ones(name, options, dtype, tolerance):
    model, trajectories = tiny.model(name, **options).to(dtype), forest(3, size=12)
    plain, policy_model = copy.deepcopy(model).float(), PolicyModel(model)
    choose_pass_across_ranks(policy_model, "policy", 64, ALONE)
    pack = shared_pack(trajectories, tiny.DEVICE)
    assert (
        policy_model.fast_paths.packed
        and max(len(path_to(pack.segments, n)) for n in range(len(spans_of(pack.segments)))) > 3
    )
    expected = torch.cat([tiny.plain_logprobs(plain, each) for each in trajectories])
    ((policy_model(pack, 1.0).logprobs.cpu() + expected) @ torch.randn(len(expected))).backward()
    ours, exact = (torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (model, plain))
    assert (ours - exact).norm() < tolerance * exact.norm()


def test_the_keys_for_the_gpus_kernel_are_each_segments_ancestors(monkeypatch):
    """A plain attention for each sequence stands in for the kernel, which needs a GPU."""

    def kernel(query, key, value, query_ends, key_ends, *_, **__):
        outputs = []
        for number in range(len(query_ends) - 1):
            q = query[query_ends[number] : query_ends[number + 1]].transpose(0, 1)
            k, v = (each[key_ends[number] : key_ends[number + 1]].transpose(0, 1) for each in (key, value))
            mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
            outputs.append(torch.nn.functional.scaled_dot_product_attention(q, k, v, mask).transpose(0, 1))
        return torch.cat(outputs)

    monkeypatch.setattr(attention_gpu, "varlen_attn", kernel)
    pack = shared_pack(forest(3, size=12), CPU)
    inputs = torch.randn(3, 1, 2, pack.input_ids.shape[1], 8)
    expected = attention.segment_attention(None, *inputs, None, pack.segments)[0]
    torch.testing.assert_close(attention_gpu.flash_attention(*inputs, pack.segments, None, None), expected)
