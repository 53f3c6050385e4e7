"""Reading rows and prompts as a run does."""

import tiny

from rlhf import load_config
from rlhf.config.datasets import training_sets
from rlhf.config.schema import DataConfig
from rlhf.data.columns import load_rows
from rlhf.data.example_set import build_examples
from rlhf.data.prompt_set import build_prompts
from rlhf.data.unused_columns import name_unused_fields
from rlhf.types import trajectories_of

USER = {"role": "user", "content": "Weather?"}


def load(*paths, needs_answer=True, **settings):
    config = DataConfig(train=[str(path) for path in paths], **settings)
    return load_rows(config.train, config, needs_answer)


def contents(*sources, **settings):
    return [row.content for row in load(*sources, needs_answer=False, **settings)]


def prompts_of(path, template=tiny.TEMPLATE, limit=1000, **settings):
    rows = load(path, needs_answer=False)
    tokenizer, config = tiny.tokenizer(template), DataConfig(**settings)
    prompts = build_prompts(rows, tokenizer, config, limit, "data.train")
    name_unused_fields(prompts.shapes.values(), tokenizer, config, reads_images=False, hands_on_columns=True)
    return prompts


def marked(trajectory, tokenizer):
    text, was_trained = tokenizer.decode(trajectory.prompt_ids), False
    for token, is_trained in zip(trajectory.response_ids, trajectory.action_mask, strict=True):
        text += ("" if is_trained == was_trained else "«" if is_trained else "»") + tokenizer.decode([token])
        was_trained = is_trained
    return text + "»" * was_trained


def texts_of(source, *words, method="sft", tokenizer=None, limit=2000):
    """The text of each prompt or trajectory that `method` makes of a file, with what is trained between « and »."""
    config, tokenizer = load_config(None, [f"algo.name={method}", *words]), tokenizer or tiny.tokenizer()
    if config.trains_on_examples:
        rows = build_examples(one_set(source), "data.train", config, tokenizer, limit, [tokenizer.eos_token_id], None)
        trajectories = [each for index in range(len(rows)) for each in trajectories_of(rows[index].samples)]
        is_scored = method == "reward_model"
        texts = [tokenizer.decode(each.prompt_ids) if is_scored else marked(each, tokenizer) for each in trajectories]
    else:
        rows = build_prompts(load_rows([str(source)], config.data, False), tokenizer, config.data, limit, "data.train")
        texts = [tokenizer.decode(prompt.ids) for prompt in rows]
    name_unused_fields(rows.shapes.values(), tokenizer, config.data, reads_images=False, hands_on_columns=False)
    return texts


def one_set(source):
    return training_sets(load_config({"data": {"train": str(source)}}))
