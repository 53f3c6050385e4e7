"""With train.offload_activations, a pass holds little on the device, and gives the same gradient."""

import weakref

import pytest
import running_out
import tiny
import torch
from processes import ranks, run
from shortcuts import wide

from rlhf import Learner, UserError
from rlhf.learner import long_context
from rlhf.models.layers import decoder_layers


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(long_context, "CHUNK_TOKENS", 16)


def gradient_of(model, **options):
    learner = Learner.from_model(model, tiny.tokenizer(), **options)
    learner.forward_backward(tiny.random_trajectories(0), lambda rows, outputs: -outputs.logprobs.mean())
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("name", ["llama", "gpt2", "lora"])
@pytest.mark.parametrize("compiles", [False, wide(True)])
def test_the_gradient_is_the_same(name, compiles, capsys):
    def model():
        return running_out.new_model(lora=True) if name == "lora" else tiny.model(name)

    actual = gradient_of(model(), offload_activations=True, compile=compiles)
    torch.testing.assert_close(actual, gradient_of(model()), rtol=1e-3, atol=2e-6)
    assert "uncompiled" not in capsys.readouterr().out


@pytest.mark.parametrize("offloads", [False, True])
def test_no_layer_s_input_stays_and_no_feed_forward_layer_is_whole(offloads, monkeypatch):
    model, inputs, widths, alive = tiny.model(num_hidden_layers=4), [], [], []
    options = {"gradient_checkpointing": True, "offload_activations": offloads}
    learner = Learner.from_model(model, tiny.tokenizer(), **options)
    if not tiny.ON_GPU:  # where the host is the device, torch would not copy
        monkeypatch.setattr(torch.Tensor, "cpu", torch.Tensor.clone)
    for layer in decoder_layers(model):
        layer.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
        layer.mlp.up_proj.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[-2]))

    def loss(rows, outputs):
        alive.extend(reference() is not None for reference in inputs)
        return outputs.logprobs.sum()

    learner.forward_backward(tiny.random_trajectories(0), loss)
    assert alive == [not offloads] * 4 and (max(widths) == 16) == offloads


@pytest.mark.wide
@pytest.mark.ranks(2)
def test_ranks_with_other_numbers_of_chunks_do_not_hang_under_zero_3(tmp_path):
    script = tmp_path / "chunks.py"
    script.write_text(
        "import running_out, rlhf.learner.long_context as long_context\n"
        "long_context.CHUNK_TOKENS = 7\n"
        "running_out.check('loss', {'zero_stage': 3, 'offload_activations': True})\n"
        "print('All agree.')"
    )
    assert run(*ranks(2), script).count("All agree.") == 2


def test_the_key_reaches_the_pass(make_trainer):
    usual, offloading = make_trainer(), make_trainer("train.offload_activations=true")
    assert offloading.run.models.policy.policy_model.offload_activations
    assert offloading.fit()["policy/grad_norm"] == pytest.approx(usual.fit()["policy/grad_norm"], rel=1e-4)
    with pytest.raises(UserError, match=r"Remove train.gradient_checkpointing=false"):
        make_trainer("train.offload_activations=true", "train.gradient_checkpointing=false")
