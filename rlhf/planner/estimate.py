"""The memory of each phase of a step, on one rank."""

import math
from dataclasses import dataclass

import torch

from rlhf.config.schema import Config
from rlhf.inference.vllm_options import SMALL_ENGINE_ROWS, SMALL_ENGINE_TOKENS, batch_rows
from rlhf.learner.heads import BLOCK_LOGITS, chunk_logits
from rlhf.learner.long_context import CHUNK_TOKENS
from rlhf.learner.optimizers import OPTIMIZERS
from rlhf.learner.zero import MAX_BUCKET_ELEMENTS, SUB_GROUP_ELEMENTS
from rlhf.models.export import MAX_FILE_BYTES
from rlhf.models.weights import BUCKET_ELEMENTS
from rlhf.planner.shapes import Shape, Workload
from rlhf.types import MemoryPlan

GB = 1e9
# Python with its libraries; on a GPU also the context, NCCL, and vLLM's graphs and workspace.
_HOST_RUNTIME = {"cpu": 0.7 * GB, "cuda": 4 * GB}
_VLLM_RUNTIME = {"cpu": 0.5 * GB, "cuda": 1.5 * GB}
_GPU_RUNTIME = 1.5 * GB
_ENGINE_BATCH_TOKENS = {"cpu": 2048, "cuda": 8192}
_CPU_BATCH_ROWS = 256

Parts = dict[str, float]  # bytes, by what takes them


@dataclass(frozen=True)
class Machine:
    kind: str  # cpu or cuda
    ranks: int  # that train
    device_bytes: float  # what one rank may use. On CPU the device is the host.
    host_bytes: float


@dataclass(frozen=True)
class Phase:
    """The memory that one rank needs at the peak of one phase."""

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


def estimate(
    work: Workload, memory: MemoryPlan, machine: Machine, engine_stays_awake: bool = False
) -> dict[str, Phase]:
    """The phases train, sync, generate and save, by name."""
    itemsize, on_gpu = work.dtype.itemsize, machine.kind == "cuda"
    shards = machine.ranks if memory.zero_stage == 3 else 1

    # The training state, and the part of it that stays on the device while the engine generates.
    others = [shape for shape in (work.critic, work.reference, work.teacher) if shape]
    optimizer = sum(_optimizer_bytes(work, shape, memory, machine) for shape in work.learners)
    resident = {
        "policy": work.policy.bytes(work.dtype) / shards,
        "other models": sum(shape.bytes(work.dtype) for shape in others) / shards,
        "optimizer": 0 if memory.offload_optimizer and on_gpu else optimizer,
    }
    reward_bytes = (work.shardable_reward_parameters / shards + work.whole_reward_parameters) * itemsize
    if work.config.algo.refills:  # dynamic sampling scores between its rounds, so the reward models cannot be offloaded
        resident["reward models"] = reward_bytes
    else:
        resident["other models"] += reward_bytes
    offloaded = [name for name in memory.offloaded if work.uses_vllm or name != "policy"]
    offloaded_bytes = sum(resident[name] for name in offloaded)
    staying = {name: amount for name, amount in resident.items() if name not in offloaded}

    engine = {"engine": _engine_weight_bytes(work, shards)}
    cache = {"cache": memory.cache_bytes}
    bucket = work.policy.largest_tensor
    if memory.shares_weights:  # only an adapter is sent, and the engine holds only its slot
        bucket = work.policy.trained if work.policy.is_adapter else 0
        engine = {"engine": bucket * itemsize}
    elif shards > 1:
        bucket = min(work.policy.parameters, BUCKET_ELEMENTS + work.policy.largest_tensor)
    largest_pass = max((_training_parts(work, shape, memory, machine) for shape in work.learners), key=_total)
    device_parts = {
        "train": resident | largest_pass,
        "sync": staying | {"policy": resident["policy"], **engine, "bucket": bucket * itemsize},
        "generate": staying | engine | cache | {"activations": _generation_activation_bytes(work, memory, machine)},
        "save": resident,
    }
    if work.config.trains_on_examples:
        del device_parts["sync"], device_parts["generate"]
    if work.config.rollout.dedicated_ranks:
        device_parts["sync"] = resident | {"bucket": bucket * itemsize}
        host_optimizer = optimizer if memory.offload_optimizer else 0.0
        return _phases_of_two_sides(work, memory, machine, device_parts, host_optimizer)

    runtime = _GPU_RUNTIME if on_gpu else _HOST_RUNTIME[machine.kind]
    if work.uses_vllm:
        runtime += _VLLM_RUNTIME[machine.kind]
    phases = {}
    for name, parts in device_parts.items():
        on_host = _host_parts(work, memory, machine, name)
        if on_gpu:
            host = {
                "runtime": _HOST_RUNTIME[machine.kind],
                "offloaded": offloaded_bytes,
                "optimizer": optimizer if memory.offload_optimizer else 0.0,
            }
            if engine_stays_awake:
                parts = parts | engine | cache
            phases[name] = Phase(parts | {"runtime": runtime}, host | on_host)
        else:
            parts = parts | {"runtime": runtime, "offloaded": offloaded_bytes}
            if work.uses_vllm:  # which cannot sleep on a CPU
                parts = parts | engine | cache
            phases[name] = Phase(parts | on_host, {})
    return phases


