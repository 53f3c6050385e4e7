"""infer_guard: generating from a model that is being trained, in the same process."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rlhf.config.load import validate
from rlhf.config.schema import EngineConfig
from rlhf.errors import UserError
from rlhf.inference.guard_state import GuardState
from rlhf.inference.predictor import Predictor
from rlhf.inference.training_state import training_state, unwrapped
from rlhf.types import Model


@contextmanager
def infer_guard(
    trainer: object,
    offload_model: bool | None = None,
    *,
    engine: str | None = None,
    eval_model: Model | None = None,
    **options: object,
) -> Iterator[Predictor]:
    """Generate from the trainer's current weights, then put everything back, after an exception too.

    `trainer` is an `rlhf.Trainer`, an `rlhf.Learner`, a `transformers.Trainer`, or any object with `.model` and
    `.tokenizer`. The rollout worker gives a `TrainingState`. Every rank must enter.
    `offload_model` moves the training state to host memory meanwhile; None moves what has to go.
    `eval_model` generates in place of the model in training. `engine` and `options` (tensor_parallel,
    share_weights, max_logprob_gap, vllm) are as the rollout keys, and hold for later guards until they are given again.
    """
    training = training_state(trainer)
    guard_state = GuardState.of(training.model)
    outer = guard_state.enabled_predictor
    model = outer.model if outer else training.model
    if eval_model is not None:
        model = unwrapped(eval_model)
    if engine is not None:
        options["engine"] = engine
    if outer:
        if model is not outer.model or not _has_options(outer, options):
            raise UserError("A guard inside another cannot change the engine or the model. Leave the outer one first.")
        yield outer
        return

    predictor = guard_state.predictors.get(id(model))
    if predictor is None:
        of_training_model = guard_state.predictors.get(id(training.model))
        inherited = of_training_model.config.model_dump() if of_training_model else {}
        config = validate(EngineConfig, inherited | options)
        predictor = guard_state.predictors[id(model)] = Predictor(model, training.tokenizer, **config.model_dump())
    elif not _has_options(predictor, options):
        predictor.reconfigure(validate(EngineConfig, predictor.config.model_dump() | options))
    predictor.enable_for(training, offload_model)
    try:
        yield predictor
    finally:
        predictor.disable()


def _has_options(predictor: Predictor, options: Mapping[str, object]) -> bool:
    current = predictor.config.model_dump()
    if options.get("engine") in ("auto", predictor.engine_name):  # either is met by the engine that is running
        current["engine"] = options.get("engine")
    return all(current.get(key) == value for key, value in options.items())
