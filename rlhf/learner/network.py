"""Trunk, head and value head as one module, since ZeRO-3 holds a weight only inside a forward pass."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from rlhf.learner import layers, recurrent
from rlhf.learner.heads import ChunkedHead, full_statistics
from rlhf.learner.interface import Outputs
from rlhf.learner.pack_inputs import with_images, with_recordings
from rlhf.learner.packing import Pack, padded_pack, shared_pack
from rlhf.models.experts import Routing
from rlhf.models.float32_head import has_float32_head
from rlhf.models.layers import base_model
from rlhf.types import Model, Trajectory, Wish


class Network(nn.Module):
    """Gives the `Outputs` of a `Pack`. A separate critic has no language-model head, and so no logits.

    It starts on the model's plain forward pass. `trial.py` turns on the faster ways that give the same results.
    """

    def __init__(self, model: Model, value_head: nn.Module | None = None, detach_values: bool = False) -> None:
        super().__init__()
        inner = base_model(model)
        head = inner.get_output_embeddings()
        self.model, self.value_head = model, value_head
        self.head = None
        if type(head) is nn.Linear:
            self.head = ChunkedHead(head, inner.config.get_text_config(), has_float32_head(inner))
        self.has_logits = head is not None
        self.is_recurrent = recurrent.is_recurrent(model)
        self.detach_values = detach_values
        self.shares_prompts = False  # whether it takes the packed pass, and not the padded one
        self.chunks_logits = False
        self.two_way_modules: Collection[object] = ()  # as in `Segments`
        self.recomputes = False  # gradient checkpointing
        self.compiles_head = self.compiles_layers = False
        self.replays_experts: Wish = False
        self.repetition_penalty = 1.0  # the sampler's
        self.teacher_head: Callable[[Tensor], Tensor] | None = None  # from a teacher's hidden states to its logits
        self.gives_hidden_states = False  # as a teacher does: they are its values, and it makes no logits
        self.is_classifier = False  # its values are the scores of the model's own head
        self._shows_hidden = False

    def pack(self, trajectories: list[Trajectory], device: torch.device) -> Pack:
        pack = shared_pack(trajectories, device) if self.shares_prompts else padded_pack(trajectories, device)
        pack = with_images(pack, self.model, self.two_way_modules)
        return with_recordings(pack, trajectories, bool(self.replays_experts), self.repetition_penalty)

    def forward(self, pack: Pack, temperature: float) -> Outputs:
        routing = None if pack.experts is None else Routing(pack.experts)
        with ExitStack() as stack:
            if self.compiles_layers:
                stack.enter_context(layers.compiled(self.model))
            if self.is_recurrent and pack.segments is not None:
                stack.enter_context(recurrent.by_segment(self.model, pack.segments))
            if routing:
                stack.enter_context(routing.watching(self.model, must_find_routers=self.replays_experts is True))
            if self.recomputes and torch.is_grad_enabled():
                stack.enter_context(layers.recomputing(self.model))
            outputs = self._outputs(pack, temperature)
        if routing and routing.found_routers:
            return outputs._replace(rerouted=routing.share_rerouted()[pack.sources])
        return outputs

    def _outputs(self, pack: Pack, temperature: float) -> Outputs:
        inner, zeros = base_model(self.model), torch.zeros_like(pack.targets, dtype=torch.float32)
        inputs: dict[str, object] = {"input_ids": pack.input_ids, "use_cache": False, **pack.image_inputs}
        if pack.segments is not None:
            # transformers passes a 4-D mask through as it is, and so builds none over the whole row.
            unused_mask = pack.input_ids.new_ones(1, 1, 1, 1, dtype=torch.bool)
            inputs |= {"position_ids": pack.position_ids, "attention_mask": unused_mask, "segments": pack.segments}
        teacher = self._teacher_logits(pack)
        statistics: tuple[Tensor, ...] = (zeros, zeros, zeros, zeros)
        if self.has_logits and not self.chunks_logits:
            output = inner(**inputs, output_hidden_states=True)
            hidden = output.hidden_states[-1].flatten(0, 1)[pack.sources]
            logits, teachers = output.logits.flatten(0, 1)[pack.sources], teacher(slice(None)) if teacher else None
            statistics = full_statistics(logits, pack.targets, temperature, pack.kept_tokens, teachers, pack.penalty)
        else:
            # Llama 4's text model misnames its trunk, and `base_model` is then the whole model.
            trunk = inner.model if self.has_logits and inner.base_model is inner else inner.base_model
            hidden = trunk(**inputs).last_hidden_state.flatten(0, 1)[pack.sources]
            if self.head is not None and not self.gives_hidden_states:
                statistics = self.head(
                    hidden, pack.targets, temperature, self.compiles_head, pack.kept_tokens, teacher, pack.penalty
                )
        values = hidden if self.gives_hidden_states else zeros
        if self.is_classifier:
            values = inner.score(hidden)[:, 0].float()
        elif self.value_head is not None:
            values = self.value_head(hidden.detach() if self.detach_values else hidden)
        logprobs, entropy, raw_logprobs, teacher_kl = statistics
        values = _projected(hidden) if self._shows_hidden else values
        return Outputs(logprobs, entropy, raw_logprobs, values, teacher_kl, rerouted=zeros)

    def _teacher_logits(self, pack: Pack) -> Callable[[slice], Tensor] | None:
        head, states = self.teacher_head, pack.teacher_states
        if head is None or states is None:
            return None
        return lambda rows: head(states[rows])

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


def _projected(hidden: Tensor) -> Tensor:
    direction = torch.randn(hidden.shape[1], generator=torch.Generator().manual_seed(0))
    return hidden.float() @ (direction / direction.norm()).to(hidden.device)
