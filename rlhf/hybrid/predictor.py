"""The switch from training to generation, and generating once it is made."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlhf.config.load import validate
from rlhf.config.schema import EngineConfig, SamplingConfig
from rlhf.data.columns import is_messages
from rlhf.data.prompts import encode
from rlhf.dist import groups
from rlhf.dist.offload import Offloader, weight_tensors
from rlhf.dist.rng import preserved_rng
from rlhf.dist.shards import full_shape
from rlhf.errors import SyncError, UserError, some
from rlhf.hybrid import probe
from rlhf.hybrid.state import Attachment, TrainingState, eval_mode, unwrapped
from rlhf.hybrid.sync import WeightSync
from rlhf.infer.engine import Engine, response_text
from rlhf.infer.select import start_engine
from rlhf.infer.vllm import VllmEngine
from rlhf.models.load import eos_ids
from rlhf.seeds import derive_seed
from rlhf.types import Messages, Request, Sampling, Trajectory


class Predictor:
    """Generates from `model` between `enable` and `disable`. `infer_guard` makes one and calls both.

    `options` are the rollout keys tensor_parallel, offload, max_logprob_gap and vllm.
    """

    def __init__(self, model: Any, tokenizer: Any, engine: str = "auto", **options: Any) -> None:
        self._model, self._tokenizer = unwrapped(model), tokenizer
        self._config = validate(EngineConfig, {"engine": engine, **options})
        self._training = TrainingState(self._model, tokenizer)
        self._template_kwargs: Mapping[str, Any] = {}
        self._start_options: dict[str, Any] = {"needed_length": 0, "tempered_logprobs": True}
        self._engine: Engine | None = None
        self._sync: WeightSync | None = None
        self._group: Any = None
        self._version: int | None = None
        self._offloader = Offloader()
        self._undo: ExitStack | None = None
        self._calls = itertools.count()

    @property
    def is_available(self) -> bool:
        """Whether `predict` can be called now."""
        return self._undo is not None

    @property
    def engine_name(self) -> str | None:
        """`vllm` or `hf`, once the engine has started."""
        return self._engine.name if self._engine else None

    def enable(self, offload_model: bool | None = None) -> None:
        """Switch to generation, on the model's current weights. Does nothing if already enabled."""
        self._enable(replace(self._training, version=None), offload_model)

    def _enable(self, training: TrainingState, offload_model: bool | None) -> None:
        if self.is_available:
            return
        attachment = Attachment.of(training.model)
        if attachment.active:
            raise UserError("Another predictor is enabled on this model. Leave its guard, or disable it, first.")
        self._training = training
        offloads = self._offloads(offload_model)
        models = list(dict.fromkeys([self._model, training.model, *training.other_models]))
        with ExitStack() as undo:
            undo.enter_context(preserved_rng())
            undo.enter_context(eval_mode(self._model))
            undo.enter_context(Attachment.of(self._model).placed(offloaded=False))
            if offloads:
                weights = [tensor for model in models for tensor in weight_tensors(model)]
                undo.enter_context(self._offloader.offloaded(training.optimizer_state_and_gradients(), keep=weights))
                for model in models[1:]:
                    undo.enter_context(Attachment.of(model).placed(offloaded=True, keep=self._model))
            engine = self._started(offloads)
            undo.enter_context(groups.bind(self._group))
            # Entered now and filled later, so that the engine is asleep before the weights come back.
            weights_away = undo.enter_context(ExitStack())
            undo.callback(engine.sleep)
            engine.wake_weights()
            self._publish(training.version if self._model is training.model else None)
            if offloads and self._sync:
                weights_away.enter_context(Attachment.of(self._model).placed(offloaded=True))
            engine.wake_cache()
            attachment.active = self
            undo.callback(setattr, attachment, "active", None)
            self._undo = undo.pop_all()

    def disable(self) -> None:
        """Put the engine to sleep, and everything else back as it was."""
        undo, self._undo = self._undo, None
        if undo:
            undo.close()

    def close(self) -> None:
        """Free the engine. The process group stays, and the next `enable` starts a new engine."""
        self.disable()
        self._close_engine()

    def set_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Generate from these weights, keyed as the model's `state_dict`, until `disable`. The model keeps its own."""
        undo = self._require_enabled()
        with Attachment.of(self._model).placed(offloaded=False):
            own = self._model.state_dict(keep_vars=True)
            replaced = _by_identity(own, state_dict)
            self._version = None
            if self._sync:
                try:
                    self._sync.push(self._model, replaced=replaced)
                except BaseException:
                    self.close()
                    raise
                return
            for tensor in own.values():
                undo.callback(setattr, tensor, "data", tensor.data)
                tensor.data = replaced[id(tensor)].detach().to(tensor)

    def predict(self, prompts: Sequence[str | Messages], *, seed: int | None = None, **sampling: Any) -> list[str]:
        """A continuation for each prompt, which is a string or a list of chat messages.

        `sampling` takes max_tokens, temperature (0 is greedy), top_p, top_k, repetition_penalty and stop.
        """
        if isinstance(prompts, str) or not all(isinstance(p, str) or (p and is_messages(p)) for p in prompts):
            raise UserError("predict takes a list of prompts, each a string or a list of {role, content} messages.")
        settings = self._sampling(validate(SamplingConfig, sampling))
        ids = [encode(self._tokenizer, p, f"prompts[{i}]", self._template_kwargs)[1] for i, p in enumerate(prompts)]
        return [response_text(self._tokenizer, t, settings.stop) for t in self._sample(ids, settings, seed)]

    def _sampling(self, config: SamplingConfig) -> Sampling:
        values = config.model_dump(include=set(SamplingConfig.model_fields)) | {"top_k": max(config.top_k, 0)}
        return Sampling(**values, eos_ids=eos_ids(self._model, self._tokenizer))

    def _sample(self, prompts: Sequence[list[int]], sampling: Sampling, seed: int | None) -> list[Trajectory]:
        # The guard restores the global generator, so seeds drawn from it would repeat in every guard.
        origin = (torch.initial_seed(), groups.rank(), next(self._calls)) if seed is None else (seed,)
        return self._generate([Request(ids, sampling, derive_seed(*origin, i)) for i, ids in enumerate(prompts)])

    def _generate(self, requests: Sequence[Request]) -> list[Trajectory]:
        """The ranks of a replica pool their requests, since all must make the same ones. Each gets its own back."""
        self._require_enabled()
        assert self._engine
        by_rank = groups.all_gather(list(requests))
        pooled, limit = [request for part in by_rank for request in part], self._engine.max_length
        for request in pooled:
            if limit and len(request.prompt_ids) + request.sampling.max_tokens > limit:
                raise UserError(
                    f"A prompt of {len(request.prompt_ids)} tokens with {request.sampling.max_tokens} new ones "
                    f"is over the engine's length of {limit}."
                )
        start = sum(map(len, by_rank[: groups.bound_rank()]))
        own = self._engine.generate(pooled)[start : start + len(requests)]
        return [replace(trajectory, version=self._version) for trajectory in own]

    def _require_enabled(self) -> ExitStack:
        if self._undo is None:
            raise UserError("The predictor is not enabled. Use it inside infer_guard, or call enable() first.")
        if self._engine is None or self._engine.closed:
            raise UserError("This predictor's engine was closed to make room for another. Enter the guard again.")
        return self._undo

    def _offloads(self, offload_model: bool | None = None) -> bool:
        choice = self._config.offload if offload_model is None else offload_model
        return groups.device().type == "cuda" if choice == "auto" else bool(choice)

    def _started(self, offloads: bool) -> Engine:
        if self._engine is None or self._engine.closed:
            groups.initialize()
            self._sync = self._version = None
            self._engine = start_engine(
                self._model, self._tokenizer, self._config, offloads=offloads, **self._start_options
            )
            self._group = self._group or groups.tensor_parallel_group(self._config.tensor_parallel)
        return self._engine

    def _reconfigure(self, config: EngineConfig) -> None:
        self.close()
        self._config, self._group = config, None

    def _close_engine(self) -> None:
        if self._engine:
            self._engine.close()

    def _gap_limit(self) -> float:
        assert self._engine
        return probe.gap_limit(self._config, self._engine, self._model)

    def _publish(self, version: int | None) -> None:
        """Bring the engine to the model's weights, and stamp it with their version."""
        engine, held, self._version = self._engine, self._version, None
        if isinstance(engine, VllmEngine) and (version is None or version != held or not engine.holds_weights):
            try:
                if self._sync is None:
                    self._sync = WeightSync(engine)
                    self._probe_adapter(engine, self._sync)
                tracked = version is not None and held is not None
                self._sync.push(self._model, base_is_current=tracked)
                if not tracked:  # otherwise the training loop measures the gap itself
                    probe.check_gap(
                        probe.probe_gap(self._model, self._probe(engine)), self._gap_limit(), "after the sync"
                    )
            except BaseException:
                self._close_engine()  # what it holds is unknown, and a reload cut short leaves it broken
                raise
        self._version = version

    def _probe_adapter(self, engine: VllmEngine, sync: WeightSync) -> None:
        with probe.random_adapter(self._model) as has_adapter:
            if not has_adapter:
                return
            sync.push(self._model)
            trajectories = self._probe(engine)
            gap = probe.probe_gap(self._model, trajectories)
        if probe.probe_gap(self._model, trajectories) < gap:
            raise SyncError("vLLM did not apply the LoRA adapter: it answers as if a test adapter had not been sent.")
        probe.check_gap(gap, 2 * self._gap_limit(), "with a random test adapter")  # which also amplifies rounding

    def _probe(self, engine: VllmEngine) -> list[Trajectory]:
        engine.wake_cache()
        return probe.sample_probe(engine, self._model, self._tokenizer)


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
