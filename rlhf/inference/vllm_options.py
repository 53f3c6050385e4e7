"""The arguments with which vLLM is started. The ranks that start it together agree on its memory."""

import dataclasses
import inspect
import math
import os
from collections.abc import Mapping
from typing import Any

import psutil
import torch

from rlhf.config.schema import EngineConfig
from rlhf.distributed import groups
from rlhf.distributed.ranks import Ranks
from rlhf.errors import UserError, nearest
from rlhf.inference.cache_shape import CacheShape, cache_shape
from rlhf.inference.interface import EnginePlan
from rlhf.inference.vllm_compat import architecture, has_runtime_lora, has_v2_runner, import_vllm, is_native
from rlhf.models.experts import has_experts
from rlhf.models.float32_head import has_float32_head
from rlhf.models.layers import base_model
from rlhf.models.load import context_length
from rlhf.models.quantize import quantized_layers
from rlhf.models.vision import reads_images
from rlhf.models.weights import plain_adapter_rank
from rlhf.types import Architecture, Model

DEFAULT_MAX_LENGTH = 8192
SMALL_ENGINE_TOKENS = 2048  # where memory is short: the most in one pass, and the default length
SMALL_ENGINE_ROWS = 128
CACHE_BLOCK_TOKENS = 32
_CPU_CACHE_TOKENS, _CPU_SEQUENCES = 32768, 64
_MIN_BATCH_ROWS, _MAX_BATCH_ROWS = 128, 1024
_VLLMS_LARGEST_GRAPH, _GRAPH_SIZE_STEP = 512, 16  # in rows, by default
# Without a memory plan, vLLM takes this share of the GPU's free memory.
_SHARE_IF_MODEL_IS_OFFLOADED, _SHARE_BESIDE_MODEL = 0.85, 0.35
_LEAST_SHARE_FOR_CACHE = 0.1
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the sizes of adapter slot that vLLM offers
_GPU_ONLY_OPTIONS = ("cpu_offload_gb", "gpu_memory_utilization")  # on CPU, vLLM would silently ignore them
# The weight sync and its checks depend on these.
_RESERVED_OPTIONS = (
    "model",
    "tokenizer",
    "revision",
    "load_format",
    "distributed_executor_backend",
    "tensor_parallel_size",
    "logprobs_mode",
    "data_parallel_size",
    "pipeline_parallel_size",
    "enable_lora",
    "max_loras",
    "max_lora_rank",
    "model_impl",
)


def check_user_options(options: Mapping[str, object]) -> None:
    vllm = import_vllm()
    valid = {field.name for field in dataclasses.fields(vllm.EngineArgs)} | set(inspect.signature(vllm.LLM).parameters)
    for name in options:
        if name in _RESERVED_OPTIONS:
            raise UserError(
                f"rollout.vllm.{name} cannot be set: it follows from the model and the rollout keys. Remove it."
            )
        if name in _GPU_ONLY_OPTIONS and options[name] and groups.device().type != "cuda":
            raise UserError(
                f"rollout.vllm.{name} needs a GPU, and there is none. "
                "On CPU, set the memory with rollout.vllm.kv_cache_memory_bytes."
            )
        if name not in valid:
            raise UserError(f"Unknown key 'rollout.vllm.{name}'.{nearest(name, valid)}")


