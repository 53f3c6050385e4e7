"""What the policy is asked at each step, with which seeds, and how its answers are scored. Every source shares this."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rlhf.config.schema import Config
from rlhf.data.order import indices_for_step, mixed_indices
from rlhf.data.prompt_set import PromptSet
from rlhf.dist.ranks import Ranks
from rlhf.dist.stop import StopRequest, raise_on_all_ranks
from rlhf.dist.threads import all_threads
from rlhf.engines.requests import sampling_of
from rlhf.episodes.runner import Episodes
from rlhf.rewards.combined import Rewards
from rlhf.rewards.trl_state import trainer_state
from rlhf.rollout.chooser import Chooser
from rlhf.seeds import derive_seed
from rlhf.types import Group, Prompt, Sampling


@dataclass(frozen=True)
class Task:
    config: Config
    train: PromptSet
    held_out: Mapping[str, Sequence[Prompt]]  # a single set has the empty name
    rewards: Rewards
    episodes: Episodes | None
    stop: StopRequest
    chooser: Chooser | None = None
    data_start: int = 0  # the steps that the run had taken when it began on these prompts

    def prompt_indices(self, step: int, refill: int, count: int) -> list[int]:
        """The training prompts of one draw. `refill` is 0 for a step's first draw, which follows the data's order.

        With a chooser, only the first rank may ask.
        """
        if self.chooser:
            return self.chooser.choose(count, derive_seed(self.config.seed, "chooser", step, refill))
        if refill:
            return self.random_indices(count, "refill", step, refill)
        seed = self.config.seed if self.config.data.shuffle else None
        if weights := self.config.data.weights:
            return mixed_indices(self._source_sizes, weights, step - self.data_start, count, seed)
        return indices_for_step(len(self.train), step - self.data_start, count, seed)

    def prompt_indices_across_ranks(self, step: int, refill: int, count: int, ranks: Ranks) -> list[int]:
        if not self.chooser:
            return self.prompt_indices(step, refill, count)
        with raise_on_all_ranks(ranks):
            indices = self.prompt_indices(step, refill, count) if ranks.rank == 0 else []
        return ranks.broadcast_object(indices)

    def random_indices(self, count: int, *purpose: int | str) -> list[int]:
        """Drawn at random, so that the order of the data stays a function of the step alone."""
        generator, sizes = random.Random(derive_seed(self.config.seed, *purpose)), self._source_sizes
        if weights := self.config.data.weights:
            sources = generator.choices(range(len(sizes)), weights, k=count)
            return [sum(sizes[:source]) + generator.randrange(sizes[source]) for source in sources]
        return generator.choices(range(len(self.train)), k=count)

    @property
    def _source_sizes(self) -> list[int]:
        return [self.train.source_sizes[number] for number in range(len(self.train.source_names))]

    def tell_chooser_across_ranks(self, groups: Sequence[Group], ranks: Ranks) -> None:
        """In the order of the step's slots, whichever ranks scored the groups."""
        if not self.chooser:
            return
        own = [
            (group.samples[0].index, group.prompt.index, [each.reward for each in group.samples]) for group in groups
        ]
        gathered = sorted(entry for of_rank in ranks.gather(own) for entry in of_rank)
        with raise_on_all_ranks(ranks):
            for _, index, rewards in gathered:
                if scored := [reward for reward in rewards if reward is not None]:
                    self.chooser.observe(index, scored)

    def with_rewards_across_ranks(
        self, groups: Sequence[Group], steps_done: int, seed: int, ranks: Ranks
    ) -> list[Group]:
        """Each rank scores its own groups. A sharded reward model goes first, since no rank may leave its passes."""
        state = trainer_state(self.config, steps_done, len(self.train))
        known = self.rewards.sharded_scores_across_ranks(groups)
        with raise_on_all_ranks(ranks), self.stop.interruptible(), all_threads():
            scored = self.rewards.score(groups, state, seed, known=known)
        return scored


def draw_seed(config: Config, step: int, refill: int) -> int:
    return derive_seed(config.seed, step, refill) if refill else derive_seed(config.seed, step)


def eval_seed(config: Config) -> int:
    """The same at each evaluation, so that a change in the answers is a change in the model."""
    return derive_seed(config.seed, "eval")


def training_sampling(config: Config, eos_ids: tuple[int, ...]) -> Sampling:
    sampling = sampling_of(config.rollout, eos_ids)
    return replace(sampling, records_experts=config.algo.replay_experts, records_mask=config.replays_mask)


def eval_sampling(config: Config, sampling: Sampling) -> Sampling:
    temperature = sampling.temperature if config.eval.temperature is None else config.eval.temperature
    max_tokens = config.eval.max_tokens or sampling.max_tokens
    return replace(sampling, temperature=temperature, max_tokens=max_tokens, records_experts=False, records_mask=False)
