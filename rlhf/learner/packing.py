"""Laying trajectories out for a forward pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.types import Trajectory


class Segment(NamedTuple):
    """A run of tokens that attends to itself, and to all of the earlier segment `prefix`."""

    length: int
    prefix: int | None


class Segments:
    """The segments of one packed row, in order.

    This is no tuple, since torch.compile would look inside one, and compile again for each set of lengths.
    """

    def __init__(self, *segments: Segment) -> None:
        self._segments = segments

    def __iter__(self) -> Iterator[Segment]:
        return iter(self._segments)

    def __getitem__(self, index: int) -> Segment:
        return self._segments[index]


class TrialSegments(Segments):
    """Segments for the trial of the packed pass, on which the attention function notes what the model asks of it."""

    def __init__(self, *segments: Segment) -> None:
        super().__init__(*segments)
        self.unsupported: set[str] = set()
        self.has_window = False


def spans_of(segments: Segments) -> list[slice]:
    ends = accumulate(segment.length for segment in segments)
    return [slice(end - segment.length, end) for segment, end in zip(segments, ends, strict=True)]


def sent_to(device: torch.device, tensor: Tensor) -> Tensor:
    """Copies to a GPU from pinned memory, since a plain copy makes the host wait for all the work queued there."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@dataclass(frozen=True)
class Pack:
    """The input of one forward pass. With T input tokens and A actions, over all of its trajectories:"""

    input_ids: Tensor  # (1, T) in segments; or, with no segments, a right-padded row for each trajectory
    position_ids: Tensor  # of the same shape
    segments: Segments | None
    sources: Tensor  # (A,): for each action, the place in the flattened input whose output predicts it
    targets: Tensor  # (A,): the actions, trajectory after trajectory


def split_into_micro_batches(
    trajectories: Sequence[Trajectory], budget: int, shares_prompts: bool
) -> list[list[Trajectory]]:
    """Consecutive runs of at most `budget` input tokens. A group is split only if it is over that by itself."""
    size = _shared_size if shares_prompts else _padded_size
    batches = _filled(trajectories, budget, shares_prompts)
    if len(batches) < 2:
        return batches
    # The same number of passes, made even in size, take the same time and less memory.
    total = sum(map(size, batches))
    even = _filled(trajectories, min(int(1.15 * total / len(batches)), budget), shares_prompts)
    costs_no_more = len(even) == len(batches) and sum(map(size, even)) <= total
    return even if costs_no_more else batches


def _filled(trajectories: Sequence[Trajectory], budget: int, shares_prompts: bool) -> list[list[Trajectory]]:
    """Fills each micro-batch up to `budget` before it starts the next."""
    size = _shared_size if shares_prompts else _padded_size
    batches: list[list[Trajectory]] = []
    for _, members in groupby(trajectories, key=lambda trajectory: trajectory.prompt_ids):
        group = list(members)
        stays_whole = shares_prompts and size(group) <= budget
        parts = [group] if stays_whole else [[trajectory] for trajectory in group]
        for part in parts:
            if batches and size(batches[-1] + part) <= budget:
                batches[-1] += part
            else:
                batches.append(part)
    return batches


def _shared_size(trajectories: list[Trajectory]) -> int:
    prompts = groupby(trajectory.prompt_ids for trajectory in trajectories)
    return sum(len(prompt) for prompt, _ in prompts) + sum(len(each.response_ids) - 1 for each in trajectories)


def _padded_size(trajectories: list[Trajectory]) -> int:
    return len(trajectories) * max(len(each.prompt_ids) + len(each.response_ids) - 1 for each in trajectories)


def shared_pack(trajectories: list[Trajectory], device: torch.device) -> Pack:
    """One row, in which neighbours with the same prompt share one copy of it."""
    ids: list[int] = []
    positions: list[int] = []
    sources: list[int] = []
    segments: list[Segment] = []
    for prompt, members in groupby(trajectories, key=lambda trajectory: trajectory.prompt_ids):
        group, prompt_segment = list(members), len(segments)
        ids += prompt
        positions += range(len(prompt))
        prompt_end = len(ids) - 1
        segments.append(Segment(len(prompt), None))
        for trajectory in group:
            fed = trajectory.response_ids[:-1]  # the last token predicts nothing
            sources += _of_actions(trajectory, [prompt_end, *range(len(ids), len(ids) + len(fed))])
            ids += fed
            positions += range(len(prompt), len(prompt) + len(fed))
            if len(group) == 1:  # a prompt that is not shared makes one segment with its response
                segments[-1] = Segment(len(prompt) + len(fed), None)
            elif fed:
                segments.append(Segment(len(fed), prompt_segment))
    return _pack(trajectories, [ids], [positions], Segments(*segments), sources, device)


def padded_pack(trajectories: list[Trajectory], device: torch.device) -> Pack:
    """The plain layout. Padding follows every real token, so a causal model needs no mask."""
    rows = [_inputs(trajectory) for trajectory in trajectories]
    width, sources = max(map(len, rows)), []
    for index, (row, trajectory) in enumerate(zip(rows, trajectories, strict=True)):
        places = range(index * width + len(trajectory.prompt_ids) - 1, index * width + len(row))
        sources += _of_actions(trajectory, places)
    ids = [row + [0] * (width - len(row)) for row in rows]
    return _pack(trajectories, ids, [list(range(width))] * len(rows), None, sources, device)


def _pack(
    trajectories: list[Trajectory],
    ids: list[list[int]],
    positions: list[list[int]],
    segments: Segments | None,
    sources: list[int],
    device: torch.device,
) -> Pack:
    def tensor(values: Sequence[object]) -> Tensor:
        return sent_to(device, torch.tensor(values, dtype=torch.long))

    targets = [token for each in trajectories for token in _of_actions(each, each.response_ids)]
    return Pack(tensor(ids), tensor(positions), segments, tensor(sources), tensor(targets))


def _inputs(trajectory: Trajectory) -> list[int]:
    return trajectory.prompt_ids + trajectory.response_ids[:-1]  # the last token predicts nothing


def _of_actions(trajectory: Trajectory, per_token: Sequence[int]) -> list[int]:
    return [item for item, is_action in zip(per_token, trajectory.action_mask, strict=True) if is_action]
