"""A model's weights as a lazy stream of (checkpoint name, whole tensor)."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf.distributed.deepspeed_compat import full_numel, gathered
from rlhf.errors import UserError
from rlhf.models.layers import base_model
from rlhf.models.quantize import dequantized, is_quantized, was_conv1d
from rlhf.types import Model
from rlhf.utils.peft_compat import experts_have_outputs_first
from rlhf.utils.torch_compat import own_saved_tensors
from rlhf.utils.transformers_compat import as_in_checkpoint, layer_of

NamedTensors = Iterator[tuple[str, Tensor]]
BUCKET_ELEMENTS = 1 << 27


@dataclass(frozen=True)
class Weight:
    """How to make one tensor of a checkpoint from the tensors of a live model."""

    name: str
    parts: Sequence[Tensor]  # the model's tensors, perhaps sharded
    compute: Callable[..., Tensor] = lambda whole: whole  # from the gathered parts
    inputs_first: bool = False  # GPT-2 stores its matrices transposed
    tied: bool = False  # a second name for an earlier weight


def gather_weights(weights: Sequence[Weight], overrides: Mapping[int, Tensor] | None = None) -> NamedTensors:
    """Gathers a bucket at a time, and never writes to the model. `overrides` replace tensors, by their id."""
    for bucket in _buckets(weights):
        if overrides is None:
            with gathered(part for weight in bucket for part in weight.parts):
                wholes = [[part.data for part in weight.parts] for weight in bucket]
        else:
            wholes = [[overrides[id(part)].detach() for part in weight.parts] for weight in bucket]
        for weight, parts in zip(bucket, wholes, strict=True):
            yield weight.name, weight.compute(*parts)


def in_checkpoint_layout(model: Model, tensors: NamedTensors) -> NamedTensors:
    """Yields the tensors as the model's published files have them, which vLLM reads. It holds one layer at a time.

    In memory, transformers renames some tensors, and stacks the experts that a file has one by one.
    """
    for _, of_layer in groupby(tensors, key=lambda named: layer_of(named[0])):
        yield from as_in_checkpoint(base_model(model), dict(of_layer)).items()


def _buckets(weights: Sequence[Weight]) -> Iterator[list[Weight]]:
    bucket: list[Weight] = []
    size = 0
    for weight in weights:
        bucket.append(weight)
        size += sum(map(full_numel, weight.parts))
        if size >= BUCKET_ELEMENTS:
            yield bucket
            bucket, size = [], 0
    yield bucket


def model_weights(model: Model, merge: bool) -> list[Weight]:
    """Lists the weights in module order, named as if there were no adapter.

    With `merge`, the active adapters are added in. A 4-bit matrix is given as the values that it stands for.
    """
    weights, seen = [], set()

    def visit(module: nn.Module, prefix: str) -> None:
        loras = []  # stacked experts have one around the other, one for each of their matrices
        while isinstance(module, BaseTunerLayer):
            loras.append(module)
            module = module.base_layer
        if isinstance(module, ModulesToSaveWrapper):
            copies = [] if module.disable_adapters else module.active_adapters
            module = module.modules_to_save[copies[0]] if copies else module.original_module
        for name, tensor in own_saved_tensors(module).items():
            parts, compute = [tensor], partial(dequantized, module) if is_quantized(tensor) else Weight.compute
            for lora in loras if merge else ():
                for adapter in active_adapters(lora) if name == getattr(lora, "parameter_name", "weight") else ():
                    parts, compute = _with_adapter(lora, adapter, parts, compute)
            if is_quantized(tensor) and was_conv1d(module):
                compute = partial(_transposed, compute)
            inputs_first = isinstance(module, Conv1D) or was_conv1d(module)
            weights.append(Weight(prefix + name, parts, compute, inputs_first, id(tensor) in seen))
            seen.add(id(tensor))
        for name, child in module.named_children():
            visit(child, f"{prefix}{name}.")

    visit(base_model(model), "")
    return weights


def _transposed(compute: Callable[..., Tensor], *parts: Tensor) -> Tensor:
    return compute(*parts).T


def lora_layers(model: Model) -> dict[str, BaseTunerLayer]:
    return {name: module for name, module in base_model(model).named_modules() if isinstance(module, BaseTunerLayer)}


def active_adapters(layer: BaseTunerLayer) -> list[str]:
    if not isinstance(layer, LoraLayer):
        kind = f"{type(layer).__module__}.{type(layer).__name__}"
        raise UserError(f"vLLM can be given LoRA adapters only, and this model has a {kind}. Set rollout.engine=hf.")
    if layer.disable_adapters or layer.merged:
        return []
    return [adapter for adapter in layer.active_adapters if adapter in layer.r]


def adapter_weights(model: Model) -> list[Weight]:
    """The active adapter's matrices. Its scale is folded into B, which covers rsLoRA and per-layer alphas too."""
    weights = []
    for name, layer in lora_layers(model).items():
        for adapter in active_adapters(layer):
            scaled = partial(torch.mul, other=layer.scaling[adapter])
            weights.append(Weight(f"{name}.lora_A.weight", [layer.lora_A[adapter].weight]))
            weights.append(Weight(f"{name}.lora_B.weight", [layer.lora_B[adapter].weight], scaled))
    return weights


