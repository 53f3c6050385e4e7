"""transformers' `generate`, answered by the engine inside the guard."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.generation import GenerateDecoderOnlyOutput

from rlhf.config.load import validate
from rlhf.config.schema import SamplingConfig
from rlhf.distributed.deepspeed_compat import gathered_model
from rlhf.errors import UserError, first_few
from rlhf.inference.guard_state import GuardState
from rlhf.inference.predictor import Predictor
from rlhf.inference.requests import sampling_of
from rlhf.inference.training_state import eval_mode, training_state, unwrapped
from rlhf.models.layers import base_model
from rlhf.types import Model
from rlhf.utils.transformers_compat import default_generation_settings, resolved_generation_config

_HONOURED = {
    *("max_length", "max_new_tokens", "do_sample", "temperature", "top_k", "top_p", "repetition_penalty"),
    *("stop_strings", "num_return_sequences", "eos_token_id", "pad_token_id", "return_dict_in_generate"),
}
_WITHOUT_EFFECT = {
    "use_cache",
    "cache_implementation",
    "bos_token_id",
    "transformers_version",
    "synced_gpus",
    "tokenizer",
}


class InferEvalModel:
    """Stands in for the trainer's model, or for `eval_model`. Attributes that it lacks are the model's."""

    def __init__(self, trainer: object, eval_model: Model | None = None) -> None:
        training = training_state(trainer)
        self._guard_state, self._tokenizer = GuardState.of(training.model), training.tokenizer
        self._training_model = training.model
        self._eval_model = None if eval_model is None else unwrapped(eval_model)

    @property
    def _model(self) -> Model:
        if self._eval_model is not None:
            return self._eval_model
        active = self._guard_state.enabled_predictor
        return active.model if active else self._training_model

    def __getattr__(self, name: str) -> Any:
        if "_guard_state" not in vars(self):  # while being copied
            raise AttributeError(name)
        return getattr(self._model, name)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._model(*args, **kwargs)

    def enable(self) -> None:
        """Bring the model's weights to the device."""
        GuardState.of(self._model).move_weights(to_host=False)

    def disable(self) -> None:
        """Move the model's weights to host memory."""
        active = self._guard_state.enabled_predictor
        if active and active.model is self._model and active.engine_name == "hf":
            raise UserError("The hf engine is generating from these weights, so they cannot be offloaded now.")
        GuardState.of(self._model).move_weights(to_host=True)

    @torch.no_grad()
    def generate(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, *, trunc_input: bool = False, **options: Any
    ) -> Any:
        """What `model.generate` returns. With `trunc_input`, the continuation alone."""
        model, active = self._model, self._guard_state.enabled_predictor
        inner = base_model(model)
        given = options.pop("generation_config", None)
        config, others = resolved_generation_config(inner, given, options)
        pad = next(i for i in (config.pad_token_id, *_listed(config.eos_token_id), 0) if i is not None)
        if attention_mask is None:
            pad_is_distinct = config.pad_token_id is not None and pad not in _listed(config.eos_token_id)
            attention_mask = input_ids != pad if pad_is_distinct else torch.ones_like(input_ids)
        if active and active.model is model:
            _refuse_unsupported(config, others)
            if config.max_new_tokens is None:  # as in transformers, the default length counts new tokens alone
                config.max_new_tokens = config.max_length
                if options.get("max_length") or (given and given.max_length) or inner.generation_config.max_length:
                    config.max_new_tokens -= input_ids.shape[1]
            new_ids = _from_engine(active, input_ids, attention_mask, config, pad)
            output = torch.cat([input_ids.repeat_interleave(config.num_return_sequences, 0), new_ids], 1)
            if config.return_dict_in_generate:
                output = GenerateDecoderOnlyOutput(sequences=output)
        else:
            output = self._from_model(input_ids, attention_mask, options | {"generation_config": given})
        if not trunc_input:
            return output
        if isinstance(output, Tensor):
            return output[:, input_ids.shape[1] :]
        output.sequences = output.sequences[:, input_ids.shape[1] :]
        return output

    def _from_model(self, input_ids: Tensor, attention_mask: Tensor, options: dict[str, object]) -> Any:
        # transformers continues from the last column, so padding goes to the left for the call, and back after it.
        order = attention_mask.long().argsort(dim=1, stable=True)
        ids, mask = input_ids.gather(1, order), attention_mask.long().gather(1, order)
        with eval_mode(self._model), gathered_model(self._model):
            defaults: dict[str, object] = {"synced_gpus": False}
            if options.get("stop_strings"):
                defaults["tokenizer"] = self._tokenizer
            output = self._model.generate(input_ids=ids, attention_mask=mask, **(defaults | options))
        sequences = output if isinstance(output, Tensor) else output.sequences
        sequences[:, : ids.shape[1]] = input_ids.repeat_interleave(len(sequences) // len(ids), 0)
        return output


def _from_engine(
    predictor: Predictor, input_ids: Tensor, attention_mask: Tensor, config: GenerationConfig, pad: int
) -> Tensor:
    settings = {"max_tokens": config.max_new_tokens, "temperature": 0, "stop": config.stop_strings or ()}
    settings["repetition_penalty"] = config.repetition_penalty or 1.0
    if config.do_sample:
        settings |= {"temperature": config.temperature, "top_p": config.top_p or 1.0, "top_k": config.top_k or 0}
    sampling = sampling_of(validate(SamplingConfig, settings), _listed(config.eos_token_id))
    prompts = [ids[mask.bool()].tolist() for ids, mask in zip(input_ids, attention_mask, strict=True)]
    if [] in prompts:
        raise UserError(f"Row {prompts.index([])} of input_ids is all padding.")
    repeated = [prompt for prompt in prompts for _ in range(config.num_return_sequences)]
    responses = [trajectory.response_ids for trajectory in predictor.sample_ids(repeated, sampling, seed=None)]
    width = max(map(len, responses), default=0)
    return input_ids.new_tensor([ids + [pad] * (width - len(ids)) for ids in responses]).view(len(responses), width)


def _refuse_unsupported(config: GenerationConfig, others: dict[str, object]) -> None:
    neutral = default_generation_settings()
    settings = {name: value for name, value in (config.to_dict() | others).items() if not name.startswith("_")}
    asked = {name for name, value in settings.items() if value is not None and value is not False}
    changed = {name for name in asked if name not in neutral or settings[name] != neutral[name]}
    if unsupported := sorted(changed - _HONOURED - _WITHOUT_EFFECT):
        raise UserError(
            f"The engine cannot honour {first_few(unsupported)}. Call generate outside infer_guard for that."
        )


def _listed(ids: int | list[int] | Tensor | None) -> tuple[int, ...]:
    return () if ids is None else tuple(torch.as_tensor(ids).flatten().tolist())
