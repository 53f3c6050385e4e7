"""Trunk, head and value head as one module, since ZeRO-3 holds a weight only inside a forward pass."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.console import say
from rlhf.dist import groups
from rlhf.dist.ranks import Ranks
from rlhf.errors import first_line
from rlhf.learner import attention, layers
from rlhf.learner.heads import ChunkedHead, ValueHead, token_statistics
from rlhf.learner.interface import Outputs
from rlhf.learner.packing import Pack, TrialSegments, padded_pack, shared_pack
from rlhf.models.float32_head import has_float32_head
from rlhf.models.lora import base_model
from rlhf.transformers_compat import attention_implementation
from rlhf.types import Architecture, Model, Trajectory


class Network(nn.Module):
    def __init__(self, model: Model, value_head: ValueHead | None = None, detach_values: bool = False) -> None:
        super().__init__()
        inner = base_model(model)
        head = inner.get_output_embeddings()
        self.model, self.value_head = model, value_head
        self.head = None
        if type(head) is nn.Linear:
            self.head = ChunkedHead(head, inner.config.get_text_config(), has_float32_head(inner))
        self.has_logits = head is not None
        self.detach_values = detach_values
        self.shares_prompts = self.recomputes = False
        self.compiles_head = self.compiles_layers = False
        self._shows_hidden = False

    def forward(self, pack: Pack, temperature: float) -> Outputs:
        with ExitStack() as stack:
            if self.compiles_layers:
                stack.enter_context(layers.compiled(self.model))
            if self.recomputes and torch.is_grad_enabled():
                stack.enter_context(layers.recomputing(self.model))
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
            # Llama 4's text model names a trunk that it does not have, and transformers then gives the whole model.
            trunk = inner.model if self.has_logits and inner.base_model is inner else inner.base_model
            hidden = trunk(**inputs).last_hidden_state.flatten(0, 1)[pack.sources]
            if self.head is not None:
                statistics = self.head(hidden, pack.targets, temperature, self.compiles_head)
        for_values = hidden.detach() if self.detach_values else hidden
        values = zeros if self.value_head is None else self.value_head(for_values)
        return Outputs(*statistics, _projected(hidden) if self._shows_hidden else values)

    @contextmanager
    def values_showing_hidden_states(self) -> Iterator[None]:
        """For comparing two passes of a critic: a new value head is zero, and would hide any difference."""
        self._shows_hidden = not self.has_logits
        try:
            yield
        finally:
            self._shows_hidden = False

    def pack(self, trajectories: list[Trajectory], device: torch.device) -> Pack:
        return (shared_pack if self.shares_prompts else padded_pack)(trajectories, device)

    @torch.no_grad()
    def choose_packing_across_ranks(
        self, role: str, max_length: int, ranks: Ranks, run: Callable[[Pack, float], Outputs] | None = None
    ) -> None:
        """Share prompts only if that gives what the model's own forward pass gives. `run` is its DeepSpeed engine."""
        inner, run, device = base_model(self.model), run or self, groups.device()
        trajectories, stock = (
            trial_trajectories(inner.config.get_text_config(), max_length),
            attention_implementation(inner),
        )
        with self.values_showing_hidden_states():
            expected = run(padded_pack(trajectories, device), 1.0)
            try:
                inner.set_attn_implementation(attention.NAME)
                fault = self._structural_fault(trajectories, max_length, run)
                actual = run(shared_pack(trajectories, device), 1.0)
                gap = ((actual.logprobs - expected.logprobs).abs() + (actual.values - expected.values).abs()).mean()
                if not fault and not gap <= (1e-4 if inner.dtype == torch.float32 else 0.1):
                    fault = f"they differ by {gap:.2g}"
            except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
                fault = first_line(error)
        fault = ranks.all_reduce_first(fault)
        self.shares_prompts = fault is None
        if fault:
            inner.set_attn_implementation(stock)
            say(f"The {role} takes the slower, padded pass: the packed one does not match its own ({fault}).")

    def _structural_fault(
        self, trajectories: list[Trajectory], max_length: int, run: Callable[[Pack, float], Outputs]
    ) -> str | None:
        """Exact in any dtype, where rounding would hide a small leak from a comparison.

        The first prompt's embeddings are made NaN, and our attention alone stops a NaN. If one comes out at any other
        token, something else carries information along the row, and so from one sample into its neighbour.
        """
        inner, pack = base_model(self.model), shared_pack(trajectories, groups.device())
        assert pack.segments is not None
        segments, length = TrialSegments(*pack.segments), len(trajectories[0].prompt_ids)
        is_poisoned = (torch.arange(pack.input_ids.shape[1], device=groups.device()) < length)[:, None]

        def poison(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
            return embedded.masked_fill(is_poisoned, torch.nan)

        with inner.get_input_embeddings().register_forward_hook(poison):
            outputs = run(replace(pack, segments=segments), 1.0)
        if not (outputs.logprobs + outputs.values)[pack.sources >= length].isfinite().all():
            return "a sample reaches its neighbour other than through attention"
        if segments.unsupported:
            return f"its attention takes {', '.join(sorted(segments.unsupported))}"
        config = inner.config.get_text_config()
        slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        by_mask_alone = ["attention_chunk_size"] + ["sliding_window"] * (slides and not segments.has_window)
        name = next((name for name in by_mask_alone if 0 < (getattr(config, name, None) or 0) < max_length), None)
        return name and f"only its mask applies its {name}"


def _projected(hidden: Tensor) -> Tensor:
    direction = torch.randn(hidden.shape[1], generator=torch.Generator().manual_seed(0))
    return hidden.float() @ (direction / direction.norm()).to(hidden.device)


def trial_trajectories(config: Architecture, max_length: int) -> list[Trajectory]:
    """A group of two and a lone sample. The group goes past any attention window that the run can reach."""
    generator = random.Random(0)

    def tokens(count: int) -> list[int]:
        return [generator.randrange(config.vocab_size) for _ in range(count)]

    windows = [getattr(config, name, None) or 0 for name in ("sliding_window", "attention_chunk_size")]
    length = min(max([24, *(window + 16 for window in windows if window < max_length)]), max_length)
    response = min(8, length - 1)
    prompt = tokens(length - response)
    pairs = [(prompt, tokens(response)), (prompt, tokens(response)), (tokens(1), tokens(response))]
    return [Trajectory(prompt, ids, [True] * len(ids), [], "length") for prompt, ids in pairs]
