"""`rlhf check`: the switch, on the user's own hardware, with a random model and no network."""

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
from rlhf.console import noise_to, say
from rlhf.dist import groups
from rlhf.dist.driver import driver_fault, driver_version
from rlhf.dist.offload import weight_tensors
from rlhf.dist.ranks import Ranks
from rlhf.engines.vllm_compat import model_of
from rlhf.errors import first_line
from rlhf.hybrid.guard import infer_guard
from rlhf.models.checksum import checksum
from rlhf.models.toy import save_toy_model, toy_reward
from rlhf.run.trainer import Trainer

_SWITCHES, _WARM_UP, _SWITCH_SECONDS = 300, 20, 45
Results = Iterator[tuple[bool | None, str]]  # None is a check that cannot be made here


def run_checks() -> None:
    world = groups.initialize()
    on_gpu, ranks = groups.device().type == "cuda", groups.world_size()
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers", "deepspeed"))
    say(f"{ranks} x {torch.cuda.get_device_name() if on_gpu else 'CPU'}; {versions}")
    if driver := driver_version():
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU alone"
        say(f"NVIDIA driver {driver}; torch is built for {build}")
    if fault := driver_fault():
        say(f"FAILED  {fault}")
        raise SystemExit(1)
    if ranks < torch.cuda.device_count():
        say(f"To use all the GPUs: torchrun --nproc-per-node {torch.cuda.device_count()} -m rlhf check")
    # Here, and not in the temporary folder, which other nodes would not see.
    folder = Path(world.broadcast_object(tempfile.mkdtemp(prefix="rlhf-check-", dir=".") if world.rank == 0 else ""))
    checks, failed = _Checks(folder, world), 0
    with noise_to(folder / f"rank-{groups.rank()}.log"):
        if groups.rank() == 0:
            save_toy_model(folder / "model", *((2048, 6) if on_gpu else (128, 2)))
        world.barrier()
        for part in (checks.full_weights, checks.adapter):
            failed += _report_across_ranks(part, world)
    world.barrier()
    if failed:
        say(f"\n{failed} failed. The logs are in {folder}")
        raise SystemExit(1)
    if groups.rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
    say("\nAll that can be checked here passed.")


def _report_across_ranks(part: Callable[[], Results], world: Ranks) -> int:
    failed = 0
    try:
        for passed, text in part():
            passed = passed if passed is None else all(world.all_gather(passed))
            say(f"{ {True: 'ok', False: 'FAILED', None: 'skipped'}[passed]:<8}{text}")
            failed += passed is False
    except Exception as error:
        traceback.print_exc()
        if groups.world_size() > 1:  # the others may be waiting for this rank
            raise
        say(f"FAILED  {type(error).__name__}: {first_line(error)}")
        failed += 1
    return failed


class _Checks:
    def __init__(self, folder: Path, world: Ranks) -> None:
        self._folder, self._world, self._on_gpu = folder, world, groups.device().type == "cuda"
        self._has_vllm = find_spec("vllm") is not None
        self._replica = 2 if self._has_vllm and groups.world_size() % 2 == 0 else 1

    def full_weights(self) -> Results:
        settings = ("full", "train.zero_stage=3", f"rollout.tensor_parallel={self._replica}")
        with self._trainer(*settings) as trainer:
            yield self._train(trainer, "ZeRO-3")
            yield from self._guard(trainer)
            yield self._many_switches(trainer)
            trained = _checksums(weight_tensors(trainer.model))
        del trainer
        with self._trainer(*settings, "rollout.engine=hf", "rollout.tensor_parallel=1", "train.steps=4") as trainer:
            restored = _checksums(weight_tensors(trainer.model))
            yield (trainer.step, restored) == (3, trained), "a checkpoint restores the weights"
            yield self._train(trainer, "resumed")

    def adapter(self) -> Results:
        with self._trainer("lora", "train.zero_stage=2", "model.lora.rank=8") as trainer:
            yield self._train(trainer, "LoRA under ZeRO-2")
            yield from self._guard(trainer)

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
        engine, gap = trainer.parts.predictor.engine, metrics["sync/logprob_gap"]
        passed = metrics["policy/grad_norm"] > 0 and gap < engine.max_logprob_gap
        return passed, f"{name}: trains, and {engine.name} agrees with the trainer to {gap:.1e}"

    def _guard(self, trainer: Trainer) -> Results:
        state = trainer.training_state()
        policy = weight_tensors(state.model)
        others = [tensor for model in state.other_models for tensor in weight_tensors(model)]
        tensors = [*policy, *others, *state.optimizer_state_and_gradients()]
        on_device = (t.untyped_storage() for t in tensors if t.device.type == groups.device().type)
        storages = {storage.data_ptr(): storage for storage in on_device}
        for tensor in () if self._has_vllm else policy:  # the hf engine keeps it
            storages.pop(tensor.untyped_storage().data_ptr(), None)
        before = _checksums(tensors)
        held = sum(map(len, storages.values()))
        size = trainer.config.rollout.tensor_parallel
        with infer_guard(trainer, offload_model=True) as predictor:
            left, inside = sum(map(len, storages.values())) / held, _ranks_reached()
            predictor.predict(["The river was"], max_tokens=4)
            awake = self._device_bytes_outside_torch()
        yield left < 0.05, f"offload leaves {left:.1%} of the trainer's {held / 1e6:,.0f} MB in place"
        yield _checksums(tensors) == before, "weights and optimizer state come back bit for bit"
        after, world = _ranks_reached(), groups.world_size()
        yield (inside, after) == (size, world), f"collectives span {inside} ranks in the guard and {after} after it"
        if not (self._on_gpu and self._has_vllm):
            yield None, "vLLM's sleep, which needs vLLM and a GPU"
            return
        freed = awake - self._device_bytes_outside_torch()
        weights = sum(p.numel() * p.element_size() for p in model_of(predictor.engine.llm).parameters())  # type: ignore[attr-defined]
        yield freed > 0.9 * weights, f"vLLM's sleep frees {freed / 1e6:,.0f} MB; its weights are {weights / 1e6:,.0f}"

    def _device_bytes_outside_torch(self) -> int:
        """torch counts vLLM's pages as its own even while they are unmapped, so only a change in this figure tells."""
        if not self._on_gpu:
            return 0
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return total - free - torch.cuda.memory_reserved()

    def _many_switches(self, trainer: Trainer) -> tuple[bool, str]:
        sizes: list[int] = []
        deadline = time.monotonic() + _SWITCH_SECONDS
        while len(sizes) < _WARM_UP + _SWITCHES and (
            len(sizes) < 2 * _WARM_UP or all(self._world.all_gather(time.monotonic() < deadline))
        ):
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


def _ranks_reached() -> int:
    return int(dist.all_reduce(torch.ones(1, device=groups.device())))
