"""ModelRunner: runs a model over any number of trajectories, a micro-batch at a time, on every rank in lockstep."""

import gc
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from rlhf.distributed import groups
from rlhf.distributed.deepspeed_compat import abandon_pass, full_numel, gather_once_in_backward, gathering_each_whole
from rlhf.distributed.mesh import Mesh
from rlhf.distributed.stop import StopRequest
from rlhf.errors import UserError
from rlhf.learner.compiling import compile_pass_across_ranks
from rlhf.learner.expert_parallel import split_experts
from rlhf.learner.layers import any_length_compiles_once, compilable_layers
from rlhf.learner.out_of_memory import PassOutOfMemory, failing_together
from rlhf.learner.outputs import Outputs
from rlhf.learner.packing import Pack, largest_micro_batch, split_into_micro_batches
from rlhf.learner.policy_model import PolicyModel
from rlhf.learner.sequence_parallel import own_part
from rlhf.learner.trial import check_split_pass_across_ranks, choose_pass_across_ranks, windows_of
from rlhf.learner.zero import deepspeed_config, destroy_deepspeed, start_deepspeed
from rlhf.models.layers import decoder_layers, layers_in
from rlhf.models.load import to_device
from rlhf.models.vision import made_up_prompt, processor_of, tower_parameters
from rlhf.types import MemoryPlan, Trajectory
from rlhf.utils.console import warn

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

T = TypeVar("T")
Pass = Callable[[Pack, slice | None], T]  # of a micro-batch, and its place among this rank's trajectories, if any
_FILLER = Trajectory([0, 0], [0], [True], [0.0], "length")  # for a rank that has run out of micro-batches


@dataclass(frozen=True)
class LearnerSettings:
    """The settings that all the models of a run share."""

    mesh: Mesh
    memory: MemoryPlan
    dtype: torch.dtype
    max_length: int  # of a prompt with its response
    temperature: float
    compiles: bool
    optimizer: str  # a name in `OPTIMIZERS`
    seed: int = 0
    user_deepspeed: dict[str, Any] = field(default_factory=dict)  # train.deepspeed, once it has been checked
    stop: StopRequest = field(default_factory=StopRequest)

    def deepspeed_config(self, trained_parameters: int = 0) -> dict[str, Any]:
        return deepspeed_config(self.memory, self.dtype, trained_parameters, self.user_deepspeed)


