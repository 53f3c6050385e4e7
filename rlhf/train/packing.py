"""Laying trajectories out for a forward pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.types import Sample, Trajectory


class Segment(NamedTuple):
    """A run of tokens that attends to itself, and to all of the earlier segment `prefix`."""

    length: int
    prefix: int | None


class Segments:
    """Those of one packed row, in order. torch.compile would look inside a tuple, and compile again for each length."""

    def __init__(self, *segments: Segment) -> None:
        self._segments = segments

    def __iter__(self) -> Iterator[Segment]:
        return iter(self._segments)

    def __getitem__(self, index: int) -> Segment:
        return self._segments[index]


class TrialSegments(Segments):
    """For the check of the packed pass. Attention notes here what the model asks of it."""

    def __init__(self, *segments: Segment) -> None:
        super().__init__(*segments)
        self.unsupported: set[str] = set()
        self.has_window = False


def spans_of(segments: Segments) -> list[slice]:
    ends = accumulate(segment.length for segment in segments)
    return [slice(end - segment.length, end) for segment, end in zip(segments, ends, strict=True)]


def sent_to(device: torch.device, tensor: Tensor) -> Tensor:
    """A plain copy to a GPU makes the host wait for all the work queued there. One from pinned memory does not."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@dataclass(frozen=True)
class Pack:
    samples: list[Sample]
    input_ids: Tensor  # one row of segments; or, with no segments, a right-padded row for each sample
    position_ids: Tensor
    segments: Segments | None
    sources: Tensor  # for each action, the place in the flattened input whose output predicts it
    targets: Tensor  # the actions, sample after sample

    def gather(self, field: str) -> Tensor:
        """A per-action field of the samples, in the order of the pack's outputs."""
        return sent_to(self.targets.device, torch.cat([getattr(sample, field) for sample in self.samples]))

    def spread(self, per_sample: Sequence[float]) -> Tensor:
        counts = torch.tensor([sample.actions for sample in self.samples])
        return sent_to(self.targets.device, torch.tensor(per_sample, dtype=torch.float32).repeat_interleave(counts))

    def split(self, per_action: Tensor) -> Sequence[Tensor]:
        return per_action.detach().split([sample.actions for sample in self.samples])


def cut(samples: Sequence[Sample], budget: int, shared: bool) -> list[list[Sample]]:
    """Runs of at most `budget` input tokens. A group is cut only if it is over that alone, and a sample never."""
    size = _shared_size if shared else _padded_size
    batches = _filled(samples, budget, shared)
    total = sum(map(size, batches))
    # As many passes of like size take the same time, and less memory.
    even = _filled(samples, min(int(1.15 * total / len(batches)), budget), shared) if len(batches) > 1 else batches
    return even if len(even) == len(batches) and sum(map(size, even)) <= total else batches


def _filled(samples: Sequence[Sample], budget: int, shared: bool) -> list[list[Sample]]:
    size = _shared_size if shared else _padded_size
    batches: list[list[Sample]] = []
    for _, members in groupby(samples, key=lambda sample: sample.trajectory.prompt_ids):
        group = list(members)
        for part in [group] if shared and size(group) <= budget else [[sample] for sample in group]:
            if batches and size(batches[-1] + part) <= budget:
                batches[-1] += part
            else:
                batches.append(part)
    return batches


def _shared_size(samples: list[Sample]) -> int:
    prompts = groupby(sample.trajectory.prompt_ids for sample in samples)
    return sum(len(prompt) for prompt, _ in prompts) + sum(len(s.trajectory.response_ids) - 1 for s in samples)


def _padded_size(samples: list[Sample]) -> int:
    return len(samples) * max(len(s.trajectory.prompt_ids) + len(s.trajectory.response_ids) - 1 for s in samples)


def shared_pack(samples: list[Sample], device: torch.device) -> Pack:
    """One row, in which neighbours with the same prompt share one copy of it."""
    ids: list[int] = []
    positions: list[int] = []
    sources: list[int] = []
    segments: list[Segment] = []
    for prompt, members in groupby((sample.trajectory for sample in samples), key=lambda t: t.prompt_ids):
        group, prompt_segment = list(members), len(segments)
        ids += prompt
        positions += range(len(prompt))
        prompt_end = len(ids) - 1
        segments.append(Segment(len(prompt), None))
        for trajectory in group:
            fed = trajectory.response_ids[:-1]
            sources += _of_actions(trajectory, [prompt_end, *range(len(ids), len(ids) + len(fed))])
            ids += fed
            positions += range(len(prompt), len(prompt) + len(fed))
            if len(group) == 1:
                segments[-1] = Segment(len(prompt) + len(fed), None)
            elif fed:
                segments.append(Segment(len(fed), prompt_segment))
    return _pack(samples, [ids], [positions], Segments(*segments), sources, device)


def padded_pack(samples: list[Sample], device: torch.device) -> Pack:
    """The plain layout. Padding follows every real token, so a causal model needs no mask."""
    rows = [_inputs(sample.trajectory) for sample in samples]
    width, sources = max(map(len, rows)), []
    for index, (row, sample) in enumerate(zip(rows, samples, strict=True)):
        places = range(index * width + len(sample.trajectory.prompt_ids) - 1, index * width + len(row))
        sources += _of_actions(sample.trajectory, places)
    ids = [row + [0] * (width - len(row)) for row in rows]
    return _pack(samples, ids, [list(range(width))] * len(rows), None, sources, device)


def _pack(
    samples: list[Sample],
    ids: list[list[int]],
    positions: list[list[int]],
    segments: Segments | None,
    sources: list[int],
    device: torch.device,
) -> Pack:
    def tensor(values: Sequence[object]) -> Tensor:
        return sent_to(device, torch.tensor(values, dtype=torch.long))

    targets = [token for sample in samples for token in _of_actions(sample.trajectory, sample.trajectory.response_ids)]
    return Pack(samples, tensor(ids), tensor(positions), segments, tensor(sources), tensor(targets))


def _inputs(trajectory: Trajectory) -> list[int]:
    return trajectory.prompt_ids + trajectory.response_ids[:-1]  # the last token predicts nothing


def _of_actions(trajectory: Trajectory, per_token: Sequence[int]) -> list[int]:
    return [item for item, is_action in zip(per_token, trajectory.action_mask, strict=True) if is_action]
