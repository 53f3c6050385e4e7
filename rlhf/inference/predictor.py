"""Predictor: what `infer_guard` yields. It moves a model from training to generation and back."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from rlhf.config.load import validate
from rlhf.config.schema import EngineConfig, SamplingConfig
from rlhf.data.chats import is_messages, plain_messages
from rlhf.data.prompts import encode
from rlhf.data.special_tokens import stop_ids
from rlhf.distributed import groups
from rlhf.distributed.deepspeed_compat import full_shape
from rlhf.distributed.offload import Offloader, weight_tensors
from rlhf.distributed.public import public_collectives_span
from rlhf.distributed.ranks import Ranks
from rlhf.distributed.rng import preserved_rng
from rlhf.errors import UserError, first_few
from rlhf.inference.guard_state import GuardState
from rlhf.inference.interface import Engine, EnginePlan
from rlhf.inference.owner import EngineOwner
from rlhf.inference.requests import check_length, run_requests, sampling_of
from rlhf.inference.text import sample_of
from rlhf.inference.training_state import TrainingState, eval_mode, unwrapped
from rlhf.models.quantize import prepare_quantized
from rlhf.types import OFFLOADABLE, Messages, Model, PolicyWeights, Request, Sample, Sampling, Tokenizer, Trajectory
from rlhf.utils.console import log
from rlhf.utils.seeds import derive_seed


class Predictor:
    """Generates from `model` between `enable` and `disable`. `infer_guard` makes one and calls both.

    `options` are the rollout keys tensor_parallel, offload, share_weights, max_logprob_gap and vllm.
    """

    def __init__(self, model: Model, tokenizer: Tokenizer, engine: str = "auto", **options: object) -> None:
        self.model, self.tokenizer = unwrapped(model), tokenizer
        prepare_quantized(self.model)
        config = validate(EngineConfig, {"engine": engine, **options})
        self._owner = EngineOwner(config, tokenizer, self._room_for_engine)
        self._training = TrainingState(PolicyWeights(self.model), tokenizer)  # as the last guard found it
        self._offloader = Offloader()
        self._undo: ExitStack | None = None  # set while it is enabled
        self._between_tokens: Callable[[Ranks], None] = lambda replica: None
        self._unseeded_calls = itertools.count()

    @property
    def is_available(self) -> bool:
        """Whether `predict` can be called now."""
        return self._undo is not None

    @property
    def engine_name(self) -> str | None:
        """`vllm` or `hf`, once the engine has started."""
        return self._owner.engine_name

    def enable(self, offload_model: bool | None = None) -> None:
        """Switch to generation, on the model's current weights. Does nothing if already enabled."""
        self.enable_for(replace(self._training, weights=PolicyWeights(self._training.model)), offload_model)

    def disable(self) -> None:
        """Put the engine to sleep, and everything else back as it was."""
        undo, self._undo = self._undo, None
        if undo:
            undo.close()

    def close(self) -> None:
        """Free the engine. The process group stays, and the next `enable` starts a new engine."""
        self.disable()
        self._owner.close()

    def set_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Generate from these weights, keyed as the model's `state_dict`, until `disable`. The model keeps its own."""
        self._check_enabled()
        with GuardState.of(self.model).weights_moved(to_host=False):
            overrides = _by_identity(self.model.state_dict(keep_vars=True), state_dict)
            if self._owner.shares_weights:
                self._stop_sharing_on_all_ranks()
            self._owner.load(PolicyWeights(self.model, overrides=overrides))

    def predict(self, prompts: Sequence[str | Messages], *, seed: int | None = None, **sampling: object) -> list[str]:
        """Returns a continuation for each prompt, which is a string or a list of chat messages.

        `sampling` takes max_tokens, temperature (0 is greedy), top_p, top_k, repetition_penalty and stop.
        """
        return [sample.text for sample in self._samples(prompts, seed, False, sampling)]

    def sample(self, prompts: Sequence[str | Messages], *, seed: int | None = None, **sampling: object) -> list[Sample]:
        """Returns a `Sample` for each prompt, with the `text` that `predict` gives, and a `trajectory` to train on.

        The trajectory has the token ids, and each token's log-probability at the sampling temperature.
        """
        settings = validate(SamplingConfig, sampling)
        if not sampling_of(settings, ()).is_reproducible or settings.repetition_penalty != 1:
            raise UserError(
                "sample draws from the model's whole distribution, as a learner's loss assumes. It needs a temperature "
                "above 0, and takes no top_p, top_k or repetition_penalty. For those, use predict."
            )
        return self._samples(prompts, seed, True, sampling)

    def _samples(
        self, prompts: Sequence[str | Messages], seed: int | None, logprobs: bool, sampling: dict[str, object]
    ) -> list[Sample]:
        if isinstance(prompts, str) or not all(isinstance(p, str) or (p and is_messages(p)) for p in prompts):
            raise UserError("A predictor takes a list of prompts, each a string or a list of {role, content} messages.")
        settings = sampling_of(validate(SamplingConfig, sampling), stop_ids(self.model, self.tokenizer))
        prompt_ids = []
        for index, prompt in enumerate(prompts):
            place = f"prompts[{index}]"
            content = prompt if isinstance(prompt, str) else plain_messages(place, prompt)
            prompt_ids.append(encode(self.tokenizer, content, place, self._training.template_kwargs)[1])
        trajectories = self.sample_ids(prompt_ids, settings, seed, logprobs)
        return [
            sample_of(self.tokenizer, trajectory, index, settings.stop) for index, trajectory in enumerate(trajectories)
        ]

    # The members below work in token ids. They are for the package's own use, and may change.

    @property
    def config(self) -> EngineConfig:
        return self._owner.config

    @property
    def engine(self) -> Engine:
        return self._owner.engine

    @property
    def replica(self) -> Ranks:
        """The ranks that share the engine."""
        return self._owner.replica

    def start_on_all_ranks(
        self,
        plan: EnginePlan,
        between_tokens: Callable[[Ranks], None],
        ranks: Ranks,
        training: TrainingState | None = None,
    ) -> None:
        """Start the engine now, for a run that has planned its memory. `between_tokens` may raise, to stop it.

        `training` is what the device already holds, and may have to make room.
        """
        self._owner.plan, self._between_tokens, self._training = plan, between_tokens, training or self._training
        self._owner.start_on_all_ranks(self.model, ranks)

    def reconfigure(self, config: EngineConfig) -> None:
        self._owner.close()
        self._owner.config = config
        # These were planned for the old one.
        self._owner.plan = replace(self._owner.plan, memory=None, may_stay_awake=False, shares_weights=False)

    def _stop_sharing_on_all_ranks(self) -> None:
        if self.config.share_weights is True:
            raise UserError("set_state_dict would overwrite the trainer's weights. Set share_weights to auto or false.")
        log("Starting vLLM again with a copy of the weights, since set_state_dict gives it others than the trainer's.")
        self.reconfigure(self.config)
        self._owner.start_on_all_ranks(self.model, groups.initialize())

    def enable_for(self, training: TrainingState, offload_model: bool | None) -> None:
        """Offloads the training state, and loads the weights into the engine. `disable` undoes each step."""
        if self.is_available:
            return
        guard_state = GuardState.of(training.model)
        if guard_state.enabled_predictor:
            raise UserError("Another predictor is enabled on this model. Leave its guard, or disable it, first.")
        self._training = training
        weights = training.weights if self.model is training.model else PolicyWeights(self.model)
        shared = self._owner.is_running and self.engine.shared
        if shared and not shared.are_those_of(self.model):
            log("Starting vLLM again, since the model has new tensors in place of those that it shared.")
            self._owner.close()
        offloaded = self._parts_to_offload(offload_model)
        weights_moved = GuardState.of(self.model).weights_moved
        with ExitStack() as undo:
            undo.enter_context(preserved_rng())
            undo.enter_context(eval_mode(self.model))
            undo.enter_context(self._all_but_the_model_offloaded(offloaded))
            undo.enter_context(weights_moved(to_host=False))
            if not self._owner.is_running:
                self._owner.start_on_all_ranks(self.model, groups.initialize(), "policy" in offloaded)
            undo.enter_context(public_collectives_span(self.replica))
            undo.callback(self._owner.sleep)
            self._owner.load(weights, partial(weights_moved, to_host=True) if "policy" in offloaded else nullcontext)
            guard_state.enabled_predictor = self
            undo.callback(setattr, guard_state, "enabled_predictor", None)
            self._undo = undo.pop_all()

    def sample_ids(
        self, prompts: Sequence[list[int]], sampling: Sampling, seed: int | None, logprobs: bool = False
    ) -> list[Trajectory]:
        self._check_enabled()
        # The guard restores the global generator, so seeds drawn from it would repeat in every guard.
        origin = (torch.initial_seed(), groups.rank(), next(self._unseeded_calls)) if seed is None else (seed,)
        requests = [Request(ids, sampling, derive_seed(*origin, index), logprobs) for index, ids in enumerate(prompts)]
        return self.generate_across_replica(requests)

    def generate_across_replica(self, requests: Sequence[Request]) -> list[Trajectory]:
        """The ranks of a replica pool their requests, since all must make the same ones. Each gets its own back."""
        engine, by_rank = self.engine, self.replica.all_gather(list(requests))
        pooled = [request for of_rank in by_rank for request in of_rank]
        for request in pooled:
            check_length(engine, request)
        trajectories = run_requests(engine, pooled, partial(self._between_tokens, self.replica))
        first = sum(map(len, by_rank[: self.replica.rank]))
        return trajectories[first : first + len(requests)]

    def _check_enabled(self) -> None:
        if not self.is_available:
            raise UserError("The predictor is not enabled. Use it inside infer_guard, or call enable() first.")

    def _parts_to_offload(self, offload_model: bool | None) -> Sequence[str]:
        choice = self.config.offload if offload_model is None else offload_model
        if choice == "auto" and self._owner.plan.memory:
            parts = self._owner.plan.memory.offloaded
        elif choice == "auto":
            parts = OFFLOADABLE if groups.device().type == "cuda" else ()
        else:
            parts = OFFLOADABLE if choice else ()
        return [part for part in parts if not (part == "policy" and self._owner.shares_weights)]

    @contextmanager
    def _all_but_the_model_offloaded(self, parts: Sequence[str]) -> Iterator[None]:
        training = self._training
        others = [model for model in (training.model, *training.other_models) if model is not self.model]
        with ExitStack() as undo:
            if "optimizer" in parts:
                weights = [tensor for model in (self.model, *others) for tensor in weight_tensors(model)]
                # Only our Trainer sets a version. It computes rewards next, so the copy back can overlap them.
                overlap = training.weights.version is not None
                state = training.optimizer_state_and_gradients()
                undo.enter_context(self._offloader.offloaded(state, keep=weights, overlap=overlap))
            if "other models" in parts:
                for model in others:
                    undo.enter_context(GuardState.of(model).weights_moved(to_host=True, keep=self.model))
            yield

    @contextmanager
    def _room_for_engine(self) -> Iterator[None]:
        may_be_vllm_on_gpu = groups.device().type == "cuda" and self.config.engine != "hf"
        parts = self._parts_to_offload(None) if may_be_vllm_on_gpu else ()
        with self._all_but_the_model_offloaded(parts), ExitStack() as undo:
            if "policy" in parts:
                undo.enter_context(GuardState.of(self.model).weights_moved(to_host=True))
            yield


def _by_identity(own: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> dict[int, Tensor]:
    """The given tensors, by the ids of the model's own. One name is enough for tied weights."""
    overrides = {id(tensor): given[name] for name, tensor in own.items() if name in given}
    if missing := [name for name, tensor in own.items() if id(tensor) not in overrides]:
        raise UserError(f"The state dict lacks {first_few(missing)}.")
    if unknown := [name for name in given if name not in own]:
        raise UserError(f"The state dict has the unknown {first_few(unknown)}.")
    if misshapen := [name for name in own if name in given and tuple(given[name].shape) != full_shape(own[name])]:
        raise UserError(f"The state dict has another shape for {first_few(misshapen)}.")
    return overrides
