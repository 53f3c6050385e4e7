"""Laying trajectories out for a forward pass."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.distributed.ranks import ALONE, Ranks
from rlhf.types import Trajectory


class Segment(NamedTuple):
    """A run of tokens that attends to itself, and to all of the earlier segment `prefix` and its ancestors."""

    length: int
    prefix: int | None


class Segments:
    """The segments of one packed row: trees in depth-first order, so a segment's descendants directly follow it.

    This is no tuple, since torch.compile would look inside one, and compile again for each set of lengths.
    """

    def __init__(self, *segments: Segment) -> None:
        self._segments = segments
        self.image_spans: Sequence[slice] = ()  # in the row
        self.two_way_modules: Collection[object] = ()  # in these, an image's tokens attend to its later tokens too
        self.ranks: Ranks = ALONE  # that each hold a run of the row's tokens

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


def path_to(segments: Segments, index: int) -> list[int]:
    """The segments that one sees, from its tree's root to itself."""
    path = [index]
    while (prefix := segments[path[-1]].prefix) is not None:
        path.append(prefix)
    return path[::-1]


def key_counts(segments: Segments) -> list[int]:
    """How many keys each segment sees: those of its ancestors and its own."""
    counts: list[int] = []
    for length, prefix in segments:
        counts.append(length if prefix is None else counts[prefix] + length)
    return counts


def subtree_ends(segments: Segments) -> list[int]:
    """Returns, for each segment, where its last descendant ends in the row, or where it does itself if it has none."""
    ends = [span.stop for span in spans_of(segments)]
    for index in reversed(range(len(ends))):
        if (prefix := segments[index].prefix) is not None:
            ends[prefix] = max(ends[prefix], ends[index])
    return ends


def sent_to(device: torch.device, tensor: Tensor) -> Tensor:
    """Copies to a GPU from pinned memory, since a plain copy makes the host wait for all the work queued there."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Run(NamedTuple):
    """The tokens from `start` to `end` of a trajectory's prompt and response, which lie from `place` on in a pack."""

    trajectory: Trajectory
    start: int
    end: int
    place: int


@dataclass(frozen=True)
class Pack:
    """The input of one forward pass. With T input tokens and A actions, over all of its trajectories:"""

    input_ids: Tensor  # (1, T) in segments; or, with no segments, a right-padded row for each trajectory
    position_ids: Tensor  # of the same shape
    segments: Segments | None
    sources: Tensor  # (A,): for each action, the place in the flattened input whose output predicts it
    targets: Tensor  # (A,): the actions, trajectory after trajectory
    action_counts: list[int]  # of each trajectory
    runs: list[Run]  # where every input token is from. A shared one is from the first trajectory that has it.
    image_inputs: Mapping[str, Tensor] = field(default_factory=dict)  # further arguments of the forward pass
    experts: Tensor | None = None  # (T, layers, experts for each token): the sampler's, to be replayed
    penalty: "Penalty | None" = None
    sampling_masks: Sequence[Tensor] | None = None  # for each action, the ids of the tokens that it was drawn from
    teacher_states: Tensor | None = None  # (A, the teacher's width)
    top_ids: Tensor | None = None  # (A, k): the sampler's likeliest tokens
    # Under sequence parallelism this is one rank's part of a pack, but `action_counts` are of the rank's own
    # trajectories. This function then takes a row for each action here, and gives one for each action of those.
    to_owners: Callable[[Tensor], Tensor] | None = None


class _Row(NamedTuple):
    """A trajectory, as its micro-batch is chosen."""

    trajectory: Trajectory
    length: int  # of its input
    shared: int  # how many of those tokens it shares with the trajectory before it


def split_into_micro_batches(
    trajectories: Sequence[Trajectory], budget: int, shares_prompts: bool
) -> list[list[Trajectory]]:
    """Consecutive runs of at most `budget` input tokens. A group is split only if it is over that by itself.

    A run is over the budget only if one trajectory is, or several that must stay together.
    """
    size, rows = _shared_size if shares_prompts else _padded_size, _rows(trajectories)
    batches = _filled(rows, budget, shares_prompts)
    if len(batches) > 1:  # the same number of passes, made even in size, take the same time and less memory
        total = sum(map(size, batches))
        even = _filled(rows, min(int(1.15 * total / len(batches)), budget), shares_prompts)
        if len(even) == len(batches) and sum(map(size, even)) <= total:
            batches = even
    return [[row.trajectory for row in batch] for batch in batches]


