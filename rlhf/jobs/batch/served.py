"""A saved model on an engine, with no trainer. One engine serves all the checkpoints of a sweep."""

import math
from collections.abc import Sequence
from contextlib import suppress

import torch
from transformers import GenerationConfig

from rlhf.config.schema import Config
from rlhf.data.special_tokens import stop_ids
from rlhf.distributed.ranks import Ranks
from rlhf.errors import BrokenWeights, UserError
from rlhf.inference.interface import Engine, EnginePlan, ScoreRequest
from rlhf.inference.owner import EngineOwner
from rlhf.inference.requests import run_requests
from rlhf.jobs.batch.inputs import Prompter
from rlhf.models.float32_head import use_float32_head
from rlhf.models.load import load_model, load_model_config, policy_class, resolve_dtype
from rlhf.models.lora import load_adapter
from rlhf.models.quantize import is_4bit, quantization_of
from rlhf.models.vision import attach_processor
from rlhf.types import Architecture, Model, ModelFiles, PolicyWeights, Request, Tokenizer, Trajectory

# Checkpoints whose configs differ only in these can share an engine.
_INCIDENTAL = ("_name_or_path", "architectures", "transformers_version", "dtype", "use_cache")
_TOKEN_IDS = ("pad_token_id", "bos_token_id", "eos_token_id")


class ServedModel:
    """The ranks of a replica call each method together."""

    def __init__(self, config: Config, prompter: Prompter, swaps: bool, replica: Ranks) -> None:
        """Prepares the engine. With `swaps`, other checkpoints will follow the first."""
        self._config, self._prompter, self._tokenizer = config, prompter, prompter.tokenizer
        self._swaps, self._replica = swaps, replica
        self._dtype = resolve_dtype(config.model.dtype)
        self._owner = EngineOwner(config.rollout, self._tokenizer)
        self._loaded: ModelFiles | None = None
        self._shape: object = None  # what an engine with its own copy of the weights was built for
        self.eos_ids: tuple[int, ...] = ()

    @property
    def engine(self) -> Engine:
        return self._owner.engine

    @property
    def replica(self) -> Ranks:
        return self._owner.replica

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    def load(self, files: ModelFiles) -> None:
        if files == self._loaded:
            return
        self._loaded, owner = None, self._owner
        saved = load_model_config("model.path", files.path, self._config.model.trust_remote_code, files.revision)
        in_4_bits = is_4bit(saved) or self._config.model.quantize
        is_quantized = bool(quantization_of(saved)) and not in_4_bits  # in a way that only vLLM reads
        if is_quantized and files.adapter:
            raise UserError(f"model.adapter needs a base that is unquantized or in NF4, which '{files.path}' is not.")
        if in_4_bits and self._config.rollout.engine == "deepspeed":
            raise UserError("The deepspeed engine cannot run a model in 4 bits. Set rollout.engine to vllm or hf.")
        # A lone model is left for vLLM to read. Whatever is swapped or adapted goes through the verified sync.
        is_changed = self._swaps or files.adapter or in_4_bits or self._config.model.processor_kwargs
        files_for_engine = files if is_quantized or not is_changed else None
        model = self._skeleton(files, saved) if files_for_engine else self._read(files, saved)

        settings = {key: value for key, value in saved.to_dict().items() if key not in _INCIDENTAL + _TOKEN_IDS}
        shape = files_for_engine, settings, model.config.get_text_config().vocab_size  # an adapter may add tokens
        if owner.is_running and owner.engine.copies_weights and shape != self._shape:
            owner.close()
        self._shape = shape
        owner.plan = EnginePlan(
            self._prompter.max_length, is_batch_job=True, files=files_for_engine, images=self._prompter.most_images
        )
        engine = owner.start_on_all_ranks(model, self._replica, offloads_model=True)
        if files_for_engine and not engine.copies_weights:
            model = self._read(files, saved)
        owner.load(PolicyWeights(model, files=files))
        self.eos_ids, self._loaded = stop_ids(model, self._tokenizer), files

    def _skeleton(self, files: ModelFiles, saved: Architecture) -> Model:
        with torch.device("meta"):
            trust = self._config.model.trust_remote_code
            model = policy_class(saved).from_config(saved, dtype=self._dtype, trust_remote_code=trust)
        with suppress(OSError):  # it may have none beyond its config's
            model.generation_config = GenerationConfig.from_pretrained(files.path, revision=files.revision)
        return self._with_head(model)

    def _read(self, files: ModelFiles, saved: Architecture) -> Model:
        """Reads a model on the host, and mapped from its files where they have this dtype, so that ranks share the
        pages.
        """
        settings = self._config.model
        try:
            model = load_model(
                policy_class(saved, files.adapter),
                "model.path",
                files.path,
                self._dtype,
                settings.trust_remote_code,
                revision=files.revision,
                quantize=settings.quantize,
            )
            if files.adapter:
                model = load_adapter(model, files.adapter, False, settings.lora.alpha)
        except UserError as error:
            raise BrokenWeights(*error.args) from None
        return self._with_head(model)

    def _with_head(self, model: Model) -> Model:
        if self._config.model.float32_head:
            use_float32_head(model)
        return attach_processor(model, self._prompter.processor)

    def generate(self, requests: Sequence[Request]) -> list[Trajectory]:
        return run_requests(self.engine, requests)

    def score(self, texts: Sequence[ScoreRequest]) -> list[list[float]]:
        logprobs = self.engine.score(texts)
        if any(math.isnan(value) for row in logprobs for value in row):
            raise BrokenWeights(f"'{self._loaded and (self._loaded.adapter or self._loaded.path)}' gives NaN.")
        return logprobs
