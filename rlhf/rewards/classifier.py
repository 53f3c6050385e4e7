"""A sequence classifier as the reward, with its own tokenizer and chat template."""

from pathlib import PurePath

import torch
from jinja2 import TemplateError
from transformers import AutoModelForSequenceClassification

from rlhf.config.schema import EngineConfig, RewardConfig
from rlhf.console import warn
from rlhf.data.chats import as_chat
from rlhf.data.prompts import shortened
from rlhf.data.text import check_characters
from rlhf.dist.ranks import ALONE, Ranks
from rlhf.engines.classifier import HfClassifier, VllmClassifier
from rlhf.engines.vllm_options import DEFAULT_MAX_LENGTH
from rlhf.errors import UserError, nearest
from rlhf.models.classifier_adapter import ClassifierAdapter, is_adapter
from rlhf.models.load import (
    context_length,
    has_tokenizer,
    load_model,
    load_model_config,
    load_tokenizer,
    model_identity,
    tokenizer_identity,
)
from rlhf.rewards.conventions import RewardBatch
from rlhf.rewards.scores import Score
from rlhf.rewards.source import RewardSource
from rlhf.special_tokens import added_ids
from rlhf.types import Prompt


class ClassifierReward(RewardSource):
    """Checks its settings when made, and takes memory only in `load`."""

    def __init__(self, config: RewardConfig, trust_remote_code: bool) -> None:
        assert config.model
        self._path, self._trust_remote_code = config.model, trust_remote_code
        self._adapter = adapter = ClassifierAdapter(self._path, trust_remote_code) if is_adapter(self._path) else None
        model_config = adapter.config if adapter else load_model_config("reward.model", self._path, trust_remote_code)
        kinds = model_config.architectures or []
        if any(kind.endswith(("ForCausalLM", "LMHeadModel", "ForMaskedLM")) for kind in kinds):
            raise UserError(f"reward.model: '{self._path}' is a {kinds[0]}, with no trained head to score with.")
        self._label = _label_index(config, model_config.id2label)
        tokenizer_path = adapter.base if adapter and not has_tokenizer(self._path) else self._path
        self._tokenizer = load_tokenizer("reward.model", tokenizer_path, trust_remote_code)
        self._adds_bos = added_ids(self._tokenizer)[0][:1] == [self._tokenizer.bos_token_id]
        self._tokenizer.truncation_side = "left"  # the response is at the end
        self._limit = min(self._tokenizer.model_max_length, context_length(model_config) or 1 << 30)
        self._saved = model_config
        has_template = bool(self._tokenizer.chat_template)
        self._input = config.input if config.input != "auto" else "chat" if has_template else "text"
        if self._input == "chat" and not has_template:
            raise UserError(f"reward.input is chat, but '{self._path}' has no chat template. Use text or response.")
        self._warned = False
        self.name = config.name or PurePath(self._path).name
        self.identity = f"{model_identity(self._path)} on {self._input}, label {self._label}"
        self.uses = tokenizer_identity(self._tokenizer) + (f" on {model_identity(adapter.base)}" if adapter else "")

    def load(self, dtype: torch.dtype, engine: EngineConfig | None = None, replica: Ranks = ALONE) -> None:
        """On transformers, unless `engine` asks for vLLM."""
        if engine and engine.engine == "deepspeed":
            raise UserError("A reward model runs on rollout.engine=hf or vllm.")
        self._runner: HfClassifier | VllmClassifier
        if engine and engine.engine != "hf" and (engine.engine == "vllm" or engine.tensor_parallel > 1 or engine.vllm):
            if self._adapter:
                raise UserError(f"reward.model: '{self._path}' is an adapter, which needs rollout.engine=hf.")
            self._limit = min(self._limit, engine.vllm.get("max_model_len", DEFAULT_MAX_LENGTH))
            self._runner = VllmClassifier(
                self._path, self._saved, dtype, self._trust_remote_code, engine, self._limit, replica
            )
        else:
            auto_class, trust = AutoModelForSequenceClassification, self._trust_remote_code
            if self._adapter:
                self._runner = HfClassifier(self._adapter.merged(dtype))
            else:
                self._runner = HfClassifier(load_model(auto_class, "reward.model", self._path, dtype, trust))
            self.model = self._runner.model

    def try_on(self, batch: RewardBatch) -> None:
        self._encode(batch.prompts[0], batch.samples[0].text)

    def __call__(self, batch: RewardBatch) -> list[Score]:
        rows = [self._encode(prompt, sample.text) for prompt, sample in batch.pairs]
        scores = iter(self._scores([row for row in rows if row]) if any(rows) else ())
        return [Score(next(scores) if row else None) for row in rows]  # a text of no tokens stays unscored

    def _encode(self, prompt: Prompt, response: str) -> list[int]:
        if self._input == "chat":
            chat = as_chat(prompt.content)
            prefill = chat.pop()["content"] if chat[-1]["role"] == "assistant" else ""
            chat.append({"role": "assistant", "content": prefill + response})
            try:
                text = self._tokenizer.apply_chat_template(chat, tokenize=False)
            except TemplateError as error:
                raise UserError(f"{prompt.row}: the chat template of '{self._path}' refuses this: {error}") from None
        else:
            text = prompt.text + response if self._input == "text" else response
        check_characters(prompt.row, "the text for the reward model", text)
        special = self._input != "chat"
        if special and self._adds_bos:  # the policy's template may have written one too
            text = text.removeprefix(self._tokenizer.bos_token)
        text = shortened(self._tokenizer, text, self._limit)
        ids = self._tokenizer.encode(text, add_special_tokens=special)
        if len(ids) <= self._limit:
            return ids
        if not self._warned:
            warn(f"'{self._path}' reads {self._limit} tokens. Longer texts, as for {prompt.row}, lose their start.")
            self._warned = True
        return self._tokenizer.encode(text, add_special_tokens=special, truncation=True, max_length=self._limit)

    def _scores(self, rows: list[list[int]]) -> list[float]:
        logits = self._runner.logits(rows)
        if not logits.isfinite().all():
            raise UserError(f"reward.model: '{self._path}' gave a score that is not finite.")
        if self._label is None:
            return logits[:, 0].tolist()
        independent = self._saved.problem_type == "multi_label_classification"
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
