"""The switch from training to generation and back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from rlhf.config.schema import EngineConfig
from rlhf.dist import groups
from rlhf.dist.offload import Offloader, weight_tensors
from rlhf.dist.rng import preserved_rng
from rlhf.errors import UserError
from rlhf.hybrid import probe
from rlhf.hybrid.state import Attachment, TrainingState, eval_mode
from rlhf.hybrid.sync import WeightSync
from rlhf.infer.engine import Engine, Needs, run_requests
from rlhf.infer.select import start_engine
from rlhf.infer.vllm import VllmEngine
from rlhf.types import OFFLOADABLE, Request, Trajectory


class Switch:
    """Owns the engine of one model."""

    def __init__(self, model: Any, tokenizer: Any, config: EngineConfig) -> None:
        self.model, self.tokenizer, self.config = model, tokenizer, config
        self.needs = Needs()
        self.between_tokens: Callable[[], None] = lambda: None  # may raise, to abandon the generation
        self.engine: Engine | None = None
        self.version: int | None = None  # of the weights in the engine; None where nobody counts
        self._training = TrainingState(model, tokenizer)
        self._sync: WeightSync | None = None
        self.replica: groups.Ranks | None = None  # the ranks that share the engine
        self._offloader = Offloader()

    @contextmanager
    def generating(self, training: TrainingState, offload_model: bool | None) -> Iterator[None]:
        self._training, offloaded = training, self._offloaded(offload_model)
        with ExitStack() as undo:
            undo.enter_context(preserved_rng())
            undo.enter_context(eval_mode(self.model))
            undo.enter_context(self._all_else_offloaded(offloaded))
            undo.enter_context(Attachment.of(self.model).placed(offloaded=False))
            engine = self.start("policy" in offloaded)
            undo.enter_context(groups.bind(self.replica))
            version = training.version if self.model is training.model else None
            if isinstance(engine, VllmEngine):
                if self._sync is None:
                    self._probe_adapter(engine, "policy" in offloaded)
                undo.enter_context(self._synced(engine, version, "policy" in offloaded, self.gap_limit()))
            else:  # it runs on the training weights, so there is nothing to send and they stay
                undo.callback(engine.sleep)
                engine.wake_weights()
            self.version = version
            yield

    @contextmanager
    def _all_else_offloaded(self, offloaded: Sequence[str]) -> Iterator[None]:
        training = self._training
        others = [model for model in (training.model, *training.other_models) if model is not self.model]
        with ExitStack() as undo:
            if "optimizer" in offloaded:
                weights = [tensor for model in (self.model, *others) for tensor in weight_tensors(model)]
                # Our own loop computes its rewards before it needs the optimizer again.
                state, overlap = training.optimizer_state_and_gradients(), training.version is not None
                undo.enter_context(self._offloader.offloaded(state, weights, overlap))
            for model in others if "other models" in offloaded else ():
                undo.enter_context(Attachment.of(model).placed(offloaded=True, keep=self.model))
            yield

    @contextmanager
    def _synced(self, engine: VllmEngine, version: int | None, offloads: bool, limit: float) -> Iterator[Tensor | None]:
        """vLLM awake on the model's weights. Yields its answer to the probe, if there was one."""
        held, self.version = self.version, None
        counted = version is not None and held is not None  # then the training loop measures the gap itself
        with ExitStack() as weights_away, ExitStack() as awake:  # the engine sleeps before the weights come back
            awake.callback(engine.sleep)
            with self._closed_on_failure():
                engine.wake_weights()
                self._sync = self._sync or WeightSync(engine)
                if counted and version == held and engine.holds_weights:
                    engine.reset_prefix_cache()  # what it holds would change the rounding, and a resume lacks it
                else:
                    self._sync.push(self.model, base_is_current=counted)
                ids = [] if counted else probe.probe_ids(engine, self.model, self.tokenizer)
                expected = None if counted else probe.model_logprobs(self.model, ids)
                if offloads:
                    weights_away.enter_context(Attachment.of(self.model).placed(offloaded=True))
                engine.wake_cache()
                answer = None if expected is None else probe.check_engine(engine, ids, expected, limit)
            yield answer

    def _probe_adapter(self, engine: VllmEngine, offloads: bool) -> None:
        with probe.random_adapter(self.model) as has_adapter:
            if not has_adapter:
                return
            ids = probe.probe_ids(engine, self.model, self.tokenizer)
            with self._synced(engine, None, offloads, limit=float("inf")) as answer:
                assert answer is not None
            with_test_adapter = probe.model_logprobs(self.model, ids)
        with self._closed_on_failure():
            probe.check_adapter(answer, with_test_adapter, probe.model_logprobs(self.model, ids), self.gap_limit())

    @contextmanager
    def _closed_on_failure(self) -> Iterator[None]:
        """What the engine then holds is unknown, and a reload cut short leaves it broken."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    @contextmanager
    def substituted(self, replaced: Mapping[int, Tensor]) -> Iterator[None]:
        """Generate from other values of the model's tensors, given by the tensors' ids."""
        self.version = None
        with ExitStack() as undo:
            if self._sync:
                with self._closed_on_failure():
                    self._sync.push(self.model, replaced=replaced)
            else:
                for tensor in self.model.state_dict(keep_vars=True).values():
                    undo.callback(setattr, tensor, "data", tensor.data)
                    tensor.data = replaced[id(tensor)].detach().to(tensor)
            yield

    def generate(self, requests: Sequence[Request]) -> list[Trajectory]:
        """The ranks of a replica pool their requests, since all must make the same ones. Each gets its own back."""
        engine, by_rank = self.open_engine(), groups.all_gather(list(requests))
        pooled, start = [request for part in by_rank for request in part], sum(map(len, by_rank[: groups.bound_rank()]))
        for request in pooled:
            self.check_length(request)
        return run_requests(engine, pooled, self.between_tokens)[start : start + len(requests)]

    def open_engine(self) -> Engine:
        if self.engine is None or self.engine.closed:
            raise UserError("This engine was closed, after a failed sync or for another. Enter the guard again.")
        return self.engine

    def check_length(self, request: Request) -> None:
        limit = self.open_engine().max_length
        if limit and len(request.prompt_ids) + request.sampling.max_tokens > limit:
            raise UserError(
                f"A prompt of {len(request.prompt_ids)} tokens with {request.sampling.max_tokens} new ones "
                f"is over the length of {limit} that the model, or the vLLM option max_model_len, allows."
            )

    def _offloaded(self, offload_model: bool | None) -> Sequence[str]:
        choice = self.config.offload if offload_model is None else offload_model
        if choice == "auto" and self.needs.layout:
            return self.needs.layout.offloaded
        return OFFLOADABLE * (groups.device().type == "cuda" if choice == "auto" else bool(choice))

    def gap_limit(self) -> float:
        assert self.engine
        return probe.gap_limit(self.config, self.engine, self.model)

    def start(self, offloads: bool = False) -> Engine:
        if self.engine is None or self.engine.closed:
            groups.initialize()
            self._sync = self.version = None
            with self._room_for_engine():
                self.engine = start_engine(self.model, self.tokenizer, self.config, self.needs, offloads)
            self.replica = groups.tensor_parallel_group(self.config.tensor_parallel)
        return self.engine

    @contextmanager
    def _room_for_engine(self) -> Iterator[None]:
        """vLLM is wholly awake as it starts and as it closes, so what the guard would move has to go then too."""
        offloaded = self._offloaded(None) if groups.device().type == "cuda" and self.config.engine != "hf" else ()
        with self._all_else_offloaded(offloaded), ExitStack() as undo:
            if "policy" in offloaded:
                undo.enter_context(Attachment.of(self.model).placed(offloaded=True))
            yield

    def reconfigure(self, config: EngineConfig) -> None:
        self.close()
        self.config = config
        self.needs = replace(self.needs, layout=None, may_stay_awake=False)  # which were planned for the old one

    def close(self) -> None:
        if self.engine and not self.engine.closed:
            with self._room_for_engine():
                self.engine.close()
