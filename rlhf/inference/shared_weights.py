"""One copy of the weights: the trainer's own tensors, in the shapes in which vLLM reads them.

vLLM multiplies by q, k and v as one matrix. Where the three lie one after another in memory, that matrix is a view of
them. The learner orders ZeRO's flat buffer so that they do, and any that ZeRO does not hold are moved together here.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from rlhf.config.schema import EngineConfig
from rlhf.distributed import groups
from rlhf.distributed.deepspeed_compat import is_flattened, is_sharded
from rlhf.inference.vllm_compat import plain_name
from rlhf.models.experts import has_experts
from rlhf.models.layers import base_model, decoder_layers
from rlhf.models.quantize import is_quantized, quantized_layers
from rlhf.models.vision import reads_images
from rlhf.models.weights import model_weights
from rlhf.types import Model

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_LLAMAS_MATRICES = {"o_proj", "down_proj", *FUSED, *(part for parts in FUSED.values() for part in parts)}
_OPTIONS_THAT_CHANGE_WEIGHTS = ("quantization", "cpu_offload_gb", "dtype", "speculative_config")


class CannotShare(Exception):
    """vLLM cannot read the trainer's tensors as they are. The message says why, as a clause."""


def why_not_shared(model: Model, config: EngineConfig) -> str | None:
    """What rules out sharing, as far as the model's shapes and the settings show it. The model needs no weights."""
    inner = base_model(model)
    if config.tensor_parallel > 1:
        return "rollout.tensor_parallel splits the engine's weights"
    if option := next((name for name in _OPTIONS_THAT_CHANGE_WEIGHTS if config.vllm.get(name)), None):
        return f"rollout.vllm.{option} gives the engine other weights"
    if any(map(is_sharded, inner.parameters())):
        return "ZeRO-3 splits the trainer's weights"
    matrices = {
        plain_name(name).removesuffix(".weight").rpartition(".")[2]
        for layer in decoder_layers(inner)
        for name, parameter in layer.named_parameters()
        if parameter.ndim > 1 and "lora_" not in name
    }
    if not matrices or not matrices <= _LLAMAS_MATRICES or has_experts(inner) or reads_images(inner.config):
        return f"vLLM rearranges the weights of a {inner.config.model_type} model, whose layers are not like Llama's"
    return None


class SharedWeights:
    """A model's base weights under vLLM's names. Nothing here is a copy."""

    def __init__(self, model: Model) -> None:
        listed = model_weights(model, merge=False)
        weights = {weight.name: weight.parts[0] for weight in listed}
        self.tied = {weight.name for weight in listed if weight.tied}  # vLLM may have no name of its own for these
        if any(tensor.device != groups.device() for tensor in weights.values()):
            raise CannotShare("the model is not on this rank's device")
        layers = {name.replace(".base_layer", ""): module for name, module in base_model(model).named_modules()}
        self.tensors: dict[str, Tensor] = {}
        self.quantized: dict[str, list[nn.Module]] = {}  # by vLLM's name for a layer, the trainer's layers that it runs
        for name, parts in _with_fused_names(list(weights)).items():
            paths = [part.rpartition(".")[0] for part in parts]
            if any(is_quantized(weights.get(f"{path}.weight")) for path in paths):
                self.quantized[name.rpartition(".")[0]] = [layers[path] for path in paths]
            else:
                self.tensors[name] = _as_one([weights[part] for part in parts])
        if quantized_layers(base_model(model).get_output_embeddings()):
            raise CannotShare("the output head is quantized")
        self.bytes = sum(tensor.nbytes for tensor in set(weights.values()))
        self._addresses = _addresses(model)
        torch.cuda.empty_cache()  # of the tensors that were moved

    def are_those_of(self, model: Model) -> bool:
        """Whether the model's weights are still these. An edit in place keeps them so, and a new tensor does not."""
        return _addresses(model) == self._addresses


def _addresses(model: Model) -> dict[str, int]:
    return {weight.name: weight.parts[0].data_ptr() for weight in model_weights(model, merge=False)}


def _with_fused_names(names: Sequence[str]) -> dict[str, list[str]]:
    """vLLM's name for each tensor, with the names of the trainer's tensors that make it up, in their order."""
    fused: dict[str, list[str]] = {}
    for name in names:
        path, _, kind = name.rpartition(".")
        parent, _, layer = path.rpartition(".")
        fused_layer, parts = next(((key, parts) for key, parts in FUSED.items() if layer in parts), (layer, ()))
        part_names = [f"{parent}.{part}.{kind}" for part in parts]
        if parts and all(part in names for part in part_names):
            fused[f"{parent}.{fused_layer}.{kind}"] = part_names
        else:
            fused[name] = [name]
    return fused


def _as_one(parts: Sequence[Tensor]) -> Tensor:
    """The tensors end to end, as a view. Any that do not yet lie so are moved, and stay the same objects."""
    if not _lie_in_a_row(parts):
        if any(map(is_flattened, parts)):
            raise CannotShare("ZeRO holds q, k and v apart")
        joined = torch.cat([part.data for part in parts])
        for part, piece in zip(parts, joined.split([len(part) for part in parts]), strict=True):
            part.data = piece
    first = parts[0].data
    return first.as_strided((sum(map(len, parts)), *first.shape[1:]), first.stride())


def _lie_in_a_row(parts: Sequence[Tensor]) -> bool:
    is_one_storage = len({part.untyped_storage().data_ptr() for part in parts}) == 1
    are_neighbours = all(one.data_ptr() + one.nbytes == other.data_ptr() for one, other in pairwise(parts))
    return is_one_storage and are_neighbours and all(part.is_contiguous() for part in parts)
