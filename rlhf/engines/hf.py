"""Generation through transformers' own forward pass, cache and logits processors, on the training weights."""

import inspect
import math
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

from rlhf.config.schema import EngineConfig
from rlhf.dist import groups
from rlhf.dist.deepspeed_compat import gathered_model
from rlhf.engines.draw import draw
from rlhf.engines.hf_attention import grouped_decoding
from rlhf.engines.interface import Finished, Offload, ScoreRequest
from rlhf.engines.padding import batches_of_like_length
from rlhf.engines.probe import gap_limit
from rlhf.engines.text import decode_after
from rlhf.errors import UserError
from rlhf.models.finite import NOT_FINITE_OUTPUT
from rlhf.models.load import context_length
from rlhf.models.lora import base_model
from rlhf.transformers_compat import attention_implementation
from rlhf.types import Finish, Model, PolicyWeights, Request, Sampling, Tokenizer, Trajectory

BATCH_ROWS = 64


@dataclass
class _Row:
    key: Hashable
    request: Request
    generator: torch.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int | None] = field(default_factory=list)


class HfEngine:
    name = "hf"
    copies_weights = False
    is_closed = False
    keeps_cache = True

    def __init__(self, model: Model, tokenizer: Tokenizer, config: EngineConfig) -> None:
        self._tokenizer, self._config = tokenizer, config
        self._version: int | None = None
        self._until_sleep: ExitStack | None = None
        self._waiting: deque[_Row] = deque()
        self._running: Iterator[Finished] = iter(())
        self._use_model(model)

    def _use_model(self, model: Model) -> None:
        self._model = model
        self._accepted = set(inspect.signature(base_model(model).forward).parameters)
        self.max_length = context_length(model.config)
        self.max_logprob_gap = gap_limit(self._config, model)

    def load(self, weights: PolicyWeights, offload_model: Offload = nullcontext) -> None:
        """It runs on the model's own tensors, so there is nothing to send or to verify, and they stay in place."""
        self._version = weights.version
        self._use_model(weights.model)  # which lets go of the last checkpoint before this one takes the device
        if weights.files:
            self._use_model(self._on_device(weights.model))
            return
        if self._until_sleep is None:
            self._until_sleep = ExitStack()
            self._until_sleep.enter_context(gathered_model(self._model))
        if weights.stand_ins is not None:
            for tensor in self._model.state_dict(keep_vars=True).values():
                self._until_sleep.callback(setattr, tensor, "data", tensor.data)
                tensor.data = weights.stand_ins[id(tensor)].detach().to(tensor)

    def _on_device(self, model: Model) -> Model:
        return model.to(groups.device())

    def sleep(self) -> None:
        undo, self._until_sleep = self._until_sleep, None
        if undo:
            undo.close()

    def close(self) -> None:
        self.is_closed = True

    def submit(self, key: Hashable, request: Request) -> None:
        self._waiting.append(_Row(key, request, torch.Generator().manual_seed(request.seed)))

    def advance(self) -> Finished:
        finished = next(self._running, None)
        if finished is None and self._waiting:
            self._running = self._decode(self._next_batch())
            finished = next(self._running)
        return finished or []

    def abort(self) -> None:
        self._waiting.clear()
        self._running = iter(())

    @torch.no_grad()
    def score(self, texts: Sequence[ScoreRequest]) -> list[list[float]]:
        device, logprobs = base_model(self._model).device, dict[int, list[float]]()
        for indices in batches_of_like_length([len(text.ids) for text in texts]):
            batch = [texts[index] for index in indices]
            width, first = len(batch[0].ids) - 1, min(text.start for text in batch) - 1
            # Padding follows every real token, so a causal model needs no mask.
            ids = torch.tensor([text.ids[:-1] + [0] * (width + 1 - len(text.ids)) for text in batch], device=device)
            options = {"use_cache": False, "logits_to_keep": width - first}
            logits = self._model(input_ids=ids, **{k: v for k, v in options.items() if k in self._accepted}).logits
            for index, text, row in zip(indices, batch, logits[:, first - width :], strict=True):
                own = row[text.start - 1 - first : len(text.ids) - 1 - first].float()
                targets = ids.new_tensor(text.ids[text.start :])
                logprobs[index] = (own.gather(1, targets[:, None])[:, 0] - own.logsumexp(-1)).tolist()
        return [logprobs[index] for index in range(len(texts))]

    def _next_batch(self) -> list[_Row]:
        """Rows that sample alike, and whose prompts are of like length."""
        settings = self._waiting[0].request.sampling.with_any_length()
        alike = [row for row in self._waiting if row.request.sampling.with_any_length() == settings]
        batch = sorted(alike, key=lambda row: len(row.request.prompt_ids))[:BATCH_ROWS]
        taken = set(map(id, batch))
        self._waiting = deque(row for row in self._waiting if id(row) not in taken)
        return batch

    @torch.no_grad()
    def _decode(self, rows: list[_Row]) -> Iterator[Finished]:
        """One token a turn. Each distinct prompt is run once, and a row leaves the batch as it ends."""
        device, sampling = base_model(self._model).device, rows[0].request.sampling
        prompts = list(dict.fromkeys(tuple(row.request.prompt_ids) for row in rows))
        width = max(map(len, prompts))
        # A row is padded with its own first token, so that the repetition penalty meets no new one.
        ids = torch.tensor([p[:1] * (width - len(p)) + p for p in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=device)
        logits, cache = self._forward(ids, mask, None)
        kept, warpers = [prompts.index(tuple(row.request.prompt_ids)) for row in rows], _warpers(sampling)
        ids, mask, logits = ids[kept], mask[kept], logits[kept]
        sources = torch.tensor(kept, device=device)  # of each row, in the cache
        while True:
            chosen = _sample(rows, logits, warpers(ids, logits), sampling)
            for row in rows:
                row.versions.append(self._version)
            ends = list(map(self._end, rows))
            yield [(row.key, _trajectory(row, end)) for row, end in zip(rows, ends, strict=True) if end]
            kept = [index for index, end in enumerate(ends) if end is None]
            if not kept:
                return
            if cache is not None and (len(kept) < len(rows) or len(rows[0].tokens) == 1):
                cache.reorder_cache(sources[kept])
            rows, sources = [rows[index] for index in kept], torch.arange(len(kept), device=device)
            ids, mask = torch.cat([ids, chosen], 1)[kept], torch.cat([mask, torch.ones_like(chosen)], 1)[kept]
            logits, cache = self._forward(ids, mask, cache)

    def _forward(self, ids: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        new = slice(None) if cache is None else slice(-1, None)  # a model that keeps no cache reads it all again
        optional = {
            "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, new],
            "past_key_values": cache,
            "use_cache": True,
            "logits_to_keep": 1,
        }
        inputs = {name: value for name, value in optional.items() if name in self._accepted}
        with grouped_decoding(attention_implementation(base_model(self._model))):
            output = self._model(input_ids=ids[:, new], attention_mask=mask, **inputs)
        return output.logits[:, -1].float(), output.get("past_key_values") if self.keeps_cache else None

    def _end(self, row: _Row) -> Finish | None:
        sampling = row.request.sampling
        if row.tokens[-1] in sampling.eos_ids:
            return "eos"
        if sampling.stop:
            text = decode_after(self._tokenizer, row.request.prompt_ids, row.tokens)
            if any(string in text for string in sampling.stop):
                return "stop"
        return "length" if len(row.tokens) >= sampling.max_tokens else None


def _warpers(sampling: Sampling) -> Any:
    warpers: Any = transformers.LogitsProcessorList()
    if sampling.repetition_penalty != 1:
        warpers.append(transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)))
    if sampling.temperature not in (0, 1):
        warpers.append(transformers.TemperatureLogitsWarper(float(sampling.temperature)))
    if sampling.top_k > 0:
        warpers.append(transformers.TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        warpers.append(transformers.TopPLogitsWarper(sampling.top_p))
    return warpers


def _sample(rows: list[_Row], logits: Tensor, warped: Tensor, sampling: Sampling) -> Tensor:
    """Adds a token to each row, drawn from that row's own seed."""
    if sampling.temperature == 0:
        chosen = warped.argmax(-1, keepdim=True)
    else:
        chosen = draw(warped.softmax(-1), [row.generator for row in rows])[:, None]
    logprobs = (warped if sampling.is_plain_softmax else logits).log_softmax(-1).gather(1, chosen)
    for row, token, logprob in zip(rows, chosen[:, 0].tolist(), logprobs[:, 0].tolist(), strict=True):
        if math.isnan(logprob):
            raise UserError(NOT_FINITE_OUTPUT)
        row.tokens.append(token)
        row.logprobs.append(logprob)
    return chosen


def _trajectory(row: _Row, finish: Finish) -> Trajectory:
    logprobs = row.logprobs if row.request.logprobs else []
    return Trajectory(row.request.prompt_ids, row.tokens, [True] * len(row.tokens), logprobs, finish, row.versions)
