"""Giving the rewards for single tokens and turns to the actions that earned them."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from rlhf.errors import UserError
from rlhf.types import Sample


def placed(parts: Mapping[str, Sequence[float]], sample: Sample, where: str) -> list[tuple[int, float]]:
    """Each reward after its action's number. A reward for an observation's token goes to the action before it."""
    if parts and sample.forks:
        raise UserError(f"{where} gave {next(iter(parts))} to an episode that forks, whose tokens have no one order.")
    mask, found = sample.trajectory.action_mask, list[tuple[int, float]]()
    latest_action = [max(count - 1, 0) for count in accumulate(mask)]
    ends_of_turns = [
        latest_action[at] for at, is_action in enumerate(mask) if is_action and mask[at + 1 : at + 2] != [True]
    ]
    for key, rewards in parts.items():
        actions, unit = (latest_action, "ids in completion_ids") if key == "token_rewards" else (ends_of_turns, "turns")
        if len(rewards) != len(actions):
            raise UserError(f"{where} gave {len(rewards)} {key} for a response with {len(actions)} {unit}.")
        found += zip(actions, rewards, strict=True)
    return found
