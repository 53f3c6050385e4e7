"""A sequence classifier's logits for rows of token ids, from transformers or from vLLM's pooling runner."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import MODEL_FOR_MASKED_LM_MAPPING

from rlhf.config.schema import EngineConfig
from rlhf.distributed import groups
from rlhf.distributed.ranks import ALONE, Ranks
from rlhf.errors import UserError, first_line
from rlhf.inference.interface import EnginePlan
from rlhf.inference.padding import batches_of_like_length
from rlhf.inference.vllm import VllmEngine
from rlhf.inference.vllm_compat import import_vllm, is_native, start_llm_on_all_ranks
from rlhf.inference.vllm_options import device_arguments, with_user_options
from rlhf.models.load import to_device
from rlhf.types import Architecture, Model
from rlhf.utils.console import log


class HfClassifier:
    def __init__(self, model: Model, sharded_over: Ranks = ALONE) -> None:
        self.model, self._ranks = to_device(model.requires_grad_(False)), sharded_over
        self._pad_id = getattr(model.config.get_text_config(), "pad_token_id", None)

    @torch.no_grad()
    def logits(self, rows: Sequence[list[int]]) -> Tensor:
        """ZeRO-3 needs as many passes on every rank, so a rank that has fewer runs fillers."""
        logits = torch.empty(len(rows), self.model.config.num_labels)
        batches = list(batches_of_like_length(list(map(len, rows))))
        fillers = self._ranks.all_reduce_max(len(batches)) - len(batches)
        for indices in batches:
            logits[indices] = self._batch([rows[index] for index in indices]).float().cpu()
        for _ in range(fillers):
            self._batch([[0, 1]])
        return logits

    def _batch(self, rows: list[list[int]]) -> Tensor:
        pad, width = self._pad_id, max(map(len, rows))
        if pad is None:  # a decoder scores the last token that is not padding, so pad with a token that ends no row
            pad = next(token for token in itertools.count() if all(row[-1] != token for row in rows))
            self.model.config.get_text_config().pad_token_id = pad
        ids = torch.tensor([row + [pad] * (width - len(row)) for row in rows], device=groups.device())
        mask = ids.new_tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows])
        return self.model(input_ids=ids, attention_mask=mask).logits


class VllmClassifier:
    def __init__(
        self,
        path: str,
        saved: Architecture,
        dtype: torch.dtype,
        trust_remote_code: bool,
        config: EngineConfig,
        length: int,
        replica: Ranks,
    ) -> None:
        self._vllm = import_vllm()
        self._pad_id = getattr(saved.get_text_config(), "pad_token_id", None)
        self._is_decoder = type(saved) not in MODEL_FOR_MASKED_LM_MAPPING
        arguments = {"model": path, "runner": "pooling", "dtype": dtype, "trust_remote_code": trust_remote_code}
        VllmEngine.close_conflicting(config.tensor_parallel)
        for name in saved.architectures or ():
            if not (is_native(name) or is_native(name.replace("ForSequenceClassification", "ForCausalLM"))):
                raise UserError(f"vLLM does not implement {name}. Set rollout.engine=hf, which runs any classifier.")
        try:
            arguments |= device_arguments(
                saved, dtype, config, EnginePlan(length, is_batch_job=True), offloads=True, ranks=replica
            )
            self._llm = start_llm_on_all_ranks(with_user_options(arguments, config.vllm), replica)
        except Exception as error:  # a model or device that vLLM cannot run fails in many ways
            raise UserError(
                f"vLLM cannot run '{path}': {first_line(error):.300} Set rollout.engine=hf, which runs any classifier."
            ) from error
        log("Engine: vllm, pooling.")

    def logits(self, rows: Sequence[list[int]]) -> Tensor:
        prompts = [{"prompt_token_ids": self._without_padding(row)} for row in rows]
        as_logits = self._vllm.PoolingParams(use_activation=False)  # so `probs` holds logits
        outputs = self._llm.classify(prompts, pooling_params=as_logits, use_tqdm=False)
        return torch.tensor([output.outputs.probs for output in outputs])

    def _without_padding(self, row: list[int]) -> list[int]:
        """transformers scores a decoder at its last token that is not the pad token, which is often the EOS too."""
        while self._is_decoder and len(row) > 1 and row[-1] == self._pad_id:
            row = row[:-1]
        return row
