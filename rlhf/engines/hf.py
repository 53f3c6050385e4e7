"""Generation through transformers' own forward pass, cache and logits processors, on the training weights."""

import inspect
import math
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field

import torch
import transformers
from torch import Tensor
from transformers import Cache, LogitsProcessorList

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
    """One request, and what has been sampled for it so far."""

    key: Hashable
    request: Request
    generator: torch.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int | None] = field(default_factory=list)


class HfEngine:
    """An `Engine` that runs any transformers model, a batch of requests at a time."""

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
        self._decoding: list[_Row] = []  # the rows of the running batch that have not ended
        self._use_model(model)

    def _use_model(self, model: Model) -> None:
        self._model = model
        self._forward_parameters = set(inspect.signature(base_model(model).forward).parameters)
        self.max_length = context_length(model.config)
        self.max_logprob_gap = gap_limit(self._config, model)

    def load(self, weights: PolicyWeights, offload_model: Offload = nullcontext) -> None:
        """This engine runs on the model's tensors, so there is nothing to send or verify, and nothing is offloaded."""
        self._version = weights.version
        self._use_model(weights.model)  # this frees the previous checkpoint before the new one moves to the device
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

    def pause(self) -> Finished:
        paused: Finished = [(row.key, _trajectory(row, "length")) for row in self._decoding]
        self.abort()
        return paused

    def abort(self) -> None:
        self._waiting.clear()
        self._running, self._decoding = iter(()), []

    @torch.no_grad()
    def score(self, texts: Sequence[ScoreRequest]) -> list[list[float]]:
        device = base_model(self._model).device
        logprobs: dict[int, list[float]] = {}
        for indices in batches_of_like_length([len(text.ids) for text in texts]):
            batch = [texts[index] for index in indices]
            width = len(batch[0].ids) - 1  # the longest text comes first, and its last token predicts nothing
            first = min(text.start for text in batch) - 1  # the first position whose logits are needed
            # Padding follows every real token, so a causal model needs no mask.
            ids = torch.tensor([text.ids[:-1] + [0] * (width + 1 - len(text.ids)) for text in batch], device=device)
            options = self._accepted_by_model(use_cache=False, logits_to_keep=width - first)
            logits = self._model(input_ids=ids, **options).logits
            for index, text, row in zip(indices, batch, logits[:, first - width :], strict=True):
                wanted = row[text.start - 1 - first : len(text.ids) - 1 - first].float()
                targets = ids.new_tensor(text.ids[text.start :])
                logprobs[index] = (wanted.gather(1, targets[:, None])[:, 0] - wanted.logsumexp(-1)).tolist()
        return [logprobs[index] for index in range(len(texts))]

    def _accepted_by_model(self, **options: object) -> dict[str, object]:
        return {name: value for name, value in options.items() if name in self._forward_parameters}

    def _next_batch(self) -> list[_Row]:
        """Takes waiting rows that have the same sampling settings: by priority, and then the shortest prompts first."""
        settings = self._waiting[0].request.sampling.without_max_tokens()
        alike = [row for row in self._waiting if row.request.sampling.without_max_tokens() == settings]
        batch = sorted(alike, key=lambda row: (row.request.priority, len(row.request.prompt_ids)))[:BATCH_ROWS]
        taken = set(map(id, batch))
        self._waiting = deque(row for row in self._waiting if id(row) not in taken)
        return batch

    @torch.no_grad()
    def _decode(self, rows: list[_Row]) -> Iterator[Finished]:
        """Yields after each token. Each distinct prompt is run once, and a row leaves the batch as it ends."""
        device, sampling = base_model(self._model).device, rows[0].request.sampling
        prompts = list(dict.fromkeys(tuple(row.request.prompt_ids) for row in rows))
        width = max(map(len, prompts))
        # A row is padded with its own first token, so that the repetition penalty meets no new one.
        ids = torch.tensor([p[:1] * (width - len(p)) + p for p in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=device)
        logits, cache = self._forward(ids, mask, None)
        prompt_of_row = [prompts.index(tuple(row.request.prompt_ids)) for row in rows]
        ids, mask, logits = ids[prompt_of_row], mask[prompt_of_row], logits[prompt_of_row]
        place_in_cache = torch.tensor(prompt_of_row, device=device)
        processors = _logits_processors(sampling)
        while True:
            chosen = _sample(rows, logits, processors(ids, logits), sampling)
            for row in rows:
                row.versions.append(self._version)
            finishes = [self._finish(row) for row in rows]
            kept = [index for index, finish in enumerate(finishes) if finish is None]
            self._decoding = [rows[index] for index in kept]
            yield [(row.key, _trajectory(row, finish)) for row, finish in zip(rows, finishes, strict=True) if finish]
            if not kept:
                return
            is_first_token = len(rows[0].tokens) == 1  # the cache still has a row for each prompt, not each sample
            if cache is not None and (is_first_token or len(kept) < len(rows)):
                cache.reorder_cache(place_in_cache[kept])
            rows = self._decoding
            place_in_cache = torch.arange(len(kept), device=device)
            ids = torch.cat([ids, chosen], 1)[kept]
            mask = torch.cat([mask, torch.ones_like(chosen)], 1)[kept]
            logits, cache = self._forward(ids, mask, cache)

    def _forward(self, ids: Tensor, mask: Tensor, cache: Cache | None) -> tuple[Tensor, Cache | None]:
        """The next token's logits for each row, (rows, vocabulary), and the cache for the next call."""
        new = slice(None) if cache is None else slice(-1, None)  # with no cache, the model reads every token again
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, new]
        inputs = self._accepted_by_model(
            position_ids=positions, past_key_values=cache, use_cache=True, logits_to_keep=1
        )
        with grouped_decoding(attention_implementation(base_model(self._model))):
            output = self._model(input_ids=ids[:, new], attention_mask=mask, **inputs)
        return output.logits[:, -1].float(), output.get("past_key_values") if self.keeps_cache else None

    def _finish(self, row: _Row) -> Finish | None:
        """Why the row has ended, or None if it goes on."""
        sampling = row.request.sampling
        if row.tokens[-1] in sampling.eos_ids:
            return "eos"
        if sampling.stop:
            text = decode_after(self._tokenizer, row.request.prompt_ids, row.tokens)
            if any(string in text for string in sampling.stop):
                return "stop"
        return "length" if len(row.tokens) >= sampling.max_tokens else None


