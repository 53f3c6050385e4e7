"""What the guard keeps with a model between uses."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from torch import nn

from rlhf.distributed.offload import Offloader

if TYPE_CHECKING:
    from rlhf.inference.interface import Engine
    from rlhf.inference.predictor import Predictor


class GuardState:
    """The engines and host buffers of a model.

    It is stored on the model, so that they live as long as the model does.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._offloader = Offloader()
        self._bring_back: ExitStack | None = None  # set while the weights are offloaded
        self.predictors: dict[int, Predictor] = {}  # by the id of the model that generates
        self.enabled_predictor: Predictor | None = None
        self.sharing_engines: weakref.WeakSet[Engine] = weakref.WeakSet()  # that were started on the model's tensors

    @staticmethod
    def of(model: nn.Module) -> "GuardState":
        if not isinstance(vars(model).get("_rlhf"), GuardState):
            vars(model)["_rlhf"] = GuardState(model)
        return vars(model)["_rlhf"]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()  # a copy of the model starts without an engine

    def move_weights(self, to_host: bool, keep: nn.Module | None = None) -> None:
        """Whatever the model shares with `keep` stays on the device, and so do weights that vLLM reads."""
        if any(engine.shared for engine in self.sharing_engines):
            return
        if to_host and self._bring_back is None:
            stack = ExitStack()
            stack.enter_context(self._offloader.model_offloaded(self._model, keep))
            self._bring_back = stack
        elif not to_host and self._bring_back is not None:
            stack, self._bring_back = self._bring_back, None
            stack.close()

    @contextmanager
    def weights_moved(self, to_host: bool, keep: nn.Module | None = None) -> Iterator[None]:
        was_on_host = self._bring_back is not None
        self.move_weights(to_host, keep)
        try:
            yield
        finally:
            self.move_weights(was_on_host)
