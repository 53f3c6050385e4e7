"""Generation through transformers' own forward pass, cache and logits processors, on the training weights."""

import inspect
import math
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field

import numpy
import torch
import transformers
from torch import Tensor
from transformers import Cache, LogitsProcessorList

from rlhf.config.schema import EngineConfig
from rlhf.distributed import groups
from rlhf.distributed.deepspeed_compat import gathered_model
from rlhf.errors import UserError
from rlhf.inference.draw import draw
from rlhf.inference.hf_attention import grouped_decoding
from rlhf.inference.interface import Finished, Offload, ScoreRequest
from rlhf.inference.padding import batches_of_like_length
from rlhf.inference.probe import mismatch_limit
from rlhf.inference.shared_weights import SharedWeights
from rlhf.inference.text import decode_after
from rlhf.models.experts import Routing, has_experts
from rlhf.models.finite import NOT_FINITE_OUTPUT
from rlhf.models.layers import base_model
from rlhf.models.load import context_length
from rlhf.models.multi_lora import AdapterBatch
from rlhf.models.vision import image_inputs, own_positions
from rlhf.types import Finish, Images, Model, PolicyWeights, Request, Sampling, Tokenizer, Trajectory
from rlhf.utils.transformers_compat import attention_implementation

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
    experts: list[numpy.ndarray] = field(default_factory=list)  # for each forward pass, those of its real tokens
    sampling_masks: list[numpy.ndarray] = field(default_factory=list)
    top_tokens: list[numpy.ndarray] = field(default_factory=list)


