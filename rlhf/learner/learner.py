"""Learner: a model with its optimizer, under any ZeRO stage."""

import math
import os
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from rlhf.config.load import validate
from rlhf.config.schema import TrainConfig
from rlhf.distributed import groups
from rlhf.distributed.deepspeed_compat import (
    all_reduce_gradients,
    discard_gradient,
    expert_ranks,
    full_numel,
    full_shape,
    set_max_grad_norm,
)
from rlhf.distributed.mesh import Mesh
from rlhf.distributed.stop import raise_on_all_ranks
from rlhf.distributed.threads import all_threads
from rlhf.errors import UserError
from rlhf.learner import state
from rlhf.learner.expert_parallel import split_experts
from rlhf.learner.optimizers import OPTIMIZERS, OptimizerSettings, ParameterGroups, check_optimizer
from rlhf.learner.outputs import Loss, Outputs
from rlhf.learner.packing import Pack
from rlhf.learner.policy_model import PolicyModel
from rlhf.learner.runner import LearnerSettings, ModelRunner
from rlhf.models.export import export_across_ranks, write_on_all_ranks
from rlhf.models.layers import base_model, decoder_layers
from rlhf.models.load import context_length, length_limit
from rlhf.models.quantize import prepare_quantized, quantized_layers
from rlhf.types import MemoryPlan, Model, PolicyWeights, Tokenizer, Trajectory


