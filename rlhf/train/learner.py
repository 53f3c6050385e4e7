"""A network on DeepSpeed: forward, backward and step."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rlhf.config.schema import TrainConfig
from rlhf.dist import groups
from rlhf.train.network import Network, Outputs
from rlhf.train.packing import Pack, cut
from rlhf.types import Sample, Trajectory

_AUTO_TOKENS = {"cpu": 2048, "cuda": 4096}


class Scorer:
    """Runs a network over samples, a token budget at a time."""

    def __init__(self, network: Network, config: TrainConfig) -> None:
        self.network = network
        self._forward: Callable[[Pack, float], Outputs] = network
        self._lockstep = False
        budget = config.micro_batch_tokens
        self._budget = _AUTO_TOKENS[groups.device().type] if budget == "auto" else budget

    @torch.no_grad()
    def score(self, samples: Sequence[Sample], temperature: float) -> list[Outputs]:
        """For each sample, on the host."""
        scored = []
        for pack, is_filler, _ in self._packs(samples):
            outputs = self._forward(pack, temperature)
            if not is_filler:
                scored += [Outputs(*parts) for parts in zip(*map(pack.split, outputs), strict=True)]
        return scored

    def _packs(self, samples: Sequence[Sample]) -> Iterator[tuple[Pack, bool, bool]]:
        """Each pack, whether it is a filler, and whether it is the last. ZeRO needs as many on every rank."""
        self.network.eval()  # dropout would make the trainer disagree with the engine
        batches = cut(samples, self._budget, self.network.shares_prompts)
        count = max(*groups.all_gather(len(batches)), 1) if self._lockstep else len(batches)
        filler = [Sample(Trajectory([0, 0], [0], [True], [0.0], "length"), index=-1)]
        for index in range(count):
            batch = batches[index] if index < len(batches) else filler
            yield self.network.pack(batch, groups.device()), batch is filler, index == count - 1


class Learner(Scorer):
    """`value_lr` is for the value head alone."""

    def __init__(self, network: Network, config: TrainConfig, dtype: torch.dtype, lr: float, value_lr: float) -> None:
        super().__init__(network, config)
        parts = [(network.model, lr), *([(network.value_head, value_lr)] if network.value_head is not None else [])]
        optimizer = torch.optim.AdamW(
            [{"params": [p for p in part.parameters() if p.requires_grad], "lr": rate} for part, rate in parts],
            betas=config.betas,
            weight_decay=config.weight_decay,
            fused=True,
        )
        self._peak_lrs = [rate for _, rate in parts]
        self._max_grad_norm = config.max_grad_norm
        self.stage = config.zero_stage
        if self.stage == "auto":  # stage 0 would add up bfloat16 gradients in bfloat16
            self.stage = 0 if groups.world_size() == 1 and dtype == torch.float32 else 2
        self.engine = _start_deepspeed(network, optimizer, self._deepspeed_config(dtype))
        self._forward, self._lockstep = self.engine, True

    def _deepspeed_config(self, dtype: torch.dtype) -> dict[str, Any]:
        trained = sum(p.numel() for p in self.network.parameters() if p.requires_grad)
        # The default buckets take 2 GB whatever the model.
        bucket = min(1 << trained.bit_length(), 50_000_000)
        config = {
            "train_micro_batch_size_per_gpu": 1,  # required, and unused: we mark the boundaries ourselves
            "gradient_clipping": self._max_grad_norm if self.stage else 0.0,
            "bf16": {"enabled": dtype == torch.bfloat16},
            "zero_optimization": {"stage": self.stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket},
        }
        if dtype == torch.bfloat16 and self.stage in (2, 3):
            config["data_types"] = {"grad_accum_dtype": "fp32"}
        return config

    def accumulate(
        self, samples: Sequence[Sample], temperature: float, loss_of: Callable[[Pack, Outputs], Tensor]
    ) -> None:
        """Add up the gradient of `loss_of` over all packs on all ranks."""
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
        for group, peak, factor in zip(self.engine.optimizer.param_groups, self._peak_lrs, lr_factors, strict=False):
            group["lr"] = peak * factor
        if self.stage:
            self.engine.step()  # ZeRO clips, and skips a non-finite gradient, by itself
            return float(self.engine.get_global_grad_norm())
        norm = float(torch.nn.utils.clip_grad_norm_(self.network.parameters(), self._max_grad_norm or math.inf))
        if math.isfinite(norm):
            self.engine.step()
        else:
            self.engine.zero_grad()
        return norm


def _start_deepspeed(network: Network, optimizer: torch.optim.Optimizer, config: dict[str, Any]) -> Any:
    import deepspeed

    # On CPU it would spend 40 s and a C++ compiler on an all-reduce that only its own launcher turns on.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if config["zero_optimization"]["stage"] == 3:  # it goes on reading this as it runs
        os.environ.setdefault("LOCAL_RANK", str(groups.device().index or 0))
    with groups.launcher_environment():
        return deepspeed.initialize(model=network, optimizer=optimizer, config=config)[0]
