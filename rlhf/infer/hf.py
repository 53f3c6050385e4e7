"""Generation through transformers, on the training weights themselves."""

import random
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import transformers
from torch import Tensor

from rlhf.dist.shards import unsharded
from rlhf.infer.engine import decode_after
from rlhf.models.load import context_length
from rlhf.models.lora import base_model
from rlhf.types import Finish, Request, Sampling, Trajectory

BATCH_ROWS = 64


class HfEngine:
    name = "hf"
    closed = False

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._awake = ExitStack()
        self.max_length = context_length(model.config)

    def wake_weights(self) -> None:
        self._awake.enter_context(unsharded(self._model))

    def wake_cache(self) -> None:
        """transformers allocates its cache as it generates."""

    def sleep(self) -> None:
        self._awake.close()

    def close(self) -> None:
        self.closed = True

    def generate(self, requests: Sequence[Request]) -> list[Trajectory]:
        alike: dict[Sampling, list[int]] = defaultdict(list)
        for index in sorted(range(len(requests)), key=lambda i: len(requests[i].prompt_ids)):
            alike[requests[index].sampling].append(index)
        done: dict[int, Trajectory] = {}
        for indices in alike.values():
            for start in range(0, len(indices), BATCH_ROWS):
                batch = indices[start : start + BATCH_ROWS]
                done.update(zip(batch, self._generate_batch([requests[i] for i in batch]), strict=True))
        return [done[index] for index in range(len(requests))]

    @torch.no_grad()
    def _generate_batch(self, requests: list[Request]) -> list[Trajectory]:
        inner, prompts = base_model(self._model), [request.prompt_ids for request in requests]
        width = max(map(len, prompts))
        # A row is padded with its own first token, so that the repetition penalty meets no new one.
        ids = torch.tensor([p[:1] * (width - len(p)) + p for p in prompts], device=inner.device)
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=inner.device)
        sampler = _Sampler(requests, self._tokenizer)
        # The checkpoint's own generation settings would otherwise fill in whatever we leave unset.
        checkpoint_settings, inner.generation_config = inner.generation_config, transformers.GenerationConfig()
        try:
            self._model.generate(
                input_ids=ids,
                attention_mask=mask,
                max_new_tokens=requests[0].sampling.max_tokens,
                do_sample=False,
                use_cache=True,
                synced_gpus=False,
                logits_processor=[sampler],
                stopping_criteria=[
                    lambda *_, **__: torch.tensor([f is not None for f in sampler.ends], device=ids.device)
                ],
            )
        finally:
            inner.generation_config = checkpoint_settings
        return [
            Trajectory(
                request.prompt_ids, tokens, [True] * len(tokens), logprobs if request.logprobs else [], end or "length"
            )
            for request, tokens, logprobs, end in zip(
                requests, sampler.tokens, sampler.logprobs, sampler.ends, strict=True
            )
        ]


class _Sampler(transformers.LogitsProcessor):
    """Draws each row's token from that row's own seed, and leaves greedy decoding no other choice."""

    def __init__(self, requests: list[Request], tokenizer: Any) -> None:
        self._requests, self._tokenizer = requests, tokenizer
        self._sampling = sampling = requests[0].sampling
        self._generators = [random.Random(request.seed) for request in requests]
        self._warpers: Any = transformers.LogitsProcessorList()
        if sampling.repetition_penalty != 1:
            self._warpers.append(transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)))
        if sampling.temperature not in (0, 1):
            self._warpers.append(transformers.TemperatureLogitsWarper(float(sampling.temperature)))
        if sampling.top_k > 0:
            self._warpers.append(transformers.TopKLogitsWarper(sampling.top_k))
        if sampling.top_p < 1:
            self._warpers.append(transformers.TopPLogitsWarper(sampling.top_p))
        self.tokens: list[list[int]] = [[] for _ in requests]
        self.logprobs: list[list[float]] = [[] for _ in requests]
        self.ends: list[Finish | None] = [None] * len(requests)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        warped = self._warpers(input_ids, scores)
        if self._sampling.temperature == 0:
            chosen = warped.argmax(-1, keepdim=True)
        else:
            cumulative = warped.softmax(-1).cumsum(-1, dtype=torch.float64)
            draws = cumulative.new_tensor([[generator.random()] for generator in self._generators])
            chosen = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True).clamp(
                max=scores.shape[1] - 1
            )
        logprobs = (warped if self._sampling.is_plain_softmax else scores).log_softmax(-1).gather(1, chosen)
        for row, (token, logprob) in enumerate(zip(chosen[:, 0].tolist(), logprobs[:, 0].tolist(), strict=True)):
            if self.ends[row] is None:
                self.tokens[row].append(token)
                self.logprobs[row].append(logprob)
                self.ends[row] = self._end(row)
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen, 0.0)

    def _end(self, row: int) -> Finish | None:
        tokens, stop = self.tokens[row], self._sampling.stop
        if tokens[-1] in self._sampling.eos_ids:
            return "eos"
        if stop:
            text = decode_after(self._tokenizer, self._requests[row].prompt_ids, tokens, skip_special_tokens=False)
            if any(string in text for string in stop):
                return "stop"
        return None
