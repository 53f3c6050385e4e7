"""The arguments with which vLLM is started."""

import dataclasses
import inspect
import os
from typing import Any

import psutil
import torch

from rlhf.config.schema import EngineConfig
from rlhf.dist import groups
from rlhf.errors import UserError, nearest
from rlhf.models.load import context_length
from rlhf.models.lora import base_model
from rlhf.models.weights import plain_adapter_rank

DEFAULT_MAX_LENGTH = 8192
_CPU_CACHE_TOKENS = 32768
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# The sync and its checks depend on these.
_OURS = (
    *("model", "tokenizer", "load_format", "distributed_executor_backend", "tensor_parallel_size", "logprobs_mode"),
    *("data_parallel_size", "pipeline_parallel_size", "enable_lora", "max_loras", "max_lora_rank"),
)


def import_vllm() -> Any:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the engine lives in the trainer's process
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    import vllm

    return vllm


def check_user_options(options: dict[str, Any]) -> None:
    vllm = import_vllm()
    valid = {field.name for field in dataclasses.fields(vllm.EngineArgs)} | set(inspect.signature(vllm.LLM).parameters)
    for name in options:
        if name in _OURS:
            raise UserError(f"rollout.vllm.{name} cannot be set: it follows from the model and the rollout keys.")
        if name not in valid:
            raise UserError(f"Unknown key 'rollout.vllm.{name}'.{nearest(name, valid)}")


def vllm_arguments(model: Any, config: EngineConfig, needed_length: int, offloads: bool) -> dict[str, Any]:
    inner = base_model(model)
    max_length = max(needed_length, DEFAULT_MAX_LENGTH)
    arguments = {
        "dtype": str(inner.dtype).removeprefix("torch."),
        "load_format": "dummy",  # junk, so that a tensor which never arrives shows at once
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": config.tensor_parallel,
        "max_model_len": min(max_length, context_length(inner.config) or max_length),
        "generation_config": "vllm",
        "disable_log_stats": True,
        # Only a model that is already running its own code, which the user had to allow.
        "trust_remote_code": type(inner).__module__.startswith("transformers_modules"),
    }
    if groups.device().type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        share = (0.85 if offloads else 0.35) * free / total
        arguments |= {"enable_sleep_mode": True, "gpu_memory_utilization": min(groups.all_gather(share))}
    else:
        tokens = max(_CPU_CACHE_TOKENS, 2 * config.vllm.get("max_model_len", arguments["max_model_len"]))
        budget = psutil.virtual_memory().available // (4 * int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
        cache_bytes = min(groups.all_gather(min(tokens * _cache_bytes_per_token(inner), budget)))
        # Small blocks let the samples of a short prompt share its prefill.
        arguments |= {"enforce_eager": True, "kv_cache_memory_bytes": cache_bytes, "block_size": 32}
    if rank := _adapter_slot_rank(model):
        arguments |= {"enable_lora": True, "max_loras": 1, "max_lora_rank": rank}
    return arguments | config.vllm


def _cache_bytes_per_token(model: Any) -> int:
    config = model.config.get_text_config()
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    cached_heads = getattr(config, "num_key_value_heads", None) or heads
    return 2 * config.num_hidden_layers * cached_heads * head_size * model.dtype.itemsize


def _adapter_slot_rank(model: Any) -> int | None:
    """None where the adapter has to be merged into the streamed weights instead."""
    from vllm.model_executor.models import ModelRegistry, supports_lora

    inner, rank = base_model(model), plain_adapter_rank(model)
    if rank is None or (groups.device().type == "cuda" and inner.dtype == torch.float32):  # the kernels refuse float32
        return None
    registered = ModelRegistry.models.get(architecture(inner))
    if registered is None or not supports_lora(registered.load_model_cls()):
        return None
    return next((slot for slot in _LORA_RANKS if slot >= rank), None)


def architecture(model: Any) -> str:
    """The name of the model's class, or of the one that the user's subclass extends."""
    from vllm.model_executor.models import ModelRegistry

    names = [cls.__name__ for cls in type(base_model(model)).__mro__]
    return next((name for name in names if name in ModelRegistry.get_supported_archs()), names[0])
