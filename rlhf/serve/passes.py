"""Running several clients' forward and backward passes as one batch, over all ranks."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.distributed.ranks import Ranks
from rlhf.errors import UserError
from rlhf.learner.multi_lora import MultiLoraLearner
from rlhf.serve.jobs import Datum, Pass
from rlhf.types import Adapter, Trajectory


class PassResult(NamedTuple):
    logprobs: list[Tensor]  # of each datum. Only rank 0 has them.
    loss: float
    gradient: Tensor | None  # summed over the ranks


class _Row(NamedTuple):
    number: int  # of its pass
    datum: Datum
    trajectory: Trajectory


def run_passes_across_ranks(
    learner: MultiLoraLearner, passes: Mapping[int, Pass], adapters: Mapping[int, Adapter | None], ranks: Ranks
) -> dict[int, PassResult | UserError]:
    """Every rank is given all the passes. One that fails in the batch runs again alone, as it may not be at fault."""
    try:
        results = _run_batch(learner, passes, adapters, ranks)
    except UserError:  # the learner has tried every smaller plan
        error = UserError("The server ran out of memory on a single datum of this request. Send shorter ones.")
        results = dict.fromkeys(passes, error)
    for number, result in results.items():
        if isinstance(result, UserError) and len(passes) > 1:
            results[number] = run_passes_across_ranks(learner, {number: passes[number]}, adapters, ranks)[number]
    return results


def _run_batch(
    learner: MultiLoraLearner, passes: Mapping[int, Pass], adapters: Mapping[int, Adapter | None], ranks: Ranks
) -> dict[int, PassResult | UserError]:
    trained, scored = list[tuple[int, _Row]](), list[tuple[int, _Row]]()  # each row with its place in its pass
    for number, job in passes.items():
        for place, datum in enumerate(job.data):
            has_gradient = job.backward and job.loss and job.loss.has_gradient(datum.inputs)
            (trained if has_gradient else scored).append(
                (place, _Row(number, datum, _trajectory(datum, adapters[number])))
            )
    trained, scored = _own_share(trained, ranks), _own_share(scored, ranks)

    def loss_of(row: _Row, logprobs: Tensor) -> Tensor:
        loss = passes[row.number].loss
        return loss(logprobs, row.datum.inputs) if loss else logprobs.new_zeros(())

    logprobs = learner.logprobs([row.trajectory for _, row in scored])
    logprobs += learner.logprobs(
        [row.trajectory for _, row in trained], lambda index, own: loss_of(trained[index][1], own)
    )

    by_place: dict[int, dict[int, Tensor]] = {number: {} for number in passes}
    losses = dict.fromkeys(map(str, passes), 0.0)
    for (place, row), own in zip(scored + trained, logprobs, strict=True):
        by_place[row.number][place] = own.clone()  # or the whole micro-batch would be sent with it
        losses[str(row.number)] += loss_of(row, own).item() if own.isfinite().all() else torch.nan
    losses, by_rank = ranks.all_reduce_sums(losses), ranks.gather(by_place)

    results: dict[int, PassResult | UserError] = {}
    for number, job in passes.items():
        adapter, loss = adapters[number], losses[str(number)]
        gradient = ranks.all_reduce(_take_gradient(adapter)) if job.backward and adapter else None
        if torch.tensor(loss).isfinite() and (gradient is None or gradient.sum().isfinite()):
            found = {place: own for of_rank in by_rank for place, own in of_rank[number].items()}
            results[number] = PassResult([found[place] for place in sorted(found)], loss, gradient)
        else:
            results[number] = UserError(
                "The loss or its gradient is not finite, so this request added nothing to the gradient. Check the "
                "size of its logprobs, advantages and weights, and of the learning rate."
            )
    return results


def _trajectory(datum: Datum, adapter: Adapter | None) -> Trajectory:
    """The prompt ends where the loss's inputs are first other than 0. Neighbours with the same prompt share it."""
    starts = [int(values.nonzero()[0]) for values in datum.inputs.values() if values.any()]
    prompt_length = min(starts, default=0) + 1
    prompt, response = datum.tokens[:prompt_length], [*datum.tokens[prompt_length:], 0]  # the last token is no input
    tree = None if starts else 0  # with no sign of where the prompt ends, any common start is shared
    return Trajectory(prompt, response, [], [], "length", tree=tree, adapter=adapter, targets=datum.targets)


def _own_share(rows: Sequence[tuple[int, _Row]], ranks: Ranks) -> list[tuple[int, _Row]]:
    """This rank's run of the rows, which has about as many tokens as the other ranks' have."""
    starts = [0, *accumulate(len(row.datum.tokens) for _, row in rows)]
    return [row for row, start in zip(rows, starts, strict=False) if start * ranks.size // starts[-1] == ranks.rank]


def _take_gradient(adapter: Adapter) -> Tensor:
    gradient, adapter.weights.grad = adapter.weights.grad, None
    return torch.zeros_like(adapter.weights) if gradient is None else gradient
