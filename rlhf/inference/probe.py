"""The probe: the engine and the model score one fixed text, and their log-probabilities must agree."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from rlhf.config.schema import EngineConfig
from rlhf.distributed.deepspeed_compat import gathered
from rlhf.errors import SyncError, UserError
from rlhf.models.finite import NOT_FINITE_OUTPUT
from rlhf.models.layers import base_model
from rlhf.models.quantize import dequantized, is_quantized
from rlhf.models.weights import active_adapters, lora_layers
from rlhf.types import Model, Tokenizer

_TEXT = "The river was high that spring, and 12 of the 30 boats stayed in the harbour while the others went out to sea."
_MAX_TOKENS = 32
_RANDOM_ADAPTER_SIZE = 0.15  # the norm of its update, as a share of the base weight's


def mismatch_limit(
    config: EngineConfig, model: Model, engine_dtype: torch.dtype | None = None, engine_quantizes: bool = False
) -> float:
    """The largest mean difference in log-probabilities to accept: several times the rounding of the coarser side."""
    if config.max_logprob_gap != "auto":
        return config.max_logprob_gap
    if engine_quantizes:
        return 0.5
    dtypes = {base_model(model).dtype, engine_dtype or base_model(model).dtype}
    if dtypes == {torch.float32}:
        return 0.005
    # GPT-2's logits lie far below zero, where bfloat16's steps are coarse: distilgpt2's usual gap is 0.09.
    return 0.4 if base_model(model).config.model_type == "gpt2" else 0.15


def check_mismatch(gap: float, limit: float, where: str) -> None:
    if not gap <= limit:  # NaN fails too
        raise SyncError(
            f"The engine and the trainer disagree {where}: their log-probabilities differ by {gap:.3g} on average, "
            f"over the limit of {limit:g} (rollout.max_logprob_gap). The engine's weights are stale or wrong."
        )


def probe_ids(model: Model, tokenizer: Tokenizer, max_length: int | None) -> list[int]:
    vocabulary = model.config.get_text_config().vocab_size
    ids = [token % vocabulary for token in tokenizer.encode(_TEXT)]
    ids += [0, 1]  # so that there are at least two tokens, with any tokenizer
    return ids[: min(_MAX_TOKENS, (max_length or _MAX_TOKENS) - 1)]


@torch.no_grad()
def model_logprobs(model: Model, ids: list[int]) -> Tensor:
    """The log-probability of each token but the first, by the model's plain forward pass."""
    row = torch.tensor([ids], device=base_model(model).device)
    logits = model(input_ids=row, use_cache=False).logits[0, :-1]
    if logits.isnan().any():
        raise UserError(NOT_FINITE_OUTPUT)
    return logits.float().log_softmax(-1).gather(1, row[0, 1:, None])[:, 0].cpu()


def check_probe(engine_logprobs: Tensor, expected: Tensor, limit: float) -> None:
    check_mismatch(_gap(engine_logprobs, expected), limit, "after the sync")


def check_adapter(engine_logprobs: Tensor, with_test_adapter: Tensor, with_real_adapter: Tensor, limit: float) -> None:
    """The engine was sent the test adapter, so it must agree with the model under that adapter."""
    gap = _gap(engine_logprobs, with_test_adapter)
    if _gap(engine_logprobs, with_real_adapter) < gap:
        raise SyncError(
            "vLLM did not apply the LoRA adapter: a random test adapter was sent, and vLLM answers as if it had not "
            "been. Set rollout.engine=hf to train this adapter."
        )
    check_mismatch(gap, 2 * limit, "with a random test adapter")  # a random adapter amplifies the rounding


def _gap(first: Tensor, second: Tensor) -> float:
    return (first - second).abs().mean().item()


@contextmanager
def random_adapter(model: Model) -> Iterator[bool]:
    """Fills LoRA's B matrices with noise for the length of the block. Yields whether the model has any."""
    generator = torch.Generator().manual_seed(0)
    originals: list[tuple[Tensor, Tensor]] = []
    try:
        for layer in lora_layers(model).values():
            for adapter in set(active_adapters(layer)) & set(layer.lora_B):
                base = getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))
                a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
                with gathered([base, a]):
                    values = dequantized(layer.get_base_layer(), base.data) if is_quantized(base) else base.data
                    size = values.float().norm() / (layer.scaling[adapter] * a.data.float().norm()).clamp(min=1e-6)
                with gathered([b], write=True):
                    originals.append((b, b.data.clone()))
                    noise = torch.randn(b.shape, generator=generator) / len(b) ** 0.5
                    b.data.copy_(noise.to(b.device) * _RANDOM_ADAPTER_SIZE * size)
        yield bool(originals)
    finally:
        for b, original in originals:
            with gathered([b], write=True):
                b.data.copy_(original)
