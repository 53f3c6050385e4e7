"""PromptSampler: which training prompts each step gets."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from rlhf.config.datasets import training_weights
from rlhf.config.schema import Config
from rlhf.data.order import indices_for_step, mixed_indices
from rlhf.data.prompt_set import PromptSet
from rlhf.distributed.ranks import Ranks
from rlhf.distributed.stop import raise_on_all_ranks
from rlhf.rollout.chooser import Chooser
from rlhf.types import Group
from rlhf.utils.seeds import derive_seed


@dataclass(frozen=True)
class PromptSampler:
    """Picks prompts by the seed and the step alone, unless the user's `chooser` picks them from past rewards."""

    config: Config
    train: PromptSet
    chooser: Chooser | None = None
    data_start: int = 0  # the steps that the run had taken when it began on these prompts

    def indices(self, step: int, round_number: int, count: int) -> list[int]:
        """Returns the prompts of one round. A step's first round follows the data's order. Only rank 0 may ask."""
        if self.chooser:
            return self.chooser.choose(count, derive_seed(self.config.seed, "chooser", step, round_number))
        if round_number:
            return self.random_indices(count, "refill", step, round_number)
        seed = self.config.seed if self.config.data.shuffle else None
        if weights := training_weights(self.config):
            return mixed_indices(self._dataset_sizes, weights, step - self.data_start, count, seed)
        return indices_for_step(len(self.train), step - self.data_start, count, seed)

    def random_indices(self, count: int, *purpose: int | str) -> list[int]:
        """Picks prompts at random, so that the order of the data stays a function of the step alone."""
        generator, sizes = random.Random(derive_seed(self.config.seed, *purpose)), self._dataset_sizes
        if weights := training_weights(self.config):
            datasets = generator.choices(range(len(sizes)), weights, k=count)
            return [sum(sizes[:dataset]) + generator.randrange(sizes[dataset]) for dataset in datasets]
        return generator.choices(range(len(self.train)), k=count)

    def observe_across_ranks(self, groups: Sequence[Group], ranks: Ranks) -> None:
        """Tells any chooser the groups' rewards, in the step's order, whichever ranks scored them."""
        if not self.chooser:
            return
        own = [
            (group.samples[0].index, group.prompt.index, [sample.reward for sample in group.samples])
            for group in groups
        ]
        gathered = sorted(entry for of_rank in ranks.gather(own) for entry in of_rank)
        with raise_on_all_ranks(ranks):
            for _, index, rewards in gathered:
                if scored := [reward for reward in rewards if reward is not None]:
                    self.chooser.observe(index, scored)

    @property
    def _dataset_sizes(self) -> list[int]:
        return [self.train.dataset_sizes[number] for number in range(len(self.train.dataset_keys))]
