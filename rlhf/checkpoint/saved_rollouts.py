"""The rollouts in flight, as one file of a checkpoint.

It is a safetensors file. The tokens of all trajectories lie end to end in four tensors. A fifth, `index`, holds the
bytes of a JSON text, which lists the groups and their samples in the same order. Three more hold what the sampler
recorded for algo.replay_experts, algo.replay_mask and score centering, flattened, with their shapes in the index.
"""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy
import torch
from safetensors.torch import load_file, save_file

from rlhf.config.datasets import training_weights
from rlhf.config.schema import Config
from rlhf.config.secrets import comparable, without_credentials
from rlhf.rollout.sampling import training_sampling
from rlhf.rollout.scheduler import GroupId, SavedRollouts
from rlhf.train.rl_task import RLTask
from rlhf.types import Sample, ToolUse, Trajectory
from rlhf.utils.console import warn

_FILE = "resume/rollouts.0.safetensors"
_COLUMNS = {"response_ids": torch.int32, "action_mask": torch.bool, "logprobs": torch.float32, "versions": torch.int32}
_NOT_IN_THE_INDEX = ("trajectory", "forks", "environment")
_ROLLOUT_KEYS = {"prompts", "samples", "max_staleness", "max_tokens", "temperature", "top_p", "top_k"}
_ROLLOUT_KEYS |= {"repetition_penalty", "stop"}


def sampled_under(config: Config, task: RLTask) -> dict[str, object]:
    """What must be unchanged for a fork to take over a checkpoint's rollouts."""
    facts = {f"rollout.{key}": value for key, value in config.rollout.model_dump(include=_ROLLOUT_KEYS).items()}
    facts |= {"seed": config.seed, "data.train": task.train.identity, "data.shuffle": config.data.shuffle}
    facts["data.weights"] = training_weights(config)
    facts |= {"algo.replay_experts": config.algo.replay_experts is True, "algo.replay_mask": config.replays_mask}
    facts["what score centering records"] = training_sampling(config, eos_ids=()).records_top
    if config.rollout.repetition_penalty != 1:  # up to format 4 they were from before the penalty
        facts["the log-probabilities"] = "after the penalty"
    facts["the environment"] = (episodes := task.episodes.top_level) and [episodes.identity, episodes.uses]
    facts["the sets' environments"] = task.episodes.identity_of_sets()
    facts |= {
        f"env.{key}": getattr(config.env, key)
        for key in ("kwargs", "max_turns", "turn_tokens", "tool_syntax", "turn_rewards")
    }
    return json.loads(json.dumps(comparable(facts, config)))


def write_rollouts(checkpoint: Path, rollouts: SavedRollouts, facts: Mapping[str, object]) -> None:
    columns: dict[str, list[float]] = {name: [] for name in _COLUMNS}
    groups, trajectories = [], []
    for group_id, version in rollouts.versions.items():
        entries = []
        for number, so_far in rollouts.progress.get(group_id, {}).items():
            trajectory, forks = (so_far.trajectory, so_far.forks) if isinstance(so_far, Sample) else (so_far, ())
            trajectories += [trajectory, *forks]
            for name, values in columns.items():
                values += [value for part in (trajectory, *forks) for value in getattr(part, name)]
            entry = {"number": number, **_described(trajectory), "sample": _sample_fields(so_far)}
            entries.append(entry | {"forks": [_described(fork) for fork in forks]})
        groups.append({"ticket": group_id, "version": version, "samples": entries})
    index = {
        "sampled_under": facts,
        "admitted_steps": rollouts.admitted_steps,
        "logprob_gap": rollouts.logprob_gap,
        "groups": groups,
    }
    tensors = {name: torch.tensor(values, dtype=_COLUMNS[name]) for name, values in columns.items()}
    tensors["experts"] = _end_to_end(
        [trajectory.experts for trajectory in trajectories if trajectory.experts is not None], "int16"
    )
    tensors["kept_tokens"] = _end_to_end(
        [kept for trajectory in trajectories for kept in trajectory.sampling_masks], "int32"
    )
    tensors["top_tokens"] = _end_to_end(
        [top for trajectory in trajectories for top in trajectory.top_tokens], "float32"
    )
    tensors["index"] = torch.frombuffer(bytearray(json.dumps(index, default=str).encode()), dtype=torch.uint8)
    save_file(tensors, checkpoint / _FILE)


