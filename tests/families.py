"""A tiny random model of each family, saved as its published checkpoints are: in its wrapper, with its processor."""

from typing import NamedTuple

import tiny
import torch
import transformers

from rlhf.models.load import policy_class

VOCABULARY = 320
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'MARKER' }}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
_TEXT = {
    **{"vocab_size": VOCABULARY, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS, "pad_token_id": tiny.EOS},
    **{"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "max_position_embeddings": 512},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.08},
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ROUTED_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "n_shared_experts": 1}
_ROUTED_EXPERTS |= {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
_SLIDING = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 6, 6]}
_LINEAR = {
    **{"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "rope_parameters": _MROPE | {"mrope_section": [6, 5, 5], "mrope_interleaved": True, "partial_rotary_factor": 1.0},
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 32, "mamba_chunk_size": 16}
_TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_GEMMA_4 = _SLIDING | {
    "vocab_size_per_layer_input": VOCABULARY,
    "global_head_dim": 64,
    "pad_token_id": 0,
    "final_logit_softcapping": 30.0,
}
_GEMMA_4_TOWER = _TOWER | {
    "num_key_value_heads": 2,
    "head_dim": 32,
    "position_embedding_size": 256,
    "default_output_length": 70,
}
_QWEN_TOWER = {"hidden_size": 64, "intermediate_size": 64, "depth": 1, "num_heads": 2, "out_hidden_size": 64}


class Family(NamedTuple):
    title: str
    text: dict
    tower: dict | None = None
    vllm_dtype: str = "float32"  # on a CPU, vLLM has only bfloat16 kernels for some layers


FAMILIES = {
    "llama": Family("Llama", {}),
    "mistral": Family("Mistral", {"sliding_window": 16}),
    "phi3": Family("Phi-3", {}),
    "gemma2": Family(
        "Gemma 2",
        {
            "sliding_window": 16,
            "attn_logit_softcapping": 0.5,
            "final_logit_softcapping": 2.0,
            "query_pre_attn_scalar": 8,
        },
    ),
    "qwen3": Family("Qwen3", {}),
    "qwen3_moe": Family("Qwen3 MoE", _EXPERTS),
    "qwen3_5": Family("Qwen3.5", _LINEAR, _QWEN_TOWER | {"num_position_embeddings": 64}, "bfloat16"),
    "qwen3_5_moe": Family(
        "Qwen3.5 MoE",
        _LINEAR | _EXPERTS | {"shared_expert_intermediate_size": 64},
        _QWEN_TOWER | {"num_position_embeddings": 64},
        "bfloat16",
    ),
    "qwen2_5_vl": Family("Qwen2.5-VL", {"rope_parameters": _MROPE}, _QWEN_TOWER | {"fullatt_block_indexes": [0]}),
    "gemma3": Family(
        "Gemma 3",
        _SLIDING | {"query_pre_attn_scalar": 32},
        _TOWER | {"image_size": 32, "patch_size": 8, "vision_use_head": False},
    ),
    "gemma4": Family("Gemma 4", _GEMMA_4 | {"hidden_size_per_layer_input": 32}, _GEMMA_4_TOWER),
    "gemma4-moe": Family(
        "Gemma 4 MoE",
        _GEMMA_4
        | {
            "hidden_size_per_layer_input": 0,
            "use_bidirectional_attention": "vision",
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        }
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
        _GEMMA_4_TOWER,
    ),
    "idefics3": Family("SmolVLM (Idefics3)", {"model_type": "llama"}, _TOWER | {"image_size": 32, "patch_size": 8}),
    "gpt_oss": Family(
        "gpt-oss",
        _SLIDING
        | _LOCAL_EXPERTS
        | {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 150000.0,
                "factor": 2.0,
                "original_max_position_embeddings": 256,
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "truncate": False,
            }
        },
    ),
    "mixtral": Family("Mixtral", _LOCAL_EXPERTS),
    "glm4_moe": Family("GLM-4.5 MoE", _ROUTED_EXPERTS),
    "deepseek_v3": Family(
        "DeepSeek V3",
        _ROUTED_EXPERTS
        | {"kv_lora_rank": 512, "q_lora_rank": 32, "qk_rope_head_dim": 64, "head_dim": 64}
        | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    ),
    "olmo2": Family("OLMo 2", {}),
    "olmo3": Family("OLMo 3", _SLIDING),
    "gpt_neox": Family("GPT-NeoX", {}),
    "lfm2": Family(
        "LFM2",
        {
            "layer_types": ["conv", "full_attention"],
            "block_auto_adjust_ff_dim": False,
            "conv_dim": 64,
            "block_dim": 64,
            "block_ff_dim": 128,
        },
    ),
    "granitemoehybrid": Family(
        "Granite 4 (Mamba 2)",
        _MAMBA
        | _LOCAL_EXPERTS
        | {
            "layer_types": ["mamba", "attention"],
            "shared_intermediate_size": 64,
            "attention_multiplier": 0.2,
            "logits_scaling": 0.8,
        },
    ),
}
# On a CPU, vLLM cannot let the tokens of an image attend to each other, as they do in these.
TWO_WAY = ["gemma3", "gemma4-moe"]
WITH_IMAGES = [name for name, family in FAMILIES.items() if family.tower]


