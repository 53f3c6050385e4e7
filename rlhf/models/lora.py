"""LoRA through peft. Adapters take the model's dtype: DeepSpeed keeps the float32 master copy."""

import re
import statistics
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import peft
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf.config.schema import LoraConfig
from rlhf.distributed.deepspeed_compat import full_shape, gathered
from rlhf.distributed.ranks import ALONE, Ranks
from rlhf.errors import UserError, first_few, nearest, nearest_path, one_line
from rlhf.models.experts import expert_weights, has_experts
from rlhf.models.finite import check_loaded_across_ranks
from rlhf.models.layers import base_model
from rlhf.models.load import loading
from rlhf.models.raw_adapter import read_raw_adapter
from rlhf.models.vision import tower_parameters
from rlhf.types import Model

_EMBEDDING = re.compile(r"\.(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings)(\.base_layer)?\.weight$")


def add_lora(
    model: Model, config: LoraConfig, task_type: str | None = "CAUSAL_LM", with_tower: bool = False
) -> peft.PeftModel:
    targets: str | list[str] = "all-linear"
    if config.targets != ("all-linear",):
        targets = list(config.targets)
        _check_targets(model, targets)
    if has_experts(model) or tower_parameters(model):  # given short names, peft would adapt those too
        targets = list(target_layers(model, config, with_tower))
    experts = list(expert_weights(model)) if config.experts else None
    if experts == []:
        raise UserError("model.lora.experts is set, but the model has no stacked experts. Remove the key.")
    lora = peft.LoraConfig(
        task_type=task_type,
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,  # type: ignore[arg-type]
        target_modules=targets,
        target_parameters=experts,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    return with_adapter(model, lora, "model.lora")


def with_adapter(model: Model, lora: peft.LoraConfig, key: str) -> peft.PeftModel:
    try:
        adapted = peft.get_peft_model(model, lora, autocast_adapter_dtype=False).eval()
    except ValueError as error:
        raise UserError(f"{key}: peft cannot adapt this model: {one_line(error)}") from None
    _refuse_tied_targets(adapted)
    return adapted


def target_layers(model: Model, config: LoraConfig, with_tower: bool) -> dict[str, nn.Linear | nn.Embedding | Conv1D]:
    """The layers that model.lora.targets stands for, by their full names."""
    left_out = set() if with_tower else set(map(id, tower_parameters(model).values()))
    layers = {}
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear | nn.Embedding | Conv1D) or id(module.weight) in left_out:
            continue
        if config.targets == ("all-linear",):
            is_target = not isinstance(module, nn.Embedding) and module is not model.get_output_embeddings()
        else:
            is_target = any(f".{name}".endswith(f".{target}") for target in config.targets)
        if is_target:
            layers[name] = module
    return layers


def check_adapter(path: str, alpha: float | None) -> None:
    if not Path(path).exists():
        raise UserError(f"model.adapter: '{path}' does not exist.{nearest_path(path)}")
    if Path(path).is_dir() and not Path(path, "adapter_config.json").exists():
        raise UserError(f"model.adapter: '{path}' is not a PEFT folder: it has no adapter_config.json.")
    if Path(path).is_file() and alpha is None:
        raise UserError(f"model.adapter: a file of tensors does not say its alpha. Set model.lora.alpha for '{path}'.")


def _load_raw(model: Model, path: str, alpha: float | None, trainable: bool) -> peft.PeftModel:
    linear_layers = {name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)}
    pairs = read_raw_adapter(path, linear_layers)
    ranks = {layer: len(pair["A"]) for layer, pair in pairs.items()}
    usual_rank = statistics.mode(ranks.values())
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=usual_rank,
        lora_alpha=alpha,  # type: ignore[arg-type]
        target_modules=list(pairs),
        rank_pattern={layer: rank for layer, rank in ranks.items() if rank != usual_rank},
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    adapted = peft.get_peft_model(model, lora, autocast_adapter_dtype=False)
    for layer, pair in pairs.items():
        for side, saved in pair.items():
            weight = model.get_submodule(f"{layer}.lora_{side}.default").weight
            if weight.shape != saved.shape:
                shapes = f"{tuple(saved.shape)}, where the model takes {tuple(weight.shape)}"
                raise UserError(f"model.adapter: '{path}' does not fit model.path: {layer}.lora_{side} is {shapes}.")
            weight.requires_grad_(trainable).data.copy_(saved)
    return adapted


def load_adapter(
    model: Model, path: str, trainable: bool, alpha: float | None = None, sharded_over: Ranks = ALONE
) -> peft.PeftModel:
    """Loads an adapter from a PEFT folder, or from a file of tensors, which needs `alpha`."""
    check_adapter(path, alpha)
    model = _load_raw(model, path, alpha, trainable) if Path(path).is_file() else _load_folder(model, path, trainable)
    check_loaded_across_ranks(model, "model.adapter", path, sharded_over)
    _refuse_tied_targets(model)
    return model.eval()


