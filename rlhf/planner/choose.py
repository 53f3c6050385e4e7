"""Settling the `auto` keys: the fastest memory plan that is expected to fit."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import psutil
import torch

from rlhf.config.schema import Config
from rlhf.distributed import groups
from rlhf.distributed.ranks import Ranks
from rlhf.inference.hf import BATCH_ROWS
from rlhf.inference.vllm_options import CACHE_BLOCK_TOKENS
from rlhf.learner.zero import user_config
from rlhf.planner.cgroup import cgroup_memory_limit
from rlhf.planner.estimate import GB, Machine, Phase, estimate
from rlhf.planner.shapes import Workload
from rlhf.types import OFFLOADABLE, MemoryPlan

USABLE_FRACTION = 0.9  # of a device's memory; the rest is for fragmentation and the estimate's error
# A smaller micro-batch wastes the processor. A larger one gains nothing, unless it keeps a group whole.
_MICRO_BATCH_TOKEN_RANGE = {"cpu": (2048, 4096), "cuda": (16384, 32768)}
_MIN_TOKENS_BESIDE_ENGINE = 4096  # the smallest micro-batch that is worth it to keep vLLM awake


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
    plans = [_plan_generation(work, memory, machine) for memory in _training_plans(work, machine)]
    if work.uses_vllm and machine.kind == "cuda" and not work.config.rollout.dedicated_ranks:
        plans = [*_plans_with_engine_awake(work, plans), *plans]
    if earlier:
        plans.sort(key=lambda plan: not _trains_alike(plan.memory, earlier))
    smallest = min(plans, key=lambda plan: (plan.device_bytes, plan.phases["train"].device_bytes))
    return next((plan for plan in plans if plan.fits), smallest)


def _trains_alike(memory: MemoryPlan, other: MemoryPlan) -> bool:
    """Whether two memory plans differ only in what they do while generating."""
    return replace(other, offloaded=memory.offloaded, cache_bytes=memory.cache_bytes) == memory


def _plans_with_engine_awake(work: Workload, plans: list[Plan]) -> Iterator[Plan]:
    """`infer_guard` is quickest if vLLM never sleeps. That is worth smaller micro-batches, but no other slowdown."""
    fastest = plans[0].memory
    for plan in plans:
        memory, tokens = plan.memory, plan.memory.micro_batch_tokens
        is_as_fast = not memory.offloaded and _trains_alike(memory, replace(fastest, micro_batch_tokens=tokens))
        if is_as_fast and tokens >= min(fastest.micro_batch_tokens, _MIN_TOKENS_BESIDE_ENGINE):
            phases = estimate(work, memory, plan.machine, engine_stays_awake=True)
            yield Plan(memory, plan.machine, phases, engine_stays_awake=True)


def _training_plans(work: Workload, machine: Machine) -> Iterator[MemoryPlan]:
    """Every memory plan that the user's settings allow, the fastest first."""
    train = work.config.train
    users_zero = user_config(train, work.dtype).get("zero_optimization", {})

    if "offload_optimizer" in users_zero:
        offloads = [users_zero["offload_optimizer"].get("device", "none") != "none"]
    elif train.offload_optimizer != "auto":
        offloads = [train.offload_optimizer]
    else:
        offloads = [False, True] if machine.kind == "cuda" else [False]

    given_stage = users_zero.get("stage", train.zero_stage)
    if given_stage != "auto":
        stages = [given_stage]
    elif machine.ranks > 1:
        stages = [2, 3]
    else:
        stages = [0, 2] if work.dtype == torch.float32 else [2]  # stage 0 would add up bfloat16 gradients in bfloat16

    recomputes = [False, True] if train.gradient_checkpointing == "auto" else [train.gradient_checkpointing]
    budgets = _micro_batch_budgets(work, machine)
    for offload, stage, recompute, tokens in itertools.product(offloads, stages, recomputes, budgets):
        if stage > 0 or not offload:
            yield MemoryPlan(stage, tokens, recompute, offload)
        elif offloads == [True] and stages == [0]:  # stage 0 cannot offload, and there is no other plan to offer
            yield MemoryPlan(stage, tokens, recompute, offload_optimizer=False)


