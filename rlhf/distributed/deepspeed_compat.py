"""The only file that touches DeepSpeed's internals. tests/test_compat.py names any that an upgrade has removed.

The functions on tensors also take ones that ZeRO-3 has not sharded, and then do nothing.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from rlhf.distributed import groups
from rlhf.distributed.ranks import ALONE, Ranks
from rlhf.utils.torch_compat import forward_hooks_silenced

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

_COLLECTIVES = (
    *("all_reduce", "all_reduce_coalesced", "reduce", "reduce_scatter", "reduce_scatter_tensor", "broadcast"),
    *("all_gather", "all_gather_into_tensor", "all_gather_coalesced", "all_to_all", "all_to_all_single", "barrier"),
)


@contextmanager
def started_deepspeed() -> Iterator[ModuleType]:
    """Yields the `deepspeed` module, joined to our process group."""
    import deepspeed

    # On CPU, DeepSpeed would spend 40 s and a C++ compiler on an all-reduce that only its own launcher turns on.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    groups.initialize()  # without a group to join, DeepSpeed would look for MPI
    with groups.launcher_environment():
        deepspeed.init_distributed()
        yield deepspeed


def keys_of_section(name: str) -> set[str]:
    """The keys that DeepSpeed knows in one of the sections of its config that it is not asked to check."""
    from deepspeed.runtime.config import get_pipeline_config
    from deepspeed.runtime.precision_config import DeepSpeedFP16Config
    from deepspeed.runtime.tensor_parallel.config import TPTrainingConfig

    if model := {"fp16": DeepSpeedFP16Config, "tensor_parallel": TPTrainingConfig}.get(name):
        return {key for field, info in model.model_fields.items() for key in (field, info.alias) if key}
    return set(get_pipeline_config({})) if name == "pipeline" else {"type", "params", "legacy_fusion"}


def is_sharded(item: Tensor | nn.Module) -> bool:
    return hasattr(item, "ds_id")


def is_flattened(tensor: Tensor) -> bool:
    """Whether the tensor is a view of the flat buffer of ZeRO-1 or ZeRO-2."""
    return hasattr(tensor, "_hp_mapping")


def expert_ranks(tensor: Tensor) -> Ranks:
    """The ranks over which a stack of experts is split. ZeRO-3 knows only this rank's experts, and shards those."""
    return getattr(tensor, "expert_ranks", ALONE)


def full_numel(tensor: Tensor) -> int:
    return getattr(tensor, "ds_numel", tensor.numel()) * expert_ranks(tensor).size


def full_shape(tensor: Tensor) -> tuple[int, ...]:
    shape = tuple(getattr(tensor, "ds_shape", tensor.shape))
    return (shape[0] * expert_ranks(tensor).size, *shape[1:]) if shape else ()


def padded_shard(tensor: Tensor) -> Tensor | None:
    """The tensor in which ZeRO-3 keeps this rank's part of a parameter."""
    return getattr(tensor, "ds_tensor", None)


def own_shard(tensor: Tensor) -> Tensor:
    """The part that this rank holds, without the padding. An unsharded tensor is returned whole."""
    shard = padded_shard(tensor)
    if shard is None:
        return tensor.detach()
    return shard.detach()[: len(_shard_span(tensor, len(shard)))]


