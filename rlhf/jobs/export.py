"""`rlhf export`: one folder that transformers and vLLM both open, with any adapter merged, and a model card."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import peft
import torch
from huggingface_hub import HfApi
from transformers import AutoModelForSequenceClassification, GenerationConfig

from rlhf.config.schema import Config
from rlhf.distributed import groups
from rlhf.distributed.ranks import ALONE
from rlhf.errors import UserError, one_line
from rlhf.jobs.batch.run_settings import run_of, with_quantization_of_run
from rlhf.jobs.evals.sweep import with_last_weights
from rlhf.models.classifier import is_saved_classifier
from rlhf.models.export import check_is_new, publish_on_all_ranks
from rlhf.models.load import load_model, load_model_config, load_policy_tokenizer, policy_class
from rlhf.models.lora import check_adapter, load_adapter, untie_head_for
from rlhf.models.vision import attach_processor, has_processor, load_processor
from rlhf.tracking.folder import RunFolder
from rlhf.tracking.model_card import model_card
from rlhf.types import Model
from rlhf.utils.console import log


def export(config: Config) -> Path:
    if not (config.model.path and config.output):
        raise UserError("export needs model.path, which is a run or a checkpoint, and output, which is a new folder.")
    if groups.world_size() > 1:
        raise UserError("export runs in one process, so start it without torchrun.")
    output, hub = Path(config.output).expanduser(), config.export.hub
    check_is_new(output)
    config = with_last_weights(config)
    saved = Path(config.model.adapter or config.model.path).expanduser()
    if folder := run_of(str(saved)):
        config = with_quantization_of_run(config, folder)
    if config.model.adapter:
        check_adapter(config.model.adapter, config.model.lora.alpha)
    load_model_config("model.path", config.model.path, config.model.trust_remote_code, config.model.revision)
    tokenizer = load_policy_tokenizer(config, [config.model.path])
    if hub:
        with _naming_the_hub(hub, "Log in with `hf auth login`, or set HF_TOKEN."):
            HfApi().create_repo(hub, private=config.export.private, exist_ok=True)

    run = RunFolder(folder) if folder else None
    base = config.model.path if config.model.adapter else None
    card = model_card(hub or output.name, run, _step_of(saved, run) if run else None, base, bool(config.model.adapter))
    publish_on_all_ranks(_load(config, saved), tokenizer, card, output, ALONE)
    log(f"The model is in {output}")
    if hub:
        with _naming_the_hub(hub, f"The folder is whole, so `hf upload {hub} {output}` can finish the job."):
            HfApi().upload_folder(repo_id=hub, folder_path=output, commit_message="Upload with rlhf export")
        log(f"It is on the hub as {hub}")
    return output


def _load(config: Config, saved: Path) -> Model:
    """Loads the model in the dtype in which it was trained, unless model.dtype says otherwise."""
    keys = config.model
    architecture = load_model_config("model.path", keys.path, keys.trust_remote_code, keys.revision)
    dtype = architecture.dtype or torch.float32
    if keys.dtype != "auto":
        dtype = getattr(torch, keys.dtype)
    elif keys.adapter and saved.is_dir():  # fewer bits than the adapter has would round some of it away
        dtype = next(iter(peft.load_peft_weights(str(saved), device="cpu").values()), torch.empty(0)).dtype
    is_classifier = is_saved_classifier(architecture)
    auto_class = AutoModelForSequenceClassification if is_classifier else policy_class(architecture, keys.adapter)
    model = load_model(
        auto_class,
        "model.path",
        keys.path,
        dtype,
        keys.trust_remote_code,
        revision=keys.revision,
        quantize=keys.quantize,
    )
    if keys.adapter:
        if (saved / "generation_config.json").exists():  # a run lists its end tokens beside its adapter
            model.generation_config = GenerationConfig.from_pretrained(saved)
        if has_processor(keys.adapter):
            attach_processor(model, load_processor(keys, keys.path))
        untie_head_for(model, keys.adapter)
        model = load_adapter(model, keys.adapter, False, keys.lora.alpha)
    return model


def _step_of(saved: Path, run: RunFolder) -> int:
    name = saved.resolve().name
    if name.startswith("checkpoint-"):
        return int(name.removeprefix("checkpoint-"))
    steps = [int(row["step"]) for row in run.read_lines("metrics.jsonl")]
    return run.description().get("final_step") or max(steps, default=0)


@contextmanager
def _naming_the_hub(hub: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's library, its HTTP client and its uploader each raise other types
        raise UserError(f"export.hub: the hub did not take '{hub}': {one_line(error)} {advice}") from None
