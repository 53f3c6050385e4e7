"""Settling the `auto` keys: the fastest layout that is expected to fit."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

from rlhf.dist import groups
from rlhf.dist.ranks import Ranks
from rlhf.engines.hf import BATCH_ROWS
from rlhf.engines.vllm_options import CACHE_BLOCK_TOKENS
from rlhf.learner.zero import user_config
from rlhf.plan.cgroup import cgroup_memory_limit
from rlhf.plan.estimate import GB, Machine, Phase, estimate
from rlhf.plan.shapes import Workload
from rlhf.types import OFFLOADABLE, Layout

USABLE = 0.9  # of a device's memory; the rest is for fragmentation and the estimate's error
# A smaller pass wastes the processor. A larger one gains nothing, unless it keeps a group and its prompt whole.
_PASS_TOKENS = {"cpu": (2048, 4096), "cuda": (16384, 32768)}
_LEAST_TOKENS_BESIDE_ENGINE = 4096


@dataclass(frozen=True)
class Plan:
    layout: Layout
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
        return self.device_bytes <= USABLE * self.machine.device_bytes and self.host_bytes <= self.machine.host_bytes


def machine_across_ranks(ranks: Ranks) -> Machine:
    """From the memory that is free now, on the rank that has least."""
    memory = psutil.virtual_memory().available + groups.local_world_size() * psutil.Process().memory_info().rss
    host = min(memory, cgroup_memory_limit()) / groups.local_world_size()
    device = torch.cuda.mem_get_info(groups.device())[0] if groups.device().type == "cuda" else host
    devices, hosts = zip(*ranks.all_gather((device, host)), strict=True)
    return Machine(groups.device().type, groups.world_size(), min(devices), min(hosts))


def make_plan(work: Workload, machine: Machine, earlier: Layout | None = None) -> Plan:
    """If nothing fits, the smallest. A resumed run keeps its `earlier` layout where it can, and so its rounding."""
    plans = [_with_generation(work, layout, machine) for layout in _training_layouts(work, machine)]
    plans = [*_with_engine_awake(work, plans), *plans]
    if earlier:
        plans.sort(
            key=lambda p: replace(earlier, offloaded=p.layout.offloaded, cache_bytes=p.layout.cache_bytes) != p.layout
        )
    smallest = min(plans, key=lambda plan: (plan.device_bytes, plan.phases["train"].device_bytes))
    return next((plan for plan in plans if plan.fits), smallest)


def _with_engine_awake(work: Workload, plans: list[Plan]) -> Iterator[Plan]:
    """The switch is quickest if vLLM never sleeps. That is worth smaller passes, but nothing else that costs time."""
    fastest = plans[0].layout
    for plan in plans if work.uses_vllm and plans[0].machine.kind == "cuda" else ():
        layout, tokens = plan.layout, plan.layout.micro_batch_tokens
        is_as_fast = replace(fastest, micro_batch_tokens=tokens, offloaded=(), cache_bytes=layout.cache_bytes) == layout
        if is_as_fast and tokens >= min(fastest.micro_batch_tokens, _LEAST_TOKENS_BESIDE_ENGINE):
            yield Plan(layout, plan.machine, estimate(work, layout, plan.machine, engine_stays_awake=True), True)


def _training_layouts(work: Workload, machine: Machine) -> Iterator[Layout]:
    """The fastest first."""
    train, on_gpu = work.config.train, machine.kind == "cuda"
    zero = user_config(train, work.dtype).get("zero_optimization", {})

    def choices(given: Any, *automatic: Any) -> tuple[Any, ...]:
        return automatic if given == "auto" else (given,)

    offloads = choices(train.offload_optimizer, False, *([True] if on_gpu else []))
    if "offload_optimizer" in zero:
        offloads = (zero["offload_optimizer"].get("device", "none") != "none",)
    # Stage 0 would add up bfloat16 gradients in bfloat16.
    is_plain = machine.ranks == 1 and work.dtype == torch.float32
    stages = choices(zero.get("stage", train.zero_stage), *([0] if is_plain else []), 2, *([3] * (machine.ranks > 1)))
    least, most = _PASS_TOKENS[machine.kind]
    wanted = max(min(max(work.group_tokens, least), most), work.max_length)
    halvings = [max(wanted >> shift, min(work.max_length, wanted)) for shift in range(4)]
    budgets = choices(train.micro_batch_tokens, *dict.fromkeys(halvings))
    recomputes = choices(train.gradient_checkpointing, False, True)
    for offload, stage, recompute, tokens in itertools.product(offloads, stages, recomputes, budgets):
        if stage or not offload or (offloads, stages) == ((True,), (0,)):
            yield Layout(stage, tokens, recompute, offload and stage > 0)


def _with_generation(work: Workload, layout: Layout, machine: Machine) -> Plan:
    """Offloads the least that leaves room for every sample's cache. Failing that, the cache takes what is left."""
    rollout = work.config.rollout
    least, wanted = _cache_sizes(work, machine)
    counts = range(len(OFFLOADABLE) + 1) if machine.kind == "cuda" else range(1)  # on CPU it frees nothing
    for count in counts if rollout.offload == "auto" else [len(OFFLOADABLE) * rollout.offload]:
        layout = replace(layout, offloaded=OFFLOADABLE[:count], cache_bytes=0)
        phases = estimate(work, layout, machine)
        beside = [phases["generate"]] if machine.kind == "cuda" else phases.values()
        room = USABLE * machine.device_bytes - max(phase.device_bytes for phase in beside)
        if room >= wanted and phases["sync"].device_bytes <= USABLE * machine.device_bytes:
            break
    layout = replace(layout, cache_bytes=max(min(wanted, int(room) - 1), least))
    return Plan(layout, machine, estimate(work, layout, machine))


