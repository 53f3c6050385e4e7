"""reasoning-gym's tasks, as `reasoning-gym:NAME[@split][?size=1000&option=value]`."""

import re
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl

import yaml

from rlhf.errors import UserError, first_line, nearest
from rlhf.types import Columns
from rlhf.utils.seeds import derive_seed

if TYPE_CHECKING:
    from reasoning_gym.dataset import ProceduralDataset

PREFIX = "reasoning-gym:"


def gym_rows(source: str) -> Iterator[Columns]:
    return (entry | {"data_source": source} for entry in _dataset(source))


def gym_score(source: str, response: str, answer: object, columns: Columns) -> float:
    """The task's own score for the last <answer> span, or for the whole response if it has no such span."""
    from reasoning_gym.dataset import ProceduralDataset

    dataset = _dataset(source)
    spans = re.findall(r"<answer>(.*?)</answer>", response, re.DOTALL)
    final_answer = spans[-1] if spans else response
    score = dataset.score_answer(final_answer.strip(), columns | {"answer": answer})
    if type(dataset).score_answer is ProceduralDataset.score_answer:
        return float(score == 1)  # the default scorer would give 123 most of a point for the answer 12
    return score


@cache
def _dataset(source: str) -> "ProceduralDataset":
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
        raise UserError(f"'{source}' has options that reasoning-gym cannot use: {first_line(error)}") from None