def vllm_arguments(
    model: Model, config: EngineConfig, plan: EnginePlan, offloads: bool, ranks: Ranks
) -> dict[str, object]:
    """Returns the arguments for `vllm.LLM`.

    `offloads` says whether the trainer's model leaves the device while the engine generates.
    """
    inner = base_model(model)
    arguments = device_arguments(inner.config, inner.dtype, config, plan, offloads, ranks) | {
        "dtype": str(inner.dtype).removeprefix("torch."),
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs" if plan.tempered_logprobs else "raw_logprobs",
        # True only if the model already runs remote code, which the user had to allow.
        "trust_remote_code": type(inner).__module__.startswith("transformers_modules"),
    }
    if plan.files:
        arguments |= {"model": plan.files.path, "revision": plan.files.revision}
    else:
        arguments["load_format"] = "dummy"  # random weights, so that a tensor which never arrives shows at once
    if plan.adapter_slots:
        arguments |= {"enable_lora": True, "max_loras": plan.adapter_slots, "max_lora_rank": plan.adapter_rank}
    elif rank := adapter_slot_rank(model):
        arguments |= {"enable_lora": True, "max_loras": 1, "max_lora_rank": rank}
    if plan.shares_weights:  # the layers then compile to other code, which must have another key in vLLM's cache
        arguments["additional_config"] = {"shared_weights": sorted(quantized_layers(inner))}
    if has_float32_head(inner):
        arguments["hf_overrides"] = {"head_dtype": "float32"}
    if reads_images(inner.config) and plan.images:
        arguments["limit_mm_per_prompt"] = {"image": plan.images, "video": 0, "audio": 0}
        arguments["skip_mm_profiling"] = "kv_cache_memory_bytes" in arguments  # it would try the largest image possible
        arguments["mm_device_do_normalize"] = False  # random weights would replace the mean and deviation for good
    elif reads_images(inner.config):
        arguments["language_model_only"] = True
    if plan.records_experts:
        arguments["enable_return_routed_experts"] = True
    if plan.records_top:
        arguments["max_logprobs"] = plan.records_top
    if plan.records_mask and has_v2_runner():  # on the V1 runner, our own sampler records them
        arguments["return_sampling_mask"] = True
    if not is_native(architecture(model)):  # to compile it, vLLM would rewrite the class that the trainer runs
        no_compiling: dict[str, object] = {"enforce_eager": True}
        if groups.device().type == "cuda":
            no_compiling = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
        arguments = with_user_options(arguments, no_compiling)
    return with_user_options(arguments, config.vllm)


def with_user_options(arguments: Mapping[str, object], options: Mapping[str, object]) -> dict[str, object]:
    """Adds rollout.vllm to our arguments.

    Where both give a mapping, such as hf_overrides, the user's entries join ours.
    """
    merged = dict(arguments)
    for name, value in options.items():
        ours = merged.get(name)
        if isinstance(ours, dict) and isinstance(value, dict):
            merged[name] = with_user_options(ours, value)
        else:
            merged[name] = value
    return merged


def device_arguments(
    model_config: Architecture, dtype: torch.dtype, config: EngineConfig, plan: EnginePlan, offloads: bool, ranks: Ranks
) -> dict[str, object]:
    """The arguments that set vLLM's memory and parallelism, for a generator and a classifier alike."""
    is_small = bool(plan.memory and plan.memory.small_engine)
    length = plan.length if plan.is_batch_job else engine_length(model_config, config, plan.length, is_small)
    arguments: dict[str, object] = {
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": config.tensor_parallel,
        "max_model_len": length,
        "disable_log_stats": True,
    }
    cache = cache_shape(model_config, dtype)
    if groups.device().type == "cuda":
        return arguments | with_room_for_states(gpu_arguments(config, plan, offloads, ranks), config, cache)
    if plan.memory and plan.memory.cache_bytes:
        cache_bytes = plan.memory.cache_bytes
    else:
        budget = psutil.virtual_memory().available // (4 * groups.local_world_size())
        wanted = max(_CPU_CACHE_TOKENS, 2 * length) * cache.bytes_per_token + _CPU_SEQUENCES * cache.bytes_per_sequence
        cache_bytes = min(ranks.all_gather(min(wanted, budget)))
    arguments["block_size"] = CACHE_BLOCK_TOKENS  # small, so that the samples of a short prompt share its prefill
    return arguments | {"enforce_eager": not plan.compiles_on_cpu, "kv_cache_memory_bytes": cache_bytes}


