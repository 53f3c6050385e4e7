"""Models and tokenizers from folders and the hub, with mistakes named."""

import copy
import json
import os
import pickle
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import TypeAlias

import torch
from huggingface_hub import constants as hub_constants
from safetensors import SafetensorError, safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.utils import cached_file

from rlhf.config.schema import Config
from rlhf.distributed.groups import device
from rlhf.distributed.ranks import ALONE, Ranks
from rlhf.errors import UserError, first_few, first_line, nearest, nearest_path
from rlhf.models.files import stores_its_own_head
from rlhf.models.finite import check_loaded_across_ranks
from rlhf.models.quantize import (
    is_4bit,
    nf4,
    prepare_quantized,
    quantization_of,
    refuse_other_quantization,
    require_bitsandbytes,
)
from rlhf.models.vision import reads_images
from rlhf.types import Architecture, Model, Tokenizer
from rlhf.utils.seeds import digest

AutoClass: TypeAlias = type[AutoModelForCausalLM]  # or any other of transformers' auto classes
_LIMIT_WITHOUT_A_CONTEXT = 32_768  # tokens, for a model such as Mamba, whose config names none
_SAMPLE_TEXT = "The Café sold 1,200 cups,  and\nnothing else."
_TEXT_ONLY_PREFIXES = tuple(f"base_model.model.{name}." for name in ("model.layers", "model.embed_tokens", "lm_head"))


def resolve_dtype(name: str) -> torch.dtype:
    """model.dtype. "auto" is bfloat16 on a device that computes in it natively, and otherwise float32."""
    if name != "auto":
        return getattr(torch, name)
    if device().type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # emulated bfloat16 is many times slower than float32
        native = any(present for feature, present in torch.cpu.get_capabilities().items() if "bf16" in feature)
    return torch.bfloat16 if native else torch.float32


@contextmanager
def loading(key: str, path: str, revision: str | None = None) -> Iterator[None]:
    """Turns a library's failure to load `path` into an error that names `key`, the setting that gave the path."""
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, EOFError, SafetensorError, pickle.UnpicklingError) as error:
        if Path(path).exists():
            raise UserError(f"{key}: cannot load '{path}': {first_line(error)}") from None
        if path.startswith((".", "/", "~")):
            raise UserError(f"{key}: the folder '{path}' does not exist.{nearest_path(path)}") from None
        cached = Path(hub_constants.HF_HUB_CACHE).glob("models--*")
        known = [folder.name.removeprefix("models--").replace("--", "/") for folder in cached]
        hint = nearest_path(path) or nearest(path, [name for name in known if name != path])
        where = f"the hub at model.revision '{revision}'" if revision else "the hub"
        raise UserError(
            f"{key}: '{path}' is not a folder, and did not load from {where}.{hint} ({first_line(error)})"
        ) from None


def load_model_config(key: str, path: str, trust_remote_code: bool, revision: str | None = None) -> Architecture:
    if Path(path, "adapter_config.json").exists():
        if key == "model.path":
            advice = "Give the base model here, and the adapter as model.adapter."
        else:
            advice = "Merge it into its base model, with PEFT's merge_and_unload, and give the merged model."
        raise UserError(f"{key}: '{path}' is an adapter. {advice}")
    if Path(path).exists() and not Path(path, "config.json").exists():
        inner = next(chain(Path(path).glob("final/*config.json"), Path(path).glob("*/config.json")), None)
        hint = f" Did you mean '{inner.parent}'?" if inner else ""
        raise UserError(f"{key}: '{path}' is not a model's folder: it has no config.json.{hint}")
    with loading(key, path, revision):
        return AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code, revision=revision)


def load_causal_config(key: str, path: str, trust_remote_code: bool, revision: str | None = None) -> Architecture:
    config = load_model_config(key, path, trust_remote_code, revision)
    if not (type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or reads_images(config) or getattr(config, "auto_map", None)):
        raise UserError(f"{key}: '{path}' is a {config.model_type} model, not a causal language model.")
    refuse_other_quantization(config, f"{key}: '{path}'")
    return config


def policy_class(config: Architecture, adapter: str | None = None) -> AutoClass:
    """The auto class that opens a checkpoint whole. For Qwen3.5, AutoModelForCausalLM would drop the vision tower."""
    if not reads_images(config):
        return AutoModelForCausalLM
    whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    text_only = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), whole)
    if text_only is not whole and (config.architectures == [text_only.__name__] or _is_for_text_alone(adapter)):
        return AutoModelForCausalLM
    return AutoModelForImageTextToText


def _is_for_text_alone(adapter: str | None) -> bool:
    """Whether the adapter was trained on the text-only class, whose layers have other names."""
    with suppress(OSError, SafetensorError), safe_open(Path(adapter or "", "adapter_model.safetensors"), "pt") as saved:
        return bool(adapter) and all(name.startswith(_TEXT_ONLY_PREFIXES) for name in saved.offset_keys())
    return False


