"""What `Trainer` was given as objects, in place of keys."""

import copy
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import peft
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from rlhf.config.presets import default_lr
from rlhf.config.schema import Config, LoraConfig, ModelConfig, NamedSets
from rlhf.data.readers import GivenRows
from rlhf.distributed.deepspeed_compat import is_sharded
from rlhf.errors import UserError
from rlhf.models.checksum import checksum
from rlhf.models.classifier import is_classifier
from rlhf.models.layers import base_model
from rlhf.models.load import load_causal_config, load_policy_tokenizer
from rlhf.models.quantize import is_4bit, refuse_other_quantization
from rlhf.models.vision import load_processor
from rlhf.types import Architecture, Model, Processor, Tokenizer
from rlhf.utils.console import warn
from rlhf.utils.seeds import digest


@dataclass(frozen=True)
class GivenModel:
    """Each is None where the config's keys apply."""

    model: Model | None = None
    tokenizer: Tokenizer | None = None
    processor: Processor | None = None
    peft_config: peft.LoraConfig | None = None

    def architecture(self, config: Config) -> Architecture:
        if self.model is not None:
            return base_model(self.model).config
        if not config.model.path:
            raise UserError("model.path is required. Set it to a model's folder or its id on the hub.")
        return load_causal_config(
            "model.path", config.model.path, config.model.trust_remote_code, config.model.revision
        )

    def load_tokenizer(self, config: Config) -> Tokenizer:
        if self.model is not None and not (self.tokenizer or config.model.tokenizer or self.model.name_or_path):
            raise UserError("The model was not loaded from a folder or the hub, so Trainer needs its tokenizer too.")
        return load_policy_tokenizer(config, [config.model.path], self.tokenizer)

    def load_processor(self, config: Config) -> Processor:
        return self.processor or load_processor(config.model, config.model.path)

    def identity(self) -> dict[str, str]:
        """What a resumed run must find unchanged."""
        facts = {}
        if self.model is not None:  # as float32, since a trainer may have cast the model since it was loaded
            sums = (str(checksum(tensor.detach().float())).encode() for tensor in self.model.state_dict().values())
            facts["model.path"] = f"given weights ({digest(sums)})"
        if self.peft_config:
            settings = {
                key: value for key, value in self.peft_config.to_dict().items() if value and key != "peft_version"
            }
            facts["peft_config"] = json.dumps(settings, sort_keys=True, default=sorted)
        return facts


def apply_arguments(
    config: Config, model: object, tokenizer: object, peft_config: object, train_data: object, eval_data: object
) -> tuple[Config, GivenModel]:
    """The config, with the keys that the objects stand for set as far as keys can say it."""
    keys: dict[str, object] = {}
    if isinstance(model, str | os.PathLike):
        keys["path"], model = os.fspath(model), None
    if isinstance(tokenizer, str | os.PathLike):
        keys["tokenizer"], tokenizer = os.fspath(tokenizer), None
    processor = tokenizer if isinstance(tokenizer, ProcessorMixin) else None
    tokenizer = processor.tokenizer if processor else tokenizer
    if tokenizer is not None and not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise UserError(f"tokenizer must be a transformers tokenizer or processor, not a {type(tokenizer).__name__}.")
    if processor and config.model.processor_kwargs:
        raise UserError("model.processor_kwargs does not apply to a processor that is given. Load it with them.")
    if processor and processor.chat_template:  # it, and not its tokenizer's, knows where images go
        tokenizer = _tokenizer_with_template(processor)
    if model is not None:
        keys |= _keys_of_model(model, config, has_peft_config=peft_config is not None)
    lora = model.active_peft_config if isinstance(model, peft.PeftModel) else peft_config
    if lora is not None:
        keys["lora"] = _keys_of_adapter(lora, config)

    lr = config.train.lr if lora is None or "train.lr" in config.given else default_lr(config.algo.name, True)
    data = config.data
    if train_data is not None:
        data = data.model_copy(update={"train": _train_datasets(train_data, data.train)})
    if eval_data is not None:
        data = data.model_copy(update={"eval": _datasets("eval_data", eval_data, data.eval)})
    train = config.train.model_copy(update={"lr": lr})
    config = config.model_copy(update={"model": config.model.model_copy(update=keys), "data": data, "train": train})
    return config, GivenModel(model, tokenizer, processor, copy.deepcopy(peft_config))


def _tokenizer_with_template(processor: Processor) -> Tokenizer:
    tokenizer = copy.deepcopy(processor.tokenizer)
    tokenizer.chat_template = processor.chat_template
    return tokenizer


