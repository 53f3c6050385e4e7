"""How TRL, verl and OpenRLHF each call a reward function, and telling them apart by its signature."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlhf.data.columns import column
from rlhf.data.tables import folded
from rlhf.errors import UserError, nearest
from rlhf.rewards.calls import Call, Description
from rlhf.seeds import derive_seed
from rlhf.types import Prompt, Sample

_MARKS = {
    "trl": {"completions", "completion_ids"},
    "verl": {"solution_str"},
    "verl_batch": {"solution_strs"},
    "openrlhf": {"queries"},
}
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")


@dataclass(frozen=True)
class RewardBatch:
    """One entry of `prompts` for each of `samples`."""

    prompts: Sequence[Prompt]
    samples: Sequence[Sample]
    state: Any = None  # TRL's trainer_state
    seed: int = 0

    @property
    def pairs(self) -> Iterator[tuple[Prompt, Sample]]:
        return zip(self.prompts, self.samples, strict=True)


def convention_of(function: Description) -> str:
    found = [name for name, marks in _MARKS.items() if marks & set(function.names)]
    if len(found) == 1:
        return found[0]
    takes_anything = not function.names and (function.takes_any_position or function.name == "compute_score")
    by_position = len(function.required) in (3, 4) and not set(function.required) & {"prompts", "trainer_state"}
    if found or takes_anything or by_position or function.name in ("reward_func", "compute_score"):
        raise UserError(
            f"The signature of '{function.name}' ({', '.join(function.names)}) does not show how to call it. Name an "
            "argument completions (TRL), solution_str or solution_strs (verl) or queries (OpenRLHF), or set "
            f"reward.convention to one of {', '.join(_MARKS)}."
        )
    return "trl"


def needs_answers(convention: str, function: Description) -> bool:
    return convention.startswith("verl") and bool({"ground_truth", "ground_truths"} & set(function.required))


def calls_for(
    convention: str, function: Description, batch: RewardBatch, columns: Sequence[str], fixed: Mapping[str, Any]
) -> list[Call]:
    """One for the batch, or one for each sample."""
    seeds = [derive_seed(batch.seed, sample.index) for sample in batch.samples]
    if convention == "openrlhf":
        return [Call(tuple(openrlhf_lists(batch).values()), dict(fixed), seeds[0])]
    if convention == "trl":
        return [Call((), _taken(function, _trl_arguments(batch, columns) | dict(fixed)), seeds[0])]
    values = [(p.source, s.text, p.answer, p.columns.get("extra_info") or {}) for p, s in batch.pairs]
    rows = [dict(zip(_VERL, each, strict=True)) for each in values]
    if convention == "verl":
        return [Call((), _taken(function, row | dict(fixed)), seed) for row, seed in zip(rows, seeds, strict=True)]
    lists = {f"{name}s": [row[name] for row in rows] for name in _VERL}
    return [Call((), _taken(function, lists | dict(fixed)), seeds[0])]


def openrlhf_lists(batch: RewardBatch) -> dict[str, list[Any]]:
    queries = [prompt.text + (sample.raw_text or sample.text) for prompt, sample in batch.pairs]
    return {"query": queries, "prompts": [p.text for p in batch.prompts], "labels": [p.answer for p in batch.prompts]}


def _trl_arguments(batch: RewardBatch, columns: Sequence[str]) -> dict[str, Any]:
    # A column is also offered in lower case, so that the header `Answer` serves the argument `answer`.
    arguments: dict[str, Any] = {}
    for name in columns:
        arguments[name] = [column(p.columns, name) for p in batch.prompts]
        arguments.setdefault(folded(name), arguments[name])
    completions = [
        s.text if isinstance(p.content, str) else s.turns or [{"role": "assistant", "content": s.text}]
        for p, s in batch.pairs
    ]
    arguments["prompts"], arguments["completions"] = [p.content for p in batch.prompts], completions
    arguments["completion_ids"] = [sample.trajectory.response_ids for sample in batch.samples]
    return arguments | {"trainer_state": batch.state, "log_metric": None, "log_extra": None}


def _taken(function: Description, offered: dict[str, Any]) -> dict[str, Any]:
    for name in function.required:
        if name not in offered:
            raise UserError(
                f"Reward function '{function.name}' needs the argument '{name}', which is not a column of the data "
                f"or in reward.kwargs.{nearest(name, offered)} It is called by keyword with {', '.join(offered)}."
            )
    return {name: value for name, value in offered.items() if function.takes_any_keyword or name in function.names}
