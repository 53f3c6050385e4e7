"""What a saved model's files say, without loading it."""

import json
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

from rlhf.types import ModelFiles
from rlhf.utils.seeds import digest, file_checksum

_READERS = 8
_INCIDENTAL = ("transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache", "eos_token_id")
_HEADS = ("lm_head.weight", "embed_out.weight")


def files_of(path: str) -> ModelFiles:
    """The model at `path` or, if that is a PEFT adapter which names its base, that base with the adapter."""
    adapter = _json_in(Path(path).expanduser() / "adapter_config.json")
    base, revision = adapter.get("base_model_name_or_path"), adapter.get("revision")
    return ModelFiles(str(base), path, str(revision) if revision else None) if base else ModelFiles(path)


def model_identity(path: str) -> str:
    """A hub model's name, or a digest of the end of each local weights file. It is quick, and survives a move."""
    files = [Path(path)] if Path(path).is_file() else _weights_in(Path(path))
    return f"local weights ({digest(map(_tail, files))})" if files else path


def _tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - (1 << 20), 0))
        return file.read()


def model_facts(key: str, path: str, revision: str | None = None) -> dict[str, object]:
    """What a resumed run or job must find unchanged in the model that the setting `key` names."""
    facts: dict[str, object] = {}
    folder = _folder_of(path, revision)
    if Path(path).is_dir():
        with ThreadPoolExecutor(_READERS) as threads:
            checksums = " ".join(threads.map(file_checksum, _weights_in(Path(path))))
        facts[f"the checksum of the weights of {key}"] = digest([checksums.encode()])
    elif folder and key == "model.path":  # only this one can be held to a commit
        facts["the hub's commit, which model.revision chooses,"] = folder.name
    if folder and (config := _json_in(folder / "config.json")):
        settings = json.dumps(
            {name: value for name, value in config.items() if name not in _INCIDENTAL}, sort_keys=True
        )
        facts[f"the checksum of the config.json of {key}"] = digest([settings.encode()])
        generation = _json_in(folder / "generation_config.json") if Path(path).is_dir() else {}
        facts[f"the list of end tokens of {key}"] = [settings.get("eos_token_id") for settings in (config, generation)]
    return facts


def stores_its_own_head(path: str, revision: str | None) -> bool:
    """Whether the files hold an output head and embeddings of its shape, and these differ."""
    folder = _folder_of(path, revision)
    stored = {
        name: entry for file in (_weights_in(folder) if folder else ()) for name, entry in _tensors_in(file).items()
    }
    head = next((name for name in stored if name.endswith(_HEADS)), None)
    alike = [read for name, (shape, read) in stored.items() if head and name != head and shape == stored[head][0]]
    return bool(head and alike) and not any(torch.equal(read(), stored[str(head)][1]()) for read in alike)


def _tensors_in(file: Path) -> dict[str, tuple[list[int], Callable[[], Tensor]]]:
    """The shape of each, and a function that reads it."""
    if file.suffix == ".safetensors":
        saved = safe_open(file, "pt")
        return {
            name: (saved.get_slice(name).get_shape(), partial(saved.get_tensor, name)) for name in saved.offset_keys()
        }
    if not file.name.startswith("pytorch_model") or any(file.parent.glob("*.safetensors")):
        return {}
    tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    return {name: (list(tensor.shape), tensor.detach) for name, tensor in tensors.items()}


def _folder_of(path: str, revision: str | None) -> Path | None:
    """Returns a model's folder. For a hub model that is its snapshot in the cache, which is named after its commit."""
    with suppress(OSError, ValueError, TypeError):
        return Path(cached_file(path, "config.json", revision=revision, local_files_only=True)).parent
    return None


def _weights_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("*") if file.suffix in (".safetensors", ".bin"))


def _json_in(path: Path) -> dict[str, object]:
    with suppress(OSError, ValueError, TypeError):
        return {**json.loads(path.read_bytes())}
    return {}
