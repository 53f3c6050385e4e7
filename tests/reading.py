"""Reading rows and prompts as a run does."""

import tiny

from rlhf.config.schema import DataConfig
from rlhf.data.columns import load_rows
from rlhf.data.prompt_set import build_prompts

USER = {"role": "user", "content": "Weather?"}


def load(*paths, needs_answer=True, **settings):
    config = DataConfig(train=[str(path) for path in paths], **settings)
    return load_rows(config.train, config, needs_answer)


def contents(*sources, **settings):
    return [row.content for row in load(*sources, needs_answer=False, **settings)]


def prompts_of(path, template=tiny.TEMPLATE, limit=1000, **settings):
    rows = load(path, needs_answer=False)
    return build_prompts(rows, tiny.tokenizer(template), DataConfig(**settings), limit, "data.train")
