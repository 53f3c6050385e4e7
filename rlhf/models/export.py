"""Saving the policy so that plain transformers or PEFT opens it, in a folder that appears whole or not at all."""

import copy
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from peft import PeftModel
from safetensors import SafetensorError
from torch import Tensor
from transformers import GenerationConfig

from rlhf.dist import groups
from rlhf.dist.ranks import Ranks
from rlhf.errors import UserError, first_line, one_line
from rlhf.models.lora import base_model, brings_embeddings, embedding_weights
from rlhf.models.weights import Weight, gather_weights
from rlhf.special_tokens import eos_ids, for_export
from rlhf.transformers_compat import detach_from_model_config
from rlhf.types import Model, Tokenizer


def gather_for_export(model: Model, tokenizer: Tokenizer) -> Callable[[Path], None]:
    """Gathers the weights, so every rank must call it. Returns a function that writes them, on rank 0."""
    tensors = exported_tensors(model)
    copies: dict[int, Tensor] = {}  # by the id of the model's tensor, so that tied weights stay tied
    for name, whole in gather_weights([Weight(name, [tensor]) for name, tensor in tensors.items()]):
        # They must be copied even on CPU, since ZeRO's parameters are views of one buffer.
        if groups.rank() == 0 and id(tensors[name]) not in copies:
            copies[id(tensors[name])] = whole.to("cpu", copy=True)

    def write(folder: Path) -> None:
        if groups.rank() == 0:
            state_dict = {name: copies[id(tensor)] for name, tensor in tensors.items()}
            options = {"save_embedding_layers": True} if brings_embeddings(model) else {}
            with _plain_generation_config(model):
                model.save_pretrained(folder, state_dict=state_dict, **options)
            _write_settings(folder, model, tokenizer)

    return write


def exported_tensors(model: Model) -> dict[str, Tensor]:
    """All of a plain model's tensors. Of a PEFT model, those that are trained, and any embeddings that it brought."""
    tensors = model.state_dict(keep_vars=True)
    if not isinstance(model, PeftModel):
        return tensors
    embeddings = set(map(id, embedding_weights(model))) if brings_embeddings(model) else set()
    return {name: tensor for name, tensor in tensors.items() if tensor.requires_grad or id(tensor) in embeddings}


@contextmanager
def _plain_generation_config(model: Model) -> Iterator[None]:
    """transformers refuses to save some generation configs that it loads, such as a temperature with no do_sample."""
    inner = base_model(model)
    original = inner.generation_config
    inner.generation_config = GenerationConfig()
    try:
        yield
    finally:
        inner.generation_config = original


def _write_settings(folder: Path, model: Model, tokenizer: Tokenizer) -> None:
    """Writes the generation config and the tokenizer, so that the export starts and ends a response as training did."""
    generation = copy.deepcopy(base_model(model).generation_config)
    ends = eos_ids(model, tokenizer)
    if len(ends) == 1:
        generation.eos_token_id = ends[0]
    else:
        generation.eos_token_id = list(ends) if ends else None
    detach_from_model_config(generation)
    if generation.pad_token_id is not None and generation.pad_token_id < 0:
        generation.pad_token_id = None
    generation.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
    for_export(tokenizer).save_pretrained(folder)


def try_saving(model: Model, tokenizer: Tokenizer, output: Path) -> None:
    """Saves all but the weights to a temporary folder, so that a save which cannot work fails before any training."""
    try:
        with tempfile.TemporaryDirectory(prefix=".trial-", dir=output) as folder:
            configs = model.peft_config.values() if isinstance(model, PeftModel) else [model.config]
            for config in configs:
                copy.deepcopy(config).save_pretrained(folder)
            _write_settings(Path(folder), model, tokenizer)
    except Exception as error:  # transformers, PEFT and tokenizers each raise other types
        raise UserError(
            f"The model could not be saved in '{output}', so training did not start: {one_line(error)}"
        ) from None


def write_on_all_ranks(ranks: Ranks, folder: Path, *writers: Callable[[Path], None]) -> None:
    """The folder appears whole or not at all. The writers may use no collective, since any rank's may fail."""
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        with _failing_on_all_ranks(ranks, folder):
            if groups.rank() == 0:
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
        with _failing_on_all_ranks(ranks, folder):
            for write in writers:
                write(partial)
        with _failing_on_all_ranks(ranks, folder):
            if os.environ.get("LOCAL_RANK", "0") == "0":  # once on each machine
                for path in (partial, *partial.rglob("*")):
                    flush(path)
        with _failing_on_all_ranks(ranks, folder):
            if groups.rank() == 0:
                discard(folder, then=lambda: partial.rename(folder))
                flush(folder.parent)
    finally:
        if groups.rank() == 0:
            shutil.rmtree(partial, ignore_errors=True)


def discard(folder: Path, then: Callable[[], object] = lambda: None) -> None:
    """Deletes a folder. It is renamed first, so that a kill cannot leave half of it under its name.

    `then` runs as soon as the name is free.
    """
    hidden = folder.with_name(f".{folder.name}.old")
    shutil.rmtree(hidden, ignore_errors=True)
    if folder.exists():
        folder.rename(hidden)
    then()
    shutil.rmtree(hidden, ignore_errors=True)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _failing_on_all_ranks(ranks: Ranks, folder: Path) -> Iterator[None]:
    fault = None
    try:
        yield
    except Exception as error:
        # The tokenizers library raises a bare Exception for a failed write.
        if not (isinstance(error, OSError | SafetensorError) or type(error) is Exception):
            raise
        fault = first_line(error)
    if fault := ranks.all_reduce_first(fault):
        raise UserError(f"Could not write '{folder}': {fault}. Earlier checkpoints are intact.")
