"""Settling the `auto` keys: the fastest memory plan that is expected to fit."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import psutil
import torch

from rlhf.distributed import groups
from rlhf.distributed.ranks import Ranks
from rlhf.errors import UserError
from rlhf.inference.hf import BATCH_ROWS
from rlhf.inference.vllm_options import CACHE_BLOCK_TOKENS
from rlhf.learner.optimizers import OPTIMIZERS, check_optimizer
from rlhf.learner.zero import user_config
from rlhf.planner.cgroup import cgroup_memory_limit
from rlhf.planner.estimate import Machine, Phase, estimate
from rlhf.planner.mesh import expert_parallel_size, sequence_parallel_sizes
from rlhf.planner.shapes import Workload
from rlhf.types import OFFLOADABLE, MemoryPlan

USABLE_FRACTION = 0.9  # of a device's memory; the rest is for fragmentation and the estimate's error
# A smaller micro-batch wastes the processor. A larger one gains nothing, unless it keeps a group whole.
MICRO_BATCH_TOKEN_RANGE = {"cpu": (2048, 4096), "cuda": (16384, 32768)}
_MIN_TOKENS_BESIDE_ENGINE = 4096  # the smallest micro-batch that is worth it to keep vLLM awake
_SIZES_OF_A_BATCH = {"max_num_batched_tokens", "max_num_seqs"}  # among vLLM's options


@dataclass(frozen=True)
class Plan:
    """A memory plan, with the memory that each phase is expected to need under it."""

    memory: MemoryPlan
    machine: Machine
    phases: dict[str, Phase]
    engine_stays_awake: bool = False  # on a GPU, through the training pass too

    @property
    def device_bytes(self) -> float:
        return max(phase.device_bytes for phase in self.phases.values())

    @property
    def host_bytes(self) -> float:
        return max(phase.host_bytes for phase in self.phases.values())

    @property
    def fits(self) -> bool:
        fits_device = self.device_bytes <= USABLE_FRACTION * self.machine.device_bytes
        return fits_device and self.host_bytes <= self.machine.host_bytes


def machine_across_ranks(ranks: Ranks) -> Machine:
    """Measures the memory that is free now, and takes the figures of the rank that has least."""
    memory = psutil.virtual_memory().available + groups.local_world_size() * psutil.Process().memory_info().rss
    host = min(memory, cgroup_memory_limit()) / groups.local_world_size()
    device = torch.cuda.mem_get_info(groups.device())[0] if groups.device().type == "cuda" else host
    devices, hosts = zip(*ranks.all_gather((device, host)), strict=True)
    return Machine(groups.device().type, groups.world_size(), min(devices), min(hosts))


def make_plan(work: Workload, machine: Machine, earlier: MemoryPlan | None = None) -> Plan:
    """The fastest plan that fits, or the smallest if none does.

    A resumed run keeps its `earlier` plan where that still fits, so that it rounds as before.
    """
    was_shared = earlier.shares_weights if earlier else None
    plans = [plan_generation(work, memory, machine, was_shared) for memory in _training_plans(work, machine, earlier)]
    if work.uses_vllm and machine.kind == "cuda" and not work.config.rollout.dedicated_ranks:
        plans = [*_plans_with_engine_awake(work, plans), *plans]
    if earlier:
        plans.sort(key=lambda plan: not _trains_alike(plan.memory, earlier))
    smallest = min(plans, key=lambda plan: (plan.device_bytes, plan.phases["train"].device_bytes))
    return next((plan for plan in plans if plan.fits), smallest)


def _trains_alike(memory: MemoryPlan, other: MemoryPlan) -> bool:
    """Whether two memory plans differ only in what they do while generating."""
    names = ("offloaded", "cache_bytes", "shares_weights", "small_engine")
    return replace(other, **{name: getattr(memory, name) for name in names}) == memory


def _plans_with_engine_awake(work: Workload, plans: list[Plan]) -> Iterator[Plan]:
    """`infer_guard` is quickest if vLLM never sleeps. That is worth smaller micro-batches, but no other slowdown."""
    fastest = plans[0].memory
    for plan in plans:
        memory, tokens = plan.memory, plan.memory.micro_batch_tokens
        is_as_fast = not memory.offloaded and _trains_alike(memory, replace(fastest, micro_batch_tokens=tokens))
        if is_as_fast and tokens >= min(fastest.micro_batch_tokens, _MIN_TOKENS_BESIDE_ENGINE):
            phases = estimate(work, memory, plan.machine, engine_stays_awake=True)
            yield Plan(memory, plan.machine, phases, engine_stays_awake=True)


def _zero_stages(
    work: Workload, ranks: int, users_stage: int | None, must_offload: bool
) -> tuple[list[int], str | None]:
    """The stages of ZeRO to try, and what rules out stage 3, if anything. `users_stage` is in train.deepspeed."""
    train, trained = work.config.train, max(shape.trained for shape in work.learners)
    given = train.zero_stage if users_stage is None else users_stage
    if given == 3 and work.has_4_bits:
        raise UserError("ZeRO-3 cannot shard a model in 4 bits. Set train.zero_stage to 2 or auto.")
    if given != "auto":
        check_optimizer(train.optimizer, given, trained, ranks)
        key = "train.zero_stage" if users_stage is None else "train.deepspeed.zero_optimization.stage"
        return [given], None if given == 3 else f"{key}={given}"

    if ranks == 1:  # stage 0 would add up bfloat16 gradients in bfloat16
        stages, cause = [0, 2] if work.dtype == torch.float32 else [2], "a single rank"
    elif work.has_4_bits:
        stages, cause = [2], "a model in 4 bits"
    elif work.config.rollout.share_weights is True:
        stages, cause = [2], "rollout.share_weights=true"
    else:
        stages, cause = [2, 3], f"train.optimizer={train.optimizer}"  # all that can still take stage 3 away
    possible = [stage for stage in range(4) if OPTIMIZERS[train.optimizer].runs_under(stage, trained, ranks)]
    if any(stage not in possible for stage in stages):
        stages = [0, 3] if 3 in possible and not work.has_4_bits else [0]
    if must_offload and possible == [0]:
        check_optimizer(train.optimizer, 2, trained, ranks)
    return stages, None if 3 in stages else cause


def _training_plans(work: Workload, machine: Machine, earlier: MemoryPlan | None) -> Iterator[MemoryPlan]:
    """Every memory plan that the user's settings allow, the fastest first."""
    train = work.config.train
    users_zero = user_config(train, work.dtype).get("zero_optimization", {})

    if "offload_optimizer" in users_zero:
        offloads = [users_zero["offload_optimizer"].get("device", "none") != "none"]
    elif train.offload_optimizer != "auto":
        offloads = [train.offload_optimizer]
    else:
        offloads = [False, True] if machine.kind == "cuda" else [False]

    stages, rules_out_zero_3 = _zero_stages(work, machine.ranks, users_zero.get("stage"), must_offload=all(offloads))
    experts = expert_parallel_size(work, machine.ranks, rules_out_zero_3)
    if experts > 1:
        stages = [3]

    activations = [
        (recompute, on_host)
        for recompute, on_host in ((False, False), (True, False), (True, True))
        if train.gradient_checkpointing in ("auto", recompute) and train.offload_activations in ("auto", on_host)
    ]
    for sequence in sequence_parallel_sizes(work, machine.ranks):  # last to give way, since every layer communicates
        budgets = _micro_batch_budgets(work, machine, sequence)
        if earlier and train.micro_batch_tokens == "auto" and earlier.micro_batch_tokens < budgets[0]:
            budgets.append(earlier.micro_batch_tokens)  # which the run may have taken when it ran out of memory
        plan = partial(MemoryPlan, sequence_parallel=sequence, expert_parallel=experts)
        for offload, stage, (recompute, on_host), tokens in itertools.product(offloads, stages, activations, budgets):
            if stage > 0 or not offload:
                yield plan(stage, tokens, recompute, offload, offload_activations=on_host)
            elif offloads == [True] and stages == [0]:  # stage 0 cannot offload, and there is no other plan to offer
                yield plan(stage, tokens, recompute, offload_optimizer=False, offload_activations=on_host)


