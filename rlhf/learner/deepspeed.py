"""The one learner, on DeepSpeed: forward, backward and step."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from rlhf.config.schema import TrainConfig
from rlhf.console import warn
from rlhf.dist import groups
from rlhf.dist.deepspeed_compat import full_numel, gathered, gathering_each_whole
from rlhf.dist.ranks import ALONE, Ranks
from rlhf.dist.stop import StopRequest
from rlhf.dist.threads import all_threads
from rlhf.errors import UserError
from rlhf.learner.compiling import compile_pass_across_ranks
from rlhf.learner.interface import Loss, Outputs, Role, Target, Update
from rlhf.learner.layers import any_length_compiles_once, compilable_layers
from rlhf.learner.network import Network
from rlhf.learner.packing import Pack, split_into_micro_batches
from rlhf.learner.schedule import Schedule, updates_per_step
from rlhf.learner.trial import choose_pass_across_ranks
from rlhf.learner.zero import deepspeed_config, destroy_deepspeed, start_deepspeed
from rlhf.models.finite import first_not_finite
from rlhf.models.load import to_device
from rlhf.models.vision import made_up_prompt, processor_of, tower_parameters
from rlhf.types import Layout, PolicyWeights, Trajectory

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

MAX_SKIPS_IN_A_ROW = 3
_FILLER = Trajectory([0, 0], [0], [True], [0.0], "length")  # for a rank that has run out of micro-batches


@dataclass(frozen=True)
class LearnerSettings:
    """What the networks of a run have in common."""

    train: TrainConfig
    layout: Layout
    dtype: torch.dtype
    max_length: int
    temperature: float
    compiles: bool
    ranks: Ranks  # those that train together
    stop: StopRequest

    @property
    def sharded_over(self) -> Ranks:
        """The ranks that each hold a part of every weight."""
        return self.ranks if self.layout.zero_stage == 3 else ALONE

    def deepspeed_config(self, trained_parameters: int = 0) -> dict[str, Any]:
        return deepspeed_config(self.train, self.layout, self.dtype, trained_parameters)


class _MicroBatch(NamedTuple):
    pack: Pack
    rows: slice | None  # its place among the trajectories, or None for a filler
    is_last: bool


class PackedScorer:
    """Runs a network over trajectories, a token budget at a time."""

    def __init__(
        self, network: Network, role: str, settings: LearnerSettings, adam: torch.optim.AdamW | None = None
    ) -> None:
        self.network, self._settings = to_device(network), settings
        self.zero_stage = settings.layout.zero_stage
        self.engine: DeepSpeedEngine = network  # it stays the bare network unless that is trained or sharded
        is_sharded = self.zero_stage == 3
        if adam or is_sharded:
            trained = sum(full_numel(parameter) for parameter in network.parameters() if parameter.requires_grad)
            has_user_keys = bool(settings.train.deepspeed)
            # ZeRO-3's hooks cannot run inside a compiled layer.
            with gathering_each_whole(compilable_layers(network.model) if is_sharded and settings.compiles else ()):
                self.engine = start_deepspeed(network, adam, settings.deepspeed_config(trained), has_user_keys)
        # Sharded or trained, a vision tower communicates, and so must run in every pass of every rank.
        self._image_filler = None
        is_trained = any(parameter.requires_grad for parameter in tower_parameters(network.model).values())
        if (processor := processor_of(network.model)) and (is_sharded or is_trained):
            self._image_filler = made_up_prompt(processor)
        max_length, ranks = settings.max_length, settings.ranks
        choose_pass_across_ranks(network, role, max_length, ranks, self.engine)
        if settings.compiles:
            compile_pass_across_ranks(network, role, max_length, settings.temperature, ranks)
            if is_sharded:  # the trial's backward pass stops early, and so leaves some weights gathered
                self.engine.empty_partition_cache()

    def __del__(self) -> None:
        is_ending = sys is None or sys.is_finalizing()  # at exit, Python may have emptied this module already
        if not is_ending and hasattr(getattr(self, "engine", None), "destroy"):
            destroy_deepspeed(self.engine)

    @torch.no_grad()
    def score(self, trajectories: Sequence[Trajectory], temperature: float) -> list[Outputs]:
        parts = []
        with any_length_compiles_once():
            for pack, rows, _ in self._micro_batches_across_ranks(trajectories):
                outputs = self.engine(pack, temperature)
                if rows is not None:
                    parts.append(outputs)
        return Outputs.joined(parts).split(trajectories)  # only now, since a copy to the host waits for the device

    def _micro_batches_across_ranks(self, trajectories: Sequence[Trajectory]) -> Iterator[_MicroBatch]:
        """ZeRO needs as many passes on every rank, so a rank that has fewer runs fillers."""
        self.network.eval()  # dropout would make the trainer disagree with the engine
        settings = self._settings
        budget = settings.layout.micro_batch_tokens
        micro_batches = split_into_micro_batches(trajectories, budget, self.network.shares_prompts)
        passes = max(settings.ranks.all_reduce_objects(len(micro_batches), max), 1)
        start = 0
        for index in range(passes):
            settings.stop.check_across_ranks(settings.ranks)
            is_last = index == passes - 1
            if index < len(micro_batches):
                rows = slice(start, start + len(micro_batches[index]))
                yield _MicroBatch(self._pack(micro_batches[index]), rows, is_last)
                start = rows.stop
            else:
                yield _MicroBatch(self._pack([_FILLER]), None, is_last)

    def _pack(self, trajectories: list[Trajectory]) -> Pack:
        if self._image_filler and not any(each.images for each in trajectories):
            trajectories = [*trajectories, self._image_filler]
        return self.network.pack(trajectories, groups.device())


class DeepSpeedLearner(PackedScorer):
    """A `Learner`: a network with AdamW, under any ZeRO stage."""

    def __init__(
        self, network: Network, role: Role, settings: LearnerSettings, schedule: Schedule, value_schedule: Schedule
    ) -> None:
        """`value_schedule` is for the value head alone."""
        self.role = role
        self.skips_in_a_row = 0
        self.edits = 0  # how often the weights were changed other than by `step`
        self._schedules = [schedule]
        modules = [network.model]
        if network.value_head is not None:
            self._schedules.append(value_schedule)
            modules.append(network.value_head)
        parameter_groups = [
            {"params": [parameter for parameter in module.parameters() if parameter.requires_grad], "lr": each.peak_lr}
            for module, each in zip(modules, self._schedules, strict=True)
        ]
        train = settings.train
        self.adam = torch.optim.AdamW(parameter_groups, betas=train.betas, weight_decay=train.weight_decay, fused=True)
        network.recomputes = settings.layout.gradient_checkpointing
        super().__init__(network, role, settings, self.adam)
        if self.zero_stage == 0 and settings.ranks.size == 1:  # DeepSpeed would copy each gradient out and back
            self.engine.enable_backward_allreduce = False

    def trained_parameters(self) -> list[tuple[str, torch.nn.Parameter]]:
        return [(name, parameter) for name, parameter in self.network.named_parameters() if parameter.requires_grad]

    def forward_backward(self, trajectories: Sequence[Trajectory], loss: Loss) -> Outputs:
        """The host never waits for the device here."""
        parts = []
        with any_length_compiles_once():
            for pack, rows, is_last in self._micro_batches_across_ranks(trajectories):
                self.engine.set_gradient_accumulation_boundary(is_last)
                outputs = self.engine(pack, self._settings.temperature)
                # Every rank must reach the same parameters in its backward pass, whatever its loss uses.
                total = 0 * (outputs.logprobs.sum() + outputs.values.sum())
                if rows is not None:
                    total = total + loss(rows, outputs) * self._settings.ranks.size  # DeepSpeed averages over ranks
                    parts.append(Outputs(*(field.detach() for field in outputs)))
                # A non-finite loss can have a finite gradient. Make the gradient NaN, so every rank skips the update.
                self.engine.backward(total * torch.where(total.isfinite(), 1.0, torch.nan), scale_wrt_gas=False)
        return Outputs.joined(parts)

    def step(self, update: int) -> Update:
        return self._step(self.role, update, [schedule.lr(update) for schedule in self._schedules])

    def step_value_head(self, update: int) -> Update:
        """At a rate of 0, neither momentum nor weight decay moves the model."""
        return self._step("value_head", update, [0.0, self._schedules[1].lr(update)])

    def _step(self, target: Target, update: int, rates: Sequence[float]) -> Update:
        self._settings.stop.mid_update = True
        for group, rate in zip(self.engine.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate
        grad_norm = self._step_with_zero() if self.zero_stage else self._step_without_zero()
        self._count_skips(grad_norm, step=update // updates_per_step(self._settings.train) + 1)
        return Update(target, grad_norm, rates[0])

    def weights(self, version: int | None) -> PolicyWeights:
        return PolicyWeights(self.network.model, version, self.edits)

    def _step_with_zero(self) -> float:
        """ZeRO itself clips the gradient, and skips the update if the gradient is not finite."""
        with all_threads() if self._settings.layout.offload_optimizer else nullcontext():
            self.engine.step()
        return float(self.engine.get_global_grad_norm())

    def _step_without_zero(self) -> float:
        for _, parameter in self.trained_parameters():
            if parameter.grad is None:  # the parameter is unused, but a checkpoint needs Adam's moments for it
                parameter.grad = torch.zeros_like(parameter)
        limit = self._settings.train.max_grad_norm or math.inf
        grad_norm = float(torch.nn.utils.clip_grad_norm_(self.network.parameters(), limit))
        if math.isfinite(grad_norm):
            self.engine.step()
        else:
            self.engine.zero_grad()
        return grad_norm

    def _count_skips(self, grad_norm: float, step: int) -> None:
        self.skips_in_a_row = 0 if math.isfinite(grad_norm) else self.skips_in_a_row + 1
        if self.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise UserError(
                f"The {self.role}'s loss or gradient was not finite in {MAX_SKIPS_IN_A_ROW} updates in a row, up to "
                f"step {step}. None was applied. Check the size of the rewards, and try a lower learning rate."
            )
        if self.skips_in_a_row:
            warn(f"step {step}: the {self.role}'s loss or gradient is not finite, so this update was skipped.")

    def check_finite(self, step: int) -> None:
        if name := self._settings.ranks.all_reduce_first(first_not_finite(self.trained_parameters())):
            raise UserError(
                f"The update of step {step} left the {self.role}'s weights not finite (in {name}), so they were not "
                "saved. Lower train.lr or critic.lr."
            )


@dataclass(frozen=True)
class AdapterOff:
    """The reference model of a LoRA run: the policy with its adapter switched off, so no second model is held."""

    policy: DeepSpeedLearner

    def score(self, trajectories: Sequence[Trajectory], temperature: float) -> list[Outputs]:
        with self.policy.network.model.disable_adapter():  # like any reference, it chooses its own experts
            return self.policy.score([replace(each, experts=None) for each in trajectories], temperature)


class AdapterAsLoaded:
    """The reference model of a run that goes on with a trained adapter. Only that adapter's first values are held."""

    def __init__(self, policy: DeepSpeedLearner) -> None:
        self._policy, self._parameters = policy, [parameter for _, parameter in policy.trained_parameters()]
        with gathered(self._parameters):
            self._other_values = [parameter.detach().clone() for parameter in self._parameters]

    def score(self, trajectories: Sequence[Trajectory], temperature: float) -> list[Outputs]:
        self._swap()
        try:
            return self._policy.score([replace(each, experts=None) for each in trajectories], temperature)
        finally:
            self._swap()

    def _swap(self) -> None:
        with gathered(self._parameters, write=True):
            for number, parameter in enumerate(self._parameters):
                current = parameter.detach().clone()
                parameter.data.copy_(self._other_values[number])
                self._other_values[number] = current
