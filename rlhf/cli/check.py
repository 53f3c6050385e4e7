"""`rlhf check`: tests training, generation and `infer_guard` on this hardware, with a random model, offline."""

import gc
import os
import shutil
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch
from torch import Tensor

from rlhf import dist
from rlhf.config.load import load_config
from rlhf.distributed import groups
from rlhf.distributed.driver import driver_fault, driver_version
from rlhf.distributed.offload import weight_tensors
from rlhf.distributed.ranks import Ranks
from rlhf.errors import first_line
from rlhf.inference.guard import infer_guard
from rlhf.inference.vllm_compat import model_of
from rlhf.models.checksum import checksum
from rlhf.models.toy import save_toy_model, toy_reward
from rlhf.train.run import TrainingRun
from rlhf.train.trainer import Trainer
from rlhf.utils.console import counted, log, noise_to

# The leak check measures up to this many switches, within this time, after some that let memory settle.
_SWITCHES = 300
_SWITCH_SECONDS = 45
_WARM_UP = 20

_STATUS_WORDS = {True: "ok", False: "FAILED", None: "skipped"}
# For each check: whether it passed, or None if it cannot be made here, and a line that describes it.
Results = Iterator[tuple[bool | None, str]]


def run_checks() -> None:
    world = groups.initialize()
    on_gpu = groups.device().type == "cuda"
    ranks = groups.world_size()
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers", "deepspeed"))
    log(f"{ranks} x {torch.cuda.get_device_name() if on_gpu else 'CPU'}; {versions}")
    if driver := driver_version():
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU alone"
        log(f"NVIDIA driver {driver}; torch is built for {build}")
    if fault := driver_fault():
        log(f"FAILED  {fault}")
        raise SystemExit(1)
    if ranks < torch.cuda.device_count():
        log(f"To use all the GPUs: torchrun --nproc-per-node {torch.cuda.device_count()} -m rlhf check")
    # The logs go in the working directory, since other nodes would not see this machine's temporary folder.
    folder_name = tempfile.mkdtemp(prefix="rlhf-check-", dir=".") if world.rank == 0 else ""
    folder = Path(world.broadcast_object(folder_name))
    checks = _Checks(folder, world)
    failed = 0
    with noise_to(folder / f"rank-{groups.rank()}.log"):
        if groups.rank() == 0:
            width, layers = (2048, 6) if on_gpu else (128, 2)
            save_toy_model(folder / "model", width, layers)
        world.barrier()
        for part in (checks.full_weights, checks.adapter, checks.one_copy):
            failed += _report_across_ranks(part, world)
    world.barrier()
    if failed:
        log(f"\n{counted(failed, 'check')} failed. The logs are in {folder}")
        raise SystemExit(1)
    if groups.rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
    log("\nEvery check that can be made here passed.")


def _report_across_ranks(part: Callable[[], Results], world: Ranks) -> int:
    """Prints a line for each check, and returns how many failed. A check must pass on every rank."""
    failed = 0
    try:
        for passed, text in part():
            if passed is not None:
                passed = all(world.all_gather(passed))
            log(f"{_STATUS_WORDS[passed]:<8}{text}")
            if passed is False:
                failed += 1
    except Exception as error:
        traceback.print_exc()
        if groups.world_size() > 1:  # the others may be waiting for this rank
            raise
        log(f"FAILED  {type(error).__name__}: {first_line(error)}")
        failed += 1
    return failed