def generating_ranks_keep_base(config: Config, memory: MemoryPlan) -> bool:
    """Tells whether the generating ranks keep the base, so that only an adapter is sent.

    ZeRO-3 is for models too large for that.
    """
    return bool(config.model.lora.rank or config.model.adapter) and memory.zero_stage < 3


def _phases_of_two_sides(
    work: Workload, memory: MemoryPlan, machine: Machine, device_parts: dict[str, Parts], host_optimizer: float
) -> dict[str, Phase]:
    """Returns the phases of a run with dedicated ranks: generate on a generating rank, and the others on a training
    rank.
    """
    itemsize, policy = work.dtype.itemsize, work.policy
    generating = {"cache": memory.cache_bytes, "activations": _generation_activation_bytes(work, memory, machine)}
    host_parts: dict[str, Parts] = {
        name: {"optimizer": host_optimizer} | _host_parts(work, memory, machine, name) for name in device_parts
    }
    if work.uses_vllm:
        generating["engine"] = _engine_weight_bytes(work, shards=1)
        keeps_base = generating_ranks_keep_base(work.config, memory)
        sent = policy.trained if keeps_base else policy.parameters
        generating["buckets"] = min(sent, 2 * BUCKET_ELEMENTS + 3 * policy.largest_tensor) * itemsize
        generating["vLLM's runtime"] = _VLLM_RUNTIME[machine.kind]
        host_parts["generate"] = {"policy": policy.parameters * itemsize} if keeps_base else {}
        if policy.quantized:  # it is quantized on the device, and stays there
            generating["policy"], host_parts["generate"] = policy.bytes(work.dtype), {}
    else:
        generating["policy"] = policy.bytes(work.dtype)
        host_parts["generate"] = {}

    phases = {}
    for name, parts in (device_parts | {"generate": generating}).items():
        host = host_parts[name] | {"runtime": _HOST_RUNTIME[machine.kind]}
        if machine.kind == "cuda":
            phases[name] = Phase(parts | {"runtime": _GPU_RUNTIME}, host)
        else:
            phases[name] = Phase(host | parts, {})
    return phases


def _total(parts: Parts) -> float:
    return sum(parts.values())


def _host_parts(work: Workload, memory: MemoryPlan, machine: Machine, phase: str) -> Parts:
    """What only this phase keeps in host memory."""
    if phase == "save":
        return {"saved copy": _saved_bytes(work)}
    if phase == "train" and memory.offload_activations:
        per_token = max(shape.layers * shape.width for shape in work.learners) * work.dtype.itemsize
        return {"layers' inputs": _pass_tokens(work, memory, machine) * per_token}
    return {}


def _saved_bytes(work: Workload) -> float:
    """What rank 0 holds while it saves: an adapter, or one file of a model."""
    itemsize, policy = work.dtype.itemsize, work.policy
    if policy.is_adapter:
        return policy.trained * itemsize
    return min(policy.parameters * itemsize, max(MAX_FILE_BYTES, policy.largest_tensor * itemsize))


def _engine_weight_bytes(work: Workload, shards: int) -> float:
    policy_bytes = work.policy.parameters * work.dtype.itemsize
    if work.uses_vllm:
        unused_tower = 0 if work.images else work.policy.tower * work.dtype.itemsize
        return (policy_bytes - unused_tower) / work.config.rollout.tensor_parallel
    return policy_bytes if shards > 1 else 0.0  # hf generates with the policy itself, gathered if it is sharded


def _optimizer_bytes(work: Workload, shape: Shape, memory: MemoryPlan, machine: Machine) -> float:
    """The optimizer's state, the float32 weights where they are a copy, and ZeRO-3's lasting gradient buffer."""
    state = OPTIMIZERS[work.config.train.optimizer].state_bytes(shape.trained, shape.trained_in_matrices)
    if memory.zero_stage == 0:
        return state + (0 if work.dtype == torch.float32 else 4 * shape.trained)
    has_gradient_buffer = memory.zero_stage == 3 or memory.offload_optimizer
    return (state + shape.trained * (8 if has_gradient_buffer else 4)) / machine.ranks


