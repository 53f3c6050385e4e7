"""Sending weights to vLLM, and proving that they arrived."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from rlhf.dist.ranks import Ranks
from rlhf.engines.vllm_compat import adapter_fingerprint, model_of, visible_checksum, weights_fingerprint
from rlhf.errors import SyncError, some
from rlhf.models.weights import NamedTensors, Weight, adapter_weights, gather_weights, model_weights, plain_adapter_rank
from rlhf.types import Model

if TYPE_CHECKING:
    from rlhf.engines.vllm import VllmEngine

Fingerprint = dict[str, tuple[int, ...]]  # by vLLM's name for a tensor, its checksum on each tensor-parallel rank


class WeightSync:
    """Sends a model's weights to one engine. All the ranks of the replica construct and call it together."""

    def __init__(self, engine: "VllmEngine", replica: Ranks) -> None:
        self._engine = engine
        self._base = _Ledger(lambda: weights_fingerprint(model_of(engine.llm), engine.dtype), replica, fused=True)
        self._adapter = _Ledger(lambda: adapter_fingerprint(model_of(engine.llm)), replica, fused=False)

    def push(self, model: Model, base_is_current: bool = False, stand_ins: Mapping[int, Tensor] | None = None) -> None:
        """Sends LoRA as an adapter if the engine has a slot for it, and otherwise merged into the base weights.

        With `base_is_current`, the base weights are unchanged since the last push, and an adapter may go alone.
        """
        engine = self._engine
        rank = plain_adapter_rank(model) or 0
        as_adapter = 0 < rank <= engine.adapter_rank
        adapter_is_enough = as_adapter and base_is_current and engine.holds_weights
        try:
            if not adapter_is_enough:
                self._push_base(model_weights(model, merge=not as_adapter), stand_ins)
            if as_adapter:
                self._push_adapter(adapter_weights(model), stand_ins)
        except (ValueError, KeyError, AttributeError, AssertionError) as error:  # how vLLM's loaders refuse
            raise SyncError(
                f"vLLM could not load the weights: {error!r:.400}. Set rollout.engine=hf, which needs no weight sync."
            ) from error
        engine.reset_prefix_cache()

    def _push_base(self, weights: list[Weight], stand_ins: Mapping[int, Tensor] | None) -> None:
        # A tied head is sent wherever vLLM has one: on CPU it is a packed copy, which would otherwise go stale.
        weights = [weight for weight in weights if not weight.tied or weight.name in self._base.fingerprint]
        sent: dict[str, int] = {}
        receipt = self._engine.send_weights(self._checksummed(weights, stand_ins, sent))
        _check_names(weights, receipt.received)
        if receipt.unfilled:
            raise SyncError(f"The sync left vLLM's {some(receipt.unfilled)} without weights.")
        self._base.verify(sent, exact=not self._engine.is_quantized)

    def _push_adapter(self, weights: list[Weight], stand_ins: Mapping[int, Tensor] | None) -> None:
        sent: dict[str, int] = {}
        self._engine.send_adapter(self._checksummed(weights, stand_ins, sent))
        _check_names(weights, sent)
        self._adapter.verify(sent, exact=True)

    def _checksummed(
        self, weights: list[Weight], stand_ins: Mapping[int, Tensor] | None, sent: dict[str, int]
    ) -> NamedTensors:
        """Streams the weights, and records the checksum of each in `sent` as it passes."""
        inputs_first = {weight.name: weight.inputs_first for weight in weights}
        for name, tensor in gather_weights(weights, stand_ins):
            as_loaded = tensor.to(self._engine.dtype) if tensor.is_floating_point() else tensor
            sent[name] = visible_checksum(as_loaded, inputs_first[name])
            yield name, tensor


def _check_names(weights: Sequence[Weight], received: Iterable[str]) -> None:
    if missing := sorted({weight.name for weight in weights} - set(received)):
        raise SyncError(f"vLLM never received {some(missing)}, so it would generate from stale weights.")


class _Ledger:
    """The checksums of the tensors that were last sent, beside the fingerprint of what the engine then held."""

    def __init__(self, read: Callable[[], dict[str, int]], replica: Ranks, fused: bool) -> None:
        """`read` gives this rank's checksums. With `fused`, several sent tensors may share one of the engine's."""
        self._read, self._replica, self._fused = read, replica, fused
        self._sent: dict[str, int] = {}
        self._destinations: dict[str, list[str]] = {}
        self.fingerprint = self._gather_fingerprint()

    def _gather_fingerprint(self) -> Fingerprint:
        by_rank = self._replica.all_gather(self._read())
        return {name: tuple(checksums[name] for checksums in by_rank) for name in by_rank[0]}

    def verify(self, sent: dict[str, int], exact: bool) -> None:
        """A tensor that has changed must have changed in the engine, and a nonzero one must be nonzero there.

        Quantization can round a change away, so without `exact` only the second rule is checked.
        """
        before, after = self.fingerprint, self._gather_fingerprint()
        stale = []
        for name, checksum in sent.items():
            destinations = self._destinations_of(name, after, sent)
            must_change = exact and checksum != self._sent.get(name, 0)
            missed_a_change = must_change and all(after[each] == before[each] for each in destinations)
            is_wrongly_zero = checksum != 0 and not any(any(after[each]) for each in destinations)
            if missed_a_change or is_wrongly_zero:
                stale.append(name)
        if stale:
            raise SyncError(
                f"vLLM holds stale weights: the fingerprint of its tensors shows that {some(stale)} did not arrive."
            )
        self._sent, self.fingerprint = sent, after

    def _destinations_of(self, name: str, fingerprint: Fingerprint, sent: Mapping[str, int]) -> list[str]:
        """The engine's tensors in which the sent tensor `name` may land."""
        if name not in self._destinations:
            if name in fingerprint:
                self._destinations[name] = [name]
            elif self._fused:
                self._destinations[name] = _fused_destinations(name, fingerprint, sent)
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
