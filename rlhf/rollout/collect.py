"""Sampling a group of responses for each prompt."""

from collections.abc import Sequence

from rlhf.dist import groups
from rlhf.hybrid.switch import Switch
from rlhf.infer.engine import response_text
from rlhf.seeds import derive_seed
from rlhf.types import Group, Prompt, Request, Sample, Sampling


def collect(
    switch: Switch,
    prompts: Sequence[Prompt],
    samples: int,
    sampling: Sampling,
    seed: int,
    logprobs: bool,
) -> list[Group]:
    """This rank's share of the groups. Seeds follow a prompt's slot, so the samples are the same on any ranks."""
    slots = range(groups.rank(), len(prompts), groups.world_size())
    requests = [
        Request(prompts[slot].ids, sampling, derive_seed(seed, slot, number), logprobs)
        for slot in slots
        for number in range(samples)
    ]
    trajectories = iter(switch.generate(requests))
    collected = []
    for slot in slots:
        members = [Sample(next(trajectories), slot * samples + number) for number in range(samples)]
        for sample in members:
            sample.text = response_text(switch.tokenizer, sample.trajectory, sampling.stop)
        collected.append(Group(prompts[slot], members))
    return collected
