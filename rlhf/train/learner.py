"""A network on DeepSpeed: forward, backward and step."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlhf.config.schema import TrainConfig
from rlhf.dist import groups
from rlhf.dist.shards import full_numel
from rlhf.dist.stop import Stop
from rlhf.dist.threads import all_threads
from rlhf.models.load import to_device
from rlhf.train.compiling import compile_pass
from rlhf.train.layers import any_length_compiles_once
from rlhf.train.network import Network, Outputs
from rlhf.train.packing import Pack, cut
from rlhf.train.zero import deepspeed_config, start_deepspeed
from rlhf.types import Layout, Sample, Trajectory


@dataclass(frozen=True)
class Setting:
    """What the networks of a run have in common."""

    train: TrainConfig
    layout: Layout
    dtype: torch.dtype
    max_length: int
    stop: Stop
    compiles: bool = False
    temperature: float = 1.0

    def deepspeed(self, trained: int = 0) -> dict[str, Any]:
        return deepspeed_config(self.train, self.layout, self.dtype, trained)


class Scorer:
    """Runs a network over samples, a token budget at a time."""

    def __init__(self, network: Network, role: str, setting: Setting, adam: torch.optim.AdamW | None = None) -> None:
        self.network, self._setting = to_device(network), setting
        self.stage = setting.layout.zero_stage
        self.engine: Any = network
        if adam or self.stage == 3:
            trained = sum(full_numel(p) for p in network.parameters() if p.requires_grad)
            self.engine = start_deepspeed(network, adam, setting.deepspeed(trained), bool(setting.train.deepspeed))
        network.choose_layout(role, setting.max_length, self.engine)
        if setting.compiles:
            compile_pass(network, role, setting.max_length, setting.temperature, is_sharded=self.stage == 3)

    def __del__(self) -> None:
        """DeepSpeed's hooks and globals would keep the weights and the optimizer for the life of the process."""
        if not sys.is_finalizing() and hasattr(getattr(self, "engine", None), "destroy"):
            self.engine.destroy()

    @torch.no_grad()
    def score(self, samples: Sequence[Sample], temperature: float) -> list[Outputs]:
        """For each sample, on the host."""
        passes = []
        with self._compiling():
            for pack, is_filler, _ in self._packs(samples):
                outputs = self.engine(pack, temperature)
                if not is_filler:
                    passes.append((pack, outputs))
        scored = []
        for pack, outputs in passes:  # only now, since a copy to the host waits for the device
            by_field = [pack.split(field.cpu()) for field in outputs]
            scored += [Outputs(*fields) for fields in zip(*by_field, strict=True)]
        return scored

    def _compiling(self) -> AbstractContextManager[None]:
        return any_length_compiles_once() if self.network.compiles_head else nullcontext()

    def _packs(self, samples: Sequence[Sample]) -> Iterator[tuple[Pack, bool, bool]]:
        """Each pack, whether it is a filler, and whether it is the last. ZeRO needs as many on every rank."""
        self.network.eval()  # dropout would make the trainer disagree with the engine
        batches = cut(samples, self._setting.layout.micro_batch_tokens, self.network.shares_prompts)
        count = max(groups.combine(len(batches), max), 1)
        filler = [Sample(Trajectory([0, 0], [0], [True], [0.0], "length"), index=-1)]
        for index in range(count):
            self._setting.stop.check()
            batch = batches[index] if index < len(batches) else filler
            yield self.network.pack(batch, groups.device()), batch is filler, index == count - 1


class Learner(Scorer):
    """`value_lr` is for the value head alone."""

    def __init__(self, network: Network, role: str, setting: Setting, lr: float, value_lr: float) -> None:
        parts = [(network.model, lr), *([(network.value_head, value_lr)] if network.value_head is not None else [])]
        self.adam = torch.optim.AdamW(
            [{"params": [p for p in part.parameters() if p.requires_grad], "lr": rate} for part, rate in parts],
            betas=setting.train.betas,
            weight_decay=setting.train.weight_decay,
            fused=True,
        )
        self._peak_lrs = [rate for _, rate in parts]
        network.recomputes = setting.layout.gradient_checkpointing
        super().__init__(network, role, setting, self.adam)
        if self.stage == 0 and groups.world_size() == 1:  # DeepSpeed would copy every gradient out and back for nothing
            self.engine.enable_backward_allreduce = False

    def accumulate(
        self, samples: Sequence[Sample], temperature: float, loss_of: Callable[[Pack, Outputs], Tensor]
    ) -> None:
        """Add up the gradient of `loss_of` over all packs on all ranks. The host never waits for the device here."""
        with self._compiling():
            for pack, is_filler, is_last in self._packs(samples):
                self.engine.set_gradient_accumulation_boundary(is_last)
                outputs = self.engine(pack, temperature)
                # Every rank must reach the same parameters in its backward pass, whatever its loss uses.
                loss = 0 * (outputs.logprobs.sum() + outputs.values.sum())
                if not is_filler:
                    loss = loss + loss_of(pack, outputs) * groups.world_size()  # DeepSpeed averages over ranks
                # A non-finite loss can have a finite gradient. Spoil it, so that every rank skips the update.
                self.engine.backward(loss * torch.where(loss.isfinite(), 1.0, torch.nan), scale_wrt_gas=False)

    def step(self, lr_factors: Sequence[float]) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing was updated."""
        self._setting.stop.mid_update = True
        for group, peak, factor in zip(self.engine.optimizer.param_groups, self._peak_lrs, lr_factors, strict=False):
            group["lr"] = peak * factor
        if self.stage:
            with all_threads() if self._setting.layout.offload_optimizer else nullcontext():
                self.engine.step()  # ZeRO clips, and skips a non-finite gradient, by itself
            return float(self.engine.get_global_grad_norm())
        for parameter in self.network.parameters():
            if parameter.requires_grad and parameter.grad is None:  # unused, and a checkpoint needs its moments
                parameter.grad = torch.zeros_like(parameter)
        limit = self._setting.train.max_grad_norm or math.inf
        norm = float(torch.nn.utils.clip_grad_norm_(self.network.parameters(), limit))
        if math.isfinite(norm):
            self.engine.step()
        else:
            self.engine.zero_grad()
        return norm
