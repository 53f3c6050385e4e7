"""Predictor."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlhf.config.load import validate
from rlhf.config.schema import EngineConfig, SamplingConfig
from rlhf.data.chats import is_messages, plain_messages
from rlhf.data.prompts import encode
from rlhf.dist import groups
from rlhf.dist.shards import full_shape
from rlhf.errors import UserError, some
from rlhf.hybrid.state import Attachment, TrainingState, unwrapped
from rlhf.hybrid.switch import Switch
from rlhf.infer.engine import response_text, sampling_of
from rlhf.seeds import derive_seed
from rlhf.special_tokens import eos_ids
from rlhf.types import Messages, Request, Sampling, Trajectory


class Predictor:
    """Generates from `model` between `enable` and `disable`. `infer_guard` makes one and calls both.

    `options` are the rollout keys tensor_parallel, offload, max_logprob_gap and vllm.
    """

    def __init__(self, model: Any, tokenizer: Any, engine: str = "auto", **options: Any) -> None:
        self._switch = Switch(unwrapped(model), tokenizer, validate(EngineConfig, {"engine": engine, **options}))
        self._training = TrainingState(self._switch.model, tokenizer)
        self._undo: ExitStack | None = None
        self._calls = itertools.count()

    @property
    def is_available(self) -> bool:
        """Whether `predict` can be called now."""
        return self._undo is not None

    @property
    def engine_name(self) -> str | None:
        """`vllm` or `hf`, once the engine has started."""
        return self._switch.engine.name if self._switch.engine else None

    def enable(self, offload_model: bool | None = None) -> None:
        """Switch to generation, on the model's current weights. Does nothing if already enabled."""
        self._enable(replace(self._training, version=None), offload_model)

    def _enable(self, training: TrainingState, offload_model: bool | None) -> None:
        if self.is_available:
            return
        attachment = Attachment.of(training.model)
        if attachment.active:
            raise UserError("Another predictor is enabled on this model. Leave its guard, or disable it, first.")
        undo = ExitStack()
        undo.enter_context(self._switch.generating(training, offload_model))
        undo.callback(setattr, attachment, "active", None)
        self._training, self._undo, attachment.active = training, undo, self

    def disable(self) -> None:
        """Put the engine to sleep, and everything else back as it was."""
        undo, self._undo = self._undo, None
        if undo:
            undo.close()

    def close(self) -> None:
        """Free the engine. The process group stays, and the next `enable` starts a new engine."""
        self.disable()
        self._switch.close()

    def set_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Generate from these weights, keyed as the model's `state_dict`, until `disable`. The model keeps its own."""
        undo, model = self._require_enabled(), self._switch.model
        with Attachment.of(model).placed(offloaded=False):
            replaced = _by_identity(model.state_dict(keep_vars=True), state_dict)
            undo.enter_context(self._switch.substituted(replaced))

    def predict(self, prompts: Sequence[str | Messages], *, seed: int | None = None, **sampling: Any) -> list[str]:
        """A continuation for each prompt, which is a string or a list of chat messages.

        `sampling` takes max_tokens, temperature (0 is greedy), top_p, top_k, repetition_penalty and stop.
        """
        if isinstance(prompts, str) or not all(isinstance(p, str) or (p and is_messages(p)) for p in prompts):
            raise UserError("predict takes a list of prompts, each a string or a list of {role, content} messages.")
        tokenizer, template_kwargs = self._switch.tokenizer, self._training.template_kwargs
        settings = sampling_of(validate(SamplingConfig, sampling), eos_ids(self._switch.model, tokenizer))
        ids = []
        for index, prompt in enumerate(prompts):
            place = f"prompts[{index}]"
            content = prompt if isinstance(prompt, str) else plain_messages(place, prompt)
            ids.append(encode(tokenizer, content, place, template_kwargs)[1])
        return [response_text(tokenizer, trajectory, settings.stop) for trajectory in self._sample(ids, settings, seed)]

    def _sample(self, prompts: Sequence[list[int]], sampling: Sampling, seed: int | None) -> list[Trajectory]:
        self._require_enabled()
        # The guard restores the global generator, so seeds drawn from it would repeat in every guard.
        origin = (torch.initial_seed(), groups.rank(), next(self._calls)) if seed is None else (seed,)
        return self._switch.generate([Request(ids, sampling, derive_seed(*origin, i)) for i, ids in enumerate(prompts)])

    def _require_enabled(self) -> ExitStack:
        if self._undo is None:
            raise UserError("The predictor is not enabled. Use it inside infer_guard, or call enable() first.")
        return self._undo


def _by_identity(own: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> dict[int, Tensor]:
    """One name is enough for tied weights."""
    replaced = {id(tensor): given[name] for name, tensor in own.items() if name in given}
    faults = {
        "lacks": [name for name, tensor in own.items() if id(tensor) not in replaced],
        "has the unknown": [name for name in given if name not in own],
        "has another shape for": [n for n in own if n in given and tuple(given[n].shape) != full_shape(own[n])],
    }
    for fault, names in faults.items():
        if names:
            raise UserError(f"The state dict {fault} {some(names)}.")
    return replaced
