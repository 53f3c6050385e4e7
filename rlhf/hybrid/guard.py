"""infer_guard."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rlhf.config.load import validate
from rlhf.config.schema import EngineConfig
from rlhf.errors import UserError
from rlhf.hybrid.predictor import Predictor
from rlhf.hybrid.state import Attachment, training_state, unwrapped


@contextmanager
def infer_guard(
    trainer: Any,
    offload_model: bool | None = None,
    *,
    engine: str | None = None,
    eval_model: Any = None,
    **options: Any,
) -> Iterator[Predictor]:
    """Generate from the trainer's current weights, then put everything back, after an exception too.

    `trainer` is an `rlhf.Trainer`, a `transformers.Trainer`, or any object with `.model` and `.tokenizer`. Every rank
    must enter. `offload_model` moves the training state to host memory meanwhile; None moves what has to go.
    `eval_model` generates in place of the model in training. `engine` and `options` (tensor_parallel,
    max_logprob_gap, vllm) are as the rollout keys, and hold for later guards until they are given again.
    """
    training = training_state(trainer)
    attachment = Attachment.of(training.model)
    active: Predictor | None = attachment.active
    model = unwrapped(eval_model) if eval_model is not None else active._switch.model if active else training.model
    if engine is not None:
        options["engine"] = engine
    if active:
        if model is not active._switch.model or not _fits(active, options):
            raise UserError("A guard inside another cannot change the engine or the model. Leave the outer one first.")
        yield active
        return
    predictor = attachment.predictors.get(id(model))
    if predictor is None or not _fits(predictor, options):
        like = predictor or attachment.predictors.get(id(training.model))
        options = (like._switch.config.model_dump() if like else {}) | options
        if predictor:
            predictor._switch.reconfigure(validate(EngineConfig, options))
        else:
            predictor = attachment.predictors[id(model)] = Predictor(model, training.tokenizer, **options)
    predictor._enable(training, offload_model)
    try:
        yield predictor
    finally:
        predictor.disable()


def _fits(predictor: Predictor, options: dict[str, Any]) -> bool:
    current = predictor._switch.config.model_dump()
    same_engine = options.get("engine") in ("auto", predictor.engine_name or "auto")
    return all(current.get(key) == value or (key == "engine" and same_engine) for key, value in options.items())
