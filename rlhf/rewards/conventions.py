"""How TRL, verl and OpenRLHF each call a reward function, and telling them apart by its signature."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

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
_TRL_OWN = ("prompts", "completions", "completion_ids", "trainer_state")
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")


@dataclass(frozen=True)
class Batch:
    """One entry of `prompts` for each of `samples`."""

    prompts: Sequence[Prompt]
    samples: Sequence[Sample]
    state: Any = None  # TRL's trainer_state
    seed: int = 0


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
    convention: str, function: Description, batch: Batch, columns: Sequence[str], fixed: Mapping[str, Any]
) -> list[Call]:
    """One for the batch, or one for each sample."""
    pairs = list(zip(batch.prompts, batch.samples, strict=True))
    seeds = [derive_seed(batch.seed, sample.index) for sample in batch.samples]
    if convention == "openrlhf":
        return [Call(tuple(openrlhf_lists(batch).values()), dict(fixed), seeds[0])]
    if convention == "trl":
        return [Call((), _taken(function, _trl_arguments(batch, columns) | dict(fixed)), seeds[0])]
    rows = [
        dict(zip(_VERL, (p.source, s.text, p.answer, p.columns.get("extra_info") or {}), strict=True)) for p, s in pairs
    ]
    if convention == "verl":
        return [Call((), _taken(function, row | dict(fixed)), seed) for row, seed in zip(rows, seeds, strict=True)]
    return [
        Call((), _taken(function, {f"{name}s": [row[name] for row in rows] for name in _VERL} | dict(fixed)), seeds[0])
    ]


def openrlhf_lists(batch: Batch) -> dict[str, list[Any]]:
    queries = [
        prompt.text + (sample.raw_text or sample.text)
        for prompt, sample in zip(batch.prompts, batch.samples, strict=True)
    ]
    return {"query": queries, "prompts": [p.text for p in batch.prompts], "labels": [p.answer for p in batch.prompts]}


def _trl_arguments(batch: Batch, columns: Sequence[str]) -> dict[str, Any]:
    # A column is also offered in lower case, so that the header `Answer` serves the argument `answer`.
    folded = [{name.strip().casefold(): value for name, value in p.columns.items()} for p in batch.prompts]
    arguments: dict[str, Any] = {}
    for name in columns:
        plain = name.strip().casefold()
        arguments[name] = [p.columns.get(name, row.get(plain)) for p, row in zip(batch.prompts, folded, strict=True)]
        arguments.setdefault(plain, arguments[name])
    completions = [
        sample.text
        if isinstance(prompt.content, str)
        else sample.turns or [{"role": "assistant", "content": sample.text}]
        for prompt, sample in zip(batch.prompts, batch.samples, strict=True)
    ]
    own = (
        [p.content for p in batch.prompts],
        completions,
        [s.trajectory.response_ids for s in batch.samples],
        batch.state,
    )
    return arguments | dict(zip(_TRL_OWN, own, strict=True)) | {"log_metric": None, "log_extra": None}


def _taken(function: Description, offered: dict[str, Any]) -> dict[str, Any]:
    for name in function.required:
        if name not in offered:
            raise UserError(
                f"Reward function '{function.name}' needs the argument '{name}', which is not a column of the data "
                f"or in reward.kwargs.{nearest(name, offered)} It is called by keyword with {', '.join(offered)}."
            )
    return (
        offered if function.takes_any_keyword else {name: offered[name] for name in offered if name in function.names}
    )
