"""Reading the rows that `Trainer.evaluate` is given, as the run reads its own."""

from collections.abc import Mapping
from dataclasses import replace

from rlhf.config.datasets import DataSet, held_out_sets, training_sets
from rlhf.config.schema import Config
from rlhf.data.example_set import ExampleSet
from rlhf.data.prompt_set import PromptSet
from rlhf.distributed.stop import raise_on_all_ranks
from rlhf.errors import UserError, nearest
from rlhf.train.arguments import sources_of
from rlhf.train.run import TrainingRun


def read_given_rows_across_ranks(run: TrainingRun, rows: object) -> dict[str, PromptSet | ExampleSet]:
    """`rows` is one set, or a mapping of named sets. The first rank's are the ones that count."""
    sets = {}
    with raise_on_all_ranks(run.ranks):
        if run.ranks.rank == 0:
            if isinstance(rows, Mapping) and {"prompt", "messages", "question"} & rows.keys():
                raise UserError("evaluate takes a list of rows, or a mapping of named sets, but was given one row.")
            for name, of_set in rows.items() if isinstance(rows, Mapping) else [("", rows)]:
                dataset = replace(_set_like(run.config, str(name)), paths=sources_of(str(name) or "rows", of_set))
                sets[str(name)] = run.task.read_held_out(dataset)
            if not sets:
                raise UserError("evaluate was given no rows.")
    for_the_others = {name: own.figures() if isinstance(own, ExampleSet) else own for name, own in sets.items()}
    received = run.ranks.broadcast_object(for_the_others)
    longest = max(own.longest for own in received.values())
    if not run.config.trains_on_examples:
        longest += run.config.eval.max_tokens or run.config.rollout.max_tokens
    with raise_on_all_ranks(run.ranks):
        for runner in run.models.runners:
            runner.check_length(longest)
    return sets or received


def _set_like(config: Config, name: str) -> DataSet:
    """The run's set of this name, whose reward and environment the rows get, or else one with the top level's."""
    sets = [*held_out_sets(config), *training_sets(config)]
    named = [dataset for dataset in sets if name and dataset.name == name]
    plain = [dataset for dataset in sets if not (dataset.has_own_reward or dataset.has_own_env)]
    if not (named or plain):
        names = [dataset.name for dataset in sets]
        raise UserError(
            "Each of the run's sets has its own reward or environment, so give evaluate its rows under the name of "
            f"one, as in {{'{names[0]}': rows}}.{nearest(name, names)}"
        )
    return (named or plain)[0]
