"""A sequence classifier that was saved as a LoRA adapter with its head, as TRL's RewardTrainer leaves one."""

from pathlib import Path

import peft
import torch
from transformers import AutoModelForSequenceClassification

from rlhf.distributed.deepspeed_compat import gathered
from rlhf.distributed.ranks import Ranks
from rlhf.errors import UserError, first_few, one_line
from rlhf.models.finite import check_loaded_across_ranks
from rlhf.models.load import load_model, load_model_config, loading
from rlhf.models.lora import replaced_weights, unmatched_names

_KEY = "reward.model"
_HEAD_NAMES = ("score.weight", "classifier.weight", "out_proj.weight")


def is_adapter(path: str) -> bool:
    return Path(path, "adapter_config.json").exists()


def base_path(path: str) -> str:
    """The model that the adapter at `path` was trained on, or `path` itself if it is a whole model."""
    if not is_adapter(path):
        return path
    with loading(_KEY, path):
        return str(peft.PeftConfig.from_pretrained(path).base_model_name_or_path)


class ClassifierAdapter:
    def __init__(self, path: str, trust_remote_code: bool) -> None:
        self._path, self._trust_remote_code = path, trust_remote_code
        self.base = base_path(path)
        with loading(_KEY, path):
            self._revision = peft.PeftConfig.from_pretrained(path).revision
            saved = peft.load_peft_weights(path, device="cpu")
        self._names = set(saved)
        heads = [tensor for name, tensor in saved.items() if name.endswith(_HEAD_NAMES)]
        if not heads:
            raise UserError(
                f"{_KEY}: the adapter '{path}' has no trained head to score with. "
                "Give an adapter that was trained with PEFT's task_type SEQ_CLS."
            )
        self.config = load_model_config(f"{_KEY}'s base", self.base, trust_remote_code, self._revision)
        self.config.architectures = None  # it names the base's class, which is often a language model
        self.config.num_labels = min(map(len, heads))

    def on_its_base(self, dtype: torch.dtype, sharded_over: Ranks) -> peft.PeftModel:
        base = load_model(
            AutoModelForSequenceClassification,
            f"{_KEY}'s base",
            self.base,
            dtype,
            self._trust_remote_code,
            filled_later=[name.removeprefix("base_model.model.") for name in self._names],
            sharded_over=sharded_over,
            revision=self._revision,
            config=self.config,
        )
        try:
            with gathered(replaced_weights(base, self._names), write=True):
                adapted = peft.PeftModel.from_pretrained(base, self._path)
        except (RuntimeError, ValueError, KeyError) as error:
            raise UserError(f"{_KEY}: '{self._path}' does not fit its base '{self.base}': {one_line(error)}") from None
        if unmatched := unmatched_names(adapted, self._names):
            raise UserError(
                f"{_KEY}: '{self._path}' does not fit '{self.base}'. Only one of them has {first_few(unmatched)}."
            )
        check_loaded_across_ranks(adapted, _KEY, self._path, sharded_over)
        return adapted.eval()