def largest_micro_batch(trajectories: Sequence[Trajectory], budget: int, shares_prompts: bool) -> int:
    """The tokens in the largest of the micro-batches that `budget` gives."""
    size = _shared_size if shares_prompts else _padded_size
    batches = split_into_micro_batches(trajectories, budget, shares_prompts)
    return max((size(_rows(batch)) for batch in batches), default=0)


def _rows(trajectories: Sequence[Trajectory]) -> list[_Row]:
    rows = []
    for _, members in groupby(trajectories, key=_tree_of):
        tree = list(members)
        shared = [0, *(_common_length(one, other) for one, other in pairwise(map(_sharable, tree)))]
        rows += [_Row(member, len(_inputs(member)), count) for member, count in zip(tree, shared, strict=True)]
    return rows


def _filled(rows: Sequence[_Row], budget: int, shares_prompts: bool) -> list[list[_Row]]:
    """Fills each micro-batch up to `budget` before it starts the next."""
    size = _shared_size if shares_prompts else _padded_size
    batches: list[list[_Row]] = []
    for group in _groups(rows):
        stays_whole = shares_prompts and size(group) <= budget
        for part in [group] if stays_whole else _smallest_parts(group):
            if batches and size(batches[-1] + part) <= budget:
                batches[-1] += part
            else:
                batches.append(part)
    return batches


def _groups(rows: Sequence[_Row]) -> list[list[_Row]]:
    """The rows of each tree. Trees that must stay together count as one."""
    groups: list[list[_Row]] = []
    for _, members in groupby(rows, key=lambda row: _tree_of(row.trajectory)):
        tree = list(members)
        if tree[0].trajectory.joins_previous:
            groups[-1] += tree
        else:
            groups.append(tree)
    return groups


def _smallest_parts(rows: Sequence[_Row]) -> list[list[_Row]]:
    parts: list[list[_Row]] = []
    for row in rows:
        if row.trajectory.joins_previous:
            parts[-1].append(row)
        else:
            parts.append([row])
    return parts


def _shared_size(rows: list[_Row]) -> int:
    """An upper bound, since trajectories that are not neighbours may share more."""
    return sum(row.length for row in rows) - sum(row.shared for row in rows[1:])


def _padded_size(rows: list[_Row]) -> int:
    return len(rows) * max(row.length for row in rows)


def shared_pack(trajectories: list[Trajectory], device: torch.device) -> Pack:
    """One row, in which the neighbours of one tree share one copy of each prefix that they have in common."""
    ids: list[int] = []
    positions: list[int] = []
    sources: list[int] = []
    segments: list[Segment] = []
    runs: list[Run] = []
    for _, members in groupby(trajectories, key=_tree_of):
        tree = list(members)
        inputs = [_inputs(trajectory) for trajectory in tree]
        places: list[list[int]] = [[] for _ in tree]  # of each one's input tokens, in the row
        first_segment = len(segments)
        for node in _prefix_tree(inputs, [_sharable(trajectory) for trajectory in tree]):
            length = node.end - node.start
            for member in node.members:
                places[member] += range(len(ids), len(ids) + length)
            runs.append(Run(tree[node.members[0]], node.start, node.end, len(ids)))
            ids += inputs[node.members[0]][node.start : node.end]
            positions += range(node.start, node.end)
            segments.append(Segment(length, None if node.parent is None else first_segment + node.parent))
        for trajectory, own in zip(tree, places, strict=True):
            sources += _sources(trajectory, own)
    return _pack(trajectories, [ids], [positions], Segments(*segments), sources, runs, device)


class _Node(NamedTuple):
    """The tokens from `start` to `end`, which the inputs numbered in `members` all have."""

    members: list[int]
    start: int
    end: int
    parent: int | None


