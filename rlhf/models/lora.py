"""LoRA through peft. Adapters take the model's dtype: DeepSpeed keeps the float32 master copy."""

from pathlib import Path
from typing import Any

import peft
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from rlhf.config.schema import LoraConfig
from rlhf.errors import UserError, nearest, nearest_path, some
from rlhf.models.load import loading


def add_lora(model: Any, config: LoraConfig, task_type: str | None = "CAUSAL_LM") -> Any:
    targets: str | list[str] = "all-linear"
    if config.targets != ("all-linear",):
        targets = list(config.targets)
        _check_targets(model, targets)
    lora = peft.LoraConfig(
        task_type=task_type,
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,  # type: ignore[arg-type]
        target_modules=targets,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    return _without_tied_targets(peft.get_peft_model(model, lora, autocast_adapter_dtype=False).eval())


def check_adapter_folder(path: str) -> None:
    if not Path(path).exists():
        raise UserError(f"model.adapter: '{path}' does not exist.{nearest_path(path)}")
    if not Path(path, "adapter_config.json").exists():
        raise UserError(f"model.adapter: '{path}' is not a PEFT folder: it has no adapter_config.json.")


def load_adapter(model: Any, path: str, trainable: bool) -> Any:
    with loading("model.adapter", path):
        if not isinstance(peft.PeftConfig.from_pretrained(path), peft.LoraConfig):
            raise UserError(f"model.adapter: '{path}' is not a LoRA adapter.")
        saved = peft.load_peft_weights(path, device="cpu")
        try:
            model = peft.PeftModel.from_pretrained(model, path, is_trainable=trainable, autocast_adapter_dtype=False)
        except (RuntimeError, ValueError) as error:
            raise UserError(
                f"model.adapter: '{path}' does not fit model.path: {' '.join(str(error).split()):.300}"
            ) from None
    # peft at most warns of tensors that it could not place.
    if odd := sorted(set(saved) ^ set(peft.get_peft_model_state_dict(model))):
        raise UserError(f"model.adapter: '{path}' does not fit model.path. Only one of them has {some(odd)}.")
    return _without_tied_targets(model.eval())


def base_model(model: Any) -> Any:
    """The transformers model inside a PEFT model. Its layers keep their adapters."""
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def _check_targets(model: nn.Module, targets: list[str]) -> None:
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Embedding | Conv1D)]
    endings = sorted({name.rpartition(".")[2] for name in names})
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            hint = nearest(target, endings)
            raise UserError(f"model.lora.targets: no layer is named '{target}'.{hint} There are {', '.join(endings)}.")


def _without_tied_targets(model: Any) -> Any:
    inner = base_model(model)
    ends = (inner.get_input_embeddings(), inner.get_output_embeddings())
    if inner.config.get_text_config().tie_word_embeddings and any(isinstance(end, LoraLayer) for end in ends):
        raise UserError(
            "LoRA cannot target a tied embedding or head: the merged model would differ from the trained one."
        )
    return model
