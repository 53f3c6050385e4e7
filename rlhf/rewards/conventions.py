"""How TRL, verl and OpenRLHF each call a reward function, and telling them apart by its signature."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from rlhf.data.columns import column
from rlhf.data.tables import folded
from rlhf.errors import UserError, nearest
from rlhf.rewards.calls import Call, FunctionInfo
from rlhf.types import Group, Messages, Prompt, Sample
from rlhf.utils.seeds import derive_seed

# The parameter names that show which convention a function follows.
_TELLING_PARAMETERS = {
    "trl": {"completions", "completion_ids"},
    "verl": {"solution_str"},
    "verl_batch": {"solution_strs"},
    "openrlhf": {"queries"},
}


@dataclass(frozen=True)
class RewardBatch:
    """Samples to be scored. `prompts[i]` is the prompt of `samples[i]`."""

    prompts: Sequence[Prompt]
    samples: Sequence[Sample]
    state: object = None  # TRL's trainer_state
    seed: int = 0
    group_ids: Sequence[int] = ()  # for each sample, a number that only its group has

    @property
    def pairs(self) -> Iterator[tuple[Prompt, Sample]]:
        return zip(self.prompts, self.samples, strict=True)

    @classmethod
    def of(cls, groups: Iterable[Group], state: object = None, seed: int = 0) -> Self:
        """Makes a batch of the groups' samples. An episode that has failed is left out, and stays unscored."""
        prompts, samples, group_ids = [], [], []
        for group in groups:
            played = [sample for sample in group.samples if not sample.failure]
            if played:
                prompts += [group.prompt] * len(played)
                samples += played
                group_ids += [derive_seed(seed, group.prompt.row, group.samples[0].index)] * len(played)
        return cls(prompts, samples, state, seed, group_ids)

    def groups(self) -> list[Group]:
        by_id: dict[int, Group] = {}
        for group_id, (prompt, sample) in zip(self.group_ids, self.pairs, strict=True):
            by_id.setdefault(group_id, Group(prompt, [])).samples.append(sample)
        return list(by_id.values())


def convention_of(function: FunctionInfo) -> str:
    """The convention that the function's signature shows. It is TRL's unless something points to another."""
    fitting = [name for name, telling in _TELLING_PARAMETERS.items() if telling & set(function.parameters)]
    if len(fitting) == 1:
        return fitting[0]
    takes_only_varargs = not function.parameters and function.takes_any_position
    has_trl_parameter = bool(set(function.required) & {"prompts", "trainer_state"})
    may_expect_positions = len(function.required) in (3, 4) and not has_trl_parameter  # as in OpenRLHF and verl
    has_other_frameworks_name = function.name in ("reward_func", "compute_score")
    if fitting or takes_only_varargs or may_expect_positions or has_other_frameworks_name:
        raise UserError(
            f"The signature of '{function.name}' ({', '.join(function.parameters)}) does not show how to call it. "
            "Name an argument completions (TRL), solution_str or solution_strs (verl) or queries (OpenRLHF), or set "
            f"reward.convention to one of {', '.join(_TELLING_PARAMETERS)}."
        )
    return "trl"


def needs_answers(convention: str, function: FunctionInfo) -> bool:
    return convention.startswith("verl") and bool({"ground_truth", "ground_truths"} & set(function.required))


def calls_for(
    convention: str, function: FunctionInfo, batch: RewardBatch, columns: Sequence[str], kwargs: Mapping[str, object]
) -> list[Call]:
    """One call for the whole batch, or under verl's convention, one for each sample. `kwargs` is reward.kwargs."""
    seeds = [derive_seed(batch.seed, sample.index) for sample in batch.samples]

    def by_keyword(arguments: Mapping[str, object], seed: int) -> Call:
        return Call((), _accepted_arguments(function, {**arguments, **kwargs}), seed)

    of_sets: dict[str, Any] = {
        "set_name": [prompt.set_name for prompt in batch.prompts],
        "group_id": list(batch.group_ids),
    }
    # Other frameworks have neither, so a function gets each only if it names it. A column of that name comes first.
    of_sets = {name: values for name, values in of_sets.items() if name in function.parameters}
    if convention == "openrlhf":
        by_position = openrlhf_lists(batch)
        further = function.parameters[len(by_position) :]
        named = {name: values for name, values in (of_sets | _column_lists(batch, columns)).items() if name in further}
        return [Call(tuple(by_position.values()), {**named, **kwargs}, seeds[0])]
    if convention == "trl":
        arguments = of_sets | _trl_arguments(batch, columns)
        if "completion_mask" in function.parameters:  # TRL has none, so its functions do not expect it
            arguments.setdefault("completion_mask", [sample.trajectory.action_mask for sample in batch.samples])
        return [by_keyword(arguments, seeds[0])]
    per_sample = [_verl_arguments(prompt, sample) for prompt, sample in batch.pairs]
    if convention == "verl":
        calls = []
        for index, prompt in enumerate(batch.prompts):
            of_its_set = {name: values[index] for name, values in of_sets.items()}
            arguments = of_its_set | _row_columns(function, prompt, columns) | per_sample[index]
            calls.append(by_keyword(arguments, seeds[index]))
        return calls
    # verl's batch form takes the same arguments as lists, under plural names.
    lists = {f"{name}s": [arguments[name] for arguments in per_sample] for name in per_sample[0]}
    return [by_keyword(of_sets | _column_lists(batch, columns) | lists, seeds[0])]