def _prefix_tree(inputs: list[list[int]], sharable: list[list[int]]) -> list[_Node]:
    """Returns a prefix tree's nodes, depth first.

    `sharable` has, for each input, the start of it that others may share.
    """

    def children(members: Sequence[int], start: int, parent: int | None) -> list[_Node]:
        branches: dict[object, list[int]] = {}
        for member in members:
            if start < len(sharable[member]):
                branches.setdefault(sharable[member][start], []).append(member)
            elif start < len(inputs[member]):
                branches["alone", member] = [member]
        return [_Node(branch, start, end_of(branch), parent) for branch in branches.values()]

    def end_of(branch: list[int]) -> int:
        if len(branch) == 1:
            return len(inputs[branch[0]])
        texts = [sharable[member] for member in branch]
        return _common_length(min(texts), max(texts))  # the two that differ first

    nodes: list[_Node] = []
    waiting = children(range(len(inputs)), 0, None)[::-1]
    while waiting:
        nodes.append(node := waiting.pop())
        waiting += children(node.members, node.end, len(nodes) - 1)[::-1]
    return nodes


def _tree_of(trajectory: Trajectory) -> object:
    """Prompts with the same tokens have nothing in common if their images or their adapters differ."""
    return trajectory.prompt_ids if trajectory.tree is None else trajectory.tree, trajectory.images, trajectory.adapter


def _sharable(trajectory: Trajectory) -> list[int]:
    """Single responses part within a few tokens, which would not repay a segment of their own."""
    return trajectory.prompt_ids if trajectory.tree is None else _inputs(trajectory)


def _common_length(one: list[int], other: list[int]) -> int:
    if one == other:
        return len(one)
    ends = range(1, min(len(one), len(other)) + 1)
    return bisect_left(ends, True, key=lambda end: one[:end] != other[:end])


def padded_pack(trajectories: list[Trajectory], device: torch.device) -> Pack:
    """The plain layout. Padding follows every real token, so a causal model needs no mask."""
    rows = [_inputs(trajectory) for trajectory in trajectories]
    width, sources = max(map(len, rows)), list[int]()
    for index, (row, trajectory) in enumerate(zip(rows, trajectories, strict=True)):
        sources += _sources(trajectory, range(index * width, index * width + len(row)))
    ids = [row + [0] * (width - len(row)) for row in rows]
    runs = [Run(trajectory, 0, len(rows[index]), index * width) for index, trajectory in enumerate(trajectories)]
    return _pack(trajectories, ids, [list(range(width))] * len(rows), None, sources, runs, device)


def _pack(
    trajectories: list[Trajectory],
    ids: list[list[int]],
    positions: list[list[int]],
    segments: Segments | None,
    sources: list[int],
    runs: list[Run],
    device: torch.device,
) -> Pack:
    def tensor(values: Sequence[object]) -> Tensor:
        return sent_to(device, torch.tensor(values, dtype=torch.long))

    targets = [token for trajectory in trajectories for token in _targets(trajectory)]
    counts = [trajectory.action_count for trajectory in trajectories]
    return Pack(tensor(ids), tensor(positions), segments, tensor(sources), tensor(targets), counts, runs)


def _inputs(trajectory: Trajectory) -> list[int]:
    return trajectory.prompt_ids + trajectory.response_ids[:-1]  # the last token predicts nothing


def _sources(trajectory: Trajectory, places: Sequence[int]) -> Sequence[int]:
    """Of the places of a trajectory's input tokens, those whose outputs are scored."""
    return places if trajectory.targets else _of_actions(trajectory, places[len(trajectory.prompt_ids) - 1 :])


def _targets(trajectory: Trajectory) -> list[int]:
    return trajectory.targets or _of_actions(trajectory, trajectory.response_ids)


def _of_actions(trajectory: Trajectory, per_token: Sequence[int]) -> list[int]:
    return [item for item, is_action in zip(per_token, trajectory.action_mask, strict=True) if is_action]


class Penalty(NamedTuple):
    """A repetition penalty, as both engines apply it: before the temperature, to the prompt's tokens too."""

    factor: float
    seen: Sequence[Tensor]  # for each action, the tokens that it applies to
