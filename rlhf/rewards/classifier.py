"""A sequence classifier as the reward, with its own tokenizer and chat template."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath

import torch
from transformers import AutoModelForSequenceClassification

from rlhf.config.schema import EngineConfig, RewardConfig
from rlhf.data import reward_text
from rlhf.data.chats import as_chat
from rlhf.data.prompts import shortened
from rlhf.data.special_tokens import added_ids
from rlhf.data.text import check_characters
from rlhf.distributed.ranks import ALONE, Ranks
from rlhf.distributed.stop import raise_on_all_ranks
from rlhf.errors import UserError, nearest
from rlhf.inference.classifier import HfClassifier, VllmClassifier
from rlhf.inference.vllm_options import DEFAULT_MAX_LENGTH
from rlhf.models.classifier import can_be_sharded
from rlhf.models.classifier_adapter import ClassifierAdapter, is_adapter
from rlhf.models.files import model_identity
from rlhf.models.load import (
    context_length,
    has_tokenizer,
    load_model,
    load_model_config,
    load_tokenizer,
    tokenizer_identity,
)
from rlhf.rewards.conventions import RewardBatch
from rlhf.rewards.reward import PendingScores, Reward
from rlhf.rewards.scores import Score
from rlhf.types import Model, Prompt, Sample
from rlhf.utils.console import warn

_NO_LIMIT = 1 << 30  # tokens, for a model that states no context length


class ClassifierReward(Reward):
    """A reward model. The constructor checks the settings, and only `load` reads the weights."""

    def __init__(self, config: RewardConfig, trust_remote_code: bool) -> None:
        assert config.model
        self._path = config.model
        self._trust_remote_code = trust_remote_code
        self._adapter = ClassifierAdapter(self._path, trust_remote_code) if is_adapter(self._path) else None
        if self._adapter:
            self._architecture = self._adapter.config
        else:
            self._architecture = load_model_config("reward.model", self._path, trust_remote_code)
        class_names = self._architecture.architectures or []
        if any(name.endswith(("ForCausalLM", "LMHeadModel", "ForMaskedLM")) for name in class_names):
            raise UserError(
                f"reward.model: '{self._path}' is a {class_names[0]}, with no trained head to score with. "
                "Set reward.model to a sequence classifier."
            )
        self._label = _label_index(config, self._architecture.id2label)
        self.can_be_sharded = can_be_sharded(self._architecture)
        self._sharded_over = ALONE

        tokenizer_path = self._adapter.base if self._adapter and not has_tokenizer(self._path) else self._path
        self._tokenizer = load_tokenizer("reward.model", tokenizer_path, trust_remote_code)
        start_ids = added_ids(self._tokenizer)[0]
        self._adds_bos = start_ids[:1] == [self._tokenizer.bos_token_id]
        self._tokenizer.truncation_side = "left"  # the response is at the end
        self._max_tokens = min(self._tokenizer.model_max_length, context_length(self._architecture) or _NO_LIMIT)
        self._has_warned_of_truncation = False
        self._input = _input_form(config, has_template=bool(self._tokenizer.chat_template))
        saved = getattr(self._architecture, reward_text.CONFIG_KEY, None)
        self._as_trained = reward_text.RewardInput(**saved) if saved else None
        if self._as_trained and config.input == "auto":
            self._input = self._as_trained.form

        self.name = config.name or PurePath(self._path).name
        self.identity = f"{model_identity(self._path)} on {self._input}, label {self._label}"
        self.uses = tokenizer_identity(self._tokenizer)
        if self._adapter:
            self.uses += f" on {model_identity(self._adapter.base)}"

    def load(self, dtype: torch.dtype, engine: EngineConfig | None = None, replica: Ranks = ALONE) -> None:
        """Load the model with transformers, or with vLLM if `engine` asks for it."""
        if engine and engine.engine == "deepspeed":
            raise UserError("A reward model cannot run on the deepspeed engine. Set rollout.engine=hf or vllm.")
        self._runner: HfClassifier | VllmClassifier
        if engine and _asks_for_vllm(engine):
            if self._adapter:
                raise UserError(f"reward.model: '{self._path}' is an adapter, which needs rollout.engine=hf.")
            self._max_tokens = min(self._max_tokens, engine.vllm.get("max_model_len", DEFAULT_MAX_LENGTH))
            self._runner = VllmClassifier(
                self._path, self._architecture, dtype, self._trust_remote_code, engine, self._max_tokens, replica
            )
            return
        model = self._read(dtype, ALONE)
        self._runner = HfClassifier(model.merge_and_unload() if self._adapter else model)
        self.model = self._runner.model

    def load_shards_across_ranks(self, dtype: torch.dtype, ranks: Ranks) -> None:
        """The caller has transformers load for ZeRO-3, and then gives `model` to DeepSpeed."""
        self._runner = HfClassifier(self._read(dtype, ranks), ranks)
        self.model, self._sharded_over, self.is_sharded = self._runner.model, ranks, ranks.size > 1

    def _read(self, dtype: torch.dtype, sharded_over: Ranks) -> Model:
        if self._adapter:
            return self._adapter.on_its_base(dtype, sharded_over)
        auto_class, trust = AutoModelForSequenceClassification, self._trust_remote_code
        return load_model(auto_class, "reward.model", self._path, dtype, trust, sharded_over=sharded_over)

    def try_on(self, batch: RewardBatch) -> list[Score]:
        """Tries only the template and the tokenizer, since the model is not loaded yet."""
        self._encode(batch.prompts[0], batch.samples[0].text)
        return []

    def start(self, batch: RewardBatch) -> PendingScores:
        """Leaves all the work to the result, since the model needs the device that the engine is generating on."""
        return lambda: self._scores(self._encode_batch(batch))

    def _encode_batch(self, batch: RewardBatch) -> list[list[int]]:
        return [self._encode(_prompt_of(sample, prompt), sample.text) for prompt, sample in batch.pairs]

    def scores_across_ranks(self, batch: RewardBatch) -> list[Score]:
        with raise_on_all_ranks(self._sharded_over):
            encoded = self._encode_batch(batch)
        with raise_on_all_ranks(self._sharded_over):
            scores = self._scores(encoded)
        return scores

    def _scores(self, encoded: list[list[int]]) -> list[Score]:
        scorable = [ids for ids in encoded if ids]  # a text of no tokens stays unscored
        values = iter(self._rewards_of(scorable) if scorable or self.is_sharded else [])
        return [Score(next(values) if ids else None) for ids in encoded]

    def _text_to_score(self, prompt: Prompt, response: str) -> str:
        if self._input == "response":
            return response
        if self._input == "text":
            return prompt.text + response
        return reward_text.chat_text(self._tokenizer, prompt, response, {})

    def _encode_as_trained(self, prompt: Prompt, response: str, kwargs: Mapping[str, object]) -> list[int]:
        is_chat = self._input == "chat" or (self._input == "both" and not isinstance(prompt.content, str))
        if is_chat:
            text = reward_text.chat_text(self._tokenizer, prompt, response, kwargs)
        else:
            text = response if self._input == "response" else prompt.text + response
        check_characters(prompt.row, "the text for the reward model", text)
        encoded = self._tokenizer.encode(shortened(self._tokenizer, text, self._max_tokens), add_special_tokens=False)
        ids = reward_text.reward_ids(self._tokenizer, encoded, is_chat)
        if len(ids) > self._max_tokens:
            self._warn_of_truncation(prompt)
        return reward_text.end_of(ids, self._max_tokens, self._tokenizer.bos_token_id)

    def _warn_of_truncation(self, prompt: Prompt) -> None:
        if not self._has_warned_of_truncation:
            warn(
                f"The reward model '{self._path}' reads {self._max_tokens} tokens at most. "
                f"Longer texts, such as that for {prompt.row}, lose their start."
            )
        self._has_warned_of_truncation = True

    def _encode(self, prompt: Prompt, response: str) -> list[int]:
        if self._as_trained:
            return self._encode_as_trained(prompt, response, self._as_trained.template_kwargs)
        text = self._text_to_score(prompt, response)
        check_characters(prompt.row, "the text for the reward model", text)
        add_special_tokens = self._input != "chat"  # a chat template writes them itself
        if add_special_tokens and self._adds_bos:  # the policy's template may have written a BOS token too
            text = text.removeprefix(self._tokenizer.bos_token)
        text = shortened(self._tokenizer, text, self._max_tokens)
        ids = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        if len(ids) <= self._max_tokens:
            return ids
        self._warn_of_truncation(prompt)
        return self._tokenizer.encode(
            text, add_special_tokens=add_special_tokens, truncation=True, max_length=self._max_tokens
        )

    def _rewards_of(self, encoded: list[list[int]]) -> list[float]:
        """The model's one output for each text, or if it has several labels, the probability of reward.label."""
        logits = self._runner.logits(encoded)  # (texts, labels)
        if not logits.isfinite().all():
            raise UserError(f"reward.model: '{self._path}' gave a score that is not finite.")
        if self._label is None:
            return logits[:, 0].tolist()
        labels_are_independent = self._architecture.problem_type == "multi_label_classification"
        probabilities = logits.sigmoid() if labels_are_independent else logits.softmax(-1)
        return probabilities[:, self._label].tolist()


