"""ModelRunner: runs a model over any number of trajectories, a micro-batch at a time, on every rank in lockstep."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from rlhf.distributed import groups
from rlhf.distributed.deepspeed_compat import full_numel, gathering_each_whole
from rlhf.distributed.mesh import Mesh
from rlhf.distributed.stop import StopRequest
from rlhf.learner.compiling import compile_pass_across_ranks
from rlhf.learner.layers import any_length_compiles_once, compilable_layers
from rlhf.learner.outputs import Outputs
from rlhf.learner.packing import Pack, split_into_micro_batches
from rlhf.learner.policy_model import PolicyModel
from rlhf.learner.trial import choose_pass_across_ranks
from rlhf.learner.zero import deepspeed_config, destroy_deepspeed, start_deepspeed
from rlhf.models.load import to_device
from rlhf.models.vision import made_up_prompt, processor_of, tower_parameters
from rlhf.types import MemoryPlan, Trajectory

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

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


class _MicroBatch(NamedTuple):
    pack: Pack
    rows: slice | None  # its place among the trajectories, or None for a filler


class ModelRunner:
    """Runs a model's forward pass. By itself it serves a frozen model, such as a reference or a teacher.

    All training ranks call each method together, each with its own trajectories, of which it may have none.
    """

    def __init__(
        self,
        policy_model: PolicyModel,
        role: str,
        settings: LearnerSettings,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> None:
        """`role` names the model in messages, and in the files of a checkpoint."""
        self.policy_model, self.role, self.settings = to_device(policy_model), role, settings
        self.zero_stage = settings.memory.zero_stage
        self.engine: DeepSpeedEngine = policy_model  # it stays the bare model unless that is trained or sharded
        model, is_sharded = policy_model.model, self.zero_stage == 3
        if optimizer or is_sharded:
            trained = sum(full_numel(parameter) for parameter in policy_model.parameters() if parameter.requires_grad)
            config, has_user_keys = settings.deepspeed_config(trained), bool(settings.user_deepspeed)
            # ZeRO-3's hooks cannot run inside a compiled layer.
            with gathering_each_whole(compilable_layers(model) if is_sharded and settings.compiles else ()):
                self.engine = start_deepspeed(policy_model, optimizer, config, has_user_keys)
        # Sharded or trained, a vision tower communicates, and so must run in every pass of every rank.
        self._image_filler = None
        trains_tower = any(parameter.requires_grad for parameter in tower_parameters(model).values())
        if (processor := processor_of(model)) and (is_sharded or trains_tower):
            self._image_filler = made_up_prompt(processor)
        max_length, ranks = settings.max_length, settings.mesh.world
        choose_pass_across_ranks(policy_model, role, max_length, ranks, self.engine)
        if settings.compiles:
            compile_pass_across_ranks(policy_model, role, max_length, settings.temperature, ranks)
            if is_sharded:  # the trial's backward pass stops early, and so leaves some weights gathered
                self.engine.empty_partition_cache()

    def __del__(self) -> None:
        is_ending = sys is None or sys.is_finalizing()  # at exit, Python may have emptied this module already
        if not is_ending and hasattr(getattr(self, "engine", None), "destroy"):
            destroy_deepspeed(self.engine)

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
        parts = []
        with any_length_compiles_once():
            for pack, rows in self._micro_batches_across_ranks(trajectories):
                result = self.engine(pack, temperature, **options)
                if rows is not None:
                    parts.append(result)
        return parts

    def _micro_batches_across_ranks(self, trajectories: Sequence[Trajectory]) -> Iterator[_MicroBatch]:
        """Yields the micro-batches. ZeRO needs as many passes on every rank, so a rank that has fewer gets fillers."""
        self.policy_model.eval()  # dropout would make the trainer disagree with the engine
        ranks, budget = self.settings.mesh.world, self.settings.memory.micro_batch_tokens
        micro_batches = split_into_micro_batches(trajectories, budget, self.policy_model.fast_paths.packed)
        passes = max(ranks.all_reduce_objects(len(micro_batches), max), 1)
        start = 0
        for index in range(passes):
            self.settings.stop.check_across_ranks(ranks)
            if index < len(micro_batches):
                rows = slice(start, start + len(micro_batches[index]))
                yield _MicroBatch(self._pack(micro_batches[index]), rows)
                start = rows.stop
            else:
                yield _MicroBatch(self._pack([_FILLER]), None)

    def _pack(self, trajectories: list[Trajectory]) -> Pack:
        if self._image_filler and not any(trajectory.images for trajectory in trajectories):
            trajectories = [*trajectories, self._image_filler]
        return self.policy_model.pack(trajectories, groups.device())
