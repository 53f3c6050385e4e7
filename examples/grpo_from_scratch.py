"""GRPO from scratch, with no Trainer: sample, reward, work out advantages, update. Copy this file for a new method.

    python examples/grpo_from_scratch.py HuggingFaceTB/SmolLM2-135M-Instruct
    torchrun --nproc-per-node 2 examples/grpo_from_scratch.py HuggingFaceTB/SmolLM2-135M-Instruct

The model learns to answer sums within 16 tokens. The last line printed is `reward FIRST LAST`.
docs/python.md describes the learner and the guard.
"""

import argparse
import random
import re
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf import Learner, OptimizerSettings, Trajectory, infer_guard

STEPS, PROMPTS, GROUP_SIZE, MAX_TOKENS = 20, 8, 4, 16
TEMPERATURE, CLIP = 1.0, 0.2


def make_problems(step: int) -> list[tuple[str, str]]:
    """Returns the step's questions with their answers, which are the same on every rank."""
    generator = random.Random(step)
    pairs = [(generator.randint(10, 99), generator.randint(10, 99)) for _ in range(PROMPTS)]
    return [(f"What is {a} + {b}?", str(a + b)) for a, b in pairs]


def reward_of(response: str, answer: str) -> float:
    """Gives 1 if the last number is the answer. Two digits earn 0.1, so that even a model that knows nothing learns."""
    is_right = re.findall(r"\d+", response)[-1:] == [answer]
    return is_right + 0.05 * min(sum(map(str.isdigit, response)), 2)


def group_advantages(rewards: list[float]) -> list[float]:
    """Compares each reward with the others of its prompt, whose samples lie side by side."""
    groups = torch.tensor(rewards, dtype=torch.float64).view(-1, GROUP_SIZE)
    centered = groups - groups.mean(dim=1, keepdim=True)
    return (centered / (groups.std(dim=1, keepdim=True) + 1e-6)).flatten().tolist()


def clipped_loss(trajectories: list[Trajectory], advantages: list[float], token_count: float):
    """Returns the loss for the learner, which calls it on each micro-batch and adds up the results."""

    def loss(rows: slice, outputs) -> torch.Tensor:
        # `outputs.logprobs` has an entry for each sampled token of `trajectories[rows]`, one response after another.
        sampled_logprobs, token_advantages = [], []
        for trajectory, advantage in zip(trajectories[rows], advantages[rows], strict=True):
            sampled_logprobs += trajectory.logprobs
            token_advantages += [advantage] * len(trajectory.logprobs)
        advantage = outputs.logprobs.new_tensor(token_advantages)
        # With one update for each batch, the ratio is near 1. The clip matters once you make several.
        ratio = (outputs.logprobs - outputs.logprobs.new_tensor(sampled_logprobs)).exp()
        surrogate = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        return -surrogate.sum() / token_count

    return loss


def main(path: str, lr: float) -> None:
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    model = AutoModelForCausalLM.from_pretrained(path, dtype=dtype)
    learner = Learner.from_model(model, AutoTokenizer.from_pretrained(path), temperature=TEMPERATURE)
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()  # the learner started the group
    adam = OptimizerSettings(lr=lr)

    def sum_over_ranks(number: float) -> float:
        total = torch.tensor(float(number), device=model.device)
        torch.distributed.all_reduce(total)
        return total.item()

    mean_rewards = []
    for step in range(1, STEPS + 1):
        started = time.perf_counter()
        problems = [problem for problem in make_problems(step)[rank::ranks] for _ in range(GROUP_SIZE)]

        # 1. Sample. The guard sends the learner's weights to the engine, and checks that they have arrived.
        with infer_guard(learner) as predictor:
            prompts = [[{"role": "user", "content": question}] for question, _ in problems]
            samples = predictor.sample(
                prompts, max_tokens=MAX_TOKENS, temperature=TEMPERATURE, seed=step * ranks + rank
            )

        # 2. Reward.
        rewards = [reward_of(sample.text, answer) for sample, (_, answer) in zip(samples, problems, strict=True)]

        # 3. Work out the advantages.
        advantages = group_advantages(rewards)

        # 4. Update. The loss is a mean over the tokens of all ranks, so the gradient is the same on any number of them.
        token_count = sum_over_ranks(sum(len(sample.trajectory.logprobs) for sample in samples))
        kept = [index for index, advantage in enumerate(advantages) if advantage != 0]  # the others add no gradient
        trajectories, advantages = [samples[index].trajectory for index in kept], [advantages[index] for index in kept]
        learner.forward_backward(trajectories, clipped_loss(trajectories, advantages, token_count))
        grad_norm = learner.optim_step(adam)

        mean_rewards.append(sum_over_ranks(sum(rewards)) / (PROMPTS * GROUP_SIZE))
        if rank == 0:
            seconds = time.perf_counter() - started
            print(f"step {step}: reward {mean_rewards[-1]:.3f}, gradient norm {grad_norm:.2f}, {seconds:.2f} s")

    predictor.close()  # the engine lives on between guards
    torch.distributed.destroy_process_group()
    if rank == 0:
        print(f"reward {mean_rewards[0]:.3f} {mean_rewards[-1]:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder, or a name on the hub, of a model with a chat template")
    parser.add_argument("--lr", type=float, default=2e-5)
    arguments = parser.parse_args()
    main(arguments.model, arguments.lr)
