"""Several reward sources, weighted and summed."""

import contextvars
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from rlhf.config.schema import RewardConfig
from rlhf.data.columns import Row
from rlhf.dist.rng import preserved_rng
from rlhf.errors import UserError
from rlhf.rewards.classifier import ClassifierReward
from rlhf.rewards.conventions import Batch
from rlhf.rewards.graders import GRADERS
from rlhf.rewards.source import FunctionReward, GraderReward, ServerReward, Source
from rlhf.types import Group, Prompt, Sample, Trajectory

_METRIC_NAMES = ("mean", "std", "min", "max", "unscored", "flat_groups", "source", "environment")  # under reward/


class Rewards:
    """`functions` take the place of the configs' sources. A config that names no source then holds their options."""

    def __init__(
        self,
        configs: Sequence[RewardConfig],
        functions: Sequence[Callable[..., Any]] = (),
        trust_remote_code: bool = False,
    ) -> None:
        options = next((config for config in configs if not config.has_source), RewardConfig())
        for function in functions:
            if not callable(function):
                raise UserError(f"reward must be a function or a list of functions, not {function!r:.60}.")
        sources: list[tuple[Source, float]] = [(FunctionReward(f, options), options.weight) for f in functions]
        if not functions:
            if len(configs) > 1 and not all(config.has_source for config in configs):
                raise UserError("Each reward needs one of reward.fn, reward.model and reward.url.")
            sources = [(_source(config, trust_remote_code), config.weight) for config in configs if config.has_source]
        self._options, self._sources = options, dict[str, tuple[Source, float]]()
        for source, weight in sources:
            self._add(source, weight)
        self.classifiers = [source for source, _ in sources if isinstance(source, ClassifierReward)]

    def _add(self, source: Source, weight: float) -> None:
        taken = {*self._sources, *_METRIC_NAMES}
        names = (source.name, *(f"{source.name}_{number}" for number in range(2, len(taken) + 2)))
        self._sources[next(name for name in names if name not in taken)] = source, weight

    @property
    def identities(self) -> list[str]:
        return [f"{weight:g} x {source.identity}" for source, weight in self._sources.values()]

    @property
    def needs_answers(self) -> bool:
        return any(source.needs_answers for source, _ in self._sources.values())

    @property
    def needs_tokens(self) -> bool:
        return any(source.needs_tokens for source, _ in self._sources.values())

    def check(self, rows: Sequence[Row], required: bool = True) -> None:
        """With no source given, rows that name their data source are graded by it."""
        if not self._sources and rows and all(row.source and row.answer is not None for row in rows):
            self._add(GraderReward(self._options.model_copy(update={"fn": "auto"})), self._options.weight)
        if not self._sources and required:
            raise UserError("There is no reward. Set reward.fn, reward.model or reward.url.")
        for source, _ in self._sources.values():
            source.check(rows)

    def try_on(self, prompt: Prompt, samples: int, encode: Callable[[str], list[int]], state: Any) -> None:
        """So that a mistake shows before any model has loaded."""
        text = "The answer is 1." if prompt.answer is None else str(prompt.answer)
        ids = encode(text) or [0]
        trial = [Sample(Trajectory(prompt.ids, ids, [True] * len(ids), [], "eos"), n, text) for n in range(samples)]
        try:
            with preserved_rng():
                for source, _ in self._sources.values():
                    source.try_on(Batch([prompt] * samples, trial, state))
        except UserError as error:
            raise UserError(f"{error} (This was a trial, on the response {text!r:.40}.)") from None

    @contextmanager
    def scoring_ahead(self, seed: int) -> Iterator[Callable[[Group], None]]:
        """Yields a function that starts to score one group. `score`, called in the block, takes up the results."""

        def start(group: Group) -> None:
            for source, _ in self._sources.values():
                source.start(Batch([group.prompt] * len(group.samples), group.samples, seed=seed))

        try:
            yield start
        except BaseException:
            self.close()  # or the calls that were started would be waited for
            raise

    def score(self, groups: Sequence[Group], state: Any = None, seed: int = 0, models_only: bool = False) -> None:
        """As in TRL, a source that gives None is left out of the sum. With none left, the sample is unscored."""
        samples = [sample for group in groups for sample in group.samples]
        if not samples or not self._sources:
            return
        batch = Batch([group.prompt for group in groups for _ in group.samples], samples, state, seed)
        if models_only:
            for classifier in self.classifiers:
                classifier(batch)
            return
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
        for name, (_, weight) in self._sources.items():
            for sample, (score, extras) in zip(samples, results[name], strict=True):
                sample.rewards[name] = score
                sample.extras |= {f"{name}/{key}": value for key, value in extras.items()}
                if score is not None:
                    sample.reward = (sample.reward or 0.0) + weight * score

    def close(self) -> None:
        for source, _ in self._sources.values():
            source.close()


def _source(config: RewardConfig, trust_remote_code: bool) -> Source:
    if config.model:
        return ClassifierReward(config, trust_remote_code)
    if config.url:
        return ServerReward(config)
    return GraderReward(config) if config.fn in GRADERS else FunctionReward(str(config.fn), config)
