"""Sending weights to vLLM, and proving that they arrived."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING

from torch import Tensor

from rlhf.distributed.ranks import Ranks
from rlhf.errors import SyncError, first_few
from rlhf.inference.shared_weights import SharedWeights
from rlhf.inference.vllm_compat import adapter_fingerprint, model_of, renamer, visible_checksum, weights_fingerprint
from rlhf.inference.vllm_sharing_compat import not_shared
from rlhf.models.weights import (
    NamedTensors,
    Weight,
    adapter_weights,
    gather_weights,
    in_checkpoint_layout,
    model_weights,
    plain_adapter_rank,
)
from rlhf.types import Model

if TYPE_CHECKING:
    from rlhf.inference.vllm import VllmEngine

Fingerprint = dict[str, tuple[int, ...]]  # by vLLM's name for a tensor, its checksum on each tensor-parallel rank


class WeightSync:
    """Sends a model's weights to one engine. All the ranks of the replica construct and call it together."""

    def __init__(self, engine: "VllmEngine", replica: Ranks) -> None:
        self._engine = engine
        self._before_quantizing: dict[str, int] = {}
        self._renamed = renamer(model_of(engine.llm))
        self._base = Ledger(self._base_fingerprint, replica, self._renamed)
        self._adapter = Ledger(lambda: adapter_fingerprint(model_of(engine.llm)), replica, None)

    def _base_fingerprint(self) -> dict[str, int]:
        """Quantizing can round a change away, so a quantized tensor counts by what vLLM's quantizer was last given."""
        engine = self._engine
        return {} if engine.shared else weights_fingerprint(model_of(engine.llm), engine.dtype, self._before_quantizing)

    def push(self, model: Model, base_is_current: bool = False, overrides: Mapping[int, Tensor] | None = None) -> None:
        """Sends LoRA as an adapter if the engine has a slot for it, and otherwise merged into the base weights.

        With `base_is_current`, the base weights are unchanged since the last push, and an adapter may go alone.
        """
        engine = self._engine
        rank = plain_adapter_rank(model) or 0
        as_adapter = 0 < rank <= engine.adapter_rank
        adapter_is_enough = as_adapter and base_is_current and engine.holds_weights
        try:
            if engine.shared:
                self._check_shared(model, engine.shared)
            elif not adapter_is_enough:
                self._push_base(model, model_weights(model, merge=not as_adapter), overrides)
            if as_adapter:
                self._push_adapter(adapter_weights(model), overrides)
        except (ValueError, KeyError, AttributeError, AssertionError) as error:  # how vLLM's loaders refuse
            raise SyncError(
                f"vLLM could not load the weights: {error!r:.400}. Set rollout.engine=hf, which needs no weight sync."
            ) from error
        engine.reset_prefix_cache()

    def _check_shared(self, model: Model, shared: SharedWeights) -> None:
        """Nothing is sent, so this shows that the trainer and vLLM still have each tensor at one address."""
        if not shared.are_those_of(model):
            raise SyncError("The trainer's weights have moved from the memory that vLLM reads, which is now stale.")
        if stray := not_shared(model_of(self._engine.llm), shared):
            raise SyncError(f"vLLM no longer reads {first_few(stray)} from the trainer's memory.")

    def _push_base(self, model: Model, weights: list[Weight], overrides: Mapping[int, Tensor] | None) -> None:
        tied = {weight.name for weight in weights if weight.tied}

        def is_wanted(name: str) -> bool:
            # A tied head is sent wherever vLLM has one: on CPU it is a packed copy, which would otherwise go stale.
            is_tied = any(name.endswith(tied_name) for tied_name in tied)
            return self._renamed(name) in self._base.fingerprint if is_tied else self._renamed(name) is not None

        tensors = in_checkpoint_layout(model, gather_weights(weights, overrides))
        wanted = ((name, tensor) for name, tensor in tensors if is_wanted(name))
        sent: dict[str, int] = {}
        stream = self._checksummed(wanted, {weight.name for weight in weights if weight.inputs_first}, sent)
        receipt = self._engine.send_weights(stream)
        _check_names([*sent, *(name for name, _ in stream)], receipt.received)
        if receipt.unfilled:
            raise SyncError(f"The sync left vLLM's {first_few(receipt.unfilled)} without weights.")
        if receipt.not_kept:
            raise SyncError(f"vLLM holds stale weights: it quantized {first_few(receipt.not_kept)}, and kept others.")
        self._before_quantizing |= receipt.before_quantizing
        self._base.verify(sent)

    def _push_adapter(self, weights: list[Weight], overrides: Mapping[int, Tensor] | None) -> None:
        sent: dict[str, int] = {}
        self._engine.send_adapter(self._checksummed(gather_weights(weights, overrides), (), sent))
        _check_names([weight.name for weight in weights], sent)
        self._adapter.verify(sent)

    def _checksummed(self, tensors: NamedTensors, inputs_first: Collection[str], sent: dict[str, int]) -> NamedTensors:
        """Records the checksum of each tensor in `sent` as it passes."""
        for name, tensor in tensors:
            as_loaded = tensor.to(self._engine.dtype) if tensor.is_floating_point() else tensor
            is_transposed = any(tensor.endswith(name) for tensor in inputs_first)  # GPT-2's files lack a prefix
            sent[name] = visible_checksum(as_loaded, is_transposed)
            yield name, tensor


