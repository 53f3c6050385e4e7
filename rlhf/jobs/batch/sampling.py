"""Sampling responses for a chunk's prompts."""

from collections.abc import Mapping

from rlhf.config.schema import Config
from rlhf.console import warn
from rlhf.engines.requests import sampling_of
from rlhf.engines.text import sample_of
from rlhf.errors import UserError
from rlhf.jobs.batch.served import ServedModel
from rlhf.seeds import derive_seed
from rlhf.types import Group, Prompt, Request, Tokenizer


def check_sampling(config: Config) -> None:
    if config.rollout.temperature == 0 and config.rollout.samples > 1:
        raise UserError("rollout.samples above 1 would repeat one answer at rollout.temperature 0.")


def warn_of_cut_off(cut_off: int, responses: int, config: Config) -> None:
    if cut_off:
        limit = f"rollout.max_tokens={config.rollout.max_tokens}"
        warn(f"{cut_off} of {responses} responses were cut off at {limit}, and have 'length' under 'finish'.")


def sample_groups(
    model: ServedModel, tokenizer: Tokenizer, prompts: Mapping[int, Prompt], config: Config
) -> dict[int, Group]:
    """By the rows' numbers."""
    sampling, count = sampling_of(config.rollout, model.eos_ids), config.rollout.samples
    keys = [(row, n) for row in prompts for n in range(count)]
    requests = [Request(prompts[row].ids, sampling, derive_seed(config.seed, row, n)) for row, n in keys]
    groups = {row: Group(prompt, []) for row, prompt in prompts.items()}
    for (row, n), trajectory in zip(keys, model.generate(requests), strict=True):
        groups[row].samples.append(sample_of(tokenizer, trajectory, row * count + n, sampling.stop))
    return groups
