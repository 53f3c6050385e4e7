"""Vision-language models: their processor, their vision tower, and the inputs that images add to a forward pass."""

import copy
import inspect
import io
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image
from torch import Tensor, nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoProcessor
from transformers.utils import cached_file

from rlhf.config.schema import ModelConfig
from rlhf.errors import UserError, nearest, one_line
from rlhf.models.layers import base_model, language_model
from rlhf.types import Architecture, ImageFile, Images, Model, Processor, Trajectory
from rlhf.utils.images import digest_of, open_image

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")  # the names under which models are told which tokens are images


def reads_images(config: Architecture) -> bool:
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder


def has_processor(folder: str) -> bool:
    return any(Path(folder, name).exists() for name in _PROCESSOR_FILES)


def load_processor(config: ModelConfig, path: str) -> Processor:
    """An adapter's folder has the processor that it was trained with, if it has any."""
    if config.adapter and has_processor(config.adapter):
        path = config.adapter
    source = {"trust_remote_code": config.trust_remote_code, "revision": config.revision_of(path)}
    try:
        processor = AutoProcessor.from_pretrained(path, **source)
    except (OSError, ValueError, ImportError) as error:
        raise UserError(
            f"The data has images, and the processor of '{path}' does not load: {one_line(error)}"
        ) from None
    if not (hasattr(processor, "image_processor") and hasattr(processor, "image_token")):
        raise UserError(f"The data has images, and '{path}' has no processor that marks their places with a token.")
    if not config.processor_kwargs:
        return processor
    known = {*processor.image_processor.to_dict(), *processor.to_dict()}
    for name in config.processor_kwargs.keys() - known:
        raise UserError(f"model.processor_kwargs: the processor has no setting '{name}'.{nearest(name, known)}")
    try:
        options = copy.deepcopy(config.processor_kwargs)
        return AutoProcessor.from_pretrained(path, **source, **options)
    except (ValueError, TypeError) as error:
        raise UserError(f"model.processor_kwargs: {one_line(error)}") from None


def attach_processor(model: Model, processor: Processor | None) -> Model:
    """A model has one only if it is to be given images. Engines, the training pass and the export find it there."""
    vars(base_model(model))["image_processor_of_run"] = processor
    return model


def processor_of(model: Model) -> Processor | None:
    return vars(base_model(model)).get("image_processor_of_run")


def save_processor(model: Model, folder: Path) -> None:
    """A run on text alone never loads the processor, which may need torchvision, and copies its files."""
    inner = base_model(model)
    if processor := processor_of(model):
        processor.save_pretrained(folder)
    elif reads_images(inner.config) and inner.name_or_path:
        for name in _PROCESSOR_FILES:
            source = None
            with suppress(OSError):  # few models have all of them
                source = cached_file(inner.name_or_path, name, revision=getattr(inner, "hub_revision", None))
            if source:
                shutil.copyfile(source, folder / name)


def tower_parameters(model: Model) -> dict[str, nn.Parameter]:
    """Returns the parameters outside the language model: the vision tower, its projector, and any tower for sound."""
    inner = base_model(model)
    parts = (language_model(model), inner.get_output_embeddings(), getattr(inner, "score", None))
    of_language = {id(parameter) for part in parts if part is not None for parameter in part.parameters()}
    return {name: parameter for name, parameter in inner.named_parameters() if id(parameter) not in of_language}


def made_up_prompt(processor: Processor) -> Trajectory:
    """One with an image, and with no action. It is for trials, and for a pass that must run the tower without need."""
    saved = io.BytesIO()
    Image.radial_gradient("L").resize((96, 64)).save(saved, "PNG")
    file = ImageFile(digest_of(saved.getvalue()), saved.getvalue())
    parts = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
    text = f"See {processor.image_token} here"
    if processor.chat_template:  # Qwen's writes the tokens that go around an image
        text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    ids = list(map(int, processor(text=[text], images=[[open_image(file)]], add_special_tokens=False)["input_ids"][0]))
    marked_ids = tuple(processor.tokenizer.encode(text, add_special_tokens=False))
    return Trajectory(ids, ids[-1:], [False], [], "length", images=Images((file,), len(ids), marked_ids))


def image_inputs(model: Model, ids: Tensor, files: Sequence[ImageFile]) -> dict[str, Tensor]:
    """The arguments of the model's forward pass for these images, whose tokens `ids` has in the same order."""
    inner, processor = base_model(model), processor_of(model)
    assert processor is not None
    markers = str(processor.image_token) * len(files)
    made = processor(text=[markers], images=[list(map(open_image, files))], return_tensors="pt").to(ids.device)
    accepted = inspect.signature(inner.base_model.forward).parameters
    inputs = {
        name: value for name, value in made.items() if name in accepted and name not in ("input_ids", "attention_mask")
    }
    is_image = (ids == inner.config.image_token_id).long()
    return inputs | {name: is_image for name in _TOKEN_TYPES if name in inputs}


def own_positions(model: Model, ids: Tensor, mask: Tensor, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor] | None:
    """Returns the positions of a model that gives an image's tokens three dimensions, as Qwen-VL does, and else None.

    These are the positions, (3, rows, tokens), and for each row what to add to the index of any later token, (rows, 1).
    """
    trunk = base_model(model).base_model
    if not hasattr(trunk, "get_rope_index"):
        return None
    is_image = (ids == trunk.config.image_token_id).long()
    return trunk.get_rope_index(
        ids, mm_token_type_ids=is_image, image_grid_thw=inputs["image_grid_thw"], attention_mask=mask
    )
