"""The private names of other libraries that the *_compat.py files rely on. After an upgrade, a failure names one."""

import ast
import inspect
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest

import rlhf

ZERO = "deepspeed.runtime.zero"
VLLM_LAYERS = "vllm.model_executor.layers"

# MODULE:ATTRIBUTE must exist.
ATTRIBUTES = [
    "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu",
    "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward",
    "torch:cpu._init_amx",
    "torch._dynamo:config.recompile_limit",
    "torch.fx.experimental._config:use_duck_shape",
    "torch.distributed:ProcessGroup._get_backend",
    "torch.distributed.distributed_c10d:_get_default_group",
    "torch.distributed.distributed_c10d:_get_default_store",
    "torch.distributed.distributed_c10d:_set_pg_timeout",
    "torch.distributed.distributed_c10d:_world.pg_map",
    "torch.distributed.distributed_c10d:default_pg_timeout",
    "torch.distributed.distributed_c10d:default_pg_nccl_timeout",
    "transformers:GenerationConfig._get_default_generation_params",
    "transformers:GenerationMixin._prepare_generation_config",
    "transformers:PretrainedConfig._attn_implementation",
    "transformers:PreTrainedTokenizerFast._encode_plus",
    "transformers.core_model_loading:revert_weight_conversion",
    "transformers.modeling_utils:_load_state_dict_into_zero3_model",
    "transformers.models.qwen3_5.modeling_qwen3_5:torch_chunk_gated_delta_rule",
    "transformers.models.granitemoehybrid.modeling_granitemoehybrid:mamba2_chunk_scan",
    "transformers.models.lfm2.modeling_lfm2:causal_conv1d_fn",
    "vllm.config:ModelConfig.is_mm_prefix_lm",
    "vllm.model_executor.model_loader.reload.meta:SKIP_TENSORS",
    "vllm.model_executor.model_loader.reload.meta:SKIP_LOAD_TENSORS",
    "vllm.model_executor.models.gpt_oss:GptOssModel._try_load_streamed_expert",
    "vllm.model_executor.models.transformers.base:Base._decorate_cls_for_torch_compile",
    "vllm.model_executor.models.utils:StageMissingLayer",
    "vllm.distributed.aux_output_connector.worker:get_tp_group",
    "vllm.lora.lora_model:LoRAModel.from_lora_tensors",
    "vllm.v1.outputs:SamplingMaskLists.to_nested_list",
    f"{ZERO}.stage3:z3_leaf_parameter",
    "deepspeed.utils.z3_leaf_module:set_z3_leaf_module",
    "vllm.outputs:CompletionOutput.routed_experts",
    "vllm.outputs:CompletionOutput.sampling_mask",
    "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
    "deepspeed.ops:__compatible_ops__",
    f"{ZERO}:GatheredParameters",
    f"{ZERO}.stage3:DeepSpeedZeroOptimizer_Stage3.get_param_id",
    "vllm.distributed:destroy_model_parallel",
    "vllm.distributed.device_communicators.cpu_communicator:_CPUSHMDistributed.make_group_name",
    "vllm.model_executor.models:ModelRegistry.models",
    "vllm.model_executor.models:supports_lora",
    "vllm.v1.executor.abstract:Executor.shutdown",
    "vllm.model_executor.model_loader.dummy_loader:DummyModelLoader.create_model",
    "vllm.model_executor.model_loader.dummy_loader:DummyModelLoader.get_external_weight_memory",
    f"{VLLM_LAYERS}.utils:dispatch_cpu_unquantized_gemm",
    f"{VLLM_LAYERS}.quantization.online.fp8:OnlineLinearBase.uses_meta_device",
    f"{ZERO}.parameter_offload:FWD_MODULE_STACK",
    f"{ZERO}.partitioned_param_coordinator:PartitionedParameterCoordinator._clean_inflight_param_registry",
    f"{ZERO}.partitioned_param_coordinator:PartitionedParameterCoordinator._invalidate_trace",
    f"{ZERO}.stage3:DeepSpeedZeroOptimizer_Stage3._overflow_clean_up",
    f"{ZERO}.stage_1_and_2:DeepSpeedZeroOptimizer._release_ipg_buffers",
    f"{ZERO}.stage_1_and_2:DeepSpeedZeroOptimizer._backward_active_depth",
    "vllm.v1.sample.ops.topk_topp_sampler:apply_top_k_top_p",
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner._bookkeeping_sync",
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner.reload_weights",
    "vllm.lora.layers:LogitsProcessorWithLoRA",
    "deepspeed.module_inject.auto_ep_layer:_AllToAllV",
    "deepspeed.module_inject.auto_ep_layer:compute_split_plan",
    "deepspeed.sequence.layer:_SeqAllToAll",
    "deepspeed.utils.groups:_create_expert_and_data_parallel",
    "deepspeed.utils.groups:_get_expert_data_parallel_group",
]
# These are set on instances or are words of a message, so they are looked for in the module's source.
WORDS = [
    *(f"torch.nn.modules.module:{name}" for name in ("_non_persistent_buffers_set", "_forward_pre_hooks")),
    "transformers.generation.configuration_utils:_from_model_config",
    *(f"{ZERO}.partition_parameters:{name}" for name in ("ds_id", "ds_numel", "ds_shape", "ds_tensor")),
    *(f"{ZERO}.stage3:{name}" for name in ("grad_position", "fp32_partitioned_groups_flat")),
    "deepspeed.utils.mixed_precision_linkage:_hp_mapping",
    *(f"{ZERO}.{name}:self.clip_grad" for name in ("stage_1_and_2", "stage3")),
    "deepspeed.runtime.engine:def buffered_allreduce_fallback",
    *(f"deepspeed.utils.tensor_fragment:{name}" for name in ("lp_fragment_address", "hp_fragment_address")),
    "deepspeed.runtime.fp16.unfused_optimizer:fp32_groups",
    "peft.tuners.lora.layer:_did_swap_in_out_features",
    "vllm.model_executor.custom_op:_forward_method",
    "vllm.v1.engine.core:batch_queue",
    *(f"vllm.v1.engine.output_processor:{name}" for name in ("request_states", "external_req_id", "output_token_ids")),
    *(f"vllm.v1.engine.output_processor:{name}" for name in ("routed_experts_chunks", "sampling_mask_chunks")),
    *(f"vllm.v1.{name}:self.return_sampling_mask" for name in ("core.sched.scheduler", "worker.gpu.sample.sampler")),
    "vllm.lora.model_manager:_last_mapping",
    "vllm.lora.worker_manager:_adapter_manager",
    "vllm.v1.engine.core_client:_finalizer",
    "vllm.v1.worker.gpu_model_runner:discard_request_mask",
    "vllm.v1.worker.gpu_worker:Memory usage increased after sleeping",
    "vllm.lora.layers.base_linear:lora_a_stacked",
    "vllm.lora.punica_wrapper.punica_cpu:add_lora_linear",
    f"{VLLM_LAYERS}.layernorm:variance_size_override",
    f"{VLLM_LAYERS}.utils:cpu_linear",
    "vllm.lora.model_manager:lora_index_to_id",
    "vllm.lora.punica_wrapper.punica_cpu:add_lora_logits",
    "transformers.integrations.moe:_is_expert_parallel",
    *(f"deepspeed.runtime.engine:{name}" for name in ("ds_zero_placement_family", "ds_zero_partition_group_name")),
    f"{ZERO}.partition_parameters:ds_zero_partition_process_group",
    f"{ZERO}.parameter_offload:applied_pre_backward_ref_cnt",
]


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_the_library_still_has(name):
    module, _, path = name.partition(":")
    *owners, last = path.split(".")
    assert hasattr(reduce(getattr, owners, import_module(module)), last)


@pytest.mark.parametrize("name", WORDS)
def test_the_librarys_source_still_says(name):
    module, _, word = name.partition(":")
    assert word in inspect.getsource(import_module(module))


def test_only_the_compat_files_import_from_inside_vllm_or_deepspeed():
    """ruff's rule SLF001 does the same for private members."""
    public = ("vllm.lora.request", "vllm.config")
    found = [
        f"{path.name}: {node.module}"
        for path in Path(rlhf.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(("vllm.", "deepspeed."))
        if node.module not in public and not path.name.endswith("_compat.py")
    ]
    assert found == []
