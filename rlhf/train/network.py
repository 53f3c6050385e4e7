"""Trunk, head and value head as one module, since ZeRO-3 holds a weight only inside a forward pass."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rlhf.console import say
from rlhf.dist import groups
from rlhf.errors import UserError, first_line
from rlhf.models.lora import base_model
from rlhf.train import attention
from rlhf.train.heads import ChunkedHead, ValueHead, token_statistics
from rlhf.train.packing import Pack, padded_pack, shared_pack
from rlhf.types import Sample, Trajectory


class Outputs(NamedTuple):
    """One entry for each action. A part that the network lacks is all zeros."""

    logprobs: Tensor
    entropy: Tensor
    raw_logprobs: Tensor  # at temperature 1
    values: Tensor


class Network(nn.Module):
    def __init__(self, model: Any, value_head: ValueHead | None = None, detach_values: bool = False) -> None:
        super().__init__()
        inner = base_model(model)
        head = inner.get_output_embeddings()
        self.model, self.value_head = model, value_head
        self.head = ChunkedHead(head, inner.config.get_text_config()) if type(head) is nn.Linear else None
        self.has_logits = head is not None
        self.detach_values = detach_values
        self.shares_prompts = self.recomputes = False
        self._shows_hidden = False

    def forward(self, pack: Pack, temperature: float) -> Outputs:
        with _recomputing(self.model) if self.recomputes and torch.is_grad_enabled() else nullcontext():
            return self._outputs(pack, temperature)

    def _outputs(self, pack: Pack, temperature: float) -> Outputs:
        inner, zeros = base_model(self.model), torch.zeros_like(pack.targets, dtype=torch.float32)
        inputs: dict[str, Any] = {"input_ids": pack.input_ids, "use_cache": False}
        statistics = (zeros, zeros, zeros)
        if pack.segments is not None:
            # transformers passes a 4-D mask through as it is, and so builds none over the whole row.
            unused_mask = pack.input_ids.new_ones(1, 1, 1, 1, dtype=torch.bool)
            inputs |= {"position_ids": pack.position_ids, "attention_mask": unused_mask, "segments": pack.segments}
        if self.has_logits and (pack.segments is None or self.head is None):
            output = inner(**inputs, output_hidden_states=True)
            hidden = output.hidden_states[-1].flatten(0, 1)[pack.sources]
            statistics = token_statistics(output.logits.flatten(0, 1)[pack.sources], pack.targets, temperature)
        else:
            hidden = inner.base_model(**inputs).last_hidden_state.flatten(0, 1)[pack.sources]
            if self.head is not None:
                statistics = self.head(hidden, pack.targets, temperature)
        for_values = hidden.detach() if self.detach_values else hidden
        values = zeros if self.value_head is None else self.value_head(for_values)
        return Outputs(*statistics, _projected(hidden) if self._shows_hidden else values)

    def pack(self, samples: list[Sample], device: torch.device) -> Pack:
        return (shared_pack if self.shares_prompts else padded_pack)(samples, device)

    @torch.no_grad()
    def choose_layout(self, role: str, max_length: int, run: Callable[[Pack, float], Outputs] | None = None) -> None:
        """Share prompts only if that gives what the model's own forward pass gives. `run` is its DeepSpeed engine."""
        inner, run, device = base_model(self.model), run or self, groups.device()
        samples, stock = _test_samples(inner.config.get_text_config(), max_length), inner.config._attn_implementation
        self._shows_hidden = not self.has_logits  # a new value head is zero, and would hide any difference
        try:
            expected = run(padded_pack(samples, device), 1.0)
            try:
                inner.set_attn_implementation(attention.NAME)
                actual = run(shared_pack(samples, device), 1.0)
                gap = ((actual.logprobs - expected.logprobs).abs() + (actual.values - expected.values).abs()).mean()
                fault = None if gap <= (1e-4 if inner.dtype == torch.float32 else 0.1) else f"they differ by {gap:.2g}"
            except (RuntimeError, TypeError, ValueError, IndexError) as error:
                fault = first_line(error)
        finally:
            self._shows_hidden = False
        fault = groups.first_of_any(fault)
        self.shares_prompts = fault is None
        if fault:
            inner.set_attn_implementation(stock)
            say(f"The {role} takes the slower, padded pass: the packed one does not match its own ({fault}).")


@contextmanager
def _recomputing(model: nn.Module) -> Iterator[None]:
    """transformers' own switch works only in train mode, which would turn dropout on too."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise UserError("This model has no layers that can be recomputed. Set train.gradient_checkpointing=false.")
    with ExitStack() as undo:
        for layer in layers:
            own = vars(layer)
            undo.callback(
                partial(own.update, forward=own["forward"]) if "forward" in own else partial(own.pop, "forward")
            )
            # ZeRO-3 empties a weight after its use, which the check of shapes would take for a change.
            own["forward"] = partial(checkpoint, layer.forward, use_reentrant=False, determinism_check="none")
        yield


def _projected(hidden: Tensor) -> Tensor:
    direction = torch.randn(hidden.shape[1], generator=torch.Generator().manual_seed(0))
    return hidden.float() @ (direction / direction.norm()).to(hidden.device)


def _test_samples(config: Any, max_length: int) -> list[Sample]:
    """A group of two and a lone sample. The group goes past any attention window that the run can reach."""
    generator = random.Random(0)

    def tokens(count: int) -> list[int]:
        return [generator.randrange(config.vocab_size) for _ in range(count)]

    windows = [getattr(config, name, None) or 0 for name in ("sliding_window", "attention_chunk_size")]
    length = min(max([24, *(window + 16 for window in windows if window < max_length)]), max_length)
    response = min(8, length - 1)
    prompt = tokens(length - response)
    pairs = [(prompt, tokens(response)), (prompt, tokens(response)), (tokens(1), tokens(response))]
    return [Sample(Trajectory(p, r, [True] * len(r), [], "length"), index) for index, (p, r) in enumerate(pairs)]
