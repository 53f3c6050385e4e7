"""Sampling a whole group of responses for each prompt, from one version of the weights."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from rlhf.config.schema import Config
from rlhf.dist.balance import balanced_ranks
from rlhf.dist.ranks import Ranks
from rlhf.dist.stop import StopRequest
from rlhf.episodes.runner import Episodes
from rlhf.rollout.driver import EngineHost, EpisodeDriver
from rlhf.rollout.task import eval_sampling, eval_seed
from rlhf.seeds import derive_seed
from rlhf.types import Group, Prompt, Request, Sample, Sampling


@dataclass(frozen=True)
class RolloutSettings:
    samples: int  # for each prompt
    sampling: Sampling
    logprobs: bool  # whether the engine reports them
    episodes: Episodes | None  # None for one turn with no environment
    stop: StopRequest

    def request(self, prompt: Prompt, seed: int, priority: int = 0) -> Request:
        return Request(prompt.ids, self.sampling, seed, self.logprobs, priority, prompt.images)


def group_in_slot(prompt: Prompt, samples: Sequence[Sample], slot: int, replica: int) -> Group:
    """A group's slot is its place in the step, from which its samples get their indices."""
    numbered = enumerate(samples, start=slot * len(samples))
    return Group(prompt, [replace(sample, index=index, replica=replica) for index, sample in numbered])


def collect_across_ranks(
    host: EngineHost,
    ranks: Ranks,
    prompts: Mapping[int, Prompt],
    settings: RolloutSettings,
    seed: int,
    spare: Sequence[Prompt] = (),
    on_group: Callable[[Group], None] = lambda _: None,
) -> list[Group]:
    """This rank's share of the groups. `prompts` is by slot.

    Seeds follow the slots, so the samples are the same on any ranks. `spare` prompts are started too, and the first
    groups to finish on a replica take its slots. `on_group` may be given a group as it ends, while others generate.
    """
    replica_size = host.replica.size
    replica, replica_count = ranks.rank // replica_size, ranks.size // replica_size
    costs = [len(prompt.ids) + settings.samples * settings.sampling.max_tokens for prompt in prompts.values()]
    owner_rank = dict(zip(prompts, balanced_ranks(costs, ranks.size), strict=True))
    slots = [slot for slot, owner in owner_rank.items() if owner // replica_size == replica]
    own_spare = [(-1 - number, prompt) for number, prompt in enumerate(spare)][replica::replica_count]
    started = [(slot, prompts[slot]) for slot in slots] + own_spare

    driver = EpisodeDriver(host, settings.episodes)
    for group_number, (slot, prompt) in enumerate(started):
        for number in range(settings.samples):
            driver.start((group_number, number), prompt, settings.request(prompt, derive_seed(seed, slot, number)))

    def on_finished(group_number: int, samples: list[Sample]) -> None:
        if own_spare:  # then which group takes which slot is known only at the end
            return
        slot, prompt = started[group_number]
        if owner_rank[slot] == ranks.rank:
            on_group(group_in_slot(prompt, samples, slot, replica))

    finished = first_groups_across_replica(host, driver, len(slots), settings, on_finished)
    return [
        group_in_slot(started[group_number][1], finished[group_number], slot, replica)
        for slot, group_number in zip(slots, sorted(finished), strict=True)
        if owner_rank[slot] == ranks.rank
    ]


def collect_held_out_across_ranks(
    host: EngineHost, ranks: Ranks, sets: Mapping[str, Sequence[Prompt]], training: RolloutSettings, config: Config
) -> dict[str, list[Group]]:
    """This rank's share of each named set, sampled as the eval keys say."""
    sampling = eval_sampling(config, training.sampling)
    settings = replace(training, samples=config.eval.samples, sampling=sampling, logprobs=False)
    return {
        name: collect_across_ranks(host, ranks, dict(enumerate(prompts)), settings, eval_seed(config))
        for name, prompts in sets.items()
    }


def first_groups_across_replica(
    host: EngineHost,
    driver: EpisodeDriver,
    wanted: int,
    settings: RolloutSettings,
    on_finished: Callable[[int, list[Sample]], None],
) -> dict[int, list[Sample]]:
    """Generates until `wanted` groups are whole, and drops the rest."""
    engine = host.engine
    ended: dict[int, dict[int, Sample]] = defaultdict(dict)
    finished: dict[int, list[Sample]] = {}
    try:
        while True:
            settings.stop.check_across_ranks(host.replica)
            for (group_number, number), sample in driver.step_episodes_across_replica().items():
                group = ended[group_number]
                group[number] = sample
                if len(group) == settings.samples and len(finished) < wanted:
                    finished[group_number] = [group[number] for number in sorted(group)]
                    on_finished(group_number, finished[group_number])
            if len(finished) == wanted:
                return finished
            if driver.is_idle:
                driver.wait_for_an_environment()
            else:
                driver.step_engine()
    finally:
        driver.cancel()
        engine.abort()
