"""What every method checks of its keys, its models and its data, before any weights load."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from rlhf.config.datasets import DataSet, all_sets, held_out_sets, training_sets, training_weights
from rlhf.config.methods import refuse_unused_keys
from rlhf.config.schema import Config
from rlhf.data.folders import TEST, TRAIN, VALIDATION, datasets_with_splits
from rlhf.data.images import ImageReader
from rlhf.errors import UserError
from rlhf.learner.optimizers import check_optimizer
from rlhf.models.classifier import is_saved_classifier
from rlhf.models.files import files_of
from rlhf.models.load import context_length, load_causal_config, load_tokenizer
from rlhf.models.lora import adapter_vocabulary, check_adapter
from rlhf.models.vision import reads_images
from rlhf.tracking.services import check_services
from rlhf.train.arguments import GivenModel
from rlhf.types import Architecture, Processor, Tokenizer
from rlhf.utils.console import counted, warn


def check_training_keys(config: Config) -> None:
    """The config itself allows these values, since a batch job may have them, or Trainer be given objects for them."""
    refuse_unused_keys(config)
    check_services(config)
    check_optimizer(config.train.optimizer)
    if config.export.hub:
        raise UserError("export.hub is for the export command. Remove it, and export the run when it has finished.")
    if config.checkpoint.best_metric and not config.data.eval:
        raise UserError("checkpoint.best_metric needs held-out rows. Set data.eval, or remove it.")
    if not training_sets(config):
        raise UserError("data.train is required. Set it to a file or folder of rows, or a data set's id on the hub.")
    for dataset in all_sets(config):
        if not dataset.paths and not dataset.env.brings_rows:
            raise UserError(f"{dataset.key}.path is required. Set it to a file, a folder or a data set's hub id.")
    if config.eval.every and not config.data.eval:
        raise UserError("eval.every needs held-out prompts. Set data.eval, or eval.every=0.")
    if config.data.weights is not None and len(config.data.weights) != len(config.data.train):
        raise UserError(
            f"data.weights has {counted(len(config.data.weights), 'number')}, and needs one for each of the "
            f"{len(config.data.train)} sources of data.train."
        )
    if config.rollout.temperature == 0:
        raise UserError("training needs rollout.temperature above 0; eval.temperature may be 0.")
    if config.rollout.engine == "deepspeed":
        raise UserError("rollout.engine=deepspeed is for batch jobs. Train with vllm or hf.")
    if config.model.dtype == "float16":
        raise UserError("model.dtype=float16 is for batch jobs. Train in bfloat16 or float32.")


def datasets_by_key(config: Config, held_out: Sequence[DataSet] | None = None) -> dict[str, list[DataSet]]:
    """Returns the sets that are read into data.train, and those of each held-out set, with each folder's split.

    With `held_out`, it returns only those.
    """

    def with_splits(dataset: DataSet, key: str, splits: list[str]) -> DataSet:
        return replace(dataset, paths=datasets_with_splits(key, dataset.paths, splits))

    wanted = {}
    if held_out is None:
        wanted["data.train"] = [with_splits(dataset, "data.train", [TRAIN]) for dataset in training_sets(config)]
    for dataset in held_out or held_out_sets(config):
        dataset = with_splits(dataset, dataset.key, [VALIDATION, TEST])
        wanted[dataset.key] = [replace(dataset, paths=(path,)) for path in dataset.paths] or [dataset]
    return wanted


def check_mixture(config: Config, sizes: Counter[int]) -> None:
    for number, dataset in enumerate(training_sets(config) if training_weights(config) else ()):
        if not sizes[number]:
            given = (
                f"{dataset.key} has a share" if dataset.name else f"data.weights gives a share to '{dataset.paths[0]}'"
            )
            raise UserError(f"{given}, but none of its rows is left.")


def check_tokens(highest: tuple[int, str], config: Config, policy: Architecture) -> None:
    """`highest` is the data's highest token, and a row that has it. An adapter may bring embeddings for more tokens."""
    token, place = highest
    of_adapter = adapter_vocabulary(config.model.adapter) if config.model.adapter else None
    if token >= (of_adapter or policy.get_text_config().vocab_size):
        raise UserError(f"{place}: the model has no token {token}. Does model.tokenizer fit it?")