def _micro_batch_budgets(work: Workload, machine: Machine) -> list[int]:
    """The best number of tokens for a micro-batch, then up to three halvings, none below the longest sample."""
    if work.config.train.micro_batch_tokens != "auto":
        return [work.config.train.micro_batch_tokens]
    least, most = _MICRO_BATCH_TOKEN_RANGE[machine.kind]
    best = min(max(work.group_tokens, least), most)
    best = max(best, work.max_length)
    halvings = (max(best // divisor, work.max_length) for divisor in (1, 2, 4, 8))
    return list(dict.fromkeys(halvings))


def _plan_generation(work: Workload, memory: MemoryPlan, machine: Machine) -> Plan:
    """Offloads the least that leaves room for every sample's cache. Failing that, the cache takes what is left."""
    if work.config.trains_on_examples:
        return Plan(memory, machine, estimate(work, memory, machine))
    least, wanted = _cache_sizes(work, machine)
    usable = USABLE_FRACTION * machine.device_bytes
    for offloaded in _offload_choices(work, machine):
        memory = replace(memory, offloaded=offloaded, cache_bytes=0)
        phases = estimate(work, memory, machine)
        cache_is_freed = machine.kind == "cuda" or work.config.rollout.dedicated_ranks  # or is on other ranks
        phases_with_cache = [phases["generate"]] if cache_is_freed else phases.values()
        room = usable - max(phase.device_bytes for phase in phases_with_cache)
        if room >= wanted and phases["sync"].device_bytes <= usable:
            break
    memory = replace(memory, cache_bytes=max(min(wanted, int(room) - 1), least))
    return Plan(memory, machine, estimate(work, memory, machine))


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


def _cache_sizes(work: Workload, machine: Machine) -> tuple[int, int]:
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
    least = work.engine_length + 4 * CACHE_BLOCK_TOKENS
    shards = min(rollout.tensor_parallel, work.cache.heads)
    per_token, per_sequence = work.cache.bytes_per_token // shards, work.cache.bytes_per_sequence // shards
    sequences = work.groups_per_replica(machine.ranks) * rollout.samples
    if per_sequence:  # a prompt is shared only in whole blocks, which here are hundreds of tokens long
        wanted = sequences * work.max_length
    return least * per_token + 2 * per_sequence, max(wanted, least) * per_token + (sequences + 1) * per_sequence


def advice(work: Workload, plan: Plan) -> str:
    """Why `plan` does not fit, and what would."""
    name, worst = max(plan.phases.items(), key=lambda item: item[1].device_bytes)
    usable = USABLE_FRACTION * plan.machine.device_bytes
    if worst.device_bytes > usable:
        largest = sorted(worst.device.items(), key=lambda item: -item[1])[:3]
        listed = ", ".join(f"{part} {size / GB:.1f}" for part, size in largest)
        why = f"the {name} phase needs {worst.device_bytes / GB:.1f} GB a rank ({listed})"
        why += f", and may use {usable / GB:.1f} GB"
    else:
        why = f"the run needs {plan.host_bytes / GB:.1f} GB of host memory a rank"
        why += f", and has {plan.machine.host_bytes / GB:.1f} GB"
    unconstrained = make_plan(replace(work, config=_with_auto_memory(work.config)), plan.machine)
    if unconstrained.fits:
        return f"{why}. This would fit: {' '.join(settings(unconstrained.memory, not work.config.trains_on_examples))}"
    return f"{why}. Try {'; '.join(_ways_to_save_memory(work, plan.machine, name))}; or a smaller model."


def _with_auto_memory(config: Config) -> Config:
    keys = ("zero_stage", "micro_batch_tokens", "gradient_checkpointing", "offload_optimizer")
    train = config.train.model_copy(update=dict.fromkeys(keys, "auto"))
    rollout = config.rollout.model_copy(update={"offload": "auto"})
    return config.model_copy(update={"train": train, "rollout": rollout})


def _ways_to_save_memory(work: Workload, machine: Machine, largest_phase: str) -> Iterator[str]:
    if machine.kind == "cuda":
        yield "more ranks"
    if not work.policy.is_adapter:
        yield "model.lora.rank=16"
    rollout = work.config.rollout
    if largest_phase != "train" and (rollout.dedicated_ranks or machine.ranks) > rollout.tensor_parallel:
        yield "a larger rollout.tensor_parallel"
    if work.reference is not None and not work.config.trains_on_examples:
        yield "algo.kl_coef=0, which needs no reference"
    if work.critic is not None:
        yield "critic.path=null"
    if work.dtype == torch.float32:
        yield "model.dtype=bfloat16"
    lengths = "data.max_tokens" if work.config.trains_on_examples else "rollout.max_tokens or data.max_prompt_tokens"
    yield f"a lower {lengths}"


def settings(memory: MemoryPlan, generates: bool = True) -> list[str]:
    """The command-line settings that give `memory`."""
    if not memory.offloaded:
        offload = "false"
    elif len(memory.offloaded) == len(OFFLOADABLE):
        offload = "true"
    else:
        offload = "auto"
    return [
        f"train.zero_stage={memory.zero_stage}",
        f"train.micro_batch_tokens={memory.micro_batch_tokens}",
        f"train.gradient_checkpointing={str(memory.gradient_checkpointing).lower()}",
        f"train.offload_optimizer={str(memory.offload_optimizer).lower()}",
        *([f"rollout.offload={offload}"] if generates else []),
    ]
