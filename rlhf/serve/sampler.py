"""Sampler: the engine that all sampling clients share. It stays awake, inside one `infer_guard`."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch

from rlhf.config.schema import EngineConfig
from rlhf.distributed import groups
from rlhf.distributed.ranks import Ranks
from rlhf.errors import SyncError, UserError
from rlhf.inference import probe
from rlhf.inference.guard import infer_guard
from rlhf.inference.guard_state import GuardState
from rlhf.inference.interface import EnginePlan
from rlhf.inference.predictor import Predictor
from rlhf.inference.requests import run_requests
from rlhf.inference.select import sharing_obstacle
from rlhf.inference.training_state import TrainingState
from rlhf.inference.vllm_options import LORA_RANKS
from rlhf.learner.multi_lora import MultiLoraLearner
from rlhf.models.experts import has_experts
from rlhf.models.multi_lora import LoraSettings, new_adapter
from rlhf.types import Adapter, PolicyWeights, Request, Sampling, Tokenizer, Trajectory
from rlhf.utils.console import log

_TEST_ADAPTER_SIZE = 0.15  # of a layer's update, as a share of the norm of its weight


class Sampler:
    """All ranks call each method together, with the same arguments. Each job goes to one replica of the engine."""

    def __init__(
        self, learner: MultiLoraLearner, tokenizer: Tokenizer, config: EngineConfig, slots: int, ranks: Ranks
    ) -> None:
        model = learner.model
        self._learner, self._ranks, self._guard = learner, ranks, ExitStack()
        self._state = TrainingState(PolicyWeights(model), tokenizer)
        self._predictor = GuardState.of(model).predictors[id(model)] = Predictor(
            model, tokenizer, **config.model_dump()
        )
        # On a CPU, vLLM multiplies faster by a copy that it has packed.
        shares = groups.device().type == "cuda" and not sharing_obstacle(model, config)
        length = learner.settings.max_length
        self._plan = EnginePlan(length, may_stay_awake=True, shares_weights=shares, adapter_slots=slots)
        self._loads = [0] * (ranks.size // config.tensor_parallel)  # the unfinished requests of each replica
        self._jobs: dict[int, tuple[int, int]] = {}  # the replica of each running job, and its number of requests
        self._ended: dict[int, dict[int, Trajectory]] = {}  # of this replica's jobs

    def make_slots(self, rank: int) -> None:
        """Starts the engine, or starts it again, with slots for adapters of this rank. No job may be running."""
        if rank <= self._plan.adapter_rank or self._predictor.engine_name == "hf":
            return
        self._plan = replace(self._plan, adapter_rank=next(size for size in LORA_RANKS if size >= rank))
        log(f"Starting the sampling engine, for adapters of up to rank {self._plan.adapter_rank}.")
        fault = self._start()
        config = self._predictor.config
        if fault and self._predictor.engine_name == "vllm" and config.engine == "auto" and config.tensor_parallel == 1:
            log(f"Taking the slower hf engine, since vLLM does not apply this model's adapters rightly. {fault}")
            self.close()
            self._predictor.reconfigure(config.model_copy(update={"engine": "hf"}))
            fault = self._start()
        if fault:
            raise SyncError(fault)

    def submit(self, number: int, requests: Sequence[Request], adapter: Adapter | None) -> None:
        replica = self._loads.index(min(self._loads))
        self._loads[replica] += len(requests)
        self._jobs[number] = replica, len(requests)
        if replica == self._ranks.rank // self._predictor.replica.size:
            self._ended[number] = {}
            for index, request in enumerate(requests):
                self._predictor.engine.submit((number, index), replace(request, adapter=adapter))

    def advance(self) -> dict[int, list[Trajectory] | UserError]:
        """Works for about one token. Returns, on rank 0, the jobs that have ended."""
        whole = {}
        for key, trajectory in self._predictor.engine.advance() if self._ended else ():
            assert isinstance(key, tuple)
            number, index = key
            self._ended[number][index] = trajectory
            if len(self._ended[number]) == self._jobs[number][1]:
                whole[number] = [trajectory for _, trajectory in sorted(self._ended.pop(number).items())]
        if not self._ranks.all_reduce_any(bool(whole)):
            return {}
        of_replica = whole if self._predictor.replica.rank == 0 else {}
        ended = {number: job for of_rank in self._ranks.gather(of_replica) for number, job in of_rank.items()}
        for number in self._ranks.broadcast_object(list(ended)):
            replica, count = self._jobs.pop(number)
            self._loads[replica] -= count
        return {number: _checked(trajectories) for number, trajectories in ended.items()}

    def close(self) -> None:
        self._guard.close()
        self._predictor.close()

    def _start(self) -> str | None:
        """Returns how the engine's adapters are wrong, if they are."""
        self.close()
        self._predictor.start_on_all_ranks(self._plan, lambda replica: None, self._ranks)
        self._guard.enter_context(infer_guard(self._state, offload_model=False))
        model, engine = self._learner.model, self._predictor.engine
        # The base model and two random adapters sample in one batch, and the learner must agree with each.
        adapters = [None, self._test_adapter(1), self._test_adapter(2)]
        ids = probe.probe_ids(model, self._state.tokenizer, self._plan.length // 2)
        sampling = Sampling(min(16, self._plan.length // 2))
        try:
            sampled = run_requests(engine, [Request(ids, sampling, 0, True, adapter=adapter) for adapter in adapters])
        except SyncError as error:
            return str(error)
        fault = None
        for number, trajectory in enumerate(sampled):
            under_each = self._learner.logprobs([replace(trajectory, adapter=adapter) for adapter in adapters])
            gaps = [(logprobs - torch.tensor(trajectory.logprobs)).abs().mean().item() for logprobs in under_each]
            if not gaps[number] <= min(*gaps, 2 * engine.max_logprob_gap):  # a random adapter amplifies the rounding
                fault = f"Under a test adapter, the engine and the learner disagree by {gaps[number]:.2g} a token."
        return self._ranks.all_reduce_first(fault)

    def _test_adapter(self, seed: int) -> Adapter:
        model, generator = self._learner.model, torch.Generator().manual_seed(seed)
        adapter = new_adapter(model, f"test-{seed}", LoraSettings(4 * seed, mlp=not has_experts(model)), seed)
        for layer, (a, b) in adapter.matrices().items():
            values = model.get_submodule(layer).weight
            spread = values.float().std() if values.is_floating_point() else 0.02  # a 4-bit layer's are packed
            size = _TEST_ADAPTER_SIZE * spread / (adapter.scale * a.std() * adapter.rank**0.5)
            b.copy_(torch.randn(b.shape, generator=generator).to(b.device) * size)
        return adapter


def _checked(trajectories: list[Trajectory]) -> list[Trajectory] | UserError:
    if all(math.isfinite(logprob) for trajectory in trajectories for logprob in trajectory.logprobs):
        return trajectories
    return UserError("The model's outputs under this adapter are not finite. It has diverged: lower learning_rate.")
