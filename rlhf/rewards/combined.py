"""Several reward sources, weighted and summed."""

import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from rlhf.config.schema import RewardConfig
from rlhf.console import warn
from rlhf.data.columns import Row
from rlhf.data.text import check_characters
from rlhf.dist.rng import preserved_rng
from rlhf.errors import UserError
from rlhf.rewards.calls import Function
from rlhf.rewards.classifier import ClassifierReward
from rlhf.rewards.conventions import RewardBatch
from rlhf.rewards.environments import Wanted
from rlhf.rewards.graders import GRADERS
from rlhf.rewards.placing import placed
from rlhf.rewards.scores import Score, check_size
from rlhf.rewards.server import ServerReward
from rlhf.rewards.source import FunctionReward, GraderReward, RewardSource
from rlhf.types import Group, Prompt, Sample, Trajectory

# The run's metrics under reward/ have these names, so no source may take one.
_RESERVED_NAMES = ("mean", "std", "min", "max", "unscored", "flat_groups", "source", "environment")


class Rewards:
    """All the reward sources of a run.

    If `functions` are given, they take the place of the configs' `fn`, `model` and `url`. The other keys still apply.
    """

    def __init__(
        self, configs: Sequence[RewardConfig], functions: Sequence[Function] = (), trust_remote_code: bool = False
    ) -> None:
        for function in functions:
            if not callable(function):
                raise UserError(f"reward must be a function or a list of functions, not {function!r:.60}.")
        if len(configs) > 1 and not functions and not all(config.has_source for config in configs):
            raise UserError("Each reward needs one of reward.fn, reward.model and reward.url.")
        self._sources: dict[str, tuple[RewardSource, RewardConfig]] = {}  # by the name in the metrics
        self._config_in_format_2: RewardConfig | None = None
        if functions:
            self.configs = _configs_for_functions(configs, len(functions))
            self._config_in_format_2 = next((config for config in configs if not config.has_source), RewardConfig())
            for function, config in zip(functions, self.configs, strict=True):
                self._add(FunctionReward(function, config), config)
        else:
            self.configs = tuple(configs)
            for config in self.configs:
                if config.has_source:
                    self._add(_make_source(config, trust_remote_code), config)
        self.classifiers = [source for source, _ in self._sources.values() if isinstance(source, ClassifierReward)]

    def _add(self, source: RewardSource, config: RewardConfig) -> None:
        name, number = source.name, 1
        while name in self._sources or name in _RESERVED_NAMES:
            number += 1
            name = f"{source.name}_{number}"
        self._sources[name] = source, config

    def identity(self) -> dict[str, list[object]]:
        """What a resumed run or job must find unchanged, with an entry for each source in each list.

        It may hold secrets, so pass it through `comparable` before it is saved.
        """
        pairs = self._sources.values()
        return {
            "reward": [f"{config.weight:g} x {source.identity}" for source, config in pairs],
            "reward.kwargs": [config.kwargs for _, config in pairs],
            "reward.url": [config.url for _, config in pairs],
            "what the rewards use": [source.uses for source, _ in pairs],
        }

    def identity_in_format_2(self) -> dict[str, list[object]]:
        """`identity` as format 2 recorded it, where functions given to Trainer took the first config with no source."""
        pairs = [(source, self._config_in_format_2 or config) for source, config in self._sources.values()]
        return {
            "reward": [f"{config.weight:g} x {source.identity}" for source, config in pairs],
            "reward.kwargs": [config.kwargs if type(source) is FunctionReward else {} for source, config in pairs],
        }

    @property
    def needs_answers(self) -> bool:
        return any(source.needs_answers for source, _ in self._sources.values())

    @property
    def reads_any_column(self) -> bool:
        """Whether a source is handed a row's other columns, as the user's own functions and servers are."""
        return not all(isinstance(source, GraderReward | ClassifierReward) for source, _ in self._sources.values())

    @property
    def needs_tokens(self) -> bool:
        return any(source.needs_tokens for source, _ in self._sources.values())

    @property
    def wants_environments(self) -> Wanted:
        wanted = {source.wants_environments for source, _ in self._sources.values()}
        return "yes" if "yes" in wanted else "perhaps" if "perhaps" in wanted else "no"

    def choose_default(self, rows: Sequence[Row]) -> None:
        """If no reward was given, and every row has an answer and names its data set, use reward.fn=auto."""
        if not self._sources and rows and all(row.source and row.answer is not None for row in rows):
            config = self.configs[0] if self.configs else RewardConfig()
            config = config.model_copy(update={"fn": "auto"})
            self._add(GraderReward(config), config)

    def check(self, rows: Sequence[Row], required: bool = True) -> None:
        """Show the sources at least one row of each shape, before scoring. With `required`, a source must exist."""
        self.choose_default(rows)
        if not self._sources and required:
            raise UserError("There is no reward. Set reward.fn, reward.model or reward.url.")
        for source, _ in self._sources.values():
            source.check(rows)

    def check_answers(self, rows: Sequence[Row]) -> None:
        """Refuse a gold answer that a built-in grader cannot use. Unlike `check`, this must see every row."""
        for source, _ in self._sources.values():
            if isinstance(source, GraderReward):
                source.check(rows)

    def try_on(
        self,
        prompt: Prompt,
        samples: int,
        encode: Callable[[str], list[int]],
        state: object,
        environment: object = None,
    ) -> None:
        """Try each source on a made-up group of `samples` responses, so that a mistake shows before a model loads."""
        text = "The answer is 1." if prompt.answer is None else str(prompt.answer)
        check_characters(prompt.row, "the answer", text)
        ids = encode(text) or [0]
        trial = []
        for index in range(samples):
            trajectory = Trajectory(prompt.ids, ids, action_mask=[True] * len(ids), logprobs=[], finish="eos")
            trial.append(Sample(trajectory, index, text, environment=environment))
        try:
            with preserved_rng():
                for source, _ in self._sources.values():
                    source.try_on(RewardBatch([prompt] * samples, trial, state))
        except UserError as error:
            raise UserError(f"{error} (This was a trial, on the response {text!r:.40}.)") from None

    @contextmanager
    def scoring_ahead(self, seed: int) -> Iterator[Callable[[Group], None]]:
        """Yields a function that starts to score a group in the background. Call `score` in the block to collect."""

        def start(group: Group) -> None:
            for source, _ in self._sources.values():
                source.start(_batch_of([group], None, seed))

        try:
            yield start
        except BaseException:
            self.close()  # or the process would wait for the calls that were started
            raise

    def sharded_scores_across_ranks(self, groups: Sequence[Group]) -> dict[str, list[Score]]:
        """By the reward models of which each rank holds a part. A rank with no groups must call this too."""
        return {
            name: source.scores_across_ranks(_batch_of(groups, None, 0))
            for name, (source, _) in self._sources.items()
            if isinstance(source, ClassifierReward) and source.is_sharded
        }

    def score(
        self,
        groups: Sequence[Group],
        state: object = None,
        seed: int = 0,
        models_only: bool = False,
        known: Mapping[str, list[Score]] | None = None,
    ) -> list[Group]:
        """New groups, whose samples have their rewards. `state` is TRL's `trainer_state`.

        With `models_only`, this rank only takes part in the reward models' forward passes, and gets no rewards.
        `known` has the scores of the sources that have been asked already.
        """
        batch = _batch_of(groups, state, seed)
        if not batch.samples or not self._sources:
            return list(groups)
        if models_only:
            for classifier in self.classifiers:
                classifier(batch)
            return list(groups)
        scores = self._scores_by_source(batch, known or {})
        scored = (
            self._with_scores(sample, {name: scores[name][index] for name in self._sources}, prompt.row)
            for index, (prompt, sample) in enumerate(batch.pairs)
        )
        return [
            Group(group.prompt, [each if each.failure else next(scored) for each in group.samples]) for group in groups
        ]

    def _scores_by_source(self, batch: RewardBatch, known: Mapping[str, list[Score]]) -> dict[str, list[Score]]:
        """Sources that run in other processes are waited for in threads, while the rest run here in turn."""
        with ThreadPoolExecutor(len(self._sources)) as threads:
            try:
                futures = {
                    name: threads.submit(contextvars.copy_context().run, source, batch)
                    for name, (source, _) in self._sources.items()
                    if source.runs_in_other_processes
                }
                scores = dict(known)
                for name, (source, _) in self._sources.items():
                    if name not in futures and name not in known:
                        scores[name] = source(batch)
                return scores | {name: future.result() for name, future in futures.items()}
            except BaseException:
                self.close()  # or leaving the pool would wait for its threads
                raise

    def _with_scores(self, sample: Sample, scores: Mapping[str, Score], place: str) -> Sample:
        """The sample with the weighted sum of `scores` as its reward.

        As in TRL, a source that gives None is left out of the sum. If all do, or any fails, the sample is unscored.
        """
        reward = sample.reward  # the environment's reward, if there is one
        for name, (_, config) in self._sources.items():
            if (value := scores[name].value) is not None:
                reward = (reward or 0.0) + config.weight * value
        failed = tuple(name for name, score in scores.items() if score.has_failed)
        if failed:  # the sum of the other sources would count the failure as a 0
            reward = None
        check_size("The weighted sum of the rewards", reward or 0.0, place)
        rewards = {**sample.rewards, **{name: score.value for name, score in scores.items()}}
        extras = {f"{name}/{key}": value for name, score in scores.items() for key, value in score.extras.items()}
        placed_rewards = list(sample.placed_rewards)
        for name, (_, config) in self._sources.items():
            if scores[name].parts and sample.trajectory.prompt_ids:  # the score command needs only their sum
                own = placed(scores[name].parts, sample, f"Reward '{name}', on {place},")
                placed_rewards += [(action, config.weight * value) for action, value in own]
        return replace(
            sample,
            reward=reward,
            rewards=rewards,
            placed_rewards=placed_rewards,
            extras={**sample.extras, **extras},
            metrics={key: value for score in scores.values() for key, value in score.metrics.items()},
            failed=failed,
            environment=None,
        )

    def close(self) -> None:
        for source, _ in self._sources.values():
            source.close()


