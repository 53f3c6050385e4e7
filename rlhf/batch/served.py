"""A saved model on an engine, with no trainer. One engine serves all the checkpoints of a sweep."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from rlhf.config.schema import Config
from rlhf.errors import SyncError, UserError
from rlhf.hybrid.sync import WeightSync
from rlhf.infer.deepspeed import DeepSpeedEngine
from rlhf.infer.engine import Engine, Needs, Scored, run_requests
from rlhf.infer.hf import HfEngine
from rlhf.infer.select import start_engine
from rlhf.infer.vllm import VllmEngine
from rlhf.models.finite import NOT_FINITE_OUTPUT, check_files
from rlhf.models.float32_head import use_float32_head
from rlhf.models.load import load_model, load_model_config, resolve_dtype
from rlhf.models.lora import brings_embeddings, load_adapter
from rlhf.models.weights import adapter_weights
from rlhf.special_tokens import eos_ids
from rlhf.types import Request, Trajectory

# Checkpoints whose configs differ only in these can share an engine.
_INCIDENTAL = ("_name_or_path", "architectures", "transformers_version", "dtype", "use_cache")
_TOKEN_IDS = ("pad_token_id", "bos_token_id", "eos_token_id")


@dataclass(frozen=True)
class Weights:
    path: str
    adapter: str | None = None


class BrokenWeights(UserError):
    """This checkpoint cannot be used. Others may be."""


class ServedModel:
    """Every rank calls `load` at the same time, with its tensor-parallel group bound."""

    def __init__(self, config: Config, tokenizer: Any, max_length: int, swaps: bool) -> None:
        self._config, self._tokenizer, self._max_length, self._swaps = config, tokenizer, max_length, swaps
        self._dtype = resolve_dtype(config.model.dtype)
        self._engine: Engine | None = None
        self._sync: WeightSync | None = None
        self._loaded: Weights | None = None
        self._shape: Any = None
        self._plain_base: str | None = None  # which the engine holds with nothing merged in
        self.eos_ids: tuple[int, ...] = ()

    def load(self, weights: Weights) -> None:
        if weights == self._loaded:
            return
        self._loaded, config = None, self._config
        saved = load_model_config("model.path", weights.path, config.model.trust_remote_code)
        is_quantized = bool(getattr(saved, "quantization_config", None))
        if is_quantized and weights.adapter:
            raise UserError(f"model.adapter needs an unquantized base, and '{weights.path}' is quantized.")
        # A lone model is left for vLLM to read. Whatever is swapped or adapted goes through the verified sync.
        from_disk = is_quantized or not (self._swaps or weights.adapter)
        model = self._skeleton(weights.path, saved) if from_disk else self._read(weights)
        settings = {k: v for k, v in saved.to_dict().items() if k not in _INCIDENTAL + _TOKEN_IDS}
        shape = from_disk and weights, settings, model.config.get_text_config().vocab_size  # an adapter may add tokens
        if self._engine is None or self._engine.closed or (shape != self._shape and self._engine.name == "vllm"):
            self._start(model, weights.path if from_disk else None)
        self._shape, engine = shape, self._engine
        if not isinstance(engine, VllmEngine):
            model = self._read(weights) if from_disk else model
            kind = DeepSpeedEngine if config.rollout.engine == "deepspeed" else HfEngine
            self._engine = None  # the last checkpoint's weights go first
            self._engine = kind.serving(model, self._tokenizer, config.rollout)
        elif not from_disk:
            self._push(engine, model, weights)
        else:
            self._check_from_disk(engine, weights.path)
        self.eos_ids, self._loaded = eos_ids(model, self._tokenizer), weights

    def _check_from_disk(self, engine: VllmEngine, path: str) -> None:
        try:
            check_files("model.path", path)
        except UserError as error:
            raise BrokenWeights(*error.args) from None
        if (engine.max_length or 3) > 2 and math.isnan(engine.score([Scored([0, 1])])[0][0]):
            raise BrokenWeights(f"model.path: '{path}': {NOT_FINITE_OUTPUT}")

    def _start(self, model: Any, path: str | None) -> None:
        self.close()
        needs = Needs(self._max_length, is_alone=True, path=path)
        self._engine = start_engine(model, self._tokenizer, self._config.rollout, needs, offloads=True)
        self._sync = self._plain_base = None

    def _skeleton(self, path: str, saved: Any) -> Any:
        with torch.device("meta"):
            trust = self._config.model.trust_remote_code
            model = AutoModelForCausalLM.from_config(saved, dtype=self._dtype, trust_remote_code=trust)
        with suppress(OSError):  # it may have none beyond its config's
            model.generation_config = GenerationConfig.from_pretrained(path)
        return self._with_head(model)

    def _read(self, weights: Weights) -> Any:
        """On the host, and mapped from its files where they have this dtype, so that ranks share the pages."""
        settings = self._config.model
        try:
            model = load_model(
                AutoModelForCausalLM, "model.path", weights.path, self._dtype, settings.trust_remote_code
            )
            if weights.adapter:
                model = load_adapter(model, weights.adapter, False, settings.lora.alpha)
        except UserError as error:
            raise BrokenWeights(*error.args) from None
        return self._with_head(model)

    def _with_head(self, model: Any) -> Any:
        if self._config.model.float32_head:
            use_float32_head(model)
        return model

    def _push(self, engine: VllmEngine, model: Any, weights: Weights) -> None:
        self._sync = self._sync or WeightSync(engine)
        base, self._plain_base = self._plain_base, None
        try:
            self._sync.push(model, base_is_current=base == weights.path and not brings_embeddings(model))
        except SyncError:
            self.close()
            raise
        if engine.has_adapter:
            self._plain_base = None if brings_embeddings(model) else weights.path
            changes = any(weight.parts[0].any() for weight in adapter_weights(model) if ".lora_B." in weight.name)
            if changes and not engine.adapter_has_effect():
                raise SyncError(
                    f"vLLM did not apply the adapter '{weights.adapter}': it answers as the base model does."
                )

    def generate(self, requests: Sequence[Request]) -> list[Trajectory]:
        assert self._engine
        return run_requests(self._engine, requests)

    def score(self, texts: Sequence[Scored]) -> list[list[float]]:
        assert self._engine
        logprobs = self._engine.score(texts)
        if any(math.isnan(value) for row in logprobs for value in row):
            raise BrokenWeights(f"'{self._loaded and (self._loaded.adapter or self._loaded.path)}' gives NaN.")
        return logprobs

    def close(self) -> None:
        if self._engine:
            self._engine.close()
