"""Turning torch.compile on for a model, if it works on this machine and gives what the plain pass gives."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from rlhf.distributed import groups
from rlhf.distributed.deepspeed_compat import gathered
from rlhf.distributed.ranks import Ranks
from rlhf.errors import one_line
from rlhf.learner import layers
from rlhf.learner.packing import Pack
from rlhf.learner.policy_model import PolicyModel
from rlhf.learner.trial import compared_outputs, trial_trajectories
from rlhf.models.experts import Routing
from rlhf.models.layers import base_model, decoder_layers
from rlhf.utils.console import log

_MAX_RELATIVE_ERROR = {torch.float32: 1e-3, torch.bfloat16: 0.2}  # fused bfloat16 kernels round at other places


@layers.any_length_compiles_once()
def compile_pass_across_ranks(
    policy_model: PolicyModel, role: str, max_length: int, temperature: float, ranks: Ranks
) -> None:
    """Compiles at once, on trial inputs, so that a missing compiler shows before the first step."""
    # Padded rows have shapes that would not settle.
    with_layers = policy_model.fast_paths.packed and bool(layers.compilable_layers(policy_model.model))
    if not with_layers and not policy_model.fast_paths.chunked_head:
        return
    log(f"Compiling the {role}'s {'pass' if with_layers else 'head'}, which is slow the first time (train.compile).")
    trial = (
        partial(_whole_pass, policy_model, _trial_pack(policy_model, max_length))
        if with_layers
        else partial(_head_alone, policy_model)
    )
    fault = _compare(policy_model, partial(trial, temperature), with_layers)
    if fault := ranks.all_reduce_first(fault):
        policy_model.use(compiled_head=False, compiled_layers=False)
        log(f"The {role}'s pass runs uncompiled, since {fault}")


def _compare(policy_model: PolicyModel, trial: Callable[[], list[Tensor]], with_layers: bool) -> str | None:
    """Runs `trial` plain and then compiled, and leaves compiling on. Returns why it must be turned off, if it must."""
    expected = trial()
    policy_model.use(compiled_head=True, compiled_layers=with_layers)
    try:
        actual = trial()
    except Exception as error:  # torch.compile fails in many ways, most often for lack of a C++ compiler
        return f"torch.compile failed: {one_line(error):.300}"
    for compiled, plain in zip(actual, expected, strict=True):
        difference = (compiled.float() - plain.float()).norm() / plain.float().norm().clamp(min=1e-20)
        if not difference <= _MAX_RELATIVE_ERROR[base_model(policy_model.model).dtype]:  # NaN fails too
            return f"the compiled outputs or gradients differ from the plain pass's by {difference:.1e} of their size."
    return None


@torch.no_grad()
def _trial_pack(policy_model: PolicyModel, max_length: int) -> Pack:
    """Makes the pack to compile on.

    Where the run replays experts, so does this pack, or the first step would compile again.
    """
    pack = policy_model.pack(trial_trajectories(base_model(policy_model.model).config, max_length), groups.device())
    if not policy_model.replay.experts:
        return pack
    routing = Routing()
    with routing.watching(policy_model.model, must_find_routers=False):
        policy_model(pack, 1.0)
    return replace(pack, experts=routing.chosen()) if routing.found_routers else pack


def _whole_pass(policy_model: PolicyModel, pack: Pack, temperature: float) -> list[Tensor]:
    """The outputs, and the first trained layer's gradient, which has come through all later layers. Sets no `.grad`."""
    result = compared_outputs(policy_model, policy_model, pack, temperature)
    for layer in decoder_layers(policy_model.model):
        trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
        if trained:
            gradients = torch.autograd.grad(result.sum(), trained, materialize_grads=True)
            return [result, torch.cat([gradient.flatten() for gradient in gradients])]
    return [result]


def _head_alone(policy_model: PolicyModel, temperature: float) -> list[Tensor]:
    assert policy_model.head is not None
    head, generator = policy_model.head, torch.Generator().manual_seed(0)
    with gathered(head.parameters()):
        hidden = torch.randn(9, head.weight.shape[1], generator=generator).to(head.weight).requires_grad_()
        targets = torch.arange(9, device=hidden.device)
        logprobs = head.forward(hidden, targets, temperature, policy_model.fast_paths.compiled_head)[
            0
        ]  # past ZeRO-3's hooks
        return [logprobs, *torch.autograd.grad(logprobs.sum(), hidden)]
