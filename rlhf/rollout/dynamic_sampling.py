"""DAPO's dynamic sampling: a zero-variance group gives its place in the step to a new prompt."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain

from rlhf.distributed.ranks import Ranks
from rlhf.rollout.prompt_sampler import PromptSampler
from rlhf.rollout.records import records_of, summary_across_ranks
from rlhf.types import Batch, Group, is_zero_variance_group

# Gives a scored group for each of these group indices. Its second argument numbers the rounds of the step from 0.
SampleRound = Callable[[list[int], int], Batch]


def sample_rounds_across_ranks(sample_round: SampleRound, prompts: PromptSampler, ranks: Ranks) -> Batch:
    """Samples a step's groups, and then up to algo.refills further rounds in place of those that teach nothing."""
    config = prompts.config

    def observed_round(group_indices: list[int], round_number: int) -> Batch:
        batch = sample_round(group_indices, round_number)
        prompts.observe_across_ranks(batch.groups, ranks)
        return batch

    def index_of(group: Group) -> int:
        return group.samples[0].index // config.rollout.samples

    batch = observed_round(list(range(config.rollout.prompts)), 0)
    if not config.algo.refills:
        return batch
    first_round = summary_across_ranks(records_of(batch.groups).values(), ranks)
    groups, replaced = batch.groups, 0
    for round_number in range(1, config.algo.refills + 1):
        own = [index_of(group) for group in groups if is_zero_variance_group(group.samples)]
        zero_variance = ranks.all_reduce_objects(own, lambda by_rank: sorted(chain(*by_rank)))
        if not zero_variance:
            break
        groups = [group for group in groups if index_of(group) not in zero_variance]
        groups += observed_round(zero_variance, round_number).groups
        replaced += len(zero_variance)
    # The rewards that are logged are the first round's, since leaving out zero-variance groups biases them.
    rewards = {name: value for name, value in first_round.items() if name.startswith(("reward/", "env/"))}
    return replace(batch, groups=groups, metrics=batch.metrics | rewards | {"rollout/refilled": replaced})