def openrlhf_lists(batch: RewardBatch) -> dict[str, list[object]]:
    """What OpenRLHF sends to a server, and in this order gives to a function. A query is a prompt and its response."""
    return {
        "query": [prompt.text + (sample.raw_text or sample.text) for prompt, sample in batch.pairs],
        "prompts": [prompt.text for prompt in batch.prompts],
        "labels": [prompt.answer for prompt in batch.prompts],
    }


def _verl_arguments(prompt: Prompt, sample: Sample) -> dict[str, object]:
    return {
        "data_source": prompt.source or prompt.set_name,
        "solution_str": sample.text,
        "ground_truth": prompt.answer,
        "extra_info": prompt.columns.get("extra_info") or {},
    }


def _by_argument_name(columns: Sequence[str]) -> dict[str, str]:
    """Each column under its own name and its lower-case one, so that the header `Answer` serves `answer`."""
    return {folded(name): name for name in reversed(columns)} | {name: name for name in columns}


def _column_lists(batch: RewardBatch, columns: Sequence[str]) -> dict[str, object]:
    return {
        argument: [column(prompt.columns, name) for prompt in batch.prompts]
        for argument, name in _by_argument_name(columns).items()
    }


def _row_columns(function: FunctionInfo, prompt: Prompt, columns: Sequence[str]) -> dict[str, object]:
    """The row's cells. Where it has no value, an argument keeps its default, or is None if it has no default."""
    cells = {argument: column(prompt.columns, name) for argument, name in _by_argument_name(columns).items()}
    has_default = set(function.parameters) - set(function.required)
    return {argument: cell for argument, cell in cells.items() if cell is not None or argument not in has_default}


def _trl_arguments(batch: RewardBatch, columns: Sequence[str]) -> dict[str, object]:
    arguments = _column_lists(batch, columns)
    if any(sample.environment for sample in batch.samples):
        arguments["environments"] = [sample.environment for sample in batch.samples]
    return arguments | {
        "prompts": [prompt.content for prompt in batch.prompts],
        "completions": [_trl_completion(prompt, sample) for prompt, sample in batch.pairs],
        "completion_ids": [sample.trajectory.response_ids for sample in batch.samples],
        "trainer_state": batch.state,
        "log_metric": None,  # `RewardFunction` fills these two in, in the process that makes the call
        "log_extra": None,
    }


def _trl_completion(prompt: Prompt, sample: Sample) -> str | Messages:
    """TRL answers a string with a string, and a chat with a list of messages."""
    if isinstance(prompt.content, str):
        return sample.text
    return sample.turns or [{"role": "assistant", "content": sample.text}]


def _accepted_arguments(function: FunctionInfo, offered: dict[str, object]) -> dict[str, object]:
    """Returns those of the `offered` keyword arguments that the function takes."""
    for name in function.required:
        if name == "environments" and name not in offered:
            advice = "Set env.path." if "completions" in offered else "Only a function of completions gets them."
            raise UserError(f"Reward function '{function.name}' takes environments, and there is none. {advice}")
        if name not in offered:
            raise UserError(
                f"Reward function '{function.name}' needs the argument '{name}', which is not a column of the data "
                f"or in reward.kwargs.{nearest(name, offered)} It is called by keyword with {', '.join(offered)}."
            )
    if function.takes_any_keyword:
        return offered
    return {name: value for name, value in offered.items() if name in function.parameters}
