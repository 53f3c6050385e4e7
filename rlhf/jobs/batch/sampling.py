"""Sampling responses for a chunk's prompts."""

from collections.abc import Mapping

from rlhf.config.schema import Config
from rlhf.console import warn
from rlhf.dist.stop import StopRequest
from rlhf.dist.threads import one_thread_on_gpu
from rlhf.engines.requests import sampling_of
from rlhf.engines.text import sample_of
from rlhf.episodes.runner import NEARLY_ALL, Episodes
from rlhf.errors import UserError
from rlhf.jobs.batch.served import ServedModel
from rlhf.rollout.collect import RolloutSettings, first_groups_across_replica, group_in_slot
from rlhf.rollout.driver import EpisodeDriver
from rlhf.seeds import derive_seed
from rlhf.track.warnings import NO_CALLS
from rlhf.types import Group, Prompt, Request, Tokenizer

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
    """By the rows' numbers."""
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
    """As `sample_groups`, with an episode for each sample."""
    count = config.rollout.samples
    settings = RolloutSettings(count, sampling_of(config.rollout, model.eos_ids), False, episodes, StopRequest())
    driver = EpisodeDriver(model, episodes)
    for row, prompt in prompts.items():
        for number in range(count):
            driver.start((row, number), prompt, settings.request(prompt, derive_seed(config.seed, row, number)))
    with one_thread_on_gpu():
        played = first_groups_across_replica(model, driver, len(prompts), settings, on_finished=lambda *_: None)
    failures = [sample.failure for samples in played.values() for sample in samples if sample.failure]
    total = len(prompts) * count
    if total >= _FEWEST_TO_JUDGE and len(failures) >= NEARLY_ALL * total:
        raise UserError(f"{len(failures)} of the last {total} episodes have failed, so the job stops. {failures[0]}")
    if total >= _FEWEST_TO_JUDGE and not any(sample.trajectories for samples in played.values() for sample in samples):
        raise UserError(f"The last {total} episodes say nothing about the model: {NO_CALLS}")
    return {row: group_in_slot(prompt, played[row], row, replica=0) for row, prompt in prompts.items()}
