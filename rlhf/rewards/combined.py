"""Several reward sources, weighted and summed."""

from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any

from rlhf.config.schema import RewardConfig
from rlhf.data.columns import Row
from rlhf.errors import UserError
from rlhf.rewards.classifier import ClassifierReward
from rlhf.rewards.functions import FunctionReward, import_function
from rlhf.rewards.graders import GRADERS
from rlhf.types import Group, Prompt, Sample

Source = Callable[[Sequence[Prompt], Sequence[Sample], Any], Sequence[float | None]]
_METRIC_NAMES = ("mean", "std", "min", "max", "unscored", "flat_groups")  # under reward/, beside the sources


class Rewards:
    def __init__(
        self, sources: Sequence[RewardConfig | Callable[..., Any]], rows: Sequence[Row], trust_remote_code: bool
    ) -> None:
        if not sources:
            raise UserError("There is no reward. Set reward.fn or reward.model.")
        columns = list(dict.fromkeys(name for row in rows for name in row.columns))
        self._sources: dict[str, tuple[Source, float]] = {}
        for given in sources:
            config = given if isinstance(given, RewardConfig) else RewardConfig(fn=_name_of(given))
            name = self._free_name(config.name or PurePath(config.model or config.fn or "").name.rpartition(":")[2])
            source: Source
            if callable(given):
                source = FunctionReward(given, name, False, columns)
            elif config.fn is None:
                source = ClassifierReward(config, trust_remote_code)
            elif config.fn in GRADERS:
                source = _grader(config.fn, rows)
            else:
                source = FunctionReward(import_function(config.fn), name, config.on_error == "skip", columns)
            self._sources[name] = source, config.weight
        self.classifiers = [source for source, _ in self._sources.values() if isinstance(source, ClassifierReward)]

    def _free_name(self, name: str) -> str:
        taken = {*self._sources, *_METRIC_NAMES}
        return next(n for n in (name, *(f"{name}_{i}" for i in range(2, len(taken) + 2))) if n not in taken)

    def score(self, groups: Sequence[Group], trainer_state: Any) -> None:
        """As in TRL, a source that gives None is left out of the sum. With none left, the sample is unscored."""
        prompts = [group.prompt for group in groups for _ in group.samples]
        samples = [sample for group in groups for sample in group.samples]
        if not samples:
            return
        for name, (source, weight) in self._sources.items():
            for sample, score in zip(samples, source(prompts, samples, trainer_state), strict=True):
                sample.rewards[name] = score
                if score is not None:
                    sample.reward = (sample.reward or 0.0) + weight * score


def needs_answers(sources: Sequence[RewardConfig | Callable[..., Any]]) -> bool:
    return any(isinstance(source, RewardConfig) and source.fn in GRADERS for source in sources)


def _name_of(function: Any) -> str:
    if not callable(function):
        raise UserError(f"reward must be a function or a list of functions, not {function!r:.60}.")
    function = getattr(function, "func", function)  # functools.partial
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def _grader(name: str, rows: Sequence[Row]) -> Source:
    grade = GRADERS[name]
    for row in rows:
        try:
            grade("", row.answer)
        except UserError as error:
            raise UserError(f"{row.place}: reward.fn={name} cannot grade this row: {error}.") from None
    return lambda prompts, samples, _: [grade(s.text, p.answer) for p, s in zip(prompts, samples, strict=True)]
