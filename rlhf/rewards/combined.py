"""Several reward sources, weighted and summed."""

import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from rlhf.config.schema import RewardConfig
from rlhf.console import warn
from rlhf.data.columns import Row
from rlhf.data.text import check_characters
from rlhf.dist.rng import preserved_rng
from rlhf.errors import UserError
from rlhf.rewards.classifier import ClassifierReward
from rlhf.rewards.conventions import RewardBatch
from rlhf.rewards.graders import GRADERS
from rlhf.rewards.scores import Score, check_size
from rlhf.rewards.server import ServerReward
from rlhf.rewards.source import FunctionReward, GraderReward, RewardSource
from rlhf.types import Group, Prompt, Sample, Trajectory

_METRIC_NAMES = ("mean", "std", "min", "max", "unscored", "flat_groups", "source", "environment")  # under reward/


class Rewards:
    """`functions` take the place of the configs' sources. The configs' other keys still apply."""

    def __init__(
        self,
        configs: Sequence[RewardConfig],
        functions: Sequence[Callable[..., Any]] = (),
        trust_remote_code: bool = False,
    ) -> None:
        for function in functions:
            if not callable(function):
                raise UserError(f"reward must be a function or a list of functions, not {function!r:.60}.")
        if len(configs) > 1 and not functions and not all(config.has_source for config in configs):
            raise UserError("Each reward needs one of reward.fn, reward.model and reward.url.")
        self._sources: dict[str, tuple[RewardSource, RewardConfig]] = {}
        self.configs = _options_of_functions(configs, len(functions)) if functions else tuple(configs)  # as they apply
        self._options_in_format_2 = (
            next((c for c in configs if not c.has_source), RewardConfig()) if functions else None
        )
        for function, config in zip(functions, self.configs, strict=False):
            self._add(FunctionReward(function, config), config)
        for config in self.configs:
            if config.has_source:
                self._add(_source(config, trust_remote_code), config)
        self.classifiers = [source for source, _ in self._sources.values() if isinstance(source, ClassifierReward)]

    def _add(self, source: RewardSource, config: RewardConfig) -> None:
        taken = {*self._sources, *_METRIC_NAMES}
        names = (source.name, *(f"{source.name}_{number}" for number in range(2, len(taken) + 2)))
        self._sources[next(name for name in names if name not in taken)] = source, config

    def identity(self) -> dict[str, list[Any]]:
        """What a job that goes on must find unchanged, by source. It may hold secrets, until `comparable` has it."""
        pairs = self._sources.values()
        return {
            "reward": [f"{config.weight:g} x {source.identity}" for source, config in pairs],
            "reward.kwargs": [config.kwargs for _, config in pairs],
            "reward.url": [config.url for _, config in pairs],
            "what the rewards use": [source.uses for source, _ in pairs],
        }

    def identity_in_format_2(self) -> dict[str, list[Any]]:
        """There, functions that were given to Trainer took the keys of the first config with no source."""
        pairs = [(source, self._options_in_format_2 or config) for source, config in self._sources.values()]
        return {
            "reward": [f"{config.weight:g} x {source.identity}" for source, config in pairs],
            "reward.kwargs": [config.kwargs if type(source) is FunctionReward else {} for source, config in pairs],
        }

    @property
    def needs_answers(self) -> bool:
        return any(source.needs_answers for source, _ in self._sources.values())

    @property
    def needs_tokens(self) -> bool:
        return any(source.needs_tokens for source, _ in self._sources.values())

    def choose_default(self, rows: Sequence[Row]) -> None:
        """With no source given, rows that name their data source are graded by it."""
        if not self._sources and rows and all(row.source and row.answer is not None for row in rows):
            config = next(iter(self.configs), RewardConfig()).model_copy(update={"fn": "auto"})
            self._add(GraderReward(config), config)

    def check(self, rows: Sequence[Row], required: bool = True) -> None:
        self.choose_default(rows)
        if not self._sources and required:
            raise UserError("There is no reward. Set reward.fn, reward.model or reward.url.")
        for source, _ in self._sources.values():
            source.check(rows)

    def check_answers(self, rows: Sequence[Row]) -> None:
        """This is for every row of a run. `check` needs only one of each shape."""
        for source, _ in self._sources.values():
            if isinstance(source, GraderReward):
                source.check(rows)

    def try_on(self, prompt: Prompt, samples: int, encode: Callable[[str], list[int]], state: Any) -> None:
        """So that a mistake shows before any model has loaded."""
        text = "The answer is 1." if prompt.answer is None else str(prompt.answer)
        check_characters(prompt.row, "the answer", text)
        ids = encode(text) or [0]
        trial = [Sample(Trajectory(prompt.ids, ids, [True] * len(ids), [], "eos"), n, text) for n in range(samples)]
        try:
            with preserved_rng():
                for source, _ in self._sources.values():
                    source.try_on(RewardBatch([prompt] * samples, trial, state))
        except UserError as error:
            raise UserError(f"{error} (This was a trial, on the response {text!r:.40}.)") from None

    @contextmanager
    def scoring_ahead(self, seed: int) -> Iterator[Callable[[Group], None]]:
        """Yields a function that starts to score one group. `score`, called in the block, takes up the results."""

        def start(group: Group) -> None:
            for source, _ in self._sources.values():
                source.start(RewardBatch([group.prompt] * len(group.samples), group.samples, seed=seed))

        try:
            yield start
        except BaseException:
            self.close()  # or the calls that were started would be waited for
            raise

    def score(
        self, groups: Sequence[Group], state: Any = None, seed: int = 0, models_only: bool = False
    ) -> list[Group]:
        """The groups, with their samples' rewards. With `models_only`, this rank only serves the reward models."""
        samples = [sample for group in groups for sample in group.samples]
        if not samples or not self._sources:
            return list(groups)
        batch = RewardBatch([group.prompt for group in groups for _ in group.samples], samples, state, seed)
        if models_only:
            for classifier in self.classifiers:
                classifier(batch)
            return list(groups)
        with ThreadPoolExecutor(len(self._sources)) as threads:
            try:
                aside = {
                    n: threads.submit(contextvars.copy_context().run, s, batch)
                    for n, (s, _) in self._sources.items()
                    if s.runs_aside
                }
                results = {name: source(batch) for name, (source, _) in self._sources.items() if name not in aside}
                results |= {name: future.result() for name, future in aside.items()}
            except BaseException:
                self.close()  # or the threads would be waited for
                raise
        scored = (
            self._with_scores(sample, {name: results[name][number] for name in self._sources}, prompt.row)
            for number, (prompt, sample) in enumerate(batch.pairs)
        )
        return [Group(group.prompt, [next(scored) for _ in group.samples]) for group in groups]

    def _with_scores(self, sample: Sample, scores: Mapping[str, Score], row: str) -> Sample:
        """As in TRL, a source that gives None is left out of the sum. If all do, or any fails, it is unscored."""
        reward = sample.reward  # an environment's, if there is one
        for name, (_, config) in self._sources.items():
            if (value := scores[name].value) is not None:
                reward = (reward or 0.0) + config.weight * value
        failed = tuple(name for name, score in scores.items() if score.has_failed)
        if failed:  # the sum of the others would count the failure as a 0
            reward = None
        check_size("The weighted sum of the rewards", reward or 0.0, row)
        rewards = {**sample.rewards, **{name: score.value for name, score in scores.items()}}
        extras = {f"{name}/{key}": value for name, score in scores.items() for key, value in score.extras.items()}
        return replace(sample, reward=reward, rewards=rewards, extras=extras, failed=failed)

    def close(self) -> None:
        for source, _ in self._sources.values():
            source.close()


def _options_of_functions(configs: Sequence[RewardConfig], count: int) -> tuple[RewardConfig, ...]:
    """One config is for all the functions, and as many configs as functions pair up in order."""
    options = [config.without_source() for config in configs] or [RewardConfig()]
    if len(options) == count:
        return tuple(options)
    if len(options) == 1:
        return tuple(options * count)
    mismatch = f"the config lists {len(options)} rewards, and Trainer was given {count}"
    if not any(config.has_source for config in configs):
        raise UserError(f"reward: {mismatch}. List one for each function, or one for all.")
    warn(f"{mismatch} in their place, so only the reward keys that they all share apply.")
    values = [option.model_dump() for option in options]
    shared = {key: value for key, value in values[0].items() if all(other[key] == value for other in values)}
    return (RewardConfig(**shared),) * count


def _source(config: RewardConfig, trust_remote_code: bool) -> RewardSource:
    if config.model:
        return ClassifierReward(config, trust_remote_code)
    if config.url:
        return ServerReward(config)
    return GraderReward(config) if config.fn in GRADERS else FunctionReward(str(config.fn), config)