def _cache_sizes(work: Workload, machine: Machine) -> tuple[int, int]:
    """The least that can run, and enough for all of a replica's samples at once."""
    rollout, options = work.config.rollout, work.config.rollout.vllm
    if not work.uses_vllm:
        rows = min(math.ceil(rollout.prompts / machine.ranks) * rollout.samples, BATCH_ROWS)
        return (rows * work.max_length * work.cache_bytes_per_token,) * 2
    if "kv_cache_memory_bytes" in options:
        return (int(options["kv_cache_memory_bytes"]),) * 2
    if "gpu_memory_utilization" in options and machine.kind == "cuda":
        weights = work.policy.parameters * work.dtype.itemsize / rollout.tensor_parallel
        return (max(int(options["gpu_memory_utilization"] * machine.device_bytes - weights), 0),) * 2
    wanted = work.groups_a_replica(machine.ranks) * (work.group_tokens + 2 * CACHE_BLOCK_TOKENS * rollout.samples)
    least = work.engine_length + 4 * CACHE_BLOCK_TOKENS
    per_token = work.cache_bytes_per_token // min(rollout.tensor_parallel, work.cache_heads)
    return least * per_token, max(wanted, least) * per_token


def advice(work: Workload, plan: Plan) -> str:
    """Why `plan` does not fit, and what would."""
    config, machine = work.config, plan.machine
    name, worst = max(plan.phases.items(), key=lambda item: item[1].device_bytes)
    if worst.device_bytes > USABLE * machine.device_bytes:
        largest = ", ".join(f"{k} {v / GB:.1f}" for k, v in sorted(worst.device.items(), key=lambda kv: -kv[1])[:3])
        why = f"the {name} phase needs {worst.device_bytes / GB:.1f} GB a rank ({largest})"
        why += f", and may use {USABLE * machine.device_bytes / GB:.1f} GB"
    else:
        why = f"it needs {plan.host_bytes / GB:.1f} GB of host memory a rank, of {machine.host_bytes / GB:.1f} GB"
    keys = ("zero_stage", "micro_batch_tokens", "gradient_checkpointing", "offload_optimizer")
    train = config.train.model_copy(update=dict.fromkeys(keys, "auto"))
    free = config.model_copy(update={"train": train, "rollout": config.rollout.model_copy(update={"offload": "auto"})})
    better = make_plan(replace(work, config=free), machine)
    if better.fits:
        return f"{why}. This would fit: {' '.join(settings(better.layout))}"
    ideas = {
        "more ranks": machine.kind == "cuda",
        "model.lora.rank=16": not work.policy.is_adapter,
        "a larger rollout.tensor_parallel": name != "train" and machine.ranks > config.rollout.tensor_parallel,
        "algo.kl_coef=0, which needs no reference": work.reference is not None,
        "critic.path=null": work.critic is not None,
        "model.dtype=bfloat16": work.dtype == torch.float32,
        "a lower rollout.max_tokens or data.max_prompt_tokens": True,
    }
    return f"{why}. Try {'; '.join(idea for idea, applies in ideas.items() if applies)}; or a smaller model."


def settings(layout: Layout) -> list[str]:
    offload = {0: "false", len(OFFLOADABLE): "true"}.get(len(layout.offloaded), "auto")
    return [
        f"train.zero_stage={layout.zero_stage}",
        f"train.micro_batch_tokens={layout.micro_batch_tokens}",
        f"train.gradient_checkpointing={str(layout.gradient_checkpointing).lower()}",
        f"train.offload_optimizer={str(layout.offload_optimizer).lower()}",
        f"rollout.offload={offload}",
    ]
