"""A sequence classifier as the reward, with its own tokenizer and chat template."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from rlhf.config.schema import RewardConfig
from rlhf.console import warn
from rlhf.dist import groups
from rlhf.errors import UserError, nearest
from rlhf.models.load import context_length, load_model, load_model_config, load_tokenizer
from rlhf.types import Prompt, Sample

BATCH_TOKENS = 4096


class ClassifierReward:
    """Checks its settings when made, and takes memory only in `load`."""

    def __init__(self, config: RewardConfig, trust_remote_code: bool) -> None:
        assert config.model
        self._path, self._trust_remote_code = config.model, trust_remote_code
        model_config = load_model_config("reward.model", self._path, trust_remote_code)
        kinds = model_config.architectures or []
        if any(kind.endswith(("ForCausalLM", "LMHeadModel", "ForMaskedLM")) for kind in kinds):
            raise UserError(f"reward.model: '{self._path}' is a {kinds[0]}, with no trained head to score with.")
        self._label = _label_index(config, model_config.id2label)
        self._tokenizer = load_tokenizer("reward.model", self._path, trust_remote_code)
        self._tokenizer.truncation_side = "left"  # the response is at the end
        self._limit = min(self._tokenizer.model_max_length, context_length(model_config) or 1 << 30)
        self._pad_id = getattr(model_config.get_text_config(), "pad_token_id", None)
        has_template = bool(self._tokenizer.chat_template)
        self._input = config.input if config.input != "auto" else "chat" if has_template else "text"
        if self._input == "chat" and not has_template:
            raise UserError(f"reward.input is chat, but '{self._path}' has no chat template. Use text or response.")
        self._warned = False

    def load(self, dtype: torch.dtype) -> None:
        model = load_model(
            AutoModelForSequenceClassification, "reward.model", self._path, dtype, self._trust_remote_code
        )
        self.model = model.requires_grad_(False).to(groups.device())

    def __call__(self, prompts: Sequence[Prompt], samples: Sequence[Sample], state: Any) -> list[float | None]:
        rows = [self._encode(prompt, sample.text) for prompt, sample in zip(prompts, samples, strict=True)]
        scores: list[float | None] = [None] * len(rows)  # a text of no tokens stays unscored
        waiting = sorted((index for index, row in enumerate(rows) if row), key=lambda index: -len(rows[index]))
        while waiting:
            size = max(BATCH_TOKENS // len(rows[waiting[0]]), 1)
            batch, waiting = waiting[:size], waiting[size:]
            for index, score in zip(batch, self._score([rows[index] for index in batch]), strict=True):
                scores[index] = score
        return scores

    def _encode(self, prompt: Prompt, response: str) -> list[int]:
        if self._input == "chat":
            chat = (
                [{"role": "user", "content": prompt.content}] if isinstance(prompt.content, str) else [*prompt.content]
            )
            prefill = chat.pop()["content"] if chat[-1]["role"] == "assistant" else ""
            chat.append({"role": "assistant", "content": prefill + response})
            text = self._tokenizer.apply_chat_template(chat, tokenize=False)
        else:
            text = prompt.text + response if self._input == "text" else response
        special = self._input != "chat"
        ids = self._tokenizer.encode(text, add_special_tokens=special)
        if len(ids) <= self._limit:
            return ids
        if not self._warned:
            warn(f"'{self._path}' reads {self._limit} tokens. Longer texts, as for {prompt.row}, lose their start.")
            self._warned = True
        return self._tokenizer.encode(text, add_special_tokens=special, truncation=True, max_length=self._limit)

    @torch.no_grad()
    def _score(self, rows: list[list[int]]) -> list[float]:
        pad, width = self._pad_id, len(rows[0])
        if pad is None:  # a decoder scores the last token that is not padding, so pad with one that ends no row
            pad = next(token for token in itertools.count() if all(row[-1] != token for row in rows))
            self.model.config.get_text_config().pad_token_id = pad
        ids = torch.tensor([row + [pad] * (width - len(row)) for row in rows], device=groups.device())
        mask = ids.new_tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows])
        logits = self.model(input_ids=ids, attention_mask=mask).logits.float()
        if not logits.isfinite().all():
            raise UserError(f"reward.model: '{self._path}' gave a score that is not finite.")
        if self._label is None:
            return logits[:, 0].tolist()
        independent = self.model.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(-1))[:, self._label].tolist()


def _label_index(config: RewardConfig, labels: dict[int, str]) -> int | None:
    if len(labels) == 1 and config.label is None:
        return None
    if len(labels) == 1:
        raise UserError(f"reward.label: '{config.model}' has one output, which is the reward. Leave the label out.")
    listed = f"'{config.model}' has the labels {', '.join(labels.values())}."
    if config.label is None:
        raise UserError(f"{listed} Set reward.label to the one whose probability is the reward.")
    by_name = {name.casefold(): index for index, name in labels.items()}
    index = ({str(index): index for index in labels} | by_name).get(config.label.casefold())
    if index is None:
        raise UserError(f"reward.label is '{config.label}', but {listed}{nearest(config.label, labels.values())}")
    return index
