"""Saving the policy so that plain transformers or PEFT opens it, in a folder that appears whole or not at all."""

import copy
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from peft import PeftModel
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig

from rlhf.data.special_tokens import eos_ids, for_export
from rlhf.distributed import groups
from rlhf.distributed.ranks import Ranks
from rlhf.errors import UserError, first_line, one_line
from rlhf.models.classifier import is_classifier
from rlhf.models.layers import base_model
from rlhf.models.lora import brings_embeddings, embedding_weights
from rlhf.models.quantize import quantization_of, without_quantization
from rlhf.models.vision import save_processor
from rlhf.models.weights import NamedTensors, Weight, gather_weights, in_checkpoint_layout, model_weights
from rlhf.types import Model, Tokenizer
from rlhf.utils.transformers_compat import detach_from_model_config

MAX_FILE_BYTES = 4_000_000_000


def export_across_ranks(model: Model, tokenizer: Tokenizer, folder: Path, merge: bool = False) -> None:
    """Every rank gathers the weights, and rank 0 writes them. A failed write is raised only once all are gathered."""
    merge = merge or is_classifier(model)  # critic.path takes only a whole model
    is_adapter = isinstance(model, PeftModel) and not merge
    if is_adapter:
        tensors = exported_tensors(model)
        first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
        weights = [Weight(name, [tensor]) for name, tensor in tensors.items() if first_names[id(tensor)] == name]
    else:
        weights = [weight for weight in model_weights(model, merge=True) if not weight.tied]
    stream = gather_weights(weights)
    try:
        if groups.rank() == 0:
            with _plain_generation_config(model):
                if is_adapter:
                    _write_adapter(model, stream, folder)
                else:
                    _write_model(base_model(model), stream, folder)
            _write_settings(folder, model, tokenizer)
    finally:
        for _ in stream:  # the other ranks wait in these collectives
            pass


def publish_on_all_ranks(model: Model, tokenizer: Tokenizer, card: str, folder: Path, ranks: Ranks) -> None:
    """Writes a whole model, with any adapter merged, and its card. Only rank 0 needs the card."""

    def write(unfinished: Path) -> None:
        export_across_ranks(model, tokenizer, unfinished, merge=True)
        if ranks.rank == 0:
            (unfinished / "README.md").write_text(card, encoding="utf-8", errors="replace")

    with _failing_on_all_ranks(ranks, folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
    write_on_all_ranks(ranks, folder.resolve(), write)


def check_is_new(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UserError(f"'{folder}' exists already. Choose a new folder, so that nothing is overwritten.")


def name_after_export(model: Model, folder: Path) -> None:
    """An adapter that is later put on a fully trained model then names the right weights as its base."""
    if not isinstance(model, PeftModel):
        model.name_or_path = model.config.name_or_path = str(folder.resolve())


def _write_adapter(model: PeftModel, stream: NamedTensors, folder: Path) -> None:
    copies = {name: _host_copy(whole) for name, whole in stream}
    tensors = exported_tensors(model)
    by_id = {id(tensors[name]): copy for name, copy in copies.items()}
    options = {"save_embedding_layers": True} if brings_embeddings(model) else {}
    model.save_pretrained(folder, state_dict={name: by_id[id(tensor)] for name, tensor in tensors.items()}, **options)


def _write_model(model: Model, stream: NamedTensors, folder: Path) -> None:
    """A file at a time, since `save_pretrained` would need the whole model in host memory."""
    if quantization_of(model.config):  # the stream has the values that its 4 bits stand for
        config = without_quantization(model.config)
        config.architectures = [type(model).__name__]
        config.save_pretrained(folder)
    else:
        model.save_pretrained(folder, state_dict={})  # the config, and any code that came with the model
    (folder / "model.safetensors").unlink(missing_ok=True)
    files: list[list[str]] = []  # the names in each
    waiting: dict[str, Tensor] = {}
    total_bytes = waiting_bytes = 0

    def write_file() -> None:
        save_file(waiting, folder / f"{len(files)}.partial", metadata={"format": "pt"})
        files.append(list(waiting))
        waiting.clear()

    for name, tensor in in_checkpoint_layout(model, stream):
        if waiting and waiting_bytes + tensor.nbytes > MAX_FILE_BYTES:
            write_file()
            waiting_bytes = 0
        waiting[name] = _host_copy(tensor)
        total_bytes, waiting_bytes = total_bytes + tensor.nbytes, waiting_bytes + tensor.nbytes
    write_file()

    file_of: dict[str, str] = {}
    for number, names in enumerate(files):
        file = f"model-{number + 1:05}-of-{len(files):05}.safetensors" if len(files) > 1 else "model.safetensors"
        (folder / f"{number}.partial").rename(folder / file)
        file_of |= dict.fromkeys(names, file)
    if len(files) > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": file_of}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _host_copy(tensor: Tensor) -> Tensor:
    """A copy even on a CPU, since ZeRO's parameters are views of one buffer."""
    return tensor.to("cpu", copy=True).contiguous()


def exported_tensors(model: Model) -> dict[str, Tensor]:
    """Returns all of a plain model's tensors, or a PEFT model's trained ones and any embeddings that it brought."""
    tensors = model.state_dict(keep_vars=True)
    if not isinstance(model, PeftModel) or is_classifier(model):
        return tensors
    embeddings = set(map(id, embedding_weights(model))) if brings_embeddings(model) else set()
    return {name: tensor for name, tensor in tensors.items() if tensor.requires_grad or id(tensor) in embeddings}


@contextmanager
def _plain_generation_config(model: Model) -> Iterator[None]:
    """transformers refuses to save some generation configs that it loads, such as a temperature with no do_sample."""
    inner = base_model(model)
    original = getattr(inner, "generation_config", None)
    inner.generation_config = GenerationConfig()
    try:
        yield
    finally:
        inner.generation_config = original


def _write_settings(folder: Path, model: Model, tokenizer: Tokenizer) -> None:
    """Writes the generation config and the tokenizer, so that the export starts and ends a response as training did."""
    save_processor(model, folder)
    for_export(tokenizer).save_pretrained(folder)
    if is_classifier(model):
        return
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
    """The folder appears whole or not at all. Any rank's writer may fail, so only the first may communicate."""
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
