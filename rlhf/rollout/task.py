"""What the policy is asked at each step, with which seeds, and how its answers are scored. Every source shares this."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rlhf.config.schema import Config
from rlhf.data.prompts import indices_for_step
from rlhf.dist.stop import StopRequest
from rlhf.dist.threads import all_threads
from rlhf.engines.requests import sampling_of
from rlhf.episodes.runner import Episodes
from rlhf.rewards.combined import Rewards
from rlhf.rewards.trl_state import trainer_state
from rlhf.seeds import derive_seed
from rlhf.types import Group, Prompt, Sampling


@dataclass(frozen=True)
class Task:
    config: Config
    train: Sequence[Prompt]
    held_out: Mapping[str, Sequence[Prompt]]  # a single set has the empty name
    rewards: Rewards
    episodes: Episodes | None
    stop: StopRequest

    def prompt_indices(self, step: int, refill: int, count: int) -> list[int]:
        """The training prompts of one draw. `refill` is 0 for a step's first draw, which follows the data's order."""
        if refill:
            return self.random_indices(count, "refill", step, refill)
        return indices_for_step(len(self.train), step, count, self.config.seed if self.config.data.shuffle else None)

    def random_indices(self, count: int, *purpose: int | str) -> list[int]:
        """Drawn at random, so that the order of the data stays a function of the step alone."""
        return random.Random(derive_seed(self.config.seed, *purpose)).choices(range(len(self.train)), k=count)

    def with_rewards(self, groups: Sequence[Group], steps_done: int, seed: int) -> list[Group]:
        state = trainer_state(self.config, steps_done, len(self.train))
        with self.stop.interruptible(), all_threads():
            return self.rewards.score(groups, state, seed)


def draw_seed(config: Config, step: int, refill: int) -> int:
    return derive_seed(config.seed, step, refill) if refill else derive_seed(config.seed, step)


def eval_seed(config: Config) -> int:
    """The same at each evaluation, so that a change in the answers is a change in the model."""
    return derive_seed(config.seed, "eval")


def training_sampling(config: Config, eos_ids: tuple[int, ...]) -> Sampling:
    sampling = sampling_of(config.rollout, eos_ids)
    return replace(sampling, records_experts=config.algo.replay_experts, records_mask=config.algo.replay_mask)


def eval_sampling(config: Config, sampling: Sampling) -> Sampling:
    temperature = sampling.temperature if config.eval.temperature is None else config.eval.temperature
    max_tokens = config.eval.max_tokens or sampling.max_tokens
    return replace(sampling, temperature=temperature, max_tokens=max_tokens, records_experts=False, records_mask=False)