def _batch_of(groups: Sequence[Group], state: object, seed: int) -> RewardBatch:
    """An episode that has failed is left out, and stays unscored."""
    pairs = [(group.prompt, sample) for group in groups for sample in group.samples if not sample.failure]
    return RewardBatch([prompt for prompt, _ in pairs], [sample for _, sample in pairs], state, seed)


def _configs_for_functions(configs: Sequence[RewardConfig], count: int) -> tuple[RewardConfig, ...]:
    """A config for each of `count` functions. A single config serves them all, and `count` configs pair up in order."""
    options = [config.without_source() for config in configs] or [RewardConfig()]
    if len(options) == count:
        return tuple(options)
    if len(options) == 1:
        return tuple(options * count)
    mismatch = f"the config lists {len(options)} rewards, and Trainer was given {count}"
    if not any(config.has_source for config in configs):
        raise UserError(f"reward: {mismatch}. List one reward for each function, or a single one for all of them.")
    warn(f"{mismatch} in their place, so only the reward keys that they all share apply.")
    values = [option.model_dump() for option in options]
    shared = {key: value for key, value in values[0].items() if all(other[key] == value for other in values)}
    return (RewardConfig(**shared),) * count


def _make_source(config: RewardConfig, trust_remote_code: bool) -> RewardSource:
    if config.model:
        return ClassifierReward(config, trust_remote_code)
    if config.url:
        return ServerReward(config)
    if config.fn in GRADERS:
        return GraderReward(config)
    return FunctionReward(str(config.fn), config)
