"""Sending weights to vLLM, and proving that they arrived."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from rlhf.dist.ranks import Ranks
from rlhf.engines.vllm_compat import adapter_fingerprint, model_of, visible_checksum, weights_fingerprint
from rlhf.errors import SyncError, some
from rlhf.models import weights as sources
from rlhf.models.weights import NamedTensors, Weight
from rlhf.types import Model

if TYPE_CHECKING:
    from rlhf.engines.vllm import VllmEngine

Fingerprint = dict[str, tuple[int, ...]]  # a checksum for each tensor-parallel rank


class WeightSync:
    """All the ranks of the replica make it, and call it, together."""

    def __init__(self, engine: "VllmEngine", replica: Ranks) -> None:
        self._engine = engine
        self._base = _Ledger(lambda: weights_fingerprint(model_of(engine.llm), engine.dtype), replica, fused=True)
        self._adapter = _Ledger(lambda: adapter_fingerprint(model_of(engine.llm)), replica, fused=False)

    def push(self, model: Model, base_is_current: bool = False, stand_ins: Mapping[int, Tensor] | None = None) -> None:
        engine = self._engine
        as_adapter = 0 < (sources.plain_adapter_rank(model) or 0) <= engine.adapter_rank
        try:
            if not (as_adapter and base_is_current and engine.holds_weights):
                self._push_base(sources.model_weights(model, merge=not as_adapter), stand_ins)
            if as_adapter:
                weights, sent = sources.adapter_weights(model), dict[str, int]()
                engine.send_adapter(self._checksummed(weights, stand_ins, sent))
                _check_names(weights, sent)
                self._adapter.verify(sent, exact=True)
        except (ValueError, KeyError, AttributeError, AssertionError) as error:  # how vLLM's loaders refuse
            raise SyncError(
                f"vLLM could not load the weights: {error!r:.400}. rollout.engine=hf needs no sync."
            ) from error
        engine.reset_prefix_cache()

    def _push_base(self, weights: list[Weight], stand_ins: Mapping[int, Tensor] | None) -> None:
        # A tied head is sent wherever vLLM has one: on CPU it is a packed copy, which would otherwise go stale.
        weights = [weight for weight in weights if not weight.tied or weight.name in self._base.seen]
        sent: dict[str, int] = {}
        receipt = self._engine.send_weights(self._checksummed(weights, stand_ins, sent))
        _check_names(weights, receipt.received)
        if receipt.unfilled:
            raise SyncError(f"The sync left vLLM's {some(receipt.unfilled)} without weights.")
        self._base.verify(sent, exact=not self._engine.is_quantized)

    def _checksummed(
        self, weights: list[Weight], stand_ins: Mapping[int, Tensor] | None, sent: dict[str, int]
    ) -> NamedTensors:
        inputs_first = {weight.name: weight.inputs_first for weight in weights}
        for name, tensor in sources.gather_weights(weights, stand_ins):
            as_loaded = tensor.to(self._engine.dtype) if tensor.is_floating_point() else tensor
            sent[name] = visible_checksum(as_loaded, inputs_first[name])
            yield name, tensor


def _check_names(weights: Sequence[Weight], received: Iterable[str]) -> None:
    if missing := sorted({weight.name for weight in weights} - set(received)):
        raise SyncError(f"vLLM never received {some(missing)}, so it would generate from stale weights.")


class _Ledger:
    """What was last sent, beside what the engine then held."""

    def __init__(self, read: Callable[[], dict[str, int]], replica: Ranks, fused: bool) -> None:
        self._read, self._replica, self._fused = read, replica, fused
        self._sent: dict[str, int] = {}
        self._destinations: dict[str, list[str]] = {}
        self.seen = self._gather_fingerprint()

    def _gather_fingerprint(self) -> Fingerprint:
        ranks = self._replica.all_gather(self._read())
        return {name: tuple(rank[name] for rank in ranks) for name in ranks[0]}

    def verify(self, sent: dict[str, int], exact: bool) -> None:
        """Whatever changed must have changed in the engine, and nothing may be zero there alone.

        Quantization can round a change away, so without `exact` only the second holds.
        """
        now, stale = self._gather_fingerprint(), []
        for name, checksum in sent.items():
            if name not in self._destinations:
                self._destinations[name] = (
                    _destinations(name, now, sent) if self._fused else [name] if name in now else []
                )
            destinations = self._destinations[name]
            changed = exact and checksum != self._sent.get(name, 0)
            unmoved = changed and all(now[destination] == self.seen[destination] for destination in destinations)
            if unmoved or (checksum and not any(any(now[destination]) for destination in destinations)):
                stale.append(name)
        if stale:
            raise SyncError(f"vLLM holds stale weights: by its own fingerprint, {some(stale)} did not arrive.")
        self._sent, self.seen = sent, now


def _destinations(name: str, engine_names: Iterable[str], sent_names: Mapping[str, int]) -> list[str]:
    """Where a tensor lands: under its own name, or in a fused one of the closest module, as q_proj in qkv_proj."""
    if name in engine_names:
        return [name]
    renamed = [other for other in engine_names if other not in sent_names]
    *path, kind = name.split(".")
    for depth in reversed(range(len(path) + 1)):
        prefix = "".join(f"{part}." for part in path[:depth])
        if nearby := [other for other in renamed if other.startswith(prefix)]:
            return [other for other in nearby if other.endswith(kind)] or nearby
    return list(engine_names)
