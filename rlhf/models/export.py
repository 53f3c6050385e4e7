"""Saving the policy so that plain transformers or PEFT opens it."""

import shutil
from pathlib import Path
from typing import Any

from peft import PeftModel

from rlhf.dist import groups
from rlhf.models.weights import Weight, stream


def export(model: Any, tokenizer: Any, folder: Path) -> None:
    """Called by every rank. The folder appears whole or not at all."""
    tensors = model.state_dict(keep_vars=True)
    if isinstance(model, PeftModel):
        tensors = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    copies = {}
    for name, whole in stream([Weight(name, [tensor]) for name, tensor in tensors.items()]):
        # Copies, since ZeRO's parameters are views of one buffer; one a tensor, so that tied weights stay tied.
        if groups.rank() == 0 and id(tensors[name]) not in copies:
            copies[id(tensors[name])] = whole.to("cpu", copy=True)
    if groups.rank() == 0:
        partial = folder.with_name(f".{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        model.save_pretrained(partial, state_dict={name: copies[id(tensor)] for name, tensor in tensors.items()})
        tokenizer.save_pretrained(partial)
        partial.rename(folder)
    groups.all_gather(None)  # no rank goes on before the folder is there