def _asks_for_vllm(engine: EngineConfig) -> bool:
    if engine.engine == "hf":
        return False
    return engine.engine == "vllm" or engine.tensor_parallel > 1 or bool(engine.vllm)


def _input_form(config: RewardConfig, has_template: bool) -> str:
    """What the model reads: chat, text or response."""
    if config.input == "auto":
        return "chat" if has_template else "text"
    if config.input == "chat" and not has_template:
        raise UserError(
            f"reward.input is chat, but '{config.model}' has no chat template. Set reward.input to text or response."
        )
    return config.input


def _label_index(config: RewardConfig, labels: dict[int, str]) -> int | None:
    """The index of reward.label, which may be a name or a number. None for a model with one output."""
    if len(labels) == 1:
        if config.label is not None:
            raise UserError(f"reward.label: '{config.model}' has one output, which is the reward. Leave the label out.")
        return None
    listed = f"'{config.model}' has the labels {', '.join(labels.values())}."
    if config.label is None:
        raise UserError(f"{listed} Set reward.label to the label whose probability is the reward.")
    by_number = {str(index): index for index in labels}
    by_name = {name.casefold(): index for index, name in labels.items()}
    index = (by_number | by_name).get(config.label.casefold())
    if index is None:
        raise UserError(f"reward.label is '{config.label}', but {listed}{nearest(config.label, labels.values())}")
    return index


def _prompt_of(sample: Sample, of_the_row: Prompt) -> Prompt:
    """The prompt that the sample answers, which an environment may have made."""
    if sample.own_prompt is None:
        return of_the_row
    text = "\n".join(message["content"] for message in as_chat(sample.own_prompt))
    return replace(of_the_row, content=sample.own_prompt, text=text)
