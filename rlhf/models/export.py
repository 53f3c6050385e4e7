"""Saving the policy so that plain transformers or PEFT opens it, in a folder that appears whole or not at all."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors import SafetensorError

from rlhf.dist import groups
from rlhf.errors import UserError, first_line
from rlhf.models.weights import Weight, stream


def model_writer(model: Any, tokenizer: Any) -> Callable[[Path], None]:
    """Every rank calls this, and it gathers the weights. The function that it returns writes them, on rank 0."""
    tensors = model.state_dict(keep_vars=True)
    if isinstance(model, PeftModel):
        tensors = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    copies = {}
    for name, whole in stream([Weight(name, [tensor]) for name, tensor in tensors.items()]):
        # Copies, since ZeRO's parameters are views of one buffer; one a tensor, so that tied weights stay tied.
        if groups.rank() == 0 and id(tensors[name]) not in copies:
            copies[id(tensors[name])] = whole.to("cpu", copy=True)

    def write(folder: Path) -> None:
        if groups.rank() == 0:
            model.save_pretrained(folder, state_dict={name: copies[id(tensor)] for name, tensor in tensors.items()})
            tokenizer.save_pretrained(folder)

    return write


def write_whole(folder: Path, *writers: Callable[[Path], None]) -> None:
    """Called by every rank. The writers may use no collective, since any rank's may fail."""
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        with _on_every_rank(folder):
            if groups.rank() == 0:
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
        with _on_every_rank(folder):
            for write in writers:
                write(partial)
        with _on_every_rank(folder):
            for path in (partial, *partial.rglob("*")) if os.environ.get("LOCAL_RANK", "0") == "0" else ():
                flush(path)
        with _on_every_rank(folder):
            if groups.rank() == 0:
                discard(folder, then=lambda: partial.rename(folder))
                flush(folder.parent)
    finally:
        if groups.rank() == 0:
            shutil.rmtree(partial, ignore_errors=True)


def discard(folder: Path, then: Callable[[], object] = lambda: None) -> None:
    """It loses its name first, so that a kill leaves no half of it to be found."""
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
def _on_every_rank(folder: Path) -> Iterator[None]:
    fault = None
    try:
        yield
    except Exception as error:
        # The tokenizers library raises a bare Exception for a failed write.
        if not (isinstance(error, OSError | SafetensorError) or type(error) is Exception):
            raise
        fault = first_line(error)
    if fault := groups.first_of_any(fault):
        raise UserError(f"Could not write '{folder}': {fault}. Earlier checkpoints are whole.")