def _logits_processors(sampling: Sampling) -> LogitsProcessorList:
    processors = LogitsProcessorList()
    if sampling.repetition_penalty != 1:
        processors.append(transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)))
    if sampling.temperature not in (0, 1):
        processors.append(transformers.TemperatureLogitsWarper(float(sampling.temperature)))
    if sampling.top_k > 0:
        processors.append(transformers.TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        processors.append(transformers.TopPLogitsWarper(sampling.top_p))
    return processors


def _sample(rows: list[_Row], logits: Tensor, processed: Tensor, sampling: Sampling) -> Tensor:
    """Adds a token to each row, drawn with that row's generator. Returns the tokens, (rows, 1)."""
    if sampling.temperature == 0:
        chosen = processed.argmax(-1, keepdim=True)
    else:
        chosen = draw(processed.softmax(-1), [row.generator for row in rows])[:, None]
    reported = processed if sampling.is_plain_softmax else logits
    logprobs = reported.log_softmax(-1).gather(1, chosen)
    for row, token, logprob in zip(rows, chosen[:, 0].tolist(), logprobs[:, 0].tolist(), strict=True):
        if math.isnan(logprob):
            raise UserError(NOT_FINITE_OUTPUT)
        row.tokens.append(token)
        row.logprobs.append(logprob)
    return chosen


def _trajectory(row: _Row, finish: Finish) -> Trajectory:
    logprobs = row.logprobs if row.request.logprobs else []
    return Trajectory(row.request.prompt_ids, row.tokens, [True] * len(row.tokens), logprobs, finish, row.versions)
