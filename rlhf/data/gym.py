"""reasoning-gym's tasks, as `reasoning-gym:NAME[@split][?size=1000&option=value]`."""

import re
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from typing import Any
from urllib.parse import parse_qsl

import yaml

from rlhf.errors import UserError, first_line, nearest
from rlhf.seeds import derive_seed

PREFIX = "reasoning-gym:"


def gym_rows(source: str) -> Iterator[dict[str, Any]]:
    return (entry | {"data_source": source} for entry in _dataset(source))


def gym_score(source: str, response: str, answer: Any, columns: dict[str, Any]) -> float:
    from reasoning_gym.dataset import ProceduralDataset

    dataset, marked = _dataset(source), re.findall(r"<answer>(.*?)</answer>", response, re.DOTALL)
    entry = columns | {"answer": answer}
    score = dataset.score_answer((marked[-1] if marked else response).strip(), entry)
    # The default scorer would give 123 most of a point for the answer 12.
    return float(score == 1) if type(dataset).score_answer is ProceduralDataset.score_answer else score


@cache
def _dataset(source: str) -> Any:
    if not find_spec("reasoning_gym"):
        raise UserError(f"'{source}' needs reasoning-gym. Install this package with its gym extra.")
    import reasoning_gym

    task, _, query = source.removeprefix(PREFIX).partition("?")
    name, _, split = task.partition("@")
    if name not in reasoning_gym.factory.DATASETS:
        raise UserError(f"reasoning-gym has no task '{name}'.{nearest(name, reasoning_gym.factory.DATASETS)}")
    try:
        options = {"size": 1000} | {key: yaml.safe_load(value) for key, value in parse_qsl(query, strict_parsing=True)}
        # Item i takes seed + i, so seeds that are near each other would share their items.
        options["seed"] = derive_seed(split or "train", options.get("seed", 0)) % 2**31
        return reasoning_gym.create_dataset(name, **options)
    except (TypeError, ValueError, AssertionError, yaml.YAMLError) as error:
        raise UserError(f"'{source}': {first_line(error)}") from None