def _keys_of_model(model: Any, config: Config, has_peft_config: bool) -> dict[str, object]:
    if not isinstance(model, PreTrainedModel | peft.PeftModel):
        raise UserError(f"model must be a path, a transformers model or a PEFT model, not a {type(model).__name__}.")
    inner, method = base_model(model), config.algo.name
    if is_classifier(model) != (method == "reward_model") or not (is_classifier(model) or inner.can_generate()):
        wanted = (
            "AutoModelForSequenceClassification with num_labels=1"
            if method == "reward_model"
            else "AutoModelForCausalLM"
        )
        raise UserError(
            f"{method} cannot train a {type(inner).__name__}. Load the model by {wanted}, or give its path."
        )
    refuse_other_quantization(inner.config, "The model")
    if config.model.quantize and not is_4bit(inner.config):
        raise UserError("model.quantize applies as a model loads. Give its path, or load it in 4 bits yourself.")
    if any(is_sharded(parameter) or parameter.is_meta for parameter in model.parameters()):
        raise UserError("The model's weights are not all in this process. Load it again, with no device_map or ZeRO-3.")
    if isinstance(model, peft.PeftModel):
        if has_peft_config or config.model.adapter:
            raise UserError("The model has an adapter already, so give no peft_config and no model.adapter.")
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise UserError("The model's adapter is frozen. Load it with is_trainable=True.")
    elif hasattr(model, "peft_config"):
        raise UserError("The model has LoRA layers from an earlier adapter. Load it again, or give that PEFT model.")
    keys: dict[str, object] = {"path": inner.name_or_path or type(inner).__name__}
    is_float32 = inner.dtype == torch.float32 and not is_4bit(inner.config)  # peft's k-bit helper upcasts the rest
    if config.model.dtype == ModelConfig().dtype and is_float32:  # it is not rounded unasked
        keys["dtype"] = "float32"
    return keys


def _keys_of_adapter(lora: Any, config: Config) -> LoraConfig:
    """Returns the model.lora keys that describe an adapter, from which the planner knows its size."""
    if not isinstance(lora, peft.LoraConfig):
        raise UserError(f"peft_config must be peft's LoraConfig, not a {type(lora).__name__}.")
    if config.model.adapter:
        raise UserError("model.adapter and peft_config are both given. Remove one of them.")
    if lora.lora_dropout:
        warn("lora_dropout is not applied: training runs without dropout, so that it agrees with generation.")
    names = lora.target_modules
    targets = tuple(sorted(names)) if names and not isinstance(names, str) else LoraConfig().targets
    return LoraConfig(rank=lora.r, alpha=lora.lora_alpha, targets=targets, experts=bool(lora.target_parameters))


def _train_datasets(given: object, configured: object) -> tuple[str, ...] | NamedSets:
    if isinstance(given, Mapping) and "train" in given:  # a DatasetDict
        given = given["train"]
    return _datasets("train_data", given, configured)


def _datasets(argument: str, given: object, configured: object) -> tuple[str, ...] | NamedSets:
    """A mapping gives named sets. Each keeps the reward, env and weight that the config has under its name."""
    if not isinstance(given, Mapping):
        return sources_of(argument, given)
    sets: NamedSets = {}
    for name, rows in given.items():
        keys = configured.get(name) if isinstance(configured, dict) else None
        sources = sources_of(f"{argument}.{name}", rows)
        sets[str(name)] = keys | {"path": sources} if isinstance(keys, dict) else sources
    return sets


def sources_of(name: str, given: Any) -> tuple[str, ...]:
    """A list of data sets, or of lists of rows, is a mixture."""
    if isinstance(given, str | os.PathLike):
        return (os.fspath(given),)
    if isinstance(given, list | tuple) and given and all(map(_is_a_data_set, given)):
        return tuple(source for number, part in enumerate(given, 1) for source in sources_of(f"{name}-{number}", part))
    if hasattr(given, "iloc"):  # going through a DataFrame would give the names of its columns
        given = given.to_dict("records")
    if not (isinstance(given, list | tuple) or (hasattr(given, "features") and hasattr(given, "__len__"))):
        raise UserError(f"{name} must be a datasets.Dataset, a list of rows or a path, not a {type(given).__name__}.")
    return (GivenRows.named(name, given),)


def _is_a_data_set(item: object) -> bool:
    is_rows = isinstance(item, list) and all(isinstance(row, dict) and "role" not in row for row in item)
    return is_rows or hasattr(item, "features") or hasattr(item, "iloc")
