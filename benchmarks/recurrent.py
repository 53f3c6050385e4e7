"""The packed pass of a model with linear attention, beside the padded pass, on groups of speed.py's `long` workload.

    python benchmarks/recurrent.py [--groups 1] [--lengths 768,64] [--layers 24]

The model has the shape of Qwen3.5-0.8B's text part and random weights, so no network is needed. Both passes use the
chunked head.
"""

import argparse
import random
from functools import partial

from parts import DEVICE, DTYPE, ON_GPU, seconds, tokens  # first, since it sets the process up before torch loads

# isort: split
import torch
import transformers

from rlhf.distributed.ranks import ALONE
from rlhf.learner.packing import split_into_micro_batches
from rlhf.learner.policy_model import PolicyModel
from rlhf.learner.trial import choose_pass_across_ranks
from rlhf.types import Trajectory

SAMPLES, BUDGET = 8, 16384 if ON_GPU else 1536
SHAPE = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2}
SHAPE |= {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16, "tie_word_embeddings": True}


def one_pass(policy_model: PolicyModel, samples: list[Trajectory]) -> None:
    policy_model.zero_grad()
    for batch in split_into_micro_batches(samples, BUDGET, policy_model.fast_paths.packed):
        policy_model(policy_model.pack(batch, DEVICE), 1.0).logprobs.sum().backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--groups", type=int, default=1)
    parser.add_argument("--lengths", default="768,64", help="of a prompt and of a response")
    parser.add_argument("--layers", type=int, default=24, help="every fourth has full attention")
    arguments = parser.parse_args()
    prompt_tokens, response_tokens = map(int, arguments.lengths.split(","))
    random.seed(0)
    torch.manual_seed(0)
    config = transformers.Qwen3_5TextConfig(**SHAPE, num_hidden_layers=arguments.layers)
    with DEVICE:
        policy_model = PolicyModel(transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval())
    attention = config._attn_implementation
    choose_pass_across_ranks(policy_model, "policy", 64, ALONE)
    assert policy_model.fast_paths.packed and policy_model.fast_paths.chunked_head
    prompts = [tokens(prompt_tokens) for _ in range(arguments.groups)]
    samples = [
        Trajectory(prompt, tokens(response_tokens), [True] * response_tokens, [], "length")
        for prompt in prompts
        for _ in range(SAMPLES)
    ]

    one_pass(policy_model, [Trajectory(tokens(8), tokens(8), [True] * 8, [], "length")])  # to warm up
    times, gradients = {}, {}
    for name in ("packed", "padded"):
        if name == "padded":
            policy_model.use(packed=False)
            policy_model.model.set_attn_implementation(attention)
        times[name] = seconds(partial(one_pass, policy_model, samples))
        gradients[name] = torch.cat(
            [each.grad.flatten().float() for each in policy_model.model.model.layers[0].parameters()]
        )
        print(f"  {name}: {times[name]:.1f} s", flush=True)
    difference = (gradients["packed"] - gradients["padded"]).norm() / gradients["padded"].norm()
    speed = times["padded"] / times["packed"]
    print(f"RESULT {DTYPE}: packed is {speed:.2f}x as fast. The first layer's gradients differ by {difference:.0e}.")


if __name__ == "__main__":
    main()