def plain_adapter_rank(model: Model) -> int | None:
    """The largest rank, if the model has one adapter of plain LoRA on inner linear layers, and trains nothing else."""
    layers, inner = lora_layers(model).values(), base_model(model)
    embeddings = (inner.get_input_embeddings(), inner.get_output_embeddings())
    if not layers or not all(_is_plain_lora(layer) and layer not in embeddings for layer in layers):
        return None
    if any(parameter.requires_grad and "lora_" not in name for name, parameter in inner.named_parameters()):
        return None
    return max(rank for layer in layers for rank in layer.r.values())


def _is_plain_lora(layer: BaseTunerLayer) -> bool:
    return (
        len(active_adapters(layer)) == 1
        and isinstance(layer.get_base_layer(), nn.Linear)
        and not was_conv1d(layer.get_base_layer())
        and not isinstance(layer, ParamWrapper)
        and not layer.lora_variant
        and not any(layer.lora_bias.values())
    )


def _with_adapter(
    layer: LoraLayer, adapter: str, parts: list[Tensor], compute: Callable[..., Tensor]
) -> tuple[list[Tensor], Callable[..., Tensor]]:
    """The `parts` and `compute` of a `Weight`, extended so that they merge in one more adapter."""
    if adapter in layer.lora_embedding_A:
        added, transposed = [layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]], True
    else:
        added, transposed = [layer.lora_A[adapter].weight, layer.lora_B[adapter].weight], layer.fan_in_fan_out
    if layer.use_dora.get(adapter):
        added.append(layer.lora_magnitude_vector[adapter].weight)

    def merged(*wholes: Tensor) -> Tensor:
        base = compute(*wholes[: len(parts)])
        a, b, *magnitude = (whole.float() for whole in wholes[len(parts) :])
        if base.ndim == 3:  # stacked experts, whose A is (experts x rank, inputs) and B is (outputs, rank x experts)
            update = torch.einsum("ore,eri->eoi", b.unflatten(1, (-1, len(base))), a.unflatten(0, (len(base), -1)))
            update = update if experts_have_outputs_first(layer) else update.mT
            return base.float().add(update, alpha=layer.scaling[adapter]).to(base.dtype)
        weight = (base.T if transposed else base).float().addmm(b, a, alpha=layer.scaling[adapter])
        if magnitude:  # DoRA
            weight *= (magnitude[0] / weight.norm(dim=1))[:, None]
        return (weight.T if transposed else weight).to(base.dtype)

    return parts + added, merged
