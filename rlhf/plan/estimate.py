"""The memory of each phase of a step, on one rank."""

import math
from dataclasses import dataclass

from rlhf.engines.vllm_options import batch_rows
from rlhf.learner.heads import BLOCK_LOGITS, CHUNK_LOGITS
from rlhf.learner.zero import MAX_BUCKET_ELEMENTS, SUB_GROUP_ELEMENTS
from rlhf.models.weights import BUCKET_ELEMENTS
from rlhf.plan.shapes import Shape, Workload
from rlhf.types import Layout

GB = 1e9
# Python with its libraries; on a GPU also the context, NCCL, and vLLM's graphs and workspace.
_HOST_RUNTIME = {"cpu": 0.7 * GB, "cuda": 4 * GB}
_VLLM_RUNTIME = {"cpu": 0.5 * GB, "cuda": 1.5 * GB}
_GPU_RUNTIME = 1.5 * GB
_ENGINE_BATCH_TOKENS = {"cpu": 2048, "cuda": 8192}
_CPU_BATCH_ROWS = 256

Parts = dict[str, float]


@dataclass(frozen=True)
class Machine:
    kind: str  # cpu or cuda
    ranks: int
    device_bytes: float  # what one rank may use. On CPU the device is the host.
    host_bytes: float


@dataclass(frozen=True)
class Phase:
    device: Parts
    host: Parts  # empty on CPU

    @property
    def device_bytes(self) -> float:
        return sum(self.device.values())

    @property
    def device_gb(self) -> Parts:
        return {part: round(size / GB, 2) for part, size in self.device.items()}

    @property
    def host_bytes(self) -> float:
        return sum(self.host.values())


def estimate(work: Workload, layout: Layout, machine: Machine, engine_stays_awake: bool = False) -> dict[str, Phase]:
    size, kind, on_gpu = work.dtype.itemsize, machine.kind, machine.kind == "cuda"
    sharing = machine.ranks if layout.zero_stage == 3 else 1
    others = sum(shape.parameters for shape in (work.critic, work.reference) if shape) / sharing
    state = sum(_optimizer(shape, layout, machine, size) for shape in work.learners)
    resident = {
        "policy": work.policy.parameters * size / sharing,
        "other models": others * size,
        "optimizer": 0 if layout.offload_optimizer and on_gpu else state,
    }
    # Dynamic sampling scores between its draws, while the engine is awake.
    rewards = "reward models" if work.config.algo.refills else "other models"
    resident[rewards] = resident.get(rewards, 0) + work.reward_parameters * size
    moved = [name for name in layout.offloaded if work.uses_vllm or name != "policy"]
    staying = {name: amount for name, amount in resident.items() if name not in moved}
    runtime = (_GPU_RUNTIME if on_gpu else _HOST_RUNTIME[kind]) + work.uses_vllm * _VLLM_RUNTIME[kind]
    host = {"runtime": _HOST_RUNTIME[kind], "offloaded": sum(resident[name] for name in moved)}
    engine = {"engine": 0.0 if sharing == 1 else work.policy.parameters * size}  # hf gathers the policy
    if work.uses_vllm:
        engine = {"engine": work.policy.parameters * size / work.config.rollout.tensor_parallel}
    cache = {"cache": layout.cache_bytes}
    bucket = min(work.policy.trained, BUCKET_ELEMENTS + work.policy.largest) if sharing > 1 else work.policy.largest
    phases = {
        "train": resident | max((_training(work, s, layout, machine) for s in work.learners), key=_total),
        "sync": staying | {"policy": resident["policy"], **engine, "bucket": bucket * size},
        "generate": staying | engine | cache | {"activations": _generating(work, machine)},
        "save": resident,
    }
    saving = {"saved copy": work.policy.trained * size}
    if not on_gpu:  # vLLM cannot sleep there
        always = {"runtime": runtime, "offloaded": host["offloaded"]} | (engine | cache if work.uses_vllm else {})
        return {n: Phase(parts | always | (saving if n == "save" else {}), {}) for n, parts in phases.items()}
    host["optimizer"] = state * layout.offload_optimizer
    if engine_stays_awake:
        phases = {name: parts | engine | cache for name, parts in phases.items()}
    elif work.uses_vllm and work.policy.is_adapter:
        host["engine"] = engine["engine"]  # its base, while it sleeps
    return {n: Phase(p | {"runtime": runtime}, host | (saving if n == "save" else {})) for n, p in phases.items()}


def _total(parts: Parts) -> float:
    return sum(parts.values())


def _optimizer(shape: Shape, layout: Layout, machine: Machine, size: int) -> float:
    """Adam's two moments, the float32 weights where they are a copy, and ZeRO-3's lasting gradient buffer."""
    if layout.zero_stage == 0:
        return shape.trained * (8 if size == 4 else 12)
    return shape.trained * (16 if layout.zero_stage == 3 or layout.offload_optimizer else 12) / machine.ranks


def _training(work: Workload, shape: Shape, layout: Layout, machine: Machine) -> Parts:
    size, stage, rollout = work.dtype.itemsize, layout.zero_stage, work.config.rollout
    groups = math.ceil(rollout.prompts / machine.ranks / work.config.train.minibatches)
    tokens = max(min(layout.micro_batch_tokens, groups * work.group_tokens), work.max_length)
    kept = shape.kept * (0.8 if shape.is_adapter else 1)  # frozen layers need not keep their inputs
    per_token = shape.layers * shape.width + 2 * kept if layout.gradient_checkpointing else (shape.layers + 1) * kept
    logits = min(tokens * shape.vocabulary, CHUNK_LOGITS[machine.kind]) if shape is work.policy else 0
    own = 0 if layout.offload_optimizer else 4 * shape.trained / machine.ranks
    buckets = 2 * size * min(shape.trained, MAX_BUCKET_ELEMENTS)
    gradients = [shape.trained * size, shape.trained * size + buckets, own + buckets, buckets][stage]
    # The embedding's, before it is added in. In bfloat16 the head's takes more: its float32 sum, and that rounded.
    gradients += 0 if shape.is_adapter else shape.largest * (4 + size)
    logit_size = 4 if work.config.model.float32_head else size
    passing = {"activations": tokens * per_token * size, "logits": 2 * logit_size * logits}
    passing["logits"] += 3 * 4 * min(logits, BLOCK_LOGITS[machine.kind])  # the float32 copies of a block
    if stage == 3:
        passing["gathered"] = size * min(shape.parameters, 4 * MAX_BUCKET_ELEMENTS + shape.largest)
    # An update flattens its share of the gradient in float32, after the activations have gone.
    flat = [4 * shape.trained * (size != 4), 2 * own, own, min(own, 4 * SUB_GROUP_ELEMENTS)][stage]
    return {"gradients": gradients} | max(passing, {"update": flat}, key=_total)


def _generating(work: Workload, machine: Machine) -> float:
    samples = work.groups_a_replica(machine.ranks) * work.config.rollout.samples
    rows = batch_rows(samples) if machine.kind == "cuda" and work.uses_vllm else min(samples, _CPU_BATCH_ROWS)
    logits = rows * work.policy.vocabulary
    return _ENGINE_BATCH_TOKENS[machine.kind] * work.policy.kept * work.dtype.itemsize + 4 * 4 * logits
