"""Building vLLM's model on the trainer's own tensors. Like vllm_compat.py, this touches vLLM's internals."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from rlhf.errors import first_few
from rlhf.inference.shared_weights import CannotShare, SharedWeights
from rlhf.inference.vllm_compat import plain_name
from rlhf.inference.vllm_cpu_compat import VllmModule

if TYPE_CHECKING:
    from vllm.config import VllmConfig


@contextmanager
def loading_shared(shared: SharedWeights, counts_in_its_share: bool) -> Iterator[None]:
    """An engine that starts in the block allocates no weights, and reads `shared` from its first pass on.

    They lie outside vLLM's memory pool, so its sleep cannot free them. `counts_in_its_share` says whether
    gpu_memory_utilization includes them.
    """
    from vllm.model_executor.layers import utils
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    create_model = DummyModelLoader.create_model

    def create_on_shared(loader: object, vllm_config: "VllmConfig", **others: object) -> VllmModule:
        with register_module_parameter_registration_hook(_take_no_memory):
            model = create_model(loader, vllm_config, **others)
        _bind(model, shared, vllm_config)
        return model

    def multiply_unpacked(layer: VllmModule, remove_weight: bool) -> None:  # on a CPU, vLLM would pack a copy
        layer.cpu_linear = nn.functional.linear

    with (
        patch.object(utils, "dispatch_cpu_unquantized_gemm", multiply_unpacked),
        patch.multiple(
            DummyModelLoader,
            create_model=create_on_shared,
            load_weights=lambda *_: None,  # it would fill the trainer's tensors with noise
            get_external_weight_memory=lambda *_: shared.bytes if counts_in_its_share else 0,
        ),
    ):
        yield


def _take_no_memory(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    if parameter is not None:
        parameter.data = parameter.data.new_zeros(()).expand(parameter.shape)


def _bind(model: VllmModule, shared: SharedWeights, vllm_config: "VllmConfig") -> None:
    """Points each of vLLM's tensors at the trainer's. Neither side may have one that the other lacks."""
    own = _tensors_of(model)
    parameters = {name for name, _ in model.named_parameters() if name.rpartition(".")[0] not in shared.quantized}
    layers = dict(model.named_modules())
    unmatched = (parameters - shared.tensors.keys()) | (shared.tensors.keys() - own.keys() - shared.tied)
    if unmatched := unmatched | (shared.quantized.keys() - layers.keys()):
        raise CannotShare(f"only one of vLLM and the trainer has {first_few(sorted(unmatched))}")

    for name in shared.tensors.keys() & own.keys():
        tensor = shared.tensors[name]
        # vLLM pads a vocabulary, and cuts the logits back to it afterwards. It runs as well without the padding.
        rows = getattr(layers.get(name.rpartition(".")[0]), "org_vocab_size", len(own[name]))
        if ((rows, *own[name].shape[1:]), own[name].dtype) != (tensor.shape, tensor.dtype):
            raise CannotShare(f"vLLM has {name} in another shape or dtype")
        own[name].data = tensor
    for name, parts in shared.quantized.items():
        layers[name].quant_method = _QuantizedProduct(name, parts, vllm_config)
    if stray := not_shared(model, shared):  # as where vLLM ties a head that the trainer does not
        raise CannotShare(f"vLLM ties {first_few(stray)} to another tensor")


def not_shared(model: VllmModule, shared: SharedWeights) -> list[str]:
    """The tensors that vLLM does not read from the trainer's memory."""
    own = _tensors_of(model)
    return [name for name, tensor in shared.tensors.items() if own.get(name, tensor).data_ptr() != tensor.data_ptr()]


def _tensors_of(model: VllmModule) -> dict[str, Tensor]:
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    return {plain_name(name): tensor for name, tensor in named}


class _QuantizedProduct:
    """Takes the place of a vLLM layer's product, and runs the trainer's own 4-bit layers, with their biases."""

    def __init__(self, name: str, parts: list[Any], vllm_config: "VllmConfig") -> None:
        self.parts, self._key = parts, f"{name}.4bit"
        self._width = sum(part.out_features for part in parts)
        vllm_config.compilation_config.static_forward_context[self._key] = self

    def apply(self, layer: VllmModule, hidden: Tensor, bias: Tensor | None = None) -> Tensor:
        return _quantized_product(hidden, self._key, self._width)


# As an operator that finds its layer by name, like vLLM's attention, it is left whole when vLLM compiles the model.
@torch.library.custom_op("rlhf::quantized_product", mutates_args=())
def _quantized_product(hidden: Tensor, key: str, width: int) -> Tensor:
    from vllm.forward_context import get_forward_context

    outputs = [part.forward(hidden) for part in get_forward_context().no_compile_layers[key].parts]
    return torch.cat(outputs, dim=-1) if len(outputs) > 1 else outputs[0]


@_quantized_product.register_fake
def _(hidden: Tensor, key: str, width: int) -> Tensor:
    return hidden.new_empty((*hidden.shape[:-1], width))
