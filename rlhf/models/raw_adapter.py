"""A LoRA adapter that is only a file of tensors, under whichever spelling of the keys its trainer used."""

import pickle
import re
from collections.abc import Collection
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from rlhf.errors import UserError, first_few, first_line

_KEY = re.compile(r"(?P<module>.+)\.lora_(?P<side>[AB])(\.\w+)?\.weight")
_WRAPPERS = ("module", "_orig_mod")

Pairs = dict[str, dict[str, Tensor]]  # by the model's name for the layer, then "A" or "B"


def read_raw_adapter(path: str, layers: Collection[str]) -> Pairs:
    """Matches every tensor in the file to one of the model's `layers`, and raises if any is left over."""
    pairs: Pairs = {}
    unplaced = []
    for key, tensor in _read_file(path).items():
        match = _KEY.fullmatch(key)
        if match is None or not isinstance(tensor, Tensor) or tensor.ndim != 2:
            unplaced.append(key)
            continue
        layer, side = layer_named(match["module"], layers), match["side"]
        if not layer or side in pairs.get(layer, ()):
            unplaced.append(key)
        else:
            pairs.setdefault(layer, {})[side] = tensor
    for layer, pair in pairs.items():
        if len(pair) < 2:
            unplaced += [f"{layer}.lora_{side} (with no partner)" for side in pair]
    if unplaced:
        raise UserError(
            f"model.adapter: '{path}' does not fit model.path. There is no place for {first_few(unplaced)}."
        )
    return pairs


def layer_named(saved: str, layers: Collection[str]) -> str | None:
    """The one of `layers` that a saved name means, whichever wrappers' prefixes the name has."""
    name = ".".join(part for part in saved.split(".") if part not in _WRAPPERS)
    bare = name.removeprefix("base_model.")
    shorter, longer = bare.removeprefix("model."), f"model.{bare}"
    spellings = (bare, longer, shorter) if bare == name else (shorter, bare, longer)
    return next((spelling for spelling in spellings if spelling in layers), None)


def _read_file(path: str) -> dict[str, object]:
    try:
        saved = load_file(path) if Path(path).suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, KeyError, SafetensorError, pickle.UnpicklingError) as error:
        raise UserError(f"model.adapter: '{path}' is not a file of plain tensors: {first_line(error):.120}") from None
    saved = saved.get("state_dict", saved) if isinstance(saved, dict) else None
    if not saved or not isinstance(saved, dict):
        raise UserError(f"model.adapter: '{path}' holds no tensors by name.")
    return {str(key): value for key, value in saved.items()}
