"""What the guard finds on a trainer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel, ProcessorMixin

from rlhf.distributed.offload import optimizer_tensors
from rlhf.errors import UserError
from rlhf.types import Model, PolicyWeights, Tokenizer


@dataclass(frozen=True)
class TrainingState:
    """The weights that `infer_guard` sends to the engine, and all that it may offload meanwhile."""

    weights: PolicyWeights
    tokenizer: Tokenizer
    optimizers: Sequence[object] = ()
    other_models: Sequence[nn.Module] = ()  # critic, reference and reward models
    template_kwargs: Mapping[str, object] | None = None

    @property
    def model(self) -> Model:
        return self.weights.model

    def optimizer_state_and_gradients(self) -> list[Tensor]:
        gradients = [p.grad for model in (self.model, *self.other_models) for p in model.parameters()]
        held = [tensor for optimizer in self.optimizers for tensor in optimizer_tensors(optimizer)]
        return held + [gradient for gradient in gradients if gradient is not None]


class HasTrainingState(ABC):
    """A trainer that describes itself to the guard, as ours does."""

    @abstractmethod
    def training_state(self) -> TrainingState: ...


def training_state(trainer: Any) -> TrainingState:
    if isinstance(trainer, TrainingState):
        return trainer
    if isinstance(trainer, HasTrainingState):
        return trainer.training_state()
    tokenizer = getattr(trainer, "processing_class", None) or getattr(trainer, "tokenizer", None)
    if getattr(trainer, "model", None) is None or tokenizer is None or isinstance(trainer, PreTrainedModel):
        raise UserError(
            "Expected an object with .model and .tokenizer, or a transformers.Trainer with a processing_class; "
            f"got a {type(trainer).__name__} without them."
        )
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer) if isinstance(tokenizer, ProcessorMixin) else tokenizer
    holders = (trainer, trainer.model, getattr(trainer, "model_wrapped", None))
    found = (getattr(holder, "optimizer", None) for holder in holders)
    optimizers = [optimizer for optimizer in found if optimizer is not None]
    return TrainingState(PolicyWeights(unwrapped(trainer.model)), tokenizer, optimizers)


def unwrapped(model: Model) -> Model:
    """The model inside DeepSpeed, DistributedDataParallel or torch.compile."""
    given = model
    while not isinstance(model, PreTrainedModel | PeftModel):
        children = getattr(model, "_modules", {})
        model = children.get("module", children.get("_orig_mod"))
        if model is None:
            raise UserError(f"Expected a transformers model, a PEFT model or a DeepSpeed engine, not {type(given)}.")
    return model


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
