"""Sampling responses for a chunk's prompts."""

from collections.abc import Mapping

from rlhf.config.schema import Config
from rlhf.distributed.stop import StopRequest
from rlhf.distributed.threads import one_thread_on_gpu
from rlhf.envs.episodes import NEARLY_ALL, Episodes
from rlhf.errors import UserError
from rlhf.inference.requests import sampling_of
from rlhf.inference.text import sample_of
from rlhf.jobs.batch.served import ServedModel
from rlhf.rollout.in_flight import sample_groups_across_replica
from rlhf.rollout.sampling import RolloutSettings
from rlhf.tracking.warnings import NO_CALLS
from rlhf.types import Group, Prompt, Request, Tokenizer
from rlhf.utils.console import warn
from rlhf.utils.seeds import derive_seed

_FEWEST_TO_JUDGE = 8  # episodes. A job's last chunk may have fewer.


def check_sampling(config: Config) -> None:
    if config.rollout.temperature == 0 and config.rollout.samples > 1:
        raise UserError("rollout.samples above 1 would repeat one answer at rollout.temperature 0.")


def warn_of_cut_off(cut_off: int, responses: int, config: Config) -> None:
    if cut_off:
        limit = f"rollout.max_tokens={config.rollout.max_tokens}"
        if config.env.has_episodes:
            limit += ", or at a limit on one turn or on the turns"
        warn(f"{cut_off} of {responses} responses were cut off at {limit}, and have 'length' under 'finish'.")


def sample_groups(
    model: ServedModel, tokenizer: Tokenizer, prompts: Mapping[int, Prompt], config: Config
) -> dict[int, Group]:
    """Samples a group for each prompt, and returns them by the rows' numbers."""
    sampling, count = sampling_of(config.rollout, model.eos_ids), config.rollout.samples
    keys = [(row, n) for row in prompts for n in range(count)]
    requests = [
        Request(prompts[row].ids, sampling, derive_seed(config.seed, row, n), images=prompts[row].images)
        for row, n in keys
    ]
    groups = {row: Group(prompt, []) for row, prompt in prompts.items()}
    for (row, n), trajectory in zip(keys, model.generate(requests), strict=True):
        groups[row].samples.append(sample_of(tokenizer, trajectory, row * count + n, sampling.stop))
    return groups


def play_groups(
    model: ServedModel, episodes: Episodes, prompts: Mapping[int, Prompt], config: Config
) -> dict[int, Group]:
    """Plays an episode for each sample, and returns the groups by the rows' numbers."""
    count = config.rollout.samples
    settings = RolloutSettings(count, sampling_of(config.rollout, model.eos_ids), False, {"": episodes}, StopRequest())
    with one_thread_on_gpu():
        played = sample_groups_across_replica(model, prompts, settings, config.seed)
    samples = [sample for group in played.values() for sample in group.samples]
    failures = [sample.failure for sample in samples if sample.failure]
    total = len(samples)
    if total >= _FEWEST_TO_JUDGE and len(failures) >= NEARLY_ALL * total:
        raise UserError(f"{len(failures)} of the last {total} episodes have failed, so the job stops. {failures[0]}")
    if total >= _FEWEST_TO_JUDGE and not any(sample.trajectories for sample in samples):
        raise UserError(f"The last {total} episodes say nothing about the model: {NO_CALLS}")
    return played
