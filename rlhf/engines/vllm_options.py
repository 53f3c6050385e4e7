"""The arguments with which vLLM is started. The ranks that start it together agree on its memory."""

import dataclasses
import inspect
import os
from typing import Any

import psutil
import torch

from rlhf.config.schema import EngineConfig
from rlhf.dist import groups
from rlhf.dist.ranks import Ranks
from rlhf.engines.interface import EnginePlan
from rlhf.engines.vllm_compat import has_runtime_lora, import_vllm
from rlhf.errors import UserError, nearest
from rlhf.models.float32_head import has_float32_head
from rlhf.models.load import context_length
from rlhf.models.lora import base_model, has_experts
from rlhf.models.weights import plain_adapter_rank
from rlhf.types import Architecture, Model

DEFAULT_MAX_LENGTH = 8192
CACHE_BLOCK_TOKENS = 32
_CPU_CACHE_TOKENS = 32768
_LEAST_ROWS, _MOST_ROWS = 128, 1024
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_GPU_ONLY = ("cpu_offload_gb", "gpu_memory_utilization")  # vLLM would ignore them in silence
# The sync and its checks depend on these.
_OURS = (
    *("model", "tokenizer", "load_format", "distributed_executor_backend", "tensor_parallel_size", "logprobs_mode"),
    *("data_parallel_size", "pipeline_parallel_size", "enable_lora", "max_loras", "max_lora_rank", "model_impl"),
)


def check_user_options(options: dict[str, Any]) -> None:
    vllm = import_vllm()
    valid = {field.name for field in dataclasses.fields(vllm.EngineArgs)} | set(inspect.signature(vllm.LLM).parameters)
    for name in options:
        if name in _OURS:
            raise UserError(f"rollout.vllm.{name} cannot be set: it follows from the model and the rollout keys.")
        if name in _GPU_ONLY and options[name] and groups.device().type != "cuda":
            raise UserError(
                f"rollout.vllm.{name} needs a GPU, and there is none. On CPU, kv_cache_memory_bytes sets the memory."
            )
        if name not in valid:
            raise UserError(f"Unknown key 'rollout.vllm.{name}'.{nearest(name, valid)}")


def vllm_arguments(
    model: Model, config: EngineConfig, plan: EnginePlan, offloads: bool, ranks: Ranks
) -> dict[str, Any]:
    inner = base_model(model)
    arguments = device_arguments(inner.config, inner.dtype, config, plan, offloads, ranks) | {
        "dtype": str(inner.dtype).removeprefix("torch."),
        "generation_config": "vllm",
        # Only a model that is already running its own code, which the user had to allow.
        "trust_remote_code": type(inner).__module__.startswith("transformers_modules"),
    }
    # Junk, so that a tensor which never arrives shows at once.
    arguments |= {"model": plan.path} if plan.path else {"load_format": "dummy"}
    if rank := _adapter_slot_rank(model):
        arguments |= {"enable_lora": True, "max_loras": 1, "max_lora_rank": rank}
    if has_float32_head(inner):
        arguments["hf_overrides"] = {"head_dtype": "float32"}
    return with_user_options(arguments, config.vllm)


def with_user_options(arguments: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Where both give a mapping, such as hf_overrides, the user's entries join ours."""
    merged = dict(arguments)
    for name, value in options.items():
        both_are_mappings = isinstance(value, dict) and isinstance(merged.get(name), dict)
        merged[name] = with_user_options(merged[name], value) if both_are_mappings else value
    return merged


def device_arguments(
    model_config: Architecture, dtype: torch.dtype, config: EngineConfig, plan: EnginePlan, offloads: bool, ranks: Ranks
) -> dict[str, Any]:
    length = plan.length if plan.is_alone else engine_length(model_config, config, plan.length)
    arguments: dict[str, Any] = {
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": config.tensor_parallel,
        "max_model_len": length,
        "disable_log_stats": True,
    }
    if groups.device().type == "cuda":
        return arguments | gpu_arguments(config, plan, offloads, ranks)
    planned = plan.layout.cache_bytes if plan.layout else 0
    budget = psutil.virtual_memory().available // (4 * groups.local_world_size())
    wanted = max(_CPU_CACHE_TOKENS, 2 * length) * cache_bytes_per_token(model_config, dtype)
    cache = planned or min(ranks.all_gather(min(wanted, budget)))
    arguments["block_size"] = CACHE_BLOCK_TOKENS  # small, so that the samples of a short prompt share its prefill
    return arguments | {"enforce_eager": not plan.compiles_on_cpu, "kv_cache_memory_bytes": cache}


def gpu_arguments(config: EngineConfig, plan: EnginePlan, offloads: bool, ranks: Ranks) -> dict[str, Any]:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    arguments: dict[str, Any] = {"enable_sleep_mode": not (plan.is_alone or plan.may_stay_awake)}
    share = (0.85 if offloads else 0.35) * free / total
    if plan.layout and "gpu_memory_utilization" not in config.vllm:
        # Beside a cache of a given size, vLLM only checks that the share is free as it starts. More than the cache
        # would make the start fail whenever another process on the GPU grew in the meantime.
        arguments["kv_cache_memory_bytes"] = plan.layout.cache_bytes
        share = min(plan.layout.cache_bytes, free) / total
    arguments["gpu_memory_utilization"] = ranks.all_reduce_objects(share, min)
    if plan.samples and "max_num_batched_tokens" not in config.vllm:  # which must be no smaller
        arguments["max_num_seqs"] = batch_rows(plan.samples)
    if config.tensor_parallel > 1 and torch.cuda.device_count() == 1:
        # Each rank sees only its own GPU, as on Ray. NCCL can work so, but vLLM's own all-reduces open the others'.
        os.environ.setdefault("VLLM_ALLREDUCE_USE_SYMM_MEM", "0")
        os.environ.setdefault("VLLM_ALLREDUCE_USE_FLASHINFER", "0")
        arguments["disable_custom_all_reduce"] = True
        arguments["compilation_config"] = {"pass_config": {"fuse_allreduce_rms": False}}
    return arguments


def batch_rows(samples: int) -> int:
    """The requests that vLLM runs at once on a GPU. Its own default, 256 on most, would queue a step's samples."""
    return min(max(samples, _LEAST_ROWS), _MOST_ROWS)


def engine_length(model_config: Architecture, config: EngineConfig, needed: int) -> int:
    length = max(needed, DEFAULT_MAX_LENGTH)
    given = config.vllm.get("max_model_len")
    return given if isinstance(given, int) and given > 0 else min(length, context_length(model_config) or length)


def cache_heads(model_config: Architecture) -> int:
    text = model_config.get_text_config()
    return getattr(text, "num_key_value_heads", None) or getattr(text, "num_attention_heads", 1)


def cache_bytes_per_token(model_config: Architecture, dtype: torch.dtype) -> int:
    text = model_config.get_text_config()
    head_size = getattr(text, "head_dim", None) or text.hidden_size // getattr(text, "num_attention_heads", 1)
    return 2 * text.num_hidden_layers * cache_heads(model_config) * head_size * dtype.itemsize


def _adapter_slot_rank(model: Model) -> int | None:
    """None where the adapter has to be merged into the streamed weights instead."""
    inner, rank = base_model(model), plain_adapter_rank(model)
    if rank is None or (groups.device().type == "cuda" and inner.dtype == torch.float32):  # the kernels refuse float32
        return None
    if has_experts(inner):  # vLLM would make slots for every expert too
        return None
    if not has_runtime_lora(inner):
        return None
    return next((slot for slot in _LORA_RANKS if slot >= rank), None)
