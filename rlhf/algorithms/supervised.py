"""What sft, reward-model and dpo have in common: a step is one update on a batch of examples."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from rlhf.algorithms.interface import StepReport
from rlhf.distributed.ranks import Ranks
from rlhf.learner.outputs import LogprobModel, Outputs
from rlhf.rollout.records import Record, gather_records
from rlhf.types import Batch, Group, Metrics, Role, Trajectory, trajectories_of

_LOGGED_HELD_OUT = 256  # examples of a set


@dataclass(frozen=True)
class Examples:
    """A minibatch of examples or pairs, which is this rank's share of a batch."""

    groups: Sequence[Group]
    update: int = 0
    total: float = 1.0  # the number of tokens or pairs on all ranks, over which the loss is a mean
    reference_logprobs: dict[int, Tensor] = field(default_factory=dict)  # of each sample's actions, by its index
    kl: float = 0.0  # KTO's estimate over the whole batch
    role: Role = "policy"

    @cached_property
    def trajectories(self) -> list[Trajectory]:
        """The two sides of a pair must be in one micro-batch, since its loss needs both."""
        return [
            replace(trajectory, joins_previous=True) if number and len(group.samples) > 1 else trajectory
            for group in self.groups
            for number, trajectory in enumerate(trajectories_of(group.samples))
        ]

    def groups_in(self, rows: slice) -> list[Group]:
        """Returns the groups of `trajectories[rows]`."""
        owners = [number for number, group in enumerate(self.groups) for _ in trajectories_of(group.samples)]
        return [self.groups[number] for number in dict.fromkeys(owners[rows])]


class Supervised(ABC):
    """An `Algorithm`. A method gives its loss, and each example's figures."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._records: dict[int, Record] = {}
        self._source_metrics: Metrics = {}

    @abstractmethod
    def loss(self, minibatch: Examples, rows: slice, outputs: Outputs) -> Tensor: ...

    @abstractmethod
    def figures(self, examples: Examples, outputs: Outputs) -> dict[str, Tensor]:
        """Each has the shape (examples,). One is "loss"."""

    def weight_of(self, group: Group) -> int:
        """Returns an example's weight in the mean of the loss."""
        return 1

    def scored_across_ranks(self, examples: Examples) -> Examples:
        """Returns the examples with what the loss needs from a frozen model."""
        return examples

    def prepare(self, batch: Batch) -> list[Examples]:
        self._source_metrics = batch.metrics
        total = self._ranks.all_reduce_sums({"total": sum(map(self.weight_of, batch.groups))})["total"]
        return [self.scored_across_ranks(Examples(batch.groups, batch.step - 1, total))]

    def check_before_update(self, minibatch: Examples, outputs: Outputs) -> None:
        """No sampler has to be checked, so this only keeps the figures."""
        self._records = self._records_of(minibatch, outputs)

    def finish_step(self) -> StepReport:
        means = _means(self._ranks.all_reduce_sums(_weighted_sums(self._records.values())))
        return StepReport(
            {f"train/{name}": value for name, value in means.items()} | self._source_metrics,
            {index: _logged(record) for index, record in self._records.items()},
        )

    def evaluate_across_ranks(
        self, batches: Iterable[list[Group]], policy: LogprobModel
    ) -> tuple[Metrics, list[Record]]:
        records, sums = list[Record](), Counter[tuple[str, str]]()
        for groups in batches:
            examples = self.scored_across_ranks(Examples(groups))
            new = self._records_of(examples, Outputs.joined(policy.forward(examples.trajectories, 1.0)))
            sums.update(_weighted_sums(new.values()))
            if self._ranks.broadcast_object(len(records) < _LOGGED_HELD_OUT):
                records += map(_logged, gather_records(new, self._ranks))
        return _means(self._ranks.all_reduce_sums(sums)), records[:_LOGGED_HELD_OUT]

    def state(self) -> dict[str, float]:
        return {}

    def load_state(self, state: dict[str, float]) -> None:  # noqa: B027
        """Does nothing, since these methods keep no state."""

    def _records_of(self, examples: Examples, outputs: Outputs) -> dict[int, Record]:
        figures = (
            {name: values.tolist() for name, values in self.figures(examples, outputs).items()}
            if examples.groups
            else {}
        )
        records = {}
        for number, group in enumerate(examples.groups):
            prompt, first = group.prompt, group.samples[0]
            record: Record = {"row": prompt.row, "prompt": prompt.content, "response": first.text, "reward": None}
            optional = {
                "rejected": group.samples[1].text if group.samples[1:] else None,
                "source": prompt.logged_source,
                "images": [file.source for file in prompt.images.files] if prompt.images else None,
            }
            record |= {key: value for key, value in optional.items() if value is not None}
            record |= {"tokens": sum(sample.action_count for sample in group.samples), "weight": self.weight_of(group)}
            records[first.index] = record | {"figures": {name: values[number] for name, values in figures.items()}}
        return records


def _weighted_sums(records: Iterable[Record]) -> dict[tuple[str, str], float]:
    """For each metric, the sum of its weighted values and that of their weights."""
    sums: dict[tuple[str, str], float] = defaultdict(float)
    for record in records:
        of_source = {f"loss/source/{record['source']}": record["figures"]["loss"]} if record.get("source") else {}
        for name, value in (record["figures"] | of_source).items():
            sums["total", name] += record["weight"] * value
            sums["weight", name] += record["weight"]
    return sums


def _means(sums: Mapping[tuple[str, str], float]) -> Metrics:
    return {name: total / sums["weight", name] for (part, name), total in sums.items() if part == "total"}


def _logged(record: Record) -> Record:
    return {key: value for key, value in record.items() if key not in ("weight", "figures")} | record["figures"]
