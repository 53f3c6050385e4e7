"""What the guard finds on a trainer, and what it keeps with a model between uses."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.dist.offload import Offloader, optimizer_tensors
from rlhf.errors import UserError


@dataclass(frozen=True)
class TrainingState:
    model: Any
    tokenizer: Any
    optimizers: Sequence[Any] = ()
    other_models: Sequence[nn.Module] = ()  # critic, reference and reward models
    version: int | None = None  # given only by a loop that knows of every change to the weights
    template_kwargs: Mapping[str, Any] | None = None

    def optimizer_state_and_gradients(self) -> list[Tensor]:
        gradients = [p.grad for model in (self.model, *self.other_models) for p in model.parameters()]
        held = [tensor for optimizer in self.optimizers for tensor in optimizer_tensors(optimizer)]
        return held + [gradient for gradient in gradients if gradient is not None]


def training_state(trainer: Any) -> TrainingState:
    if hasattr(trainer, "_training_state"):
        return trainer._training_state()
    tokenizer = getattr(trainer, "processing_class", None) or getattr(trainer, "tokenizer", None)
    if getattr(trainer, "model", None) is None or tokenizer is None or isinstance(trainer, PreTrainedModel):
        raise UserError(
            "Expected an object with .model and .tokenizer, or a transformers.Trainer with a processing_class; "
            f"got a {type(trainer).__name__} without them."
        )
    holders: tuple[Any, ...] = (trainer, trainer.model, getattr(trainer, "model_wrapped", None))
    optimizers = [holder.optimizer for holder in holders if getattr(holder, "optimizer", None) is not None]
    return TrainingState(unwrapped(trainer.model), tokenizer, optimizers)


def unwrapped(model: Any) -> Any:
    """The model inside DeepSpeed, DistributedDataParallel or torch.compile."""
    given = model
    while not isinstance(model, PreTrainedModel | PeftModel):
        children = getattr(model, "_modules", {})
        model = children.get("module", children.get("_orig_mod"))
        if model is None:
            raise UserError(f"Expected a transformers model, a PEFT model or a DeepSpeed engine, not {type(given)}.")
    return model


class Attachment:
    """Kept on a model, so that engines and host buffers live as long as it does."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._offloader = Offloader()
        self._away: ExitStack | None = None
        self.predictors: dict[int, Any] = {}  # by the id of the model that generates
        self.active: Any = None  # the predictor that is enabled

    @staticmethod
    def of(model: nn.Module) -> "Attachment":
        if not isinstance(vars(model).get("_rlhf"), Attachment):
            vars(model)["_rlhf"] = Attachment(model)
        return vars(model)["_rlhf"]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # a copy of the model starts without an engine

    def place(self, offloaded: bool, keep: nn.Module | None = None) -> None:
        if offloaded and self._away is None:
            stack = ExitStack()
            stack.enter_context(self._offloader.model_offloaded(self._model, keep))
            self._away = stack
        elif not offloaded and self._away is not None:
            stack, self._away = self._away, None
            stack.close()

    @contextmanager
    def placed(self, offloaded: bool, keep: nn.Module | None = None) -> Iterator[None]:
        was_offloaded = self._away is not None
        self.place(offloaded, keep)
        try:
            yield
        finally:
            self.place(was_offloaded)


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
