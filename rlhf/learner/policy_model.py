"""PolicyModel: a transformer's trunk and its head as one module, since ZeRO-3 holds a weight only inside a pass."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlhf.learner import layers, long_context, recurrent
from rlhf.learner.heads import ChunkedHead, ValueHead, full_statistics
from rlhf.learner.outputs import Outputs
from rlhf.learner.pack_inputs import with_images, with_recordings
from rlhf.learner.packing import Pack, padded_pack, shared_pack
from rlhf.models.classifier import is_classifier
from rlhf.models.experts import Routing
from rlhf.models.float32_head import has_float32_head
from rlhf.models.layers import base_model
from rlhf.types import Model, Trajectory, Wish


class Replay(NamedTuple):
    """What the pass repeats of the sampler's work, so that the loss follows the distribution that was sampled."""

    experts: Wish = False
    repetition_penalty: float = 1.0


NO_REPLAY = Replay()


@dataclass(frozen=True)
class FastPaths:
    """The faster ways to run a model. `trial.py` and `compiling.py` turn on each that gives the plain pass's result."""

    packed: bool = False  # one row in which a prompt stands once, in place of padded rows
    two_way_modules: Collection[object] = ()  # the packed pass lets an image's tokens see each other in these
    chunked_head: bool = False  # the logits are made a chunk at a time
    compiled_head: bool = False
    compiled_layers: bool = False


