"""The settings and the seeds with which a run samples. Seeds follow a sample's place, and never its rank."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from rlhf.config.schema import Config
from rlhf.distributed.stop import StopRequest
from rlhf.envs.episodes import Episodes
from rlhf.inference.requests import sampling_of
from rlhf.types import Sampling
from rlhf.utils.seeds import derive_seed


@dataclass(frozen=True)
class RolloutSettings:
    """How a replica samples its groups."""

    samples: int  # for each prompt
    sampling: Sampling
    logprobs: bool  # whether the engine reports them
    episodes: Mapping[str, Episodes]  # by `Prompt.dataset`. A set that has none takes one turn, with no environment.
    stop: StopRequest

    def for_evaluation(self, config: Config) -> "RolloutSettings":
        return replace(self, samples=config.eval.samples, sampling=eval_sampling(config, self.sampling), logprobs=False)


def training_sampling(config: Config, eos_ids: tuple[int, ...]) -> Sampling:
    sampling = sampling_of(config.rollout, eos_ids)
    top = config.algo.centering_tokens if config.algo.loss == "score_centering" else 0
    return replace(
        sampling, records_experts=config.algo.replay_experts, records_mask=config.replays_mask, records_top=top
    )


def eval_sampling(config: Config, sampling: Sampling) -> Sampling:
    temperature = sampling.temperature if config.eval.temperature is None else config.eval.temperature
    max_tokens = config.eval.max_tokens or sampling.max_tokens
    sampling = replace(sampling, records_experts=False, records_mask=False, records_top=0)
    return replace(sampling, temperature=temperature, max_tokens=max_tokens)


def round_seed(config: Config, step: int, round_number: int) -> int:
    return derive_seed(config.seed, step, round_number) if round_number else derive_seed(config.seed, step)


def eval_seed(config: Config) -> int:
    """Returns the seed of every evaluation, so that a change in the answers is a change in the model."""
    return derive_seed(config.seed, "eval")


def sample_seeds(seed: int, group_index: int, samples: int) -> list[int]:
    return [derive_seed(seed, group_index, number) for number in range(samples)]