class ModelRunner:
    """Runs a model's forward pass. By itself it serves a frozen model, such as a reference or a teacher.

    All training ranks call each method together, each with its own trajectories, of which it may have none.
    """

    may_offload_activations = True  # as a last resort, when memory runs out

    def __init__(
        self,
        policy_model: PolicyModel,
        role: str,
        settings: LearnerSettings,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> None:
        """`role` names the model in messages, and in the files of a checkpoint."""
        split_experts(policy_model.model, settings.mesh.experts)
        self.policy_model, self.role, self.settings = to_device(policy_model), role, settings
        self.use_memory_plan(settings.memory)
        self.zero_stage = settings.memory.zero_stage
        self.engine: DeepSpeedEngine = policy_model  # it stays the bare model unless that is trained or sharded
        model, is_sharded = policy_model.model, self.zero_stage == 3
        if optimizer or is_sharded:
            trained = sum(full_numel(parameter) for parameter in policy_model.parameters() if parameter.requires_grad)
            config, has_user_keys = settings.deepspeed_config(trained), bool(settings.user_deepspeed)
            # ZeRO-3's hooks cannot run inside a compiled layer, nor for each chunk, whose count differs by rank.
            whole = []
            if is_sharded and settings.memory.offload_activations:
                whole = decoder_layers(model)
            elif is_sharded and settings.compiles:
                whole = compilable_layers(model)
            with gathering_each_whole(whole):
                self.engine = start_deepspeed(policy_model, optimizer, config, has_user_keys)
            for module in filter(None, (policy_model, policy_model.head)):
                gather_once_in_backward(module)
        # Sharded or trained, a vision tower communicates, and so must run in every pass of every rank.
        self._image_filler = None
        trains_tower = any(parameter.requires_grad for parameter in tower_parameters(model).values())
        if (processor := processor_of(model)) and (is_sharded or trains_tower):
            self._image_filler = made_up_prompt(processor)
        max_length, ranks = settings.max_length, settings.mesh.world
        choose_pass_across_ranks(policy_model, role, max_length, ranks, self.engine)
        if settings.mesh.sequence.size > 1:
            check_split_pass_across_ranks(policy_model, role, max_length, settings.mesh, self.engine)
        if settings.compiles:
            compile_pass_across_ranks(policy_model, role, max_length, settings.temperature, ranks)
            if is_sharded:  # the trial's backward pass stops early, and so leaves some weights gathered
                self.engine.empty_partition_cache()

    def __del__(self) -> None:
        is_ending = sys is None or sys.is_finalizing()  # at exit, Python may have emptied this module already
        if not is_ending and hasattr(getattr(self, "engine", None), "destroy"):
            destroy_deepspeed(self.engine)

    def check_length(self, length: int) -> None:
        """Refuses samples that reach an attention window which the run's own did not, since no trial covered it."""
        for window in windows_of(self.policy_model.model.config):
            if self.settings.max_length <= window < length:
                raise UserError(
                    f"A sample may have {length} tokens, which is past the {self.role}'s attention window of {window}, "
                    "and the run was not built for that. Give these rows to Trainer as eval_data."
                )

    def forward(self, trajectories: Sequence[Trajectory], temperature: float | None = None) -> list[Outputs]:
        """Returns the outputs for each trajectory, with no gradient and in host memory."""
        parts = self._forward_passes(trajectories, temperature or self.settings.temperature)
        return Outputs.joined(parts).split(trajectories)  # only now, since a copy to the host waits for the device

    def hidden_states(self, trajectories: Sequence[Trajectory]) -> list[Tensor]:
        """Returns what the head would be given for each trajectory, as (actions, width) in host memory."""
        parts = self._forward_passes(trajectories, 1.0, without_head=True)
        lengths = [trajectory.action_count for trajectory in trajectories]
        return list(torch.cat(parts).cpu().split(lengths)) if parts else []

    @torch.no_grad()
    def _forward_passes(self, trajectories: Sequence[Trajectory], temperature: float, **options: bool) -> list[Any]:
        return self._passes_across_ranks(trajectories, lambda pack, _: self.engine(pack, temperature, **options))

    def _passes_across_ranks(self, trajectories: Sequence[Trajectory], run: Pass[T]) -> list[T]:
        """Calls `run` on each micro-batch. If any rank runs out of memory, all start again with a smaller plan."""
        by_rank = self.settings.mesh.sequence.all_gather(trajectories)
        pooled = [trajectory for of_rank in by_rank for trajectory in of_rank]
        owners = [rank for rank, of_rank in enumerate(by_rank) for _ in of_rank]
        while True:
            with suppress(PassOutOfMemory), any_length_compiles_once():  # leaving it frees the failed pass's tensors
                return self._try_passes_across_ranks(pooled, owners, run)
            self._recover_across_ranks(pooled)

    def _try_passes_across_ranks(self, trajectories: Sequence[Trajectory], owners: list[int], run: Pass[T]) -> list[T]:
        """`trajectories` are those of the ranks that split each pack, and `owners` has the rank of each.

        ZeRO needs as many passes on every rank, so a rank that has fewer micro-batches runs fillers.
        """
        self.policy_model.eval()  # dropout would make the trainer disagree with the engine
        ranks, sequence = self.settings.mesh.world, self.settings.mesh.sequence
        budget = self.settings.memory.micro_batch_tokens * sequence.size
        micro_batches = split_into_micro_batches(trajectories, budget, self.policy_model.fast_paths.packed)
        results, start, own_start = [], 0, 0
        for index in range(max(ranks.all_reduce_max(len(micro_batches)), 1)):
            self.settings.stop.check_across_ranks(ranks)
            with failing_together(ranks):
                if index >= len(micro_batches):
                    run(self._pack([_FILLER], [0]), None)
                    continue
                of_batch = owners[start : start + len(micro_batches[index])]
                rows = slice(own_start, own_start + of_batch.count(sequence.rank))
                has_rows = rows.stop > rows.start
                result = run(self._pack(micro_batches[index], of_batch), rows if has_rows else None)
                results += [result] if has_rows else []
                start, own_start = start + len(of_batch), rows.stop
        return results

    def _recover_across_ranks(self, trajectories: Sequence[Trajectory]) -> None:
        """Clears away a pass that ran out of memory, and takes the next smaller plan for good."""
        if self.zero_stage == 3:
            abandon_pass(self.engine)
        gc.collect()
        torch.cuda.empty_cache()

        memory, ranks = self.settings.memory, self.settings.mesh.world
        parts = self.settings.mesh.sequence.size

        def largest(budget: int) -> int:  # in tokens on one rank
            tokens = largest_micro_batch(trajectories, budget * parts, self.policy_model.fast_paths.packed)
            return ranks.all_reduce_max(math.ceil(tokens / parts))

        tried = min(largest(memory.micro_batch_tokens), memory.micro_batch_tokens)
        least = largest(1)  # the longest sample, which cannot be split
        can_recompute = torch.is_grad_enabled() and bool(layers_in(self.policy_model.model))
        can_offload = self.may_offload_activations and self.zero_stage < 3  # see __init__ for ZeRO-3
        change: dict[str, Any]
        if least < tried:
            change = {"micro_batch_tokens": max(tried // 2, least)}
        elif can_recompute and not memory.gradient_checkpointing:
            change = {"gradient_checkpointing": True}
        elif can_recompute and can_offload and not memory.offload_activations:
            change = {"offload_activations": True}
        else:
            raise UserError(
                f"The {self.role} ran out of memory on a single sample, of up to {least * parts} tokens. "
                "Lower rollout.max_tokens or data.max_tokens, or make room with model.lora.rank and model.quantize=nf4."
            )
        ((key, value),) = change.items()
        warn(f"the {self.role}'s pass ran out of memory. From now on it runs with train.{key}={str(value).lower()}.")
        self.use_memory_plan(replace(memory, **change))

    def use_memory_plan(self, memory: MemoryPlan) -> None:
        self.settings = replace(self.settings, memory=memory)
        self.policy_model.gradient_checkpointing = memory.gradient_checkpointing
        self.policy_model.offload_activations = memory.offload_activations
        if self.policy_model.head is not None:
            self.policy_model.head.saves_memory = memory.offload_activations

    def _pack(self, trajectories: list[Trajectory], owners: list[int]) -> Pack:
        if self._image_filler and not any(trajectory.images for trajectory in trajectories):
            trajectories = [*trajectories, self._image_filler]
        pack, sequence = self.policy_model.pack(trajectories, groups.device()), self.settings.mesh.sequence
        return own_part(pack, owners, sequence) if sequence.size > 1 else pack
