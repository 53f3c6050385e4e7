"""The attention kernels of a GPU. Without one, torch's own references and meta tensors take the kernels' place."""

from functools import partial

import families
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from shortcuts import wide
from torch.nn.attention import flex_attention as flex

from rlhf.learner import attention, attention_gpu, heads, layers
from rlhf.learner.packing import Segment, Segments, path_to, spans_of
from rlhf.learner.policy_model import PolicyModel
from rlhf.models.float32_head import use_float32_head
from rlhf.models.load import policy_class

CPU, META = torch.device("cpu"), torch.device("meta")
BLOCK = attention_gpu.BLOCK_TOKENS


@pytest.fixture
def flex_on_any_device(monkeypatch):
    """Off a GPU, torch has no kernel for the backward pass. Traced but not compiled, it runs its own reference."""
    if not tiny.ON_GPU:
        monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    yield
    attention_gpu._compiled_flex_attention.cache_clear()  # noqa: SLF001


@st.composite
def forests(draw):
    """Trees in depth-first order, each root perhaps with an image."""
    segments, path = [], []
    for index in range(draw(st.integers(1, 7))):
        path = path[: draw(st.integers(0, len(path)))]
        segments.append(Segment(draw(st.sampled_from([1, 7, 100, BLOCK, 300])), path[-1] if path else None))
        path.append(index)
    forest = Segments(*segments)
    roots = [span for span, each in zip(spans_of(forest), segments, strict=True) if each.prefix is None]
    forest.image_spans = [slice(span.start + 2, span.stop - 2) for span in roots if span.stop - span.start > 4]
    return forest


def visible(segments, window, is_two_way):
    """The mask of the whole row, written out from each token's own sequence."""
    spans = spans_of(segments)
    mask = torch.zeros(spans[-1].stop, spans[-1].stop, dtype=torch.bool)
    for index, span in enumerate(spans):
        sequence = [place for seen in path_to(segments, index) for place in range(spans[seen].start, spans[seen].stop)]
        for position, place in list(enumerate(sequence))[span.start - span.stop :]:
            mask[place, sequence[max(position + 1 - window, 0) if window else 0 : position + 1]] = True
    for image in segments.image_spans if is_two_way else ():
        mask[image, image] |= torch.ones_like(mask[image, image]).triu()
    return mask


@given(forests(), st.sampled_from([None, 5, BLOCK, 200]), st.booleans())
@settings(max_examples=40)
def test_the_block_mask_has_the_rows_mask_and_skips_only_empty_blocks(segments, window, is_two_way):
    mask, expected = attention_gpu.block_mask(segments, window, is_two_way, CPU), visible(segments, window, is_two_way)
    by_rule = flex.create_mask(mask.mask_mod, 1, 1, *mask.seq_lengths, CPU)[0, 0]
    assert torch.equal(by_rule, torch.block_diag(expected, torch.eye(len(by_rule) - len(expected), dtype=torch.bool)))

    def listed(counts, columns):
        return {(row, int(column)) for row, count in enumerate(counts[0, 0]) for column in columns[0, 0, row, :count]}

    partly, wholly = listed(mask.kv_num_blocks, mask.kv_indices), listed(mask.full_kv_num_blocks, mask.full_kv_indices)
    seen = by_rule.view(-1, BLOCK, len(by_rule) // BLOCK, BLOCK).sum((1, 3))
    assert wholly == set(map(tuple, (seen == BLOCK**2).nonzero().tolist())) and not partly & wholly
    needed = set(map(tuple, seen.nonzero().tolist()))
    assert needed == partly | wholly if window is None else needed <= partly | wholly


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt_oss", "gemma2", wide("deepseek_v3")])
def test_flex_attention_gives_the_models_own_gradient(flex_on_any_device, monkeypatch, name):
    """Sinks, a soft cap, and values narrower than their keys. The first two have windows."""
    model, plain = (families.model(name).to(tiny.DEVICE) for _ in range(2))
    model.set_attn_implementation(attention.NAME)
    plain.set_attn_implementation("eager")
    calls = []

    def flexible(*args):
        calls.append(args)
        return attention_gpu.flexible_attention(*args[:-1], is_two_way=False)

    monkeypatch.setattr(attention, "flexible_attention" if tiny.ON_GPU else "_one_by_one", flexible)
    policy_model = PolicyModel(model)
    policy_model.use(packed=True)
    for seed, group_sizes in enumerate([(3, 1, 4), (8,) * 7]):  # under one block, and over two
        samples = tiny.random_trajectories(seed, group_sizes)
        expected = torch.cat([tiny.plain_logprobs(plain, sample) for sample in samples])
        with layers.any_length_compiles_once():
            logprobs = policy_model(policy_model.pack(samples, tiny.DEVICE), 1.0).logprobs.cpu()
            ((logprobs + expected) @ torch.randn(len(expected))).backward()
        torch.testing.assert_close(logprobs, expected, rtol=0, atol=2e-3 if tiny.ON_GPU else 1e-4)
    assert len(calls) == 4 and calls[-1][0].shape[2] > 2 * BLOCK
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 5e-3 * theirs.grad.norm() + 1e-4


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe", "gpt_oss", *map(wide, ["gemma4", "granitemoehybrid"])])
def test_the_pass_of_a_gpu_runs_on_meta_tensors(flex_on_any_device, monkeypatch, name):
    """torch checks each operator's shapes and dtypes. A meta tensor has no values, so nothing may wait for one."""
    if tiny.ON_GPU:
        pytest.skip("the pass itself runs here")
    for sizes in (heads.CHUNK_LOGITS, heads.BLOCK_LOGITS):
        monkeypatch.setitem(sizes, "meta", 7 * families.VOCABULARY)
    monkeypatch.setattr(attention, "_one_by_one", None)
    config = families.config_of(name)
    with META:
        model = policy_class(config).from_config(config, dtype=torch.bfloat16)
    model.set_attn_implementation({"text_config": attention.NAME} if families.FAMILIES[name].tower else attention.NAME)
    use_float32_head(model)
    policy_model, samples = PolicyModel(model), tiny.random_trajectories(1)
    policy_model.use(packed=True, chunked_head=True)
    policy_model.gradient_checkpointing = True
    with layers.any_length_compiles_once():
        logprobs = policy_model(policy_model.pack(samples, META), 0.7).logprobs
        logprobs.sum().backward()
    assert logprobs.shape == (sum(sample.action_count for sample in samples),)
    trained = [p for layer in layers.decoder_layers(model) for p in layer.parameters()]
    assert all(p.grad.dtype == p.dtype for p in (*trained, model.get_output_embeddings().weight))
