"""Trunk, head and value head as one module, since ZeRO-3 holds a weight only inside a forward pass."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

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
    """Gives the `Outputs` of a `Pack`. A separate critic has no language-model head, and so no logits."""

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
        self.shares_prompts = False  # whether it takes the packed pass, and not the padded one
        self.recomputes = False  # gradient checkpointing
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
        inputs: dict[str, object] = {"input_ids": pack.input_ids, "use_cache": False}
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
            # Llama 4's text model misnames its trunk, and `base_model` is then the whole model.
            trunk = inner.model if self.has_logits and inner.base_model is inner else inner.base_model
            hidden = trunk(**inputs).last_hidden_state.flatten(0, 1)[pack.sources]
            if self.head is not None:
                statistics = self.head(hidden, pack.targets, temperature, self.compiles_head)
        for_values = hidden.detach() if self.detach_values else hidden
        values = zeros if self.value_head is None else self.value_head(for_values)
        return Outputs(*statistics, _projected(hidden) if self._shows_hidden else values)

    @contextmanager
    def values_showing_hidden_states(self) -> Iterator[None]:
        """In the block, a critic's values are a fixed projection of its hidden states.

        This is for comparing two passes: a new value head is zero, and would hide any difference between them.
        """
        self._shows_hidden = not self.has_logits
        try:
            yield
        finally:
            self._shows_hidden = False

    def pack(self, trajectories: list[Trajectory], device: torch.device) -> Pack:
        if self.shares_prompts:
            return shared_pack(trajectories, device)
        return padded_pack(trajectories, device)

    @torch.no_grad()
    def choose_packing_across_ranks(
        self, role: str, max_length: int, ranks: Ranks, run: Callable[[Pack, float], Outputs] | None = None
    ) -> None:
        """Chooses the packed pass if it gives what the model's plain forward pass gives, and else the padded pass.

        `run` is the network's DeepSpeed engine, if it has one.
        """
        inner, run, device = base_model(self.model), run or self, groups.device()
        trajectories = trial_trajectories(inner.config.get_text_config(), max_length)
        original_attention = attention_implementation(inner)
        max_gap = 1e-4 if inner.dtype == torch.float32 else 0.1
        with self.values_showing_hidden_states():
            expected = run(padded_pack(trajectories, device), 1.0)
            try:
                inner.set_attn_implementation(attention.NAME)
                fault = self._structural_fault(trajectories, max_length, run)
                actual = run(shared_pack(trajectories, device), 1.0)
                gap = ((actual.logprobs - expected.logprobs).abs() + (actual.values - expected.values).abs()).mean()
                if not fault and not gap <= max_gap:  # NaN fails too
                    fault = f"their outputs differ by {gap:.2g}"
            except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
                fault = first_line(error)
        fault = ranks.all_reduce_first(fault)
        self.shares_prompts = fault is None
        if fault:
            inner.set_attn_implementation(original_attention)
            say(
                f"The {role} takes the slower, padded pass, since the packed pass does not match the model's plain "
                f"forward pass: {fault.removesuffix('.')}."
            )

    def _structural_fault(
        self, trajectories: list[Trajectory], max_length: int, run: Callable[[Pack, float], Outputs]
    ) -> str | None:
        """Why the packed pass cannot be right for this model, if so. Unlike a comparison, this is exact in any dtype.

        The first prompt's embeddings are made NaN, and our attention alone stops a NaN. If one comes out at any other
        token, something else carries information along the row, and so from one sample into its neighbour.
        """
        inner, pack = base_model(self.model), shared_pack(trajectories, groups.device())
        assert pack.segments is not None
        segments, length = TrialSegments(*pack.segments), len(trajectories[0].prompt_ids)
        is_poisoned = (torch.arange(pack.input_ids.shape[1], device=groups.device()) < length)[:, None]

        def poison(_module: nn.Module, _inputs: object, embedded: Tensor) -> Tensor:
            return embedded.masked_fill(is_poisoned, torch.nan)

        with inner.get_input_embeddings().register_forward_hook(poison):
            outputs = run(replace(pack, segments=segments), 1.0)
        if not (outputs.logprobs + outputs.values)[pack.sources >= length].isfinite().all():
            return "a sample reaches its neighbour other than through attention"
        if segments.unsupported:
            return f"packed attention does not support {', '.join(sorted(segments.unsupported))}"
        if limit := _limit_applied_by_mask(inner.config.get_text_config(), max_length, segments.has_window):
            return f"the model applies its {limit} only through the attention mask, which the packed pass leaves out"
        return None


def _limit_applied_by_mask(config: Architecture, max_length: int, attention_is_given_window: bool) -> str | None:
    """The name of a limit on attention that the run can reach, and that the attention function is never told of."""
    names = ["attention_chunk_size"]
    layer_types = getattr(config, "layer_types", None)
    may_slide = not layer_types or "sliding_attention" in layer_types
    if may_slide and not attention_is_given_window:
        names.append("sliding_window")
    for name in names:
        limit = getattr(config, name, None) or 0
        if 0 < limit < max_length:
            return name
    return None


def _projected(hidden: Tensor) -> Tensor:
    direction = torch.randn(hidden.shape[1], generator=torch.Generator().manual_seed(0))
    return hidden.float() @ (direction / direction.norm()).to(hidden.device)


def trial_trajectories(config: Architecture, max_length: int) -> list[Trajectory]:
    """A group of two and a lone sample. The group goes past any attention window that the run can reach."""
    generator = random.Random(0)

    def tokens(count: int) -> list[int]:
        return [generator.randrange(config.vocab_size) for _ in range(count)]

    windows = [getattr(config, name, None) or 0 for name in ("sliding_window", "attention_chunk_size")]
    past_windows = [window + 16 for window in windows if window < max_length]
    length = min(max([24, *past_windows]), max_length)
    response_length = min(8, length - 1)
    shared_prompt = tokens(length - response_length)
    pairs = [
        (shared_prompt, tokens(response_length)),
        (shared_prompt, tokens(response_length)),
        (tokens(1), tokens(response_length)),
    ]
    return [Trajectory(prompt, ids, [True] * len(ids), [], "length") for prompt, ids in pairs]