def has_tokenizer(folder: str) -> bool:
    return any(Path(folder, name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"))


def tokenizer_identity(tokenizer: Tokenizer) -> str:
    """A name that follows from the tokens and the chat template, and not from the folder."""
    parts = [sorted(tokenizer.get_vocab().items()), tokenizer.encode(_SAMPLE_TEXT), tokenizer.chat_template]
    return f"{len(tokenizer)} tokens ({digest([json.dumps([*parts, tokenizer.eos_token]).encode()])})"


def load_tokenizer(key: str, path: str, trust_remote_code: bool, revision: str | None = None) -> Tokenizer:
    with loading(key, path, revision):
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code, revision=revision)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one from the config alone
        raise UserError(
            f"{key}: '{path}' has no tokenizer files. For the policy, set model.tokenizer to a folder that has them."
        )
    return tokenizer


def load_policy_tokenizer(config: Config, paths: Sequence[str], given: Tokenizer | None = None) -> Tokenizer:
    """The one `given`; or from model.tokenizer, from model.adapter if it has one, or from the first of `paths`."""
    model, template = config.model, config.data.chat_template
    key, path = "model.path", paths[0]
    if model.tokenizer:
        key, path = "model.tokenizer", model.tokenizer
    elif model.adapter and has_tokenizer(model.adapter):
        key, path = "model.adapter", model.adapter
    if given is None:
        tokenizer = load_tokenizer(key, path, model.trust_remote_code, model.revision_of(path))
    else:
        tokenizer, path = copy.deepcopy(given), given.name_or_path  # the user's own keeps its template and settings
    if template and os.path.isfile(template):
        tokenizer.chat_template = Path(template).read_text(encoding="utf-8-sig")
    elif template and "{" in template:
        tokenizer.chat_template = template
    elif template:
        raise UserError(f"data.chat_template: '{template}' is neither a file nor a template.{nearest_path(template)}")
    elif not tokenizer.chat_template and getattr(
        tokenizer, "image_token", tokenizer.init_kwargs.get("processor_class")
    ):
        with suppress(OSError, ValueError, KeyError, TypeError):  # older processors keep the template in this file
            saved = Path(cached_file(path, "chat_template.json", revision=model.revision_of(path)))
            tokenizer.chat_template = json.loads(saved.read_bytes())["chat_template"]
    return tokenizer


def load_model(
    auto_class: AutoClass,
    key: str,
    path: str,
    dtype: torch.dtype,
    trust_remote_code: bool,
    filled_later: Collection[str] = (),
    sharded_over: Ranks = ALONE,
    revision: str | None = None,
    quantize: str | None = None,
    **options: object,
) -> Model:
    """Refuses a checkpoint that would leave any weight random, except those named in `filled_later`."""
    common = {"dtype": dtype, "trust_remote_code": trust_remote_code, "revision": revision}
    saved = load_model_config(key, path, trust_remote_code, revision)
    # transformers' default attention leaves out a soft cap on the scores, which vLLM applies and the model learnt with.
    if getattr(saved.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"
    if quantize or is_4bit(saved):
        require_bitsandbytes()
        refuse_other_quantization(saved, f"{key}: '{path}'")
        options["device_map"] = device()  # each tensor is quantized as it arrives there
        if not quantization_of(saved):
            options["quantization_config"] = nf4(dtype)
    with loading(key, path, revision):
        try:
            model, info = auto_class.from_pretrained(path, output_loading_info=True, **common, **options)
        except RuntimeError as error:  # a damaged .bin, or tensors of other shapes
            raise UserError(f"{key}: cannot load '{path}': {first_line(error)}") from None
    text_config = saved.get_text_config()
    is_tied = any(getattr(candidate, "tie_word_embeddings", False) for candidate in (saved, text_config))
    # transformers finds this out only where it can compare the tensors, which it cannot once they are sharded.
    if is_tied and "config" not in options and model.get_output_embeddings() and stores_its_own_head(path, revision):
        del model
        saved.tie_word_embeddings = text_config.tie_word_embeddings = False
        return load_model(
            auto_class,
            key,
            path,
            dtype,
            trust_remote_code,
            filled_later,
            sharded_over,
            revision,
            quantize,
            config=saved,
            **options,
        )
    if missing := sorted(set(info["missing_keys"]) - set(filled_later)):
        raise UserError(
            f"{key}: '{path}' has no weights for {first_few(missing)}, so it is not a {type(model).__name__}."
        )
    check_loaded_across_ranks(model, key, path, sharded_over)
    prepare_quantized(model, dtype)
    model.hub_revision = revision  # for the files that a save copies from there
    return model.eval()


def to_device(model: Model) -> Model:
    """Moves a model to the device, and copies weights that are mapped from a file, which could not be offloaded and
    would change with it.
    """
    for parameter in model.to(device()).parameters():
        if not parameter.untyped_storage().resizable():
            parameter.data = parameter.data.clone()
    return model


def context_length(config: Architecture) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def length_limit(asked: int | None, room: int | None) -> int:
    """The most tokens that a text may have: what the user asked for, and what the model has room for."""
    return min(filter(None, (asked, room)), default=_LIMIT_WITHOUT_A_CONTEXT)


def saved_end_ids(path: str, architecture: Architecture, revision: str | None = None) -> list[int]:
    listed = getattr(architecture.get_text_config(), "eos_token_id", None)
    with suppress(OSError):  # it may have none beyond its config's
        listed = GenerationConfig.from_pretrained(path, revision=revision).eos_token_id
    return [listed] if isinstance(listed, int) else list(listed or ())