class Learner(ModelRunner):
    """Trains a model on trajectories, with a loss that the caller gives. It knows nothing of rewards or algorithms.

        learner = Learner.from_model(model, tokenizer)
        learner.forward_backward(trajectories, lambda rows, outputs: -outputs.logprobs.sum() / token_count)
        learner.optim_step(OptimizerSettings(lr=1e-5))

    Its public methods are `forward`, `forward_backward`, `optim_step`, `weights`, `save` and `load`. Under torchrun,
    all ranks call each together, each with its own trajectories. `infer_guard(learner)` generates from its weights.
    """

    def __init__(self, policy_model: PolicyModel, tokenizer: Tokenizer, role: str, settings: LearnerSettings) -> None:
        self.model, self.tokenizer = policy_model.model, tokenizer
        self.updates = 0  # the optimizer's steps, without those that were skipped
        self.edits = 0  # how often the weights were changed other than by `optim_step`
        self._has_gradient = False
        kind = OPTIMIZERS[settings.optimizer]
        split_experts(policy_model.model, settings.mesh.experts)  # first, since it replaces their parameters
        trained = sum(full_numel(parameter) for parameter in policy_model.parameters() if parameter.requires_grad)
        check_optimizer(settings.optimizer, settings.memory.zero_stage, trained, settings.mesh.data.size)
        self.torch_optimizer = kind.build(_parameter_groups(policy_model, bool(kind.matrix_state_names)))
        super().__init__(policy_model, role, settings, self.torch_optimizer)
        self.optimizer = self.engine.optimizer  # DeepSpeed's wrapper, which holds the float32 master weights
        if self.zero_stage == 0:  # `_step_without_zero` reduces the gradient, since it must then clip it
            self.engine.enable_backward_allreduce = False
            self.torch_optimizer.state.clear()  # in bfloat16 DeepSpeed has made an empty step, which Adam would count
        if settings.dtype == torch.bfloat16:
            state.spread_masters(self, settings.seed)

    @classmethod
    def from_model(
        cls,
        model: Model,
        tokenizer: Tokenizer,
        *,
        temperature: float = 1.0,
        optimizer: str = "adamw",
        zero_stage: int | None = None,
        micro_batch_tokens: int = 4096,
        gradient_checkpointing: bool = False,
        offload_activations: bool = False,
        offload_optimizer: bool = False,
        compile: bool = False,
    ) -> Self:
        """Makes a learner that trains a transformers or PEFT model in place, in the model's own dtype.

        Log-probabilities are taken at `temperature`. The other options are as the `train` keys of the same names.
        """
        dtype, ranks = base_model(model).dtype, groups.initialize()
        if dtype not in (torch.float32, torch.bfloat16):
            raise UserError(f"The model is in {dtype}. Load it in bfloat16 or float32 to train it.")
        if not temperature > 0:
            raise UserError(f"A learner's temperature must be above 0, and is {temperature}.")
        if zero_stage is None:  # stage 0 would add up bfloat16 gradients in bfloat16, and cannot offload
            needs_no_zero = optimizer == "muon" or (ranks.size == 1 and dtype == torch.float32)
            zero_stage = 0 if needs_no_zero and not offload_optimizer else 2
        if offload_optimizer and zero_stage == 0:
            raise UserError("offload_optimizer needs a zero_stage of 1 or above.")
        if zero_stage == 3 and quantized_layers(model):
            raise UserError("ZeRO-3 cannot shard a model in 4 bits. Use a zero_stage of 2 or below.")
        prepare_quantized(model, dtype)
        keys = {"optimizer": optimizer, "zero_stage": zero_stage, "micro_batch_tokens": micro_batch_tokens}
        validate(TrainConfig, keys)
        recomputes = gradient_checkpointing or offload_activations
        memory = MemoryPlan(
            zero_stage, micro_batch_tokens, recomputes, offload_optimizer, offload_activations=offload_activations
        )
        settings = LearnerSettings(
            mesh=Mesh.of(ranks, memory),
            memory=memory,
            dtype=dtype,
            max_length=length_limit(None, context_length(base_model(model).config)),
            temperature=temperature,
            compiles=compile,
            optimizer=optimizer,
        )
        return cls(PolicyModel(model), tokenizer, "policy", settings)

    def forward_backward(self, trajectories: Sequence[Trajectory], loss: Loss) -> Outputs:
        """Adds the gradient of `loss` to that of earlier calls. Returns the outputs, detached and on the device.

        `loss(rows, outputs)` is called for each micro-batch, with the outputs for `trajectories[rows]`. What it returns
        is summed over the micro-batches and the ranks, so a mean must divide by a count over all ranks.

        If memory runs out, the call starts again from the first row, with smaller micro-batches.
        """

        def forward_and_backward(pack: Pack, rows: slice | None) -> Outputs:
            outputs = self.engine(pack, self.settings.temperature)
            # Every rank must reach the same parameters in its backward pass, whatever its loss uses.
            total = 0 * (outputs.logprobs.sum() + outputs.values.sum())
            if rows is not None:
                total = total + _scalar(loss(rows, outputs)) * self.settings.mesh.data.size  # DeepSpeed averages
            # A non-finite loss can have a finite gradient. Make the gradient NaN, so every rank skips the update.
            self.engine.backward(total * torch.where(total.isfinite(), 1.0, torch.nan), scale_wrt_gas=False)
            return Outputs(*(field.detach() for field in outputs))

        parts = self._passes_across_ranks(trajectories, forward_and_backward)
        self._has_gradient = True
        return Outputs.joined(parts)

    def optim_step(self, settings: OptimizerSettings) -> float:
        """Applies the gradient and clears it. Returns its unclipped norm. If that is not finite, it is skipped."""
        if not self._has_gradient:
            raise UserError("optim_step has no gradient to apply. Call forward_backward first, on every rank.")
        self._has_gradient = False
        for group in self.optimizer.param_groups:
            has_own_lr = group.get("is_value_head") and settings.value_head_lr is not None
            lr = settings.value_head_lr if has_own_lr else settings.lr
            group.update(lr=lr, betas=settings.betas, eps=settings.eps, weight_decay=settings.weight_decay)
        step = self._step_with_zero if self.zero_stage else self._step_without_zero
        grad_norm = step(settings.max_grad_norm)
        if math.isfinite(grad_norm):
            self.updates += 1
        return grad_norm

    def weights(self, version: int | None = None) -> PolicyWeights:
        """Returns the live model, for an engine to load. An engine that holds this `version` need not load it again."""
        return PolicyWeights(self.model, version, self.edits)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a new folder that `from_pretrained` opens, with the optimizer's state under `resume/`."""
        path, ranks = Path(folder).expanduser(), self.settings.mesh.world
        with raise_on_all_ranks(ranks):
            if path.exists():
                raise UserError(f"'{path}' exists already. Save to a new folder, so that nothing is overwritten.")
            path.parent.mkdir(parents=True, exist_ok=True)
        export = partial(export_across_ranks, self.model, self.tokenizer)
        write_on_all_ranks(ranks, path, export, lambda unfinished: state.save_state(self, unfinished / "resume"))

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Restores the weights and the optimizer's state that `save` wrote, under any number of ranks or ZeRO stage."""
        with raise_on_all_ranks(self.settings.mesh.world):
            saved = Path(folder).expanduser() / "resume"
            state.load_state(self, saved, state.saved_updates(saved, self.role))
        self.edits += 1

    def trained_parameters(self) -> list[tuple[str, nn.Parameter]]:
        named = self.policy_model.named_parameters()
        return [(name, parameter) for name, parameter in named if parameter.requires_grad]

    def _recover_across_ranks(self, trajectories: Sequence[Trajectory]) -> None:
        """Also drops the gradient, of which a backward pass that failed may have added any part."""
        loses_earlier_calls = self._has_gradient and torch.is_grad_enabled()
        if torch.is_grad_enabled():
            discard_gradient(self.engine)
            self._has_gradient = False
        super()._recover_across_ranks(trajectories)
        if loses_earlier_calls:
            raise torch.OutOfMemoryError(
                "forward_backward ran out of memory, and the gradient of the calls since the last optim_step is lost. "
                "Make them all again: the learner now needs less."
            )

    def _step_with_zero(self, max_grad_norm: float) -> float:
        """Steps ZeRO, which itself clips the gradient, and skips the update if the gradient is not finite."""
        set_max_grad_norm(self.engine, max_grad_norm)
        with all_threads() if self.settings.memory.offload_optimizer else nullcontext():
            self.engine.step()
        return float(self.engine.get_global_grad_norm())

    def _step_without_zero(self, max_grad_norm: float) -> float:
        for _, parameter in self.trained_parameters():
            if parameter.grad is None:  # the parameter is unused, but a checkpoint needs the optimizer's state for it
                parameter.grad = torch.zeros_like(parameter)
        if self.settings.mesh.data.size > 1:
            all_reduce_gradients(self.engine)
        grad_norm = float(nn.utils.clip_grad_norm_(self.policy_model.parameters(), max_grad_norm or math.inf))
        if math.isfinite(grad_norm):
            self.engine.step()
        else:
            self.engine.zero_grad()
        return grad_norm


