"""Sequence parallelism, after DeepSpeed-Ulysses (Jacobs et al. 2023): each rank runs a part of a pack's tokens.

Only attention looks across tokens. Around it the ranks trade tokens for heads, so each attends over the whole row, with
its shared prompts, for some of the heads. At the end, each action's outputs go to the rank whose trajectory it is.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlhf.distributed.deepspeed_compat import all_to_all_rows, ulysses_all_to_all
from rlhf.distributed.ranks import Ranks
from rlhf.learner.packing import Pack, Penalty, Segment, Segments, sent_to
from rlhf.models.experts import UNKNOWN

Attention = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]  # of the query, the key, the value and any sinks


def own_part(pack: Pack, owners: Sequence[int], ranks: Ranks) -> Pack:
    """Returns this rank's run of the tokens, and the actions that they predict. `owners` has each trajectory's rank."""
    assert pack.segments is not None
    device, length = pack.input_ids.device, math.ceil(pack.input_ids.shape[1] / ranks.size)
    padding = length * ranks.size - pack.input_ids.shape[1]
    tokens = slice(ranks.rank * length, (ranks.rank + 1) * length)
    segments = Segments(*pack.segments, *[Segment(padding, None)] * bool(padding))
    segments.ranks = ranks

    runs_on = pack.sources.cpu() // length  # for each action, as is the next
    owner = torch.tensor(owners).repeat_interleave(torch.tensor(pack.action_counts))
    here, mine = (runs_on == ranks.rank).nonzero()[:, 0], runs_on[owner == ranks.rank]
    sent, received = (of_actions.bincount(minlength=ranks.size).tolist() for of_actions in (owner[here], mine))
    order = sent_to(device, mine.argsort(stable=True).argsort())

    def to_owners(rows: Tensor) -> Tensor:
        return all_to_all_rows(rows[: len(here)], sent, received, ranks)[order]

    # A rank may have no action, and must still run the head. So each runs one more, which `to_owners` drops.
    actions = [*here.tolist(), 0] if len(owner) else []
    rows = sent_to(device, torch.tensor(actions, dtype=torch.long))
    return replace(
        pack,
        input_ids=pad(pack.input_ids, (0, padding))[:, tokens],
        position_ids=pad(pack.position_ids, (0, padding))[:, tokens],
        segments=segments,
        sources=(pack.sources[rows] - tokens.start).clamp(0, length - 1),
        targets=pack.targets[rows],
        action_counts=[count for count, rank in zip(pack.action_counts, owners, strict=True) if rank == ranks.rank],
        experts=None if pack.experts is None else pad(pack.experts, (0, 0, 0, 0, 0, padding), value=UNKNOWN)[tokens],
        penalty=pack.penalty and Penalty(pack.penalty.factor, [pack.penalty.seen[action] for action in actions]),
        sampling_masks=pack.sampling_masks and [pack.sampling_masks[action] for action in actions],
        teacher_states=None if pack.teacher_states is None else pack.teacher_states[rows],
        top_ids=None if pack.top_ids is None else pack.top_ids[rows],
        to_owners=to_owners,
    )


def over_whole_row(
    attention: Attention, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, ranks: Ranks
) -> Tensor:
    """Takes (1, heads, this rank's tokens, width), and gives (1, this rank's tokens, heads, width)."""
    copies = ranks.size // math.gcd(key.shape[1], ranks.size)  # so that the key heads divide among the ranks too
    if copies > 1:
        key, value = key.repeat_interleave(copies, dim=1), value.repeat_interleave(copies, dim=1)
    query, key, value = (
        ulysses_all_to_all(tensor.transpose(1, 2), ranks, to_whole_sequence=True).transpose(1, 2)
        for tensor in (query, key, value)
    )
    output = attention(query, key, value, None if sinks is None else sinks.chunk(ranks.size)[ranks.rank])
    return ulysses_all_to_all(output, ranks, to_whole_sequence=False)