def image_reader(config: Config, policy: Architecture, given: GivenModel) -> ImageReader | None:
    """Images that have no file of their own are stored beside the run's folder, where all nodes can see them."""
    if not (config.data.images and reads_images(policy)):
        return None
    store = (Path(config.output).expanduser().parent if config.output else Path("runs")) / ".images"
    return ImageReader(partial(given.load_processor, config), config.data, store)


def checked_processor(config: Config, reader: ImageReader | None, most_images: int) -> Processor | None:
    """Returns the processor, once every model is known to read images, or None for a run without images."""
    if reader is None or not most_images:
        for key in ("train_vision", "processor_kwargs"):
            if getattr(config.model, key):
                raise UserError(f"model.{key} is set, but no image reaches the model. Remove the key.")
        return None
    for key, path in _other_models(config).items():
        if not reads_images(load_causal_config(key, path, config.model.trust_remote_code)):
            raise UserError(f"{key}: '{path}' does not read images, and the data has some.")
    return reader.processor


def check_models(config: Config, policy: Architecture, tokenizer: Tokenizer) -> int | None:
    """Returns the shortest context among the models that read the policy's tokens."""
    trust, size = config.model.trust_remote_code, policy.get_text_config().vocab_size
    contexts = [context_length(policy), config.rollout.vllm.get("max_model_len")]
    if config.model.adapter:
        check_adapter(config.model.adapter, config.model.lora.alpha)
    if config.algo.name != "reward_model":
        _check_not_a_classifier("model.path", policy)
    for key, path in _other_models(config).items():
        if path == config.model.path:
            continue
        other = load_causal_config(key, path, trust)
        if key != "critic.path":
            _check_not_a_classifier(key, other)
        contexts.append(context_length(other))
        if other.get_text_config().vocab_size < size:
            raise UserError(f"{key}: '{path}' has a smaller vocabulary than the policy, whose token ids it reads.")
        _check_same_tokens(key, path, tokenizer, trust, has_same_size=other.get_text_config().vocab_size == size)
    return min((context for context in contexts if isinstance(context, int) and context > 0), default=None)


def _check_not_a_classifier(key: str, architecture: Architecture) -> None:
    """Refuses or warns of a reward model in a language model's place.

    With tied embeddings, a reward model loads as a language model without complaint.
    """
    if is_saved_classifier(architecture):
        message = f"{key} is a reward model or classifier, which was not trained to predict text."
        if key == "teacher.path":
            raise UserError(message)
        warn(f"{message} Was it meant for reward.model?")


def _other_models(config: Config) -> dict[str, str]:
    paths = {
        "critic.path": config.critic.path,
        "reference.path": config.reference.path,
        "teacher.path": config.teacher.path and files_of(config.teacher.path).path,
    }
    return {key: path for key, path in paths.items() if path}


def _check_same_tokens(key: str, path: str, tokenizer: Tokenizer, trust_remote_code: bool, has_same_size: bool) -> None:
    """A teacher may have no further tokens either, since the student could not give them their probability."""
    ours, is_teacher = tokenizer.get_vocab(), key == "teacher.path"
    try:
        theirs = load_tokenizer(key, path, trust_remote_code).get_vocab()
        fits = theirs == ours if is_teacher else all(theirs.get(token) == index for token, index in ours.items())
    except UserError:
        fits = has_same_size or not is_teacher  # saved without a tokenizer: the size is all there is to go by
    if not fits:
        raise UserError(
            f"{key}: '{path}' has another tokenizer than the policy, and so another vocabulary of token ids."
        )