def _micro_batch_budgets(work: Workload, machine: Machine, sequence_parallel: int) -> list[int]:
    """The best number of a micro-batch's tokens on a rank, then up to three halvings, none below the longest sample."""
    if work.config.train.micro_batch_tokens != "auto":
        return [work.config.train.micro_batch_tokens]
    least, most = MICRO_BATCH_TOKEN_RANGE[machine.kind]
    longest = math.ceil(work.max_length / sequence_parallel)
    best = max(min(max(work.group_tokens // sequence_parallel, least), most), longest)
    return list(dict.fromkeys(max(best // divisor, longest) for divisor in (1, 2, 4, 8)))


def plan_generation(work: Workload, memory: MemoryPlan, machine: Machine, was_shared: bool | None = None) -> Plan:
    """The fastest way to generate that leaves room for every sample's cache. Failing that, the cache gets the rest.

    A resumed run first tries what it did before, which `was_shared` says.
    """
    if work.config.trains_on_examples:
        return Plan(memory, machine, estimate(work, memory, machine))
    least, wanted = _cache_sizes(work, machine, work.engine_length)
    usable = USABLE_FRACTION * machine.device_bytes
    cache_is_freed = machine.kind == "cuda" or work.config.rollout.dedicated_ranks  # or is on other ranks

    def room_for_cache(memory: MemoryPlan) -> float:
        phases = estimate(work, replace(memory, cache_bytes=0), machine)
        phases_with_cache = [phases["generate"]] if cache_is_freed else phases.values()
        return usable - max(phase.device_bytes for phase in phases_with_cache)

    for shares, offloaded in _generation_choices(work, memory, machine, was_shared):
        memory = replace(memory, shares_weights=shares, offloaded=offloaded, small_engine=False)
        if room_for_cache(memory) >= wanted and estimate(work, memory, machine)["sync"].device_bytes <= usable:
            break
    # A small engine runs less at a time, so it is taken only if the cache needs it, or would be twice the size.
    small, room = replace(memory, small_engine=True), room_for_cache(memory)
    is_ours_to_size = work.uses_vllm and not work.images and _SIZES_OF_A_BATCH.isdisjoint(work.config.rollout.vllm)
    if (
        machine.kind == "cuda"
        and is_ours_to_size
        and room < wanted
        and (room < least or room_for_cache(small) > 2 * room)
    ):
        memory, (least, wanted) = small, _cache_sizes(work, machine, work.small_engine_length)
    memory = replace(memory, cache_bytes=max(min(wanted, int(room_for_cache(memory)) - 1), least))
    return Plan(memory, machine, estimate(work, memory, machine))


def _generation_choices(
    work: Workload, memory: MemoryPlan, machine: Machine, was_shared: bool | None
) -> list[tuple[bool, tuple[str, ...]]]:
    """Whether vLLM shares the weights and what is offloaded meanwhile, from the fastest choice to the smallest."""
    wish, offloads = work.config.rollout.share_weights, _offload_choices(work, machine)
    obstacle = "ZeRO-3 splits the trainer's weights" if memory.zero_stage == 3 else work.sharing_obstacle
    if wish is True and obstacle and work.uses_vllm:
        raise UserError(f"rollout.share_weights is true, but {obstacle}. Set it to auto, which keeps a copy.")
    copying = [(False, offloaded) for offloaded in offloads]
    sharing = [(True, tuple(part for part in offloaded if part != "policy")) for offloaded in offloads]
    if obstacle or wish is False or not work.uses_vllm:
        return copying
    # On a CPU, vLLM multiplies faster by a copy that it has packed. On a GPU it does by 16 bits than by 4.
    is_slower = machine.kind == "cpu" or work.policy.quantized
    prefers_copy = is_slower if was_shared is None else not was_shared
    return [copying[0], *sharing] if wish == "auto" and prefers_copy else sharing


def _offload_choices(work: Workload, machine: Machine) -> list[tuple[str, ...]]:
    """What may be moved to the host while generating, the least first."""
    if work.config.rollout.dedicated_ranks:
        return [()]
    offload = work.config.rollout.offload
    if offload != "auto":
        return [OFFLOADABLE if offload else ()]
    if machine.kind != "cuda":  # the device is the host, so offloading frees nothing
        return [()]
    return [OFFLOADABLE[:count] for count in range(len(OFFLOADABLE) + 1)]


def _cache_sizes(work: Workload, machine: Machine, engine_length: int) -> tuple[int, int]:
    """Bytes of cache and recurrent state: the least that can run, and enough for all of a replica's samples at once."""
    rollout, options = work.config.rollout, work.config.rollout.vllm
    if not work.uses_vllm:
        rows = min(work.groups_per_replica(machine.ranks) * rollout.samples, BATCH_ROWS)
        state = work.cache.recurrent_layers * work.cache.layer_state_bytes
        size = rows * (work.max_length * work.cache.bytes_per_token + state)
        return size, size
    if "kv_cache_memory_bytes" in options:
        size = int(options["kv_cache_memory_bytes"])
        return size, size
    if "gpu_memory_utilization" in options and machine.kind == "cuda":
        weights = work.policy.parameters * work.dtype.itemsize / rollout.tensor_parallel
        size = max(int(options["gpu_memory_utilization"] * machine.device_bytes - weights), 0)
        return size, size
    wanted = work.groups_per_replica(machine.ranks) * (work.group_tokens + 2 * CACHE_BLOCK_TOKENS * rollout.samples)
    least = engine_length + 4 * CACHE_BLOCK_TOKENS
    shards = min(rollout.tensor_parallel, work.cache.heads)
    per_token, per_sequence = work.cache.bytes_per_token // shards, work.cache.bytes_per_sequence // shards
    sequences = work.groups_per_replica(machine.ranks) * rollout.samples
    if per_sequence:  # a prompt is shared only in whole blocks, which here are hundreds of tokens long
        wanted = sequences * work.max_length
    return least * per_token + 2 * per_sequence, max(wanted, least) * per_token + (sequences + 1) * per_sequence


def settings(memory: MemoryPlan, generates: bool = True) -> list[str]:
    """The command-line settings that give `memory`."""
    if not memory.offloaded:
        offload = "false"
    elif len(memory.offloaded) + memory.shares_weights == len(OFFLOADABLE):
        offload = "true"
    else:
        offload = "auto"
    shares = str(memory.shares_weights).lower()
    return [
        f"train.zero_stage={memory.zero_stage}",
        f"train.micro_batch_tokens={memory.micro_batch_tokens}",
        f"train.gradient_checkpointing={str(memory.gradient_checkpointing).lower()}",
        f"train.offload_activations={str(memory.offload_activations).lower()}",
        f"train.offload_optimizer={str(memory.offload_optimizer).lower()}",
        *(
            f"train.{key}={size}"
            for key in ("sequence_parallel", "expert_parallel")
            if (size := getattr(memory, key)) > 1
        ),
        *([f"rollout.offload={offload}", f"rollout.share_weights={shares}"] if generates else []),
    ]
