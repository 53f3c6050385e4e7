"""The states that clients save. Each is a PEFT adapter's folder, with a state.json and perhaps Adam's moments."""

import json
import re
import shutil
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple, Self

import peft
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlhf.config.schema import ModelConfig
from rlhf.errors import UserError
from rlhf.models.export import discard
from rlhf.models.files import model_identity
from rlhf.models.multi_lora import ALPHA, LoraSettings
from rlhf.tracking.folder import FORMAT_VERSION, read_versioned
from rlhf.types import Adapter
from rlhf.utils.seeds import file_checksum

TRAINING, SAMPLER = "weights", "sampler_weights"  # the kinds of state, as Tinker's paths name them
ADAPTER_FILE, OPTIMIZER_FILE = "adapter_model.safetensors", "optimizer.safetensors"
_RUN = re.compile(r"[0-9a-f]{16}:train:[0-9]{1,9}")
_NAME = re.compile(r"\w[\w.=+-]{0,127}", re.ASCII)


@dataclass(frozen=True)
class StatePath:
    """Where a state is saved. Its parts come from a client, so only those that are safe in a file's path pass."""

    run: str
    kind: str
    name: str

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise UserError(
                f"{self.name!r:.80} cannot name a checkpoint. A name has up to 128 ASCII letters, digits and the signs "
                "_ . = + -, and starts with a letter, a digit or _."
            )
        if not _RUN.fullmatch(self.run) or self.kind not in (TRAINING, SAMPLER):
            raise UserError(f"{str(self)!r:.200} is not a path that this server gave out.")

    def __str__(self) -> str:
        return f"tinker://{self.run}/{self.kind}/{self.name}"

    @classmethod
    def parse(cls, text: str) -> Self:
        parts = text.removeprefix("tinker://").split("/")
        if not text.startswith("tinker://") or len(parts) != 3:
            raise UserError(f"{text!r:.200} is not a path of the form tinker://RUN/weights/NAME.")
        return cls(*parts)


class SavedState(NamedTuple):
    path: StatePath
    lora: LoraSettings
    facts: dict[str, Any]  # its state.json


class Store:
    """The folder `output`, with each state in RUN/KIND/NAME. A state appears there whole or not at all."""

    def __init__(self, output: Path, model: ModelConfig) -> None:
        self._output, self._revision = output, model.revision
        self.base_model = str(Path(model.path).resolve()) if Path(model.path).exists() else model.path
        self._identity = model_identity(self.base_model) + (f" at {model.revision}" if model.revision else "")

    def folder(self, path: StatePath) -> Path:
        return self._output / path.run.replace(":", "-") / path.kind / path.name

    def write(
        self,
        folder: Path,
        adapter: Adapter,
        lora: LoraSettings,
        moments: dict[str, Tensor],
        ttl_seconds: int | None,
        **facts: object,
    ) -> None:
        """Writes a state's files. `moments` are the optimizer's, each laid out as the adapter's weights are."""
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", r=adapter.rank, lora_alpha=ALPHA, target_modules=list(adapter.layers)
        )
        config.base_model_name_or_path, config.revision = self.base_model, self._revision
        config.save_pretrained(str(folder))
        files = {ADAPTER_FILE: _by_name(adapter, adapter.weights)}
        for kind, values in moments.items():
            files.setdefault(OPTIMIZER_FILE, {}).update(_by_name(adapter, values, f".{kind}"))
        for name, tensors in files.items():
            save_file({key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()}, folder / name)
        now = datetime.now(UTC)
        facts |= {
            "format": FORMAT_VERSION,
            "base_model": self.base_model,
            "base_identity": self._identity,
            "lora": lora._asdict(),
            "time": now.isoformat(),
            "expires_at": (now + timedelta(seconds=ttl_seconds)).isoformat() if ttl_seconds else None,
            "size_bytes": sum((folder / name).stat().st_size for name in files),
            "checksums": {name: file_checksum(folder / name) for name in files},
        }
        (folder / "state.json").write_text(json.dumps(facts, indent=1))

    def describe(self, path: StatePath) -> SavedState:
        file = self.folder(path) / "state.json"
        if not file.is_file():
            raise UserError(f"There is no checkpoint at {path}.")
        facts = read_versioned(file)
        return SavedState(path, LoraSettings(**facts["lora"]), facts)

    def describe_for_loading(self, path: StatePath) -> SavedState:
        state = self.describe(path)
        if state.facts["base_identity"] != self._identity:
            raise UserError(f"{path} was trained on {state.facts['base_model']}, and not on this server's model.")
        return state

    def read(self, path: StatePath, adapter: Adapter, moment: str | None = None) -> Tensor:
        """Returns the saved weights, or one of the optimizer's moments, laid out as those of `adapter`."""
        file = self.folder(path) / (OPTIMIZER_FILE if moment else ADAPTER_FILE)
        if not file.is_file() or file_checksum(file) != self.describe(path).facts["checksums"].get(file.name):
            raise UserError(f"{path} is damaged: its {file.name} is missing or does not match its checksum.")
        saved, wanted = load_file(file), _by_name(adapter, adapter.weights, f".{moment}" if moment else "")
        if any(name not in saved or saved[name].shape != tensor.shape for name, tensor in wanted.items()):
            raise UserError(f"{path} does not fit the layers of this server's model.")
        return torch.cat([saved[name].flatten() for name in wanted]).to(adapter.weights.device)

    def states(self, run: str | None = None) -> list[SavedState]:
        """The states of one run, or of all, the oldest first. One that cannot be read is left out."""
        states = []
        for file in self._output.glob("*/*/*/state.json"):
            folder, kind, name, _ = file.relative_to(self._output).parts
            try:
                if run in (None, folder.replace("-", ":")):
                    states.append(self.describe(StatePath(folder.replace("-", ":"), kind, name)))
            except (UserError, OSError):  # it is being written or deleted, or is damaged, which loading it will say
                continue
        return sorted(states, key=lambda state: state.facts["time"])

    def delete(self, path: StatePath) -> None:
        if not self.folder(path).is_dir():
            raise UserError(f"There is no checkpoint at {path}.")
        discard(self.folder(path))

    def recover(self) -> None:
        """Clears away what a killed server left. A state that it was overwriting gets its name back."""
        for old in self._output.glob("*-train-*/*/.*.old"):
            folder = old.with_name(old.name[1:].removesuffix(".old"))
            if old.with_suffix(".partial").exists() and not folder.exists():
                old.rename(folder)
        for pattern in ("*-train-*/*/.*.old", "*-train-*/*/.*.partial"):
            for leftover in self._output.glob(pattern):
                shutil.rmtree(leftover, ignore_errors=True)

    def delete_expired(self) -> None:
        for state in self.states():
            expiry = state.facts["expires_at"]
            if expiry and datetime.fromisoformat(expiry) < datetime.now(UTC):
                self.delete(state.path)


def _by_name(adapter: Adapter, values: Tensor, suffix: str = "") -> dict[str, Tensor]:
    """Splits a tensor that is laid out as the adapter's weights are, and gives the parts peft's names."""
    matrices = Adapter(adapter.name, adapter.rank, adapter.scale, adapter.layers, values.detach()).matrices()
    return {
        f"base_model.model.{layer}.lora_{side}.weight{suffix}": matrix
        for layer, pair in matrices.items()
        for side, matrix in zip("AB", pair, strict=True)
    }
