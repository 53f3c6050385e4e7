"""AdapterSlots: the adapters that requests bring with them, in vLLM's fixed number of slots."""

from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING

from rlhf.distributed.ranks import Ranks
from rlhf.inference import vllm_compat
from rlhf.inference.vllm_sync import Ledger
from rlhf.types import Adapter

if TYPE_CHECKING:
    from vllm import LLM
    from vllm.lora.request import LoRARequest


class AdapterSlots:
    """Loads an adapter when a request first needs it, in place of the one that has been unused for longest.

    All the ranks of the replica construct and call it together.
    """

    def __init__(self, llm: "LLM", replica: Ranks) -> None:
        self._llm, self._config = llm, llm.llm_engine.vllm_config.lora_config
        read = partial(vllm_compat.adapter_fingerprint, vllm_compat.model_of(llm))
        self._ledgers = [Ledger(partial(read, slot), replica, None) for slot in range(self._config.max_loras)]
        self._loaded: dict[str, LoRARequest] = {}  # by the adapter's name, the most recently used last
        self._loads = 0

    def has_room(self, adapter: Adapter, in_use: Collection[str]) -> bool:
        return adapter.name in self._loaded or len(in_use) < len(self._ledgers)

    def request_for(self, adapter: Adapter, in_use: Collection[str]) -> "LoRARequest":
        """Returns what tells vLLM to use the adapter. `in_use` names the adapters of the running requests."""
        self._loaded[adapter.name] = self._loaded.pop(adapter.name, None) or self._load(adapter, in_use)
        return self._loaded[adapter.name]

    def _load(self, adapter: Adapter, in_use: Collection[str]) -> "LoRARequest":
        from vllm.lora.request import LoRARequest

        if len(self._loaded) == len(self._ledgers):
            oldest = next(name for name in self._loaded if name not in in_use)
            self._llm.llm_engine.remove_lora(self._loaded.pop(oldest).lora_int_id)
        self._loads += 1  # a new id and a new name, since the prefix cache goes by the name
        tensors = {}
        for layer, (a, b) in adapter.matrices().items():
            tensors[f"{layer}.lora_A.weight"] = a.to(self._config.lora_dtype)
            tensors[f"{layer}.lora_B.weight"] = (adapter.scale * b).to(self._config.lora_dtype)
        vllm_compat.load_adapter(self._llm, self._loads, self._config.max_lora_rank, iter(tensors.items()))

        ledger = self._ledgers[vllm_compat.slot_of(self._llm, self._loads)]
        sent = {name: vllm_compat.visible_checksum(tensor, inputs_first=False) for name, tensor in tensors.items()}
        ledger.verify(dict.fromkeys(ledger.sent, 0) | sent)  # what only the slot's last adapter had must be gone
        return LoRARequest(f"adapter-{self._loads}", self._loads, lora_path="unused, since the adapter is loaded")
