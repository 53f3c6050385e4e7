"""Expert parallelism: each rank keeps some of a layer's experts, and the tokens travel to them.

The model keeps its own router and its own names, so routing replay, the sync and the checkpoints work as without it.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from rlhf.distributed.deepspeed_compat import (
    all_to_all_rows,
    exchange_token_counts,
    expert_ranks,
    full_shape,
    own_experts_of,
)
from rlhf.distributed.ranks import Ranks
from rlhf.models.experts import stacked_experts
from rlhf.types import Model


def split_experts(model: Model, ranks: Ranks) -> None:
    """Leaves this rank its share of the experts. A model beside the policy whose experts do not divide keeps all."""
    for experts in stacked_experts(model) if ranks.size > 1 else ():
        if not is_split(experts) and experts.num_experts % ranks.size == 0:  # type: ignore[operator]
            for name, stacked in list(experts.named_parameters(recurse=False)):
                setattr(experts, name, own_experts_of(stacked, ranks))
            experts.forward = partial(_forward, experts, experts.forward, ranks)  # type: ignore[method-assign]


def is_split(module: nn.Module) -> bool:
    return any(expert_ranks(weight).size > 1 for weight in module.parameters(recurse=False))


@torch.compiler.disable  # the number of tokens that arrive differs in every pass
def _forward(
    experts: nn.Module,
    run: Callable[[Tensor, Tensor, Tensor], Tensor],
    ranks: Ranks,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """`hidden_states` is (tokens, width). The others are (tokens, experts for each token)."""
    weight = next(experts.parameters())
    own_count, count = len(weight), full_shape(weight)[0]
    if own_count == count:  # all are gathered, as while the hf engine generates
        return run(hidden_states, top_k_index, top_k_weights)

    # A copy of a token goes to each of its experts. In the order of the experts, they are in that of the ranks too.
    order = top_k_index.flatten().argsort(stable=True)
    sent, received, received_by_expert = exchange_token_counts(top_k_index, count, ranks)
    copies = hidden_states[order // top_k_index.shape[1]]
    arrived = all_to_all_rows(copies, sent, received, ranks)
    of_each_rank = torch.arange(own_count, device=order.device).repeat(ranks.size)
    chosen = of_each_rank.repeat_interleave(received_by_expert.flatten(), output_size=len(arrived))

    # One more row keeps the batch from being empty, since ZeRO waits for every weight's gradient.
    arrived, chosen = nn.functional.pad(arrived, (0, 0, 0, 1)), nn.functional.pad(chosen, (0, 1))[:, None]
    experts.num_experts = own_count  # type: ignore[assignment]
    try:
        outputs = run(arrived, chosen, top_k_weights.new_ones(chosen.shape))[:-1]
    finally:
        experts.num_experts = count  # type: ignore[assignment]

    returned = all_to_all_rows(outputs, received, sent, ranks)
    by_token = returned[order.argsort()].unflatten(0, top_k_index.shape)
    return (by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