def _check_names(names: Iterable[str], received: Iterable[str]) -> None:
    if missing := sorted(set(names) - set(received)):
        raise SyncError(f"vLLM never received {first_few(missing)}, so it would generate from stale weights.")


class Ledger:
    """The checksums of the tensors that were last sent, beside the fingerprint of what the engine then held."""

    def __init__(
        self, read: Callable[[], dict[str, int]], replica: Ranks, renamed: Callable[[str], str | None] | None
    ) -> None:
        """`read` gives this rank's checksums. With `renamed`, several sent tensors may share one of the engine's."""
        self._read, self._replica, self._renamed = read, replica, renamed
        self.sent: dict[str, int] = {}
        self._destinations: dict[str, list[str]] = {}
        self.fingerprint = self._gather_fingerprint()

    def _gather_fingerprint(self) -> Fingerprint:
        by_rank = self._replica.all_gather(self._read())
        return {name: tuple(checksums[name] for checksums in by_rank) for name in by_rank[0]}

    def verify(self, sent: dict[str, int]) -> None:
        """A tensor that has changed must have changed in the engine, and a nonzero one must be nonzero there."""
        before, after = self.fingerprint, self._gather_fingerprint()
        stale = []
        for name, checksum in sent.items():
            destinations = self._destinations_of(name, after, sent)
            must_change = checksum != self.sent.get(name, 0)
            missed_a_change = must_change and all(
                after[destination] == before[destination] for destination in destinations
            )
            is_wrongly_zero = checksum != 0 and not any(any(after[destination]) for destination in destinations)
            if missed_a_change or is_wrongly_zero:
                stale.append(name)
        if stale:
            raise SyncError(
                f"vLLM holds stale weights: their fingerprint shows that {first_few(stale)} did not arrive."
            )
        self.sent, self.fingerprint = sent, after

    def _destinations_of(self, name: str, fingerprint: Fingerprint, sent: Mapping[str, int]) -> list[str]:
        """The engine's tensors in which the sent tensor `name` may land."""
        if name not in self._destinations:
            own_name = (self._renamed(name) if self._renamed else None) or name
            if own_name in fingerprint:
                self._destinations[name] = [own_name]
            elif self._renamed:
                self._destinations[name] = _fused_destinations(own_name, fingerprint, sent)
            else:
                self._destinations[name] = []
        return self._destinations[name]


def _fused_destinations(name: str, engine_names: Iterable[str], sent_names: Mapping[str, int]) -> list[str]:
    """A tensor that vLLM has no name for lands in a fused tensor of the closest module, as q_proj does in qkv_proj."""
    renamed = [other for other in engine_names if other not in sent_names]
    *path, kind = name.split(".")
    for depth in reversed(range(len(path) + 1)):
        prefix = "".join(f"{part}." for part in path[:depth])
        if nearby := [other for other in renamed if other.startswith(prefix)]:
            return [other for other in nearby if other.endswith(kind)] or nearby
    return list(engine_names)