class _Checks:
    def __init__(self, folder: Path, world: Ranks) -> None:
        self._folder = folder
        self._world = world
        self._on_gpu = groups.device().type == "cuda"
        self._has_vllm = find_spec("vllm") is not None
        self._tensor_parallel = 2 if self._has_vllm and groups.world_size() % 2 == 0 else 1

    def full_weights(self) -> Results:
        settings = ("full", "train.zero_stage=3", f"rollout.tensor_parallel={self._tensor_parallel}")
        with self._trainer(*settings) as trainer:
            yield self._train(trainer, "ZeRO-3")
            yield from self._guard(trainer)
            yield self._many_switches(trainer)
            trained = _checksums(weight_tensors(trainer.model))
        del trainer
        with self._trainer(*settings, "rollout.engine=hf", "rollout.tensor_parallel=1", "train.steps=4") as trainer:
            restored = _checksums(weight_tensors(trainer.model))
            yield trainer.step == 3 and restored == trained, "a checkpoint restores the weights"
            yield self._train(trainer, "resumed")

    def adapter(self) -> Results:
        with self._trainer("lora", "train.zero_stage=2", "model.lora.rank=8", "rollout.share_weights=false") as trainer:
            yield self._train(trainer, "LoRA under ZeRO-2")
            yield from self._guard(trainer)

    def one_copy(self) -> Results:
        if not self._has_vllm:
            yield None, "one copy of the weights, which needs vLLM"
            return
        with self._trainer("shared", "train.zero_stage=2", "rollout.share_weights=true") as trainer:
            yield self._train(trainer, "one copy of the weights")
            before = _checksums(weight_tensors(trainer.model))
            with infer_guard(trainer, offload_model=True) as predictor:
                predictor.predict(["The river was"], max_tokens=4)
            yield _checksums(weight_tensors(trainer.model)) == before, "the guard leaves shared weights as they were"

    @contextmanager
    def _trainer(self, name: str, *settings: str) -> Iterator[Trainer]:
        gc.collect()
        base = {
            "output": str(self._folder / name),
            "model": {"path": str(self._folder / "model")},
            "data": {"train": "builtin:reviews"},
            "rollout": {"engine": "vllm" if self._has_vllm else "hf", "offload": True, "prompts": 4, "max_tokens": 8},
            "algo": {"name": "grpo", "kl_coef": 0.01},
            "train": {"steps": 3, "lr": 1e-4},
            "reward": {"isolate": False},
            "wandb": {"mode": "disabled"},
        }
        with _quiet():
            trainer = Trainer(load_config(base, settings), reward=toy_reward)
        with trainer:
            yield trainer

    def _train(self, trainer: Trainer, name: str) -> tuple[bool, str]:
        with _quiet():
            metrics = trainer.fit()
        assert isinstance(trainer.run, TrainingRun)
        engine, gap = trainer.run.predictor.engine, metrics["sync/logprob_gap"]
        passed = metrics["policy/grad_norm"] > 0 and gap < engine.max_logprob_gap
        return passed, f"{name}: trains, and {engine.name} agrees with the trainer to {gap:.1e}"

    def _guard(self, trainer: Trainer) -> Results:
        state = trainer.training_state()
        policy = weight_tensors(state.model)
        others = [tensor for model in state.other_models for tensor in weight_tensors(model)]
        tensors = [*policy, *others, *state.optimizer_state_and_gradients()]
        on_device = (tensor.untyped_storage() for tensor in tensors if tensor.device.type == groups.device().type)
        storages = {storage.data_ptr(): storage for storage in on_device}
        if not self._has_vllm:  # the hf engine generates from the policy's weights, so they stay on the device
            for tensor in policy:
                storages.pop(tensor.untyped_storage().data_ptr(), None)
        before = _checksums(tensors)
        held_bytes = sum(map(len, storages.values()))
        replica_size = trainer.config.rollout.tensor_parallel
        with infer_guard(trainer, offload_model=True) as predictor:
            share_left = sum(map(len, storages.values())) / held_bytes
            ranks_inside = _count_across_ranks()
            predictor.predict(["The river was"], max_tokens=4)
            awake_bytes = self._device_bytes_outside_torch()
        yield share_left < 0.05, f"offload leaves {share_left:.1%} of the trainer's {held_bytes / 1e6:,.0f} MB in place"
        yield _checksums(tensors) == before, "weights and optimizer state come back bit for bit"
        ranks_after = _count_across_ranks()
        passed = ranks_inside == replica_size and ranks_after == groups.world_size()
        yield passed, f"collectives span {counted(ranks_inside, 'rank')} in the guard and {ranks_after} after it"
        if not (self._on_gpu and self._has_vllm):
            yield None, "vLLM's sleep, which needs vLLM and a GPU"
            return
        freed = awake_bytes - self._device_bytes_outside_torch()
        weights = sum(p.numel() * p.element_size() for p in model_of(predictor.engine.llm).parameters())  # type: ignore[attr-defined]
        text = f"vLLM's sleep frees {freed / 1e6:,.0f} MB; its weights are {weights / 1e6:,.0f} MB"
        yield freed > 0.9 * weights, text

    def _device_bytes_outside_torch(self) -> int:
        """Returns the device memory that torch does not hold.

        Only a change in this figure means anything, since torch counts vLLM's pages even while they are unmapped.
        """
        if not self._on_gpu:
            return 0
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return total - free - torch.cuda.memory_reserved()

    def _many_switches(self, trainer: Trainer) -> tuple[bool, str]:
        """Checks that switching does not leak host memory."""
        sizes: list[int] = []
        deadline = time.monotonic() + _SWITCH_SECONDS
        while len(sizes) < _WARM_UP + _SWITCHES:
            has_enough = len(sizes) >= 2 * _WARM_UP
            if has_enough and any(self._world.all_gather(time.monotonic() >= deadline)):
                break
            with infer_guard(trainer, offload_model=True) as predictor:
                predictor.predict(["The river was"], max_tokens=2)
            sizes.append(psutil.Process().memory_info().rss)
        growth = sizes[-1] / sizes[_WARM_UP - 1] - 1
        return growth < 0.03, f"host memory grows by {growth:.1%} over {len(sizes) - _WARM_UP} switches"


@contextmanager
def _quiet() -> Iterator[None]:
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        yield


def _checksums(tensors: list[Tensor]) -> list[int]:
    return [checksum(tensor) for tensor in tensors if tensor.numel() and not tensor.is_meta]


def _count_across_ranks() -> int:
    """The number of ranks that the public all_reduce spans at this moment."""
    return int(dist.all_reduce(torch.ones(1, device=groups.device())))
