"""The sizes of sequence and expert parallelism that a run can have. One that it cannot have is refused here."""

import math

from rlhf.errors import UserError
from rlhf.planner.shapes import Workload
from rlhf.utils.console import counted

_RANKS_OF_A_NODE = 8  # the all-to-all of experts is slow between nodes
_LEAST_TOKENS_TO_SPLIT = 2048  # on a rank. The activations of fewer are never what does not fit.


def sequence_parallel_sizes(work: Workload, ranks: int) -> list[int]:
    """The sizes to try, the smallest first."""
    given = work.config.train.sequence_parallel
    if given == "auto":
        sizes = [size for size in range(2, ranks + 1) if 2 * work.max_length > size * _LEAST_TOKENS_TO_SPLIT]
        return [1, *(size for size in sizes if not _sequence_obstacle(work, ranks, size))]
    if given > 1 and (obstacle := _sequence_obstacle(work, ranks, given)):
        possible = [size for size in range(2, ranks + 1) if not _sequence_obstacle(work, ranks, size)]
        raise _refusal("train.sequence_parallel", given, obstacle, possible, ranks)
    return [given]


def _sequence_obstacle(work: Workload, ranks: int, size: int) -> str | None:
    if ranks % size:
        return f"that does not divide the run's {counted(ranks, 'training rank')}"
    if work.images:
        return "a prompt's images cannot be split across ranks"
    models = {"policy": work.policy, "critic": work.critic, "reference": work.reference, "teacher": work.teacher}
    for role, shape in models.items():
        if shape and shape.needs_whole_sequences:
            return f"the {role}'s {shape.needs_whole_sequences} need the whole sequence"
        if shape and shape.heads % size:
            return f"that does not divide the {role}'s {counted(shape.heads, 'attention head')}"
    return None


def expert_parallel_size(work: Workload, ranks: int, rules_out_zero_3: str | None) -> int:
    """The number of ranks that split the experts. `rules_out_zero_3` is the setting, if any, that forbids ZeRO-3."""
    given = work.config.train.expert_parallel
    size = math.gcd(ranks, work.policy.experts, _RANKS_OF_A_NODE) if given == "auto" else given
    obstacle = _expert_obstacle(work, ranks, rules_out_zero_3, size) if size > 1 else None
    if obstacle and given != "auto":
        possible = [size for size in range(2, ranks + 1) if not _expert_obstacle(work, ranks, rules_out_zero_3, size)]
        raise _refusal("train.expert_parallel", given, obstacle, possible, ranks)
    return 1 if obstacle else size


def _expert_obstacle(work: Workload, ranks: int, rules_out_zero_3: str | None, size: int) -> str | None:
    if not work.policy.experts:
        return "the model has no experts, or none that transformers stacks in one tensor"
    if ranks % size:
        return f"that does not divide the run's {counted(ranks, 'training rank')}"
    if work.policy.experts % size:
        return f"that does not divide the {work.policy.experts} experts of a layer"
    if any(shape.adapted_experts for shape in work.learners):
        return "peft adds an adapter to all of a layer's experts at once (model.lora.experts)"
    if rules_out_zero_3:
        return f"that needs ZeRO-3, which {rules_out_zero_3} rules out"
    return None


def _refusal(key: str, given: int, obstacle: str, possible: list[int], ranks: int) -> UserError:
    sizes = " or ".join(map(str, [1, *possible]))
    advice = "Start more ranks with torchrun, or remove the key" if ranks == 1 else f"As things are, it can be {sizes}"
    return UserError(f"{key} is {given}, but {obstacle}. {advice}.")