class HfEngine:
    """An `Engine` that runs any transformers model, a batch of requests at a time."""

    name = "hf"
    copies_weights = False
    shared: SharedWeights | None = None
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
        self._model, self._has_experts = model, has_experts(model)
        self._forward_parameters = set(inspect.signature(base_model(model).forward).parameters)
        self.max_length = context_length(model.config)
        self.max_logprob_gap = mismatch_limit(self._config, model)

    def load(self, weights: PolicyWeights, offload_model: Offload = nullcontext) -> None:
        """Takes the weights.

        This engine runs on the model's tensors, so there is nothing to send, verify or offload.
        """
        self._version = weights.version
        self._use_model(weights.model)  # this frees the previous checkpoint before the new one moves to the device
        if weights.files:
            self._use_model(self._on_device(weights.model))
            return
        if self._until_sleep is None:
            self._until_sleep = ExitStack()
            self._until_sleep.enter_context(gathered_model(self._model))
        if weights.overrides is not None:
            for tensor in self._model.state_dict(keep_vars=True).values():
                self._until_sleep.callback(setattr, tensor, "data", tensor.data)
                tensor.data = weights.overrides[id(tensor)].detach().to(tensor)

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
            options |= self._image_inputs(ids, [text.images for text in batch])
            logits = self._model(input_ids=ids, **options).logits
            for index, text, row in zip(indices, batch, logits[:, first - width :], strict=True):
                wanted = row[text.start - 1 - first : len(text.ids) - 1 - first].float()
                targets = ids.new_tensor(text.ids[text.start :])
                logprobs[index] = (wanted.gather(1, targets[:, None])[:, 0] - wanted.logsumexp(-1)).tolist()
        return [logprobs[index] for index in range(len(texts))]

    def _accepted_by_model(self, **options: object) -> dict[str, object]:
        return {name: value for name, value in options.items() if name in self._forward_parameters}

    def _image_inputs(self, ids: Tensor, of_rows: Sequence[Images | None]) -> dict[str, Tensor]:
        files = [file for images in of_rows if images for file in images.files]
        return image_inputs(self._model, ids, files) if files else {}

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
        keys = [(tuple(row.request.prompt_ids), row.request.images, row.request.adapter) for row in rows]
        distinct = list(dict.fromkeys(keys))
        prompts = [ids for ids, _, _ in distinct]
        width = max(map(len, prompts))
        # A row is padded with its own first token, so that the repetition penalty meets no new one.
        ids = torch.tensor([p[:1] * (width - len(p)) + p for p in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=device)
        inputs = self._image_inputs(ids, [images for _, images, _ in distinct])
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        if inputs and (own := own_positions(self._model, ids, mask, inputs)):
            positions = own[0]
        with AdapterBatch(self._model, [(adapter, 1) for _, _, adapter in distinct]).applied():
            logits, cache, experts = self._forward(ids, mask, positions, None, sampling, inputs)
        if inputs and cache is None:
            raise UserError("Images need an engine that keeps a cache. Set rollout.engine to hf or vllm.")
        prompt_of_row = [distinct.index(key) for key in keys]
        if experts is not None:
            for row, prompt in zip(rows, prompt_of_row, strict=True):
                row.experts.append(experts[prompt, -len(prompts[prompt]) :])
        ids, mask, logits = ids[prompt_of_row], mask[prompt_of_row], logits[prompt_of_row]
        positions = positions[..., prompt_of_row, :]
        place_in_cache = torch.tensor(prompt_of_row, device=device)
        processors, adapters = _logits_processors(sampling), self._adapters_of(rows)
        while True:
            seen = torch.where(mask.bool(), ids, ids[:, -1:])  # a repetition penalty must not count the padding
            chosen = _sample(rows, logits, processors(seen, logits), sampling)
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
            if len(kept) < len(rows):
                adapters = self._adapters_of(self._decoding)
            rows = self._decoding
            place_in_cache = torch.arange(len(kept), device=device)
            ids = torch.cat([ids, chosen], 1)[kept]
            mask = torch.cat([mask, torch.ones_like(chosen)], 1)[kept]
            positions = torch.cat([positions, positions[..., -1:] + 1], -1)[..., kept, :]  # a prompt ends in text
            with adapters.applied():
                logits, cache, experts = self._forward(ids, mask, positions, cache, sampling, {})
            if experts is not None:
                for row, own_experts in zip(rows, experts, strict=True):
                    row.experts.append(own_experts[-1:])

    def _adapters_of(self, rows: Sequence[_Row]) -> AdapterBatch:
        return AdapterBatch(self._model, [(row.request.adapter, 1) for row in rows])

    def _forward(
        self,
        ids: Tensor,
        mask: Tensor,
        positions: Tensor,
        cache: Cache | None,
        sampling: Sampling,
        of_images: dict[str, Tensor],
    ) -> tuple[Tensor, Cache | None, numpy.ndarray | None]:
        """The next token's logits, (rows, vocabulary); the cache for the next call; and each new token's experts."""
        new = slice(None) if cache is None else slice(-1, None)  # with no cache, the model reads every token again
        inputs = self._accepted_by_model(
            position_ids=positions[..., new], past_key_values=cache, use_cache=self.keeps_cache, logits_to_keep=1
        )
        routing, experts, wish = Routing(), None, self._has_experts and sampling.records_experts
        with (
            grouped_decoding(attention_implementation(self._model.config.get_text_config())),
            routing.watching(self._model, must_find_routers=wish is True) if wish else nullcontext(),
        ):
            output = self._model(input_ids=ids[:, new], attention_mask=mask, **inputs, **of_images)
        if routing.found_routers:
            experts = routing.chosen().unflatten(0, (len(ids), -1)).short().cpu().numpy()
        return output.logits[:, -1].float(), output.get("past_key_values") if self.keeps_cache else None, experts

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
    reported = (processed if sampling.is_reproducible else logits).log_softmax(-1)
    logprobs = reported.gather(1, chosen)
    for row, token, logprob in zip(rows, chosen[:, 0].tolist(), logprobs[:, 0].tolist(), strict=True):
        if math.isnan(logprob):
            raise UserError(NOT_FINITE_OUTPUT)
        row.tokens.append(token)
        row.logprobs.append(logprob)
    if sampling.records_mask:
        for row, is_kept in zip(rows, processed.isfinite().cpu().numpy(), strict=True):
            row.sampling_masks.append(is_kept.nonzero()[0].astype(numpy.int32))
    if sampling.records_top:
        top = reported.topk(sampling.records_top)
        for row, own in zip(rows, torch.stack([top.indices.float(), top.values], 1).cpu().numpy(), strict=True):
            row.top_tokens.append(own)
    return chosen


def _trajectory(row: _Row, finish: Finish) -> Trajectory:
    return Trajectory(
        row.request.prompt_ids,
        row.tokens,
        [True] * len(row.tokens),
        row.logprobs if row.request.logprobs else [],
        finish,
        row.versions,
        images=row.request.images,
        experts=numpy.concatenate(row.experts) if row.experts else None,
        sampling_masks=row.sampling_masks,
        top_tokens=row.top_tokens,
    )
