"""Turning torch.compile on for a network, if it works on this machine and gives what the plain pass gives."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from rlhf.console import say
from rlhf.dist import groups
from rlhf.dist.deepspeed_compat import gathered
from rlhf.dist.ranks import Ranks
from rlhf.errors import one_line
from rlhf.learner import layers
from rlhf.learner.network import Network
from rlhf.learner.trial import trial_trajectories
from rlhf.models.experts import has_experts
from rlhf.models.layers import base_model, decoder_layers
from rlhf.models.vision import processor_of

_MAX_RELATIVE_ERROR = {torch.float32: 1e-3, torch.bfloat16: 0.2}  # fused bfloat16 kernels round at other places


def compile_pass_across_ranks(
    network: Network, role: str, max_length: int, temperature: float, is_sharded: bool, ranks: Ranks
) -> None:
    """Compiles at once, on trial inputs, so that a missing compiler shows before the first step."""
    # ZeRO-3 swaps weights from hooks inside a layer. Experts, recurrences, images and padded rows have shapes that
    # would not settle.
    is_irregular = has_experts(network.model) or network.is_recurrent or processor_of(network.model) is not None
    with_layers = network.shares_prompts and not is_sharded and not is_irregular
    if not with_layers and not network.chunks_logits:
        return
    say(f"Compiling the {role}'s {'pass' if with_layers else 'head'}, which is slow the first time (train.compile).")
    trial = partial(_whole_pass, network, max_length) if with_layers else partial(_head_alone, network)
    with gathered(network.head.parameters() if network.head else ()):
        fault = _compare(network, partial(trial, temperature), with_layers)
    if fault := ranks.all_reduce_first(fault):
        network.compiles_head = network.compiles_layers = False
        say(f"The {role}'s pass runs uncompiled, since {fault}")


def _compare(network: Network, trial: Callable[[], list[Tensor]], with_layers: bool) -> str | None:
    """Runs `trial` plain and then compiled, and leaves compiling on. Returns why it must be turned off, if it must."""
    expected = trial()
    network.compiles_head, network.compiles_layers = True, with_layers
    try:
        with layers.any_length_compiles_once():
            actual = trial()
    except Exception as error:  # torch.compile fails in many ways, most often for lack of a C++ compiler
        return f"torch.compile failed: {one_line(error):.300}"
    for compiled, plain in zip(actual, expected, strict=True):
        difference = (compiled.float() - plain.float()).norm() / plain.float().norm().clamp(min=1e-20)
        if not difference <= _MAX_RELATIVE_ERROR[base_model(network.model).dtype]:  # NaN fails too
            return f"the compiled outputs or gradients differ from the plain pass's by {difference:.1e} of their size."
    return None


def _whole_pass(network: Network, max_length: int, temperature: float) -> list[Tensor]:
    """The outputs, and the first trained layer's gradient, which has come through all later layers. Sets no `.grad`."""
    trajectories = trial_trajectories(base_model(network.model).config, max_length)
    with network.values_showing_hidden_states():
        outputs = network(network.pack(trajectories, groups.device()), temperature)
    result = outputs.logprobs if network.has_logits else outputs.values
    for layer in decoder_layers(network.model):
        trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
        if trained:
            gradients = torch.autograd.grad(result.sum(), trained, materialize_grads=True)
            return [result, torch.cat([gradient.flatten() for gradient in gradients])]
    return [result]


def _head_alone(network: Network, temperature: float) -> list[Tensor]:
    assert network.head is not None
    head, generator = network.head, torch.Generator().manual_seed(0)
    hidden = torch.randn(9, head.weight.shape[1], generator=generator).to(head.weight).requires_grad_()
    targets = torch.arange(9, device=hidden.device)
    logprobs = head.forward(hidden, targets, temperature, network.compiles_head)[0]  # `forward` skips ZeRO-3's hooks
    return [logprobs, *torch.autograd.grad(logprobs.sum(), hidden)]
