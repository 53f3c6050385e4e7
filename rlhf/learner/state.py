"""A learner's float32 weights and optimizer state on disk, by parameter name, so that any ranks can read them.

Each rank writes the parts that it owns, under the keys `NAME@START`, where START counts elements of the flattened
parameter. Nothing is gathered, and nothing is pickled.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlhf.distributed import groups
from rlhf.distributed.deepspeed_compat import MasterSlice, full_numel, gathered, master_slices, own_shard
from rlhf.errors import UserError
from rlhf.learner.bitsandbytes_compat import is_8bit, read_moment, scales_of, write_moment
from rlhf.learner.optimizers import OPTIMIZERS
from rlhf.utils.seeds import derive_seed, digest

if TYPE_CHECKING:
    from rlhf.learner.learner import Learner

_CHUNK = 1 << 22  # elements, which bounds the temporary tensors
_GOLDEN_RATIO = 2654435761  # 0.618... as a fraction of 2**32. Its multiples spread evenly.


@torch.no_grad()
def spread_masters(learner: "Learner", seed: int) -> None:
    """Move each float32 master weight to a random place among the values that round to its bfloat16 weight.

    From the middle, where loading leaves them all, no weight would change until its updates added up to half a
    bfloat16 step. From random places the share that changes is such that, on average, each update arrives whole.
    """
    for part in _own_parts(learner):
        first = part.start + derive_seed(seed, part.name) % 2**24  # by position, so the same in any layout
        for chunk in part.of(part.master).split(_CHUNK):
            places = torch.arange(first, first + len(chunk), device=chunk.device)
            low_bits = (places * _GOLDEN_RATIO % 2**32 >> 16).clamp_(min=1).int() - 2**15
            chunk.view(torch.int32).add_(low_bits * (chunk != 0))
            first += len(chunk)


@torch.no_grad()
def adopt_edits(learner: "Learner") -> None:
    """Copy the weights that the user has changed to the master weights, or the next update would undo the change."""
    learner.edits += 1
    parameters = dict(learner.trained_parameters())
    for part in _own_parts(learner):
        start = 0 if learner.zero_stage == 3 else part.start  # a ZeRO-3 shard holds this rank's part alone
        live = own_shard(parameters[part.name]).reshape(-1)[start : start + part.size]
        for master, edited in zip(part.of(part.master).split(_CHUNK), live.split(_CHUNK), strict=True):
            edited = edited.to(master.device)
            # A master weight that still rounds to the live weight keeps its extra precision.
            master.copy_(torch.where(master.to(edited.dtype) == edited, master, edited))


def save_state(learner: "Learner", folder: Path) -> None:
    folder.mkdir(exist_ok=True)  # without parents: every rank must see rank 0's folder
    if learner.zero_stage == 0 and groups.rank() > 0:  # every rank holds the same
        return
    optimizer, masters = learner.torch_optimizer, _parts_by_master(learner)

    def write(kind: str, tensors: dict[str, Tensor]) -> None:
        path = folder / f"{learner.role}.{kind}.{groups.rank()}.safetensors"
        save_file(tensors, path, {"updates": str(learner.updates)})

    write("weights", {_key(part): part.of(part.master).cpu() for part in _own_parts(learner)})
    for kind, keepers in _masters_by_state(learner).items() if learner.updates else ():
        tensors, scales = dict[str, Tensor](), dict[str, Tensor]()
        for master in filter(keepers.__contains__, masters):
            state = optimizer.state[master]
            values = read_moment(state, kind) if is_8bit(optimizer) else state[kind]
            tensors |= {_key(part): part.of(values).cpu() for part in masters[master]}
            if is_8bit(optimizer) and (own_scales := scales_of(state, kind)) is not None:
                scales[_layout_of(masters[master])] = own_scales.cpu()
        write(kind, tensors)
        if scales:
            write(f"{kind}_scales", scales)


def saved_updates(folder: Path, role: str) -> int:
    """Returns the number of updates that the optimizer had made when `save_state` wrote this folder."""
    try:
        with safe_open(folder / f"{role}.weights.0.safetensors", "pt") as file:
            return int(file.metadata()["updates"])
    except (OSError, SafetensorError, KeyError, TypeError):
        raise UserError(f"'{folder.parent}' is not a folder that Learner.save wrote, or is damaged.") from None


@torch.no_grad()
def load_state(learner: "Learner", folder: Path, updates: int, older_name: Callable[[str], str] = str) -> None:
    """Reads the files of `save_state`. A parameter that is not in them is looked for under its `older_name`."""
    parts, learner.updates = list(_own_parts(learner)), updates
    with _Saved(folder, learner.role, "weights", older_name) as saved:
        for name, parameter in learner.trained_parameters():
            whole = saved.read(name, 0, full_numel(parameter), is_whole=True)
            with gathered([parameter], write=True):
                parameter.data.copy_(whole.view_as(parameter))
        for part in parts:
            part.of(part.master).copy_(saved.read(part.name, part.start, part.size))
    if not updates:  # the optimizer had no state yet
        learner.torch_optimizer.state.clear()
        return
    optimizer, masters = learner.torch_optimizer, _parts_by_master(learner)
    for kind, keepers in _masters_by_state(learner).items():
        scales: dict[str, Tensor] = {}
        for path in folder.glob(f"{learner.role}.{kind}_scales.*.safetensors") if is_8bit(optimizer) else ():
            scales |= load_file(path)
        with _Saved(folder, learner.role, kind, older_name) as saved:
            for master in filter(keepers.__contains__, masters):
                if is_8bit(optimizer):
                    values = torch.zeros(master.numel())
                else:
                    optimizer.state[master]["step"] = torch.tensor(float(updates), device=master.device)
                    if kind not in optimizer.state[master]:
                        optimizer.state[master][kind] = torch.zeros_like(master)
                    values = optimizer.state[master][kind]
                for part in masters[master]:
                    part.of(values).copy_(saved.read(part.name, part.start, part.size))
                if is_8bit(optimizer):
                    write_moment(optimizer, master, kind, values, scales.get(_layout_of(masters[master])), updates)


def saved_names(folder: Path, role: str) -> set[str]:
    """The names of the parameters whose weights `save_state` wrote to this folder."""
    with _Saved(folder, role, "weights", str) as saved:
        return set(saved.parts)


def _key(part: MasterSlice) -> str:
    return f"{part.name}@{part.start}"


def _layout_of(parts: list[MasterSlice]) -> str:
    """A name for one master tensor, which another has only if the same weights lie in the same places."""
    places = [f"{_key(part)} {part.size} {part.offset} {part.master.numel()}".encode() for part in parts]
    return digest(places)


def _parts_by_master(learner: "Learner") -> dict[Tensor, list[MasterSlice]]:
    masters = defaultdict(list)
    for part in _own_parts(learner):
        masters[part.master].append(part)
    return masters


def _masters_by_state(learner: "Learner") -> dict[str, set[Tensor]]:
    """For each kind of the optimizer's state, this rank's master tensors that have it."""
    kind, optimizer = OPTIMIZERS[learner.settings.optimizer], learner.torch_optimizer
    matrices = {master for group in optimizer.param_groups if group.get("are_matrices") for master in group["params"]}
    others = set(_parts_by_master(learner)) - matrices
    return dict.fromkeys(kind.state_names, others) | dict.fromkeys(kind.matrix_state_names, matrices)


def _own_parts(learner: "Learner") -> Iterator[MasterSlice]:
    return master_slices(learner.engine, learner.torch_optimizer, learner.trained_parameters())


class _SavedPart(Protocol):
    """A tensor in a safetensors file, of which only the slices that are asked for are read."""

    def get_shape(self) -> list[int]: ...

    def __getitem__(self, span: slice) -> Tensor: ...


class _Saved(ExitStack):
    """One kind of tensor, from the files of all the ranks that wrote it."""

    def __init__(self, folder: Path, role: str, kind: str, older_name: Callable[[str], str]) -> None:
        super().__init__()
        self._older_name = older_name
        self._where = f"The {role}'s {kind} in '{folder}'"
        self._advice = "" if kind == "weights" else " Set train.optimizer to what that run had."
        self.parts: dict[str, dict[int, _SavedPart]] = defaultdict(dict)  # by name, then by start
        for path in folder.glob(f"{role}.{kind}.*.safetensors"):
            file = self.enter_context(safe_open(path, "pt"))
            for key in file.keys():  # noqa: SIM118
                name, _, start = key.rpartition("@")
                self.parts[name][int(start)] = file.get_slice(key)

    def read(self, name: str, start: int, size: int, is_whole: bool = False) -> Tensor:
        """`size` elements of a flattened parameter, from `start`. With `is_whole`, the saved one may have no more."""
        parts = self.parts[name] or self.parts[self._older_name(name)]
        spans = [(first, first + part.get_shape()[0], part) for first, part in sorted(parts.items())]
        found = [
            part[max(start - first, 0) : min(start + size, end) - first]
            for first, end, part in spans
            if first < start + size and end > start
        ]
        if sum(map(len, found)) != size or (is_whole and spans[-1][1] != size):
            raise UserError(f"{self._where} do not fit this run: {name} is missing or has another size.{self._advice}")
        return torch.cat(found)
