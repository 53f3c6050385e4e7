"""PromptReader: reads an RL run's prompts, and checks each row against the reward and the environment of its set."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from rlhf.config.datasets import DataSet, naming_the_set
from rlhf.config.schema import Config
from rlhf.data.columns import Row, parse_row, raw_rows
from rlhf.data.images import ImageReader
from rlhf.data.order import dataset_names
from rlhf.data.prompt_set import PromptSet, batches, build_prompts
from rlhf.data.tables import folded
from rlhf.data.unused_columns import name_unused_fields
from rlhf.envs.spec import EnvSpec, rows_of_environment
from rlhf.rewards.combined import Rewards
from rlhf.train.preflight import check_mixture, datasets_by_key
from rlhf.types import Tokenizer
from rlhf.utils.console import warn


@dataclass(frozen=True)
class PromptReader:
    """`rewards` and `specs` go by the sets' keys in the config. A set with no episodes is not in `specs`."""

    config: Config
    rewards: Mapping[str, Rewards]
    specs: Mapping[str, EnvSpec]

    def read(self, tokenizer: Tokenizer, limit: int, reader: ImageReader | None) -> dict[str, PromptSet]:
        """Returns the prompts of data.train, and those of each held-out set, by their keys."""
        sets, needs_answers = {}, {key: rewards.needs_answers for key, rewards in self.rewards.items()}
        for key, datasets in datasets_by_key(self.config).items():
            sets[key] = self._read_set(key, datasets, needs_answers, tokenizer, limit, reader)
        check_mixture(self.config, sets["data.train"].dataset_sizes)
        self.check_rewards(sets)
        shapes = _shapes(sets)
        in_use = {name for key, of_set in shapes.items() for name in self._columns_in_use(key, of_set)}
        name_unused_fields(itertools.chain(*shapes.values()), tokenizer, self.config.data, reader is not None, in_use)
        for key, rewards in self.rewards.items():
            if rewards.needs_answers and not needs_answers[key] and not self._needs_reward(key):
                # Beside an environment, only the last row can tell whether the data sources' graders apply.
                for batch in batches(prompt for prompt in itertools.chain(*sets.values()) if prompt.dataset == key):
                    rewards.check_answers([Row(one.row, one.content, one.columns, one.answer) for one in batch])
        _warn_of_overlap(sets)
        return sets

    def read_held_out(
        self, dataset: DataSet, tokenizer: Tokenizer, limit: int, reader: ImageReader | None
    ) -> PromptSet:
        """Reads further rows for one of the run's sets, which `Trainer.evaluate` was given."""
        (datasets,) = datasets_by_key(self.config, [dataset]).values()
        needs_answers = {dataset.key: self.rewards[dataset.key].needs_answers}
        prompts = self._read_set("the rows to evaluate", datasets, needs_answers, tokenizer, limit, reader)
        self.rewards[dataset.key].check(list(prompts.shapes.values()), self._needs_reward(dataset.key))
        return prompts

    def _read_set(
        self,
        name: str,
        datasets: Sequence[DataSet],
        needs_answers: Mapping[str, bool],
        tokenizer: Tokenizer,
        limit: int,
        reader: ImageReader | None,
    ) -> PromptSet:
        rows, check = self._rows(datasets, needs_answers), partial(self._check_rows, datasets)
        prompts = build_prompts(rows, tokenizer, self.config.data, limit, name, check, reader)
        prompts.dataset_names, prompts.dataset_keys = dataset_names(datasets), [dataset.key for dataset in datasets]
        prompts.is_held_out = name != "data.train"
        return prompts

    def check_rewards(self, sets: Mapping[str, PromptSet]) -> None:
        """Shows each reward a row of each shape, from all the sets that it scores."""
        shapes = _shapes(sets)
        for key, rewards in self.rewards.items():
            rows = [row for other, of_set in shapes.items() if self.rewards[other] is rewards for row in of_set]
            with naming_the_set(key):
                rewards.check(rows, self._needs_reward(key))

    def _rows(self, datasets: Sequence[DataSet], needs_answers: Mapping[str, bool]) -> Iterator[Row]:
        data = self.config.data
        for number, dataset in enumerate(datasets):
            spec = self.specs.get(dataset.key)
            needs_prompt = spec is None or spec.needs_a_reward  # what can give the reward can also make the prompt
            for place, row in raw_rows(dataset.paths, data) if dataset.paths else rows_of_environment(dataset):
                parsed = parse_row(place, row, data, needs_answers[dataset.key], needs_prompt=needs_prompt)
                yield parsed._replace(origin=number)

    def _check_rows(self, datasets: Sequence[DataSet], rows: list[Row]) -> None:
        for number, members in itertools.groupby(rows, key=lambda row: row.origin):
            key, of_set = datasets[number].key, list(members)
            if self._needs_reward(key):
                self.rewards[key].choose_default(of_set)
            self.rewards[key].check_answers(of_set)
            for row in of_set if key in self.specs else ():
                self.specs[key].environment_for(row.place, row.columns)

    def _needs_reward(self, key: str) -> bool:
        return self.config.algo.advantage != "none" and (key not in self.specs or self.specs[key].needs_a_reward)

    def _columns_in_use(self, key: str, rows: Sequence[Row]) -> set[str]:
        """The columns that a set's reward or environment may read."""
        if (
            key in self.specs
            or self.rewards[key].reads_any_column
            or self.config.data.chooser
            or "row" in self.config.asked
        ):
            return {folded(name) for row in rows for name in row.unused}
        return self.rewards[key].own_columns | {folded(self.config.teacher.hint or "")}


def _shapes(sets: Mapping[str, PromptSet]) -> dict[str, list[Row]]:
    """A row of each shape, by the key of its data set."""
    shapes: dict[str, list[Row]] = {}
    for prompts in sets.values():
        for row in prompts.shapes.values():
            shapes.setdefault(prompts.dataset_keys[row.origin], []).append(row)
    return shapes


def _warn_of_overlap(sets: Mapping[str, PromptSet]) -> None:
    held_out = [text for key, prompts in sets.items() if key != "data.train" for text in prompts.text_hashes]
    in_both = set(held_out).intersection(sets["data.train"].text_hashes)
    if leaked := sum(text in in_both for text in held_out):
        warn(f"{leaked} of the {len(held_out)} prompts of data.eval are in data.train too.")