def _shard_span(tensor: Tensor, padded_size: int) -> range:
    """Where this rank's ZeRO-3 shard lies in the whole, flattened parameter."""
    experts = expert_ranks(tensor)
    own_experts = range(full_numel(tensor))[experts.rank * tensor.ds_numel :][: tensor.ds_numel]  # type: ignore[attr-defined]
    return own_experts[groups.rank() // experts.size * padded_size :][:padded_size]


@contextmanager
def gathered(tensors: Iterable[Tensor], write: bool = False) -> Iterator[None]:
    """Makes sharded tensors whole for the length of the block. With `write`, rank 0's changes to them are kept.

    Every rank must call this with the same tensors.
    """
    sharded = list({id(tensor): tensor for tensor in tensors if is_sharded(tensor)}.values())
    if not sharded:
        yield
        return
    from deepspeed.runtime.zero import GatheredParameters

    with GatheredParameters(sharded, modifier_rank=0 if write else None), ExitStack() as undo:
        for tensor in sharded:
            if expert_ranks(tensor).size > 1:
                undo.enter_context(_with_all_experts(tensor, write))
        yield


@contextmanager
def _with_all_experts(tensor: Tensor, write: bool) -> Iterator[None]:
    ranks, own = expert_ranks(tensor), tensor.data
    whole = own.new_empty(full_shape(tensor))
    torch.distributed.all_gather_into_tensor(whole, own.contiguous(), ranks.tensor_group)
    tensor.data = whole
    try:
        yield
        if write:  # ZeRO-3 then passes the first set's experts on to the other sets
            own.copy_(ranks.broadcast(tensor.data).chunk(ranks.size)[ranks.rank])
    finally:
        tensor.data = own


def own_experts_of(stacked: nn.Parameter, ranks: Ranks) -> nn.Parameter:
    """Returns this rank's part of a stack of experts, marked as DeepSpeed's AutoEP marks its own.

    ZeRO-3 then shards it, and averages its gradient, over the ranks that have the same experts.
    """
    with started_deepspeed() as deepspeed:
        name = f"ep_size_{ranks.size}"
        deepspeed.utils.groups._create_expert_and_data_parallel(ranks.size)  # of consecutive ranks, as ours are
    with gathered([stacked]):
        own = nn.Parameter(stacked.data.chunk(ranks.size)[ranks.rank].clone(), stacked.requires_grad)
    vars(own).update(
        expert_ranks=ranks,
        allreduce=False,  # or the engine would start by giving every rank the experts of rank 0
        group_name=name,
        ds_zero_placement_family="autoep_expert",
        ds_zero_partition_group_name=name,
        ds_zero_partition_process_group=deepspeed.utils.groups._get_expert_data_parallel_group(name),
    )
    if is_sharded(stacked):
        stacked.convert_to_zero_parameters([own])  # type: ignore[attr-defined]
        vars(stacked).clear()  # its closures form cycles, which would keep its shard until the next collection
    return own


def exchange_token_counts(chosen: Tensor, experts: int, ranks: Ranks) -> tuple[list[int], list[int], Tensor]:
    """How many tokens go to each rank and come from each, and the latter by rank and by this rank's expert."""
    from deepspeed.module_inject.auto_ep_layer import compute_split_plan

    plan = compute_split_plan(chosen, experts, ranks.size, experts // ranks.size, ranks.tensor_group)
    return plan.input_splits, plan.output_splits, plan.local_counts_by_source


def all_to_all_rows(rows: Tensor, sent: list[int], received: list[int], ranks: Ranks) -> Tensor:
    """Sends the next `sent[r]` rows of a matrix to each rank r, and returns those that arrive. It has a gradient."""
    from deepspeed.module_inject.auto_ep_layer import _AllToAllV

    return _AllToAllV.apply(ranks.tensor_group, rows, sent, received)


def ulysses_all_to_all(tensor: Tensor, ranks: Ranks, to_whole_sequence: bool) -> Tensor:
    """Trades (1, some tokens, all heads, width) for (1, all tokens, some heads, width), or back. It has a gradient."""
    from deepspeed.sequence.layer import _SeqAllToAll

    scattered, joined = (2, 1) if to_whole_sequence else (1, 2)
    return _SeqAllToAll.apply(ranks.tensor_group, tensor, scattered, joined, 0)


@contextmanager
def gathering_each_whole(modules: Sequence[nn.Module]) -> Iterator[None]:
    """A ZeRO-3 engine that starts in the block gathers each module's weights at its entry, and puts no hook inside it.

    DeepSpeed calls these leaf modules. It would also reduce their gradients from one hook, which fires too early
    when a module's input needs no gradient, as under LoRA in the first layer. So each parameter keeps its own hook.
    """
    if not modules:
        yield
        return
    with started_deepspeed():
        from deepspeed.runtime.zero import stage3
        from deepspeed.utils.z3_leaf_module import set_z3_leaf_module

    for module in modules:
        set_z3_leaf_module(module, True)
    with patch.object(stage3, "z3_leaf_parameter", lambda parameter: False):
        yield


def gather_once_in_backward(module: nn.Module) -> None:
    """Makes ZeRO-3 gather a module once in a backward pass, however many of its outputs the rank's loss reads.

    It would gather for each such output, and ranks whose losses read different ones would wait for each other for ever.
    """
    if is_sharded(module):
        module.register_forward_hook(lambda module, *_: setattr(module, "applied_pre_backward_ref_cnt", 1))


@contextmanager
def gathered_model(model: nn.Module) -> Iterator[None]:
    """Gathers once and silences ZeRO-3's hooks, so that ranks may run different numbers of forward passes."""
    with ExitStack() as undo:
        undo.enter_context(gathered(model.parameters()))
        for module in filter(is_sharded, model.modules()):
            undo.enter_context(forward_hooks_silenced(module, _is_deepspeed_hook))
        yield


def _is_deepspeed_hook(hook: object) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("deepspeed.")


def set_max_grad_norm(engine: "DeepSpeedEngine", norm: float) -> None:
    """Sets the norm to which ZeRO clips the next gradient. With 0 it does not clip."""
    engine.optimizer.clip_grad = norm


def all_reduce_gradients(engine: "DeepSpeedEngine") -> None:
    """Averages the gradients over the ranks, under ZeRO stage 0."""
    engine.buffered_allreduce_fallback()


@contextmanager
def before_each_collective(call: Callable[[], None]) -> Iterator[None]:
    """Makes `call` before each of DeepSpeed's collectives in the block."""
    from deepspeed.comm import comm

    def announced(collective: Callable[..., object], *args: object, **kwargs: object) -> object:
        call()
        return collective(*args, **kwargs)

    with ExitStack() as undo:
        for name in _COLLECTIVES if comm.cdb else ():
            undo.enter_context(patch.object(comm.cdb, name, partial(announced, getattr(comm.cdb, name))))
        yield


def abandon_pass(engine: "DeepSpeedEngine") -> None:
    """Puts ZeRO-3's weights back in their shards after a pass that an exception cut short. It does not communicate."""
    from deepspeed.runtime.zero import parameter_offload
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

    coordinator = getattr(engine.optimizer, "parameter_offload", engine.optimizer).get_param_coordinator()
    coordinator._clean_inflight_param_registry()
    if not coordinator.is_invalid_trace():  # the ranks may have got to different modules
        coordinator._invalidate_trace()
    coordinator._clear_trace_structures()
    for parameter in engine.module.parameters():
        if parameter.ds_status == ZeroParamStatus.INFLIGHT:  # its gather never began
            parameter.ds_status = ZeroParamStatus.NOT_AVAILABLE
    coordinator.release_backward_leftovers()
    engine.empty_partition_cache()
    modules = set(engine.module.modules())
    for module in modules:
        module.applied_pre_backward_ref_cnt = module.ds_grads_remaining = 0
    stack = parameter_offload.FWD_MODULE_STACK
    stack[:] = [*(module for module in stack if module not in modules), engine.module]


def discard_gradient(engine: "DeepSpeedEngine") -> None:
    """Drops the gradient, also the parts that a backward pass left in ZeRO's buckets. It does not communicate."""
    zero, stage = engine.optimizer, engine.zero_optimization_stage()
    engine.zero_grad()
    for timer in engine.timers.get_timers().values():
        timer.reset()
    if stage == 0:
        return
    zero._backward_active_depth = 0
    if stage == 3:
        for bucket in zero.ipg_buckets.values():
            bucket.clear_params()
        zero.params_already_reduced = dict.fromkeys(zero.params_already_reduced, False)
        zero._overflow_clean_up(prev_scale=1)
        return
    for bucket in zero.ipg_buckets.values():
        bucket.clear()
    zero.extra_large_param_to_reduce.clear()
    zero.params_already_reduced = [False] * len(zero.params_already_reduced)
    zero._release_ipg_buffers()
    zero.all_grad_tensors.clear()
    # A step that finds an overflow clears all the rest, and updates nothing.
    with patch.multiple(zero, check_grad_overflow=True, check_overflow=lambda **_: setattr(zero, "overflow", True)):
        zero.step()


class MasterSlice(NamedTuple):
    """The part of one parameter that this rank's optimizer updates."""

    name: str
    start: int  # in the flattened parameter
    size: int
    master: Tensor  # what the optimizer updates: the parameter, its float32 copy, or ZeRO's flat partition
    offset: int  # in `master`

    def of(self, tensor: Tensor) -> Tensor:
        """Returns this slice of `master`, or of the optimizer's state for it."""
        return tensor.detach().view(-1)[self.offset : self.offset + self.size]


def master_slices(
    engine: "DeepSpeedEngine", optimizer: torch.optim.Optimizer, trained: Iterable[tuple[str, nn.Parameter]]
) -> Iterator[MasterSlice]:
    """Yields where this rank keeps the float32 master weights of each parameter, which differs by ZeRO stage."""
    zero, stage = engine.optimizer, engine.zero_optimization_stage()
    float32_copies = {  # only stage 0 in bfloat16 has them
        id(low): high
        for lows, highs in zip(getattr(zero, "fp16_groups", ()), getattr(zero, "fp32_groups", ()), strict=False)
        for low, high in zip(lows, highs, strict=True)
    }
    for name, parameter in trained:
        if stage == 0:
            yield MasterSlice(name, 0, parameter.numel(), float32_copies.get(id(parameter), parameter), 0)
        elif stage == 3:
            group, offset, padded_size = zero.grad_position[zero.get_param_id(parameter)]
            if span := _shard_span(parameter, padded_size):
                yield MasterSlice(name, span.start, len(span), zero.fp32_partitioned_groups_flat[group], offset)
        else:
            mapping = parameter._hp_mapping  # type: ignore[attr-defined]
            if mapping is None:  # all of this parameter lies in other ranks' partitions
                continue
            (master,) = optimizer.param_groups[mapping.param_group_index]["params"]
            in_parameter, in_master = mapping.lp_fragment_address, mapping.hp_fragment_address
            yield MasterSlice(name, int(in_parameter.start), int(in_parameter.numel), master, int(in_master.start))
