"""What a pack holds beside its tokens: images, and what the sampler or a teacher has recorded."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import groupby

import numpy
import torch
from torch import Tensor

from rlhf.learner.packing import Pack, Penalty, Run, sent_to
from rlhf.models.experts import UNKNOWN
from rlhf.models.layers import base_model
from rlhf.models.vision import image_inputs, own_positions
from rlhf.types import Model, Trajectory


def with_images(pack: Pack, model: Model, two_way_modules: Collection[object]) -> Pack:
    """A prompt that stands once in the pack has its images encoded once."""
    prompts = [run for run in pack.runs if run.start == 0 and run.trajectory.images]
    if not prompts:
        return pack
    files = [file for run in prompts if run.trajectory.images for file in run.trajectory.images.files]
    inputs = image_inputs(model, pack.input_ids, files)
    if pack.segments is None:  # the model works out the positions and the masks of plain rows by itself
        return replace(pack, image_inputs=inputs)
    image_token = base_model(model).config.image_token_id
    pack.segments.image_spans = [span for run in prompts for span in _spans_of(image_token, run)]
    pack.segments.two_way_modules = two_way_modules
    return replace(pack, image_inputs=inputs, position_ids=_positions(pack, model, prompts, inputs))


def _spans_of(token: int, run: Run) -> list[slice]:
    spans, place = [], run.place
    for same_tokens, repeats in groupby(run.trajectory.prompt_ids):
        length = len(list(repeats))
        if same_tokens == token:
            spans.append(slice(place, place + length))
        place += length
    return spans


def _positions(pack: Pack, model: Model, prompts: Sequence[Run], inputs: dict[str, Tensor]) -> Tensor:
    """The model's own, for the packed row: (3, 1, tokens) where they have three dimensions."""
    device = pack.input_ids.device
    rows = [torch.tensor(run.trajectory.prompt_ids, device=device) for run in prompts]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    found = own_positions(model, ids, mask, inputs)
    if found is None:
        return pack.position_ids
    of_prompts, shifts = found
    positions, number = pack.position_ids.repeat(3, 1, 1), -1
    for run in pack.runs:  # a tree's runs follow its root
        if run.trajectory.images:
            number += run.start == 0
            own = positions[:, 0, run.place : run.place + run.end - run.start]
            own += shifts[number]
            in_prompt = of_prompts[:, number, run.start : len(rows[number])]
            own[:, : in_prompt.shape[1]] = in_prompt
    return positions


def with_recordings(pack: Pack, trajectories: Sequence[Trajectory], replays_experts: bool, penalty: float) -> Pack:
    """A filler has no recordings, and no action that would need any."""
    device = pack.input_ids.device
    if top := [top[0] for trajectory in trajectories for top in trajectory.top_tokens]:
        pack = replace(pack, top_ids=sent_to(device, torch.from_numpy(numpy.stack(top)).long()))
    if kept := [torch.from_numpy(ids) for trajectory in trajectories for ids in trajectory.sampling_masks]:
        pack = replace(pack, sampling_masks=kept)
    if penalty != 1 and (seen := [ids for trajectory in trajectories for ids in _seen_before_actions(trajectory)]):
        pack = replace(pack, penalty=Penalty(penalty, seen))
    if states := [trajectory.teacher_states for trajectory in trajectories if trajectory.teacher_states is not None]:
        pack = replace(pack, teacher_states=sent_to(device, torch.cat(states)))
    routed = [(run, run.trajectory.experts) for run in pack.runs if run.trajectory.experts is not None]
    if replays_experts and routed:
        experts = numpy.full((pack.input_ids.numel(), *routed[0][1].shape[1:]), UNKNOWN, numpy.int16)
        for run, recorded in routed:
            own = recorded[run.start : run.end]
            experts[run.place : run.place + len(own)] = own
        pack = replace(pack, experts=sent_to(device, torch.from_numpy(experts)))
    return pack


def _seen_before_actions(trajectory: Trajectory) -> list[Tensor]:
    """Returns, for each action, the distinct tokens before it. All are views of one tensor."""
    ids = numpy.array(trajectory.prompt_ids + trajectory.response_ids)
    first_places = numpy.sort(numpy.unique(ids, return_index=True)[1])
    actions = len(trajectory.prompt_ids) + numpy.flatnonzero(trajectory.action_mask)
    distinct = torch.from_numpy(ids[first_places])
    return [distinct[:count] for count in numpy.searchsorted(first_places, actions)]
