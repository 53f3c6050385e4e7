"""ExampleLoader: the batches of sft, reward-model and dpo, of which each rank gets an even share."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rlhf.config.datasets import training_weights
from rlhf.config.schema import Config
from rlhf.data.example_set import ExampleSet
from rlhf.data.order import indices_for_step, indices_within_epoch, mixed_indices
from rlhf.distributed.balance import rebalance_across_ranks
from rlhf.distributed.ranks import Ranks
from rlhf.tracking.clock import Clock
from rlhf.types import Batch, Group, PolicyWeights, Trajectory, trajectories_of

_HELD_OUT_BATCH = 256  # examples for each rank


def steps_of(config: Config, size: int) -> int:
    """train.steps, or as many as data.epochs asks for."""
    if config.data.epochs is None:
        return config.train.steps
    if not config.trains_on_examples:  # a step of RL is always full, so one may span two passes
        return math.ceil(round(config.data.epochs * size / config.rollout.prompts, 6))
    return math.ceil(round(config.data.epochs * math.ceil(size / config.train.batch_size), 6))


class ExampleLoader:
    def __init__(self, config: Config, train: ExampleSet, ranks: Ranks, data_start: int = 0) -> None:
        """The run had taken `data_start` steps when it began on these examples."""
        self._config, self._ranks, self._data_start = config, ranks, data_start
        self._train = train.dealt_across_ranks(ranks)

    def next_batch(self, step: int, clock: Clock) -> Batch:
        data, size, count = self._config.data, len(self._train), self._config.train.batch_size
        seed = self._config.seed if data.shuffle else None
        number = step - self._data_start
        epoch = number * count / size
        if weights := training_weights(self._config):
            sizes = [self._train.dataset_sizes[number] for number in range(len(weights))]
            indices = mixed_indices(sizes, weights, number, count, seed)
        elif data.epochs:
            indices, epoch = indices_within_epoch(size, number, count, seed), number / math.ceil(size / count)
        else:
            indices = indices_for_step(size, number, count, seed)
        return Batch(step, self._dealt_across_ranks(self._train, indices), metrics={"train/epoch": epoch})

    def batches_across_ranks(self, examples: ExampleSet) -> Iterator[list[Group]]:
        """Yields this rank's share of a held-out set, a part at a time."""
        count = _HELD_OUT_BATCH * self._ranks.size
        for start in range(0, len(examples), count):
            yield self._dealt_across_ranks(examples, range(start, min(start + count, len(examples))))

    def publish(self, weights: PolicyWeights) -> None:
        """Nothing samples from them."""

    def state(self) -> None:
        """The position in the data follows from the step."""

    def close(self) -> None:
        """Nothing outlives a step."""

    def _dealt_across_ranks(self, examples: ExampleSet, indices: Sequence[int]) -> list[Group]:
        """Each rank reads the examples that it holds, and they then move so that all have like numbers of tokens."""
        held = [_at_index(examples[index], place) for place, index in enumerate(indices) if examples.holds(index)]
        costs = [sum(map(_length, trajectories_of(group.samples))) for group in held]
        own = rebalance_across_ranks(held, costs, [0] * len(held), self._ranks)
        # Like beginnings become neighbours.
        return sorted(own, key=lambda group: (group.samples[0].trajectories[0].prompt_ids, group.samples[0].index))


def _at_index(group: Group, group_index: int) -> Group:
    """Numbers an example's samples for its place in the step.

    All examples without images make one tree, so that a system prompt which they share runs once.
    """

    def in_tree(trajectory: Trajectory) -> Trajectory:
        return trajectory if trajectory.images else replace(trajectory, tree=0)

    samples = [
        replace(sample, index=index, trajectory=in_tree(sample.trajectory), forks=tuple(map(in_tree, sample.forks)))
        for index, sample in enumerate(group.samples, start=group_index * len(group.samples))
    ]
    return Group(group.prompt, samples)


def _length(trajectory: Trajectory) -> int:
    return len(trajectory.prompt_ids) + len(trajectory.response_ids)