def _load_folder(model: Model, path: str, trainable: bool) -> peft.PeftModel:
    with loading("model.adapter", path):
        if not isinstance(peft.PeftConfig.from_pretrained(path), peft.LoraConfig):
            raise UserError(f"model.adapter: '{path}' is not a LoRA adapter.")
        saved = peft.load_peft_weights(path, device="cpu")
        if not saved or not all(tensor.numel() for tensor in saved.values()):
            raise UserError(
                f"model.adapter: '{path}' has empty tensors. It was probably saved under ZeRO-3 without gathering the "
                "weights, and has to be saved again."
            )
        has_embeddings = _resize_to_fit(model, saved, path)
        try:
            with gathered(replaced_weights(model, saved), write=True):
                model = peft.PeftModel.from_pretrained(
                    model, path, is_trainable=trainable, autocast_adapter_dtype=False
                )
        except (RuntimeError, ValueError) as error:
            raise UserError(f"model.adapter: '{path}' does not fit model.path: {one_line(error)}") from None
    if unmatched := unmatched_names(model, saved):
        raise UserError(
            f"model.adapter: '{path}' does not fit model.path. Only one of them has {first_few(unmatched)}."
        )
    model.brings_embeddings = has_embeddings
    return model


def replaced_weights(base: Model, saved_names: Iterable[str]) -> list[Tensor]:
    """The base's weights that an adapter replaces as it loads, such as embeddings. ZeRO-3 must gather them first."""
    names = {name.removeprefix("base_model.model.").replace(".base_layer.", ".") for name in saved_names}
    return [parameter for name, parameter in base.named_parameters() if name in names]


def unmatched_names(model: peft.PeftModel, saved_names: Iterable[str]) -> list[str]:
    """The tensors that only the model or only the adapter has. peft at most warns of those."""
    saved = set(saved_names)
    has_embeddings = any(map(_EMBEDDING.search, saved))
    expected = set(peft.get_peft_model_state_dict(model, save_embedding_layers=False))
    allowed = set(peft.get_peft_model_state_dict(model, save_embedding_layers=has_embeddings))
    return sorted((expected - saved) | (saved - allowed))


def _resize_to_fit(model: Model, saved: dict[str, Tensor], path: str) -> bool:
    """Resizes the model's embeddings to the adapter's, and returns whether the adapter has any.

    An adapter that was trained with added tokens holds whole embeddings.
    """
    rows = next((len(tensor) for name, tensor in saved.items() if _EMBEDDING.search(name)), None)
    if rows is not None and rows != full_shape(model.get_input_embeddings().weight)[0]:
        head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
        has_head = any(name.endswith((f".{head}.weight", f".{head}.base_layer.weight")) for name in saved)
        if not (has_head or _has_tied_head(model)):
            raise UserError(f"model.adapter: '{path}' has embeddings for {rows} tokens, and no {head} to match.")
        model.resize_token_embeddings(rows, mean_resizing=False)
    return rows is not None


def resize_for_adapter(model: Model, path: str) -> None:
    """Gives the model the shapes that it would have with the adapter merged in."""
    if Path(path).is_dir():
        with loading("model.adapter", path):
            _resize_to_fit(model, peft.load_peft_weights(path, device="cpu"), path)


def untie_head_for(model: Model, path: str) -> None:
    """Gives a tied head weights of its own if the adapter changes it, so that the adapter can be merged."""
    with suppress(OSError, SafetensorError), safe_open(Path(path, "adapter_model.safetensors"), "pt") as saved:
        head = model.get_output_embeddings()
        name = next((name for name, module in model.named_modules() if module is head), None)
        if _has_tied_head(model) and f"base_model.model.{name}.lora_A.weight" in saved.offset_keys():
            head.weight = nn.Parameter(head.weight.detach().clone())
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def adapter_vocabulary(path: str) -> int | None:
    """How many tokens the adapter's own embeddings have, if it has any."""
    with suppress(OSError, SafetensorError), safe_open(Path(path, "adapter_model.safetensors"), "pt") as saved:
        for name in saved.offset_keys():
            if _EMBEDDING.search(name):
                return saved.get_slice(name).get_shape()[0]
    return None


def brings_embeddings(model: Model) -> bool:
    """Whether the adapter replaced its base's embeddings, which must then be saved and sent with it."""
    return vars(model).get("brings_embeddings", False)


def embedding_weights(model: Model) -> list[Tensor]:
    inner = base_model(model)
    return [*inner.get_input_embeddings().parameters(), *inner.get_output_embeddings().parameters()]


def _check_targets(model: nn.Module, targets: list[str]) -> None:
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Embedding | Conv1D)]
    endings = sorted({name.rpartition(".")[2] for name in names})
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            hint = nearest(target, endings)
            raise UserError(
                f"model.lora.targets: no layer is named '{target}'.{hint} The model has {', '.join(endings)}."
            )


def _has_tied_head(model: Model) -> bool:
    """A multimodal model says so either in its own config or in its language model's."""
    return any(
        getattr(config, "tie_word_embeddings", False) for config in (model.config, model.config.get_text_config())
    )


def _refuse_tied_targets(model: Model) -> None:
    inner = base_model(model)
    embeddings = (inner.get_input_embeddings(), inner.get_output_embeddings())
    targets_embeddings = any(isinstance(layer, LoraLayer) for layer in embeddings)
    if _has_tied_head(inner) and targets_embeddings:
        raise UserError(
            "LoRA cannot target a tied embedding or head: the merged model would differ from the trained one. "
            "Leave both out of the adapter's targets (model.lora.targets). For a saved adapter, `rlhf export` writes "
            "a model whose head has weights of its own."
        )
