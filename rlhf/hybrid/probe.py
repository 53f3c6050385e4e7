"""Comparing the engine's log-probabilities with the model's own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from rlhf.config.schema import EngineConfig
from rlhf.dist.shards import gathered
from rlhf.errors import SyncError
from rlhf.infer.engine import Engine
from rlhf.infer.vllm import VllmEngine
from rlhf.models.lora import base_model
from rlhf.models.weights import active_adapters, lora_layers
from rlhf.types import Request, Sampling, Trajectory

_TEXT = "The river was high that spring, and 12 of the 30 boats stayed in the harbour while the others"
_PROMPT_TOKENS, _SAMPLES, _NEW_TOKENS = 12, 4, 8
_RANDOM_ADAPTER_SIZE = 0.15  # the norm of its update, as a share of the base weight's


def gap_limit(config: EngineConfig, engine: Engine, model: Any) -> float:
    """Several times the rounding noise of the coarser side."""
    if config.max_logprob_gap != "auto":
        return config.max_logprob_gap
    dtypes = {base_model(model).dtype}
    if isinstance(engine, VllmEngine):
        if engine.quantized or engine.quantized_cache:
            return 0.5
        dtypes.add(engine.dtype)
    return 0.005 if dtypes == {torch.float32} else 0.15


def check_gap(gap: float, limit: float, where: str) -> None:
    if not gap <= limit:  # NaN fails too
        raise SyncError(
            f"The engine and the trainer disagree {where}: their log-probabilities differ by {gap:.3g} on average, "
            f"over the limit of {limit:g} (rollout.max_logprob_gap). The engine's weights are stale or wrong."
        )


def sample_probe(engine: Engine, model: Any, tokenizer: Any) -> list[Trajectory]:
    """The same requests on every rank. Sampled, since a greedy token is near certain under many wrong weights too."""
    vocabulary = model.config.get_text_config().vocab_size
    ids = [token % vocabulary for token in tokenizer.encode(_TEXT)][:_PROMPT_TOKENS] or [0]
    ids = ids[: max((engine.max_length or len(ids) + _NEW_TOKENS) - _NEW_TOKENS, 1)]
    return engine.generate([Request(ids, Sampling(_NEW_TOKENS), seed, logprobs=True) for seed in range(_SAMPLES)])


@torch.no_grad()
def probe_gap(model: Any, trajectories: Sequence[Trajectory]) -> float:
    ids = torch.tensor([t.prompt_ids + t.response_ids for t in trajectories], device=base_model(model).device)
    logits = model(input_ids=ids, use_cache=False).logits[:, -_NEW_TOKENS - 1 : -1]
    logprobs = logits.float().log_softmax(-1).gather(2, ids[:, -_NEW_TOKENS:, None])[..., 0]
    return (logprobs.cpu() - torch.tensor([t.logprobs for t in trajectories])).abs().mean().item()


@contextmanager
def random_adapter(model: Any) -> Iterator[bool]:
    """A new adapter is zero, and would pass the probe without being loaded. Yields whether there is one."""
    generator, originals = torch.Generator().manual_seed(0), list[tuple[Tensor, Tensor]]()
    try:
        for layer in lora_layers(model).values():
            for adapter in set(active_adapters(layer)) & set(layer.lora_B):
                base, a, b = layer.get_base_layer().weight, layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
                with gathered([base, a]):
                    size = base.data.float().norm() / (layer.scaling[adapter] * a.data.float().norm()).clamp(min=1e-6)
                with gathered([b], write=True):
                    originals.append((b, b.data.clone()))
                    noise = torch.randn(b.shape, generator=generator) / len(b) ** 0.5
                    b.data.copy_(noise.to(b.device) * _RANDOM_ADAPTER_SIZE * size)
        yield bool(originals)
    finally:
        for b, original in originals:
            with gathered([b], write=True):
                b.data.copy_(original)
