"""What sft, reward-model and dpo have in common: a step is one update on a batch of examples."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from rlhf.algorithms.interface import StepReport
from rlhf.distributed.ranks import Ranks
from rlhf.learner.outputs import LogprobModel, Outputs
from rlhf.rollout.records import Record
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
        self._records: list[Record] = []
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
        self._records = self._gather_records(minibatch, outputs)

    def finish_step(self) -> StepReport:
        means = self._ranks.broadcast_object(_means(self._records))
        return StepReport(
            {f"train/{name}": value for name, value in means.items()} | self._source_metrics, _logged(self._records)
        )

    def evaluate_across_ranks(
        self, batches: Iterable[list[Group]], policy: LogprobModel
    ) -> tuple[Metrics, list[Record]]:
        records: list[Record] = []
        for groups in batches:
            examples = self.scored_across_ranks(Examples(groups))
            new = self._gather_records(examples, Outputs.joined(policy.forward(examples.trajectories, 1.0)))
            is_logged = len(records) < _LOGGED_HELD_OUT
            records += [
                record if is_logged else {key: record.get(key) for key in ("weight", "figures", "source")}
                for record in new
            ]
        return self._ranks.broadcast_object(_means(records)), _logged(records[:_LOGGED_HELD_OUT])

    def state(self) -> dict[str, float]:
        return {}

    def load_state(self, state: dict[str, float]) -> None:  # noqa: B027
        """Does nothing, since these methods keep no state."""

    def _gather_records(self, examples: Examples, outputs: Outputs) -> list[Record]:
        figures = (
            {name: values.tolist() for name, values in self.figures(examples, outputs).items()}
            if examples.groups
            else {}
        )
        numbered = []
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
            numbered.append(
                (first.index, record | {"figures": {name: values[number] for name, values in figures.items()}})
            )
        gathered = [pair for of_rank in self._ranks.gather(numbered) for pair in of_rank]
        return [record for _, record in sorted(gathered, key=lambda pair: pair[0])]


def _means(records: Sequence[Record]) -> Metrics:
    def mean(own: Sequence[Record], name: str) -> float:
        return sum(record["weight"] * record["figures"][name] for record in own) / sum(
            record["weight"] for record in own
        )

    means = {name: mean(records, name) for name in records[0]["figures"]} if records else {}
    for source in dict.fromkeys(filter(None, (record.get("source") for record in records))):
        means[f"loss/source/{source}"] = mean([record for record in records if record.get("source") == source], "loss")
    return means


def _logged(records: Sequence[Record]) -> list[Record]:
    return [
        {key: value for key, value in record.items() if key not in ("weight", "figures")} | record["figures"]
        for record in records
    ]