def _parameter_groups(policy_model: PolicyModel, matrices_apart: bool) -> ParameterGroups:
    """The model's trained parameters, perhaps with the hidden layers' matrices apart, and then any value head's."""
    model = policy_model.model
    in_layers = {id(parameter) for layer in decoder_layers(model) for parameter in layer.parameters()}
    rest, matrices, experts = list[nn.Parameter](), list[nn.Parameter](), list[nn.Parameter]()
    for parameter in _in_vllms_order(model):
        is_apart = matrices_apart and id(parameter) in in_layers and len(full_shape(parameter)) == 2
        if expert_ranks(parameter).size > 1:  # ZeRO shards these over other ranks than the rest
            experts.append(parameter)
        else:
            (matrices if is_apart else rest).append(parameter)
    groups: ParameterGroups = [{"params": rest}, {"params": matrices, "are_matrices": True}, {"params": experts}]
    if policy_model.value_head is not None:
        groups.append({"params": _in_vllms_order(policy_model.value_head), "is_value_head": True})
    return [group | {"lr": 0.0} for group in groups if group["params"]]


def _in_vllms_order(module: nn.Module) -> list[nn.Parameter]:
    """The trained matrices, then the vectors, so that ZeRO's buffer has q, k and v in a row, as vLLM fuses them."""
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return sorted(trained, key=lambda parameter: len(full_shape(parameter)) == 1)


def _scalar(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise UserError(f"The loss must be a tensor of one number, such as a sum over the actions, not {loss!r:.60}.")
    return loss.reshape(())
