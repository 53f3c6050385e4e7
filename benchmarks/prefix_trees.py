"""The training pass over an agent's episodes as prefix trees, beside a pass that runs each call by itself.

    python benchmarks/prefix_trees.py [--turns 8] [--lengths 256,96,32,64] [--samples 4] [--shape 135M]

The chat template is taken to drop earlier reasoning, so each call forks. The lengths are those of the prompt, and of
each turn's reasoning, answer and observation. The model has random weights, so no network is needed.
"""

import argparse
import random
import statistics
from dataclasses import replace
from functools import partial

from parts import DEVICE, DTYPE, ON_GPU, seconds, tokens  # first, since it sets the process up before torch loads

# isort: split
import torch
from random_models import SHAPES, random_model

from rlhf.distributed.ranks import ALONE
from rlhf.learner.packing import shared_pack, split_into_micro_batches
from rlhf.learner.policy_model import PolicyModel
from rlhf.learner.trial import choose_pass_across_ranks
from rlhf.types import Trajectory

BUDGET = 32768 if ON_GPU else 4096  # the planner's largest micro-batch, which it chooses for groups of this size


def group_of_episodes(samples: int, turns: int, lengths: list[int]) -> list[Trajectory]:
    prompt_tokens, reasoning_tokens, answer_tokens, observation_tokens = lengths
    prompt, calls = tokens(prompt_tokens), []
    for _ in range(samples):
        history = prompt
        for _ in range(turns):
            answer = tokens(answer_tokens)
            reply = tokens(reasoning_tokens) + answer
            calls.append(Trajectory(history, reply, [True] * len(reply), [], "eos", tree=0))
            history = history + answer + tokens(observation_tokens)
    return calls


def one_pass(policy_model: PolicyModel, calls: list[Trajectory]) -> None:
    policy_model.zero_grad()
    for batch in split_into_micro_batches(calls, BUDGET, shares_prompts=True):
        policy_model(shared_pack(batch, DEVICE), 1.0).logprobs.sum().backward()


def tokens_run(calls: list[Trajectory]) -> int:
    batches = split_into_micro_batches(calls, BUDGET, shares_prompts=True)
    return sum(shared_pack(batch, DEVICE).input_ids.numel() for batch in batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--lengths", default="256,96,32,64")
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shape", default="1.5B" if ON_GPU else "135M", choices=list(SHAPES))
    arguments = parser.parse_args()
    random.seed(0)
    policy_model = PolicyModel(random_model(arguments.shape))
    choose_pass_across_ranks(policy_model, "policy", 64, ALONE)
    as_trees = group_of_episodes(arguments.samples, arguments.turns, list(map(int, arguments.lengths.split(","))))
    # The other side is packed too, with no padding. It only shares nothing.
    sides = {"trees": as_trees, "each call": [replace(call, tree=number) for number, call in enumerate(as_trees)]}

    one_pass(policy_model, as_trees[: arguments.turns])  # to warm up
    times, gradients = {name: [] for name in sides}, {}
    for _ in range(arguments.rounds):
        for name, calls in sides.items():
            times[name].append(seconds(partial(one_pass, policy_model, calls), rounds=1, warm_up=False))
            gradients[name] = torch.cat([each.grad.flatten().float() for each in policy_model.parameters()])
    medians = {name: statistics.median(own) for name, own in times.items()}
    for name, calls in sides.items():
        print(f"  {name}: {tokens_run(calls):,} tokens in {medians[name]:.2f} s")
    difference = (gradients["trees"] - gradients["each call"]).norm() / gradients["each call"].norm()
    speed = medians["each call"] / medians["trees"]
    print(
        f"RESULT {arguments.shape}, {DTYPE}: trees are {speed:.2f}x as fast. The gradients differ by {difference:.0e}."
    )


if __name__ == "__main__":
    main()
