"""A language model as a reward model."""

import torch
from torch import nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from rlhf.distributed.deepspeed_compat import full_shape, gathered
from rlhf.errors import UserError
from rlhf.models.layers import base_model
from rlhf.types import Architecture, Model

HEAD = "score.weight"


def check_classifiable(config: Architecture, key: str) -> None:
    if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise UserError(f"{key}: transformers has no sequence classifier for a {config.model_type} model.")
    if is_saved_classifier(config) and config.num_labels != 1:
        raise UserError(f"{key}: the classifier has {config.num_labels} labels, and a reward model has one output.")


def is_saved_classifier(config: Architecture) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def can_be_sharded(config: Architecture) -> bool:
    """Whether it is one of transformers' own decoders.

    Encoders are small. Remote code may run other modules for other texts, and ZeRO-3 would then hang.
    """
    is_own = type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING and not getattr(config, "auto_map", None)
    return is_own and type(config) not in MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder


def is_classifier(model: Model) -> bool:
    return type(base_model(model)).__name__.endswith("ForSequenceClassification")


def check_head(model: Model, key: str) -> None:
    head = getattr(base_model(model), "score", None)
    if not isinstance(head, nn.Module) or full_shape(next(head.parameters()))[0] != 1:
        raise UserError(f"{key}: a reward model must be a decoder with one score, and {type(model).__name__} is not.")


def start_head(model: Model, seed: int) -> None:
    """Random, with outputs of about unit size, and the same on any ranks."""
    weight = model.get_parameter(HEAD)
    with gathered([weight], write=True):
        noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
        weight.data.copy_(noise / (weight.shape[1] + 1) ** 0.5)
