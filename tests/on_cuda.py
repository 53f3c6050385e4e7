"""engines/test_cuda_validation.py runs this: vLLM's checks for its CUDA platform, on a GPU run's engines and requests.

Only the card's answers about itself are made up. A platform is chosen once, so this needs a process of its own.
"""

import json
import os
import sys
import tempfile
import traceback
from dataclasses import replace
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import families
import peft
import tiny
import torch

from rlhf.config.schema import EngineConfig
from rlhf.distributed import groups
from rlhf.distributed.ranks import ALONE
from rlhf.inference import vllm_compat, vllm_options
from rlhf.inference.interface import EnginePlan
from rlhf.inference.vllm_requests import sampling_parameters, scoring_parameters
from rlhf.models.float32_head import use_float32_head
from rlhf.types import MemoryPlan, ModelFiles, Request, Sampling

PLANNED = EnginePlan(length=256, memory=MemoryPlan(2, 4096, cache_bytes=int(8e9)), samples=256)
ENGINES = {  # each with its family, the run's plan and the user's keys
    "planned": ("qwen3", PLANNED, {}),
    "unplanned": ("qwen3", EnginePlan(), {}),
    "awake": ("qwen3", replace(PLANNED, may_stay_awake=True), {}),
    "raw log-probabilities": ("qwen3", replace(PLANNED, tempered_logprobs=False), {}),
    "520 rows": ("qwen3", replace(PLANNED, samples=520), {}),
    "1024 rows": ("qwen3", replace(PLANNED, length=512, samples=4096), {}),
    "the user's graphs": (
        "qwen3",
        replace(PLANNED, samples=1024),
        {"vllm": {"compilation_config": {"cudagraph_capture_sizes": [8]}}},
    ),
    "the user's token budget": ("qwen3", PLANNED, {"vllm": {"max_num_batched_tokens": 1024}}),
    "shared, on a small card": (
        "qwen3",
        replace(PLANNED, shares_weights=True, memory=replace(PLANNED.memory, small_engine=True)),
        {},
    ),
    "lora": ("qwen3", PLANNED, {}),
    "served": (
        "qwen3",
        EnginePlan(256, may_stay_awake=True, shares_weights=True, adapter_slots=8, adapter_rank=32),
        {},
    ),
    "float32 head": ("qwen3", PLANNED, {}),
    "tensor parallel": ("qwen3", PLANNED, {"tensor_parallel": 2}),
    "fp8": ("qwen3", PLANNED, {"vllm": {"quantization": "fp8", "kv_cache_dtype": "fp8"}}),
    "batch job": ("qwen3", EnginePlan(length=64, is_batch_job=True), {}),
    "masks": ("qwen3", replace(PLANNED, records_mask=True), {}),
    "likeliest tokens": ("qwen3", replace(PLANNED, records_top=32), {}),
    "both replays": ("qwen3_moe", replace(PLANNED, records_mask=True, records_experts=True), {"tensor_parallel": 2}),
    **{name: (name, PLANNED, {}) for name in families.FAMILIES},
    **{f"{name} with images": (name, replace(PLANNED, images=2), {}) for name in families.WITH_IMAGES},
    **{
        f"{name} with replay": (name, replace(PLANNED, records_experts=True), {})
        for name, family in families.FAMILIES.items()
        if any("experts" in key for key in family.text)
    },
}
SAMPLINGS = [
    Sampling(4, eos_ids=(1, 100)),
    Sampling(4, temperature=0),
    Sampling(4, temperature=0.7, top_p=0.9),
    Sampling(4, top_k=20, stop=("\n",)),
    Sampling(4, repetition_penalty=1.2),
]


def become_an_h100():
    os.environ.pop("VLLM_USE_V2_MODEL_RUNNER", None)  # the test's process has set it for a CPU
    groups.device = lambda: torch.device("cuda", 0)
    torch.cuda.mem_get_info = lambda *_: (60e9, 80e9)
    torch.cuda.device_count = lambda: 2
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.get_device_name = lambda *_: "NVIDIA H100 80GB HBM3"
    torch.cuda.get_device_properties = lambda *_: SimpleNamespace(total_memory=80e9, multi_processor_count=132)
    for name in ("_C_stable_libtorch", "_moe_C_stable_libtorch", "vllm_flash_attn._vllm_fa3_C"):  # compiled kernels
        sys.modules[f"vllm.{name}"] = ModuleType(name)
    for kind in ("fp8", "block_fp8"):
        setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{kind}", lambda capability: True)  # noqa: SLF001
    from triton.backends import backends

    with mock.patch.dict(backends, cpu=SimpleNamespace(driver=None)):  # vLLM looks for a back end that can compile
        vllm_compat.import_vllm()
        import vllm.triton_utils
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    NonNvmlCudaPlatform.is_cumem_allocator_available = lambda self: True  # it is compiled too
    vllm.platforms.current_platform = NonNvmlCudaPlatform()


def validated(name, scratch):
    from vllm import EngineArgs
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.input_processor import InputProcessor

    family, plan, keys = ENGINES[name]
    folder = scratch / family
    if not folder.exists():
        families.save(family, folder)
    model = families.model(family).bfloat16()
    if name == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    if name == "float32 head":
        use_float32_head(model)
    if plan.is_batch_job:
        plan = replace(plan, files=ModelFiles(str(folder)))
    os.environ.update(RANK="0", WORLD_SIZE=str(keys.get("tensor_parallel", 1)))
    arguments = {"model": str(folder)} | vllm_options.vllm_arguments(model, EngineConfig(**keys), plan, True, ALONE)
    config = EngineArgs(**arguments).create_engine_config(UsageContext.LLM_CLASS)
    assert config.device_config.device_type == "cuda"
    assert config.use_v2_model_runner and not config._get_v2_model_runner_unsupported_features()  # noqa: SLF001

    inputs, prompt = InputProcessor(config), {"type": "token", "prompt_token_ids": [3, 4]}
    samplings = [replace(sampling, records_top=plan.records_top) for sampling in SAMPLINGS]
    requests = [Request([3, 4], sampling, seed=2**63 - 1, logprobs=True) for sampling in samplings]
    for parameters in (
        *(sampling_parameters(each, config.model_config) for each in requests),
        scoring_parameters(config.model_config),
    ):
        inputs.process_inputs("0", prompt, parameters, supported_tasks=("generate",))
    graphs = config.compilation_config.cudagraph_capture_sizes
    return {"rows": config.scheduler_config.max_num_seqs, "largest graph": max(graphs, default=0)}


if __name__ == "__main__":
    if not tiny.ON_GPU:
        become_an_h100()
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[2:] or ENGINES:
            try:
                results[name] = validated(name, Path(scratch))
            except Exception:
                results[name] = {"refused": traceback.format_exc()}
    results["environment"] = {"FlashInfer samples": vllm_compat.import_vllm().envs.VLLM_USE_FLASHINFER_SAMPLER}
    Path(sys.argv[1]).write_text(json.dumps(results))