def processor(name):
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = "</s>"

    def use(marker, **named):
        tokenizer.add_special_tokens({"extra_special_tokens": list(named.values())})
        tokenizer._set_model_specific_special_tokens(named)  # noqa: SLF001
        tokenizer.chat_template = TEMPLATE.replace("MARKER", marker)
        return {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}

    if name.startswith("qwen"):
        tokens = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
        tokens |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
        shared = use("<|vision_start|><|image_pad|><|vision_end|>", **tokens)
        is_older, size = name == "qwen2_5_vl", {"shortest_edge": 64 * 64, "longest_edge": 128 * 128}
        images = transformers.Qwen2VLImageProcessor(patch_size=14 if is_older else 16, size=size)
        if is_older:
            return transformers.Qwen2_5_VLProcessor(
                images, video_processor=transformers.Qwen2VLVideoProcessor(), **shared
            )
        return transformers.Qwen3VLProcessor(images, video_processor=transformers.Qwen3VLVideoProcessor(), **shared)
    if name == "gemma3":
        tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # as in Gemma's own vocabulary
        shared = use(
            "<start_of_image>",
            boi_token="<start_of_image>",
            eoi_token="<end_of_image>",
            image_token="<image_soft_token>",
        )
        images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
        return transformers.Gemma3Processor(images, image_seq_length=4, **shared)
    if name.startswith("gemma4"):
        tokens = {
            "boi_token": "<|image>",
            "eoi_token": "<image|>",
            "image_token": "<|image|>",
            "video_token": "<|video|>",
        }
        shared = use("<|image|>", **tokens, audio_token="<|audio|>", boa_token="<|audio>", eoa_token="<audio|>")
        return transformers.Gemma4Processor(
            transformers.Gemma4AudioFeatureExtractor(),
            transformers.Gemma4ImageProcessor(max_soft_tokens=70),
            video_processor=transformers.Gemma4VideoProcessor(),
            image_seq_length=70,
            **shared,
        )
    tokens = {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
    }
    shared = use("<image>", **tokens, end_of_utterance_token="<end_of_utterance>")
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    return transformers.Idefics3Processor(images, image_seq_len=4, **shared)


def config_of(name, **changes):
    family, kind = FAMILIES[name], name.partition("-")[0]
    text = _TEXT | family.text | changes
    if family.tower is None:
        return transformers.AutoConfig.for_model(kind, **text)
    tokenizer = processor(name).tokenizer
    ids = {f"{key}_id": tokenizer.convert_tokens_to_ids(token) for key, token in tokenizer.special_tokens_map.items()}
    ids = {key: value for key, value in ids.items() if not key.startswith(("bos", "eos", "pad"))}
    if name == "gemma3":
        ids = {key.replace("_id", "_index"): value for key, value in ids.items()} | {"mm_tokens_per_image": 4}
    if name.startswith("gemma4"):
        ids["vision_soft_tokens_per_image"] = 70
    tower = family.tower | {"initializer_range": 0.08}
    return transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=tower, pad_token_id=tiny.EOS, initializer_range=0.08, **ids
    )


def model(name, **changes):
    """What starts as a constant is random too: losing or swapping it would not show otherwise."""
    config = config_of(name, **changes)
    torch.manual_seed(0)
    made = policy_class(config).from_config(config)
    with torch.no_grad():
        for key, tensor in made.state_dict().items():
            is_constant = tensor.is_floating_point() and tensor.numel() > 1 and tensor.std() == 0
            if is_constant or (tensor.ndim == 1 and key in dict(made.named_parameters())):
                tensor += 0.1 * torch.randn_like(tensor)
    made.generation_config.eos_token_id = [tiny.EOS, *range(100, 112)]  # so that responses differ in length
    return made.eval()


def save(name, folder):
    model(name).save_pretrained(folder)
    (processor(name) if FAMILIES[name].tower else tiny.tokenizer()).save_pretrained(folder)
    return str(folder)
