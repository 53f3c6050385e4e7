"""learner/test_parallel_passes.py runs this under torchrun: each layout's pass beside the plain model's."""

import copy
import json
import sys
from dataclasses import replace
from pathlib import Path

import families
import numpy
import tiny
import torch

from rlhf import OptimizerSettings
from rlhf.distributed import groups
from rlhf.distributed.deepspeed_compat import gathered
from rlhf.distributed.mesh import Mesh
from rlhf.learner.learner import Learner
from rlhf.learner.policy_model import PolicyModel
from rlhf.learner.runner import LearnerSettings
from rlhf.models.experts import stacked_experts
from rlhf.types import MemoryPlan

ranks = groups.initialize()


def learner_of(model, stage, tokens=24, compiles=False, **plan):
    memory = MemoryPlan(stage, tokens, **plan)
    settings = LearnerSettings(Mesh.of(ranks, memory), memory, torch.float32, 64, 1.0, compiles, "adamw")
    return Learner(PolicyModel(copy.deepcopy(model)), None, "policy", settings)


def model_of(name):
    return families.model(name).to(tiny.DEVICE) if name in families.FAMILIES and name != "llama" else tiny.model(name)


def errors(name, sizes, **plan):
    """The largest error of a log-probability, and the relative error of the gradient and of its norm."""
    model = model_of(name)
    if name == "gemma2":  # transformers' default attention leaves its soft cap out
        model.set_attn_implementation("eager")
    trajectories = tiny.random_trajectories(0, sizes, gaps=True)
    if len(trajectories) > 2:  # a tree, whose second branch shares a part of the first one's response
        first = replace(trajectories[0], tree=1)
        trajectories[:1] = (
            first,
            replace(first, response_ids=[*first.response_ids[:-1], 9, 8], action_mask=[*first.action_mask, True]),
        )
    own = [
        trajectories[index]
        for index in numpy.array_split(numpy.arange(len(trajectories)), ranks.size)[::-1][ranks.rank]
    ]

    learner = learner_of(model, **plan)
    before = [outputs.logprobs for outputs in learner.forward(own)]
    learner.forward_backward(own, lambda _, outputs: outputs.logprobs.sin().sum())
    # With these settings, Adam's update is minus the gradient.
    norm = learner.optim_step(OptimizerSettings(lr=1e9, betas=(0.0, 0.0), eps=1e9, max_grad_norm=0))

    row_by_row = [tiny.plain_logprobs(model, trajectory) for trajectory in trajectories]
    torch.cat(row_by_row).sin().sum().backward()
    gaps = [(ours - tiny.plain_logprobs(model, one)).abs().max().item() for ours, one in zip(before, own, strict=True)]
    with gathered(learner.model.parameters()):
        after = dict(learner.model.named_parameters())
        pairs = [(p.data - after[key].data, 0 * p if p.grad is None else p.grad) for key, p in model.named_parameters()]
    actual, expected = (torch.cat([tensor.flatten() for tensor in side]) for side in zip(*pairs, strict=True))
    return {
        "logprobs": ranks.all_reduce_max(max(gaps, default=0.0)),
        "gradient": ranks.all_reduce_max(((actual - expected).norm() / expected.norm()).item()),
        "norm": abs(norm / expected.norm().item() - 1),
    }


def memory(name, **plan):
    """The bytes that a rank keeps for the backward pass of one long sample, and of the experts that it runs."""
    model = families.model(name, num_attention_heads=4, num_key_value_heads=4, head_dim=16).to(tiny.DEVICE)
    learner, kept, experts = learner_of(model, tokens=4096, **plan), {}, [0]

    def keep(tensor):
        base = tensor if tensor._base is None else tensor._base  # noqa: SLF001
        if not isinstance(base, torch.nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def note_experts(module, *_):
        experts.append(sum(weight.nbytes for weight in module.parameters()))

    for module in stacked_experts(learner.model):
        module.register_forward_hook(note_experts, prepend=True)
    sample = tiny.Trajectory([5] * 8, list(range(250)) * 2, [True] * 500, [], "length")
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        learner.forward_backward([sample] * (ranks.rank == 0), lambda _, outputs: outputs.logprobs.sum())
    learner.optim_step(OptimizerSettings(lr=0))
    return {"activations": ranks.all_reduce_max(sum(kept.values())), "experts": ranks.all_reduce_max(max(experts))}


results = []
for case in json.loads(sys.argv[1]):
    print("case", case, flush=True)
    results.append(errors(**case) if "sizes" in case else memory(**case))
if ranks.rank == 0:
    Path(sys.argv[2]).write_text(json.dumps(results))
torch.distributed.destroy_process_group()
