"""What a model's cache takes while it generates: keys and values for each token, and state for each sequence."""

import math
from collections import Counter
from dataclasses import dataclass

import torch

from rlhf.types import Architecture

_RECURRENT = ("linear_attention", "mamba", "conv")  # transformers' names for kinds of layer
_BOTH = "hybrid"  # a layer with attention and a recurrence side by side
_PAGE_ROUNDING_TOKENS = 128  # the most by which vLLM rounds up a block, so that its page can hold a state
_STATES_A_SEQUENCE = 2  # with prefix caching, vLLM keeps the state of the last whole block beside the current one


@dataclass(frozen=True)
class CacheShape:
    """vLLM keeps layers of one kind in groups of one size, and all have pages of one size. Both waste some room."""

    attention_layers: int  # with those that vLLM adds to fill up its groups
    recurrent_layers: int  # the same
    group_size: int
    layer_bytes_per_token: int
    layer_state_bytes: int
    heads: int  # of keys and values, which tensor parallelism shares out

    @property
    def bytes_per_token(self) -> int:
        return self.attention_layers * self.layer_bytes_per_token

    @property
    def page_bytes(self) -> int:
        """The size of one layer's page, in a model that has recurrent state. It is an upper bound."""
        rounding = _PAGE_ROUNDING_TOKENS * self.layer_bytes_per_token
        return math.ceil(self.layer_state_bytes / rounding) * rounding

    @property
    def bytes_per_sequence(self) -> int:
        """The size of a sequence's recurrent state, and of the unused part of its last pages, which are as large as a
        state.
        """
        return (_STATES_A_SEQUENCE * self.recurrent_layers + self.attention_layers) * self.page_bytes

    def most_sequences(self, cache_bytes: float) -> int:
        """vLLM does not start on a GPU if it may run more sequences than it has blocks for their states."""
        return max(int(cache_bytes // (self.group_size * self.page_bytes)), 1)


def cache_shape(model_config: Architecture, dtype: torch.dtype) -> CacheShape:
    text = model_config.get_text_config()
    sizes = text.to_dict() | {name: getattr(text, name) for name in text.attribute_map if hasattr(text, name)}
    kinds = Counter(getattr(text, "layer_types", None) or ["full_attention"] * text.num_hidden_layers)
    if _BOTH in kinds:
        both = kinds.pop(_BOTH)
        kinds.update(full_attention=both, linear_attention=both)
    kinds = Counter({kind: count for kind, count in kinds.items() if kind not in ("mlp", "moe")})
    fewest, most = min(kinds.values()), max(kinds.values())
    group_size = most if most < 1.5 * fewest else fewest
    padded = {kind: math.ceil(count / group_size) * group_size for kind, count in kinds.items()}
    recurrent_layers = sum(padded.get(kind, 0) for kind in _RECURRENT)

    query_heads = sizes.get("num_attention_heads") or 1
    heads = sizes.get("num_key_value_heads") or query_heads
    own_sizes = [sizes | layer for layer in (sizes.get("per_layer_config") or {}).values()]  # Gemma 4's layers differ
    width = max(
        2
        * (layer_sizes.get("num_key_value_heads") or heads)
        * (layer_sizes.get("head_dim") or text.hidden_size // query_heads)
        for layer_sizes in (sizes, *own_sizes)
    )
    if sizes.get("kv_lora_rank"):  # latent attention keeps one compressed vector for all heads
        heads, width = 1, sizes["kv_lora_rank"] + sizes["qk_rope_head_dim"]
    state_bytes = _state_bytes(sizes) if recurrent_layers else 0
    attention_layers = sum(padded.values()) - recurrent_layers
    return CacheShape(attention_layers, recurrent_layers, group_size, width * dtype.itemsize, state_bytes, heads)


def _state_bytes(sizes: dict[str, int]) -> int:
    """Returns the size of one recurrent layer, in float32: the recurrence's matrix, and the last inputs of the
    convolution before it.
    """

    def size(*names: str, otherwise: int) -> int:
        return next((sizes[name] for name in names if isinstance(sizes.get(name), int)), otherwise)

    if "linear_num_value_heads" in sizes:  # the gated delta rule
        keys = sizes["linear_num_key_heads"] * sizes["linear_key_head_dim"]
        values = sizes["linear_num_value_heads"] * sizes["linear_value_head_dim"]
        return 4 * (values * sizes["linear_key_head_dim"] + (2 * keys + values) * sizes["linear_conv_kernel_dim"])
    if "conv_L_cache" in sizes:  # a convolution alone
        return 4 * sizes["hidden_size"] * sizes["conv_L_cache"]
    width = size("mamba_d_ssm", otherwise=size("mamba_expand", "expand", otherwise=2) * sizes["hidden_size"])
    state = size("mamba_d_state", "ssm_state_size", "state_size", otherwise=128)
    channels = width + 2 * size("mamba_n_groups", "n_groups", otherwise=1) * state
    return 4 * (width * state + channels * size("mamba_d_conv", "conv_kernel", otherwise=4))