def _training_parts(work: Workload, shape: Shape, memory: MemoryPlan, machine: Machine) -> Parts:
    """What training one model adds to the resident state: its gradients, and the larger of a pass and an update."""
    itemsize = work.dtype.itemsize
    float32_shard = 0 if memory.offload_optimizer else 4 * shape.trained / machine.ranks  # of the gradient
    buckets = 2 * itemsize * min(shape.trained, MAX_BUCKET_ELEMENTS)
    # An update flattens its share of the gradient in float32, after the activations have gone.
    gradients: float
    flattened: float
    if memory.zero_stage == 0:
        gradients = shape.trained * itemsize
        flattened = 0 if itemsize == 4 else 4 * shape.trained
    elif memory.zero_stage == 1:
        gradients = shape.trained * itemsize + buckets
        flattened = 2 * float32_shard
    elif memory.zero_stage == 2:
        gradients = float32_shard + buckets
        flattened = float32_shard
    else:
        gradients = buckets
        flattened = min(float32_shard, 4 * SUB_GROUP_ELEMENTS)
    if not shape.is_adapter:
        # The embedding's gradient, before it is added in. In bfloat16 the head's gradient takes more: its float32 sum,
        # and a rounded copy of that.
        gradients += shape.largest_tensor * (4 + itemsize)
    update = {"update": flattened}
    return {"gradients": gradients} | max(_pass_parts(work, shape, memory, machine), update, key=_total)


def _pass_tokens(work: Workload, memory: MemoryPlan, machine: Machine) -> int:
    groups = math.ceil(work.config.rollout.prompts / machine.ranks / work.config.train.minibatches)
    return max(
        min(memory.micro_batch_tokens, groups * work.group_tokens),
        math.ceil(work.max_length / memory.sequence_parallel),
    )


def _pass_parts(work: Workload, shape: Shape, memory: MemoryPlan, machine: Machine) -> Parts:
    """The peak of one micro-batch's forward and backward pass."""
    itemsize, tokens = work.dtype.itemsize, _pass_tokens(work, memory, machine)
    per_layer: float = shape.layer_activations
    if memory.offload_activations:
        per_layer -= shape.chunked_activations * max(1 - CHUNK_TOKENS / tokens, 0)
    if memory.expert_parallel > 1:  # the tokens' copies as they arrive, and as they come back
        per_layer += 2 * shape.routed_width
    per_layer *= 0.8 if shape.is_adapter else 1  # frozen layers need not keep their inputs
    if memory.offload_activations:  # of the layers' inputs, only the one in use is on the device
        per_token = shape.width + 2 * per_layer
    elif memory.gradient_checkpointing:
        per_token = shape.layers * shape.width + 2 * per_layer
    else:
        per_token = (shape.layers + 1) * per_layer
    chunk = chunk_logits(machine.kind, memory.offload_activations)
    logits = min(tokens * shape.vocabulary, chunk) if shape is work.policy else 0
    logit_itemsize = 4 if work.config.model.float32_head else itemsize
    parts = {"activations": tokens * per_token * itemsize, "logits": 2 * logit_itemsize * logits}
    parts["logits"] += 3 * 4 * min(logits, BLOCK_LOGITS[machine.kind])  # three float32 copies of a block
    if work.teacher and memory.zero_stage == 3:
        parts["teacher's head"] = itemsize * work.teacher.vocabulary * work.teacher.width
    if shape.adapted_experts:
        layers_held = 2 if memory.gradient_checkpointing else shape.layers + 1
        parts["merged experts"] = itemsize * shape.adapted_experts * layers_held / shape.layers
    if work.images:  # at most, prompts are all images
        parts["images"] = itemsize * shape.tower_activations * tokens * (work.prompt_tokens / work.group_tokens or 1)
    if memory.zero_stage == 3:
        parts["gathered"] = itemsize * min(shape.parameters, 4 * MAX_BUCKET_ELEMENTS + shape.largest_tensor)
        if shape.layer_experts:  # those of a layer that this rank runs are whole, and so is their gradient
            parts["experts"] = (1 if shape.is_adapter else 2) * itemsize * shape.layer_experts / memory.expert_parallel
    return parts


def _generation_activation_bytes(work: Workload, memory: MemoryPlan, machine: Machine) -> float:
    samples = work.groups_per_replica(machine.ranks) * work.config.rollout.samples
    rows = batch_rows(samples) if machine.kind == "cuda" and work.uses_vllm else min(samples, _CPU_BATCH_ROWS)
    tokens = _ENGINE_BATCH_TOKENS[machine.kind]
    if memory.small_engine:
        rows, tokens = SMALL_ENGINE_ROWS, SMALL_ENGINE_TOKENS
    activations = tokens * work.policy.layer_activations * work.dtype.itemsize
    if work.images:
        activations += work.prompt_tokens * work.policy.tower_activations * work.dtype.itemsize
    return activations + 4 * 4 * rows * work.policy.vocabulary  # and four float32 copies of the logits