class PolicyModel(nn.Module):
    """Turns a `Pack` of trajectories into their `Outputs`.

    The head is the model's own: a language model's gives log-probabilities, and a reward model's gives values. A
    critic is a bare trunk with a `value_head`. PPO's default critic is a `value_head` on the policy's trunk.
    """

    def __init__(
        self,
        model: Model,
        value_head: ValueHead | None = None,
        *,
        detach_values: bool = False,
        replay: Replay = NO_REPLAY,
        teacher_head: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """`teacher_head` turns a teacher's hidden states into its logits. The default is the model's own."""
        super().__init__()
        inner = base_model(model)
        head = inner.get_output_embeddings()
        self.model, self.value_head = model, value_head
        self.head = None
        if type(head) is nn.Linear:
            self.head = ChunkedHead(head, inner.config.get_text_config(), has_float32_head(inner))
        self.has_logits = head is not None
        self.replay, self.fast_paths = replay, FastPaths()
        self._detach_values, self._teacher_head = detach_values, teacher_head
        self.gradient_checkpointing = self.offload_activations = False  # the runner sets them from its memory plan
        self._is_recurrent = recurrent.is_recurrent(model)

    def use(self, **fast_paths: Any) -> None:
        """Turns some of the `FastPaths` on or off."""
        self.fast_paths = replace(self.fast_paths, **fast_paths)

    def pack(self, trajectories: list[Trajectory], device: torch.device) -> Pack:
        pack = shared_pack(trajectories, device) if self.fast_paths.packed else padded_pack(trajectories, device)
        pack = with_images(pack, self.model, self.fast_paths.two_way_modules)
        return with_recordings(pack, trajectories, bool(self.replay.experts), self.replay.repetition_penalty)

    def forward(self, pack: Pack, temperature: float, without_head: bool = False) -> Outputs | Tensor:
        """Returns the pack's outputs, or `without_head`, the hidden states from which a head would make them."""
        routing = None if pack.experts is None else Routing(pack.experts)
        with ExitStack() as stack:
            if self.fast_paths.compiled_layers:
                stack.enter_context(layers.compiled(self.model))
            if self._is_recurrent and pack.segments is not None:
                stack.enter_context(recurrent.by_segment(self.model, pack.segments))
            if routing:
                stack.enter_context(routing.watching(self.model, must_find_routers=self.replay.experts is True))
            if self.offload_activations:
                stack.enter_context(long_context.feed_forward_in_chunks(self.model, self.fast_paths.compiled_layers))
            if self.gradient_checkpointing and torch.is_grad_enabled():
                stack.enter_context(layers.recomputing(self.model))
            if self.offload_activations and torch.is_grad_enabled():
                stack.enter_context(long_context.inputs_on_host(self.model))
            if without_head:
                hidden = self._hidden_states(pack)
                return pack.to_owners(hidden) if pack.to_owners else hidden
            outputs, hidden = self._outputs(pack, temperature)
        if routing and routing.found_routers:
            outputs = outputs._replace(rerouted=routing.share_rerouted()[pack.sources])
        if pack.to_owners:  # as one matrix, so that every rank's backward pass communicates alike, whatever its loss
            *vectors, top_logprobs = outputs
            columns = pack.to_owners(torch.cat([torch.stack(vectors, dim=1), top_logprobs], dim=1))
            outputs = Outputs._make([*columns[:, : len(vectors)].unbind(1), columns[:, len(vectors) :]])
        if self.value_head is not None:
            states = hidden.detach() if self._detach_values else hidden
            outputs = outputs._replace(values=self.value_head(states, pack.action_counts, pack.to_owners))
        return outputs

    def _hidden_states(self, pack: Pack) -> Tensor:
        """Runs the trunk, and returns its output before each action, as (actions, width)."""
        inner = base_model(self.model)
        # Llama 4's text model misnames its trunk, and `base_model` is then the whole model.
        trunk = inner.model if self.has_logits and inner.base_model is inner else inner.base_model
        return trunk(**_model_inputs(pack)).last_hidden_state.flatten(0, 1)[pack.sources]

    def _outputs(self, pack: Pack, temperature: float) -> tuple[Outputs, Tensor]:
        """Returns the outputs of the model's own head, and the hidden states that it was given."""
        inner, zeros = base_model(self.model), torch.zeros_like(pack.targets, dtype=torch.float32)
        teacher, masks = self._teacher_logits(pack), pack.sampling_masks
        statistics: tuple[Tensor, ...] = (zeros, zeros, zeros, zeros, zeros.new_empty(len(zeros), 0))
        if self.has_logits and not self.fast_paths.chunked_head:
            output = inner(**_model_inputs(pack), output_hidden_states=True)
            hidden = output.hidden_states[-1].flatten(0, 1)[pack.sources]
            logits = output.logits.flatten(0, 1)[pack.sources]
            teacher_logits = teacher(slice(None)) if teacher else None
            statistics = full_statistics(
                logits, pack.targets, temperature, masks, teacher_logits, pack.penalty, pack.top_ids
            )
        else:
            hidden = self._hidden_states(pack)
            if self.head is not None:
                is_compiled = self.fast_paths.compiled_head
                statistics = self.head(
                    hidden, pack.targets, temperature, is_compiled, masks, teacher, pack.penalty, pack.top_ids
                )
        values = inner.score(hidden)[:, 0].float() if is_classifier(self.model) else zeros
        logprobs, entropy, raw_logprobs, teacher_kl, top_logprobs = statistics
        outputs = Outputs(logprobs, entropy, raw_logprobs, values, teacher_kl, zeros, top_logprobs)
        return outputs, hidden

    def _teacher_logits(self, pack: Pack) -> Callable[[slice], Tensor] | None:
        head, states = self._teacher_head or (self.head and self.head.logits), pack.teacher_states
        if head is None or states is None:
            return None
        return torch.no_grad()(lambda rows: head(states[rows]))


def _model_inputs(pack: Pack) -> dict[str, object]:
    inputs: dict[str, object] = {"input_ids": pack.input_ids, "use_cache": False, **pack.image_inputs}
    if pack.segments is not None:
        # transformers passes a 4-D mask through as it is, and so builds none over the whole row.
        unused_mask = pack.input_ids.new_ones(1, 1, 1, 1, dtype=torch.bool)
        inputs |= {"position_ids": pack.position_ids, "attention_mask": unused_mask, "segments": pack.segments}
    return inputs