def gpu_arguments(config: EngineConfig, plan: EnginePlan, offloads: bool, ranks: Ranks) -> dict[str, object]:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    arguments: dict[str, object] = {"enable_sleep_mode": not (plan.is_batch_job or plan.may_stay_awake)}
    share_of_free = _SHARE_IF_MODEL_IS_OFFLOADED if offloads else _SHARE_BESIDE_MODEL
    share = share_of_free * free / total
    if plan.memory and "gpu_memory_utilization" not in config.vllm:
        # Given the cache's size, vLLM only checks that the share is free as it starts. A share larger than the cache
        # would make the start fail whenever another process on the GPU grew in the meantime.
        arguments["kv_cache_memory_bytes"] = plan.memory.cache_bytes
        share = min(plan.memory.cache_bytes, free) / total
    arguments["gpu_memory_utilization"] = ranks.all_reduce_objects(share, min)
    # vLLM refuses a max_num_seqs above max_num_batched_tokens, so a user who sets the latter keeps vLLM's default.
    if plan.samples and "max_num_batched_tokens" not in config.vllm:
        arguments["max_num_seqs"] = batch_rows(plan.samples)
    if plan.memory and plan.memory.small_engine:
        arguments |= {"max_num_batched_tokens": SMALL_ENGINE_TOKENS, "max_num_seqs": SMALL_ENGINE_ROWS}
    rows = config.vllm.get("max_num_seqs", arguments.get("max_num_seqs", _MAX_BATCH_ROWS))  # as on an H100
    if rows > _VLLMS_LARGEST_GRAPH and not _sets_graph_sizes(config.vllm):
        # A larger batch than the largest CUDA graph would launch each of its kernels from Python.
        arguments["max_cudagraph_capture_size"] = math.ceil(rows / _GRAPH_SIZE_STEP) * _GRAPH_SIZE_STEP
    if config.tensor_parallel > 1 and torch.cuda.device_count() == 1:
        # Each rank sees only its own GPU, as on Ray. NCCL copes, but vLLM's custom all-reduces open the other GPUs.
        os.environ.setdefault("VLLM_ALLREDUCE_USE_SYMM_MEM", "0")
        os.environ.setdefault("VLLM_ALLREDUCE_USE_FLASHINFER", "0")
        arguments["disable_custom_all_reduce"] = True
        arguments["compilation_config"] = {"pass_config": {"fuse_allreduce_rms": False}}
    return arguments


def _sets_graph_sizes(options: Mapping[str, Any]) -> bool:
    """Whether the user chose the CUDA graphs' sizes, which vLLM takes as arguments or in its compilation_config."""
    compilation = options.get("compilation_config")
    names = {*options, *(compilation if isinstance(compilation, dict) else ())}
    return bool(names & {"cudagraph_capture_sizes", "max_cudagraph_capture_size"})


def with_room_for_states(arguments: dict[str, Any], config: EngineConfig, cache: CacheShape) -> dict[str, Any]:
    """Lowers max_num_seqs to the number of recurrent states that the cache has room for."""
    if not cache.recurrent_layers:
        return arguments
    given = arguments | config.vllm
    cache_bytes = given.get("kv_cache_memory_bytes")
    if cache_bytes is None:  # vLLM sizes the cache itself, from what the weights leave of its share
        cache_bytes = _LEAST_SHARE_FOR_CACHE * given["gpu_memory_utilization"] * torch.cuda.mem_get_info()[1]
    wanted = min(arguments.get("max_num_seqs", _MIN_BATCH_ROWS), given.get("max_num_batched_tokens", _MAX_BATCH_ROWS))
    return arguments | {"max_num_seqs": min(wanted, cache.most_sequences(cache_bytes * config.tensor_parallel))}


def batch_rows(samples: int) -> int:
    """How many requests vLLM runs at once on a GPU. Its default, 256 on most GPUs, would queue a step's samples."""
    return min(max(samples, _MIN_BATCH_ROWS), _MAX_BATCH_ROWS)


def engine_length(model_config: Architecture, config: EngineConfig, needed: int, is_small: bool = False) -> int:
    """vLLM's max_model_len: the user's, or else at least the default, within the model's context."""
    given = config.vllm.get("max_model_len")
    if isinstance(given, int) and given > 0:
        return given
    length = max(needed, SMALL_ENGINE_TOKENS if is_small else DEFAULT_MAX_LENGTH)
    return min(length, context_length(model_config) or length)


def adapter_slot_rank(model: Model) -> int | None:
    """The smallest of vLLM's slots that fits the adapter, or None if the adapter has to be merged into the weights."""
    rank = plain_adapter_rank(model)
    if rank is None or not has_adapter_slots(model):
        return None
    return next((slot for slot in LORA_RANKS if slot >= rank), None)


def has_adapter_slots(model: Model) -> bool:
    """Whether vLLM can hold an adapter apart from this model's weights, in a slot that the sync can check."""
    inner = base_model(model)
    if groups.device().type == "cuda" and inner.dtype == torch.float32:  # vLLM's LoRA kernels refuse float32
        return False
    if has_experts(inner):  # vLLM would make slots for every expert too
        return False
    if reads_images(inner.config) or cache_shape(inner.config, inner.dtype).recurrent_layers:
        return False  # vLLM renames and fuses their layers, so the slots could not be checked by name
    return is_native(architecture(inner)) and has_runtime_lora(inner)