def read_rollouts(checkpoint: Path | None, steps_done: int, facts: Mapping[str, object]) -> SavedRollouts:
    """Reads a checkpoint's rollouts in flight.

    Where there are none to go on with, the run takes up the data after the prompts of `steps_done` steps.
    """
    none_in_flight = SavedRollouts(steps_done, {}, {})
    if checkpoint is None or not (checkpoint / _FILE).exists():
        return none_in_flight
    tensors = load_file(checkpoint / _FILE)
    index = json.loads(tensors.pop("index").numpy().tobytes())
    saved = {"what score centering records": 0} | without_credentials(index["sampled_under"])
    if changed := [name for name, value in facts.items() if saved.get(name, value) != value]:
        warn(
            f"{changed[0]} has changed, so the rollouts that '{checkpoint}' has in flight are dropped. The data goes "
            f"on after the prompts of step {steps_done}, so a few prompts may be skipped or seen twice in this pass."
        )
        return none_in_flight
    columns = {name: iter(tensor.tolist() if name in _COLUMNS else tensor.numpy()) for name, tensor in tensors.items()}
    versions, progress = {}, {}
    for group in index["groups"]:
        group_id = GroupId(*group["ticket"])
        versions[group_id] = group["version"]
        progress[group_id] = {entry["number"]: _restored(entry, columns) for entry in group["samples"]}
    return SavedRollouts(index["admitted_steps"], versions, progress, index["logprob_gap"])


def _end_to_end(arrays: list[numpy.ndarray], dtype: str) -> torch.Tensor:
    return torch.from_numpy(numpy.concatenate([numpy.empty(0, dtype), *arrays], axis=None, dtype=dtype))


def _described(trajectory: Trajectory) -> dict[str, object]:
    lengths = {name: len(getattr(trajectory, name)) for name in _COLUMNS}
    return {
        "prompt_ids": trajectory.prompt_ids,
        "finish": trajectory.finish,
        "tree": trajectory.tree,
        "lengths": lengths,
        "experts": None if trajectory.experts is None else trajectory.experts.shape,
        "kept_tokens": [len(kept) for kept in trajectory.sampling_masks],
        "top_tokens": [top.size for top in trajectory.top_tokens],
    }


def _sample_fields(so_far: Sample | Trajectory) -> dict[str, object] | None:
    if isinstance(so_far, Trajectory):
        return None
    return {field.name: getattr(so_far, field.name) for field in fields(Sample) if field.name not in _NOT_IN_THE_INDEX}


def _restored(entry: dict[str, Any], columns: Mapping[str, Iterator[Any]]) -> Sample | Trajectory:
    trajectory, *forks = (_next_trajectory(described, columns) for described in (entry, *entry.get("forks", ())))
    if entry["sample"] is None:
        return trajectory
    sample = Sample(trajectory, **entry["sample"])
    tool_uses = None if sample.tool_uses is None else tuple(ToolUse(*use) for use in sample.tool_uses)
    return replace(sample, forks=tuple(forks), failed=tuple(sample.failed), tool_uses=tool_uses)


def _next_trajectory(described: Mapping[str, Any], columns: Mapping[str, Iterator[Any]]) -> Trajectory:
    values: dict[str, Any] = {
        name: list(islice(columns[name], length)) for name, length in described["lengths"].items()
    }
    if shape := described.get("experts"):
        values["experts"] = numpy.fromiter(columns["experts"], "int16", math.prod(shape)).reshape(shape)
    sizes = described.get("kept_tokens", ())
    values["sampling_masks"] = [numpy.fromiter(columns["kept_tokens"], "int32", size) for size in sizes]
    sizes = described.get("top_tokens", ())
    values["top_tokens"] = [numpy.fromiter(columns["top_tokens"], "float32", size).reshape(2, -1) for size in sizes]
    return Trajectory(described["prompt_ids"], finish=described["finish"], tree=described.get("tree"), **values)
