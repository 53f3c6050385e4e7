"""SupervisedTask: the examples of sft, reward-model or dpo, read and checked before a model's weights load."""

from collections.abc import Callable
from dataclasses import dataclass

from rlhf.config.datasets import DataSet, held_out_sets
from rlhf.config.schema import Config
from rlhf.data.example_set import ExampleSet, build_examples
from rlhf.data.reward_text import RewardInput
from rlhf.data.special_tokens import listed_ends, listed_with_eos
from rlhf.data.unused_columns import name_unused_fields
from rlhf.distributed.ranks import Ranks
from rlhf.distributed.stop import raise_on_all_ranks
from rlhf.learner.zero import user_config
from rlhf.models.classifier import check_classifiable
from rlhf.models.load import length_limit, resolve_dtype, saved_end_ids
from rlhf.train.arguments import GivenModel
from rlhf.train.preflight import (
    check_mixture,
    check_models,
    check_tokens,
    check_training_keys,
    checked_processor,
    datasets_by_key,
    image_reader,
)
from rlhf.types import Architecture, Processor, Tokenizer
from rlhf.utils.console import log, warn


@dataclass(frozen=True)
class SupervisedTask:
    tokenizer: Tokenizer
    train: ExampleSet
    eval: dict[str, ExampleSet]  # a single set has the empty name
    max_length: int  # of an example
    processor: Processor | None  # None unless the data has images
    most_images: int  # in one example
    reward_input: RewardInput
    limit: int  # the most tokens that an example may have
    read_held_out: Callable[[DataSet], ExampleSet]  # for `Trainer.evaluate`


def load_supervised_task_across_ranks(config: Config, given: GivenModel, ranks: Ranks) -> SupervisedTask:
    architecture = given.architecture(config)
    check_training_keys(config)
    is_reward_model = config.algo.name == "reward_model"
    if is_reward_model:
        check_classifiable(architecture, "model.path")
    tokenizer = given.load_tokenizer(config)
    limit = length_limit(config.data.max_tokens, check_models(config, architecture, tokenizer))
    user_config(config.train, resolve_dtype(config.model.dtype))
    reader = None if is_reward_model else image_reader(config, architecture, given)

    sets: dict[str, ExampleSet] = {}
    end_ids = _end_ids(config, given, architecture, tokenizer)
    with raise_on_all_ranks(ranks):  # one rank reads for all
        if ranks.rank == 0:
            for key, datasets in datasets_by_key(config).items():
                sets[key] = build_examples(datasets, key, config, tokenizer, limit, end_ids, reader)
            shapes = [row for examples in sets.values() for row in examples.shapes.values()]
            name_unused_fields(shapes, tokenizer, config.data, reader is not None, hands_on_columns=False)
            check_mixture(config, sets["data.train"].dataset_sizes)
            check_tokens(max(examples.highest_token for examples in sets.values()), config, architecture)
            _warn_of_overlap(sets)
    figures = ranks.broadcast_object({key: examples.figures() for key, examples in sets.items()})
    sets = sets or figures

    train, most_images = sets["data.train"], max(examples.most_images for examples in sets.values())
    if "text" in train.forms and tokenizer.chat_template:
        rows = "Some rows are plain text, to which" if "chat" in train.forms else "The rows are plain text, so"
        log(f"{rows} the chat template is not applied. For prompts, data.chat=true applies it.")
    form = "both" if len(train.forms) > 1 else "chat" if "chat" in train.forms else "text"

    def read_held_out(dataset: DataSet) -> ExampleSet:
        (datasets,) = datasets_by_key(config, [dataset]).values()
        name = "the rows to evaluate"
        return build_examples(datasets, name, config, tokenizer, limit, end_ids, reader if most_images else None)

    return SupervisedTask(
        tokenizer,
        train,
        {dataset.name: sets[dataset.key] for dataset in held_out_sets(config)},
        max(examples.longest for examples in sets.values()),
        checked_processor(config, reader, most_images),
        most_images,
        RewardInput(form, config.data.chat_template_kwargs),  # type: ignore[arg-type]
        limit,
        read_held_out,
    )


def _end_ids(config: Config, given: GivenModel, architecture: Architecture, tokenizer: Tokenizer) -> tuple[int, ...]:
    if given.model is not None:
        return listed_ends(given.model, tokenizer)
    return listed_with_eos(saved_end_ids(config.model.path, architecture, config.model.revision), tokenizer)


def _warn_of_overlap(sets: dict[str, ExampleSet]) -> None:
    held_out = [digest for key, examples in sets.items() if key != "data.train" for digest in examples.hashes]
    in_both = set(held_out).intersection(sets["data.train"].hashes)
    if leaked := sum(digest in in_both for digest in held_out):
        warn(f"{leaked} of the {len(held_out)} examples of data.eval are in data.train too.")
